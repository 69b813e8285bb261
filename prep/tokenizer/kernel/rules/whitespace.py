"""WhitespaceSplit and then Metaspace, as in T5 and XLM-R: white space separates words, and U+2581 begins one.

A word here begins with the white space before it, which the model skips.
"""

from prep.compiled import compiled, inlined
from prep.tokenizer.kernel.scan import Scan, WindowMasks, mark_delimited
from prep.tokenizer.kernel.view import View


@inlined
def starts(window: WindowMasks, marks: int) -> int:
    return (window.white | marks) & ~(window.white << 1)


@compiled
def mark_words(scan: Scan, bounds: View, ids: View, bitmap: View) -> None:
    mark_delimited(scan, bounds, ids, bitmap, starts)
