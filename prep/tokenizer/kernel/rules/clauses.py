"""The clauses that several rules' regular expressions have in common."""

from prep.compiled import inlined
from prep.tokenizer.characters import LETTER, NUMBER, OTHER, WHITE
from prep.tokenizer.kernel.intrinsics import equal, shift_down
from prep.tokenizer.kernel.scan import RETURN, SPACE, Scan, WindowMasks, peek, skip

LINE_FEED, APOSTROPHE, SLASH = b"\n'/"

_S, _T, _M, _D = b"stmd"
_RE, _VE, _LL = (int.from_bytes(letters) for letters in (b"re", b"ve", b"ll"))
_LONG_S = int.from_bytes("\u017f".encode())
"""The one other character that folds to a letter of a contraction."""


@inlined
def is_newline(byte: int) -> bool:
    return (byte == LINE_FEED) | (byte == RETURN)


@inlined
def contraction_end(scan: Scan, at: int, end: int, any_case: bool) -> int:
    """Match `'s|'t|'re|'ve|'m|'ll|'d`; return `at` if it fails."""
    if at + 1 >= end or scan.text[at] != APOSTROPHE:
        return at
    fold = 0x2020 if any_case else 0
    exact = scan.text[at + 1] << 8 | (scan.text[at + 2] if at + 2 < end else 0)
    two = exact | fold
    one = two >> 8
    if (one == _S) | (one == _T) | (one == _M) | (one == _D):
        return at + 2
    if (two == _RE) | (two == _VE) | (two == _LL) | any_case & (exact == _LONG_S):
        return at + 3
    return at


@inlined
def contraction_doubts(window: WindowMasks) -> int:
    """Return the positions that a contraction could cover or end at."""
    apostrophe: int = equal(window.bytes, APOSTROPHE) & window.inside & window.letter >> 1
    return apostrophe << 1 | apostrophe << 2 | apostrophe << 3


@inlined
def number_end(scan: Scan, at: int, end: int, most: int) -> int:
    r"""Match `\p{N}{1,most}`."""
    for _ in range(most):
        kind, after = peek(scan, at, end)
        at = after if kind & NUMBER else at
    return at


@inlined
def punctuation_end(scan: Scan, at: int, end: int, slashes: bool) -> int:
    r"""Match ` ?[^\s\p{L}\p{N}]+[\r\n]*`, or with `slashes` `[\r\n/]*`; return `at` if it fails."""
    body = at + (scan.text[at] == SPACE)
    stop = skip(scan, body, end, OTHER)
    if stop == body:
        return at
    while stop < end and is_newline(scan.text[stop]) | slashes & (scan.text[stop] == SLASH):
        stop += 1
    return stop


@inlined
def white_end(scan: Scan, at: int, end: int, lines: bool) -> int:
    r"""Match `\s+(?!\S)|\s+`, and with `lines` first try `\s*[\r\n]+`."""
    stop = last = line_end = at
    kind, after = peek(scan, stop, end)
    while kind & WHITE:
        line_end = after if lines & is_newline(scan.text[stop]) else line_end
        last, stop = stop, after
        kind, after = peek(scan, stop, end)
    if line_end > at:
        return line_end
    return last if last > at and kind & (LETTER | NUMBER | OTHER) else max(stop, at + 1)


@inlined
def newlines(window: WindowMasks) -> int:
    bits: int = (equal(window.bytes, LINE_FEED) | equal(window.bytes, RETURN)) & window.inside
    return bits


@inlined
def number_starts(window: WindowMasks) -> tuple[int, int]:
    """Numbers go in threes. A fourth digit, as in a year, is common enough to be decided here."""
    number = window.number
    ascii_digit = number & ~window.multibyte
    after_three = number & number << 1 & number << 2 & number << 3
    fourth = after_three & ascii_digit << 1 & ascii_digit << 2 & ascii_digit << 3 & ~(number << 4)
    return number & ~(number << 1) | fourth, after_three & ~fourth


@inlined
def runs_from(firsts: int, path: int) -> int:
    """Return the runs of `path` that begin at a byte of `firsts`, but not the window's last two bytes."""
    path &= (1 << 62) - 1
    runs: int = path & ~(path + (firsts & path))  # The sum carries through each such run, and clears it.
    return runs


@inlined
def leading_to(goal: int, path: int) -> int:
    """Return the bytes of `path` from which a run of at most 32 `path` bytes leads to a byte of `goal`."""
    reached: int = path & shift_down(goal, 1)
    for doubling in range(5):
        reached |= path & shift_down(reached, 1 << doubling)
        path &= shift_down(path, 1 << doubling)
    return reached
