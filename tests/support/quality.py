"""The quality filters in plain Python over spaCy itself, and seeded texts that are hard for them."""

import random
import re
from collections import Counter
from functools import cache, reduce

import numpy as np
import pyarrow as pa

from prep.recipe import TransformSettings
from prep.transforms.built_in import BuiltInEntry
from prep.transforms.quality.characters import SYMBOLS, TERMINAL_PUNCTUATION

CHAIN = ("gopher_repetition", "gopher_quality", "c4_quality", "fineweb_quality")


def as_records(texts):
    nulls, rows = pa.nulls(len(texts), pa.string()), np.arange(len(texts))
    columns = {"file": pa.repeat("a", len(texts)), "row": rows, "id": nulls}
    return pa.table(columns | {"text": pa.array(texts, pa.large_string()), "reason": nulls, "detail": nulls})


def entry(kind, **options):
    return BuiltInEntry.find(TransformSettings(kind, kind, options))


def loaded(*kinds, **options):
    """Return a function that runs these filters on a batch."""
    functions = [entry(kind, **options).load() for kind in kinds]
    return lambda records: reduce(lambda so_far, function: function(so_far), functions, records)


def verdicts(texts, *kinds, **options):
    """Return shardmill's reason for each text, and the text that is left."""
    records = loaded(*kinds, **options)(as_records(texts))
    return list(zip(records["reason"].to_pylist(), records["text"].to_pylist(), strict=True))


@cache
def spacy_for(language):
    import spacy

    pipeline = spacy.blank(language)
    pipeline.add_pipe("sentencizer")
    return pipeline


@cache
def spacy_split(text, language="en"):
    """Return the words and the number of sentences."""
    with spacy_for(language).memory_zone():
        document = spacy_for(language)(text)
        return [token.text for token in document if not token.text.isspace()], len(list(document.sents))


def repeats(pieces):
    later = [piece for piece, count in Counter(pieces).items() for _ in range(count - 1)]
    return len(later), sum(map(len, later))


def share(count, total):
    return count / total if total else float("nan")


def gopher_repetition(text):
    """Yield each rule's reason, and the value that it compares."""
    words = spacy_split(text)[0]
    for name, pieces in ("para", re.split("\n{2,}", text.strip())), ("line", re.split("\n+", text)):
        yield f"dup_{name}_frac", repeats(pieces)[0] / len(pieces)
        yield f"dup_{name}_char_frac", share(repeats(pieces)[1], len(text))
    for n in range(2, 5):
        grams = Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
        yield (
            f"top_{n}_gram",
            share(sum(len(gram) * count for gram, count in grams.most_common(1)), len(text)),
        )
    for n in range(5, 11):
        seen, at, repeated = set(), 0, 0
        while at + n <= len(words):
            gram = "".join(words[at : at + n])
            at, repeated = (at + n, repeated + len(gram)) if gram in seen else (at + 1, repeated)
            seen.add(gram)
        yield f"duplicated_{n}_n_grams", share(repeated, len(text))


def gopher_quality(text):
    words, lines = spacy_split(text)[0], [line.strip() for line in text.splitlines()]
    real = [word for word in words if set(word) - set(SYMBOLS)]
    yield from dict.fromkeys(["gopher_short_doc", "gopher_long_doc"], len(real)).items()
    mean = share(sum(map(len, real)), len(real))
    yield from dict.fromkeys(["gopher_below_avg_threshold", "gopher_above_avg_threshold"], mean).items()
    yield "gopher_too_many_hashes", share(text.count("#"), len(words))
    yield "gopher_too_many_ellipsis", share(text.count("...") + text.count("…"), len(words))
    yield "gopher_too_many_bullets", share(sum(line.startswith(("•", "-")) for line in lines), len(lines))
    yield (
        "gopher_too_many_end_ellipsis",
        share(sum(line.endswith(("...", "…")) for line in lines), len(lines)),
    )
    yield (
        "gopher_below_alpha_threshold",
        share(sum(any(map(str.isalpha, word)) for word in words), len(words)),
    )
    yield (
        "gopher_enough_stop_words",
        len({"the", "be", "to", "of", "and", "that", "have", "with"} & set(words)),
    )


def fineweb_quality(text):
    lines, newlines = [line for line in text.split("\n") if line.strip()], text.count("\n")
    yield "line_punct_ratio", share(sum(line[-1] in TERMINAL_PUNCTUATION for line in lines), len(lines))
    yield "short_line_ratio", share(sum(len(line) <= 30 for line in lines), len(lines))
    yield "char_dup_ratio", share(repeats(lines)[1], len(text) - newlines)
    yield "list_ratio", share(newlines, len(spacy_split(text)[0]))


def c4_quality(text, max_word_length=1000, min_words_per_line=3, min_num_sentences=5, **switches):
    """Return the reason, and the text that is left."""
    kept, sentences = [], 0
    policies = "terms of use|privacy policy|cookie policy|uses cookies|use of cookies|use cookies"
    for line in map(str.strip, text.splitlines()):
        words = line.split()
        if len(words) < min_words_per_line or any(len(word) > max_word_length for word in words):
            continue
        if switches.get("remove_citations", True):
            line = re.sub(r"\[(\d*|edit|citation needed)]", "", line)
        if switches.get("filter_no_terminal_punct") and not re.search(r"""[.?!"']$(?<!\.\.\.)""", line):
            continue
        if switches.get("filter_lorem_ipsum", True) and "lorem ipsum" in line.lower():
            return "lorem_ipsum", text
        if switches.get("filter_javascript", True) and "javascript" in line.lower():
            continue
        if switches.get("filter_curly_bracket", True) and "{" in line:
            return "curly_bracket", text
        if not (switches.get("filter_policy", True) and re.search(policies, line.lower())):
            kept.append(line)
            sentences += max(1, spacy_split(line)[1])
    return ("too_few_sentences", text) if sentences < min_num_sentences else (None, "\n".join(kept).strip())


WORDS = "the be to of and that mill wheel grain water turns Miller stone a I ab c bc abc flour".split()  # noqa: SIM905
PIECES = [
    *".,;:!?'\"()[]<>-/@#$%&*+=_~^|\\",
    *"…•—–“”’°€£§©¿。！؟।१²éßΩя风\U0001f600\u0301\u200b\ufeff\x00\x7f",
    *(
        "...",
        "..",
        "--",
        "'s",
        "n't",
        "km",
        "US$",
        "°C",
        "1",
        "10",
        "3.5",
        "U.S",
        "A",
        "Z",
        ":)",
        ":-(",
        "e.g",
    ),
    *(
        "http://",
        "www.",
        ".com",
        ".org/",
        "8.8.8.8",
        "10.0.0.1",
        "192.168.1.1",
        ":8080",
        "a@b",
        "?q=",
        "x" * 17,
    ),
    *("[1]", "[]", "[٣]", "[edit]", "[citation needed]", "[edit", "[[2]]", "java[3]script"),
]
PHRASES = [
    "Lorem Ipsum",
    "JavaScript",
    "{",
    "terms of use",
    "Privacy Policy",
    "use coo\u212aies",
    "prİvacy policy",
]
SPACES = [
    *"\n\n\n\t\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u2003\u2028\u2029\u3000",
    "  ",
    "\r\n",
    "\n\n",
    " \n",
    ".\n",
]


def hard_texts(count, seed, special_cases=()):
    """From nearly plain words to nothing but punctuation, with repeats of every size."""
    chance, cases = random.Random(seed), sorted(special_cases) or WORDS
    texts = ["", " ", "\n", "\n\n a \n\n", "...", "[1] [2] [3]", "a b. [1] [2]"]
    while len(texts) < count:
        oddness, breaks, parts = chance.random() ** 2, chance.random() ** 3, []
        for _ in range(chance.choice([3, 10, 40, 120])):
            if parts and chance.random() < 0.05:
                start = chance.randrange(len(parts))
                parts += parts[start : start + chance.randrange(1, 30)]
            odd = chance.choices([PIECES, cases, PHRASES], [70, 29, 1])[0]
            parts.append(chance.choice(odd if chance.random() < oddness else WORDS))
            if chance.random() > 0.7 * oddness:
                parts.append(chance.choice(SPACES) if chance.random() < breaks else " ")
        texts.append("".join(parts))
    return texts
