"""The files of `output.dropped`: a row for each dropped record that is listed."""

import re

import pyarrow as pa

from prep.filenames import DROPPED_NAMES
from prep.output.manifest import Manifest

SAMPLE_SIZE = 100
"""`output.dropped=sample` lists so many records for each source, step and reason."""
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "file": pa.string(),
        "row": pa.int64(),
        "reason": pa.string(),
        "detail": pa.string(),
        "text": pa.string(),
        "step": pa.string(),
    }
)
ENCODING = {"use_dictionary": ["file", "reason", "step", "source"], "write_statistics": ["reason", "step"]}


def dropped_schema(is_mixture: bool) -> pa.Schema:
    return _SCHEMA.append(pa.field("source", pa.string())) if is_mixture else _SCHEMA


def dropped_names(manifest: Manifest) -> list[str]:
    return [file.name for file in manifest.files if not file.split and re.fullmatch(DROPPED_NAMES, file.name)]
