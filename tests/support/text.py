"""Reading an output of text without shardmill's help."""

import gzip
import json

import pyarrow.parquet as pq
from backports import zstd

from prep.formats import FORMATS
from prep.formats.text import TextFormat

TEXT_FORMATS = [name for name in FORMATS if isinstance(FORMATS[name], TextFormat)]
TOKEN_FORMATS = [name for name in FORMATS if name not in TEXT_FORMATS]


def rows_of(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    data = {".zst": zstd.decompress, ".gz": gzip.decompress, ".jsonl": bytes}[path.suffix](path.read_bytes())
    return [json.loads(line, parse_constant=_refuse) for line in data.split(b"\n")[:-1]]


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def rows(output, split="train"):
    return [row for name in output.names(split) for row in rows_of(output.folder / name)]


def texts(output, split="train"):
    return [row["text"] for row in rows(output, split)]
