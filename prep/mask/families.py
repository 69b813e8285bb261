"""From a tokenizer to the plan of its mask, for each family that has one."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from prep.arrays import Int64s
from prep.errors import UserError
from prep.mask import gpt2, seams
from prep.mask.clashes import find_clashes
from prep.mask.plan import MaskPlan
from prep.mask.seams import Edge, token_edges
from prep.mask.trees import forgebpe_trees, grow_trees, index_merges, merge_words
from prep.tokenizer import characters
from prep.tokenizer.forgebpe.model import NONE, Model, from_definition
from prep.tokenizer.pipeline import Pipeline, Unrecognised, recognise
from prep.tokenizer.spec import Definition, TokenizerSpec
from prep.tokenizer.stored import stored

SEAM_RULES = {
    "gpt2": seams.GPT2,
    "starcoder": seams.GPT2_LONE_DIGITS,
    "llama3": seams.LLAMA3,
    "qwen": seams.LLAMA3,
    "cl100k": seams.LLAMA3,
}
"""By the name of a pipeline's split rule."""


def recognise_family(definition: Definition) -> Model | Pipeline:
    """Raise a `UserError` for a tokenizer that has no mask."""
    if definition.kind == "forgebpe":
        return from_definition(definition)[0]
    try:
        pipeline = recognise(definition)
    except Unrecognised as error:
        reason = str(error)
    else:
        if pipeline.rule in SEAM_RULES:
            return pipeline
        reason = (
            "It merges characters as SentencePiece does, not bytes."
            if pipeline.rule == "sentencepiece"
            else f"It splits text as {pipeline.rule} does, and no mask is proven sound for that."
        )
    raise UserError(
        f"This tokenizer can have no canonical mask. {reason} Set mask.enabled=false, or use forgebpe or a "
        "byte-level BPE with the pipeline of GPT-2, SmolLM2, Llama 3, Qwen or cl100k."
    )


def plan_mask(tokenizer: TokenizerSpec, size: int) -> MaskPlan:
    family = recognise_family(tokenizer.definition)
    exempt = np.array([*tokenizer.special_tokens.values(), *tokenizer.before, *tokenizer.after], np.int64)
    if isinstance(family, Model):
        return _plan_forgebpe(family, exempt, size)
    return _plan_byte_level(family, _classifier(tokenizer.definition.kind, family.rule), exempt, size)


def _plan_byte_level(
    pipeline: Pipeline, classify: Callable[[str], Edge], exempt: Int64s, size: int
) -> MaskPlan:
    spellings = [b""] * size
    for spelling, token in pipeline.vocabulary.items():
        spellings[token] = spelling
    merges = index_merges(pipeline, size)
    trees = grow_trees(spellings, merges)
    is_gpt2 = pipeline.rule == "gpt2" and gpt2.is_gpt2(spellings, trees)
    rule = gpt2.PUBLISHED if is_gpt2 else SEAM_RULES[pipeline.rule]

    starts, ends = token_edges(spellings, classify)
    # A contraction that is looked up rather than merged is either the same token, or one with no clashes.
    closed = merge_words([word.encode() for word in rule.contractions], merges)[0]
    ends[closed[closed != NONE]] = Edge.CLOSED
    no_text = [*exempt, *(token.id for token in pipeline.added)]
    starts[no_text] = ends[no_text] = Edge.EXEMPT

    uncut = np.array([[(end, start) in rule.uncut for start in Edge] for end in Edge])
    same_word = _pack(uncut[:, starts])
    return MaskPlan(find_clashes(trees), ends, same_word, impossible=np.zeros_like(same_word))


def _classifier(library: str, split_rule: str) -> Callable[[str], Edge]:
    """Class characters as the tokenizer's own library does; Python's tables are of another age."""
    digits = split_rule == "starcoder"
    name = f"kinds{digits:d}"
    kinds = stored(
        characters.__name__, library, name, lambda: {name: characters.character_kinds(library, digits=digits)}
    )[name]

    def classify(character: str) -> Edge:
        kind = kinds[ord(character)]
        if kind & characters.WHITE:
            return {" ": Edge.SPACE, "\r": Edge.NEWLINE, "\n": Edge.NEWLINE}.get(character, Edge.BLANK)
        if kind & (characters.NUMBER | characters.DIGIT):
            return Edge.NUMBER
        return Edge.LETTER if kind & characters.LETTER else Edge.OTHER

    return classify


def _plan_forgebpe(model: Model, exempt: Int64s, size: int) -> MaskPlan:
    """A document is one word, so every clash counts. With the tokens that never come out, that is all."""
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
