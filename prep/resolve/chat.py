"""Sources of conversations: their template, and a look at their first records before any work."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from prep import storage
from prep.errors import UserError
from prep.records import Column, Records, is_kept
from prep.resolve.sources import ResolvedSource, naming_source
from prep.sources import other_columns, readers
from prep.sources.blocks import Block
from prep.sources.files import Slice
from prep.sources.records import MOST_COLUMNS_SHOWN, Request
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.chat.columns import fitting_columns, holds_messages
from prep.transforms.chat.origin import with_chat_template
from prep.transforms.chat.placement import find_chat
from prep.transforms.chat.transform import PinnedChat
from prep.transforms.hashes import MinHash
from prep.transforms.pipeline import naming_record

MOST_FILES, MOST_RECORDS = 16, 100
"""In any other, a worker refuses a record's columns, or counts it as dropped."""

log = logging.getLogger(__name__)


def resolve_chat(
    sources: Sequence[ResolvedSource], tokenizer: TokenizerSpec
) -> tuple[list[ResolvedSource], TokenizerSpec]:
    """Refuse the wrong columns. The new tokenizer has the chat template that the job will use."""
    resolved = [_resolved(source) if source.settings.is_chat else source for source in sources]
    return resolved, with_chat_template(tokenizer, (source.settings for source in sources))


def _resolved(source: ResolvedSource) -> ResolvedSource:
    entry, chat = find_chat(source.pipeline.transforms)
    _check_columns(source, chat)
    if not any(isinstance(each, MinHash) for each in source.signatures):
        return source
    comparing = replace(entry, pinned=replace(chat, adds_compared_text=True))
    transforms = tuple(comparing if each is entry else each for each in source.pipeline.transforms)
    return replace(source, pipeline=replace(source.pipeline, transforms=transforms))


def _check_columns(source: ResolvedSource, chat: PinnedChat) -> None:
    with naming_source(source.name):
        listed = source.settings.transforms
        if not all(each.is_built_in for each in listed[: [each.kind for each in listed].index("chat")]):
            return  # The user's code may make the columns.
        starts = [piece for block in source.blocks for piece in block.slices if not piece.start]
        local = [piece for piece in starts if not storage.scheme_of(piece.file.entry.uri)]
        sample = local[:: len(local) // MOST_FILES + 1] or starts[:1]
        found = {names for piece in sample for names in _columns_at(piece, chat, source.pipeline.request)}
    if not chat.column and (pairs := sorted(" and ".join(names) for names in found if len(names) == 2)):
        log.info("The prompt and the reply of %s are the columns %s.", source.key, ", or ".join(pairs))


def _columns_at(piece: Slice, chat: PinnedChat, request: Request) -> list[tuple[str, ...]]:
    """Return the columns that hold the conversations at the start of a file."""
    if (records := _first_records(piece, request)) is None:
        return []
    with naming_record(Block(0, (piece,)), records, request.source):
        for _ in chat.conversations(records[:MOST_RECORDS]):
            pass
    filled = tuple(each.name for each in chat.reads if records[each.field].null_count < len(records))
    if not (fitting := fitting_columns(filled, chat.column)):
        raise _no_conversations(piece, chat, request)
    return fitting if len(fitting) == 1 else []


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
