"""Probes: fixed test texts on which the kernel must agree with the reference before a job starts."""

import random
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from prep.errors import JobError
from prep.tokenizer.engine import Engine, UInt32s, as_texts, joined_text
from prep.tokenizer.guard import comparable, describe_difference
from prep.tokenizer.markup import MarkupBatch
from prep.tokenizer.spec import Definition

# Together these reach every clause of every split rule and normalizer.
_PROBES = (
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
    # Normalizers: characters that vanish or grow, short and long graphemes, and marks that must be sorted.
    "\x01\u200b \u0130STANBUL \u039f\u03a3 \u1e9e ``\u2122\x1e'' \ufdfa\u337f\uff21\uf900 \xad\x7f\r\r\n",
    "\xaa\u0301 \xaa\u0301\u0301 \u0600\xaa\u0301 \xa0\u200d \u2122\ufe0f \xa9\u200d\u2122\u0301",
    "Vie\u0323\u0302t e\u0302\u0323 \u0627\u0654\u0628\u0651\u064e \u0e19\u0e49\u0e33 \u0915\u094d\u093c",
    "a\U0001d16d\U0001d165 a\U0001d16d\x01\u0301\U0001d165 a\U0001d16d\u034f\U0001d165 \uff76\uff9e",
    *(letter * 700 + "x" for letter in "a7 \n=\u7c89"),
)
_PROBED_ADDED_TOKENS = 40


def run_probes(
    kernel: Engine,
    reference: Callable[[], Engine],
    definition: Definition,
    added_tokens: Sequence[str],
    *,
    markup: bool = False,
) -> None:
    """Raise `JobError` if the engines differ on a probe, one of the fixed test texts.

    The reference's answers are cached on disk, since it can take seconds to load. The kernel always runs.
    With `markup` the probes have ranges, and the loss masks are compared too.
    """
    from prep.compiled import Arrays, cached_arrays  # numba is slow to import.

    probes = _probe_texts(added_tokens)
    texts = as_texts(probes)

    def answers(engine: Engine) -> Arrays:
        if markup:
            both = [engine.encode_markup(_with_ranges(texts, seed)) for seed in range(2)]
        else:
            both = [engine.encode(texts, control=control) for control in (True, False)]
        tokens, lengths = [comparable(each) for each in both], [each.lengths for each in both]
        return {"tokens": np.concatenate(tokens), "lengths": np.concatenate(lengths)}

    def by_probe(arrays: Arrays) -> list[UInt32s]:
        return np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])

    library = "tiktoken" if definition.kind == "tiktoken" else "tokenizers"
    subject = f"{definition.sha256} as markup" if markup else definition.sha256
    expected = cached_arrays("prep.tokenizer.load", library, subject, lambda: answers(reference()))
    for text, ours, theirs in zip(probes * 2, by_probe(answers(kernel)), by_probe(expected), strict=True):
        if not np.array_equal(ours, theirs):
            raise JobError(f"On the probe {text[:60]!r}, {describe_difference(ours, theirs)}")


def _with_ranges(texts: pa.LargeStringArray, seed: int) -> MarkupBatch:
    """Give the texts literal and trained ranges that begin and end at random ASCII characters."""
    text, offsets = joined_text(texts)
    chance, places = random.Random(seed), np.flatnonzero(text < 0x80).tolist()
    literal, trained = (np.array(sorted(chance.sample(places, len(places) // 80 * 2))) for _ in range(2))
    return MarkupBatch(text, offsets, literal, trained)


def _probe_texts(added_tokens: Sequence[str]) -> list[str]:
    """Return the texts above, random strings of their characters, and added tokens in various contexts."""
    chance = random.Random(0)
    letters = "".join(text[:100] for text in _PROBES[:-1])
    shuffled = ["".join(chance.choices(letters, k=200)) for _ in range(20)]
    tokens = chance.sample(added_tokens, min(len(added_tokens), _PROBED_ADDED_TOKENS))
    return [*_PROBES, *shuffled, *(f"{t}a{t} {t}{t}, {t} b {t[:-1]}.{t}" for t in tokens)]
