"""The options of `classifier`, and what it does with a score."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import one_array, with_columns
from prep.errors import UserError
from prep.recipe import Count, Device, Label
from prep.records import FIXED_COLUMNS, Records, drop
from prep.transforms.built_in import BuiltIn
from prep.transforms.classifier.find import TOLERANCE, list_model, pin_model, position_of
from prep.transforms.classifier.model import Precision, SequenceClassifier
from prep.transforms.classifier.scoring import SERVED_SCORES, score_column
from prep.transforms.fasttext_model import LABEL_PREFIX, LIBRARY, FastTextModel, Scores

LOW_SCORE = "low_score"


@dataclass(frozen=True)
class Classifier(BuiltIn):
    model: str
    label: Label | None = None
    min_score: float | None = None
    column: str = "score"
    device: Device = "auto"
    dtype: Precision = "float32"
    max_tokens: Count | None = None

    def pin(self) -> "FastTextClassifier | TransformersClassifier":
        if not self.column or self.column in FIXED_COLUMNS or ":" in self.column:
            raise UserError(
                f'the score cannot be in the column "{self.column}". Set `column` to another name.'
            )
        if listing := list_model(self.model):
            model = pin_model(self.model, listing, self.label, self.max_tokens, self.dtype, self.device)
            if model.activation != "none":
                self._check_probability()
            return TransformersClassifier(self.min_score, self.column, model)
        fasttext = FastTextModel.find(self.model)
        if self.device == "gpu" or self.dtype != "float32" or self.max_tokens:
            raise UserError(
                "fastText reads whole texts, on the CPU. Leave out `device`, `dtype` and `max_tokens`."
            )
        self._check_probability()
        at = position_of(self.label and self.label.removeprefix(LABEL_PREFIX), fasttext.labels, self.model)
        return FastTextClassifier(self.min_score, self.column, fasttext, fasttext.labels[at])

    def _check_probability(self) -> None:
        if not 0 <= (self.min_score or 0) <= 1:
            raise UserError(f"{self.model} gives a probability. Set `min_score` between 0 and 1.")


@dataclass(frozen=True)
class _Threshold(BuiltIn):
    min_score: float | None
    column: str

    @property
    def reasons(self) -> Mapping[str, str]:
        return {} if self.min_score is None else {LOW_SCORE: "Under a classifier's min_score"}

    def _apply(self, records: Records, scores: pa.ChunkedArray) -> Records:
        is_low = np.asarray(scores) < (-math.inf if self.min_score is None else self.min_score)
        low = pa.array([f"{each:.6g}" for each in scores.filter(is_low).to_pylist()], pa.string())
        details = pc.replace_with_mask(one_array(records["detail"]), is_low, low)
        records = with_columns(records, {self.column: scores, "detail": details})
        return drop(records, [(LOW_SCORE, is_low)])


@dataclass(frozen=True)
class FastTextClassifier(_Threshold):
    model: FastTextModel
    label: str

    @property
    def libraries(self) -> tuple[str, ...]:
        return (LIBRARY,)

    @property
    def identity(self) -> object:
        return self.model.file.sha256, self.label, self.min_score, self.column

    def load(self) -> Callable[[Records], Records]:
        predict = self.model.load()

        def score(texts: Sequence[str]) -> list[float]:
            lines = (" ".join(text.strip().splitlines()) for text in texts)  # As DCLM does.
            return [self._of_label(scores) for scores in predict(lines, -1)]

        return lambda records: self._apply(records, score_column(score, records))

    def _of_label(self, scores: Scores) -> float:
        """If the other of two labels wins, DCLM takes 1 less its score: 2e-5 under the label's own."""
        best = next(iter(scores), self.label)
        if best != self.label and len(self.model.labels) == 2 and abs(sum(scores.values()) - 1) < 1e-4:
            return 1 - scores[best]
        return scores.get(self.label, 0)


@dataclass(frozen=True)
class TransformersClassifier(_Threshold):
    model: SequenceClassifier

    @property
    def identity(self) -> object:
        return self.model.key, self.min_score, self.column

    @property
    def served_model(self) -> SequenceClassifier:
        return self.model

    def load(self) -> Callable[[Records], Records]:
        return lambda records: self._apply(records, records[SERVED_SCORES])

    def for_another_machine(self) -> "TransformersClassifier":
        if self.min_score is None:
            return self
        return replace(
            self, min_score=self.min_score - TOLERANCE[self.model.dtype] * (1 + abs(self.min_score))
        )
