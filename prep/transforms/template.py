"""`source.template`: builds a document's text from its record's columns. Another column can choose how."""

import logging
import re
import string
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, flags, one_array, with_columns
from prep.errors import UserError
from prep.parts.funnel import READ
from prep.recipe import Source
from prep.records import Column, Records, drop
from prep.transforms.filters import is_among
from prep.transforms.pipeline_step import TEMPLATE, PipelineStep

NO_PATTERN = -1
PIECES = "template:pieces"
"""A list of text and special tokens by turns, for a document that must be encoded piece by piece."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pattern:
    pieces: tuple[str | Column, ...]
    """Literal text and columns, in order."""

    @classmethod
    def parse(cls, pattern: str, key: str) -> "Pattern":
        pieces: list[str | Column] = []
        literal = ""
        try:
            for text, name, style, conversion in string.Formatter().parse(pattern):
                literal += text
                if name is None:
                    continue
                if not name or style or conversion:
                    raise ValueError("a field is a column's name alone")
                pieces += [literal, Column(name, "printed", key)]
                literal = ""
        except ValueError as error:
            raise UserError(f"{key}: {error}. Write {{column}}, and {{{{ or }}}} for a brace.") from None
        if not pieces:
            raise UserError(f"{key} names no column. Write one in braces, as in {{text}}.")
        if "\\n" in pattern and "\n" not in pattern:
            log.warning(
                "%s holds a backslash and an n, which stay as they are. For a line end, write $'...\\n...' "
                "in a shell, or double quotes in a YAML file.",
                key,
            )
        return cls(tuple(piece for piece in [*pieces, literal] if piece))

    @property
    def columns(self) -> list[Column]:
        return [piece for piece in self.pieces if isinstance(piece, Column)]

    def render(self, fields: Mapping[str, pa.Array]) -> pa.LargeStringArray:
        pieces = [fields[p.field] if isinstance(p, Column) else _scalar(p) for p in self.pieces]
        return pieces[0] if len(pieces) == 1 else pc.binary_join_element_wise(*pieces, _scalar(""))


@dataclass(frozen=True)
class Templates(PipelineStep):
    """Sets `text`. If no template is configured, the only pattern is the text column itself."""

    chooser: Column | None
    labels: tuple[str, ...]
    patterns: tuple[Pattern, ...]
    """One for each label, then the default if there is one."""
    is_plain: bool

    @classmethod
    def parse(cls, source: Source) -> "Templates":
        settings = source.template
        if bool(settings.column) != bool(settings.cases):
            raise UserError(
                "source.template.column and source.template.cases go together. Set both or neither."
            )
        patterns = [
            Pattern.parse(text, f"source.template.cases.{label}") for label, text in settings.cases.items()
        ]
        if settings.default is not None:
            patterns.append(Pattern.parse(settings.default, "source.template.default"))
        plain = Pattern((Column(source.text_column, "text", "source.text_column"),))
        chooser = Column(settings.column, "label", "source.template.column") if settings.column else None
        return cls(chooser, tuple(settings.cases), tuple(patterns or [plain]), is_plain=not patterns)

    @property
    def step_name(self) -> str:
        return READ if self.is_plain else TEMPLATE

    @property
    def text_columns(self) -> list[Column]:
        return [column for pattern in self.patterns for column in pattern.columns]

    @property
    def reads(self) -> tuple[Column, ...]:
        return (self.chooser, *self.text_columns) if self.chooser else tuple(self.text_columns)

    @property
    def reasons(self) -> dict[str, str]:
        return {
            "no_template": "No template fits the record",
            "missing_field": "A field of the template is null",
        }

    def load(self) -> Callable[[Records], Records]:
        return self._apply

    def _apply(self, records: Records) -> Records:
        if not self.is_plain:
            chosen = self.choose(records)
            lacking = self._lacking_fields(self.fields_of(records), chosen)
            records = drop(records, [("no_template", chosen == NO_PATTERN), ("missing_field", lacking)])
        return with_columns(records, {"text": self.fill(records)})

    def fields_of(self, records: Records) -> dict[str, pa.Array]:
        return {column.field: one_array(records[column.field]) for column in self.text_columns}

    def choose(self, records: Records) -> Int64s:
        """Return the number of each record's pattern."""
        has_default = len(self.patterns) > len(self.labels)
        chosen = np.full(len(records), len(self.labels) if has_default else NO_PATTERN, np.int64)
        for number, label in enumerate(self.labels):
            assert self.chooser
            chosen[is_among(one_array(records[self.chooser.field]), (label,))] = number
        return chosen

    def _lacking_fields(self, fields: Mapping[str, pa.Array], chosen: Int64s) -> Flags:
        """Find the records whose pattern needs a field that is null or empty."""
        lacking = np.zeros(len(chosen), np.bool_)
        for number, pattern in enumerate(self.patterns):
            for column in pattern.columns:
                lacking |= (chosen == number) & ~flags(pc.greater(pc.binary_length(fields[column.field]), 0))
        return lacking

    def fill(self, records: Records) -> pa.LargeStringArray:
        """Return each record's text, or null where it has no pattern."""
        fields, chosen = self.fields_of(records), self.choose(records)
        if not self.chooser:
            return self.patterns[0].render(fields)
        rendered: list[pa.Array] = []
        places = np.full(len(chosen), -1)
        for number, pattern in enumerate(self.patterns):
            its_records = np.flatnonzero(chosen == number)
            places[its_records] = sum(map(len, rendered)) + np.arange(len(its_records))
            rendered.append(
                pattern.render({c.field: fields[c.field].take(its_records) for c in pattern.columns})
            )
        return pa.concat_arrays(rendered).take(pa.array(places, mask=places < 0))


@dataclass(frozen=True)
class SpecialTokenPieces(PipelineStep):
    """A special token in a template becomes a control id, while the same characters in a field stay text.

    Usually only the template contains any. `PIECES` is then null, and the whole document is encoded with
    control ids on. The rare other document gets its pieces.
    """

    templates: Templates
    any_special: str
    """A regular expression."""

    @classmethod
    def if_needed(cls, templates: Templates, special_tokens: Iterable[str]) -> "SpecialTokenPieces | None":
        found = cls(templates, any_of(special_tokens))
        return found if found.any_special and any(map(found._count, templates.patterns)) else None

    def load(self) -> Callable[[Records], Records]:
        return self._apply

    def _apply(self, records: Records) -> Records:
        fields, chosen = self.templates.fields_of(records), self.templates.choose(records)
        intended = np.array([self._count(pattern) for pattern in self.templates.patterns])[chosen]
        found = pc.count_substring_regex(records["text"], self.any_special)
        pieces: list[list[str] | None] = [None] * len(records)
        for at in np.flatnonzero(flags(pc.not_equal(found, intended))).tolist():
            pattern = self.templates.patterns[chosen[at]]
            pieces[at] = self._split(pattern, {c.field: fields[c.field][at].as_py() for c in pattern.columns})
        return with_columns(records, {PIECES: pa.array(pieces, pa.list_(pa.large_string()))})

    def _count(self, pattern: Pattern) -> int:
        return len(self._split(pattern, {column.field: "" for column in pattern.columns})) // 2

    def _split(self, pattern: Pattern, values: Mapping[str, str]) -> list[str]:
        pieces = [""]
        for piece in pattern.pieces:
            if isinstance(piece, Column):
                pieces[-1] += values[piece.field]
            else:
                first, *rest = re.split(f"({self.any_special})", piece)
                pieces[-1] += first
                pieces += rest
        return pieces


def any_of(tokens: Iterable[str]) -> str:
    """Return a regular expression for the longest of these, in a form that both Python and Arrow read."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return "|".join(re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", token) for token in longest_first)


def _scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())
