"""`source.normalize`: the built-in normalizers, which Arrow runs, and then the user's own function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import one_array, with_columns
from prep.recipe import Normalize
from prep.records import Fault, Records, fault_columns, is_kept
from prep.sources.values import as_label
from prep.transforms.pipeline_step import NORMALIZE, PipelineStep
from prep.transforms.template import Templates
from prep.transforms.user_code import UserCode

FUNCTION_KEY = "source.normalize.function"
CONTROL_CHARACTERS = r"[\x00-\x08\x0B\x0C\x0E-\x1F\x7F-\x{9F}]+"
"""All except tab, line feed and carriage return."""

TextFunction = Callable[[str], object]


@dataclass(frozen=True)
class Normalizer(PipelineStep):
    settings: Normalize
    templates: Templates | None = None
    """If set, each field is normalized and the template is filled again, so its own text stays as written."""
    function: UserCode | None = None

    @property
    def step_name(self) -> str:
        return NORMALIZE

    def pin(self) -> "Normalizer":
        if not self.settings.function:
            return self
        function = UserCode.find(self.settings.function, FUNCTION_KEY, "function")
        settings = replace(self.settings, function_code=function.hash, function_imports=function.imports_hash)
        return replace(self, settings=settings, function=function)

    def load(self) -> Callable[[Records], Records]:
        return partial(self._apply, self.function.load() if self.function else None)

    def _apply(self, function: TextFunction | None, records: Records) -> Records:
        names = [column.field for column in self.templates.text_columns] if self.templates else ["text"]
        kept, faults = is_kept(records), dict[int, Fault]()
        for name in dict.fromkeys(names):
            texts = self._normalize(pc.if_else(kept, one_array(records[name]), None))
            records = with_columns(
                records, {name: _call_on_each(function, texts, faults) if function else texts}
            )
        reasons, details = fault_columns(faults, len(records))
        columns = {
            "text": self.templates.fill(records) if self.templates else records["text"],
            "reason": pc.coalesce(records["reason"], reasons),
            "detail": pc.coalesce(records["detail"], details),
        }
        return with_columns(records, columns)

    def _normalize(self, texts: pa.LargeStringArray) -> pa.LargeStringArray:
        if self.settings.line_ends:
            texts = pc.replace_substring_regex(texts, r"\r\n?", "\n")
        if self.settings.control_characters:
            texts = pc.replace_substring_regex(texts, CONTROL_CHARACTERS, "")
        # This comes after the removals, which can bring a letter and its accent together.
        if self.settings.unicode:
            texts = pc.utf8_normalize(texts, self.settings.unicode)
        if self.settings.white_space:
            texts = pc.replace_substring_regex(texts, r"[ \t]{2,}|\t", " ")
            texts = pc.replace_substring_regex(texts, r" \n ?|\n ", "\n")
            texts = pc.replace_substring_regex(texts, r"\n{3,}", "\n\n")
            texts = pc.ascii_trim_whitespace(texts)
        return texts


def _call_on_each(function: TextFunction, texts: pa.Array, faults: dict[int, Fault]) -> pa.LargeStringArray:
    """A text on which the function fails becomes null, and its position is added to `faults`."""
    results: list[bytes | None] = []
    for position, text in enumerate(texts.to_pylist()):
        try:
            results.append(None if text is None else _encoded(function(text)))
        except (Exception, SystemExit) as error:  # `sys.exit()` would end the job as if it were done.
            detail = f"{FUNCTION_KEY} failed with {type(error).__name__}: {error}"
            faults[position] = Fault("normalizer_failed", as_label(detail))
            results.append(None)
    return pa.array(results, pa.large_binary()).view(pa.large_string())


def _encoded(result: object) -> bytes:
    if not isinstance(result, str):
        raise TypeError(f"it returned {type(result).__name__}, not str")
    return result.encode()
