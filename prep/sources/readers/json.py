"""JSON: a record on each line, an array of records, or indented objects one after another."""

import codecs
import json
import math
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from prep.arrays import Int64s
from prep.errors import UserError
from prep.recipe import Source
from prep.records import BROKEN_FILE, NOTE_PREFIX, Column, Fault, too_large, undecodable
from prep.sources import json_column, other_columns
from prep.sources.columns import ABSENT, nested_names, value_at
from prep.sources.content import head_of
from prep.sources.cutting import (
    WHITE_SPACE,
    RecordRun,
    RecordStart,
    Separator,
    count_lines,
    has_more_than,
    scanned,
    separated,
)
from prep.sources.files import Slice, SourceFile
from prep.sources.readers.json_bulk import BulkParser
from prep.sources.readers.json_layout import JsonLayout
from prep.sources.records import Batch, Reader, Request, missing_column, record_table
from prep.sources.values import Faults, from_python, nulls, values_within

Object = dict[str, Any]

_ESCAPE = re.compile(
    rb"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2})|\\)",
)
"""A surrogate pair, a lone half (the group), or an escaped backslash, which may be followed by a `u`."""
_STRING_OR_CONSTANT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|Infinity)')
_CONSTANTS = {b"NaN": b"null", b"Infinity": b"1e308"}
"""What orjson reads in their place. For so large a float, `_restore_exact_numbers` parses again."""
_FIRST_IS_A_STRING = re.compile(rb'[\s\[]*+(?:null[\s,]*+)*+"')
_AN_OBJECT = re.compile(rb'\{\s*+"[^",\n]*+"\s*+:')
_EXACT = json.JSONDecoder(parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.get)
"""It is slower than orjson, which has no infinity, and rounds an integer of over 64 bits to a float."""
MOST_OBJECTS_IN_A_BAD_LINE = 2
"""`cat` leaves two on a line, if a file lacks its last line end. With more, a file has lost its line ends."""
BYTES_SEARCHED_FOR_COLUMNS = 64 << 20
"""Writers may omit null fields, so a column counts as missing only if it is absent from this many bytes."""
LINE_END = Separator(b"\n")


class Repaired(NamedTuple):
    """An object in which each lone surrogate has become U+FFFD, and each NaN null."""

    fields: Object
    with_question_marks: Object
    """The same object with `?` instead. Comparing the two counts the replacements in the wanted fields."""
    nans: int


Parsed = Object | Repaired | Fault
ParsedRuns = Generator[tuple[RecordRun, Int64s, Iterable[Parsed | None]]]
"""Each run, its rows that hold more than white space, and what those hold. Lines are parsed on demand."""


def parse(text: bytes | memoryview, file: SourceFile, string_key: str | None) -> Parsed | None:
    """Return None for white space."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return _parse_leniently(bytes(text), file, string_key)
    return value if type(value) is dict else _as_object(value, bytes(text), string_key)


def _parse_leniently(text: bytes, file: SourceFile, string_key: str | None) -> Parsed | None:
    """Also accept NaN, Infinity, lone surrogates, and a byte-order mark left by joining files."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if not text or text.isspace():
        return None
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return undecodable("it", error, head_of(file).encoding)
    nans = 0
    if b"NaN" in text or b"Infinity" in text:
        nans = _STRING_OR_CONSTANT.findall(text).count(b"NaN")
        text = _STRING_OR_CONSTANT.sub(lambda match: _CONSTANTS.get(match[1], match[0]), text)
    whole, marked = _without_lone_surrogates(text), _without_lone_surrogates(text, rb"\u003f")
    try:
        value = orjson.loads(whole)
    except orjson.JSONDecodeError as error:
        # After a whole first value, the scanner's view of the quotes can be trusted.
        if "after document" in error.msg and (count := _count_objects(text)) > MOST_OBJECTS_IN_A_BAD_LINE:
            return Fault(BROKEN_FILE, f"it holds {count:,} objects, which need a line each")
        return Fault("invalid_json", f"it is not JSON: {error.msg}")
    if isinstance(fields := _as_object(value, text, string_key), Fault):
        return fields
    if whole == marked:
        return Repaired(fields, fields, nans) if nans else fields
    return Repaired(fields, _fields_of(_as_object(orjson.loads(marked), text, string_key)), nans)


def _without_lone_surrogates(text: bytes | memoryview, escape: bytes = rb"\ufffd") -> bytes:
    return _ESCAPE.sub(lambda match: escape if match[1] else match[0], text)


def _count_objects(text: bytes) -> int:
    return len(JsonLayout(False, RecordStart(0, 1)).end_finder()(text)) if b"{" in text[:16] else 0


def _as_object(value: object, text: bytes, string_key: str | None) -> Object | Fault:
    if isinstance(value, dict):
        return value
    if string_key and isinstance(value, str | None):
        return {string_key: value}
    count = sum(type(each) is dict for each in value) if isinstance(value, list) else 0
    if count > MOST_OBJECTS_IN_A_BAD_LINE:
        return Fault(BROKEN_FILE, f"it is a list of {count:,} objects, which need to be records of their own")
    return Fault("invalid_json", f"it is not a JSON object but {text.strip()[:40].decode(errors='ignore')}")


def _fields_of(parsed: Parsed | None) -> Object:
    return parsed if isinstance(parsed, dict) else parsed.fields if isinstance(parsed, Repaired) else {}


def _records(
    file: SourceFile,
    run: RecordRun,
    first_row: int,
    rows: Int64s,
    parsed: list[Parsed | None],
    request: Request,
) -> pa.Table:
    if len(present := [each for each in parsed if each is not None]) < len(parsed):
        rows = rows[[each is not None for each in parsed]]
    unusual = {at: each for at, each in enumerate(present) if type(each) is not dict}
    objects: Any = [_fields_of(each) for each in present] if unusual else present
    faults = {at: each for at, each in unusual.items() if isinstance(each, Fault)}
    names = frozenset().union(*objects)
    values = {}
    for column in request.columns:
        if column.kind == "record" and (packed := other_columns.from_json(objects, column)) is not None:
            values[column] = packed
            continue
        if (found := _values(objects, column, names)) is None:
            values[column] = nulls(column, len(objects))
            continue
        if column.kind == "json":
            # Searching the JSON is far quicker than a walk through the values.
            values[column] = from_python(found, column, faults)
            if not json_column.may_be_rounded(values[column]):
                continue
        if column.kind not in ("text", "number"):
            _restore_exact_numbers(found, column, run, rows, faults)
        values[column] = from_python(found, column, faults)
    records = record_table(file, first_row + rows, values, faults)
    if repaired := {at: each for at, each in unusual.items() if isinstance(each, Repaired)}:
        notes = {"lone_surrogates": [_count_replaced(each, request) for each in repaired.values()]}
        if _reads_whole_records(request):  # Otherwise no NaN is handed on.
            notes["nans_in_json"] = [each.nans for each in repaired.values()]
        for name, found_counts in notes.items():
            counts = np.zeros(len(rows), np.int64)
            counts[list(repaired)] = found_counts
            records = records.append_column(NOTE_PREFIX + name, pa.array(counts))
    return records


@lru_cache(maxsize=1024)
def _matching_names(column: Column, names: frozenset[str]) -> list[str]:
    return [name for name in names if column.find_in([name])]


def _values(objects: Sequence[Object], column: Column, names: frozenset[str]) -> list[object] | None:
    """Return None if no object has the column."""
    if column.kind == "record":
        return list(objects)
    matching = _matching_names(column, names)
    if "." in column.name or len(matching) > 1:
        return [value_at(each, column.name) for each in objects]
    return [each.get(matching[0]) for each in objects] if matching else None


def _restore_exact_numbers(
    values: list[object], column: Column, run: RecordRun, rows: Int64s, faults: Faults
) -> None:
    """Parse a record again if its value holds a float that may have been an integer, or infinite."""
    if {float, list, dict}.isdisjoint(map(type, values)):
        return
    for at, value in enumerate(values):
        if any(type(each) is float and abs(each) >= 2**63 for each in values_within(value)):
            (record,) = run.records(rows[at : at + 1])
            text = _without_lone_surrogates(record).decode("utf-8-sig").lstrip()
            try:
                values[at] = value_at(_EXACT.raw_decode(text)[0], column.name)
            except RecursionError:
                faults[at] = Fault("invalid_json", "it is nested too deeply")


def _reads_whole_records(request: Request) -> bool:
    return any(column.kind == "record" for column in request.columns)


def _count_replaced(repaired: Repaired, request: Request) -> int:
    def count(fields: Object) -> int:
        wanted = (each for each in request.columns if each.kind in ("text", "printed", "json"))
        texts = values_within(
            fields if _reads_whole_records(request) else [value_at(fields, each.name) for each in wanted]
        )
        return sum(text.count("\ufffd") for text in texts if isinstance(text, str))

    return count(repaired.fields) - count(repaired.with_question_marks)


def _parsed_elements(piece: Slice, layout: JsonLayout, source: Source, in_full: bool) -> ParsedRuns:
    file, string_key = piece.file, _string_key(piece.file, source)

    def parse_element(record: bytes, ends_file: bool) -> Parsed | None:
        if layout.is_array and ends_file and not (record := record.rstrip()).endswith(b"]"):
            return Fault(BROKEN_FILE, "the file is cut off, or has more after the array's end")
        parsed = parse(record[:-1] if layout.is_array else record, file, string_key)
        if isinstance(parsed, Fault) and parsed.reason == "invalid_json" and re.search(rb"[{}]", record):
            # Without line ends to go by, nobody knows where a broken object ends.
            return parsed._replace(reason=BROKEN_FILE)
        return parsed

    for run, place in scanned(layout.within(piece), layout, source.max_document_bytes, in_full):
        # An element's comma is no content. The end of the file is parsed even if it is empty.
        is_filled = has_more_than(WHITE_SPACE, run.data, run.starts, run.stops - layout.is_array)
        rows = np.flatnonzero(is_filled | run.ends_file)
        records = list(map(bytes, run.records(rows)))
        parsed = [parse_element(record, run.ends_file) for record in records]
        line, counted = place.line, 0
        for at, each in enumerate(parsed):
            if isinstance(each, Fault):
                start = run.stops[rows[at]] - len(records[at].lstrip())
                line, counted = line + count_lines(run.data[counted:start]), start
                parsed[at] = each.at_line(line)
        yield run, rows, parsed


def _string_key(file: SourceFile, source: Source) -> str | None:
    """Return the column that a record stands for if it is a plain string. Among objects, one is a fault."""
    head = head_of(file).text
    holds_strings = file.records_key or (_FIRST_IS_A_STRING.match(head) and not _AN_OBJECT.search(head))
    return source.text_column if holds_strings else None


def read(piece: Slice, request: Request) -> Iterator[Batch]:
    file, row = piece.file, 0
    is_checked = piece.start > 0
    bulk = None if JsonLayout.of(file) else BulkParser(request.columns)
    for run, rows, unparsed in _parsed_runs(piece, request.source):
        if bulk and (values := bulk.parse(run, rows)):
            records = record_table(file, row + rows, values, {})
        else:
            parsed = list(unparsed)
            first = _fields_of(parsed[0]) if parsed else {}
            if not is_checked and _missing_columns(file, first, request.columns):
                check(file, request)
            is_checked = True
            records = _records(file, run, row, rows, parsed, request)
            if bulk:
                bulk.learn_from([each for each in parsed if type(each) is dict])
        row += len(run)
        yield Batch(records, row, run.stored_bytes)


def count_rows(piece: Slice, source: Source) -> int:
    if layout := JsonLayout.of(piece.file):
        return sum(len(run) for run, _ in scanned(layout.within(piece), layout, source.max_document_bytes))
    return sum(map(len, separated(piece, LINE_END, source.max_document_bytes)))


def check(file: SourceFile, request: Request) -> None:
    seen: Object = {}
    missing, searched = request.columns, 0
    with closing(_parsed_runs(Slice.whole(file), request.source, in_full=False)) as runs:
        for run, _, parsed in runs:
            for fields in map(_fields_of, parsed):
                if any("." in column.name for column in missing) or not fields.keys() <= seen.keys():
                    seen |= {name: value or seen.get(name) for name, value in fields.items()}
                    if not (missing := _missing_columns(file, fields, missing)):
                        return
            if (searched := searched + int(np.sum(run.stops - run.starts))) > BYTES_SEARCHED_FOR_COLUMNS:
                break
    if seen:
        hint = " For a tree of code, set source.format=text." if file.format == "json" else ""
        lists = (name for name in islice(nested_names(seen), 1000) if isinstance(value_at(seen, name), list))
        if not file.records_key and missing[0].kind == "text" and (name := next(lists, None)):
            hint = f" If the records are in one of its lists, name that, as in source.field={name}.{hint}"
        raise missing_column(file, missing[0], nested_names(seen), hint)


def _missing_columns(file: SourceFile, fields: Object, columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """Return the required columns that an object does not have. Raise if it is a whole table."""
    for column in columns:
        value = value_at(fields, column.name)
        # If it were only a bad record, source.on_error=skip would drop the whole table.
        is_by_row_number = isinstance(value, dict) and value and all(map(str.isdecimal, value))
        if column.kind in ("text", "printed") and is_by_row_number:
            raise UserError(
                f"{file.shown} holds a table by columns, as pandas writes by default. "
                "Write it with to_json(orient='records', lines=True)."
            )
    return tuple(
        column for column in columns if column.required and value_at(fields, column.name, ABSENT) is ABSENT
    )


def _parsed_runs(piece: Slice, source: Source, in_full: bool = True) -> ParsedRuns:
    most = source.max_document_bytes
    if layout := JsonLayout.of(piece.file):
        runs = _parsed_elements(piece, layout, source, in_full)
    else:
        runs = _parsed_lines(piece, source, in_full)
    for run, rows, parsed in runs:
        yield (run, np.arange(1), [too_large(most)]) if run.is_too_large else (run, rows, parsed)


def _parsed_lines(piece: Slice, source: Source, in_full: bool) -> ParsedRuns:
    string_key = _string_key(piece.file, source)
    for run in separated(piece, LINE_END, source.max_document_bytes, in_full):
        rows = np.flatnonzero(has_more_than(WHITE_SPACE, run.data, run.starts, run.stops))
        yield run, rows, _parse_lines(run, rows, piece.file, string_key)


def _parse_lines(
    run: RecordRun, rows: Int64s, file: SourceFile, string_key: str | None
) -> Iterator[Parsed | None]:
    for line in run.records(rows):
        yield parse(line, file, string_key)


def _row_word(file: SourceFile) -> str:
    return "object" if file.records_key or JsonLayout.of(file) else "line"


READER = Reader((".json",), read, check, "by_scanning", count_rows=count_rows, row_word=_row_word)
LINES_READER = replace(READER, suffixes=(".jsonl", ".ndjson", ".jsonlines"), entry="anywhere")
