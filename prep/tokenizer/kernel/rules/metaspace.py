"""Metaspace alone, as in Flan-T5: each space and each U+2581 begins a word. Other white space is text."""

from prep.compiled import compiled, inlined
from prep.tokenizer.kernel.intrinsics import equal
from prep.tokenizer.kernel.scan import SPACE, Scan, WindowMasks, mark_delimited
from prep.tokenizer.kernel.view import View


@inlined
def starts(window: WindowMasks, marks: int) -> int:
    spaces: int = equal(window.bytes, SPACE)
    return spaces | marks


@compiled
def mark_words(scan: Scan, bounds: View, ids: View, bitmap: View) -> None:
    mark_delimited(scan, bounds, ids, bitmap, starts)
