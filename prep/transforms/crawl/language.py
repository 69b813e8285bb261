"""`language`: names each document's language, and keeps the wanted ones.

By default CLD2 does it, whose tables are in its wheel. Its score is the share of the text that is in the
language. A fastText model's score is its probability.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from prep.arrays import with_columns
from prep.errors import UserError, did_you_mean
from prep.recipe import Fraction
from prep.records import Records
from prep.transforms.built_in import BuiltIn
from prep.transforms.fasttext_model import LIBRARY, FastTextModel
from prep.transforms.verdicts import DropVerdict, kept_values, with_verdicts

FINEWEB_MIN_SCORE = 0.65
UNDETERMINED = "und"
"""ISO 639's code for text whose language cannot be told."""
SAMPLE_PIECES, PIECE_LENGTH = 8, 256
"""CLD2 reads so many pieces of a longer text, spread evenly over it."""
MOST_CODES_SHOWN = 20

_IRREGULAR = {"iw": "he", "jw": "jv", "zh-Hant": "zh", "xx-Bugi": "bug", "xx-Goth": "got"}
_IRREGULAR |= {"tgl": "tl", "twi": "tw"}
_SYNONYMS = {"nb": "no", "no": "nb", "fil": "tl", "tl": "fil"}
"""A model has only one of each pair."""
_COUNTRIES = {"cn": "zh", "cz": "cs", "dk": "da", "gr": "el", "jp": "ja", "kr": "ko", "se": "sv", "ua": "uk"}
_NONCHARACTERS = "".join(chr(plane << 16 | low) for plane in range(17) for low in (0xFFFE, 0xFFFF))
_REFUSED_BY_CLD2 = re.compile(f"[\0-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef{_NONCHARACTERS}]")

Guess = tuple[str, float]
"""The model's own label, and its score."""


@dataclass(frozen=True)
class Language(BuiltIn):
    keep: tuple[str, ...] = ()
    min_score: Fraction | None = None
    model: str | None = None

    @property
    def libraries(self) -> tuple[str, ...]:
        return (LIBRARY if self.model else "pycld2", "langcodes")

    def pin(self) -> "PinnedLanguage":
        model = FastTextModel.find(self.model) if self.model else None
        codes = {label: code_of(label) for label in (model.labels if model else _cld2_languages().values())}
        wanted = {label for name in self.keep for label in _labels_for(name, codes)}
        default = FINEWEB_MIN_SCORE if self.keep else 0.0
        min_score = default if self.min_score is None else self.min_score
        return PinnedLanguage(model, codes, tuple(sorted(wanted)), min_score)


@dataclass(frozen=True)
class PinnedLanguage(BuiltIn):
    model: FastTextModel | None
    codes: Mapping[str, str]
    """The language code for each of the model's labels."""
    wanted: tuple[str, ...]
    """Labels. If there are none, all are wanted."""
    min_score: float

    @property
    def identity(self) -> object:
        return self.model and self.model.file.sha256, self.wanted, self.min_score

    @property
    def reasons(self) -> Mapping[str, str]:
        return {"language": "It is not in a wanted language, or its language is not clear enough."}

    def load(self) -> Callable[[Records], Records]:
        if not self.model:
            return partial(self._apply, _by_cld2)
        score = self.model.load()
        return partial(self._apply, lambda text: next(iter(score([text], 1)[0].items()), (UNDETERMINED, 0.0)))

    def _apply(self, guess: Callable[[str], Guess], records: Records) -> Records:
        codes: list[str | None] = [None] * len(records)
        scores: list[float | None] = [None] * len(records)
        verdicts: list[DropVerdict | None] = [None] * len(records)
        for at, text in enumerate(kept_values(records, "text")):
            if text is None:
                continue
            label, score = guess(text) if text and not text.isspace() else (UNDETERMINED, 0.0)
            codes[at], scores[at] = self.codes.get(label, UNDETERMINED), score
            if score < self.min_score or (self.wanted and label not in self.wanted):
                verdicts[at] = DropVerdict("language", f"{codes[at]}, with a score of {score:.2f}")
        added = {"language": pa.array(codes, pa.string()), "language_score": pa.array(scores, pa.float64())}
        return with_verdicts(with_columns(records, added), verdicts)


def code_of(label: str) -> str:
    """Return ISO 639-1's code where there is one: `eng_Latn` is `en`, and `arz_Arab` is `arz`."""
    if label in _IRREGULAR or not (match := re.fullmatch("([a-z]{3})(_[A-Z][a-z]{3})?", label)):
        return _IRREGULAR.get(label, label)
    if not match[2]:  # Not always ISO's code: lid.176's `als` is Alemannic, and ISO's is Albanian.
        return label
    from langcodes import standardize_tag

    # With `macro`, a standard language gets the code of its family of dialects: `cmn` is `zh`.
    short = _IRREGULAR.get(match[1]) or standardize_tag(match[1], macro=True)
    return short if len(short) == 2 else match[1]


def _labels_for(name: str, codes: Mapping[str, str]) -> list[str]:
    """`name` is a language's code, or one of the model's own labels, which may also name a script."""
    folded = name.strip().lower()
    for wanted in (folded, _SYNONYMS.get(folded)):
        if labels := [label for label, code in codes.items() if wanted in (code.lower(), label.lower())]:
            return labels
    known = sorted(set(codes.values()))
    shown = ", ".join(known[:MOST_CODES_SHOWN]) + (", ..." if len(known) > MOST_CODES_SHOWN else "")
    raise UserError(
        f"keep has {name}, and the model knows no such language.{_suggestion(folded, known)} Use one of its "
        f"{len(known):,} codes ({shown}), or set model to a fastText model that knows the language."
    )


def _suggestion(name: str, known: Iterable[str]) -> str:
    """Recognise a language's English name, its three-letter code, a locale, and a country's code."""
    names = {english.lower(): code_of(label) for english, label in _cld2_languages().items()}
    first = re.split("[-_]", name)[0]
    meant = _COUNTRIES.get(name) or names.get(name) or code_of(f"{first}_Zyyy").removesuffix("_Zyyy")
    return did_you_mean(meant, known, cutoff=1) or did_you_mean(name, known, cutoff=0.5)


def _cld2_languages() -> dict[str, str]:
    """Return the label of each language that it can detect, by its English name."""
    import pycld2

    return {name: label for name, label in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}


def _by_cld2(text: str) -> Guess:
    import pycld2

    if (room := len(text) - PIECE_LENGTH) > (SAMPLE_PIECES - 1) * PIECE_LENGTH:
        starts = (room * number // (SAMPLE_PIECES - 1) for number in range(SAMPLE_PIECES))
        text = " ".join([text[start : start + PIECE_LENGTH] for start in starts])
    try:
        _, _, found = pycld2.detect(text, isPlainText=True)
    except pycld2.error:  # These characters are rare, so they are looked for only now.
        _, _, found = pycld2.detect(_REFUSED_BY_CLD2.sub(" ", text), isPlainText=True)
    best = found[0][1]
    if best == "un":
        return UNDETERMINED, 0.0
    # Simplified and traditional Chinese have a label each, and one text may be partly both.
    alike = ("zh", "zh-Hant") if best.startswith("zh") else (best,)
    return best, sum(percent for _, label, percent, _ in found if label in alike) / 100
