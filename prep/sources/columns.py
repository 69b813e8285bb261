"""Finding a column that is not at the top of a record: in nested fields, or in the name of a folder.

A name such as `meta.score` is a path. A field's own name may hold dots too, so longer names are tried first.
In a list, a number picks one item, and a name picks that field of every item.
"""

import os
import re
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from prep.records import find_name
from prep.sources.files import SourceFile

ABSENT = object()
"""Stands for a field that a record does not have, where that differs from null."""
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_INDEX = re.compile(r"^\d+(\.|$)")
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType


@lru_cache(maxsize=256)
def first_steps(path: str, names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return each of these names with which the path can begin, and the rest of the path."""
    cuts = [len(path), *(at for at in range(len(path) - 2, 0, -1) if path[at] == ".")]
    return [(name, path[cut + 1 :]) for cut in cuts if (name := find_name(path[:cut], names))]


def value_at(value: Any, path: str, default: object = None) -> Any:
    """Follow a path through dicts and lists."""
    if not path:
        return value
    if isinstance(value, dict):
        for name, rest in first_steps(path, tuple(value)):
            if (found := value_at(value[name], rest, ABSENT)) is not ABSENT:
                return found
    elif isinstance(value, list):
        first, _, rest = path.partition(".")
        if first.isdecimal():
            return value_at(value[int(first)], rest, default) if int(first) < len(value) else default
        in_items = (value_at(item, path, ABSENT) for item in value if isinstance(item, dict))
        return [each for each in in_items if each is not ABSENT] or default
    return default


class FieldPath(NamedTuple):
    """Where a column is in an Arrow schema."""

    names: tuple[str, ...]
    """The exact names that lead through structs to the field that must be read."""
    type: pa.DataType
    rest: str
    """The path within that field's lists or maps, for `value_at`."""

    @classmethod
    def find(cls, kind: pa.DataType, path: str) -> "FieldPath | None":
        if not path or pa.types.is_null(kind):
            return cls((), kind, path)
        if pa.types.is_struct(kind):
            for name, rest in first_steps(path, tuple(kind.names)):
                if inner := cls.find(kind.field(name).type, rest):
                    return inner._replace(names=(name, *inner.names))
        if pa.types.is_map(kind) and kind.key_type in (pa.string(), pa.large_string(), pa.string_view()):
            return cls((), kind, path)  # A schema does not list a map's keys.
        if isinstance(kind, _LISTS) and cls.find(kind.value_type, _INDEX.sub("", path)):
            return cls((), kind, path)
        return None

    @property
    def value_type(self) -> pa.DataType:
        """The type at the end of the whole path."""
        if self.rest and pa.types.is_map(self.type):
            inner = FieldPath.find(self.type.item_type, self.rest.partition(".")[2])
            return inner.value_type if inner else self.type.item_type
        if self.rest and isinstance(self.type, _LISTS):
            inner = FieldPath.find(self.type.value_type, _INDEX.sub("", self.rest))
            return inner.value_type if inner else self.type
        return self.type

    @property
    def key(self) -> str:
        """Its field's name in the result of `select_fields`."""
        return repr(self.names)


FieldPaths = tuple[FieldPath | None, ...]
"""One for each column of a request. None for an optional column that the file lacks."""


def select_fields(table: pa.Table, paths: FieldPaths) -> pa.Table:
    """Take the fields out of their structs, without copying their values."""
    selected = table.select([])
    for key, names in {path.key: path.names for path in paths if path}.items():
        array = table[names[0]] if names else table.to_struct_array()
        for name in names[1:]:
            array.validate()
            array = pc.struct_field(array, [array.type.get_field_index(name)])
        selected = selected.append_column(key, array)
    # Arrow loses count of a table's rows if it has no column, as when all the wanted ones are optional.
    return selected if selected.num_columns else pa.table({"": pa.nulls(len(table))})


def repeats_a_name(kind: pa.DataType) -> bool:
    """Whether a struct in it has two fields of one name, which no dict can hold."""
    fields = [kind.field(at) for at in range(kind.num_fields)]
    return len({each.name for each in fields}) < len(fields) or any(repeats_a_name(f.type) for f in fields)


def nested_names(record: dict[str, Any] | pa.StructType) -> Iterator[str]:
    """Yield the path of every field, the outer ones first."""
    waiting = deque([("", record)])
    while waiting:
        prefix, outer = waiting.popleft()
        for name, inner in outer.items() if isinstance(outer, dict) else ((f.name, f.type) for f in outer):
            yield f"{prefix}{name}"
            if isinstance(inner, dict | pa.StructType):
                waiting.append((f"{prefix}{name}.", inner))


def partitions_of(file: SourceFile) -> dict[str, str | None]:
    """Return the columns that Hive, Spark and others store as folders, as in `language=en/part-0.parquet`."""
    folders = re.findall(rb"/([^/=]+)=([^/]*)(?=/)", os.fsencode(file.shown))
    pairs = (map(unquote, folder) for folder in folders)
    return {name: None if value == HIVE_NULL else value for name, value in pairs}
