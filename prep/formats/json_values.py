"""A document's other columns as JSON, which is how parts hold them, and the values that JSON has no type for.

Such a value is written as a string. For a format with types, a list beside the columns says which strings
stand for what, so that they can be restored. A pickle would be simpler, but loading one can run code.
"""

import base64
import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from operator import getitem
from typing import Any
from uuid import UUID

import numpy as np
import orjson

from prep.sources.other_columns import Fields

ValuePath = tuple[str | int, ...]
Substitute = Callable[[ValuePath, str, str], object]
"""Given a value's path, its kind and its text, returns what to write in its place."""

_ONLY_JSON_TYPES = (
    orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_SUBCLASS
)
_MICROSECOND = timedelta(microseconds=1)


def _nanosecond_timestamp(text: str) -> object:
    """Arrow gives such values in this type, since `datetime` would round them. pandas is slow to import."""
    import pandas  # type: ignore[import-untyped]

    return pandas.Timestamp(text).as_unit("ns")


_PARSERS: dict[str, Callable[[str], object]] = {
    "bytes": base64.b64decode,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "nanoseconds": _nanosecond_timestamp,
    "time": time.fromisoformat,
    "duration": lambda text: int(Decimal(text).scaleb(6)) * _MICROSECOND,
    "not finite": float,
    "wide integer": int,
}
"""By kind. A value of any other kind stays a string."""


class NoJsonError(ValueError):
    """A value cannot be written. The message follows the word "it"."""


def plain_json(columns: Fields, notes: Counter[str]) -> bytes:
    """Return an object that any JSON parser reads. Count the values that had to change in `notes`."""

    def substitute(_: ValuePath, kind: str, text: str) -> object:
        if kind == "wide integer":
            return orjson.Fragment(text)
        notes[_note_for(kind)] += 1
        return None if kind == "not finite" else text

    return _unchanged(columns) or _dumps(_converted(columns, (), substitute))


def typed_json(columns: Fields, notes: Counter[str]) -> bytes:
    """Return what `from_typed_json` restores: an object, or a list of an object and its strings' kinds."""
    kinds: list[tuple[ValuePath, str]] = []

    def substitute(path: ValuePath, kind: str, text: str) -> object:
        if kind in _PARSERS:
            kinds.append((path, kind))
        else:
            notes[_note_for(kind)] += 1
        return text

    return _unchanged(columns) or _dumps([_converted(columns, (), substitute), kinds])


def from_typed_json(data: bytes) -> Fields:
    parsed = orjson.loads(data)
    if type(parsed) is dict:
        return parsed
    columns: Fields = parsed[0]
    for (*outer, last), kind in parsed[1]:
        holder: Any = reduce(getitem, outer, columns)
        holder[last] = _PARSERS[kind](holder[last])
    return columns


def json_text(value: object) -> str:
    """Write a value that `from_typed_json` has given, as JSON that loses none of its content."""

    def substitute(_: ValuePath, kind: str, text: str) -> object:
        return orjson.Fragment(text) if kind == "wide integer" else text

    return (_unchanged(value) or _dumps(_converted(value, (), substitute))).decode()


def _note_for(kind: str) -> str:
    return {"not finite": "non_finite_numbers", "surrogates": "lone_surrogates"}.get(
        kind, "values_as_strings"
    )


def _unchanged(value: object) -> bytes | None:
    """The common case, at the speed of orjson. Return None if the value holds anything that JSON lacks."""
    try:
        data = orjson.dumps(value, option=_ONLY_JSON_TYPES)
    except orjson.JSONEncodeError:
        return None
    return data if b"null" not in data or orjson.loads(data) == value else None  # orjson writes NaN as null.


def _dumps(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        raise NoJsonError(f"has columns that cannot be written as JSON: {error}") from None


def _converted(value: Any, path: ValuePath, substitute: Substitute) -> object:
    if len(path) > 250:  # About where orjson stops.
        raise NoJsonError(f"has the column {path[0]!r}, which is nested too deeply")
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, np.ndarray) and value.ndim:
        value = list(value)
    elif isinstance(value, np.generic | np.ndarray):
        value = str(value) if value.dtype.kind in "mM" else value.item()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # A set's own order differs between processes.
    if isinstance(value, Mapping):
        named = {key if type(key) is str else str(key): each for key, each in value.items()}
        if len(named) < len(value):
            raise NoJsonError(f"has the column {path[0]!r}, in which two keys are the same as text")
        return {key: _converted(each, (*path, key), substitute) for key, each in named.items()}
    if isinstance(value, list | tuple):
        return [_converted(each, (*path, at), substitute) for at, each in enumerate(value)]
    if special := _kind_and_text(value):
        return substitute(path, *special)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, UUID):
        return str(value)
    raise NoJsonError(f"has the type {type(value).__name__} in the column {path[0]!r}, which no format holds")


def _kind_and_text(value: Any) -> tuple[str, str] | None:
    """Return None for a value that needs no substitute."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return "surrogates", value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    elif isinstance(value, float) and not math.isfinite(value):
        return "not finite", "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    elif isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        return "wide integer", str(value)
    elif isinstance(value, bytes | bytearray):
        return "bytes", base64.b64encode(value).decode()
    elif isinstance(value, datetime):
        if value is getattr(sys.modules.get("pandas"), "NaT", None):
            return "not finite", "NaN"
        return "nanoseconds" if getattr(value, "unit", None) == "ns" else "datetime", value.isoformat()
    elif isinstance(value, date):
        return "date", value.isoformat()
    elif isinstance(value, time):
        return "zoned time" if value.tzinfo else "time", value.isoformat()
    elif isinstance(value, timedelta):
        seconds = Decimal(value // _MICROSECOND).scaleb(-6)
        if nanoseconds := getattr(value, "nanoseconds", 0):
            return "fine duration", f"{seconds + Decimal(nanoseconds).scaleb(-9):f}"
        return "duration", f"{seconds:f}"
    elif isinstance(value, Decimal):
        return "decimal", f"{value:f}"
    return None
