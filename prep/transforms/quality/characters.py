"""What the rules need to know about each character: its traits, as bits."""

import sys
import unicodedata
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

CODE_POINTS = sys.maxunicode + 1

# A token has each of these four traits if any of its characters has it.
NOT_SPACE, LETTER, NOT_SYMBOL, NOT_PUNCTUATION = 1, 2, 4, 8
ENDS_SENTENCE, ENDS_LINE, DIGIT = 16, 32, 64


def _listed(ranges: str) -> str:
    ends = ([int(end, 16) for end in each.split("-")] for each in ranges.split())
    return "".join(chr(code) for each in ends for code in range(each[0], each[-1] + 1))


TERMINAL_PUNCTUATION = _listed(
    "21 2E 3F 589 61D-61F 6D4 700-702 7F9 837 839 83D-83E 964-965 104A-104B 1362 1367-1368 166E 1735-1736 "
    "17D4-17D6 17D9-17DA 1803 1809 1944-1945 1AA8-1AAB 1B5A-1B5B 1B5E-1B5F 1B7D-1B7E 1C3B-1C3C 1C7E-1C7F "
    "203C-203D 2047-2049 2E2E 2E3C 2E53-2E54 3002 A4FF A60E-A60F A6F3 A6F7 A876-A877 A8CE-A8CF A92F "
    "A9C8-A9C9 AA5D-AA5F AAF0-AAF1 ABEB FE52 FE56-FE57 FF01 FF0E FF1F FF61 10A56-10A57 10F55-10F59 "
    "10F86-10F89 11047-11048 110BE-110C1 11141-11143 111C5-111C6 111CD 111DE-111DF 11238-11239 "
    "1123B-1123C 112A9 1144B-1144C 115C2-115C3 115C9-115D7 11641-11642 1173C-1173E 11944 11946 "
    "11A42-11A43 11A9B-11A9C 11C41-11C42 11EF7-11EF8 11F43-11F44 16A6E-16A6F 16AF5 16B37-16B38 16B44 "
    "16E98 1BC9F 1DA88 "
)
SYMBOLS = TERMINAL_PUNCTUATION + _listed(
    "0-8 B-1F 21-2F 3A-40 5B-60 7B-9F AB B4 BB 2013-2014 2019 201C-201E 2026 2236 2501 25BA 3001 3008-300D "
    "3010-3011 FF05 FF08-FF09 FF0C FF11 FF1A-FF1B FF5E"
)
"""These two are datatrove's sets, which follow no Unicode property. To Gopher, symbols make no real word."""


def table_of(characters: Iterable[str]) -> NDArray[np.uint8]:
    """Return 1 at the code point of each character, and 0 at all others."""
    table = np.zeros(CODE_POINTS, np.uint8)
    table[list(map(ord, characters))] = 1
    return table


def every_character() -> str:
    return np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def traits_table(sentence_ends: Iterable[str]) -> NDArray[np.uint8]:
    """Python's own methods decide, since datatrove and spaCy call those."""
    everything = every_character()
    spaces = list(filter(str.isspace, everything))
    tables = {
        NOT_SPACE: 1 - table_of(spaces),
        LETTER: table_of(filter(str.isalpha, everything)),
        NOT_SYMBOL: 1 - table_of(SYMBOLS),
        NOT_PUNCTUATION: 1 - table_of(each for each in everything if unicodedata.category(each)[0] == "P"),
        ENDS_SENTENCE: table_of(sentence_ends),
        ENDS_LINE: table_of(each for each in spaces if each.splitlines() == [""]),
        DIGIT: table_of(filter(str.isdecimal, everything)),
    }
    return np.asarray(sum(trait * table for trait, table in tables.items()), np.uint8)
