r"""DeepSeek V3 and R1: numbers go in threes, runs of Han and kana are set apart, and each piece is split.

[ASCII punctuation][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*
|\s*[\r\n]+|\s+(?!\S)|\s+

Some characters, such as control codes, match no clause. A run of them is a word.
"""

from prep.compiled import compiled, inlined
from prep.tokenizer.characters import CJK, LETTER, NUMBER, OTHER, SYMBOL, WHITE
from prep.tokenizer.kernel.intrinsics import between, equal
from prep.tokenizer.kernel.rules import clauses
from prep.tokenizer.kernel.scan import SPACE, Scan, WindowMasks, mark_segments, peek
from prep.tokenizer.kernel.view import View

_DELETE, _LOWER_CASE, _A, _Z = 0x7F, 0x20, ord("a"), ord("z")


@inlined
def word_end(scan: Scan, at: int, end: int) -> int:
    kind, after = peek(scan, at, end)
    if kind & NUMBER:
        return clauses.number_end(scan, at, end, 3)
    piece, byte = kind & CJK, scan.text[at]
    if kind & SYMBOL:
        stop = after
        while byte < _DELETE and stop < end and _A <= scan.text[stop] | _LOWER_CASE <= _Z:
            stop += 1
        return stop if stop > after else _symbols_end(scan, at, end, piece)
    if not clauses.is_newline(byte):
        stop = _skip(scan, after, end, LETTER, piece)
        if stop > after or kind & LETTER:
            return stop
    if byte == SPACE and _peek(scan, after, end, piece)[0] & SYMBOL:
        return _symbols_end(scan, after, end, piece)
    if kind & WHITE:
        # `white_end` looks at the character after the run, which it must not see in another piece.
        stop = _skip(scan, at, end, WHITE, piece)
        return clauses.white_end(scan, at, end if _peek(scan, stop, end, piece)[0] else stop, True)
    return _unmatched_end(scan, after, end, piece)


@inlined
def _peek(scan: Scan, at: int, end: int, piece: int) -> tuple[int, int]:
    """Like `peek`, but a character of another piece has no kind. `piece` is CJK or 0."""
    kind, after = peek(scan, at, end)
    return (kind if kind & (CJK | NUMBER) == piece else 0), after


@inlined
def _skip(scan: Scan, at: int, end: int, kinds: int, piece: int) -> int:
    while True:
        kind, after = _peek(scan, at, end, piece)
        if not kind & kinds:
            return at
        at = after


@inlined
def _symbols_end(scan: Scan, at: int, end: int, piece: int) -> int:
    stop = _skip(scan, at, end, SYMBOL, piece)
    while not piece and stop < end and clauses.is_newline(scan.text[stop]):
        stop += 1
    return stop


@inlined
def _unmatched_end(scan: Scan, at: int, end: int, piece: int) -> int:
    """Letters take the last such character as their prefix."""
    while True:
        kind, after = _peek(scan, at, end, piece)
        if kind & (OTHER | SYMBOL) != OTHER or _peek(scan, after, end, piece)[0] & LETTER:
            return at
        at = after


@inlined
def starts(window: WindowMasks) -> tuple[int, int]:
    data, multibyte, letter, white = window.bytes, window.multibyte, window.letter, window.white
    # SYMBOL and CJK have the bits that other rules use for case.
    cjk, ascii_symbol = window.lower & multibyte, window.other & between(data, SPACE + 1, _DELETE - 1)
    symbol, ascii_letter = window.upper & multibyte | ascii_symbol, letter & ~multibyte
    newline = clauses.newlines(window)
    gap = white & ~newline
    pieces = (cjk ^ cjk << 1 | window.number << 1 & ~window.number) & window.inside

    symbols = symbol & (pieces | ~((symbol | equal(data, SPACE) & white) << 1))
    letters = letter & ~((letter | gap) << 1) & ~(ascii_letter & (symbols & ascii_symbol) << 1)
    blanks = white & ~(white << 1) & ~(newline & symbol << 1) | gap & ((letter | window.other) & ~cjk) >> 1
    indent = gap & newline << 1
    last_indent = indent & clauses.leading_to(window.inside & ~white, gap)
    numbers, number_doubts = clauses.number_starts(window)

    # After a symbol, a word takes only ASCII letters. The window may not show the symbol.
    cut_short = letter & multibyte & clauses.runs_from(ascii_symbol << 1 | 1, ascii_letter) << 1
    unmatched = window.other & ~symbol
    doubts = cut_short | unmatched | unmatched << 1 | indent & ~last_indent | white & multibyte
    return pieces | symbols | letters | blanks | last_indent | numbers, doubts | number_doubts


@compiled
def mark_words(scan: Scan, bounds: View, ids: View, bitmap: View) -> None:
    mark_segments(scan, bounds, ids, bitmap, starts, word_end, False)
