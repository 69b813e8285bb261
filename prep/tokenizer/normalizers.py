"""What a normalizer does to each character, and where its neighbours matter, read from the reference.

Most steps replace each character by itself, except in a few *clusters*: marks that Unicode's normal forms
sort or compose, and the short graphemes that `Precompiled` looks up whole. A step is therefore two tables.
One gives each character's replacement. The other finds the clusters, which are left to the reference.
"""

import base64
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import orjson
from numpy.typing import NDArray

from prep.compiled import Arrays, cached_arrays
from prep.tokenizer.characters import CODE_POINTS, IN_USE, code_points_of, text_of
from prep.tokenizer.pipeline import Step
from prep.tokenizer.reference import as_user_error

Normalize = Callable[[str], str]
Contexts = NDArray[np.uint16]
"""For each code point, a byte of flags as the second of two neighbours, and above it a byte as the first.

The two belong together if those bytes share a flag. A text begins as if it followed a NUL.
"""
AS_FIRST = 8
TRIGGERS = 0x1F
"""The flags of a pair that cannot be replaced one character at a time. The others only widen its cluster."""
_WIDENS = (0x20, 0x40, 0x80)

SIZE_BITS = 8
"""An entry of a table of replacements is 0 for no change, or else an offset in the pool above a size."""
_ALL = slice(None)
_NOT_ASCII = slice(0x80, None)
_SEPARATOR = "\u2800"
"""A blank Braille pattern, which no Unicode step changes, writes or combines with."""
_SLICE = 0x1000
_GRAPHEME_BYTES = 5
"""`Precompiled` looks up a grapheme of up to this size whole, and a longer one by its characters."""


def library_normalizer(steps: Sequence[Step]) -> Normalize:
    from tokenizers import normalizers

    sequence = normalizers.Sequence([])
    with as_user_error("tokenizer.name: the normalizer in its tokenizer.json is not valid", "Fix that file."):
        sequence.__setstate__(orjson.dumps({"type": "Sequence", "normalizers": steps}))
    normalize: Normalize = sequence.normalize_str
    return normalize


def character_tables(step: Step) -> Arrays:
    """Return a step's `contexts`, and its `entries` and `pool` of replacements, or those that it needs.

    Return nothing for a step that tables cannot describe. NFKC's must be followed by NFC's.
    """
    subject = hashlib.sha256(orjson.dumps(step)).hexdigest()
    return cached_arrays(__name__, "tokenizers", subject, lambda: _find_tables(step))


def _find_tables(step: Step) -> Arrays:
    match step:
        case {"type": "NFC"}:
            return {"contexts": _composing_contexts()}
        case {"type": "NFD" | "NFKD"}:
            changes = _changes(step)
            return {"contexts": _sorting_contexts(step, changes), **_packed(changes)}
        case {"type": "BertNormalizer"}:
            changes = _changes(step)
            if changes.get("\xe9") == "e":  # It strips accents, after NFD.
                return {"contexts": _sorting_contexts({"type": "NFD"}, changes), **_packed(changes)}
            return _packed(changes)
        case {"type": "NFKC" | "Lowercase" | "StripAccents" | "Nmt"}:
            return _packed(_changes(step))
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if len(old) == 1:
            return _packed({old: new})
        case {"type": "Precompiled"}:
            return _precompiled_tables(step)
    return {}


def _changes(step: Step) -> dict[str, str]:
    """Return what the step makes of each character that it changes."""
    normalize, changes = library_normalizer([step]), dict[str, str]()
    for first in range(0, CODE_POINTS, _SLICE):
        characters = text_of(np.arange(first, first + _SLICE)).replace(_SEPARATOR, "")
        if not (together := normalize(characters)):
            changes |= dict.fromkeys(characters, "")
        elif together != characters:
            alone = normalize(_SEPARATOR.join(characters)).split(_SEPARATOR)
            changes |= {old: new for old, new in zip(characters, alone, strict=True) if new != old}
    return changes


def _packed(changes: Mapping[str, str]) -> Arrays:
    replacements = [each.encode() for each in changes.values()]
    sizes = np.fromiter(map(len, replacements), np.int64)
    if sizes.max(initial=0) >> SIZE_BITS or (sizes.sum() + 1) >> (32 - SIZE_BITS):
        return {}
    entries = np.zeros(CODE_POINTS, np.uint32)
    # The pool begins with a spare byte, so that no entry is 0.
    entries[code_points_of("".join(changes))] = (np.cumsum(sizes) - sizes + 1) << SIZE_BITS | sizes
    return {"entries": entries, "pool": np.frombuffer(b"".join([b"\0", *replacements]), np.uint8)}


def _pair(
    contexts: Contexts, flag: int, firsts: Iterable[str] | slice, seconds: Iterable[str] | slice
) -> None:
    """Give a flag to every pair of one of the firsts and one of the seconds."""
    for characters, bit in [(firsts, flag << AS_FIRST), (seconds, flag)]:
        contexts[characters if isinstance(characters, slice) else code_points_of("".join(characters))] |= bit


def _probe(step: Step, before: str, after: str) -> Iterator[tuple[str, str]]:
    """Yield each character outside ASCII, and what the step makes of it between two texts."""
    normalize, characters = library_normalizer([step]), text_of(IN_USE[IN_USE >= 0x80])
    for first in range(0, len(characters), _SLICE):
        some = characters[first : first + _SLICE]
        results = normalize(before + f"{after}\n{before}".join(some) + after).split("\n")
        yield from zip(some, results, strict=True)


# Unicode's normal forms

_HIGH, _LOW = "\u0345", "\u0334"
"""The marks with the highest and lowest combining class. They swap unless class 0 stands between them."""


def _composing_contexts() -> Contexts:
    """NFC changes only unstable characters, which may join the one before, and runs of combining marks."""
    compose, decompose = (library_normalizer([{"type": form}]) for form in ("NFC", "NFD"))
    probes = [each for each in _probe({"type": "NFD"}, _HIGH, _LOW) if each[1] != _HIGH + each[0] + _LOW]
    combining = {character for character, probe in probes if probe[0] != _HIGH}
    decomposed = {character: decompose(character) for character, _ in probes}
    unstable = {piece for pieces in decomposed.values() for piece in pieces[1:]}
    unstable |= {
        each for each, pieces in decomposed.items() if pieces[0] in unstable or compose(each) != each
    }
    contexts = np.zeros(CODE_POINTS, np.uint16)
    _pair(contexts, 1, _ALL, unstable)
    _pair(contexts, 2, combining | unstable, combining)
    _pair(contexts, _WIDENS[0], _ALL, combining)
    return contexts


def _sorting_contexts(form: Step, changes: Mapping[str, str]) -> Contexts:
    """Decomposing sorts each run of marks. That shows only in the marks that the step does not remove."""
    probes = [each for each in _probe(form, _HIGH, _LOW) if each[1] != _HIGH + each[0] + _LOW]
    begin_with_mark = {character for character, probe in probes if probe[0] != _HIGH}
    end_with_mark = {character for character, probe in probes if probe[-1] != _LOW}
    # BERT removes control characters first, so a run of marks goes on across them.
    removed = {character for character, new in changes.items() if not new}
    contexts = np.zeros(CODE_POINTS, np.uint16)
    _pair(contexts, 1, end_with_mark | removed, begin_with_mark - removed)
    _pair(contexts, _WIDENS[0], end_with_mark | removed, begin_with_mark | removed)
    return contexts


# Precompiled: SentencePiece's rules, as a double-array trie from keys to their replacements

_LEAF, _VALUE = 1 << 8, 1 << 31
_OFFSET_SHIFT = 10
_MOST_NODES = 1 << 15
"""On one level. A damaged trie may have cycles, and then its levels grow without bound."""


def _precompiled_tables(step: Step) -> Arrays:
    """A short grapheme that begins with a key is replaced whole by that key's text. So CR LF is one space."""
    normalize = library_normalizer([step])
    try:
        keys = [key.decode() for key in _short_keys(base64.b64decode(step["precompiled_charsmap"]))]
    except ValueError:  # A key ends within a character, or there are too many.
        return {}
    singles, longer = [key for key in keys if len(key) == 1], [key for key in keys if len(key) > 1]
    attaching, prepending = _grapheme_classes()
    if any(key[0] in prepending for key in keys) or not all(map(normalize, longer)):
        return {}
    contexts = np.zeros(CODE_POINTS, np.uint16)
    for flag, size in [(1, 2), (2, 3), (4, 4)]:
        short_keys = (key for key in singles if len(key.encode()) + size <= _GRAPHEME_BYTES)
        _pair(contexts, flag, short_keys, (each for each in attaching if len(each.encode()) == size))
    _pair(contexts, 8, {key[0] for key in longer}, {key[1] for key in longer} & attaching)
    _pair(contexts, 16, "\r", "\n")
    _pair(contexts, _WIDENS[0], _ALL, attaching)
    _pair(contexts, _WIDENS[1], prepending, _ALL)
    _pair(contexts, _WIDENS[2], _NOT_ASCII, _NOT_ASCII)  # This covers Hangul, conjuncts, emoji and flags.
    replacements = _packed({key: normalize(key) for key in singles})
    return replacements and {"contexts": contexts, **replacements}


def _short_keys(charsmap: bytes) -> list[bytes]:
    """Walk the trie, a level at a time. The library takes the shortest key that matches, so stop at each."""
    units = np.frombuffer(charsmap, "<u4", int.from_bytes(charsmap[:4], "little") // 4, 4).astype(np.int64)
    bases = np.arange(len(units)) ^ (units >> _OFFSET_SHIFT << ((units & 1 << 9) >> 6))
    labels, keys = np.arange(1, 256), list[bytes]()
    nodes, paths = np.zeros(min(len(units), 1), np.int64), np.zeros((1, 0), np.uint8)
    for _ in range(_GRAPHEME_BYTES):
        if len(nodes) > _MOST_NODES:
            raise ValueError("The trie is too wide.")
        children = bases[nodes, None] ^ labels
        parents, columns = np.nonzero(units.take(children, mode="clip") & (_VALUE | 0xFF) == labels)
        nodes = children[parents, columns].clip(max=len(units) - 1)
        paths = np.column_stack([paths[parents], labels[columns].astype(np.uint8)])
        is_key = units[nodes] & _LEAF != 0
        keys += map(bytes, paths[is_key])
        nodes, paths = nodes[~is_key], paths[~is_key]
    return keys


def _grapheme_classes() -> tuple[set[str], set[str]]:
    """Return the characters that join the grapheme of a letter before them, and of a letter after them.

    The library does not expose its graphemes. But if "a" is a key, all that is attached to an "a" vanishes.
    """
    units = np.zeros(0x300, "<u4")
    children, value = 0x100, 0x200
    node = children ^ ord("a")
    units[[0, node, value]] = (
        children << _OFFSET_SHIFT,
        (node ^ value) << _OFFSET_SHIFT | _LEAF | ord("a"),
        _VALUE,
    )
    charsmap = units.nbytes.to_bytes(4, "little") + units.tobytes() + b"a\0"
    step = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    probes = [each for each in _probe(step, "a", "a\u0301") if len(each[1]) != 3]
    attaching = {each for each, probe in probes if probe == "aa"}
    return attaching, {each for each, _ in probes} - attaching
