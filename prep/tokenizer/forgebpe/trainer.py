"""The forgebpe trainer: merge the most frequent pair of neighbours, ties to the smallest (left, right).

Recounting for each merge would read the whole sample each time. Here a merge visits only the positions of its
own pair. Every pair that it creates contains the new token, so a pair gets all its positions at once, and its
count can then only fall. So no table of pairs is needed, and the heap may hold counts that are too high: an
entry is corrected when it comes to the top.
"""

import heapq
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.compiled import compiled, inlined
from prep.errors import UserError
from prep.tokenizer.engine import joined_text
from prep.tokenizer.forgebpe.model import BYTE_IDS, MAX_VOCABULARY_BYTES, NONE, Model

MAX_SAMPLE_BYTES = 1 << 29

PLACE = np.dtype([("token", np.int32), ("before", np.int32), ("after", np.int32), ("pair", np.int32)])
"""A token, at the position of its first byte: its neighbours in the document, and the pair that it starts."""

PAIR = np.dtype([("left", np.int32), ("right", np.int32), ("count", np.int32), ("start", np.int32)])
"""Two tokens, how often they are neighbours now, and where their positions start in `positions`."""

HeapEntry = tuple[int, int, int, int]
"""A pair's negated count, its two tokens, and its number."""


class _TrainerState(NamedTuple):
    places: NDArray[np.void]
    pairs: NDArray[np.void]
    """The pairs seen so far, then one more whose `start` says where the last pair's positions end."""
    positions: NDArray[np.int32]
    """The positions that each pair had when it first appeared, from left to right."""
    numbering: NDArray[np.int32]
    """Scratch for `_add_pairs`: pair numbers by `short_key`."""


def train(texts: pa.LargeStringArray, vocabulary_size: int) -> Model:
    """Pairs never span two documents. They may overlap: `aaa` counts twice, though it merges once."""
    if vocabulary_size < BYTE_IDS:
        raise UserError(
            f"train_tokenizer.vocabulary_size cannot be {vocabulary_size}: the bytes take {BYTE_IDS} ids."
        )
    sample = _start(texts, vocabulary_size)
    changed = np.flatnonzero(sample.places["after"] != NONE).astype(np.int32)
    heap: list[HeapEntry] = []
    merges: list[tuple[int, int]] = []
    lengths, total, known = [1] * BYTE_IDS, 0, 0
    for token in range(BYTE_IDS, vocabulary_size):
        first, known = known, _add_pairs(sample, changed, known)
        for pair, (left, right, count, _) in enumerate(sample.pairs[first:known].tolist(), start=first):
            heapq.heappush(heap, (-count, left, right, pair))
        best = _pop_most_frequent(heap, sample.pairs["count"])
        if best is None:
            raise _too_small(f"runs out of pairs at a vocabulary of {token}", vocabulary_size)
        _, left, right, pair = best
        lengths.append(lengths[left] + lengths[right])
        if (total := total + lengths[token]) > MAX_VOCABULARY_BYTES:
            raise _too_small(f"only merges into huge tokens beyond a vocabulary of {token}", vocabulary_size)
        merges.append((left, right))
        changed = _merge(sample, pair, token)
    return Model(tuple(merges))


def _too_small(problem: str, vocabulary_size: int) -> UserError:
    return UserError(
        f"The training sample {problem}, short of the {vocabulary_size} asked for. "
        "Train on more text (train_tokenizer.sample_bytes), or lower train_tokenizer.vocabulary_size."
    )


def _start(texts: pa.LargeStringArray, vocabulary_size: int) -> _TrainerState:
    text, offsets = joined_text(texts)
    if len(text) > MAX_SAMPLE_BYTES:
        raise UserError("The forgebpe trainer takes at most 512 MiB. Lower train_tokenizer.sample_bytes.")
    places = np.empty(len(text), PLACE)
    places["token"], places["pair"] = text, NONE
    places["before"] = np.arange(-1, len(text) - 1, dtype=np.int32)
    places["after"] = np.arange(1, len(text) + 1, dtype=np.int32)
    bounds = np.unique(offsets)
    places["before"][bounds[:-1]] = places["after"][bounds[1:] - 1] = NONE
    # Each join takes a token away and makes two pairs at most. Pages that are never written take no memory.
    most = 3 * len(text) + 1
    numbering = np.full(max(BYTE_IDS**2, 2 * min(vocabulary_size, BYTE_IDS + len(text))), NONE, np.int32)
    return _TrainerState(places, np.zeros(most, PAIR), np.empty(most, np.int32), numbering)


def _pop_most_frequent(heap: list[HeapEntry], counts: NDArray[np.int32]) -> HeapEntry | None:
    while heap:
        entry = stated, left, right, pair = heapq.heappop(heap)
        count = int(counts[pair])
        if count == -stated:
            return entry
        if count:
            heapq.heappush(heap, (-count, left, right, pair))
    return None


@compiled
def _merge(sample: _TrainerState, pair: int, token: int) -> NDArray[np.int32]:
    """Merge the pair wherever it still occurs. Return the positions that now start a new pair, in order."""
    places = sample.places
    changed, count = np.empty(2 * sample.pairs[pair]["count"], np.int32), 0
    for position in sample.positions[sample.pairs[pair]["start"] : sample.pairs[pair + 1]["start"]]:
        place = places[position]
        if place["pair"] != pair:
            continue
        before, gone = place["before"], place["after"]
        # If it starts no pair, the token before was just joined as well, and is listed already.
        if before != NONE and places[before]["pair"] != NONE:
            _forget_pair(sample, before)
            changed[count] = before
            count += 1
        _forget_pair(sample, position)
        place["token"], place["after"] = token, places[gone]["after"]
        if place["after"] != NONE:
            _forget_pair(sample, gone)
            places[place["after"]]["before"] = position
            changed[count] = position
            count += 1
    return changed[:count]


@inlined
def _forget_pair(sample: _TrainerState, position: int) -> None:
    place = sample.places[position]
    sample.pairs[place["pair"]]["count"] -= 1
    place["pair"] = NONE


@compiled
def _add_pairs(sample: _TrainerState, changed: NDArray[np.int32], first: int) -> int:
    """Number the pairs at these positions from `first`, and sort the positions by pair. Return the total."""
    places, pairs, numbering = sample.places, sample.pairs, sample.numbering
    known = first
    for position in changed:
        place = places[position]
        left, right = place["token"], places[place["after"]]["token"]
        key = short_key(left, right)
        if numbering[key] < first:
            numbering[key], pairs[known]["left"], pairs[known]["right"] = known, left, right
            known += 1
        place["pair"] = numbering[key]
        pairs[numbering[key]]["count"] += 1

    free = np.empty(known - first, np.int32)
    for pair in range(first, known):
        free[pair - first] = pairs[pair]["start"]
        pairs[pair + 1]["start"] = pairs[pair]["start"] + pairs[pair]["count"]
    for position in changed:
        index = places[position]["pair"] - first
        sample.positions[free[index]] = position
        free[index] += 1
    return known


@inlined
def short_key(left: int, right: int) -> int:
    """Number the pairs that can be new at the same time: two bytes, or the newest token and a neighbour."""
    if max(left, right) < BYTE_IDS:
        return left * BYTE_IDS + right
    return 2 * min(left, right) + (left < right)
