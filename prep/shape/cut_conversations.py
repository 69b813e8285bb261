"""How `after` knows a conversation that `too_long=cut` has shortened, in an earlier output or in this job.

Its ids are those of the whole one, up to a length that the recipe gives. So each side also takes a key from
its conversations' starts, at each length at which the other side cuts.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from prep.arrays import Flags, Int64s, offsets_of
from prep.formats import FORMATS
from prep.recipe import Recipe
from prep.shape.cut_documents import DocumentIds


def cut_lengths(recipe: Recipe, row_length: int | None) -> list[int]:
    """Return how many of its tokens a cut conversation keeps, in the sources that cut."""
    room_for_end = int(FORMATS[recipe.output.format].is_scanned_for_end_token)
    return [
        min(limits) - room_for_end
        for source in recipe.sources.values() or [recipe.source]  # A stored recipe names no path.
        if any(each.kind == "chat" and each.options.get("too_long") == "cut" for each in source.transforms)
        and (limits := [each for each in (source.filter.max_tokens, row_length) if each])
    ]


def starts_of(
    documents: DocumentIds, is_conversation: Flags, lengths: Iterable[int]
) -> Iterator[tuple[Int64s, DocumentIds]]:
    """For each length, yield the numbers of the conversations that are longer, and their ids up to it."""
    starts = offsets_of(documents.lengths)
    for length in sorted(set(lengths)):
        if len(longer := np.flatnonzero(is_conversation & (documents.lengths > length))):
            tokens = np.concatenate([documents.tokens[at : at + length] for at in starts[longer].tolist()])
            yield longer, DocumentIds(tokens, np.full(len(longer), length))
