"""spaCy's split of whole texts, in two passes.

The first splits each chunk by itself, and keeps the tokens of short chunks in a cache. The second finds
phrases: special cases that the first pass cut up, like the `:)` in `x:)`. A phrase can cross a space.
"""

from typing import NamedTuple

from prep.compiled import compiled, inlined, subroutine
from prep.tokenizer.kernel import intrinsics as simd
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.characters import ENDS_SENTENCE, NOT_PUNCTUATION, NOT_SPACE
from prep.transforms.quality.chunks import (
    BEGINS_PHRASE,
    IN_PHRASE,
    MOST_CHUNK_BYTES,
    SPACE_AFTER,
    ChunkRules,
    case_at,
    make_token,
    size_of,
    split_chunk,
    stride_of,
    string_of,
)
from prep.transforms.quality.strings import ABSENT, KEY_BYTES, hash_key, key_at
from prep.transforms.quality.tables import STRING_BITS
from prep.transforms.quality.text import SPACE, character_start, chunk_end, skip_space

CACHED_TOKENS = 4
ENTRY_SIZE = 8
"""An entry of the cache is one cache line: two integers of key, the number of tokens, and the tokens."""
FOUND_SIZE = 3
"""Where phrases are found, we note the first token, its place in the text, and a bit for each length."""


class PhraseTrie(NamedTuple):
    edges: View
    """Sorted. The root is node 0."""
    children: View
    ends_phrase: View


class Tokens(NamedTuple):
    """Text i has those from bounds[i] to bounds[i + 1]. White space is a token, unless it is one space."""

    values: View
    bounds: View


@compiled
def split_texts(
    rules: ChunkRules,
    trie: PhraseTrie,
    cache: View,
    text: View,
    starts: View,
    ends: View,
    first_pass: View,
    found: View,
    tokens: Tokens,
) -> None:
    for number in range(starts.size):
        count = _split_chunks(rules, cache, text, starts[number], ends[number], first_pass)
        places = _find_phrases(trie, first_pass, count, starts[number], found)
        tokens.bounds[number + 1] = _join_phrases(
            rules, text, first_pass, count, found, places, tokens.values, tokens.bounds[number]
        )


@subroutine
def _split_chunks(rules: ChunkRules, cache: View, text: View, at: int, end: int, tokens: View) -> int:
    """`tokens` needs room for `CACHED_TOKENS` more than it will hold."""
    count, last_entry = 0, cache.size - ENTRY_SIZE
    while at < end:
        limit = end if end - at <= MOST_CHUNK_BYTES else character_start(text, at + MOST_CHUNK_BYTES)
        stop = chunk_end(rules.traits, text, at, limit)
        if stop == at:
            stop = skip_space(rules.traits, text, at, limit)
            tokens[count] = make_token(rules.traits, rules.cases, text, at, stop)
            at, count = stop, count + 1
            continue
        low, high = key_at(text, at, stop)
        entry = hash_key(low, high) >> 20 & last_entry
        if stop - at <= KEY_BYTES and cache[entry] == low and cache[entry + 1] == high:
            simd.store(tokens, count, simd.load(cache, entry + 3, CACHED_TOKENS))
            count += cache[entry + 2]
        else:
            added = split_chunk(rules, text, at, stop, tokens, count) - count
            if stop - at <= KEY_BYTES and added <= CACHED_TOKENS:
                cache[entry], cache[entry + 1], cache[entry + 2] = low, high, added
                simd.store(cache, entry + 3, simd.load(tokens, count, CACHED_TOKENS))
            count += added
        at = stop
        if at < end and text[at] == SPACE:
            tokens[count - 1] |= SPACE_AFTER
            at += 1
    return count


@inlined
def _child(trie: PhraseTrie, node: int, token: int) -> int:
    """Return 0 if the token leads nowhere from this node."""
    if string_of(token) == ABSENT:
        return 0
    edge, low, high = node << STRING_BITS | string_of(token), 0, trie.edges.size
    while high - low > 1:
        middle = low + high >> 1
        is_before = edge < trie.edges[middle]
        low, high = simd.choose(is_before, low, middle), simd.choose(is_before, middle, high)
    return trie.children[low] if trie.edges[low] == edge else 0


@subroutine
def _find_phrases(trie: PhraseTrie, tokens: View, count: int, at: int, found: View) -> int:
    """Fill `found`, and return how far. At most one length is left at each place, and no two overlap."""
    places, all_lengths = 0, 0
    for first in range(count):
        if tokens[first] & BEGINS_PHRASE:
            node, lengths = 0, 0
            for last in range(first, count):
                node = _child(trie, node, tokens[last])
                if not node:
                    break
                lengths |= trie.ends_phrase[node] << last - first + 1
            if lengths:
                found[places], found[places + 1], found[places + 2] = first, at, lengths
                places, all_lengths = places + FOUND_SIZE, all_lengths | lengths
        at += stride_of(tokens[first])

    # The longest wins, and then the earliest. As in spaCy, a phrase that loses still blocks others.
    for length in range(simd.highest_bit(all_lengths), 0, -1):
        for place in range(0, places, FOUND_SIZE):
            if found[place + 2] >> length & 1:
                first = found[place]
                if (tokens[first] | tokens[first + length - 1]) & IN_PHRASE:
                    found[place + 2] ^= 1 << length
                for token in range(first, first + length):
                    tokens[token] |= IN_PHRASE
    return places


@subroutine
def _join_phrases(
    rules: ChunkRules, text: View, tokens: View, count: int, found: View, places: int, out: View, to: int
) -> int:
    """Append the tokens to `out`. A phrase gets those of its special case, if its spaces are the same too."""
    cases, copied = rules.cases, 0
    for place in range(0, places, FOUND_SIZE):
        if not found[place + 2]:
            continue
        first, start = found[place], found[place + 1]
        last = first + simd.lowest_bit(found[place + 2]) - 1
        end = start + size_of(tokens[last])
        for token in range(first, last):
            end += stride_of(tokens[token])
        case = case_at(cases, text, start, end)
        if case != ABSENT:
            to, at = _append(tokens, copied, first, out, to), start
            for cut in range(cases.bounds[case], cases.bounds[case + 1]):
                out[to] = make_token(rules.traits, cases, text, at, start + cases.cuts[cut])
                at, to = start + cases.cuts[cut], to + 1
            out[to - 1] |= tokens[last] & SPACE_AFTER
            copied = last + 1
    return _append(tokens, copied, count, out, to)


@inlined
def _append(tokens: View, first: int, stop: int, out: View, to: int) -> int:
    for token in range(first, stop):
        out[to + token - first] = tokens[token]
    return to + stop - first


@compiled
def count_words_and_sentences(tokens: Tokens, words: View, sentences: View) -> None:
    """After a mark such as `.`, the next sentence starts at the first token that is not punctuation."""
    for number in range(words.size):
        has_ended = False
        sentences[number] = int(tokens.bounds[number] < tokens.bounds[number + 1])
        for at in range(tokens.bounds[number], tokens.bounds[number + 1]):
            token = tokens.values[at]
            words[number] += token & NOT_SPACE
            if token & ENDS_SENTENCE:
                has_ended = True
            elif has_ended and token & NOT_PUNCTUATION:
                has_ended = False
                sentences[number] += 1


@compiled
def locate_words(tokens: Tokens, starts: View, word_starts: View, word_ends: View) -> None:
    """Say where the words of all texts are, end to end."""
    word = 0
    for number in range(starts.size):
        at = starts[number]
        for index in range(tokens.bounds[number], tokens.bounds[number + 1]):
            token = tokens.values[index]
            if token & NOT_SPACE:
                word_starts[word], word_ends[word] = at, at + size_of(token)
                word += 1
            at += stride_of(token)
