"""Restate a BPE model that has unknown characters, or a suffix that ends each word, as a plain one.

Both become a *marker*: a byte that the kernel writes into the words. An unknown character is replaced by a
marker whose token is the unknown token. And for `end_of_word_suffix`, a marker goes before the last character
of each word, with merges that come before all others: marker + `e` gives `e</w>`.
"""

from dataclasses import replace

import numpy as np

from prep.tokenizer.pipeline import NEVER_IN_UTF8, Bpe, Unrecognised, require

_BYTE_LEVEL_MARKER = b"\xf5"
"""No UTF-8 has this byte."""


def with_unknown_marker(model: Bpe, *, fuses: bool) -> Bpe:
    """For a model of characters with no byte fallback. Without an unknown token, the library drops them."""
    require(not model.whole_words, "It sets ignore_merges, but has no token for some characters.")
    if model.unknown_id is None:
        return replace(model, unknown=b"")
    require(not (model.merges[:, :2] == model.unknown_id).any(), "It merges its unknown token.")
    marker = _unused_byte(model)
    vocabulary = {**model.vocabulary, marker: model.unknown_id}
    return replace(model, vocabulary=vocabulary, unknown=marker, fuses_unknown=fuses)


def with_word_end_marker(model: Bpe, suffix: bytes) -> Bpe:
    require(not model.whole_words, "It sets both ignore_merges and end_of_word_suffix.")
    marker = _unused_byte(model) if model.by_character else _BYTE_LEVEL_MARKER
    tokens = {token: id_ for token, id_ in model.vocabulary.items() if marker not in token}
    last = {token[: -len(suffix)]: id_ for token, id_ in tokens.items() if token[1:].endswith(suffix)}
    # Otherwise text that spells out the suffix would give a token a second spelling.
    left, right, made = (np.isin(ids, list(last.values())) for ids in model.merges.T[:3])
    require(not left.any() and (right == made).all(), "It merges text into its end_of_word_suffix.")

    vocabulary = {token: id_ for token, id_ in tokens.items() if not token[1:].endswith(suffix)}
    vocabulary[marker] = marker_id = max(model.vocabulary.values()) + 1
    first_merges: list[tuple[int, int, int, int]] = []
    for stem, id_ in last.items():
        size = len(stem.decode()[-1].encode()) if model.by_character else 1
        vocabulary[stem[:-size] + marker + stem[-size:]] = id_
        if size == len(stem):
            # A character that only ends words gets an id past the marker's. Neither is ever output.
            bare_id = vocabulary.setdefault(stem, marker_id + 1 + len(first_merges))
            first_merges.append((marker_id, bare_id, id_, len(first_merges)))
    if not model.by_character:
        whole = {bytes([byte]) for byte in set(range(256)) - NEVER_IN_UTF8} <= last.keys() & tokens.keys()
        require(whole, "It has no token for some bytes at the end of a word, or within one.")
    later_merges = model.merges + np.array([0, 0, 0, len(first_merges)])
    merges = np.concatenate([np.array(first_merges, np.int64).reshape(-1, 4), later_merges])
    return replace(model, vocabulary=vocabulary, merges=merges, word_end=marker)


def _unused_byte(model: Bpe) -> bytes:
    """Where the text has this character it is unknown, and so it is replaced too."""
    used = set(b"".join(model.vocabulary))
    for byte in range(1, 0x80):
        if byte not in used:
            return bytes([byte])
    raise Unrecognised("It has tokens for all of ASCII, but not for all characters.")
