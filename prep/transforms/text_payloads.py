"""The last transform of a text output: it turns each document's text and other columns into payloads."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from prep.arrays import Int64s, with_columns
from prep.formats.json_values import NoJsonError, plain_json, typed_json
from prep.formats.text import MIXTURE_SOURCE, OWN_COLUMNS, TextFormat
from prep.recipe import Source
from prep.records import COLUMNS, NOTE_PREFIX, RECORD_PREFIX, TEXT, Column, Records, find_name, is_kept
from prep.sources.columns import ABSENT, first_steps, value_at
from prep.sources.other_columns import Fields
from prep.sources.values import as_label
from prep.transforms.pipeline_step import PipelineStep
from prep.transforms.template import Templates
from prep.transforms.user_calls import dicts_of
from prep.transforms.verdicts import DropVerdict, with_verdicts

RENAMING_PREFIX = "source_"
_OWN_NAMES = (*OWN_COLUMNS.names, MIXTURE_SOURCE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextPayloads(PipelineStep):
    text_column: str | None
    """The input's column that has become the text, if just one has."""
    id_column: str | None

    to_json: ClassVar = staticmethod(plain_json)

    @staticmethod
    def of(source: Source, format_: TextFormat) -> "TextPayloads":
        kind = TypedTextPayloads if format_.has_types else TextPayloads
        is_plain = Templates.parse(source).is_plain
        if not is_plain and any(each.kind == "pii" for each in source.transforms):
            log.warning(
                "pii cleans only the text. The columns that the template has filled into it are written too, "
                "as they were read. To blank them, add a function that sets them to None."
            )
        return kind(source.text_column if is_plain else None, source.id_column)

    @property
    def reads(self) -> tuple[Column, ...]:
        return (Column("", "record", "output.format", required=False, besides=self.text_column),)

    def load(self) -> Callable[[Records], Records]:
        return self._apply

    def _apply(self, records: Records) -> Records:
        kept = is_kept(records)
        wanted = records.select(
            ["id", *(each for each in records.column_names if each.startswith(RECORD_PREFIX))]
        )
        wanted = wanted if kept.all() else wanted.filter(kept)
        stored = [b""] * len(records)
        verdicts: list[DropVerdict | None] = [None] * len(records)
        noted: Counter[str] = Counter()
        notes: dict[str, Int64s] = {}
        for at, id_, columns in zip(
            np.flatnonzero(kept).tolist(),
            wanted["id"].to_pylist(),
            dicts_of(wanted, *self.reads),
            strict=True,
        ):
            try:
                stored[at] = self.to_json(self._beside_our_own(columns, id_), noted)
            except NoJsonError as error:  # The record counts as unreadable, so `source.on_error` applies.
                verdicts[at] = DropVerdict("not_text", f"it {error}")
            while noted:
                name, count = noted.popitem()
                _note_column(notes, NOTE_PREFIX + name, records)[at] += count
        payloads = {
            TEXT: records["text"].cast(pa.large_binary()),
            COLUMNS: pa.array(stored, pa.large_binary()),
        }
        return with_verdicts(with_columns(records, payloads | notes), verdicts)

    def _beside_our_own(self, columns: Fields, id_: str | None) -> Fields:
        """Leave out what has become the text and the id, and rename what else has one of our names."""
        if self.text_column and "." in self.text_column:
            columns = _without_path(columns, self.text_column)
        name = "id" if "id" in columns or self.id_column else _other_spelling_of_id(columns, id_)
        if name in columns and (
            (value := columns[name]) is None or (value if type(value) is str else as_label(value)) == id_
        ):
            del columns[name]
        if names := _renamed(tuple(columns)):
            return dict(zip(names, columns.values(), strict=True))
        return columns


class TypedTextPayloads(TextPayloads):
    """For a format that keeps the types which JSON lacks."""

    to_json: ClassVar = staticmethod(typed_json)


@lru_cache(maxsize=256)
def _renamed(names: tuple[str, ...]) -> list[str] | None:
    """Return None if all names can stay. Case is ignored, since Spark refuses a column `ID` beside `id`."""
    taken, result = {str(name).lower() for name in names}, list(names)
    for at, name in enumerate(map(str, names)):
        if name.lower() in _OWN_NAMES:
            while name.lower() in taken:
                name = RENAMING_PREFIX + name
            taken.add(name.lower())
            result[at] = name
    return None if result == list(names) else result


def _other_spelling_of_id(columns: Fields, id_: str | None) -> str:
    return (id_ is not None and find_name("id", columns)) or "id"


def _without_path(value: Any, path: str) -> Any:
    """Remove a nested field, so that the text as it was read does not pass by the transforms.

    What this leaves empty is removed too. In a list, it becomes null.
    """
    if not path:
        return None
    if isinstance(value, dict):
        for name, rest in first_steps(path, tuple(value)):
            if value_at(value[name], rest, ABSENT) is not ABSENT:
                inner = _without_path(value[name], rest)
                return value | {name: inner} if inner else {key: value[key] for key in value if key != name}
    elif isinstance(value, list) and (first := path.partition(".")[0]).isdecimal():
        at, rest = int(first), path[len(first) + 1 :]
        return [*value[:at], _without_path(value[at], rest) or None, *value[at + 1 :]]
    return value


def _note_column(notes: dict[str, Int64s], name: str, records: Records) -> Int64s:
    if name not in notes:
        notes[name] = np.zeros(len(records), np.int64)
        if name in records.column_names:
            notes[name] += np.asarray(records[name].fill_null(0))
    return notes[name]
