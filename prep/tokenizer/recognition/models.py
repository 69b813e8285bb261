"""From the `model` of a tokenizer.json to plain data."""

from dataclasses import replace
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from prep.tokenizer.byte_level import token_bytes
from prep.tokenizer.pipeline import METASPACE, NEVER_IN_UTF8, Bpe, Unigram, Unrecognised, WordPiece, require
from prep.tokenizer.recognition.markers import with_unknown_marker, with_word_end_marker

_LARGEST_SCORE = 1e5


def kind_of(model: dict[str, Any]) -> str:
    # Early files do not name their model.
    return model.get("type") or (
        "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    )


def token_ids(model: dict[str, Any]) -> dict[str, int]:
    ids: dict[str, int] = model["vocab"]
    if kind_of(model) == "Unigram":  # A token that is listed twice has its later id.
        ids = {token: id_ for id_, (token, _) in enumerate(model["vocab"])}
    require(len(set(ids.values())) == len(ids), "Two of its tokens share an id.")
    return ids


def byte_level_bpe(model: dict[str, Any], ids: dict[str, int]) -> Bpe:
    vocabulary = {data: id_ for token, id_ in ids.items() if (data := token_bytes(token))}
    if model.get("unk_token") is not None or model.get("byte_fallback"):
        whole = all(bytes([byte]) in vocabulary for byte in set(range(256)) - NEVER_IN_UTF8)
        require(whole, "It gives some bytes the unknown token.")
    bpe, suffix = _bpe(model, ids, vocabulary), model.get("end_of_word_suffix")
    if not suffix:
        return bpe
    require(token_bytes(suffix) == suffix.encode(), "Its end_of_word_suffix is not printable ASCII.")
    return with_word_end_marker(bpe, suffix.encode())


def character_bpe(model: dict[str, Any], ids: dict[str, int]) -> Bpe:
    bpe, suffix = (
        replace(_bpe(model, ids, _by_bytes(ids)), by_character=True),
        model.get("end_of_word_suffix"),
    )
    fallbacks = [ids.get(f"<0x{byte:02X}>") for byte in range(256)]
    if model.get("byte_fallback") and any(id_ is not None for id_ in fallbacks):
        covered = (
            id_ is not None or (byte < 0x80 and chr(byte) in ids) for byte, id_ in enumerate(fallbacks)
        )
        require(all(covered), "It has no fallback for some bytes.")
        merged = np.isin(bpe.merges[:, :2], [id_ for id_ in fallbacks if id_ is not None])
        require(not merged.any(), "It merges its fallback bytes.")
        require(not suffix, "It has both byte fallback and an end_of_word_suffix.")
        return bpe
    require(model.get("unk_token") in (None, *ids), "Its unknown token is not in its vocabulary.")
    bpe = with_unknown_marker(bpe, fuses=bool(model.get("fuse_unk")))
    return with_word_end_marker(bpe, suffix.encode()) if suffix else bpe


def _bpe(model: Any, ids: dict[str, int], vocabulary: dict[bytes, int]) -> Bpe:
    require(not model.get("continuing_subword_prefix"), "Its model has a continuing_subword_prefix.")
    merges, whole_words = _merges(model["merges"], ids), bool(model.get("ignore_merges"))
    return Bpe(vocabulary, merges, whole_words, ids.get(model.get("unk_token")))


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


def unigram(model: dict[str, Any], ids: dict[str, int], file: bytes) -> Unigram:
    unknown_id = model.get("unk_id")
    if unknown_id is None:
        raise Unrecognised("It has no unknown token.")
    scores = _scores_as_read(file)
    require(METASPACE in ids, "It has no token for a space.")
    # The library looks up the text of fused unknowns. Under these conditions that is never another token.
    unknown = model["vocab"][unknown_id][0]
    containing = [id_ for token, id_ in ids.items() if unknown in token]
    is_apart = containing == [unknown_id] and len(unknown) > 1 and METASPACE not in unknown
    require(is_apart, "The text of its unknown token is too much like other text.")
    is_usual = scores.min() <= 0 and np.abs(scores).max() <= _LARGEST_SCORE
    require(is_usual, "Its scores are not logarithms of probabilities.")
    fallbacks = [f"<0x{byte:02X}>" in ids for byte in range(256) if model.get("byte_fallback")]
    require(all(fallbacks) or not any(fallbacks), "It has no fallback for some bytes.")
    return Unigram(_by_bytes(ids), scores, unknown_id, byte_fallback=any(fallbacks))


def _scores_as_read(file: bytes) -> NDArray[np.float64]:
    """The library's parser of JSON often misses the nearest float by one bit, which can decide a tie."""
    from tokenizers import Tokenizer

    try:
        read = Tokenizer.from_buffer(file).to_str()
    except Exception as error:
        raise Unrecognised(f"Its library cannot read it ({error}).") from error
    return np.array([score for _, score in orjson.loads(read)["model"]["vocab"]], np.float64)


def wordpiece(model: dict[str, Any], ids: dict[str, int]) -> WordPiece:
    require(model["unk_token"] and model["unk_token"] in ids, "It has no unknown token.")
    continuation, most_characters = model["continuing_subword_prefix"], model["max_input_chars_per_word"]
    return WordPiece(_by_bytes(ids), continuation.encode(), most_characters, ids[model["unk_token"]])


def _by_bytes(ids: dict[str, int]) -> dict[bytes, int]:
    return {token.encode(): id_ for token, id_ in ids.items() if token}
