"""`source.filter`: drops records by the value of a column, or by the length of their text."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, flags, one_array, string_buffers
from prep.parts.funnel import READ
from prep.recipe import Filter
from prep.records import Column, Kind, Records, drop
from prep.transforms.pipeline_step import COLUMN_FILTER, TEXT_FILTER, PipelineStep

ASCII_WHITE_SPACE = " \t\n\r\v\f"
MOST_BYTES_IN_A_CHARACTER = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ColumnFilter(PipelineStep):
    settings: Filter

    @property
    def step_name(self) -> str:
        return COLUMN_FILTER if self.reads else READ

    @property
    def reads(self) -> tuple[Column, ...]:
        settings = self.settings
        return (
            *(Column(name, "number", f"source.filter.min.{name}") for name in settings.min),
            *(Column(name, "number", f"source.filter.max.{name}") for name in settings.max),
            *(Column(name, self._kind(name), f"source.filter.one_of.{name}") for name in settings.one_of),
            *(Column(name, self._kind(name), f"source.filter.none_of.{name}") for name in settings.none_of),
        )

    def _kind(self, name: str) -> Kind:
        """An object could match no ordinary label, so it is a fault unless the filter lists one, as JSON."""
        listed = (*self.settings.one_of.get(name, ()), *self.settings.none_of.get(name, ()))
        return "label" if any('{"' in label or label == "{}" for label in listed) else "labels"

    @property
    def reasons(self) -> dict[str, str]:
        endings = {
            "missing": "has no value",
            "too_low": "is under filter.min",
            "too_high": "is over filter.max",
            "not_listed": "is not in filter.one_of",
            "excluded": "is in filter.none_of",
        }
        return {f"{each.name}_{end}": f"{each.name} {endings[end]}" for each in self.reads for end in endings}

    def load(self) -> Callable[[Records], Records]:
        unwarned = {
            each.name: each
            for each in self.reads
            if each.kind == "labels" and each.name in self.settings.none_of
        }

        def apply(records: Records) -> Records:
            for column in list(unwarned.values()):
                if _hides_in_a_string(one_array(records[column.field]), self.settings.none_of[column.name]):
                    del unwarned[column.name]
                    log.warning(
                        "The column %r holds lists that are stored as strings, as in a CSV, so none_of does "
                        "not see their items. Store real lists, in parquet or JSON Lines.",
                        column.name,
                    )
            return drop(records, self._failures(records))

        return apply

    def _failures(self, records: Records) -> Iterator[tuple[str, Flags]]:
        settings = self.settings
        # Sorted, so that the order of a config's keys does not decide which reason counts.
        for column in sorted(self.reads, key=lambda column: (column.kind == "number", column.name)):
            name, values = column.name, one_array(records[column.field])
            if column.kind == "number":
                numbers = values.to_numpy(zero_copy_only=False)
                yield f"{name}_missing", np.isnan(numbers)
                yield f"{name}_too_low", numbers < settings.min.get(name, -np.inf)
                yield f"{name}_too_high", numbers > settings.max.get(name, np.inf)
                continue
            if name in settings.one_of:
                yield f"{name}_not_listed", ~is_among(values, settings.one_of[name])
            yield f"{name}_excluded", is_among(values, settings.none_of.get(name, ()))


def is_among(labels: pa.Array, wanted: tuple[str, ...]) -> Flags:
    """A list of labels is among the wanted if any of them is."""
    if pa.types.is_large_list(labels.type):
        found = np.zeros(len(labels), np.bool_)
        owners = np.repeat(np.arange(len(labels)), pc.list_value_length(labels).fill_null(0))
        found[owners[is_among(labels.flatten(), wanted)]] = True
        return found
    forms = [form for label in wanted for form in _written_forms(label)]
    return flags(pc.is_in(labels, pa.array(forms, pa.large_string())))


def _hides_in_a_string(labels: pa.LargeListArray, unwanted: tuple[str, ...]) -> bool:
    """Whether a string such as `['MIT', 'GPL']` has an unwanted item. A real list has several labels."""
    single = labels.filter(pc.equal(pc.list_value_length(labels), 1)).flatten()
    lists = pc.unique(single.filter(pc.starts_with(single, "["))).to_pylist()
    items = {item for text in lists if text not in unwanted for item in re.split("['\"]", text)[1::2]}
    return not items.isdisjoint(unwanted)


def _written_forms(label: str) -> list[str]:
    """A CSV file has no types, so it may write `true` as `True`, or `3` as `3.0`."""
    if label.lower() in ("true", "false"):
        return [label.lower(), label.title(), label.upper()]
    if whole := re.fullmatch(r"(-?\d+)(\.0+)?", label):
        return [label, whole[1], f"{whole[1]}.0", f"{whole[1]}.00"]
    return [label]


@dataclass(frozen=True)
class TextFilter(PipelineStep):
    settings: Filter
    step_name: str = TEXT_FILTER

    @property
    def reasons(self) -> dict[str, str]:
        return {
            "null_text": "The text is null",
            "blank": "Nothing but white space",
            "too_short": "Under filter.min_characters",
            "too_long": "Over filter.max_characters",
        }

    def load(self) -> Callable[[Records], Records]:
        return lambda records: drop(records, self.failures(one_array(records["text"])))

    def failures(self, texts: pa.LargeStringArray) -> Iterator[tuple[str, Flags]]:
        """A text's first byte and its size nearly always give the answer. Only the rest are scanned."""
        yield "null_text", flags(texts.is_null())
        offsets, data = string_buffers(texts)
        sizes = np.diff(offsets)
        if self.settings.drop_blank:
            blank = sizes == 0
            unsure = np.flatnonzero(~blank)
            unsure = unsure[data[offsets[unsure]] <= ord(" ")]
            blank[unsure] = flags(
                pc.match_substring_regex(texts.take(unsure), rf"\A[{ASCII_WHITE_SPACE}]*\z")
            )
            yield "blank", blank
        if self.settings.min_characters is not None:
            yield "too_short", ~_has_at_least(texts, sizes, self.settings.min_characters)
        if self.settings.max_characters is not None:
            yield "too_long", _has_at_least(texts, sizes, self.settings.max_characters + 1)


def _has_at_least(texts: pa.LargeStringArray, sizes: Int64s, characters: int) -> Flags:
    enough = sizes >= characters
    unsure = np.flatnonzero(enough & (sizes < characters * MOST_BYTES_IN_A_CHARACTER))
    enough[unsure] = flags(pc.greater_equal(pc.utf8_length(texts.take(unsure)), characters))
    return enough
