r"""o200k (GPT-4o, gpt-oss): as Llama 3, but words end from lower to upper case, and keep contractions.

[^\r\n\p{L}\p{N}]?(UPPER*LOWER+|UPPER+LOWER*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}
| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+

A letter with no case is both UPPER and LOWER. So is a mark, which is also punctuation.
"""

from prep.compiled import compiled, inlined
from prep.tokenizer.characters import LETTER, LOWER, NUMBER, UPPER
from prep.tokenizer.kernel.intrinsics import equal
from prep.tokenizer.kernel.rules import clauses, llama3
from prep.tokenizer.kernel.scan import Scan, WindowMasks, mark_segments, peek, skip
from prep.tokenizer.kernel.view import View

_KNOWN_BYTES = -1 << 3
"""A window's first three bytes may belong to a character that began outside it."""


@inlined
def word_end(scan: Scan, at: int, end: int) -> int:
    if peek(scan, at, end)[0] & NUMBER:
        return clauses.number_end(scan, at, end, 3)
    return text_end(scan, at, end, True)


@inlined
def text_end(scan: Scan, at: int, end: int, contractions: bool) -> int:
    """Match any clause but that for numbers."""
    kind, after = peek(scan, at, end)
    if not clauses.is_newline(scan.text[at]):
        # A mark may be the prefix or the first letter, and comes to the same end either way.
        body = at if kind & (LETTER | LOWER) else after
        stop = _letters_end(scan, body, end)
        if stop > body:
            return clauses.contraction_end(scan, stop, end, True) if contractions else stop
    stop = clauses.punctuation_end(scan, at, end, True)
    return stop if stop > at else clauses.white_end(scan, at, end, True)


@inlined
def _letters_end(scan: Scan, at: int, end: int) -> int:
    """Match `UPPER*LOWER+|UPPER+LOWER*`."""
    caseless_end = 0
    kind, after = peek(scan, at, end)
    while kind & UPPER:
        at = after
        caseless_end = at if kind & LOWER else caseless_end
        kind, after = peek(scan, at, end)
    # If no LOWER follows, the first form backtracks to the last character that can serve as one.
    return skip(scan, at, end, LOWER) if kind & LOWER else caseless_end or at


@inlined
def starts(window: WindowMasks) -> tuple[int, int]:
    window = _with_marks_as_letters(window)
    sure, doubts = llama3.starts(window)
    upper, lower, other = window.upper, window.lower, window.other
    rise = upper & ~lower & (lower & ~upper) << 1
    # Whether a letter with no case counts as lower depends on all the letters around it.
    doubts |= upper & ~lower & (upper & lower) << 1
    mark = other & lower
    slash = equal(window.bytes, clauses.SLASH) & other
    tail = slash & clauses.newlines(window) << 1 | other & ~slash & slash << 1
    doubts |= mark | mark << 1 | mark << 2 | tail | tail << 1 | clauses.contraction_doubts(window) >> 1
    # Those also decide whether letters take a multi-byte character as their prefix.
    near = mark << 3 | mark << 4 | tail << 2 | tail << 3
    return sure | rise, doubts | near & window.letter & (other & window.multibyte) << 1


@inlined
def _with_marks_as_letters(window: WindowMasks) -> WindowMasks:
    """Marks that follow a letter, as in most words of Hindi or Thai, are just letters with no case."""
    data, inside, multibyte, first, letter, number, white, other, digit, upper, lower = window
    marks = clauses.runs_from((letter & _KNOWN_BYTES) << 1, other & lower)
    letter, other = letter | marks, other & ~marks
    return WindowMasks(data, inside, multibyte, first, letter, number, white, other, digit, upper, lower)


@compiled
def mark_words(scan: Scan, bounds: View, ids: View, bitmap: View) -> None:
    mark_segments(scan, bounds, ids, bitmap, starts, word_end, False)
