"""Dolma's layout, which OLMo-core trains on: raw tokens under the name `.npy`, and a table of documents.

A loss mask is a second `.npy` with no header. The names are those of OLMo-core's fine-tuning scripts.
"""

import csv
import io
import posixpath
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from prep.formats.format import Flat, IndexRows, ShardShape, Sidecar

TOKENS_WORD, LOSS_MASK_WORD = "token_ids", "labels_mask"
NAME_WITH_LOSS_MASKS, DIGITS_WITH_LOSS_MASKS = f"{TOKENS_WORD}_part_{{number}}", 4


def _table(shape: ShardShape, documents: IndexRows) -> Iterator[bytes]:
    """Yield CSV of start, end, id, file and line. A missing id becomes a number: `17`, or `web/17`."""
    for rows in documents.read("offset", "tokens", "document", "id", "file", "row", "source"):
        number = rows["document"].cast(pa.string())
        name = pc.coalesce(rows["id"], pc.binary_join_element_wise(rows["source"], number, "/"), number)
        columns = (
            rows["offset"],
            pc.add(rows["offset"], rows["tokens"]),
            _on_one_line(name),
            _on_one_line(rows["file"]),
            pc.add(rows["row"], 1),
        )
        csv.writer(text := io.StringIO()).writerows(zip(*(c.to_pylist() for c in columns), strict=True))
        yield text.getvalue().encode()


def _on_one_line(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Escape line breaks: OLMo-core reads each line as a document, even within quotes."""
    return pc.replace_substring(pc.replace_substring(values, "\n", r"\n"), "\r", r"\r")


class Olmo(Flat):
    suffix = ".npy"
    whole_documents = True
    sidecars = (Sidecar(".csv.gz", _table),)
    carries_loss_masks = True
    is_scanned_for_end_token = True

    def loss_mask_file(self, shard_name: str) -> str:
        """The name begins differently, so that no pattern for the shards matches it."""
        folder, base = posixpath.split(shard_name)
        rest = base.removeprefix(TOKENS_WORD) if base.startswith(TOKENS_WORD) else f"_{base}"
        return posixpath.join(folder, LOSS_MASK_WORD + rest)
