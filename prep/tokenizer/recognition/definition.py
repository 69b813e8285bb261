"""From a tokenizer's definition to its pipeline."""

import base64
from itertools import pairwise
from typing import Any, cast

import numpy as np
import orjson

from prep.tokenizer.pipeline import (
    AddedToken,
    Bpe,
    Pipeline,
    Unigram,
    Unrecognised,
    WordPiece,
    flattened,
    require,
)
from prep.tokenizer.recognition import models
from prep.tokenizer.recognition.splitters import (
    byte_level_split,
    rule_of,
    sentencepiece_prefix,
    unigram_split,
    wordpiece_split,
)
from prep.tokenizer.spec import Definition


def recognise(definition: Definition) -> Pipeline[Bpe | Unigram | WordPiece]:
    """Return the pipeline, or raise `Unrecognised`."""
    if definition.kind == "forgebpe":
        raise Unrecognised("A forgebpe model has no pipeline.")
    require(definition.kind != "sentencepiece", "The tokenizer is a SentencePiece model.")
    try:
        if definition.kind == "tiktoken":
            return _from_tiktoken(orjson.loads(definition.data))
        return _from_tokenizers(definition.data)
    except (KeyError, TypeError, ValueError) as error:
        raise Unrecognised(f"Its file has an unknown form ({error!r}).") from error


def recognise_bpe(definition: Definition) -> Pipeline[Bpe]:
    """Like `recognise`, for a caller that has no use for other models."""
    if definition.kind == "tokenizers":
        kind = models.kind_of(orjson.loads(definition.data)["model"])
        require(kind == "BPE", f"Its model is {kind}, not BPE.")
    return cast(Pipeline[Bpe], recognise(definition))


def _from_tiktoken(stated: dict[str, Any]) -> Pipeline[Bpe]:
    rule = rule_of(stated["pattern"])
    ids = {base64.b64decode(token): rank for token, rank in stated["ranks"].items()}
    require(all(bytes([byte]) in ids for byte in range(256)), "It has no token for some bytes.")
    require(len(set(ids.values())) == len(ids), "Two of its tokens share an id.")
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
    require(not nested and all(specials), "One of its special tokens begins with another.")
    added = tuple(AddedToken(text, id_, special=True) for text, id_ in stated["special_tokens"].items())
    return Pipeline(rule, Bpe(ids, np.array(merges, np.int64).reshape(-1, 4), whole_words=True), added)


def _from_tokenizers(file: bytes) -> Pipeline[Bpe | Unigram | WordPiece]:
    stated = orjson.loads(file)
    model = stated["model"]
    kind = models.kind_of(model)
    require(kind in ("BPE", "Unigram", "WordPiece"), f"Its model is {kind}.")
    ids = models.token_ids(model)
    normalizers = flattened(stated.get("normalizer"), "normalizers")
    splitters = flattened(stated.get("pre_tokenizer"), "pretokenizers")
    added = _added_tokens(stated.get("added_tokens", []), ids)

    if kind == "Unigram":
        rule, prefix = unigram_split(splitters)
        return Pipeline(rule, models.unigram(model, ids, file), added, tuple(normalizers), prefix)
    if kind == "WordPiece":
        return Pipeline(wordpiece_split(splitters), models.wordpiece(model, ids), added, tuple(normalizers))
    if splitters and splitters[-1]["type"] == "ByteLevel":
        rule, prefix = byte_level_split(splitters)
        return Pipeline(rule, models.byte_level_bpe(model, ids), added, tuple(normalizers), prefix)

    steps, prefix = sentencepiece_prefix(normalizers, splitters, added)
    bpe = models.sentencepiece_bpe(model, ids)
    return Pipeline("sentencepiece", bpe, added, tuple(steps), prefix, replaces_spaces=steps != normalizers)


def _added_tokens(listed: list[dict[str, Any]], ids: dict[str, int]) -> tuple[AddedToken, ...]:
    added = tuple(AddedToken(**token) for token in listed)
    contents = {token.content for token in added}
    require(len(contents) == len(added) and all(contents), "An added token is empty, or listed twice.")
    # `tokenizers` ignores these ids. It uses the model's id, or else numbers on from the model's size.
    new = [token.id for token in added if token.content not in ids]
    known = all(ids.get(token.content, token.id) == token.id for token in added)
    gapless = max(ids.values(), default=-1) + 1 == len(ids)
    counted = not new or (gapless and new == list(range(len(ids), len(ids) + len(new))))
    require(known and counted, "Its file gives added tokens other ids than its library would.")
    return added
