r"""Llama 3, and cl100k as a `tokenizer.json` writes it.

(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*
|\s*[\r\n]+|\s+(?!\S)|\s+
"""

from prep.compiled import compiled, inlined
from prep.tokenizer.characters import LETTER, NUMBER
from prep.tokenizer.kernel.intrinsics import equal
from prep.tokenizer.kernel.rules import clauses
from prep.tokenizer.kernel.scan import SPACE, Scan, WindowMasks, mark_segments, peek, skip
from prep.tokenizer.kernel.view import View


@inlined
def word_end(scan: Scan, at: int, end: int) -> int:
    kind, after = peek(scan, at, end)
    if kind & NUMBER:
        return clauses.number_end(scan, at, end, 3)
    stop = clauses.contraction_end(scan, at, end, True)
    if stop > at:
        return stop
    if not clauses.is_newline(scan.text[at]):
        stop = skip(scan, after, end, LETTER)
        if stop > after or kind & LETTER:
            return stop
    stop = clauses.punctuation_end(scan, at, end, False)
    return stop if stop > at else clauses.white_end(scan, at, end, True)


@inlined
def starts(window: WindowMasks) -> tuple[int, int]:
    letter, number, other, white = window.letter, window.number, window.other, window.white
    non_white = letter | number | other
    newline = clauses.newlines(window)
    gap = white & ~newline

    punctuation = other & ~(other << 1) & ~((equal(window.bytes, SPACE) & white) << 1)
    # Letters take one character before them, if it begins a word and is not a newline.
    rest = window.multibyte & ~window.first
    prefix = punctuation | punctuation << 1 & rest
    letters = letter & ~((letter | gap | prefix | prefix << 1 & rest) << 1)
    blanks = white & ~(white << 1) & ~(newline & other << 1) | gap & non_white >> 1
    # White space runs up to its last newline, so an indent begins a word if no other newline follows.
    indent = gap & newline << 1
    last_indent = indent & clauses.leading_to(non_white, gap)
    numbers, number_doubts = clauses.number_starts(window)

    sure = punctuation | letters | blanks | last_indent | numbers
    doubts = clauses.contraction_doubts(window) | indent & ~last_indent | number_doubts
    # Before a character of four bytes, the window may not show where the word began.
    return sure, doubts | white & window.multibyte | letter & (other & rest & rest << 1 & rest << 2) << 1


@compiled
def mark_words(scan: Scan, bounds: View, ids: View, bitmap: View) -> None:
    mark_segments(scan, bounds, ids, bitmap, starts, word_end, False)
