"""Measures a page's markup before it is parsed, to find the few pages that would stall a parser.

An HTML parser's time grows with the square of the nesting, of one element's attributes and of a menu's
options. It also copies each unclosed formatting element, such as <b>, into every later paragraph, so a page
of 100 KB can need gigabytes. A clock would stop such a page on one machine and not on another, so this scan
counts instead. It follows HTML's tokenizer, but only estimates the tree.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from prep.compiled import compiled, inlined

Bytes = NDArray[np.uint8]
LESS, GREATER, SLASH, BANG, DASH, EQUALS, SPACE, QUOTE, APOSTROPHE = b"<>/!-= \"'"
LOWER_CASE, A, Z = 0x20, ord("a"), ord("z")
NAME_SLOTS = 1 << 12
BYTES_OF_A_NODE = 200
MOST_EQUAL_COPIES = 3
"""A parser remembers only so many formatting elements that are exactly alike."""
MOST_FORMATTING = 256
_memchr: Any = types.ExternalFunction("memchr", types.intp(types.intp, types.intc, types.intp))


def _names(names: str) -> NDArray[np.int64]:
    """A name is held as its last seven letters, in one integer."""
    return np.array([int.from_bytes(name[-7:].encode()) for name in names.split()], np.int64)


NEED_NO_END = _names(
    "area base br col embed hr img input link meta param source track wbr "
    "p li dd dt tr td th tbody thead tfoot colgroup option optgroup rt rp"
)
FORMATTING = _names("a b big code em font i nobr s small strike strong tt u")
RAW_TEXT = _names("script style textarea title xmp iframe noembed noframes")
FOREIGN = _names("svg math")
ROOTS = _names("html body")
ANCHOR, OPTION = _names("a option").tolist()


class MarkupCounts(NamedTuple):
    tags_and_attributes: int
    unclosed: int
    """The most start tags that wait for their end tags at one time."""
    attributes: int
    """The most on one element."""
    options: int
    copied_bytes: int
    """The most memory that copies of formatting elements could take."""


def measure(html: bytes) -> MarkupCounts:
    return MarkupCounts(*_scan(np.frombuffer(html, np.uint8)))


@compiled
def _scan(data: Bytes) -> tuple[int, int, int, int, int]:
    waiting = np.zeros(NAME_SLOTS, np.int32)
    formatting = np.empty((MOST_FORMATTING, 3), np.int64)
    pieces = unclosed = most_unclosed = most_attributes = root_attributes = options = 0
    remembered = weight = copied = foreign = at = 0
    while True:
        start = _find(data, LESS, at)
        if start + 2 >= len(data):
            break
        is_end = data[start + 1] == SLASH
        at = start + 2 if is_end else start + 1
        if not A <= data[at] | LOWER_CASE <= Z:
            if data[at] == BANG:
                pieces += 1
                at = _after_comment(data, at + 1)
            continue
        name, at = _name(data, at)
        attributes, at = _attributes(data, at)
        pieces += attributes + 1
        if _is_among(name, ROOTS):  # A repeated <body> adds its attributes to the first.
            attributes = root_attributes = root_attributes + attributes
        most_attributes = max(most_attributes, attributes)
        options += name == OPTION and not is_end
        if not _is_among(name, FORMATTING):
            copied += weight
        elif is_end or name == ANCHOR:
            remembered, weight = _forget(formatting, remembered, weight, name)
        if _is_among(name, FORMATTING) and not is_end:
            size = at - start + BYTES_OF_A_NODE * (attributes + 1)
            remembered, weight = _remember(formatting, remembered, weight, name, data[start:at], size)
        closes_itself = data[at - 2] == SLASH and (foreign > 0 or _is_among(name, FOREIGN))
        if closes_itself or _is_among(name, NEED_NO_END):
            continue
        slot = name % (NAME_SLOTS - 3)
        change = 1 if not is_end else -1 if waiting[slot] else 0
        waiting[slot] += change
        unclosed += change
        most_unclosed = max(most_unclosed, unclosed)
        if _is_among(name, FOREIGN):
            foreign += change
        elif not is_end and foreign <= 0 and _is_among(name, RAW_TEXT):
            at = _end_of_raw_text(data, at, name)
    return pieces, most_unclosed, most_attributes, options, copied


@inlined
def _find(data: Bytes, byte: int, at: int) -> int:
    """Return the end of the data if the byte is not there."""
    if at >= len(data):
        return len(data)
    address = np.intp(data.ctypes.data)
    found = _memchr(address + at, np.intc(byte), len(data) - at)
    return found - address if found else len(data)


@inlined
def _is_among(name: int, names: NDArray[np.int64]) -> bool:
    found = False
    for at in range(len(names)):
        found |= names[at] == name
    return found


@inlined
def _ends_name(byte: int) -> bool:
    return byte <= SPACE or byte in (SLASH, GREATER)


@inlined
def _name(data: Bytes, at: int) -> tuple[int, int]:
    name = 0
    while at < len(data) and not _ends_name(data[at]):
        name = (name & ((1 << 48) - 1)) << 8 | np.int64(data[at] | LOWER_CASE)  # type: ignore[assignment]
        at += 1
    return name, at


@inlined
def _attributes(data: Bytes, at: int) -> tuple[int, int]:
    """Return their number, and where the tag ends."""
    count = 0
    while at < len(data) and data[at] != GREATER:
        if _ends_name(data[at]):
            at += 1
        elif data[at] == EQUALS and count:
            at = _after_value(data, at + 1)
        else:
            count, at = count + 1, at + 1
            while at < len(data) and not _ends_name(data[at]) and data[at] != EQUALS:
                at += 1
    return count, min(at + 1, len(data))


@inlined
def _after_value(data: Bytes, at: int) -> int:
    while at < len(data) and data[at] <= SPACE:
        at += 1
    if at < len(data) and (data[at] == QUOTE or data[at] == APOSTROPHE):
        return _find(data, data[at], at + 1) + 1
    while at < len(data) and data[at] > SPACE and data[at] != GREATER:
        at += 1
    return at


@inlined
def _after_comment(data: Bytes, at: int) -> int:
    is_comment = at + 1 < len(data) and data[at] == DASH and data[at + 1] == DASH
    at = _find(data, GREATER, at)
    while is_comment and at < len(data):
        dashes = at - 1 if data[at - 1] == BANG else at
        if data[dashes - 1] == DASH and data[dashes - 2] == DASH:
            break
        at = _find(data, GREATER, at + 1)
    return at


@inlined
def _end_of_raw_text(data: Bytes, at: int, name: int) -> int:
    at = _find(data, LESS, at)
    while at + 1 < len(data):
        if data[at + 1] == SLASH and _name(data[: at + 12], at + 2)[0] == name:
            break
        at = _find(data, LESS, at + 1)
    return at


@inlined
def _remember(
    elements: NDArray[np.int64], count: int, weight: int, name: int, tag: Bytes, size: int
) -> tuple[int, int]:
    """Add a formatting element, as its name, the hash of its tag, and its size. Return the new totals."""
    digest = equal = 0
    for at in range(len(tag) if name != ANCHOR else 0):  # A link ends the one before it.
        digest = digest * 31 + tag[at]
    for at in range(count):
        equal += elements[at, 1] == digest
    if equal >= MOST_EQUAL_COPIES:
        return count, weight
    if count == len(elements):  # Its weight is then never taken off.
        return count, weight + size
    elements[count, 0], elements[count, 1], elements[count, 2] = name, digest, size
    return count + 1, weight + size


@inlined
def _forget(elements: NDArray[np.int64], count: int, weight: int, name: int) -> tuple[int, int]:
    """Remove the last formatting element of this name."""
    for at in range(count - 1, -1, -1):
        if elements[at, 0] == name:
            weight -= elements[at, 2]
            for later in range(at + 1, count):
                for column in range(3):
                    elements[later - 1, column] = elements[later, column]
            return count - 1, weight
    return count, weight
