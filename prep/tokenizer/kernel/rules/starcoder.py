"""StarCoder and SmolLM2: each digit is a word, and GPT-2's rule splits what lies between.

To GPT-2's rule a DIGIT is of no kind, just as the end of the text is.
"""

from prep.compiled import compiled, inlined
from prep.tokenizer.characters import DIGIT
from prep.tokenizer.kernel.rules import gpt2
from prep.tokenizer.kernel.scan import Scan, Window, mark_segments, peek
from prep.tokenizer.kernel.span import Span


@inlined
def word_end(scan: Scan, at: int, end: int) -> int:
    kind, after = peek(scan, at, end)
    return after if kind == DIGIT else gpt2.word_end(scan, at, end)


@inlined
def starts(window: Window) -> tuple[int, int]:
    sure, doubts = gpt2.starts(window)
    return sure | window.digit, doubts


@compiled
def mark_words(scan: Scan, bounds: Span, ids: Span, bitmap: Span) -> None:
    mark_segments(scan, bounds, ids, bitmap, starts, word_end, True)
