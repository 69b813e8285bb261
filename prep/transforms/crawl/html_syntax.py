"""Compiled steps of HTML's tokenizer. Each takes a position in a page's bytes, and returns a later one."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from prep.compiled import inlined

Bytes = NDArray[np.uint8]
LESS, GREATER, SLASH, BANG, QUESTION, DASH, EQUALS, SPACE, QUOTE, APOSTROPHE = b"<>/!?-= \"'"
LOWER_CASE, A, Z = 0x20, ord("a"), ord("z")
HASH_FACTOR, HASH_MASK = 131, (1 << 55) - 1
"""Their product stays within 63 bits, since compiled code does not define an overflow."""
_memchr: Any = types.ExternalFunction("memchr", types.intp(types.intp, types.intc, types.intp))


def name_hash(name: str) -> int:
    """A tag's or an attribute's name is compared by this hash, which `read_name` computes too."""
    digest = 0
    for byte in name.encode():
        digest = (digest * HASH_FACTOR + byte) & HASH_MASK
    return digest


def name_hashes(names: str) -> NDArray[np.int64]:
    return np.array(list(map(name_hash, names.split())), np.int64)


SCRIPT = name_hash("script")


@inlined
def is_among(name: int, names: NDArray[np.int64]) -> bool:
    found = False
    for at in range(len(names)):
        found |= names[at] == name
    return found


@inlined
def find(data: Bytes, byte: int, at: int) -> int:
    """Return the end of the data if the byte is not there."""
    if at >= len(data):
        return len(data)
    address = np.intp(data.ctypes.data)
    found = _memchr(address + at, np.intc(byte), len(data) - at)
    return found - address if found else len(data)


@inlined
def is_letter(data: Bytes, at: int) -> bool:
    return at < len(data) and bool(A <= data[at] | LOWER_CASE <= Z)


@inlined
def after_spaces(data: Bytes, at: int) -> int:
    while at < len(data) and data[at] <= SPACE:
        at += 1
    return at


@inlined
def read_name(data: Bytes, at: int, ends_at: int) -> tuple[int, int]:
    """Return the name's hash and its end. It has at least one byte, and `ends_at` is a byte that ends it."""
    digest = 0
    while at < len(data):
        digest = (digest * HASH_FACTOR + int(data[at] | LOWER_CASE)) & HASH_MASK
        at += 1
        if at < len(data) and (data[at] <= SPACE or data[at] in (SLASH, GREATER) or data[at] == ends_at):
            break
    return digest, at


@inlined
def after_value(data: Bytes, name_end: int) -> int:
    """Return the end of an attribute, which may have no value."""
    at = after_spaces(data, name_end)
    if at == len(data) or data[at] != EQUALS:
        return name_end
    at = after_spaces(data, at + 1)
    if at < len(data) and (data[at] == QUOTE or data[at] == APOSTROPHE):
        return min(find(data, data[at], at + 1) + 1, len(data))
    while at < len(data) and data[at] > SPACE and data[at] != GREATER:
        at += 1
    return at


@inlined
def begins_comment(data: Bytes, at: int) -> bool:
    return at + 3 < len(data) and bool(data[at + 1] == BANG and data[at + 2] == DASH and data[at + 3] == DASH)


@inlined
def end_of_comment(data: Bytes, at: int) -> int:
    """Return the position of the `>` in the next `-->` or `--!>`."""
    at = find(data, GREATER, at)
    while at < len(data):
        dashes_end = at - 1 if data[at - 1] == BANG else at
        if data[dashes_end - 1] == DASH and data[dashes_end - 2] == DASH:
            break
        at = find(data, GREATER, at + 1)
    return at


@inlined
def end_of_raw_text(data: Bytes, at: int, name: int) -> int:
    """Return where the end tag of an element such as <script> or <style> begins.

    Old pages write `<script><!-- write("<script></script>") --></script>`. Such an inner pair ends nothing.
    """
    in_comment = in_inner_script = False
    while True:
        start = find(data, LESS, at)
        if start + 2 >= len(data):
            return len(data)
        if in_comment and end_of_comment(data[:start], at) < start:
            in_comment = in_inner_script = False
        at, nearby = start + 1, data[: start + 12]
        if data[at] == SLASH and read_name(nearby, at + 1, GREATER)[0] == name:
            if not in_inner_script:
                return start
            in_inner_script = False
        elif name == SCRIPT and begins_comment(data, start):
            in_comment = True
        elif in_comment and read_name(nearby, at, GREATER)[0] == SCRIPT:
            in_inner_script = True
