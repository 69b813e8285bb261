"""Follows a parser's list of unclosed formatting elements, such as <b> and <a>.

The parser copies each of them into every later paragraph, so a page of 100 KB can need gigabytes. The list
here is an array with a row for each element. Its functions return the new number of rows, and their bytes.
"""

import numpy as np
from numpy.typing import NDArray

from prep.compiled import inlined
from prep.transforms.crawl.html_syntax import HASH_FACTOR, HASH_MASK, Bytes, name_hashes

FORMATTING = name_hashes("a b big code em font i nobr s small strike strong tt u")
SCOPES = name_hashes("table object applet marquee")
"""An end tag within one of these does not close an element that began outside it."""
NAME, TAG_HASH, SIZE, SCOPE_DEPTH = range(4)
LIST_SHAPE = (256, 4)
BYTES_OF_A_NODE = 200
MOST_EQUAL_COPIES = 3
"""A parser remembers only so many elements that are exactly alike."""


@inlined
def remember(
    elements: NDArray[np.int64], count: int, weight: int, name: int, tag: Bytes, nodes: int, scopes: int
) -> tuple[int, int]:
    digest = equal = 0
    for at in range(len(tag)):
        digest = (digest * HASH_FACTOR + tag[at]) & HASH_MASK
    for at in range(count):
        equal += elements[at, TAG_HASH] == digest
    if equal >= MOST_EQUAL_COPIES:
        return count, weight
    size = len(tag) + BYTES_OF_A_NODE * nodes
    if count == len(elements):  # Its size is then never taken off.
        return count, weight + size
    elements[count, NAME], elements[count, TAG_HASH] = name, digest
    elements[count, SIZE], elements[count, SCOPE_DEPTH] = size, scopes
    return count + 1, weight + size


@inlined
def forget(elements: NDArray[np.int64], count: int, weight: int, name: int, scopes: int) -> tuple[int, int]:
    """Remove the last element of this name that an end tag can reach."""
    for at in range(count - 1, -1, -1):
        if elements[at, NAME] == name and elements[at, SCOPE_DEPTH] >= scopes:
            weight -= elements[at, SIZE]
            for later in range(at + 1, count):
                for column in range(elements.shape[1]):
                    elements[later - 1, column] = elements[later, column]
            return count - 1, weight
    return count, weight
