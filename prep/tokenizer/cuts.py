"""Places where a long text can be cut without changing any id that the reference gives it.

A cut falls before a space that has two letters or digits before it, and one after it. `the mill` is encoded
as `the`, and then as `he mill` without the ids of `he`. Because of that lead-in, what a tokenizer does at the
start of a text, such as adding a space, affects only ids that are dropped.

That is exact if no step of the tokenizer reaches across the cut:

1. No added token has the last letter at its end, or before a space.
2. The normalizer works on each character with its combining marks, and leaves a letter and a space.
3. The pre-tokenizer always splits between those. Or there is none, and no BPE token holds them both.

Nothing is guessed: a tokenizer with a step that is not listed here has no such place.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import orjson

from prep.tokenizer.pipeline import DEEPSEEK_PATTERNS, METASPACE, RULE_OF_PATTERN, Step, flattened

_LETTER = "[0-9A-Za-z\u03b1-\u03c9\u0430-\u044f\u05d0-\u05ea\u0641-\u064a\u4e00-\u9fa5\uac00-\ud7a3]"
"""Latin, Greek, Cyrillic, Hebrew, Arabic, Han and Hangul. None of these combines with what is before it."""
_PLACE = re.compile(f"({_LETTER}{{2}}) {_LETTER}")
_CANDIDATE = re.compile(rb" (?<=[0-9A-Za-z\x80-\xbf]{2} )[0-9A-Za-z\xce-\xd9\xe4-\xed]")
_LETTER_BYTES = 3
_SPLIT, _UNKNOWN = "split", "unknown"
_SPACES = (" ", METASPACE)
_BEFORE_A_SPACE = re.compile(f"(.)(?=[ {METASPACE}])")

_LOCAL_NORMALIZERS = {
    *("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Nmt", "Precompiled"),
    *("Prepend", "Strip"),  # These change only the ends of a text.
}
_LOCAL_REPLACEMENTS = [{"String": " "}, {"Regex": " {2,}"}, {"String": "``"}, {"String": "''"}]
_LOCAL_SPLITTERS = {"Digits", "Punctuation"}
"""They decide each split by the characters beside it."""


@dataclass(frozen=True)
class SafeCuts:
    is_safe: Callable[[str, str], bool]
    """Is given the two letters before a space, and the one after it."""

    def find(self, text: memoryview, start: int, stop: int) -> tuple[str, int] | None:
        """Return the lead-in and the offset of the first safe cut in this range of UTF-8."""
        if self.is_safe is _never:
            return None
        for candidate in _CANDIDATE.finditer(text, start, stop):
            at = candidate.start()
            before = str(text[max(0, at - 2 * _LETTER_BYTES) : at], errors="ignore")[-2:]
            after = str(text[at : at + 1 + _LETTER_BYTES], errors="ignore")[:2]
            if _PLACE.fullmatch(before + after) and self.is_safe(before, after[1]):
                return before, at
        return None

    @classmethod
    def of_tiktoken(cls, pattern: str, special_tokens: Iterable[str]) -> "SafeCuts":
        joined = _reaching_a_space(f"{token} " for token in special_tokens)
        return cls((lambda before, _: before[-1] not in joined) if pattern in RULE_OF_PATTERN else _never)

    @classmethod
    def of_sentencepiece(
        cls, normalize: Callable[[str], str], bpe_pieces: Iterable[str], added: Iterable[str]
    ) -> "SafeCuts":
        """A model that is not BPE lists no pieces here, and has no safe cut."""
        pieces = set(bpe_pieces)
        joined = _reaching_a_space([*pieces, *(f"{token} " for token in added)])

        def is_safe(before: str, after: str) -> bool:
            is_plain = normalize(f"{before} {after}").endswith(f"{before}{METASPACE}{after}")
            return is_plain and before[-1] not in joined

        return cls(is_safe if METASPACE in pieces else _never)

    @classmethod
    def of_tokenizers(cls, tokenizer: Any) -> "SafeCuts":
        normalizers = _steps(tokenizer.normalizer, "normalizers")
        if not all(map(_is_local, normalizers)):
            return cls(_never)
        normalize = tokenizer.normalizer.normalize_str if normalizers else str
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        joined = _reaching_a_space(f"{form} " for token in added for form in (token, normalize(token)))
        splitters = _steps(tokenizer.pre_tokenizer, "pretokenizers")
        vocabulary = _vocabulary_of_plain_bpe(tokenizer)
        merged = _reaching_a_space(vocabulary)

        def is_safe(before: str, after: str) -> bool:
            left, whole = normalize(before), normalize(f"{before} {after}")
            letter, space = left[-1:], whole[len(left) : len(left) + 1]
            if not (whole.startswith(left) and letter.isalnum() and space in _SPACES):
                return False
            if before[-1] in joined or letter in joined:
                return False
            space_in_model = _space_in_model(splitters, space)
            if space_in_model in _SPACES:
                return letter in vocabulary and space_in_model in vocabulary and letter not in merged
            return space_in_model == _SPLIT

        return cls(is_safe)


def _space_in_model(splitters: list[Step], space: str) -> str:
    """Return _SPLIT if the text is split before the space, or else the character that the model sees."""
    for step in splitters:
        match step:
            case {"type": "Metaspace", "replacement": "\u2581", "split": splits}:
                if splits:
                    return _SPLIT
                space = METASPACE
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if space != " ":
                pass  # Gemma's looks for spaces after all have been replaced.
            case {
                "type": "Split",
                "pattern": {"Regex": pattern},
                "behavior": "Isolated",
                "invert": False,
            } if pattern in DEEPSEEK_PATTERNS and space == " ":
                # The first two set digits and Han apart, and no match of theirs holds a space.
                if pattern == DEEPSEEK_PATTERNS[-1]:
                    return _SPLIT
            case {"type": kind} if kind not in _LOCAL_SPLITTERS:
                return _SPLIT if space == " " and _splits_before_spaces(step) else _UNKNOWN
    return space


def _splits_before_spaces(step: Step) -> bool:
    """No known pattern matches a letter or a digit together with a space after it, or looks for one."""
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}:
            return pattern in RULE_OF_PATTERN and (behavior, invert) in [
                ("Isolated", False),
                ("Removed", True),
            ]
        case {"type": "ByteLevel"}:
            return bool(step["use_regex"])
    return step["type"] in ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")


def _is_local(normalizer: Step) -> bool:
    if normalizer["type"] == "Replace":
        return normalizer["pattern"] in _LOCAL_REPLACEMENTS
    return normalizer["type"] in _LOCAL_NORMALIZERS


def _vocabulary_of_plain_bpe(tokenizer: Any) -> dict[str, int]:
    """Return nothing unless only merges join characters. Unigram's rounding depends on all earlier text."""
    model = tokenizer.model
    if type(model).__name__ != "BPE":
        return {}
    if model.continuing_subword_prefix or model.end_of_word_suffix or model.ignore_merges:
        return {}
    ids: dict[str, int] = tokenizer.get_vocab(with_added_tokens=False)
    return ids if len(set(ids.values())) == len(ids) else {}


def _reaching_a_space(tokens: Iterable[str]) -> set[str]:
    """Return the characters that stand before a space in any token."""
    return set(_BEFORE_A_SPACE.findall("\n".join(tokens)))


def _steps(step: Any, members: str) -> list[Step]:
    return flattened(None if step is None else orjson.loads(step.__getstate__()), members)


def _never(before: str, after: str) -> bool:
    return False
