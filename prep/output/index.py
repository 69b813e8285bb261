"""The document index: a row for each fragment of a document, with its position and its source record.

A fragment is a run of one document's tokens in one shard. Each shard has its own index file.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from prep import storage
from prep.filenames import index_name
from prep.formats.parquet import parquet_writer
from prep.output.manifest import Manifest
from prep.recipe import SPLITS

ROWS_IN_A_GROUP = 1 << 17
SCHEMA = pa.schema(
    {
        "split": pa.string(),
        "shard": pa.string(),
        "offset": pa.int64(),
        "tokens": pa.int64(),
        "document": pa.int64(),
        "document_offset": pa.int64(),
        "file": pa.string(),
        "row": pa.int64(),
        "id": pa.string(),
        "source": pa.string(),
    }
)
IS_CONVERSATION = "is_conversation"
"""One more column, in an output with loss masks. A conversation has no frame, and is always one fragment."""
ENCODING = {
    "use_dictionary": ["split", "shard", "file", "source"],
    "column_encoding": {field.name: "DELTA_BINARY_PACKED" for field in SCHEMA if field.type == pa.int64()},
    "write_statistics": ["offset", "tokens"],
}
"""By default parquet tries a dictionary for every column, which is slow where values do not repeat."""


def index_names(manifest: Manifest) -> dict[str, str]:
    """Map each shard's name to the name of its index file, in the order of the shards' numbers."""
    shards = [shard.name for split in SPLITS for shard in manifest.shards(split)]
    return {shard: index_name(number, len(shards)) for number, shard in enumerate(shards)}


def index_schema(has_loss_masks: bool) -> pa.Schema:
    return SCHEMA.append(pa.field(IS_CONVERSATION, pa.bool_())) if has_loss_masks else SCHEMA


@contextmanager
def index_writer(sink: storage.Sink, schema: pa.Schema = SCHEMA) -> Iterator[Callable[[pa.Table], None]]:
    """Give a function that appends rows. Row groups have a fixed size, so block sizes change no bytes."""
    held = schema.empty_table()

    def add(rows: pa.Table) -> None:
        nonlocal held
        held = pa.concat_tables([held, rows])
        while len(held) > ROWS_IN_A_GROUP:
            writer.write_table(held.slice(0, ROWS_IN_A_GROUP).combine_chunks())
            held = held.slice(ROWS_IN_A_GROUP)

    with parquet_writer(sink, schema, **ENCODING) as writer:
        yield add
        writer.write_table(held.combine_chunks())
