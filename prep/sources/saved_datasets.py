"""Folders that `save_to_disk` of the `datasets` library has written."""

import posixpath
from collections.abc import Mapping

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
        if base == "dataset_dict.json" and (splits := _listed(entry, "splits")) is not None:
            if split not in splits or key != "source.path":
                raise UserError(_choose_a_split(entry, splits, split, key))
            others = tuple(posixpath.join(folder, other, "") for other in splits if other != split)
            unwanted |= {each for each in entries if each.startswith(others)}
        if base == "state.json" and (files := _listed(entry, "_data_files")) is not None:
            data = {posixpath.join(folder, file) for file in files}
            if missing := [each for each in sorted(data - entries.keys()) if not _exists(entry, each)]:
                raise UserError(
                    f"{storage.shown(entry.uri)} lists {posixpath.basename(missing[0])}, which is missing. "
                    "Copy the folder again."
                )
            unwanted |= {each for each in entries if posixpath.dirname(each) == folder} - data
    return unwanted


def _exists(state: storage.Entry, name: str) -> bool:
    return bool(storage.stat(storage.join(posixpath.dirname(state.uri), posixpath.basename(name))))


def _listed(entry: storage.Entry, field: str) -> list[str] | None:
    """Return the splits or files that a field lists; None if the file is another program's."""
    try:
        listed = orjson.loads(storage.read_if_present(entry.uri) or b"")[field]
        return [str(each["filename"] if isinstance(each, dict) else each) for each in listed]
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return None


def _choose_a_split(entry: storage.Entry, splits: list[str], split: str, key: str) -> str:
    holds = f"{key}: {posixpath.dirname(storage.shown(entry.uri))} holds the splits {', '.join(splits)}."
    if key != "source.path":
        return f"{holds} Name the folder of one."
    return f"{holds} Set source.split to one of them, not {split}.{did_you_mean(split, splits)}"
