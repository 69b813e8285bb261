"""A large BPE tokenizer, cut down to the tokens that a few texts can reach, so that it loads quickly.

BPE only ever forms tokens that occur in the text. So with those tokens, and the merges between them, the
reference library gives the ids of the whole vocabulary. For Gemma 3 it then loads in a tenth of the time.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import orjson
from numpy.typing import NDArray

from prep.compiled import Arrays, cached_arrays
from prep.tokenizer.engine import as_texts, joined_text
from prep.tokenizer.spec import Definition

_HEAD_BYTES = 8
"""A token is kept if its head, this many of its first bytes, occurs in a text."""
_BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")


def abridge(definition: Definition, texts: Sequence[str]) -> Definition | None:
    """Return None unless the tokenizer is a BPE in a `tokenizer.json`.

    After an added token, a pipeline may put a prefix that is not foreseen here, and a token is then missing.
    So only the whole tokenizer can show that other ids are wrong.
    """
    if not (index := load_index(definition)):
        return None
    config = orjson.loads(index["config"].tobytes())
    listed, all_text = config.get("added_tokens") or (), "".join(texts)
    config["added_tokens"] = [each for each in listed if each["normalized"] or each["content"] in all_text]
    reachable = _heads_in("".join(_as_the_model_sees(config, texts)).encode())
    is_kept = index["always_kept"] | _is_among(index["heads"], reachable)
    data, offsets, kept = index["text"].tobytes(), index["offsets"], np.flatnonzero(is_kept)
    names = {at: data[offsets[at] : offsets[at + 1]].decode() for at in kept.tolist()}
    merges = index["merges"][is_kept[index["merges"][:, 2]]]
    merges = merges[is_kept[merges].all(axis=1)]
    # The library numbers an added token from the vocabulary's size, unless the vocabulary has it.
    added = {token["content"]: token["id"] for token in config["added_tokens"]}
    config["model"]["vocab"] = added | dict(zip(names.values(), index["ids"][kept].tolist(), strict=True))
    config["model"]["merges"] = [(names[left], names[right]) for left, right, _ in merges.tolist()]
    return Definition("tokenizers", orjson.dumps(config))


def load_index(definition: Definition) -> Arrays:
    """Return the vocabulary and the merges as arrays, which are cached: the JSON is slow to parse."""
    if definition.kind != "tokenizers":
        return {}
    return cached_arrays(__name__, "tokenizers", definition.sha256, lambda: _index(definition))


def _index(definition: Definition) -> Arrays:
    config = orjson.loads(definition.data)
    model = config["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return {}
    vocabulary, listed = model["vocab"], model["merges"]
    model |= {"vocab": {}, "merges": []}
    place = {name: at for at, name in enumerate(vocabulary)}
    pairs = (each.split(" ") if isinstance(each, str) else each for each in listed)
    merges = (place[name] for left, right in pairs for name in (left, right, left + right))
    text, offsets = joined_text(as_texts(list(vocabulary)))
    unknown = model.get("unk_token")
    return {
        "config": np.frombuffer(orjson.dumps(config), np.uint8),
        "text": text,
        "offsets": offsets,
        "ids": np.array(list(vocabulary.values()), np.uint32),
        "heads": np.array([name.encode() for name in vocabulary], f"S{_HEAD_BYTES}").view(np.uint64),
        "always_kept": np.array([name == unknown or bool(_BYTE_FALLBACK.match(name)) for name in vocabulary]),
        "merges": np.fromiter(merges, np.int32).reshape(-1, 3),
    }


def _as_the_model_sees(config: dict[str, object], texts: Sequence[str]) -> Iterator[str]:
    from tokenizers import Tokenizer

    steps = Tokenizer.from_buffer(orjson.dumps(config | {"added_tokens": []}))
    for text in texts:
        normalized = steps.normalizer.normalize_str(text) if steps.normalizer else text
        if steps.pre_tokenizer:
            yield from (word for word, _ in steps.pre_tokenizer.pre_tokenize_str(normalized))
        else:
            yield normalized


def _heads_in(text: bytes) -> NDArray[np.uint64]:
    """Return, in order, every run of 1 to _HEAD_BYTES bytes, padded with zeros as a short token's head is."""
    padded = np.frombuffer(text + bytes(_HEAD_BYTES), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(padded, _HEAD_BYTES)
    runs = windows[:, None, :] * np.tri(_HEAD_BYTES, dtype=np.uint8)
    return np.sort(np.ascontiguousarray(runs).view(np.uint64), axis=None)


def _is_among(values: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Like `np.isin`, which would sort the values too."""
    found: NDArray[np.bool_] = ordered.take(np.searchsorted(ordered, values), mode="clip") == values
    return found
