"""LitData's chunks, as its `TokensLoader` reads them, and the `index.json` that lists a folder's chunks.

That loader cuts a chunk into blocks without looking at its items, so each chunk is a single item.
"""

import posixpath
import struct
from collections.abc import Sequence

import numpy as np
import orjson

from prep.fingerprint import fingerprint
from prep.formats.format import Flat, ListedShard, Listing, ShardShape

HEADER = struct.Struct("<III")
"""The number of items, and where in the file the item starts and ends."""
DATA_FORMATS = {"uint16": "no_header_numpy:5", "uint32": "no_header_numpy:6"}
ONE_ARRAY = '[1, {"type": null, "context": null, "children_spec": []}]'
"""The structure of an item, in the notation of torch's pytrees."""


def _index(dtype: str, shards: Sequence[ListedShard]) -> bytes:
    chunks = [
        {
            "filename": posixpath.basename(each.name),
            "chunk_bytes": each.bytes,
            "chunk_size": 1,
            "dim": each.tokens,
        }
        for each in shards
    ]
    config = {
        "item_loader": "TokensLoader",
        "data_format": [DATA_FORMATS[dtype]],
        "data_spec": ONE_ARRAY,
        "chunk_size": 1,
        **dict.fromkeys(("chunk_bytes", "compression", "encryption")),
    }
    # LitData keeps downloaded chunks for as long as this value stays. A time would differ between runs.
    updated_at = fingerprint([each.sha256 for each in shards])
    return orjson.dumps({"chunks": chunks, "config": config, "updated_at": updated_at})


class Litdata(Flat):
    suffix = ".bin"
    version = 3
    most_tokens = ((1 << 32) - 1 - HEADER.size) // 4
    listing = Listing("index.json", _index)

    def header(self, shape: ShardShape) -> bytes:
        return HEADER.pack(1, HEADER.size, HEADER.size + shape.tokens * np.dtype(shape.dtype).itemsize)
