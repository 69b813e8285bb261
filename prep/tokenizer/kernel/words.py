"""Turn marked words into ids, a chunk of 16 KB at a time.

Most of a word's cost is waiting for memory and mispredicted branches. So each step runs over a whole chunk
before the next begins: the cache lines that a step prefetches arrive while it goes on, and the step that sees
every word has no branch. That step writes the ids of cache hits to a staging area and only lists the misses,
whose ids are spliced in at the end.

The words that the cache lacks go to the model: `bpe`, `unigram` or `wordpiece`. Each of those modules offers
`load_model(tables)`, `new_scratch(longest_word)`, `IDS_PER_BYTE`, and `encode_words`, which is
this module's loop compiled around its own `EncodeList`. So a tokenizer compiles only its own model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prep.compiled import compiled, inlined, subroutine
from prep.tokenizer.kernel import cache as caching
from prep.tokenizer.kernel.cache import FRONT_IDS, ID_MASK, IDS, NO_KEY, SHORT_WORD, Cache
from prep.tokenizer.kernel.intrinsics import count_bits, load, masked, plus, prefetch, store
from prep.tokenizer.kernel.text import TEXT
from prep.tokenizer.kernel.view import View, zeros

CHUNK_BYTES = 16384
COPY_LANES = 16
"""How many ids are copied at a time. An array of ids needs this much spare room at its end."""

_BURST = 512
"""How many words' entries are fetched together."""
_NO_RECORD = 0


class WordBatch(NamedTuple):
    """The `text`, `bounds` and `ids` of a `SegmentedText`, with its words and the room for its ids."""

    text: View
    bounds: View
    ids: View
    bitmap: View
    """Marks the start of each word and the end of the text."""
    tokens: View
    offsets: View
    """For each segment, the offset of its ids in `tokens`."""


class WordList(NamedTuple):
    """The words that a model is to encode. One of over SHORT_WORD bytes comes alone."""

    starts: View
    ends: View
    id_ends: View
    """The model writes where each short word's ids end."""


EncodeList = Callable[[Any, Any, View, WordList, int, View, int], int]
"""`(model, scratch, text, words, count, ids, written)` appends to `ids`, and returns the new `written`."""


class Buffers(NamedTuple):
    """Working memory for one chunk. `missed`, `gaps`, `hashes` and `records` have an element per miss."""

    starts: View
    sizes: View
    """Each word's size in bytes, or NO_KEY to force a miss."""
    opens: View
    """One more than the segment that a word opens, or 0."""
    staged: View
    """The ids of the hits."""
    keys: View
    """For each word of a burst, its key."""
    entries: View
    """For each word of a burst, its entry in the front cache."""
    places: View
    """For each value of a byte of the bitmap, the positions of its set bits."""
    missed: View
    """The index of the word."""
    gaps: View
    """Where its ids belong among the staged ids."""
    hashes: View
    records: View
    new: View
    """The records of the misses that the store did not have either."""
    listed: WordList
    """Those words."""


def new_buffers() -> Buffers:
    places = [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)]
    size = CHUNK_BYTES + 64
    views: dict[str, Any] = {name: zeros(size, np.uint32) for name in Buffers._fields}
    views |= {"staged": zeros(FRONT_IDS * size, np.uint32), "hashes": zeros(size, np.int64)}
    views |= {"keys": zeros(2 * _BURST, np.int64), "places": View(np.array(places, np.uint32).ravel())}
    views["listed"] = WordList(*(zeros(size, np.uint32) for _ in WordList._fields))
    return Buffers(**views)


def word_encoder(encode: EncodeList) -> Callable[[WordBatch, Any, Any, Cache, Buffers], int]:
    """Return the compiled loop for one model. It fills the batch's `tokens` and `offsets`."""

    def encode_words(batch: WordBatch, model: Any, scratch: Any, cache: Cache, work: Buffers) -> int:
        text, listed = batch.text, work.listed
        written = segment = carried = 0
        for base in range(0, text.size + 1, CHUNK_BYTES):
            words = (
                _list_starts(batch.bitmap, base, min(base + CHUNK_BYTES, text.size + 1), work, carried) - 1
            )
            segment = _flag_segments(batch.bounds, segment, work, words)
            misses, staged = _probe_front(text, cache, work, words)
            caching.make_room(cache, CHUNK_BYTES + SHORT_WORD)
            new = _search_store(text, batch.ids, cache, work, misses)
            encode(model, scratch, text, listed, new, cache.ids, cache.used[IDS])
            for word in range(new):
                caching.set_ids(cache, work.new[word], listed.id_ends[word])
            miss = 0
            while miss <= misses:
                miss, written, long_words = _splice(batch, cache, work, miss, misses, staged, written)
                written = encode(model, scratch, text, listed, long_words, batch.tokens, written)
            # The last start is that of a word which ends in a later chunk.
            work.starts[0], carried = work.starts[words], 1
        return written

    encode_words.__module__ = encode.__module__  # So that the compile cache sees a change to the model.
    return compiled(encode_words)


@subroutine
def _list_starts(bitmap: View, base: int, end: int, work: Buffers, count: int) -> int:
    """Append the marked positions to `starts`, set `sizes`, and return the number of starts."""
    for index in range(base >> 3, end + 7 >> 3):
        bits = bitmap[index]
        store(work.starts, count, plus(load(work.places, 8 * bits, 8), 8 * index))
        count += count_bits(bits)
    for word in range(count - 1):
        work.sizes[word] = min(work.starts[word + 1] - work.starts[word] & 0xFFFFFFFF, NO_KEY)
    return count


@inlined
def _flag_segments(bounds: View, segment: int, work: Buffers, words: int) -> int:
    """Make the first word of each segment miss, so that the common path need not know of segments."""
    word = 0
    while bounds[segment] < work.starts[words]:
        while work.starts[word] < bounds[segment]:
            word += 1
        segment += 1
        work.sizes[word], work.opens[word] = NO_KEY, segment
    return segment


@subroutine
def _probe_front(text: View, cache: Cache, work: Buffers, words: int) -> tuple[int, int]:
    """Stage the ids of the words that are in the front cache, and list the others. Return the two counts."""
    misses = staged = 0
    for first in range(0, words, _BURST):
        burst = min(words - first, _BURST)
        for asked in range(burst):
            key = caching.key_as_vector(cache, text, work.starts[first + asked], work.sizes[first + asked])
            store(work.keys, 2 * asked, key)
        for asked in range(burst):
            work.entries[asked] = caching.front_entry(work.keys[2 * asked], work.keys[2 * asked + 1])
        # A prefetch occupies the CPU's queue until its page is found, so only a tight loop overlaps many.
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
def _search_store(text: View, ids: View, cache: Cache, work: Buffers, misses: int) -> int:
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
            work.new[new], work.listed.starts[new], work.listed.ends[new] = work.records[miss], at, end
            new += added
    return new


@subroutine
def _splice(
    batch: WordBatch, cache: Cache, work: Buffers, first_miss: int, misses: int, staged: int, written: int
) -> tuple[int, int, int]:
    """Write the staged ids, with those of the misses in their gaps. Stop at a long word, and list it.

    Return the miss to go on from, the new `written`, and the number of words listed.
    """
    text, _, ids, _, tokens, offsets = batch
    copied = work.gaps[first_miss - 1] if first_miss else 0
    for miss in range(first_miss, misses):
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
            work.listed.starts[0], work.listed.ends[0] = at, end
            return miss + 1, written, 1
    return misses + 1, _copy(work.staged, copied, staged - copied, tokens, written), 0


@inlined
def _copy(source: View, first: int, count: int, tokens: View, written: int) -> int:
    """Append ids, without the counts that the front keeps in them. This writes past the last id."""
    done = 0
    while True:
        store(tokens, written + done, masked(load(source, first + done, COPY_LANES), ID_MASK))
        done += COPY_LANES
        if done >= count:
            return written + count
