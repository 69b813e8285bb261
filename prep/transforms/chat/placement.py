"""How `chat` fits in among a source's other steps. It makes the text, where otherwise a column gives it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from prep.arrays import with_columns
from prep.errors import UserError
from prep.recipe import Source, Template
from prep.records import Column, Records, drop
from prep.transforms import Transform
from prep.transforms.built_in import BuiltIn, BuiltInEntry
from prep.transforms.chat.messages import ConversationError
from prep.transforms.chat.transform import MessageView, PinnedChat, said_in
from prep.transforms.crawl.pii import Pii
from prep.transforms.user_transform import UserTransform

CHANGING_TEXT = ("extract", "c4_quality", "fim")


@dataclass(frozen=True)
class DoneByChat(BuiltIn):
    """Holds the place of `pii`, which `chat` runs on each message."""

    def load(self) -> Callable[[Records], Records]:
        return lambda records: records


@dataclass(frozen=True)
class MessagesOnly(BuiltIn):
    """Takes the place of `chat` where no template is wanted. The text is what the messages say."""

    chat: PinnedChat

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.chat.reads

    def load(self) -> Callable[[Records], Records]:
        return self._apply

    def _apply(self, records: Records) -> Records:
        texts = [""] * len(records)
        failed = defaultdict[str, list[bool]](lambda: [False] * len(records))
        for at, conversation in self.chat.conversations(records):
            if isinstance(conversation, ConversationError):
                failed[conversation.reason][at] = True
            else:
                texts[at] = said_in(conversation.messages, with_system=True)
        return drop(with_columns(records, {"text": pa.array(texts, pa.large_string())}), failed.items())


def without_template(transforms: Sequence[Transform]) -> tuple[Transform, ...]:
    entry, chat = find_chat(transforms)
    return tuple(replace(entry, pinned=MessagesOnly(chat)) if each is entry else each for each in transforms)


def find_chat(transforms: Sequence[Transform]) -> tuple[BuiltInEntry, PinnedChat]:
    entries = (each for each in transforms if isinstance(each, BuiltInEntry))
    return next((each, each.pinned) for each in entries if isinstance(each.pinned, PinnedChat))


def arranged_for_chat(source: Source, listed: Sequence[Transform]) -> list[Transform]:
    """Return the steps from a reader's records to their text, given those of `source.transforms`."""
    entries = [each for each in listed if isinstance(each, BuiltInEntry)]
    entry, chat = find_chat(listed)
    _check(source, key := entry.settings.key)
    chat = replace(chat, key=key, scrubbers=tuple(e.pinned for e in entries if isinstance(e.pinned, Pii)))

    def adapted(each: Transform) -> Transform:
        if each is entry:
            return replace(entry, pinned=chat)
        if isinstance(each, BuiltInEntry) and isinstance(each.pinned, Pii):
            return replace(each, pinned=DoneByChat())
        return each

    has_functions = any(isinstance(each, UserTransform) and each.others for each in listed)
    views = [MessageView(chat, has_functions)] if has_functions or listed[0] is not entry else []
    return [*views, *map(adapted, listed)]


def _check(source: Source, key: str) -> None:
    if source.text_column != Source.text_column:
        raise UserError(
            f"source.text_column does nothing for conversations. Set {key}.column={source.text_column}."
        )
    if source.template != Template():
        raise UserError(f"source.template and {key} would both make the text. Remove one.")
    for each in source.transforms:
        if each.kind in CHANGING_TEXT:
            raise UserError(f"{each.key} rewrites a text, and cannot work on conversations. Set it to null.")
