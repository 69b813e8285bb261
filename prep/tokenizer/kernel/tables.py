"""A pipeline as the flat arrays that the kernel reads: built once for each tokenizer, and kept on disk."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prep.arrays import Int64s
from prep.compiled import Arrays, cached_arrays
from prep.tokenizer.characters import character_kinds, deepseek_kinds, nfc_flags
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.kernel.added import build_trie
from prep.tokenizer.kernel.alphabet import build_alphabet
from prep.tokenizer.kernel.cache import MOST_PINNED_BYTES, MOST_PINNED_WORDS
from prep.tokenizer.kernel.merge import SHORT_WORD
from prep.tokenizer.kernel.pairs import ABSENT, NOTHING, build_pairs
from prep.tokenizer.kernel.text import is_utf8
from prep.tokenizer.pipeline import METASPACE, AddedToken, Pipeline, Unrecognised, recognise
from prep.tokenizer.spec import Definition

_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


def load_tables(definition: Definition) -> Arrays:
    """Return a tokenizer's tables, from disk if they are there. Raise `Unrecognised` if it is unsupported."""

    def build() -> Arrays:
        try:
            return _build(recognise(definition), definition.kind)
        except Unrecognised as reason:
            # This is cached too: reading a large file to refuse it takes a second.
            return {"refusal": np.array(str(reason))}

    tables = cached_arrays(__name__, definition.kind, definition.sha256, build)
    if "refusal" in tables:
        raise Unrecognised(str(tables["refusal"]))
    return tables


def _build(pipeline: Pipeline, library: str) -> Arrays:
    _check_sizes(pipeline)
    pipeline = _without_unused_merges(pipeline)
    left, right, made, ranks = pipeline.merges.T
    merged = np.zeros(ranks.max(initial=0) + 1, np.uint32)
    merged[ranks] = made
    alphabet = build_alphabet(pipeline)
    byte_ids = alphabet["byte_ids"]
    # The special ids that ordinary text can produce. Most tokenizers have none, and then we need not look.
    reachable = [made, byte_ids, alphabet["characters"] & NOTHING]
    if pipeline.whole_words:
        reachable.append(list(pipeline.vocabulary.values()))
    special = [token.id for token in pipeline.added if token.special and token.id != pipeline.unknown_id]
    control = set(ControlTokens.among(pipeline.added).ids.values())
    lost = [byte for byte in range(256) if byte_ids[byte] == NOTHING and byte not in _NEVER_IN_UTF8]
    return {
        "rule": np.array(pipeline.rule),
        "prefix": np.array(pipeline.prefix),
        "whole_words": np.array(pipeline.whole_words),
        "kinds": _kinds(pipeline.rule, library),
        "nfc_flags": nfc_flags() if pipeline.nfc else np.zeros(0, np.uint8),
        "merged": merged,
        "control_ids": np.intersect1d(special, np.concatenate(reachable)).astype(np.int64),
        "forgeable_ids": np.intersect1d(
            list(control - {pipeline.unknown_id}), np.concatenate(reachable)
        ).astype(np.int64),
        "sizes": _sizes(pipeline, byte_ids),
        "lost_bytes": np.array(lost, np.uint8),
        "added": np.array([token.content for token in pipeline.added], np.str_),
        **_pairs("ranks", np.column_stack([left, right, ranks])),
        **alphabet,
        **_joinable(pipeline),
        **_trie("raw", pipeline, control, normalized=False),
        **_trie("normalized", pipeline, control, normalized=True),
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


def _kinds(rule: str, library: str) -> NDArray[np.uint8]:
    return deepseek_kinds() if rule == "deepseek" else character_kinds(library, digits=rule == "starcoder")


def _sizes(pipeline: Pipeline, byte_ids: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Return how many bytes of text each of the model's tokens stands for. A METASPACE stands for a space."""
    tokens, ids = list(pipeline.vocabulary), list(pipeline.vocabulary.values())
    if pipeline.rule == "sentencepiece":
        tokens = [token.replace(METASPACE.encode(), b" ") for token in tokens]
    sizes = np.zeros(max(ids, default=0) + 1, np.uint32)
    sizes[ids] = [len(token) for token in tokens]
    sizes[byte_ids[byte_ids != NOTHING]] = 1
    return sizes


def _pairs(name: str, rows: ArrayLike) -> Arrays:
    return dict(zip([f"{name}.pilots", f"{name}.entries"], build_pairs(rows), strict=True))


def _joinable(pipeline: Pipeline) -> Arrays:
    """Return the pairs of characters that some merge joins, if the pipeline's rule needs them."""
    joined: set[tuple[str, str]] = set()
    if pipeline.rule == "sentencepiece":
        text_of = {id_: token.decode() for token, id_ in pipeline.vocabulary.items()}
        joined = {(text_of[left][-1], text_of[right][0]) for left, right in pipeline.merges[:, :2].tolist()}

    def as_written(letter: str) -> Iterable[int]:
        return map(ord, {METASPACE: METASPACE + " ", " ": ""}.get(letter, letter))

    rows = sorted((a, b, 0) for left, right in joined for a in as_written(left) for b in as_written(right))
    ascii_joinable = np.zeros(1 << 14, np.uint8)
    ascii_joinable[[left << 7 | right for left, right, _ in rows if left | right < 0x80]] = 1
    return {"ascii_joinable": ascii_joinable, **_pairs("joinable", rows)}


def _trie(name: str, pipeline: Pipeline, control_ids: set[int], *, normalized: bool) -> Arrays:
    """`normalized` tokens are matched after the normalizer has run, so their text is normalized too."""
    metaspace = normalized and pipeline.replaces_spaces

    def text_of(token: AddedToken) -> str:
        if normalized and pipeline.nfc:
            from tokenizers.normalizers import NFC

            return str(NFC().normalize_str(token.content))
        if metaspace:
            prefix = METASPACE if pipeline.prefix == "always" else ""
            return prefix + token.content.replace(" ", METASPACE)
        return token.content

    tokens = [(text_of(token), token) for token in pipeline.added if token.normalized == normalized]
    if len(dict(tokens)) < len(tokens):
        raise Unrecognised("Two of its added tokens normalize to the same text.")
    edges, nodes, first_bytes = build_trie(tokens, control_ids, metaspace=metaspace)
    # Whether to search at all, without and with `control`.
    needed = np.array([any(not token.special for _, token in tokens), bool(tokens)])
    arrays: Arrays = {f"{name}.nodes": nodes, f"{name}.first_bytes": first_bytes, f"{name}.needed": needed}
    return arrays | _pairs(name, edges)


def _words(pipeline: Pipeline) -> Arrays:
    """Return the tokens that encode as themselves, for the cache. The commonest go last, to evict others."""
    made = set(pipeline.merges[:, 2].tolist())
    words = [word for word in pipeline.vocabulary.items() if pipeline.whole_words or word[1] in made]
    if pipeline.rule == "sentencepiece":
        words = [(token.replace(METASPACE.encode(), b" "), id_) for token, id_ in words if b" " not in token]
    words = sorted((word for word in words if is_utf8(word[0])), key=lambda word: -word[1])
    return {
        "words.text": np.frombuffer(b"".join(word for word, _ in words), np.uint8),
        "words.bounds": np.cumsum([0, *(len(word) for word, _ in words)]),
        "words.ids": np.array([id_ for _, id_ in words], np.int64),
    }


def _without_unused_merges(pipeline: Pipeline) -> Pipeline:
    """Drop the merges that no text can cause. The ids stay the same, and each merged token encodes as itself.

    A converted vocabulary lists every way to cut a token in two: Llama 3 has 280,147 merges for 128,000
    tokens. But wherever a token forms, its symbols merge as they would alone. So we encode each token alone
    and keep the merges that happen. The table of pairs halves, and more of it stays in the CPU's cache.
    """
    merges = pipeline.merges
    if len(merges):
        merges = merges[_used_merges(merges, *_initial_symbols(pipeline))]
    ranks = np.unique(merges[:, 3], return_inverse=True)[1]
    return replace(pipeline, merges=np.column_stack([merges[:, :3], ranks]))


def _initial_symbols(pipeline: Pipeline) -> tuple[Int64s, Int64s]:
    """Return the initial symbols of all tokens, end to end, and how many each token has."""
    ids, tokens = pipeline.vocabulary, [token for token in pipeline.vocabulary if token]
    if pipeline.rule == "sentencepiece":
        texts = [token.decode() for token in tokens]
        units = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
        alphabet, numbers = np.unique(units, return_inverse=True)
        unit_ids = [ids.get(chr(unit).encode(), NOTHING) for unit in alphabet.tolist()]
        return np.array(unit_ids)[numbers], np.array([len(each) for each in texts])
    byte_ids = np.array([ids.get(bytes([byte]), NOTHING) for byte in range(256)])
    return byte_ids[np.frombuffer(b"".join(tokens), np.uint8)], np.array([len(each) for each in tokens])


def _used_merges(merges: Int64s, symbols: Int64s, sizes: Int64s) -> NDArray[np.bool_]:
    """Merge all words at once, one merge per word in each step. Return whether each merge was used."""
    none = len(merges)
    order = np.argsort(merges[:, 0] << 32 | merges[:, 1])
    keys = merges[order, 0] << 32 | merges[order, 1]
    ranks, used = np.append(merges[:, 3], merges[:, 3].max() + 1), np.zeros(none, np.bool_)

    def merge_at(places: Int64s) -> Int64s:
        wanted = symbols[places] << 32 | symbols.take(places + 1, mode="clip")
        found = np.searchsorted(keys, wanted).clip(max=none - 1)
        return np.where(keys[found] == wanted, order[found], none)

    rows = merge_at(np.arange(len(symbols)))
    while len(sizes):
        ends = np.cumsum(sizes)
        rows[ends - 1] = none
        places = np.minimum.reduceat(ranks[rows] << 32 | np.arange(len(rows)), ends - sizes) & 0xFFFFFFFF
        merging = rows[places] != none
        places = places[merging]
        used[rows[places]], symbols[places] = True, merges[rows[places], 2]
        kept = np.repeat(merging, sizes)
        kept[places + 1] = False
        places = np.cumsum(kept)[places] - 1
        symbols, rows, sizes = symbols[kept], rows[kept], sizes[merging] - 1
        changed = np.concatenate([places, (places - 1).clip(min=0)])
        rows[changed] = merge_at(changed)
    return used
