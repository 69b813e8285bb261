"""What a text output adds to the write step: the types of its columns, and its documents as tables."""

import logging
from collections.abc import Mapping, Sequence

import pyarrow as pa

from prep import storage
from prep.formats.column_types import ColumnType
from prep.formats.text import MIXTURE_SOURCE, ColumnTypes, TextFormat, ids_of, types_of
from prep.layout.shards import Shard
from prep.output.index import SCHEMA
from prep.parts.spans import Span
from prep.parts.workspace import Workspace
from prep.records import COLUMNS, PAYLOAD_PREFIX, columns_under, is_kept
from prep.threads import map_ahead
from prep.write.pieces import PARTS_AHEAD, Piece

MOST_NAMES_SHOWN = 10

log = logging.getLogger(__name__)


def find_types(work: Workspace, shards: Sequence[Shard], is_mixture: bool) -> ColumnTypes:
    """Read the other columns of just the documents that are written. Their text is not fetched."""
    seen = ColumnType.of([{MIXTURE_SOURCE: ""}] if is_mixture else [])
    for in_shard in work.map("write", _types_in, [shard.spans for shard in shards]):
        seen.add(in_shard)
    types = seen.as_columns()
    if names := json_columns(types):
        log.warning(
            "No parquet type holds all values of %s, so each of those values is stored as a string of JSON.",
            ", ".join(map(repr, names[:MOST_NAMES_SHOWN]))
            + (" and more" if names[MOST_NAMES_SHOWN:] else ""),
        )
    return types


def json_columns(types: ColumnTypes) -> list[str]:
    return [path for name, each in types.items() for path in each.stored_as_json(name)]


def _types_in(work: Workspace, spans: Sequence[Span]) -> ColumnType:
    def fetch(span: Span) -> pa.Array:
        part = work.open(span.part)
        return part.read(span.segments(part.records), COLUMNS)[COLUMNS]

    seen = ColumnType()
    for columns in map_ahead(fetch, spans, PARTS_AHEAD):
        seen.add(types_of(columns))
    return seen


def as_documents(piece: Piece) -> pa.Table:
    return _documents(piece.index, piece.payloads)


def _documents(index: pa.Table, payloads: Mapping[str, object]) -> pa.Table:
    own = {"id": ids_of(index), "token_count": index["tokens"], MIXTURE_SOURCE: index["source"]}
    return pa.table({**own, **payloads})


def write_sample(format_: TextFormat, sink: storage.Sink, records: pa.Table) -> None:
    """Write encoded records as a shard, for `shardmill plan` to measure."""
    kept = records.filter(is_kept(records))
    index = kept.select(["id", "file", "row", "tokens"]).append_column("source", pa.nulls(len(kept)))
    index = index.cast(pa.schema(map(SCHEMA.field, index.column_names)))
    documents = _documents(index, columns_under(PAYLOAD_PREFIX, kept))
    format_.write(sink, [documents], types_of(kept[COLUMNS]).as_columns() if format_.has_types else {})
