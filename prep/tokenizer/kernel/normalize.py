"""The two ways in which a pipeline changes its text: NFC, and a space before a segment."""

import numpy as np
import pyarrow as pa

from prep.arrays import as_binary
from prep.compiled import compiled, inlined
from prep.tokenizer.characters import COMBINING, UNSTABLE
from prep.tokenizer.engine import as_texts
from prep.tokenizer.kernel.intrinsics import Vector, between, load_text, lowest_bit
from prep.tokenizer.kernel.scan import SPACE, bits_within
from prep.tokenizer.kernel.segments import TEXT, Segments
from prep.tokenizer.kernel.span import Span
from prep.tokenizer.kernel.utf8 import character, character_before, wide_character
from prep.tokenizer.pipeline import METASPACE, Prefix


def to_nfc(segments: Segments, flags: Span) -> Segments:
    """Find the few characters that NFC might change, and let the reference's own normalizer do those."""
    text, bounds, ids = Span(segments.text), Span(segments.bounds), Span(segments.ids)
    ranges = np.empty(text.size // 16, np.int64)
    while (count := _find_suspects(text, bounds, ids, flags, Span(ranges))) > len(ranges):
        ranges = np.empty(count, np.int64)
    if not count:
        return segments
    from tokenizers.normalizers import NFC

    suspects = segments.pieces(ranges[:count])[1::2].dictionary_encode()
    normalize = NFC().normalize_str
    replacements = as_texts([normalize(suspect) for suspect in suspects.dictionary.to_pylist()])
    if replacements.equals(suspects.dictionary):
        return segments
    return segments.replace(ranges[:count], replacements.take(suspects.indices))


def add_prefix(segments: Segments, prefix: Prefix, *, metaspace: bool) -> Segments:
    starts = segments.bounds[:-1][segments.ids == TEXT]
    if prefix == "first_if_missing":
        starts = starts[np.isin(starts, segments.documents)]
    if prefix != "always":
        for space in [" ", METASPACE] if metaspace else [" "]:
            spelt = np.frombuffer(space.encode(), np.uint8)
            found = segments.text.take(starts[:, None] + np.arange(len(spelt)), mode="clip")
            starts = starts[(found != spelt).any(axis=1)]
    if not len(starts):
        return segments
    spaces = as_binary(np.full(len(starts), SPACE, np.uint8), np.arange(len(starts) + 1))
    return segments.replace(np.repeat(starts, 2), spaces.view(pa.large_string()))


@compiled
def _find_suspects(text: Span, bounds: Span, ids: Span, flags: Span, ranges: Span) -> int:
    """Find the ranges that normalize alone and may change. Write the ends that fit, and count them all."""
    count = 0
    for segment in range(ids.size):
        start, end = bounds[segment], bounds[segment + 1]
        done = start if ids[segment] == TEXT else end
        for base in range(done, end, 64):
            leads = _suspect_leads(load_text(text, base)) & bits_within(base, start, end)
            while leads:
                at = base + lowest_bit(leads)
                leads &= leads - 1
                code_point, width = wide_character(text, at)
                if flags[code_point] and at >= done:
                    stop = _flagged_end(text, flags, at, end)
                    if flags[code_point] & UNSTABLE or stop > at + width:
                        if count + 2 <= ranges.size:
                            ranges[count] = character_before(text, done, at) if at > done else at
                            ranges[count + 1] = stop
                        count += 2
                    done = stop
    return count


@inlined
def _suspect_leads(data: Vector) -> int:
    """Pass over the first bytes of blocks that NFC leaves alone: Latin, Cyrillic, Han and most Hangul."""
    stable = between(data, 0xD0, 0xD1) | between(data, 0xE4, 0xE9) | between(data, 0xEB, 0xED)
    leads: int = between(data, 0xCC, 0xFF) & ~stable
    return leads


@inlined
def _flagged_end(text: Span, flags: Span, at: int, end: int) -> int:
    while at < end:
        code_point, width = character(text, at)
        if not flags[code_point] & (UNSTABLE | COMBINING):
            break
        at += width
    return min(at, end)
