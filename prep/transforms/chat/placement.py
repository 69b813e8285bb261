"""How `chat` fits in among a source's other steps. It makes the text, where otherwise a column gives it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from prep.arrays import with_columns
from prep.errors import UserError
from prep.parts.funnel import READ
from prep.recipe import Source, Template
from prep.records import Column, Records, drop
from prep.sources import other_columns
from prep.transforms.built_in import BuiltIn, pinned_among, with_pinned
from prep.transforms.chat.columns import ColumnChoiceError, Fields, nested_columns, read_conversation
from prep.transforms.chat.messages import ConversationError, said_in
from prep.transforms.chat.transform import SHOWN, PinnedChat
from prep.transforms.crawl.pii import Pii
from prep.transforms.pipeline_step import ListedStep, PipelineStep
from prep.transforms.user_calls import ADDED
from prep.transforms.user_transform import UserTransform

CHANGING_TEXT = ("extract", "c4_quality", "fim")


@dataclass(frozen=True)
class MessageView(PipelineStep):
    """Sets `text` to what the messages say, for the filters that are listed before `chat`."""

    chat: PinnedChat
    sets_columns: bool
    """For the user's functions. They then get messages and tools as lists, however the input stores them."""

    @property
    def step_name(self) -> str:
        return READ

    def load(self) -> Callable[[Records], Records]:
        return self._apply

    def _apply(self, records: Records) -> Records:
        texts = [""] * len(records)
        lists: list[Fields | None] = [None] * len(records)
        for at, fields in self.chat.fields_of(records):
            if self.sets_columns:
                lists[at] = nested_columns(fields)
            # One of those transforms may yet make a conversation of the record. If none does, `chat` says so.
            with suppress(ConversationError, ColumnChoiceError, RecursionError):
                messages = read_conversation(fields, self.chat.column).messages
                texts[at] = self.chat.scrub_text(said_in(messages, with_system=True))
        shown = pa.array(texts, pa.large_string())
        added = {ADDED: other_columns.pack(lists)} if self.sets_columns else {}
        return with_columns(records, {"text": shown, SHOWN: shown, **added})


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


def without_template(steps: Sequence[PipelineStep]) -> tuple[PipelineStep, ...]:
    return with_pinned(steps, PinnedChat, MessagesOnly)


def find_chat(steps: Sequence[PipelineStep]) -> PinnedChat:
    return pinned_among(steps, PinnedChat)[0][1]


def arranged_for_chat(source: Source, listed: Sequence[ListedStep]) -> list[PipelineStep]:
    """Return the steps from a reader's records to their text, given those of `source.transforms`."""
    key, chat = pinned_among(listed, PinnedChat)[0]
    _check(source, key)
    chat = replace(chat, key=key, scrubbers=tuple(pii for _, pii in pinned_among(listed, Pii)))
    steps = with_pinned(with_pinned(listed, PinnedChat, lambda _: chat), Pii, lambda _: DoneByChat())
    has_functions = any(isinstance(each, UserTransform) and each.others for each in listed)
    views = [MessageView(chat, has_functions)] if has_functions or listed[0].settings.key != key else []
    return [*views, *steps]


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
