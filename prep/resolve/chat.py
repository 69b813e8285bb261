"""Sources of conversations: their template, and a look at their first records before any work."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from prep import storage
from prep.errors import UserError
from prep.records import Column, Records, is_kept
from prep.resolve.sources import ResolvedSource, naming_source
from prep.sources import other_columns, readers
from prep.sources.blocks import Block
from prep.sources.files import Slice
from prep.sources.records import MOST_COLUMNS_SHOWN, Request
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.built_in import with_pinned
from prep.transforms.chat.columns import Conversation, fitting_columns, holds_messages
from prep.transforms.chat.origin import with_chat_template
from prep.transforms.chat.placement import find_chat
from prep.transforms.chat.transform import PinnedChat
from prep.transforms.hashes import MinHash
from prep.transforms.pipeline import naming_record

MOST_FILES, MOST_RECORDS = 16, 100
"""In any other, a worker refuses a record's columns, or counts it as dropped."""

log = logging.getLogger(__name__)


class _FileStart(NamedTuple):
    """What the first records of a file show."""

    columns: tuple[str, ...] = ()
    """Those that hold the conversations, if only one choice fits."""
    has_tools: bool = False


def resolve_chat(
    sources: Sequence[ResolvedSource], tokenizer: TokenizerSpec
) -> tuple[list[ResolvedSource], TokenizerSpec]:
    """Refuse the wrong columns. The new tokenizer has the chat template that the job will use."""
    resolved = [_resolved(source) if source.settings.is_chat else source for source in sources]
    return resolved, with_chat_template(tokenizer, (source.settings for source in sources))


def _resolved(source: ResolvedSource) -> ResolvedSource:
    chat = find_chat(source.pipeline.transforms)
    starts = _check_starts(source, chat)
    pairs = sorted({" and ".join(start.columns) for start in starts if len(start.columns) == 2})
    if pairs and not chat.column:
        log.info("The prompt and the reply of %s are the columns %s.", source.key, ", or ".join(pairs))
    chat = replace(
        chat,
        expects_tools=any(start.has_tools for start in starts),
        adds_compared_text=any(isinstance(each, MinHash) for each in source.signatures),
    )
    transforms = with_pinned(source.pipeline.transforms, PinnedChat, lambda _: chat)
    return replace(source, pipeline=replace(source.pipeline, transforms=transforms))


def _check_starts(source: ResolvedSource, chat: PinnedChat) -> list[_FileStart]:
    with naming_source(source.name):
        listed = source.settings.transforms
        if not all(each.is_built_in for each in listed[: [each.kind for each in listed].index("chat")]):
            return []  # The user's code may make the columns.
        starts = [piece for block in source.blocks for piece in block.slices if not piece.start]
        local = [piece for piece in starts if not storage.scheme_of(piece.file.entry.uri)]
        sample = local[:: len(local) // MOST_FILES + 1] or starts[:1]
        return [_start_of(piece, chat, source.pipeline.request) for piece in sample]


def _start_of(piece: Slice, chat: PinnedChat, request: Request) -> _FileStart:
    if (records := _first_records(piece, request)) is None:
        return _FileStart()
    with naming_record(Block(0, (piece,)), records, request.source):
        read = [each for _, each in chat.conversations(records[:MOST_RECORDS])]
    filled = tuple(each.name for each in chat.reads if records[each.field].null_count < len(records))
    if not (fitting := fitting_columns(filled, chat.column)):
        raise _no_conversations(piece, chat, request)
    has_tools = any(isinstance(each, Conversation) and each.tools for each in read)
    return _FileStart(fitting[0] if len(fitting) == 1 else (), has_tools)


def _first_records(piece: Slice, request: Request) -> Records | None:
    """Return the readable records of the first batch, if it has any."""
    with closing(readers.read(piece, request)) as batches:  # type: ignore[type-var]
        batch = next(batches, None)
    return batch.records.filter(kept) if batch and (kept := is_kept(batch.records)).any() else None


def _no_conversations(piece: Slice, chat: PinnedChat, request: Request) -> UserError:
    file, whole = piece.file, Column("", "record", chat.key, required=False)
    as_text = "If it holds text, and not conversations, read it with source.transforms=[]."
    if file.format == "text":
        return UserError(f"{file.shown} is plain text. If it holds records, set source.format. {as_text}")
    records = _first_records(piece, replace(request, columns=(whole,)))
    values: dict[str, Any] = {}
    for record in other_columns.unpack(records[whole.field][:MOST_RECORDS]) if records else ():
        values |= {name: value or values.get(name) for name, value in record.items()}
    columns = ", ".join(repr(name[:100]) for name in list(values)[:MOST_COLUMNS_SHOWN]) or "none"
    lacking = f"values in {' and '.join(map(repr, chat.column))}" if chat.column else "conversations"
    remedy = (
        f"Name the column of the messages, as in {chat.key}.column=NAME, or those of the prompt and the "
        f"reply, as in '{chat.key}.column=[PROMPT,REPLY]'. {as_text}"
    )
    if {"role", "from"} & values.keys():
        remedy = 'Each record is one message. Give each conversation a record, as in {"messages": [...]}.'
    elif names := [
        name for name in values if isinstance(values[name], list) and holds_messages(values[name])
    ]:
        remedy = f"Set {chat.key}.column={names[0]}."
    elif file.format == "json" and (names := [name for name in values if isinstance(values[name], list)]):
        remedy += f" If the records are in a list, name that, as in source.field={names[0]}."
    return UserError(f"{file.shown} has no {lacking}. Its columns are {columns}. {remedy}")
