r"""Parse the regular expressions of `tokenizers` (Oniguruma) and tiktoken (fancy-regex).

Only the structure is parsed. A set of characters, such as `[^\s\p{L}]`, stays text for the library to read.
Syntax that is not listed here raises `Unrecognised`.
"""

import re
from dataclasses import dataclass

from prep.tokenizer.pipeline import Unrecognised


@dataclass(frozen=True)
class OneOf:
    """One character of a set."""

    source: str
    """An expression for the set."""


@dataclass(frozen=True)
class Literal:
    character: str


@dataclass(frozen=True)
class Series:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Alternatives:
    """The first that leads to a match wins."""

    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None
    lazy: bool = False


@dataclass(frozen=True)
class Lookaround:
    body: "Node"
    behind: bool = False
    negated: bool = False


CharacterSet = OneOf | Literal
Node = CharacterSet | Series | Alternatives | Repeat | Lookaround

_ANYTHING, _WORD, _NEWLINE = OneOf(r"[\s\S]"), OneOf(r"\w"), Literal("\n")
_START, _END = Lookaround(_ANYTHING, behind=True, negated=True), Lookaround(_ANYTHING, negated=True)
_LINE_START = Alternatives((_START, Series((Lookaround(_NEWLINE, behind=True), Lookaround(_ANYTHING)))))
_LINE_END = Alternatives((_END, Lookaround(_NEWLINE)))
_WORD_EDGE = Alternatives(
    tuple(
        Series((Lookaround(_WORD, behind=True, negated=begins), Lookaround(_WORD, negated=not begins)))
        for begins in (True, False)
    )
)
_SHARED_ANCHORS: dict[str, Node] = {r"\A": _START, r"\z": _END, r"\b": _WORD_EDGE}
_ANCHORS = {
    "tokenizers": _SHARED_ANCHORS | {"^": _LINE_START, "$": _LINE_END},
    "tiktoken": _SHARED_ANCHORS | {"^": _START, "$": _END},
}
_LOOKAROUNDS = {"(?=": (False, False), "(?!": (False, True), "(?<=": (True, False), "(?<!": (True, True)}
_SHORT_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_MOST_OPEN_GROUPS = 32
"""The code that reads an expression is recursive, and Python's stack is small."""

_ANCHOR = re.compile(r"\\[Azb]|[$^]")
_OPENING = re.compile(r"\(\?<?[=!]|\(\?:|\((?![?*])")
_QUANTIFIER = re.compile(r"([?*+]|\{(\d+)(,?)(\d*)\})([?+]?)")
_SET = re.compile(
    r"\.|\\[sSdDwWrntfv]|\\[pP]\{[^}]+\}|\\x\{[0-9A-Fa-f]+\}|\\x[0-7][0-9A-Fa-f]|\\u[0-9A-Fa-f]{4}"
)
_LITERAL = re.compile(r"""\\([ !"#$%&()*+,\-./:;=?@\[\\\]^_{|}~])|([^\\()\[|?*+{])""")
_BRACKET = re.compile(r"\\.|\[\^?\]?|\]", re.DOTALL)
_ANY_CASE = re.compile(r"\(\?i:((?:[A-Za-z'\u2019|]|\[[A-Za-z-]+\])+)\)")
_ANY_CASE_SET = re.compile(r"\[[^\]]+\]|.")
_LIGATURE = re.compile("s[st]|f[fil]", re.IGNORECASE)
"""Where case is ignored, Oniguruma matches these two letters to one character, such as `ß`."""


def parse(pattern: str, library: str) -> Node:
    parser = _Parser(pattern, library)
    node = parser.alternatives()
    if parser.at < len(pattern):
        raise parser.refusal()
    return node


def can_be_empty(node: Node) -> bool:
    match node:
        case Series(items):
            return all(map(can_be_empty, items))
        case Alternatives(options):
            return any(map(can_be_empty, options))
        case Repeat(body, least):
            return not least or can_be_empty(body)
    return isinstance(node, Lookaround)


def _may_share_a_choice(options: list[Node]) -> bool:
    """tiktoken's engine turns `a+b|a+c` into `a+(?:b|c)`, which tries the ways to match in another order."""
    for items in zip(*map(_flattened, options), strict=False):
        if not all(isinstance(item, CharacterSet) for item in items):
            forms = {(each.least, each.most) if isinstance(each, Repeat) else type(each) for each in items}
            return len(forms) == 1 and all(isinstance(option, Series) for option in options)
    return False


def _flattened(node: Node) -> list[Node]:
    match node:
        case Series(items):
            return [each for item in items for each in _flattened(item)]
        case Repeat(body, least, most) if least == most:
            return _flattened(body)
    return [node]


class _Parser:
    def __init__(self, pattern: str, library: str) -> None:
        self._pattern, self._library = pattern, library
        self.at = self._open_groups = 0

    def refusal(self) -> Unrecognised:
        return Unrecognised(
            f"The kernel cannot run its split pattern {self._pattern!r}, "
            f"because of the syntax near character {self.at + 1}."
        )

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self._pattern, self.at):
            self.at = found.end()
        return found

    def _next(self) -> str:
        return self._pattern[self.at : self.at + 1]

    def alternatives(self) -> Node:
        options = [self._series()]
        while self._next() == "|":
            self.at += 1
            options.append(self._series())
        if self._library == "tiktoken" and len(options) > 1 and _may_share_a_choice(options):
            raise self.refusal()
        return options[0] if len(options) == 1 else Alternatives(tuple(options))

    def _series(self) -> Node:
        items = []
        while self._next() not in ("", "|", ")"):
            item = self._atom()
            quantifier = self._take(_QUANTIFIER)
            items.append(self._repeated(item, quantifier) if quantifier else item)
        return items[0] if len(items) == 1 else Series(tuple(items))

    def _atom(self) -> Node:
        if found := self._take(_ANCHOR):
            return _ANCHORS[self._library][found[0]]
        if found := self._take(_SET):
            return OneOf(found[0])
        if found := self._take(_LITERAL):
            return Literal(found[1] or found[2])
        if found := self._take(_ANY_CASE):
            return self._in_any_case(found[1])
        if found := self._take(_OPENING):
            return self._group(found[0])
        if self._next() == "[":
            return self._brackets()
        raise self.refusal()

    def _group(self, opening: str) -> Node:
        if self._open_groups == _MOST_OPEN_GROUPS:
            raise self.refusal()
        self._open_groups += 1
        body = self.alternatives()
        self._open_groups -= 1
        if self._next() != ")":
            raise self.refusal()
        self.at += 1
        if opening not in _LOOKAROUNDS:
            return body
        behind, negated = _LOOKAROUNDS[opening]
        if behind and not isinstance(body, CharacterSet):
            raise self.refusal()
        return Lookaround(body, behind, negated)

    def _brackets(self) -> OneOf:
        depth = 0
        for found in _BRACKET.finditer(self._pattern, self.at):
            if found[0] in ("[]", "[^]"):
                break
            depth += {"[": 1, "]": -1, "\\": 0}[found[0][0]]
            if not depth:
                start, self.at = self.at, found.end()
                return OneOf(self._pattern[start : self.at])
        raise self.refusal()

    def _in_any_case(self, words: str) -> Node:
        if _LIGATURE.search(re.sub(r"[\[\]]", "", words)):
            raise self.refusal()
        options = (_ANY_CASE_SET.findall(word) for word in words.split("|"))
        return Alternatives(tuple(Series(tuple(OneOf(f"(?i:{s})") for s in sets)) for sets in options))

    def _repeated(self, body: Node, quantifier: re.Match[str]) -> Node:
        sign, low, comma, high, mode = quantifier.groups()
        least, most = _SHORT_REPEATS.get(sign) or (
            int(low),
            int(high) if high else None if comma else int(low),
        )
        # Each library has its own way to simplify a repeat of a repeat, and to leave an empty loop.
        is_nested = isinstance(body, Repeat) and body.least != body.most
        if can_be_empty(body) or is_nested or (most is not None and most < max(least, 1)):
            raise self.refusal()
        if mode == "?" and least == most:  # Oniguruma reads `x{2}?` as "two or none".
            raise self.refusal()
        repeat = Repeat(body, least, most, lazy=mode == "?")
        if mode != "+":
            return repeat
        if low and self._library == "tokenizers":  # To Oniguruma, `x{1,3}+` is not possessive.
            if not least:
                raise self.refusal()
            return Repeat(repeat, 1, None)
        if not isinstance(body, CharacterSet):
            raise self.refusal()
        # A possessive repeat stops only at its limit, or where it cannot go on.
        exhausted = Series((repeat, Lookaround(body, negated=True)))
        return exhausted if most is None else Alternatives((Repeat(body, most, most), exhausted))
