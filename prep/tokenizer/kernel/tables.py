"""A pipeline as the flat arrays that the kernel reads: built once for each tokenizer, and kept on disk."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prep.tokenizer.characters import character_kinds, nfc_flags
from prep.tokenizer.kernel.added import build_trie
from prep.tokenizer.kernel.alphabet import build_alphabet
from prep.tokenizer.kernel.cache import MOST_PINNED_BYTES, MOST_PINNED_WORDS
from prep.tokenizer.kernel.merge import SHORT_WORD
from prep.tokenizer.kernel.pairs import ABSENT, NOTHING, build_pairs
from prep.tokenizer.kernel.pruning import without_idle_merges
from prep.tokenizer.kernel.utf8 import is_utf8
from prep.tokenizer.pipeline import METASPACE, AddedToken, Pipeline, Unrecognised, recognise
from prep.tokenizer.spec import Definition
from prep.tokenizer.stored import Arrays, stored

_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


def load_tables(definition: Definition) -> Arrays:
    """Return a tokenizer's tables, from disk if they are there. Raise `Unrecognised` if it can have none."""

    def build() -> Arrays:
        try:
            return _build(recognise(definition), definition.kind)
        except Unrecognised as reason:
            # Kept too: reading a large file to refuse it takes a second.
            return {"refusal": np.array(str(reason))}

    tables = stored(__name__, definition.kind, definition.sha256, build)
    if "refusal" in tables:
        raise Unrecognised(str(tables["refusal"]))
    return tables


def _build(pipeline: Pipeline, library: str) -> Arrays:
    _check_sizes(pipeline)
    pipeline = without_idle_merges(pipeline)
    digits = pipeline.rule == "starcoder"
    left, right, made, ranks = pipeline.merges.T
    merged = np.zeros(ranks.max(initial=0) + 1, np.uint32)
    merged[ranks] = made
    alphabet = build_alphabet(pipeline)
    byte_ids = alphabet["byte_ids"]
    # The special ids that the model itself can give. Most tokenizers have none, and then we need not look.
    reachable = [made, byte_ids, alphabet["characters"] & NOTHING]
    if pipeline.whole_words:
        reachable.append(list(pipeline.vocabulary.values()))
    special = [token.id for token in pipeline.added if token.special and token.id != pipeline.unknown_id]
    lost = [byte for byte in range(256) if byte_ids[byte] == NOTHING and byte not in _NEVER_IN_UTF8]

    def unicode_table(name: str, make: Callable[[], NDArray[np.uint8]]) -> NDArray[Any]:
        return stored("prep.tokenizer.characters", library, name, lambda: {name: make()})[name]

    kinds = unicode_table(f"kinds{digits:d}", lambda: character_kinds(library, digits=digits))
    return {
        "rule": np.array(pipeline.rule),
        "prefix": np.array(pipeline.prefix),
        "whole_words": np.array(pipeline.whole_words),
        "kinds": kinds,
        "nfc_flags": unicode_table("nfc", nfc_flags) if pipeline.nfc else np.zeros(0, np.uint8),
        "merged": merged,
        "control_ids": np.intersect1d(special, np.concatenate(reachable)).astype(np.int64),
        "lost_bytes": np.array(lost, np.uint8),
        "added": np.array([token.content for token in pipeline.added], np.str_),
        **_pairs("ranks", np.column_stack([left, right, ranks])),
        **alphabet,
        **_bridges(pipeline),
        **_trie("raw", pipeline, normalized=False),
        **_trie("normalized", pipeline, normalized=True),
        **_words(pipeline),
    }


def _check_sizes(pipeline: Pipeline) -> None:
    largest_id = max([*pipeline.vocabulary.values(), *(token.id for token in pipeline.added)], default=0)
    added_bytes = sum(len(token.content.encode()) + 3 for token in pipeline.added)
    too_large = max(largest_id, added_bytes) >= NOTHING or pipeline.merges[:, 3].max(initial=0) >= ABSENT
    if pipeline.whole_words:
        sizes = [len(token) for token in pipeline.vocabulary]
        too_large |= len(sizes) > MOST_PINNED_WORDS or sum(sizes) > MOST_PINNED_BYTES
        too_large |= max(sizes, default=0) > SHORT_WORD
    if too_large:
        raise Unrecognised("Its vocabulary is too large for the kernel's tables.")


def _pairs(name: str, rows: ArrayLike) -> Arrays:
    return dict(zip([f"{name}.pilots", f"{name}.entries"], build_pairs(rows), strict=True))


def _bridges(pipeline: Pipeline) -> Arrays:
    """Return each two characters that some merge joins, if the pipeline's rule needs them."""
    joined: set[tuple[str, str]] = set()
    if pipeline.rule == "sentencepiece":
        spelling = {id_: token.decode() for token, id_ in pipeline.vocabulary.items()}
        joined = {(spelling[left][-1], spelling[right][0]) for left, right in pipeline.merges[:, :2].tolist()}

    def as_written(letter: str) -> Iterable[int]:
        return map(ord, {METASPACE: METASPACE + " ", " ": ""}.get(letter, letter))

    rows = sorted((a, b, 0) for left, right in joined for a in as_written(left) for b in as_written(right))
    ascii_bridges = np.zeros(1 << 14, np.uint8)
    ascii_bridges[[left << 7 | right for left, right, _ in rows if left | right < 0x80]] = 1
    return {"ascii_bridges": ascii_bridges, **_pairs("bridges", rows)}


def _trie(name: str, pipeline: Pipeline, *, normalized: bool) -> Arrays:
    """`normalized` tokens are sought after the normalizer has run, in the form that it gives them."""
    metaspace = normalized and pipeline.replaces_spaces

    def spelling(token: AddedToken) -> str:
        if normalized and pipeline.nfc:
            from tokenizers.normalizers import NFC

            return str(NFC().normalize_str(token.content))
        if metaspace:
            return METASPACE * (pipeline.prefix == "always") + token.content.replace(" ", METASPACE)
        return token.content

    tokens = [(spelling(token), token) for token in pipeline.added if token.normalized == normalized]
    if len(dict(tokens)) < len(tokens):
        raise Unrecognised("Two of its added tokens normalize to the same text.")
    edges, nodes, openers = build_trie(tokens, metaspace=metaspace)
    # Whether to search at all, without and with `control`.
    needed = np.array([any(not token.special for _, token in tokens), bool(tokens)])
    return {
        f"{name}.nodes": nodes,
        f"{name}.openers": openers,
        f"{name}.needed": needed,
        **_pairs(name, edges),
    }


def _words(pipeline: Pipeline) -> Arrays:
    """Return the tokens that encode as themselves, for the cache: the commonest last, so that they stay."""
    made = set(pipeline.merges[:, 2].tolist())
    words = [
        (token, id_) for token, id_ in pipeline.vocabulary.items() if pipeline.whole_words or id_ in made
    ]
    if pipeline.rule == "sentencepiece":
        words = [(token.replace(METASPACE.encode(), b" "), id_) for token, id_ in words if b" " not in token]
    words = sorted((word for word in words if is_utf8(word[0])), key=lambda word: -word[1])
    return {
        "words.text": np.frombuffer(b"".join(word for word, _ in words), np.uint8),
        "words.bounds": np.cumsum([0, *(len(word) for word, _ in words)]),
        "words.ids": np.array([id_ for _, id_ in words], np.int64),
    }
