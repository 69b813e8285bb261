"""Turn marked words into ids, a *round* of 16 KB at a time.

A word costs little but for waiting on memory and on branches that the CPU guessed wrong. So each step runs
over a whole round before the next begins: the cache lines that one step asks for arrive while it goes on, and
the step that sees every word has no branch. It writes the hits to a staging area and only lists the misses,
whose ids are spliced in at the end.
"""

from typing import NamedTuple

import numpy as np

from prep.compiled import compiled, inlined, subroutine
from prep.tokenizer.kernel import cache as caching
from prep.tokenizer.kernel import merge
from prep.tokenizer.kernel.cache import FRONT_IDS, ID_MASK, IDS, NO_KEY, Cache
from prep.tokenizer.kernel.intrinsics import count_bits, load, masked, plus, prefetch, store
from prep.tokenizer.kernel.merge import LOCKSTEP_SYMBOLS, SHORT_WORD, Chains, Model
from prep.tokenizer.kernel.segments import TEXT
from prep.tokenizer.kernel.span import Span, zeros

ROUND_BYTES = 16384
COPY_LANES = 16
"""Ids are copied so many at a time, so an array of them needs this much room after its last."""

_BURST = 512
"""How many words' entries are fetched together."""
_NO_RECORD = 0


class Round(NamedTuple):
    """Working space. The first few are indexed by word, the rest by miss."""

    starts: Span
    sizes: Span
    """NO_KEY for a word that must miss."""
    opens: Span
    """One more than the segment that a word opens, or 0."""
    staged: Span
    """The ids of the hits."""
    keys: Span
    """For each word of a burst, its key."""
    entries: Span
    """And where in front to look for it."""
    places: Span
    """For each value of a byte of the bitmap, the places of its bits."""
    missed: Span
    """The word."""
    gaps: Span
    """Where its ids belong among the staged."""
    hashes: Span
    records: Span
    new: Span
    """The misses that the store did not have either."""
    heads: Span


def new_round() -> Round:
    places = np.array(
        [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint32
    )
    size = ROUND_BYTES + 64
    spans = {name: zeros(size, np.uint32) for name in Round._fields}
    spans |= {"staged": zeros(FRONT_IDS * size, np.uint32), "hashes": zeros(size, np.int64)}
    return Round(**spans | {"keys": zeros(2 * _BURST, np.int64), "places": Span(places.ravel())})


@compiled
def encode_words(
    text: Span,
    bounds: Span,
    ids: Span,
    bitmap: Span,
    model: Model,
    cache: Cache,
    chains: Chains,
    work: Round,
    tokens: Span,
    offsets: Span,
) -> int:
    """Write the ids to `tokens`, and where each segment's begin to `offsets`. Return their number.

    The bitmap marks the start of each word and the end of the text.
    """
    written = segment = carried = 0
    for base in range(0, text.size + 1, ROUND_BYTES):
        words = _list_starts(bitmap, base, min(base + ROUND_BYTES, text.size + 1), work, carried) - 1
        segment = _flag_segments(bounds, segment, work, words)
        misses, staged = _probe_front(text, cache, work, words)
        caching.make_room(cache, ROUND_BYTES + SHORT_WORD)
        _merge_new(text, model, cache, chains, work, _search_store(text, ids, cache, work, misses))
        written = _splice(text, ids, model, cache, chains, work, misses, staged, tokens, offsets, written)
        # The last start is that of a word which ends in a later round.
        work.starts[0], carried = work.starts[words], 1
    return written


@subroutine
def _list_starts(bitmap: Span, base: int, end: int, work: Round, count: int) -> int:
    """Append the marked positions to `starts`, set `sizes`, and return the number of starts."""
    for index in range(base >> 3, end + 7 >> 3):
        bits = bitmap[index]
        store(work.starts, count, plus(load(work.places, 8 * bits, 8), 8 * index))
        count += count_bits(bits)
    for word in range(count - 1):
        work.sizes[word] = min(work.starts[word + 1] - work.starts[word] & 0xFFFFFFFF, NO_KEY)
    return count


@inlined
def _flag_segments(bounds: Span, segment: int, work: Round, words: int) -> int:
    """Make the first word of each segment miss, so that the common path need not know of segments."""
    word = 0
    while bounds[segment] < work.starts[words]:
        while work.starts[word] < bounds[segment]:
            word += 1
        segment += 1
        work.sizes[word], work.opens[word] = NO_KEY, segment
    return segment


@subroutine
def _probe_front(text: Span, cache: Cache, work: Round, words: int) -> tuple[int, int]:
    """Stage the ids of the words that are in front, and list the others. Return the two counts."""
    misses = staged = 0
    for first in range(0, words, _BURST):
        burst = min(words - first, _BURST)
        for asked in range(burst):
            key = caching.key_as_vector(cache, text, work.starts[first + asked], work.sizes[first + asked])
            store(work.keys, 2 * asked, key)
        for asked in range(burst):
            work.entries[asked] = caching.front_entry(work.keys[2 * asked], work.keys[2 * asked + 1])
        # A prefetch holds its place in the CPU until its page is found: only a tight loop overlaps many.
        for asked in range(burst):
            prefetch(cache.front_keys, work.entries[asked])
        for asked in range(burst):
            found, count = caching.read_front(cache, work.entries[asked], load(work.keys, 2 * asked, 2))
            store(work.staged, staged, found)
            work.missed[misses], work.gaps[misses] = first + asked, staged
            staged += count
            misses += count == 0
    return misses, staged


@subroutine
def _search_store(text: Span, ids: Span, cache: Cache, work: Round, misses: int) -> int:
    """Give each miss a record, unless it is an added token or a long word. Return how many are new."""
    for miss in range(misses):
        word = work.missed[miss]
        at, end, opens = work.starts[word], work.starts[word + 1], work.opens[word]
        cacheable = end - at <= SHORT_WORD and not (opens and ids[opens - 1] != TEXT)
        work.records[miss] = cacheable
        work.hashes[miss] = caching.hash_word(cache, text, at, end) if cacheable else 0
    for miss in range(misses):
        caching.prefetch_record(cache, work.hashes[miss])
    new = 0
    for miss in range(misses):
        if work.records[miss] != _NO_RECORD:
            word = work.missed[miss]
            at, end = work.starts[word], work.starts[word + 1]
            work.records[miss], added = caching.find_or_add(cache, text, at, end, work.hashes[miss])
            work.new[new] = miss
            new += added
    return new


@subroutine
def _merge_new(text: Span, model: Model, cache: Cache, chains: Chains, work: Round, new: int) -> None:
    done = 0
    while done < new:
        group = head = asked = 0
        while done + group < new and head < LOCKSTEP_SYMBOLS:
            word = work.missed[work.new[done + group]]
            at, end = work.starts[word], work.starts[word + 1]
            tail, asked = merge.spell(model, chains, head, text, at, end, asked)
            work.heads[group] = head
            head = merge.enqueue(chains, group, head, tail)
            group += 1
        merge.merge_in_lockstep(model, chains, group, asked)
        for member in range(group):
            end = merge.read_out(chains, work.heads[member], cache.ids, cache.used[IDS])
            caching.set_ids(cache, work.records[work.new[done + member]], end)
        done += group


@subroutine
def _splice(
    text: Span,
    ids: Span,
    model: Model,
    cache: Cache,
    chains: Chains,
    work: Round,
    misses: int,
    staged: int,
    tokens: Span,
    offsets: Span,
    written: int,
) -> int:
    """Write the staged ids, with those of the misses in their gaps."""
    copied = 0
    for miss in range(misses):
        written = _copy(work.staged, copied, work.gaps[miss] - copied, tokens, written)
        copied = work.gaps[miss]
        word = work.missed[miss]
        at, end, opens = work.starts[word], work.starts[word + 1], work.opens[word]
        if opens:
            offsets[opens - 1], work.opens[word] = written, 0
        if work.records[miss] != _NO_RECORD:
            first, count = caching.ids_of(cache, work.records[miss])
            written = _copy(cache.ids, first, count, tokens, written)
            caching.put_in_front(cache, text, at, end - at, first, count)
        elif opens and ids[opens - 1] != TEXT:
            tokens[written] = ids[opens - 1]
            written += 1
        else:
            merge.merge_by_heap(model, chains, text, at, end)
            written = merge.read_out(chains, 0, tokens, written)
    return _copy(work.staged, copied, staged - copied, tokens, written)


@inlined
def _copy(source: Span, first: int, count: int, tokens: Span, written: int) -> int:
    """Append ids, without the counts that the front keeps in them. This writes past the last."""
    done = 0
    while True:
        store(tokens, written + done, masked(load(source, first + done, COPY_LANES), ID_MASK))
        done += COPY_LANES
        if done >= count:
            return written + count
