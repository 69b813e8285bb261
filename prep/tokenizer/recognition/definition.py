"""From a tokenizer's definition to its pipeline."""

import base64
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import orjson

from prep.tokenizer.pipeline import (
    METASPACE,
    RULE_OF_PATTERN,
    AddedToken,
    Bpe,
    Pipeline,
    Step,
    Unigram,
    Unrecognised,
    WordPiece,
    flattened,
    require,
)
from prep.tokenizer.recognition import models
from prep.tokenizer.recognition.splitters import (
    byte_level_split,
    regex_split,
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
    model = Bpe(ids, np.array(merges, np.int64).reshape(-1, 4), whole_words=True)
    if rule := RULE_OF_PATTERN.get(stated["pattern"]):
        return Pipeline(rule, model, added)
    # tiktoken drops the text that its pattern does not match.
    split = {"type": "Split", "pattern": {"Regex": stated["pattern"]}, "behavior": "Removed", "invert": True}
    return Pipeline("regex", model, added, splitters=(split,))


def _from_tokenizers(file: bytes) -> Pipeline[Bpe | Unigram | WordPiece]:
    stated = orjson.loads(file)
    model = stated["model"]
    kind = models.kind_of(model)
    require(kind in ("BPE", "Unigram", "WordPiece"), f"Its model is {kind}.")
    ids = models.token_ids(model)
    normalizers = flattened(stated.get("normalizer"), "normalizers")
    splitters = flattened(stated.get("pre_tokenizer"), "pretokenizers")
    added = _added_tokens(stated.get("added_tokens", []), ids, file)

    if kind == "Unigram":
        rule, prefix = unigram_split(splitters)
        return Pipeline(rule, models.unigram(model, ids, file), added, tuple(normalizers), prefix)
    if kind == "WordPiece":
        return Pipeline(wordpiece_split(splitters), models.wordpiece(model, ids), added, tuple(normalizers))
    return _bpe_pipeline(model, ids, added, normalizers, splitters)


def _bpe_pipeline(
    model: Step,
    ids: dict[str, int],
    added: tuple[AddedToken, ...],
    normalizers: list[Step],
    splitters: list[Step],
) -> Pipeline[Bpe]:
    """A rule of its own is the fastest way to split. Any other steps get the rule "regex"."""
    if any(step["type"] == "ByteLevel" for step in splitters):
        bpe = models.byte_level_bpe(model, ids)
        if not bpe.word_end and (found := byte_level_split(splitters)):
            return Pipeline(found[0], bpe, added, tuple(normalizers), found[1])
        cuts_bytes = splitters[-1]["type"] != "ByteLevel"
        require(not (cuts_bytes and bpe.whole_words), "It sets ignore_merges, and splits after ByteLevel.")
    else:
        bpe = models.character_bpe(model, ids)
        is_plain = bpe.unknown is None and not bpe.whole_words and METASPACE in ids
        if is_plain and (rest := sentencepiece_prefix(normalizers, splitters, added)):
            steps, prefix = rest
            return Pipeline("sentencepiece", bpe, added, tuple(steps), prefix, steps != normalizers)
    split, prefix = regex_split(splitters)
    return Pipeline("regex", bpe, added, tuple(normalizers), prefix, splitters=split)


def _added_tokens(listed: list[dict[str, Any]], ids: dict[str, int], file: bytes) -> tuple[AddedToken, ...]:
    added = tuple(AddedToken(**token) for token in listed)
    contents = {token.content for token in added}
    require(len(contents) == len(added) and all(contents), "An added token is empty, or listed twice.")
    # `tokenizers` ignores these ids. It uses the model's id, or else numbers on from the model's size.
    new = [token.id for token in added if token.content not in ids]
    known = all(ids.get(token.content, token.id) == token.id for token in added)
    gapless = max(ids.values(), default=-1) + 1 == len(ids)
    counted = not new or (gapless and new == list(range(len(ids), len(ids) + len(new))))
    return added if known and counted else _as_the_library_numbers(added, file)


def _as_the_library_numbers(added: tuple[AddedToken, ...], file: bytes) -> tuple[AddedToken, ...]:
    from tokenizers import Tokenizer

    try:
        numbered = Tokenizer.from_buffer(file).get_added_tokens_decoder()
    except Exception as error:  # The library has no narrower type.
        raise Unrecognised(f"Its file is not valid ({error}).") from error
    ids = {token.content: id_ for id_, token in numbered.items()}
    require(len(ids) == len(added), "Its library gives two added tokens the same id.")
    return tuple(replace(token, id=ids[token.content]) for token in added)
