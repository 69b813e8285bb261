r"""Mistral's Tekken: o200k's rule without contractions, and with `\p{N}` in place of `\p{N}{1,3}`."""

from prep.compiled import compiled, inlined
from prep.tokenizer.characters import NUMBER
from prep.tokenizer.kernel.rules import o200k
from prep.tokenizer.kernel.scan import Scan, WindowMasks, mark_segments, peek
from prep.tokenizer.kernel.view import View


@inlined
def word_end(scan: Scan, at: int, end: int) -> int:
    kind, after = peek(scan, at, end)
    return after if kind & NUMBER else o200k.text_end(scan, at, end, False)


@inlined
def starts(window: WindowMasks) -> tuple[int, int]:
    sure, doubts = o200k.starts(window)
    return sure | window.number, doubts & ~window.number


@compiled
def mark_words(scan: Scan, bounds: View, ids: View, bitmap: View) -> None:
    mark_segments(scan, bounds, ids, bitmap, starts, word_end, False)
