"""Escapes a column of text for JSON, without making a Python string of each document."""

import numpy as np
import orjson
import pyarrow as pa

from prep.arrays import string_buffers
from prep.compiled import compiled
from prep.tokenizer.kernel.intrinsics import between, equal, load_text, lowest_bit, store
from prep.tokenizer.kernel.view import View

WINDOW = 64
LONGEST_ESCAPE = 6
QUOTE, BACKSLASH, LAST_CONTROL = ord('"'), ord("\\"), 0x1F
_ESCAPES = [orjson.dumps(chr(byte))[1:-1] for byte in range(BACKSLASH + 1)]
_ESCAPE_BYTES = np.frombuffer(b"".join(each.ljust(LONGEST_ESCAPE) for each in _ESCAPES), np.uint8)
_ESCAPE_SIZES = np.array(list(map(len, _ESCAPES)), np.uint8)


def escaped(texts: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """Return what stands between the quotes of each text's JSON string."""
    offsets, data = string_buffers(texts)
    # Only the pages that are written take memory, and Arrow's pool reuses those of the last call.
    most = LONGEST_ESCAPE * int(offsets[-1] - offsets[0]) + WINDOW
    result = np.frombuffer(pa.allocate_buffer(most), np.uint8)
    ends = np.zeros(len(offsets), np.int64)
    _escape(View(data), View(offsets), View(_ESCAPE_BYTES), View(_ESCAPE_SIZES), View(result), View(ends))
    return pa.Array.from_buffers(pa.large_binary(), len(texts), [None, *map(pa.py_buffer, (ends, result))])


@compiled
def _escape(text: View, offsets: View, escapes: View, sizes: View, result: View, ends: View) -> None:
    """Copy a whole window, and then move on only as far as its first byte that needs an escape."""
    written = 0
    for number in range(1, offsets.size):
        at, stop = offsets[number - 1], offsets[number]
        while at < stop:
            window = load_text(text, at)
            store(result, written, window)
            special = between(window, 0, LAST_CONTROL) | equal(window, QUOTE) | equal(window, BACKSLASH)
            plain = min(lowest_bit(special), stop - at)
            at, written = at + plain, written + plain
            if plain < WINDOW and at < stop:
                byte = text[at]
                for within in range(LONGEST_ESCAPE):
                    result[written + within] = escapes[byte * LONGEST_ESCAPE + within]
                at, written = at + 1, written + sizes[byte]
        ends[number] = written
