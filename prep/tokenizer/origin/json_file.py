"""Reading a tokenizer's JSON files, with errors that say what lies there instead."""

import codecs
import gc
import json
from pathlib import Path
from typing import Any

import orjson

from prep.errors import UserError

Json = dict[str, Any]

LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"tokenizer.name: cannot read {path}: {error.strerror}.") from error
    if data.startswith(LFS_POINTER):
        raise UserError(f"tokenizer.name: {path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    return data.removeprefix(codecs.BOM_UTF8)


def read_json(path: Path) -> Json:
    try:
        content = _parse(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"tokenizer.name: {path} is not valid JSON: {error}. Download or save it again."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"tokenizer.name: {path} holds no JSON object. Download or save it again.")
    return content


def _parse(data: bytes) -> Any:
    """Parse with the garbage collector paused: it would walk half a million merges again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        content = json.loads(data)  # Python writes Infinity and NaN into configs, and only Python reads them.
        json.dumps(content, ensure_ascii=False).encode()  # It also lets half of a surrogate pair through.
        return content
    finally:
        if collecting:
            gc.enable()
