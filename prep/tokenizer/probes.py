"""Texts that visit each clause of each pipeline. Both engines encode them before every run."""

import random
from collections.abc import Sequence

_WRITTEN = (
    "",
    "The miller's wheel won't turn; they'd said it'll rain. I'M SURE WE'VE 'rested', it'\u017f o'clock's.",
    "In 1999 the 12,345,678.90 kg became 1234567 (+7%), \u0663\u0664\u0665\u0666 \u00bd \u2167 \U0001d7d9.",
    "def grind(self):\r\n\tif camelCaseHTTPServer:\n        return {'a': b/c}\n\n  \n    //!\n/x  \n ",
    "  two  spaces\u00a0and\u3000wide\u2003\u2003ones \x85\u2028\x0b\x0c\x1c\x00\x04 t\x04he end  ",
    "<table><tr><td>a</td> </tr> </table> \u2581literal \u2581\u2581 marks\u2581",
    "Cafe\u0301 caf\u00e9 \u212b \u1100\u1161\u11a8 a\u0323\u0307 q\u0307\u0323 \u0958 >\u0338 \ufb01",
    "\u041c\u0435\u043b\u044c\u043d\u0438\u0446\u0430 \u03bc\u03cd\u03bb\u03bf\u03c2 \u0637\u0627\u062d",
    "\u98a8\u8eca\u304c\u56de\u308b\u3002\u98ce\u8f66\uff0cABC \ud48d\ucc28 \u091a\u0915\u094d\u0915\u0940",
    "\U0001f469\u200d\U0001f33e\U0001f1f3\U0001f1f1 \U00020000\U000323b0\U0010ffff\ue000\ufeff\ufffd",
    *(letter * 700 + "x" for letter in "a7 \n=\u7c89"),
)
_ADDED_TOKENS = 40


def probe_texts(added_tokens: Sequence[str]) -> list[str]:
    """Return the written probes, the same shuffled, and some of the added tokens among various neighbours."""
    chance = random.Random(0)
    letters = "".join(text[:100] for text in _WRITTEN[:-1])
    shuffled = ["".join(chance.choices(letters, k=200)) for _ in range(20)]
    tokens = chance.sample(added_tokens, min(len(added_tokens), _ADDED_TOKENS))
    return [*_WRITTEN, *shuffled, *(f"{t}a{t} {t}{t}, {t} b {t[:-1]}.{t}" for t in tokens)]
