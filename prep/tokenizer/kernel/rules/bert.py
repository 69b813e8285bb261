"""BertPreTokenizer: white space separates words, and each punctuation mark is a word.

A word here begins with the white space before it, which the model skips.
"""

from prep.compiled import compiled, inlined
from prep.tokenizer.kernel.intrinsics import between
from prep.tokenizer.kernel.scan import Scan, WindowMasks, mark_delimited
from prep.tokenizer.kernel.view import View


@inlined
def starts(window: WindowMasks, marks: int) -> int:
    printable: int = between(window.bytes, ord("!"), ord("~"))
    marks |= window.other & printable
    return (window.white | marks | marks << 1) & ~(window.white << 1)


@compiled
def mark_words(scan: Scan, bounds: View, ids: View, bitmap: View) -> None:
    mark_delimited(scan, bounds, ids, bitmap, starts)
