"""Reading a shard of text together with its index, which has one row for each of its documents."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Int64s, Tokens, concat, offsets_of
from prep.formats.format import IndexRows
from prep.formats.text import ids_of
from prep.loader.files import ListedFile
from prep.output.index import SCHEMA
from prep.output.manifest import Manifest
from prep.verify.fragments import Sample, checked_rows


@dataclass(frozen=True)
class TextSample(Sample):
    """Its digest is that of the text."""

    def is_from(self, text: str, tokens: Tokens) -> bool:
        return _digest(text) == self.digest and len(tokens) == self.row["tokens"]


def indexed_documents(
    shard: ListedFile, batches: Iterable[pa.Table], file: ListedFile, index: IndexRows, manifest: Manifest
) -> Iterator[pa.Table]:
    """Yield the rows of the index in `file`, each with its `text`. Raise if the shard differs from them."""
    groups, held = checked_rows(shard, file, index, manifest), SCHEMA.empty_table()
    count = tokens = 0
    for documents in filter(len, batches):
        while len(held) < len(documents) and (group := next(groups, None)):
            held = concat([held, group])
        if len(held) < len(documents):
            raise shard.damaged(f"it holds more than the {len(index):,} documents of {file.name}")
        rows, held = held.slice(0, len(documents)), held.slice(len(documents))
        for name, indexed in {"id": ids_of(rows), "token_count": rows["tokens"]}.items():
            if (at := pc.index(pc.equal(documents[name], indexed), False).as_py()) >= 0:
                raise shard.damaged(f"the {name} of its document {count + at:,} is not that in {file.name}")
        offsets = tokens + offsets_of(np.asarray(rows["tokens"]))
        if (offsets[:-1] != np.asarray(rows["offset"])).any() or np.asarray(rows["document_offset"]).any():
            raise file.damaged("it does not describe whole documents, one after the other")
        count, tokens = count + len(rows), int(offsets[-1])
        yield rows.append_column("text", documents["text"])
    if count != len(index):
        raise shard.damaged(f"it holds {count:,} documents, and {file.name} lists {len(index):,}")
    if tokens != shard.record.tokens:
        raise shard.damaged(f"its documents count {tokens:,} tokens, not {shard.record.tokens:,}")


def text_samples(rows: pa.Table, offsets: Int64s) -> Iterator[Sample]:
    """Yield the documents that hold any of these sorted offsets."""
    starts = np.asarray(rows["offset"])
    holds = np.searchsorted(offsets, starts) < np.searchsorted(offsets, starts + np.asarray(rows["tokens"]))
    for row in rows.filter(holds).to_pylist():
        digest = _digest(row.pop("text"))
        yield TextSample(row, digest)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
