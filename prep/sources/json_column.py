"""Columns of the kind `json`: each value as JSON, whatever the file's format.

This is for nested values whose keys and numbers matter, such as a tool call. In an Arrow struct, every value
has the keys of all others, and 1 becomes 1.0 if another is 1.5.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from prep.records import Column, Fault, undecodable

_EXACTLY = b" "
"""Begins a value with an integer of over 64 bits, which orjson would read as a float."""
_LONG_NUMBER = re.compile(r"[0-9]{19}")
_EXPONENT = r"\de\+?\d{2,3}(?:[],}]|$)"
_WRITES_A_PLUS = b"+" in orjson.dumps(1e25)
_LARGEST_EXACT_FLOAT = 2**53


def dumps(value: object) -> bytes:
    try:
        return orjson.dumps(value, default=_plain)
    except orjson.JSONEncodeError:
        return _EXACTLY + json.dumps(value, default=_plain, ensure_ascii=False).encode()


def loads(data: bytes) -> Any:
    """Undo `dumps`."""
    return json.loads(data) if data.startswith(_EXACTLY) else orjson.loads(data)


def parse(text: str) -> Any:
    """Parse JSON that a record holds as a string. Raise `ValueError` if it is not JSON."""
    value = orjson.loads(text)
    return json.loads(text) if _LONG_NUMBER.search(text) else value


def from_python(values: Sequence[object], column: Column, faults: dict[int, Fault]) -> pa.LargeBinaryArray:
    with suppress(orjson.JSONEncodeError):  # Nearly always, no value needs the care below.
        plain = [None if value is None else orjson.dumps(value, _plain) for value in values]
        return pa.array(plain, pa.large_binary())
    packed: list[bytes | None] = []
    for value in values:
        try:
            packed.append(None if value is None else dumps(value))
        except (RecursionError, TypeError, ValueError) as error:
            fault = Fault("not_text", f"{column.name} cannot be written as JSON: {error}")
            is_undecodable = isinstance(error, UnicodeDecodeError)
            faults.setdefault(len(packed), undecodable(column.name, error) if is_undecodable else fault)  # type: ignore[arg-type]
            packed.append(None)
    return pa.array(packed, pa.large_binary())


def may_be_rounded(packed: pa.LargeBinaryArray) -> bool:
    """Whether a value may hold a float so large that it was an integer before orjson read it."""
    if _WRITES_A_PLUS:  # Text has few, so a pattern that begins with one is quick to rule out.
        packed = packed.filter(pc.match_substring_regex(packed, r"\+\d\d"))
    return bool(pc.any(pc.match_substring_regex(packed, _EXPONENT)).as_py())


def from_arrow(array: pa.Array, column: Column, faults: dict[int, Fault]) -> pa.LargeBinaryArray:
    """Undo what Arrow has done to the values: leave out a struct's nulls, and write 1.0 as 1."""
    try:
        values = array.to_pylist(maps_as_pydicts="lossy" if "map<" in str(array.type) else None)
    except UnicodeDecodeError:
        values = [_value_at(array, at, column, faults) for at in range(len(array))]
    if restore := _restorer(array.type):
        values = [None if value is None else restore(value) for value in values]
    return from_python(values, column, faults)


def _value_at(array: pa.Array, at: int, column: Column, faults: dict[int, Fault]) -> object:
    try:
        return array[at].as_py(maps_as_pydicts="lossy")
    except UnicodeDecodeError as error:
        faults.setdefault(at, undecodable(column.name, error))
        return None


def _restorer(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """Return a function for the values of this type that are not null, or None if they need none."""
    if isinstance(kind, pa.JsonType):
        return _parsed
    if pa.types.is_floating(kind):
        return _whole
    if pa.types.is_struct(kind):
        inner = {field.name: restore for field in kind if (restore := _restorer(field.type))}
        return lambda fields: {
            name: inner[name](value) if name in inner else value
            for name, value in fields.items()
            if value is not None
        }
    if pa.types.is_map(kind):
        each = _restorer(kind.item_type)
        return each and (lambda items: {key: v if v is None else each(v) for key, v in items.items()})
    if kind.num_fields == 1 and (item := _restorer(kind.field(0).type)):
        return lambda items: [value if value is None else item(value) for value in items]
    return None


def _parsed(text: str) -> Any:
    try:
        return parse(text)
    except ValueError:
        return text


def _whole(number: float) -> float:
    return int(number) if float(number).is_integer() and abs(number) < _LARGEST_EXACT_FLOAT else number


def _plain(value: object) -> object:
    """Stands in for a value that JSON lacks."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    return str(value)
