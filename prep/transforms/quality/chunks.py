"""spaCy's split of one chunk, which is a run of text with no white space.

Prefixes and suffixes are peeled off until none is left, or until the rest is a special case, such as
`don't`. Any other rest is cut at its infixes, unless it is a URL.
"""

from typing import NamedTuple

from prep.compiled import inlined, subroutine
from prep.tokenizer.kernel.view import View
from prep.transforms.quality.characters import ENDS_SENTENCE, LETTER, NOT_PUNCTUATION, NOT_SPACE, NOT_SYMBOL
from prep.transforms.quality.matcher import FIRST, LONGEST, NO_MATCH, NOT_EMPTY, Machine, match
from prep.transforms.quality.strings import ABSENT, Slices, number_of
from prep.transforms.quality.tables import INFIX, PREFIX, SUFFIX, URL, WHOLE_TOKEN
from prep.transforms.quality.text import decode

MOST_CHUNK_BYTES = 100_000
"""A longer chunk is cut into pieces of this size, which bounds the matcher's memory."""
_LONGEST_WHOLE_TOKEN = 1000
"""A few languages match the whole rest before each affix. With no limit, that would take quadratic time."""

# A token is one integer. From the lowest bit up it holds its traits, these flags, and three numbers.
SPACE_AFTER, BEGINS_PHRASE, IN_PHRASE = 32, 64, 128
_SIZE, _LENGTH, _STRING, _FIELD = 8, 26, 44, (1 << 18) - 1
_TRAITS_OF_ANY = NOT_SPACE | LETTER | NOT_SYMBOL | NOT_PUNCTUATION


class SpecialCases(NamedTuple):
    strings: Slices
    """The special cases, and then the other tokens that occur in phrases."""
    longest: int
    bounds: View
    cuts: View
    """Those from `bounds[case]` to `bounds[case + 1]` say where the case's tokens end."""
    begins_phrase: View


class ChunkRules(NamedTuple):
    traits: View
    classes: View
    programs: View
    machine: Machine
    cases: SpecialCases
    starts: View
    """Where each character of the current chunk starts in the text."""
    is_cut: View
    """For each of the chunk's bytes, whether a token ends before it."""


@inlined
def size_of(token: int) -> int:
    """In bytes."""
    return token >> _SIZE & _FIELD


@inlined
def length_of(token: int) -> int:
    """In characters."""
    return token >> _LENGTH & _FIELD


@inlined
def string_of(token: int) -> int:
    """Return its number in `SpecialCases.strings`, or `ABSENT`."""
    return (token >> _STRING) - 1


@inlined
def stride_of(token: int) -> int:
    """Return how many bytes later the next token starts."""
    return size_of(token) + (token & SPACE_AFTER != 0)


@subroutine
def make_token(traits: View, cases: SpecialCases, text: View, start: int, end: int) -> int:
    at, count, found = start, 0, 0
    while at < end:
        code, at = decode(text, at)
        count, found = count + 1, found | traits[code]
    flags = found & (_TRAITS_OF_ANY | ENDS_SENTENCE if count == 1 else _TRAITS_OF_ANY)
    string = _string_at(cases, text, start, end)
    if string != ABSENT and cases.begins_phrase[string]:
        flags |= BEGINS_PHRASE
    return flags | end - start << _SIZE | count << _LENGTH | string + 1 << _STRING


@inlined
def _string_at(cases: SpecialCases, text: View, at: int, end: int) -> int:
    return number_of(cases.strings, text, at, end) if end - at <= cases.longest else ABSENT


@inlined
def case_at(cases: SpecialCases, text: View, at: int, end: int) -> int:
    """Return the number of the special case with this text, or `ABSENT`."""
    string = _string_at(cases, text, at, end)
    return string if string < cases.bounds.size - 1 else ABSENT


@subroutine
def split_chunk(rules: ChunkRules, text: View, start: int, end: int, tokens: View, count: int) -> int:
    """Append the chunk's tokens to the `count` that are there, and return the new count."""
    at, characters = start, 0
    while at < end:
        rules.starts[characters] = at
        code, at = decode(text, at)
        rules.machine.classes[characters] = rules.classes[code]
        characters += 1
    rules.starts[characters] = end

    first, last, case = _peel(rules, text, characters)
    if case != ABSENT:
        for cut in range(rules.cases.bounds[case], rules.cases.bounds[case + 1]):
            rules.is_cut[rules.starts[first] - start + rules.cases.cuts[cut]] = 1
    elif first < last:
        _cut_at_infixes(rules, first, last)

    at, rules.is_cut[end - start] = start, 1
    for cut in range(start + 1, end + 1):
        if rules.is_cut[cut - start]:
            tokens[count] = make_token(rules.traits, rules.cases, text, at, cut)
            at, count, rules.is_cut[cut - start] = cut, count + 1, 0
    return count


@inlined
def _cut(rules: ChunkRules, character: int) -> None:
    rules.is_cut[rules.starts[character] - rules.starts[0]] = 1


@inlined
def _is_whole_token(rules: ChunkRules, first: int, last: int) -> bool:
    if last - first > _LONGEST_WHOLE_TOKEN:
        return False
    return match(rules.machine, rules.programs[WHOLE_TOKEN], first, first, last, FIRST) != NO_MATCH


@inlined
def _peel(rules: ChunkRules, text: View, last: int) -> tuple[int, int, int]:
    """Cut off the affixes. Return the characters that are left, and their special case if they are one."""
    machine, cases, starts, first = rules.machine, rules.cases, rules.starts, 0
    while True:
        case = case_at(cases, text, starts[first], starts[last])
        if case != ABSENT or first == last or _is_whole_token(rules, first, last):
            return first, last, case
        after_prefix = max(first, match(machine, rules.programs[PREFIX], first, first, last, FIRST))
        if after_prefix > first and case_at(cases, text, starts[after_prefix], starts[last]) != ABSENT:
            before_suffix = last
        else:
            before_suffix = match(machine, rules.programs[SUFFIX], last, after_prefix, last, LONGEST)
            if before_suffix == NO_MATCH:
                before_suffix = last
            elif (
                after_prefix > first and case_at(cases, text, starts[first], starts[before_suffix]) != ABSENT
            ):
                after_prefix = first
        if after_prefix == first and before_suffix == last:
            return first, last, ABSENT
        first, last = after_prefix, before_suffix
        _cut(rules, first)
        _cut(rules, last)


@inlined
def _cut_at_infixes(rules: ChunkRules, first: int, last: int) -> None:
    """The search is that of `re.finditer`. Whether this is a URL matters only once there is an infix."""
    machine, at, wanted, may_be_whole = rules.machine, first, FIRST, True
    while at < last:
        after = match(machine, rules.programs[INFIX], at, first, last, wanted)
        if after == NO_MATCH:
            at, wanted = at + 1, FIRST
            continue
        if at > first:
            if may_be_whole and (
                _is_whole_token(rules, first, last)
                or match(machine, rules.programs[URL], first, first, last, FIRST) != NO_MATCH
            ):
                return
            may_be_whole = False
            _cut(rules, at)
            _cut(rules, after)
        at, wanted = after, NOT_EMPTY if after == at else FIRST
