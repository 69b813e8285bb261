"""One Arrow type for each column of a text output, found from all the values that are written.

Arrow's own inference looks at one batch, and its answer depends on the order of the values. Here each batch
gives the set of kinds that it holds, and the sets are united, so no boundary between batches matters.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from functools import cached_property
from itertools import chain
from typing import Any

import pyarrow as pa

from prep.errors import UserError
from prep.formats.json_values import json_text

MOST_FIELDS = 1000
"""An object with more names than this is a map, such as a count for each word, and not a record."""
MOST_LEVELS = 16
"""Parquet's readers limit the depth of a schema."""
_AS_JSON = "json"
_KINDS = {
    bool: "bool",
    float: "float",
    str: "string",
    bytes: "bytes",
    dict: "object",
    list: "list",
    date: "date",
    time: "time",
    timedelta: "duration",
}
_TYPES = [
    (set[str](), pa.null()),
    ({"bool"}, pa.bool_()),
    ({"integer", "negative", "over 53 bits"}, pa.int64()),
    ({"integer", "over 53 bits", "over 63 bits"}, pa.uint64()),
    ({"integer", "negative", "float"}, pa.float64()),
    ({"string"}, pa.string()),
    ({"bytes"}, pa.binary()),
    ({"date"}, pa.date32()),
    ({"time"}, pa.time64("us")),
    ({"duration"}, pa.duration("us")),
    ({"datetime us"}, pa.timestamp("us")),
    ({"datetime ns"}, pa.timestamp("ns")),
    ({"zoned datetime us"}, pa.timestamp("us", "UTC")),
    ({"zoned datetime ns"}, pa.timestamp("ns", "UTC")),
]
"""The kinds of value that each type holds exactly. The first that fits is taken."""


@dataclass
class ColumnType:
    """What has been seen of one column, of one field within it, or of whole records."""

    kinds: set[str] = field(default_factory=set)
    fields: dict[str, "ColumnType"] = field(default_factory=dict)
    """Of its objects, in the order in which they first appear."""
    items: "ColumnType | None" = None
    """Of its lists."""

    @classmethod
    def of(cls, values: Sequence[Any], level: int = 0) -> "ColumnType":
        seen = cls(set(_kinds_of(values)))
        if seen.kinds == {"object"}:
            objects = [each for each in values if each]
            names = dict.fromkeys(chain.from_iterable(objects))
            if len(names) > MOST_FIELDS or level == MOST_LEVELS:
                return cls({_AS_JSON})
            seen.fields = {name: cls.of([each.get(name) for each in objects], level + 1) for name in names}
        elif seen.kinds == {"list"}:
            if level == MOST_LEVELS:
                return cls({_AS_JSON})
            seen.items = cls.of(list(chain.from_iterable(filter(None, values))), level + 1)
        return seen

    def add(self, later: "ColumnType") -> None:
        self.kinds |= later.kinds
        for name, seen in later.fields.items():
            self.fields.setdefault(name, ColumnType()).add(seen)
        if later.items:
            self.items = self.items or ColumnType()
            self.items.add(later.items)
        if len(self.fields) > MOST_FIELDS or _AS_JSON in self.kinds:
            self.kinds, self.fields, self.items = {_AS_JSON}, {}, None

    def as_columns(self) -> dict[str, "ColumnType"]:
        """Given the type of whole records, return that of each column."""
        if _AS_JSON in self.kinds:
            raise UserError(
                f"The documents have over {MOST_FIELDS:,} different columns, which is too many for parquet. "
                "Set output.format=text_jsonl."
            )
        return self.fields

    @cached_property
    def _own_type(self) -> pa.DataType | None:
        """None if no type holds all values. They are then stored as JSON. Ask only after the last `add`."""
        if self.kinds == {"object"} and self.fields:  # Parquet has no struct without fields.
            return pa.struct({name: each.arrow_type for name, each in self.fields.items()})
        if self.kinds == {"list"} and self.items:
            return pa.list_(self.items.arrow_type)
        return next((kind for held, kind in _TYPES if self.kinds <= held), None)

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.string() if self._own_type is None else self._own_type

    def stored_as_json(self, name: str) -> Iterator[str]:
        """Yield the path of the column, or of each field in it, that is stored as JSON."""
        if self._own_type is None:
            yield name
        elif self.items:
            yield from self.items.stored_as_json(name)
        else:
            for inner, each in self.fields.items():
                yield from each.stored_as_json(f"{name}.{inner}")

    @cached_property
    def _holds_json(self) -> bool:
        return any(True for _ in self.stored_as_json(""))

    def array(self, values: Sequence[Any]) -> pa.Array:
        return pa.array(list(map(self._stored, values)) if self._holds_json else values, self.arrow_type)

    def _stored(self, value: Any) -> object:
        if value is None or not self._holds_json:
            return value
        if self._own_type is None:
            return json_text(value)
        if self.items:
            return list(map(self.items._stored, value))
        return {name: self.fields[name]._stored(each) for name, each in value.items()}


def _kinds_of(values: Sequence[Any]) -> Iterator[str]:
    for kind in set(map(type, values)) - {type(None)}:
        if kind is int:
            integers = [each for each in values if type(each) is int]
            yield from _integer_kinds(min(integers), max(integers))
        elif issubclass(kind, datetime):
            unit = "us" if kind is datetime else "ns"
            zones = {each.tzinfo is not None for each in values if type(each) is kind}
            yield from (f"{'zoned ' if is_zoned else ''}datetime {unit}" for is_zoned in zones)
        else:
            yield _KINDS[kind]


def _integer_kinds(least: int, most: int) -> list[str]:
    holds = {
        "integer": True,
        "negative": least < 0,
        "over 53 bits": max(-least, most) > 1 << 53,
        "over 63 bits": most >= 1 << 63,
        "over 64 bits": most >= 1 << 64 or least < -(1 << 63),
    }
    return [kind for kind in holds if holds[kind]]
