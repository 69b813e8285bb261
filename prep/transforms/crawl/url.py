"""`url`: drops a record if its URL is on the user's list of domains, or holds a word from their list."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from unicodedata import normalize

from xxhash import xxh3_128_hexdigest

from prep import storage
from prep.errors import UserError
from prep.recipe import Label
from prep.records import Column, Records
from prep.transforms.built_in import BuiltIn
from prep.transforms.crawl.domains import Address, DomainSet
from prep.transforms.crawl.lists import ListText, read_lists
from prep.transforms.verdicts import DropVerdict, kept_values, with_verdicts

_LIST_SUFFIX = r"\.(te?xt|csv|tsv|list|lst|hosts|dat|json|ya?ml|gz|tgz|tar|zip|zst|bz2|xz)$"
_NAMES_A_DOMAIN_LIST = re.compile(rf"^[^/]*{_LIST_SUFFIX}|^(\.{{0,2}}|[^./]+)/|^[^.:]+$", re.IGNORECASE)
"""No domain looks like this, so a mistyped file's name is an error, and not a domain that blocks nothing."""
_NAMES_A_WORD_LIST = re.compile(rf"{_LIST_SUFFIX}|/", re.IGNORECASE)
_NAMES_A_TABLE = re.compile(r"\.[ct]sv(\.\w+)?$", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True)
class Url(BuiltIn):
    domains: tuple[str, ...] = ()
    words: tuple[Label, ...] = ()
    column: str = "url"

    @property
    def libraries(self) -> tuple[str, ...]:
        return ("idna",)

    def pin(self) -> "PinnedUrl":
        if not (self.domains or self.words):
            raise UserError("it has no list of its own. Set its domains or its words.")
        domains = DomainSet.of(*_inline_and_lists(self.domains, _NAMES_A_DOMAIN_LIST))
        inline, lists = _inline_and_lists(self.words, _NAMES_A_WORD_LIST)
        words = sorted({*map(_pattern_of, chain(inline, _words_in(lists)))} - {""})
        for key, given, found in (
            ("domains", self.domains, len(domains.hashes)),
            ("words", self.words, words),
        ):
            if given and not found:
                raise UserError(f"{key} names only empty lists, so nothing would be blocked. Check them.")
        return PinnedUrl(Column(self.column, "text"), domains, tuple(words))


@dataclass(frozen=True)
class PinnedUrl(BuiltIn):
    """It holds the lists themselves, so workers need no file. On Ray, a node's workers share one copy."""

    column: Column
    domains: DomainSet
    words: tuple[str, ...]
    """Each as it would stand in a URL's words, which are joined and surrounded by spaces."""

    @property
    def identity(self) -> object:
        return self.column.name, xxh3_128_hexdigest(self.domains.hashes.data), self.words

    @property
    def reads(self) -> tuple[Column, ...]:
        return (self.column,)

    @property
    def reasons(self) -> Mapping[str, str]:
        return {
            "blocked_domain": "Its URL is on the list of domains.",
            "blocked_word": "Its URL holds a word from the list of words.",
        }

    def load(self) -> Callable[[Records], Records]:
        single = {word.strip() for word in self.words if re.fullmatch(r" \S+ ", word)}
        others = [word for word in self.words if not re.fullmatch(r" \S+ ", word)]

        def judge(url: str) -> DropVerdict | None:
            address = Address.of(url)
            if entry := self.domains.entry_for(address):
                return DropVerdict("blocked_domain", entry)
            if not self.words:
                return None
            words = _words_of(f"{_in_unicode(address.host)} {address.path}")
            joined = f" {' '.join(words)} "
            found = chain(filter(single.__contains__, words), filter(joined.__contains__, others))
            return next((DropVerdict("blocked_word", word.strip()) for word in found), None)

        def apply(records: Records) -> Records:
            urls = kept_values(records, self.column.field)
            return with_verdicts(records, [judge(url) if url else None for url in urls])

        return apply


def _inline_and_lists(
    entries: Iterable[str], names_a_list: re.Pattern[str]
) -> tuple[list[str], Iterator[ListText]]:
    inline, names = list[str](), list[str]()
    for entry in entries:
        if not entry.strip():  # As from a shell variable that is not set.
            raise UserError("a list holds an empty entry. Remove it.")
        if storage.is_web(entry):  # A site's home page is no list.
            is_list = bool(Address.of(entry).path.strip("/"))
        else:
            is_list = bool(storage.scheme_of(entry) or names_a_list.search(entry)) or Path(entry).is_file()
        (names if is_list else inline).append(entry)
    return inline, chain.from_iterable(map(read_lists, names))


def _words_in(lists: Iterable[ListText]) -> Iterator[str]:
    for text in lists:
        if _NAMES_A_TABLE.search(text.shown):
            raise UserError(
                f"{text.shown} is a table, whose header and other columns would be blocked as words too. "
                "Save only the words in a .txt file, one on each line."
            )
        for chunk in text.chunks:
            if "\ufffd" in chunk:
                raise UserError(f"{text.shown} is not UTF-8. Save it in that encoding.")
            yield from re.split("[\n,]", re.sub(r"(?m)(?:^|\s)#.*", "", chunk))


def _pattern_of(entry: str) -> str:
    """A `*` at an end lets the URL's word go on there."""
    entry = entry.strip().strip("\"'").lower()
    if not (words := " ".join(_words_of(entry))):
        return ""
    return ("" if entry.startswith("*") else " ") + words + ("" if entry.endswith("*") else " ")


def _words_of(text: str) -> list[str]:
    """An accent may be stored apart from its letter, as macOS does, and would then cut the word in two."""
    return _WORD.findall(normalize("NFC", text))


def _in_unicode(host: str) -> str:
    labels = host.split(".")
    for at, label in enumerate(labels):
        if label.startswith("xn--"):
            with suppress(UnicodeError):
                labels[at] = label[4:].encode().decode("punycode")
    return ".".join(labels)
