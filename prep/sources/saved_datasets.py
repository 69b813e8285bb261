"""Folders that `save_to_disk` of the `datasets` library has written."""

import posixpath
from collections.abc import Mapping
from typing import Any

import orjson

from prep import storage
from prep.errors import UserError, did_you_mean


def not_the_data(entries: Mapping[str, storage.Entry], split: str, key: str) -> set[str]:
    """Return the names in such folders that are not input: other splits, and what `map` has cached.

    `entries` are by name below the input's root. `key` names the setting that gave the folder.
    """
    unwanted: set[str] = set()
    for name, entry in entries.items():
        folder, base = posixpath.split(name)
        if base == "dataset_dict.json" and isinstance(splits := _object(entry).get("splits"), list):
            if split not in splits or key != "source.path":
                raise UserError(_choose_a_split(entry, splits, split, key))
            others = tuple(posixpath.join(folder, other, "") for other in splits if other != split)
            unwanted |= {each for each in entries if each.startswith(others)}
        if base == "state.json" and isinstance(listed := _object(entry).get("_data_files"), list):
            data = {posixpath.join(folder, file["filename"]) for file in listed}
            if missing := [each for each in sorted(data - entries.keys()) if not _exists(entry, each)]:
                raise UserError(
                    f"{storage.shown(entry.uri)} lists {posixpath.basename(missing[0])}, which is missing. "
                    "Copy the folder again."
                )
            unwanted |= {each for each in entries if posixpath.dirname(each) == folder} - data
    return unwanted


def _exists(state: storage.Entry, name: str) -> bool:
    return bool(storage.stat(storage.join(posixpath.dirname(state.uri), posixpath.basename(name))))


def _object(entry: storage.Entry) -> dict[str, Any]:
    try:
        value = orjson.loads(storage.read_if_present(entry.uri) or b"")
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def _choose_a_split(entry: storage.Entry, splits: list[str], split: str, key: str) -> str:
    holds = f"{key}: {posixpath.dirname(storage.shown(entry.uri))} holds the splits {', '.join(splits)}."
    if key != "source.path":
        return f"{holds} Name the folder of one."
    return f"{holds} Set source.split to one of them, not {split}.{did_you_mean(split, splits)}"
