"""A language's rules from the installed spaCy, as arrays for the kernel. They are cached on disk."""

import json
import re
import sys
import unicodedata
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from prep.compiled import Arrays, cached_arrays
from prep.errors import UserError
from prep.transforms.quality.characters import traits_table
from prep.transforms.quality.matcher import BACKWARD, FORWARD
from prep.transforms.quality.patterns import Assembler, UnsupportedPatternError, is_anchored, parse
from prep.transforms.quality.reference import ask_spacy

PREFIX, SUFFIX, INFIX, WHOLE_TOKEN, URL = range(5)
"""The order of the `programs`."""
STRING_BITS = 20
"""An edge of the trie is its node, and then this many bits with the number of a string."""

PROBES = (
    "",
    "The miller's wheel won't turn; they'd said (e.g. to Mr. Smith, Ph.D.) it's a well-known U.S. mill.",
    '"Stop!" she said... Really?!  Yes.\n\nIt costs $4.50, or 5\u20ac/kg: 10km at 20\u00b0C. 1-2 +3 a+b',
    "See https://a-b.example.org/c-d?e=f, me@a-b.org or 10.0.0.1/a-b and 8.8.8.8/a-b. one.Two x:) ) :-(",
    " l'eau d\u2019or z.B. EE. UU. a--b\u2014c\u00a0d\u2028e \t f\u2026 \u00a9\U0001f600x \u98a8\u3002\u8eca",
    "\u041c\u0435\u043b\u044c\u043d\u0438\u0446\u0430, \u0442.\u0435. \u0637\u0627\u062d\u061f \u091a\u0964",
)
"""Test texts that reach each step of the split. The tables hold spaCy's answers."""


def tables_for(language: str) -> Arrays:
    subject = f"{language} {sys.version_info[:2]} {unicodedata.unidata_version}"
    return cached_arrays(__name__, "spacy", subject, lambda: _make_tables(language))


def from_json(array: Any) -> Any:
    return json.loads(array.tobytes())


def _as_json(value: object) -> Any:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _make_tables(language: str) -> Arrays:
    refusal = UserError(
        f"language={language} is not supported. It takes the code of a language that spaCy splits by rules, "
        "such as en, de, fr, es or ru. With xx, spaCy's rules for any language are used."
    )
    answer = re.fullmatch("[a-z]{2,3}", language) and ask_spacy(language, PROBES, with_rules=True)
    if not answer:
        raise refusal
    rules = answer["rules"]
    try:
        programs = _programs(list(rules["patterns"].values()))
    except UnsupportedPatternError:
        raise refusal from None
    others = {"traits": traits_table(rules["sentence_ends"]), "answers": _as_json(answer["splits"])}
    return programs | _special_cases(rules["special_cases"], rules["phrases"]) | others


def _programs(patterns: Sequence[tuple[str, int] | None]) -> Arrays:
    """spaCy searches the whole chunk for a suffix. To read it backward from the end finds the same one."""
    parsed = [parse(*(each or (r"^[^\s\S]$", 0))) for each in patterns]  # That matches nothing.
    if not (is_anchored(parsed[PREFIX], FORWARD) and is_anchored(parsed[SUFFIX], BACKWARD)):
        raise UnsupportedPatternError("an affix that may be anywhere")
    assembler = Assembler(parsed)
    programs = [
        assembler.program(each, BACKWARD if at == SUFFIX else FORWARD) for at, each in enumerate(parsed)
    ]
    return {
        "programs": np.array(programs, np.int64),
        "code": np.array(assembler.code, np.int64),
        "rows": np.array(assembler.rows, np.uint32),
        "classes": assembler.classes,
    }


def _special_cases(cases: dict[str, list[str]], phrases: list[list[str]]) -> Arrays:
    """Number the special cases, and after them the phrases' tokens. The phrases become a trie of numbers."""
    strings = list(dict.fromkeys([*cases, *(token for phrase in phrases for token in phrase)]))
    numbers = {string: number for number, string in enumerate(strings)}
    ends = [list(accumulate(len(token.encode()) for token in tokens)) for tokens in cases.values()]
    children: dict[int, int] = {}
    last_nodes = []
    for phrase in phrases:
        node = 0
        for token in phrase:
            node = children.setdefault(node << STRING_BITS | numbers[token], len(children) + 1)
        last_nodes.append(node)
    edges = sorted(children)
    return {
        "strings": _as_json(strings),
        "case_bounds": np.array([0, *accumulate(map(len, ends))], np.int64),
        "case_cuts": np.array([end for each in ends for end in each], np.int64),
        "edges": np.array(edges, np.int64),
        "children": np.array([children[edge] for edge in edges], np.int64),
        "ends_phrase": np.isin(np.arange(len(edges) + 1), last_nodes).astype(np.uint8),
        "begins_phrase": np.isin(np.arange(len(strings)), edges).astype(np.uint8),
    }
