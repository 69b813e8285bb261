"""Recognise a BPE tokenizer's whole pipeline, and restate it as plain data.

Nothing is guessed: a step or an option that is not listed here raises `Unrecognised`.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import orjson
from numpy.typing import NDArray

from prep.tokenizer.byte_level import token_bytes
from prep.tokenizer.spec import Definition

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITE = r"\s*[\r\n]+|\s+(?!\S)|\s+"

PATTERNS = {
    "gpt2": (
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    ),
    "llama3": (_CONTRACTION + "|" + _PREFIX + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITE,),
    "qwen": (_CONTRACTION + "|" + _PREFIX + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITE,),
    "cl100k": (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    ),
    "o200k": (
        f"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _WHITE,
    ),
    "tekken": (
        f"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _WHITE,
    ),
}
"""The regular expressions that split text into words, by the kernel's rule for each. `++` is tiktoken's."""

HAN_AND_KANA = "\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff"
DEEPSEEK_PATTERNS = (
    r"\p{N}{1,3}",
    f"[{HAN_AND_KANA}]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
"""Each splits the pieces that the one before has made."""

RULE_OF_PATTERN = {pattern: rule for rule, forms in PATTERNS.items() for pattern in forms}

METASPACE = "\u2581"
"""The character that SentencePiece writes for a space."""

Prefix = Literal["none", "always", "if_missing", "first_if_missing"]
Step = dict[str, Any]

_PREFIX_OF_SCHEME: dict[str, Prefix] = {"never": "none", "always": "if_missing", "first": "first_if_missing"}


class Unrecognised(Exception):  # noqa: N818
    """The pipeline is not one that we know in full. The message is a sentence that says why."""


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of the text before the model sees it. The flags are those of `tokenizers`."""

    content: str
    id: int
    special: bool
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class Pipeline:
    rule: str
    """How text is split into words: a key of PATTERNS, "starcoder", "deepseek" or "sentencepiece".

    "starcoder" isolates each digit, then splits as "gpt2" does. "sentencepiece" does not split, reads a space
    as METASPACE, and starts from characters; all others start from bytes.
    """
    vocabulary: Mapping[bytes, int] = field(repr=False)
    """The model's tokens by their bytes. SentencePiece's keep METASPACE; its fallbacks read `<0x0A>`."""
    merges: NDArray[np.int64] = field(repr=False)
    """Rows of (left id, right id, merged id, rank). The lowest rank goes first, then the leftmost."""
    added: tuple[AddedToken, ...] = field(repr=False)
    whole_words: bool
    """Whether a word that is in the vocabulary is that token, whatever the merges say."""
    nfc: bool = False
    prefix: Prefix = "none"
    """Which runs of text between added tokens get a leading space. "first" means a document's first."""
    unknown_id: int | None = None
    replaces_spaces: bool = False
    """Whether it is the normalizer that writes METASPACE, so that `normalized` added tokens see it."""


def recognise(definition: Definition) -> Pipeline:
    """Return the pipeline, or raise `Unrecognised`."""
    if definition.kind == "forgebpe":
        raise Unrecognised("A forgebpe model has no pipeline.")
    _require(definition.kind != "sentencepiece", "The tokenizer is a SentencePiece model.")
    read = _from_tiktoken if definition.kind == "tiktoken" else _from_tokenizers
    try:
        return read(orjson.loads(definition.data))
    except (KeyError, TypeError, ValueError) as error:
        raise Unrecognised(f"Its file has an unknown form ({error!r}).") from error


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unrecognised(otherwise)


def _rule_of(pattern: str) -> str:
    _require(pattern in RULE_OF_PATTERN, f"It splits text by a pattern that has no rule: {pattern}.")
    return RULE_OF_PATTERN[pattern]


def _from_tiktoken(stated: dict[str, Any]) -> Pipeline:
    rule = _rule_of(stated["pattern"])
    ids = {base64.b64decode(token): rank for token, rank in stated["ranks"].items()}
    _require(all(bytes([byte]) in ids for byte in range(256)), "It has no token for some bytes.")
    _require(len(set(ids.values())) == len(ids), "Two of its tokens share an id.")
    # tiktoken lists no pairs: any two tokens merge if together they are a token, whose id is the rank.
    merges = [
        (ids[token[:cut]], ids[token[cut:]], rank, rank)
        for token, rank in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    specials = sorted(stated["special_tokens"])
    # Of two that match at the same position, tiktoken takes whichever its hash table lists first.
    nested = any(longer.startswith(text) for text, longer in pairwise(specials))
    _require(not nested and all(specials), "One of its special tokens begins with another.")
    added = tuple(AddedToken(text, id_, special=True) for text, id_ in stated["special_tokens"].items())
    return Pipeline(rule, ids, np.array(merges, np.int64).reshape(-1, 4), added, whole_words=True)


def _from_tokenizers(stated: dict[str, Any]) -> Pipeline:
    model = stated["model"]
    # Early files do not name their model.
    kind = model.get("type") or (
        "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    )
    _require(kind == "BPE", f"Its model is {kind}, not BPE.")
    for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
        _require(not model.get(affix), f"Its model has a {affix}.")
    ids: dict[str, int] = model["vocab"]
    _require(len(set(ids.values())) == len(ids), "Two of its tokens share an id.")

    normalizers = flattened(stated.get("normalizer"), "normalizers")
    splitters = flattened(stated.get("pre_tokenizer"), "pretokenizers")
    added = _added_tokens(stated.get("added_tokens", []), ids)
    merges = _merges(model["merges"], ids)
    whole_words = bool(model.get("ignore_merges"))
    unknown_id = ids.get(model.get("unk_token"))
    pipeline = partial(Pipeline, merges=merges, added=added, whole_words=whole_words, unknown_id=unknown_id)

    if splitters and splitters[-1]["type"] == "ByteLevel":
        nfc = normalizers == [{"type": "NFC"}]
        _require(nfc or not normalizers, f"It normalizes with {_names(normalizers)}.")
        rule, prefix = _byte_level_split(splitters)
        vocabulary = {data: id_ for token, id_ in ids.items() if (data := token_bytes(token))}
        if model.get("unk_token") is not None or model.get("byte_fallback"):
            whole = all(bytes([byte]) in vocabulary for byte in range(256))
            _require(whole, "It gives some bytes the unknown token.")
        return pipeline(rule, vocabulary, nfc=nfc, prefix=prefix)

    prefix = _sentencepiece_prefix(normalizers, splitters, added)
    _require(not whole_words, "It sets ignore_merges, but does not split text into words.")
    _require(METASPACE in ids, "It has no token for a space.")
    _require(model.get("byte_fallback"), "It has no byte fallback.")
    fallbacks = [ids.get(f"<0x{byte:02X}>") for byte in range(256)]
    covered = all(id_ is not None or (byte < 0x80 and chr(byte) in ids) for byte, id_ in enumerate(fallbacks))
    _require(covered, "It has no fallback for some bytes.")
    merged = np.isin(merges[:, :2], [id_ for id_ in fallbacks if id_ is not None])
    _require(not merged.any(), "It merges its fallback bytes.")
    vocabulary = {token.encode(): id_ for token, id_ in ids.items() if token}
    return pipeline("sentencepiece", vocabulary, prefix=prefix, replaces_spaces=bool(normalizers))


def flattened(step: Step | None, members: str) -> list[Step]:
    """Flatten a normalizer or a pre-tokenizer into a list."""
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for member in step[members] for inner in flattened(member, members)]
    return [step]


def _names(steps: list[Step]) -> str:
    return " and ".join(step["type"] for step in steps) or "nothing"


def _byte_level_split(splitters: list[Step]) -> tuple[str, Prefix]:
    *before, byte_level = splitters
    match before, byte_level.get("use_regex", True), byte_level["add_prefix_space"]:
        case [], True, prefixed:
            return "gpt2", "if_missing" if prefixed else "none"
        case [{"type": "Digits", "individual_digits": True}], True, False:
            return "starcoder", "none"
        case [_, _, _], False, False if before == [_isolating(each) for each in DEEPSEEK_PATTERNS]:
            return "deepseek", "none"
        case [{"type": "Split", "pattern": {"Regex": pattern}} as split], False, False:
            # Every known pattern matches all of a text, so keeping only the matches equals isolating them.
            if (split["behavior"], split["invert"]) in [("Isolated", False), ("Removed", True)]:
                _require("++" not in pattern, "It splits by tiktoken's pattern, which tokenizers misreads.")
                return _rule_of(pattern), "none"
    raise Unrecognised(f"It splits text with {_names(splitters)}, in a way that has no rule.")


def _isolating(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _sentencepiece_prefix(
    normalizers: list[Step], splitters: list[Step], added: tuple[AddedToken, ...]
) -> Prefix:
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
    prepend = {"type": "Prepend", "prepend": METASPACE}
    # Gemma's splitter looks for spaces after all have been replaced, so it does nothing.
    idle = all(step["type"] == "Split" and step["pattern"] == {"String": " "} for step in splitters)
    if normalizers in ([replace], [prepend, replace]) and idle and not any(s["invert"] for s in splitters):
        strips = any(each.normalized and (each.single_word or each.lstrip or each.rstrip) for each in added)
        _require(not strips, "An added token looks for white space after it has been replaced.")
        return "always" if prepend in normalizers else "none"
    match normalizers, splitters:
        case [], [{"type": "Metaspace", "replacement": "\u2581", "split": False} as metaspace]:
            if "add_prefix_space" not in metaspace:
                return _PREFIX_OF_SCHEME[metaspace["prepend_scheme"]]
    raise Unrecognised(f"It normalizes with {_names(normalizers)} and splits with {_names(splitters)}.")


def _merges(listed: list[str] | list[list[str]], ids: dict[str, int]) -> NDArray[np.int64]:
    # `tokenizers` skips any such line as the header of a merges.txt, even one that names two tokens.
    kept = (pair for pair in listed if not (isinstance(pair, str) and pair.startswith("#version")))
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in kept)
    flat = (id_ for left, right in pairs for id_ in (ids[left], ids[right], ids[left + right]))
    merges = np.fromiter(flat, np.int64).reshape(-1, 3)
    ranked = np.column_stack([merges, np.arange(len(merges))])
    # A pair that is listed twice has its later rank.
    _, from_end = np.unique(merges[::-1, 0] << 32 | merges[::-1, 1], return_index=True)
    return ranked[np.sort(len(merges) - 1 - from_end)]


def _added_tokens(listed: list[dict[str, Any]], ids: dict[str, int]) -> tuple[AddedToken, ...]:
    added = tuple(AddedToken(**token) for token in listed)
    contents = {token.content for token in added}
    _require(len(contents) == len(added) and all(contents), "An added token is empty, or listed twice.")
    # `tokenizers` ignores these ids. It uses the model's id, or else numbers on from the model's size.
    new = [token.id for token in added if token.content not in ids]
    known = all(ids.get(token.content, token.id) == token.id for token in added)
    gapless = max(ids.values(), default=-1) + 1 == len(ids)
    counted = not new or (gapless and new == list(range(len(ids), len(ids) + len(new))))
    _require(known and counted, "Its file gives added tokens other ids than its library would.")
    return added
