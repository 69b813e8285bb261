"""From a tokenizer to the plan of its canonical mask, for each family of tokenizers that has one."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.errors import UserError
from prep.mask import boundaries
from prep.mask.boundaries import Edge, token_edges
from prep.mask.clashes import (
    Clashes,
    Trees,
    find_clashes,
    forgebpe_trees,
    grow_trees,
    index_merges,
    merge_words,
)
from prep.tokenizer import characters
from prep.tokenizer.forgebpe.model import NONE, Model, from_definition
from prep.tokenizer.pipeline import Bpe, Pipeline, Unrecognised
from prep.tokenizer.recognition.definition import recognise_bpe
from prep.tokenizer.spec import Definition, TokenizerSpec

BOUNDARY_RULES = {
    "gpt2": boundaries.GPT2,
    "starcoder": boundaries.GPT2_LONE_DIGITS,
    "llama3": boundaries.LLAMA3,
    "qwen": boundaries.LLAMA3,
    "cl100k": boundaries.LLAMA3,
}
"""By the name of a pipeline's split rule."""

_NO_MASK = {
    "sentencepiece": "It merges characters as SentencePiece does, not bytes.",
    "regex": "It splits text in a way that has no rule, and no mask is proven correct for that.",
}
_GPT2_TOKENS = 50_256
_GPT2_SHA256 = "1a1a310ff4f2949050b8e1d16126768db9bfa2626111c9c413f5a4c4d7baf4fb"


class MaskPlan(NamedTuple):
    """Everything needed to fill any rows of a mask. It takes a few MB, whatever the size of the mask.

    Row p is `clashes of p & same_word[kind] | impossible[kind]`, where kind is `row_kind[p]`.
    """

    clashes: Clashes
    row_kind: NDArray[np.uint8]
    same_word: NDArray[np.uint8]
    """By kind, a row of bits: the tokens that can only follow within the same word."""
    impossible: NDArray[np.uint8]
    """By kind, a row of bits: the tokens that cannot follow, whether or not they clash."""


def recognise_family(definition: Definition) -> Model | Pipeline[Bpe]:
    """Raise a `UserError` for a tokenizer that has no mask."""
    if definition.kind == "forgebpe":
        return from_definition(definition)[0]
    try:
        pipeline = recognise_bpe(definition)
    except Unrecognised as error:
        reason = str(error)
    else:
        if pipeline.rule in BOUNDARY_RULES:
            return pipeline
        reason = _NO_MASK.get(
            pipeline.rule, f"It splits text as {pipeline.rule} does, and no mask is proven correct for that."
        )
    raise UserError(
        f"This tokenizer has no canonical mask. {reason} Set mask.enabled=false, or use forgebpe or a "
        "byte-level BPE with the pipeline of GPT-2, SmolLM2, Llama 3, Qwen or cl100k."
    )


def plan_mask(tokenizer: TokenizerSpec, size: int) -> MaskPlan:
    family = recognise_family(tokenizer.definition)
    exempt = np.array([*tokenizer.special_tokens.values(), *tokenizer.before, *tokenizer.after], np.int64)
    if isinstance(family, Model):
        return _plan_forgebpe(family, exempt, size)
    return _plan_byte_level(family, _classifier(tokenizer.definition.kind, family.rule), exempt, size)


def _plan_byte_level(
    pipeline: Pipeline[Bpe], classify: Callable[[str], Edge], exempt: Int64s, size: int
) -> MaskPlan:
    token_bytes = [b""] * size
    for data, token in pipeline.model.vocabulary.items():
        token_bytes[token] = data
    merges = index_merges(pipeline.model, size)
    trees = grow_trees(token_bytes, merges)
    is_gpt2 = pipeline.rule == "gpt2" and _is_gpt2(token_bytes, trees)
    rule = boundaries.GPT2_PUBLISHED if is_gpt2 else BOUNDARY_RULES[pipeline.rule]

    starts, ends = token_edges(token_bytes, classify)
    # A contraction that is looked up rather than merged is either the same token, or one with no clashes.
    closed = merge_words([word.encode() for word in rule.contractions], merges)[0]
    ends[closed[closed != NONE]] = Edge.CLOSED
    no_text = [*exempt, *(token.id for token in pipeline.added)]
    starts[no_text] = ends[no_text] = Edge.EXEMPT

    uncut = np.array([[(end, start) in rule.uncut for start in Edge] for end in Edge])
    same_word = _pack(uncut[:, starts])
    return MaskPlan(find_clashes(trees), ends, same_word, impossible=np.zeros_like(same_word))


def _is_gpt2(token_bytes: list[bytes], trees: Trees) -> bool:
    """Whether these are GPT-2's tokens and merges, whatever the file's form and its added tokens."""
    if trees.time[_GPT2_TOKENS:].any():
        return False
    digest = hashlib.sha256(b"".join(token_bytes[:_GPT2_TOKENS]))
    digest.update(trees.left[:_GPT2_TOKENS].astype("<i4").tobytes())
    return digest.hexdigest() == _GPT2_SHA256


def _classifier(library: str, split_rule: str) -> Callable[[str], Edge]:
    """Classify characters as the tokenizer's own library does. Python may use another version of Unicode."""
    kinds = characters.character_kinds(library, digits=split_rule == "starcoder")

    def classify(character: str) -> Edge:
        kind = kinds[ord(character)]
        if kind & characters.WHITE:
            return {" ": Edge.SPACE, "\r": Edge.NEWLINE, "\n": Edge.NEWLINE}.get(character, Edge.BLANK)
        if kind & (characters.NUMBER | characters.DIGIT):
            return Edge.NUMBER
        return Edge.LETTER if kind & characters.LETTER else Edge.OTHER

    return classify


def _plan_forgebpe(model: Model, exempt: Int64s, size: int) -> MaskPlan:
    """A document is one word, so every clash counts. So does any pair with a token that is never emitted."""
    trees, unreachable = forgebpe_trees(model, size)
    kinds = no_text, reachable, never = range(3)
    kind = np.full(size, no_text, np.uint8)
    kind[: model.vocabulary_size] = reachable
    kind[unreachable] = never
    kind[exempt] = no_text

    row = np.array(kinds)[:, np.newaxis]
    both_text = (row != no_text) & (kind != no_text)
    impossible = both_text & ((row == never) | (kind == never))
    return MaskPlan(find_clashes(trees), kind, _pack(both_text), _pack(impossible))


def _pack(bits: NDArray[np.bool_]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(np.packbits(bits, axis=1, bitorder="little"))
