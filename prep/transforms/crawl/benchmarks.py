"""Reads a benchmark's items from files or from the Hub, with the readers of any other input."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prep import storage
from prep.errors import UserError
from prep.recipe import Source
from prep.records import Column, Fault, find_name
from prep.sources import readers
from prep.sources.columns import value_at
from prep.sources.files import Slice, SourceFile
from prep.sources.other_columns import Fields, unpack
from prep.sources.pin import pin_input
from prep.sources.records import Request
from prep.sources.selection import named_format
from prep.transforms.word_hashes import hash_words

ID_COLUMNS = ("id", "task_id", "question_id", "unique_id")
SPLITS = ("test", "validation")
"""Of a Hub data set, the first of these that it has is read, or else its only split."""
HUB_FORM = "OWNER/NAME:CONFIG:SPLIT"
MOST_WORDS_IN_A_COLUMN_NAME = 5
FEWEST_NESTED_ITEMS = 10
"""Fewer objects within one object may be the turns or the choices of a single item."""

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?", re.ASCII)
_WHOLE_RECORD = Column("", "record", required=False, besides="text")
_TEXT = Column("text", "text", required=False)


class BenchmarkItem(NamedTuple):
    name: str
    """Its own id, or else its place in its file."""
    fields: Fields

    def texts(self, columns: Sequence[str]) -> list[str]:
        """Return the strings in these columns, or in all of them, however they are nested."""
        return list(_strings_in([value_at(self.fields, name) for name in columns] or self.fields))


@dataclass(frozen=True)
class BenchmarkData:
    given: str
    """As the user names it."""
    name: str
    items: list[BenchmarkItem]

    @classmethod
    def read(cls, given: str) -> "BenchmarkData":
        try:
            name, files = _find(given)
            items = [item for file in files for item in _items_of(file, names_file=len(files) > 1)]
        except UserError as error:
            raise UserError(_in_own_terms(str(error))) from None
        if len(items) == 1:
            items = list(_items_within(items[0].fields)) or items
        if not items:
            raise UserError(f"{storage.shown(given)} holds no items. Check it, or remove it from against.")
        return cls(storage.shown(given), name, items)


def _find(given: str) -> tuple[str, Sequence[SourceFile]]:
    hub = _HUB_NAME.fullmatch(given)
    if hub and not any(named_format(hub[1])) and not Path(hub[1]).parent.is_dir():
        from prep.sources.hub import dataset_files  # The Hub's client is slow to import.

        repository, revision, config, split = hub.groups()
        source = Source(
            dataset=repository, revision=revision, config=config or None, split=split or SPLITS[0]
        )
        return given, dataset_files(source, fallbacks=() if split else SPLITS[1:])[0]
    files = pin_input(Source(path=(given,), split=SPLITS[0]), lambda _: set()).files
    name = posixpath.basename(storage.shown(storage.absolute(given)))
    return re.sub(r"(\.[a-z]\w*){1,2}$", "", name, flags=re.IGNORECASE) or name, files


def _items_of(file: SourceFile, names_file: bool) -> Iterator[BenchmarkItem]:
    # In plain text, each line is an item.
    request = Request(Source(separator="\n"), (_TEXT, _WHOLE_RECORD))
    checked = set[str]()  # An archive may hold several tables.
    for batch in readers.read(Slice.whole(file), request):
        records = batch.records
        columns = (records[name].to_pylist() for name in ("file", "row", "reason", "detail", _TEXT.field))
        for fields, name, row, reason, detail, text in zip(
            unpack(records[_WHOLE_RECORD.field]), *columns, strict=True
        ):
            if reason:
                raise UserError(readers.explain_fault(file.holding(name), row, Fault(reason, detail), False))
            if not fields and not (text and text.strip()):  # A blank line.
                continue
            prefix = f"{name}, " if names_file or name != file.name else ""
            if name not in checked:
                checked.add(name)
                if named_format(name)[0] == "csv" and _is_an_item(header := list(fields)):
                    yield BenchmarkItem(f"{prefix}line 1", dict(zip(header, header, strict=True)))
            place = f"line {row + 1}" if file.format == "text" else readers.name_row(file, row)
            yield BenchmarkItem(
                prefix + (_own_id(fields) or place), fields if text is None else {"text": text} | fields
            )


def _own_id(fields: Fields) -> str | None:
    ids = (fields[found] for column in ID_COLUMNS if (found := find_name(column, fields)))
    return next((str(each) for each in ids if each is not None), None)


def _is_an_item(header: list[str]) -> bool:
    """Some tables have no header, such as MMLU's. The reader then takes their first item for one."""
    words = hash_words(pa.array(header, pa.large_string()))
    return bool((np.diff(words.offsets) > MOST_WORDS_IN_A_COLUMN_NAME).any())


def _items_within(whole: Fields) -> Iterator[BenchmarkItem]:
    """Some benchmarks are one JSON object. Their items are its values, or are in its lists."""
    lists = (
        {f"{key}[{at}]": each for at, each in enumerate(value)}
        for key, value in whole.items()
        if isinstance(value, list)
    )
    groups = [group for group in (whole, *lists) if all(isinstance(each, dict) for each in group.values())]
    if sum(map(len, groups)) >= FEWEST_NESTED_ITEMS:
        for group in groups:
            yield from (BenchmarkItem(_own_id(fields) or place, fields) for place, fields in group.items())


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(each)


def _in_own_terms(message: str) -> str:
    """The readers' messages name keys of `source`, which do not apply to a benchmark."""
    message = re.sub(r"source\.(path|split): ", "", message)
    message = re.sub(r",? or leave (it|the file) out with source\.exclude", "", message)
    return message.replace("source.config", f"the config, as in {HUB_FORM}")
