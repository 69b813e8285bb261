"""The word cache, which does nearly all the work. It has two levels, both of fixed size.

The *front* answers the common case with one look-up and no branch: a word of up to 16 bytes is its own key,
and its entry holds up to four ids. It is direct-mapped: each word has one slot, and evicts what was there.

The *store* keeps every short word that has been encoded, with any number of ids. When it is full it is
emptied, except for its pinned words: the vocabulary of a model that looks up whole words before merging.
"""

from typing import NamedTuple

import numpy as np

from prep.compiled import compiled, inlined
from prep.tokenizer.kernel import intrinsics as simd
from prep.tokenizer.kernel.view import View, zeros

SHORT_WORD = 512
"""The most bytes of a word that is cached."""
KEY_BYTES = 16
NO_KEY = KEY_BYTES + 1
"""A size whose key is zero. That is the key of an empty entry, which has no ids, so the word misses."""
FRONT_IDS = 4
ID_MASK = (1 << 24) - 1
"""The number of ids in an entry is stored in the top byte of its last id."""

_FRONT_BITS = 20
_SLOTS = 1 << 21
_RECORD_BITS = 22
_RECORD = (1 << _RECORD_BITS) - 1
_TAG = 0xFFFFFFFF & ~_RECORD
_STORED_IDS = 1 << 22
_LOW_FACTOR, _HIGH_FACTOR = 0x243F6A8885A308D3, 0x452821E638D01377

# The counters in `Cache.used`. The same three follow for the pinned words.
WORDS, RECORDS, IDS = range(3)
_PINNED = 3

MOST_PINNED_WORDS = _SLOTS // 4
MOST_PINNED_BYTES = 8 << 20


class Cache(NamedTuple):
    front_keys: View
    front_ids: View
    """The same memory as `front_keys`: an entry is two int64 of key, then four uint32."""
    key_masks: View
    slots: View
    """Open addressing. A slot holds some bits of a word's hash, and where its record is."""
    records: View
    """For each word a header, then its keys. The header is where its ids are, their count, and its size."""
    ids: View
    used: View


def new_cache() -> Cache:
    front = zeros(4 << _FRONT_BITS, np.int64)
    masks = b"".join((b"\xff" * (size % NO_KEY)).ljust(KEY_BYTES, b"\0") for size in range(NO_KEY + 1))
    return Cache(
        front,
        View(front.array.view(np.uint32)),
        View(np.frombuffer(masks, np.int64)),
        zeros(_SLOTS, np.uint32),
        zeros(1 << _RECORD_BITS, np.int64),
        zeros(_STORED_IDS, np.uint32),
        View(np.array([0, 1, 0] * 2, np.int64)),  # No record starts at 0, which marks an empty slot.
    )


@inlined
def key_of(cache: Cache, text: View, at: int, size: int) -> tuple[int, int]:
    """Return up to 16 bytes, inverted and padded with zeros. UTF-8 has no 0xFF, so sizes never collide."""
    low, high = simd.load_integers(text, at)
    return ~low & cache.key_masks[2 * size], ~high & cache.key_masks[2 * size + 1]


@inlined
def key_as_vector(cache: Cache, text: View, at: int, size: int) -> simd.Vector:
    return simd.without(simd.load(cache.key_masks, 2 * size, 2), simd.load_pair(text, at))


@inlined
def front_entry(low: int, high: int) -> int:
    """Return where a key's entry is in `front_keys`. The hash is simple so that its loop vectorises."""
    entry: int = 4 * simd.shift_down(low * _LOW_FACTOR + high * _HIGH_FACTOR, 64 - _FRONT_BITS)
    return entry


@inlined
def read_front(cache: Cache, entry: int, key: simd.Vector) -> tuple[simd.Vector, int]:
    """Return an entry's ids and their count, which is 0 if it holds another key."""
    # If the keys differ, the count is shifted away. LLVM would turn any condition here into a branch.
    shift = 24 + 8 * simd.differing(key, simd.load(cache.front_keys, entry, 2))
    return simd.load(cache.front_ids, 2 * entry + 4, FRONT_IDS), cache.front_ids[2 * entry + 7] >> shift


@inlined
def put_in_front(cache: Cache, text: View, at: int, size: int, first_id: int, count: int) -> None:
    # A word that ends in 0xFF is not UTF-8. It would get a shorter word's key, and more ids than bytes.
    if size <= KEY_BYTES and count <= FRONT_IDS and text[at + size - 1] != 0xFF:
        low, high = key_of(cache, text, at, size)
        entry = front_entry(low, high)
        cache.front_keys[entry], cache.front_keys[entry + 1] = low, high
        simd.store(cache.front_ids, 2 * entry + 4, simd.load(cache.ids, first_id, FRONT_IDS))
        cache.front_ids[2 * entry + 7] = cache.ids[first_id + 3] | count << 24


@inlined
def hash_word(cache: Cache, text: View, at: int, end: int) -> int:
    """Hash a word for the store, and start to fetch its slot."""
    hashed = 0
    for piece in range(at, end, KEY_BYTES):
        low, high = key_of(cache, text, piece, min(end - piece, KEY_BYTES))
        hashed = simd.mix(low ^ hashed ^ _LOW_FACTOR, high ^ _HIGH_FACTOR)
    simd.prefetch(cache.slots, _home(hashed))
    return hashed


@inlined
def _home(hashed: int) -> int:
    return hashed >> 32 & _SLOTS - 1


@inlined
def prefetch_record(cache: Cache, hashed: int) -> None:
    held = cache.slots[_home(hashed)]
    simd.prefetch(cache.records, simd.choose((held ^ hashed) & _TAG == 0, held & _RECORD, 0))


@inlined
def find_or_add(cache: Cache, text: View, at: int, end: int, hashed: int) -> tuple[int, bool]:
    """Return a word's record, and whether it is new. The caller must call `set_ids` on a new one."""
    slot = _home(hashed)
    while cache.slots[slot]:
        record = cache.slots[slot] & _RECORD
        if (cache.slots[slot] ^ hashed) & _TAG == 0 and cache.records[record] & 0xFFFF == end - at:
            difference, cursor = 0, record + 1
            for piece in range(at, end, KEY_BYTES):
                low, high = key_of(cache, text, piece, min(end - piece, KEY_BYTES))
                difference |= low ^ cache.records[cursor] | high ^ cache.records[cursor + 1]
                cursor += 2
            if not difference:
                simd.prefetch(cache.ids, cache.records[record] >> 32)
                return record, False
        slot = slot + 1 & _SLOTS - 1

    record = cache.used[RECORDS]
    cache.slots[slot], cache.records[record] = hashed & _TAG | record, end - at
    cursor = record + 1
    for piece in range(at, end, KEY_BYTES):
        low, high = key_of(cache, text, piece, min(end - piece, KEY_BYTES))
        cache.records[cursor], cache.records[cursor + 1] = low, high
        cursor += 2
    cache.used[RECORDS] = cursor
    cache.used[WORDS] += 1
    return record, True


@inlined
def set_ids(cache: Cache, record: int, end: int) -> None:
    """Give a new record the ids that were just appended to `cache.ids`, up to `end`."""
    cache.records[record] |= cache.used[IDS] << 32 | end - cache.used[IDS] << 16
    cache.used[IDS] = end


@inlined
def ids_of(cache: Cache, record: int) -> tuple[int, int]:
    """Return where a word's ids begin in `cache.ids`, and their count."""
    return cache.records[record] >> 32, cache.records[record] >> 16 & 0xFFFF


@inlined
def make_room(cache: Cache, text_bytes: int) -> None:
    """Empty the store unless it has room for the words of this much text. At worst each byte is a word."""
    used = cache.used
    crowded = used[WORDS] + text_bytes > _SLOTS // 2
    if crowded or used[RECORDS] + 3 * text_bytes > _RECORD or used[IDS] + 2 * text_bytes > _STORED_IDS:
        # The pinned words were added first, so no search for one crosses a slot that is freed here.
        pinned = used[_PINNED + RECORDS]
        for slot in range(_SLOTS):
            cache.slots[slot] = cache.slots[slot] if cache.slots[slot] & _RECORD < pinned else 0
        for counter in range(_PINNED):
            used[counter] = used[_PINNED + counter]


@compiled
def preload_words(cache: Cache, text: View, bounds: View, ids: View, pin: bool) -> None:
    """Fill an empty cache with distinct words of one id each. With `pin`, they are never evicted."""
    for word in range(ids.size):
        at, end, first = bounds[word], bounds[word + 1], cache.used[IDS]
        cache.ids[first] = ids[word]
        put_in_front(cache, text, at, end - at, first, 1)
        if pin:
            set_ids(cache, find_or_add(cache, text, at, end, hash_word(cache, text, at, end))[0], first + 1)
    for counter in range(_PINNED):
        cache.used[_PINNED + counter] = cache.used[counter]
