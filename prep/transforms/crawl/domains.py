"""A set of blocked domains and paths, held as a sorted array of 64-bit hashes: 8 bytes an entry.

With five million entries, about one address in 10**12 is blocked by chance.
"""

import logging
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

import idna
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from prep.errors import UserError
from prep.numerals import plural
from prep.transforms.crawl.lists import ListText

LONGEST_HOST, LONGEST_PATH = 253, 2048
MOST_SHARE_NOT_UNDERSTOOD = 0.5

_ADDRESS = re.compile(
    r"(?:[a-z][a-z0-9+.-]*:(?=[/\\]{2}))?[/\\]*(?:[^/\\?#]*@)?(\[[^]/]*\]|[^/\\?#:]*)[^/\\?#]*([^#]*)"
)
_HOST = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\]")
_SINKHOLE = re.compile(r"0\.0\.0\.0|127\.[0-9.]+|255\.255\.255\.255|[0-9a-f]*::[0-9]*(?:%\w+)?")
_ONE_PATH = re.compile(r"[^\s,;\"'/]+(?://[^\s,;/]+)?/[^\s/]\S*")
_HAS_A_DOMAIN = re.compile(r"\.[^\W\d]|\d\.\d+\.\d+\.\d")
_COMMENT = re.compile(r"^(?:[!;]|//\s|\[adblock).*|(?:^|\s)#.*")
_ADBLOCK_RULE = re.compile(r"\|\|([^^$]+)\^?(?:\$(?:all|important|doc|document))?")
_PLAIN_BYTES = b"abcdefghijklmnopqrstuvwxyz0123456789_-.\n"
_PATH_BREAK = re.compile(r"[/?&]|\Z")

log = logging.getLogger(__name__)


class Address(NamedTuple):
    """A URL in the form that is compared: in lower case, and without its scheme, user, port and fragment."""

    host: str
    """In ASCII, as DNS has it."""
    path: str
    """With the query, and without percent-encoding."""

    @classmethod
    def of(cls, url: str) -> "Address":
        match = _ADDRESS.match(url.strip().strip("<>").lower())
        assert match, "every part of the pattern is optional"
        host = unquote(match[1][-4 * LONGEST_HOST :]).lower()
        if not host.isascii():
            host = _in_ascii(host)
        path = unquote(match[2]).lower()
        return cls(host.strip("."), f"/{path}" if path.startswith("?") else path)


def _in_ascii(host: str) -> str:
    try:
        host = idna.uts46_remap(host, std3_rules=False)
    except idna.IDNAError:
        return host
    return ".".join(
        each if each.isascii() else f"xn--{each.encode('punycode').decode()}" for each in host.split(".")
    )


@dataclass(frozen=True)
class DomainSet:
    hashes: NDArray[np.uint64]
    """Of each domain; of each host and path; and of `host#` for each host that has a listed path."""

    @classmethod
    def of(cls, inline: Iterable[str], lists: Iterable[ListText]) -> "DomainSet":
        hashes = array("Q")  # It grows in place, where joining NumPy's arrays would need twice the memory.
        for entry in inline:
            if not (keys := _keys_in(entry.lower())):
                raise UserError(f"domains has {entry!r}, which is neither a domain nor a list. Correct it.")
            hashes.extend(map(xxh3_64_intdigest, keys))
        for each in lists:
            for keys in _keys_of_list(each):
                hashes.extend(array("Q", map(xxh3_64_intdigest, keys)))
        (ordered := np.frombuffer(hashes, np.uint64)).sort()
        return cls(ordered)

    def entry_for(self, address: Address) -> str | None:
        """Return the entry that blocks an address: its host or a parent domain, alone or with a path."""
        labels = address.host[-LONGEST_HOST - 1 :].split(".")
        is_ip = labels[-1].isdigit()
        for first in range(1 if is_ip else len(labels)):
            if self._has(domain := ".".join(labels[first:])):
                return domain
            if self._has(f"{domain}#"):
                path = address.path[: LONGEST_PATH + 1]
                entries = (domain + path[: end.start()] for end in _PATH_BREAK.finditer(path, 2))
                if entry := next(filter(self._has, entries), None):
                    return entry
        return None

    def _has(self, key: str) -> bool:
        wanted, hashes = xxh3_64_intdigest(key.encode()), self.hashes.data
        at = bisect_left(hashes, wanted)
        return at < len(hashes) and hashes[at] == wanted


def _keys_of_list(text: ListText) -> Iterator[list[bytes]]:
    understood, others, example = 0, 0, ""
    for chunk in text.chunks:
        # Nearly all chunks of a large list hold only plain domains, and need no look at each line.
        data = f"\n{chunk}\n".replace("\n0.0.0.0 ", "\n").replace("\n127.0.0.1 ", "\n").encode()
        if not data.translate(None, _PLAIN_BYTES) and b"\n." not in data and b".\n" not in data:
            understood += len(keys := data.split())
            yield keys
            continue
        keys = []
        for line in chunk.split("\n"):
            if not (entry := _COMMENT.sub("", line.strip()).strip()):
                continue
            if found := _keys_in(entry):
                understood += 1
                keys += found
            else:
                others, example = others + 1, example or entry[:80]
        yield keys
    problem = f"{text.shown} has {plural(others, 'line')} with no domain, such as {example!r}."
    if others > MOST_SHARE_NOT_UNDERSTOOD * (understood + others):
        raise UserError(f"{problem} Name a list with one domain on each line, or a hosts file.")
    if others:
        log.warning("%s Such lines block nothing.", problem)


def _entries_in(line: str) -> list[str]:
    """A line is one entry, a rule of Adblock's, a line of a hosts file, or a row of a table."""
    if rule := _ADBLOCK_RULE.fullmatch(line):
        return [rule[1]]
    if _ONE_PATH.fullmatch(line):
        return [line]
    fields = [field.strip("\"'") for field in re.split(r"[\s,;]+", line)]
    if len(fields) > 1 and _SINKHOLE.fullmatch(fields[0]):
        return fields[1:]
    return fields if len(fields) == 1 else [field for field in fields if _HAS_A_DOMAIN.search(field)]


def _keys_in(line: str) -> list[bytes]:
    keys = []
    for field in _entries_in(line):
        host, path = Address.of(field.removeprefix("*"))
        if not _HOST.fullmatch(host) or "##" in field or field.startswith(("/", "@@")):
            continue
        if path := path.rstrip("/*?&"):
            # UT1's `urls` leave out `www.`, and a path is the same page with it or without.
            host = host.removeprefix("www.")
            keys += [f"{host}#", host + path]
        else:
            keys.append(host)
    return [key.encode() for key in keys]
