"""`pii`: replaces e-mail addresses and public IP addresses with fixed stand-ins.

Each pattern begins with the address's `@`, `.` or `:`, which `re` finds far faster than a class of
characters. What comes before that is read backwards, over a bounded length. So the time is linear.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import with_columns
from prep.errors import UserError
from prep.records import Records
from prep.transforms.built_in import BuiltIn
from prep.transforms.verdicts import kept_values

LONGEST_LOCAL_PART = 256
CONTEXT_LENGTH = 32
SMALL_NUMBER = 19
"""Versions and sections mostly have four numbers up to this. Only one public address in 25,000 has."""

# Latin, Greek and Cyrillic. Chinese or Thai words stand directly beside an address, and are no part of it.
_LETTER = "A-Za-z\xc0-\xd6\xd8-\xf6\xf8-\u024f\u0300-\u052f\u1e00-\u1eff"
_LOCAL_PART_BACKWARDS = re.compile(rf"(?:[{_LETTER}0-9_%+'-]\.?)*[{_LETTER}0-9_]")
_LABELS = rf"(?:[{_LETTER}0-9][{_LETTER}0-9-]{{0,62}}+\.){{1,8}}"
# The first choice stops before a sentence that follows without a space, as in `me@example.com.Thanks`.
_DOMAIN = re.compile(
    rf"@(?:{_LABELS}(?:xn--[a-z0-9-]+|[a-z]{{2,}}+|[A-Z]{{2,}}+)(?![{_LETTER}0-9])|{_LABELS}[{_LETTER}]{{2,}})"
)
_FILE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".avif", ".js", ".css")

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LAST_OCTETS = re.compile(rf"\.(?<=[0-9]\.){_OCTET}\.{_OCTET}\.{_OCTET}(?![0-9A-Za-z]|\.[0-9])")
_FIRST_OCTET = re.compile(rf"(?<![0-9A-Za-z])(?<![0-9]\.){_OCTET}\Z")
_GAP = r"(?: number| is)?[\s.:=\"'(_-]*"
_BEFORE_A_VERSION = re.compile(rf"(?i)(?<![a-z])(?:vers(?:i[oó]n\w{{0,2}}|ão|ie)|ver|v){_GAP}\Z")
_OFTEN_BEFORE_A_VERSION = re.compile(
    r"(?:(?i:(?<![a-z])(?:release|build|revision|rev|patch|firmware|kernel|linux|"
    rf"sections?|chapter|clause|paragraph|annex|table|figure){_GAP})|§\s*"
    r"|[a-z](?<!ip)(?<!addr|host)(?<!src|dst)[=~]="  # `numpy==`, but not a packet filter's `ip.src==`.
    r"|(?<![\w/.])[A-Z][a-z]\w*/)\Z"  # `Chrome/`
)
_ARCHIVE_SUFFIX = re.compile(r"\.(?:tar|tgz|zip|whl|jar)\b")
_BEFORE_AN_ADDRESS = re.compile(
    r"(?i)(?<![a-z])(?:ips?|ipv4|addr\w*|inet|dns|\w*host|hosts|\w*servers?|client|gateway|proxy|"
    r"connect\w*)(?![a-z]).*\Z|(?:\b(?:at|from|ping|ssh|user:?) ?|://|@)\Z"
)
_PORT_OR_PREFIX = re.compile("[:/][0-9]")
_FAMILIAR_ADDRESSES = {"1.0.0.1", "1.1.1.1", "1.2.3.4", "4.2.2.2", "8.8.4.4", "8.8.8.8", "9.9.9.9"}
"""Public name servers, and the usual example. People write these with no word to say what they are."""
_BETWEEN_ITEMS = re.compile(r",? ?(?:and|or|to|through|-|->)? ?")
_COLONS = re.compile(":[0-9A-Fa-f]{0,4}+:[0-9A-Fa-f:]*+")
_FIRST_GROUP = re.compile(r"(?<![0-9A-Za-z])[0-9A-Fa-f]{1,4}\Z")

# Listed here, since `is_global` differs between versions of Python.
_NOT_PUBLIC_V4 = tuple(
    IPv4Network(network)
    for network in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.0.0.0/24", "192.0.2.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24"),
        *("203.0.113.0/24", "224.0.0.0/3"),
    )
)
_UNICAST_V6 = IPv6Network("2000::/3")
_DOCUMENTATION_V6 = IPv6Network("2001:db8::/32"), IPv6Network("3fff::/20")

Places = Iterator[tuple[int, int]]


@dataclass(frozen=True)
class Pii(BuiltIn):
    emails: bool = True
    ips: bool = True
    email_replacement: str = "email@example.com"
    ipv4_replacement: str = "192.0.2.1"
    ipv6_replacement: str = "2001:db8::1"

    def pin(self) -> "Pii":
        if not (self.emails or self.ips):
            raise UserError("emails and ips are both false, so it would do nothing. Set it to null instead.")
        return self

    def load(self) -> Callable[[Records], Records]:
        def apply(records: Records) -> Records:
            texts = kept_values(records, "text")
            masked = [new if text and (new := self.mask(text)) is not text else None for text in texts]
            changed = pa.array(masked, records["text"].type)
            return with_columns(records, {"text": pc.coalesce(changed, records["text"])})

        return apply

    def mask(self, text: str) -> str:
        if self.emails and "@" in text:
            text = _replaced(text, _emails(text), self.email_replacement)
        if self.ips:
            text = _replaced(text, _public_ipv4(text), self.ipv4_replacement)
            text = _replaced(text, _public_ipv6(text), self.ipv6_replacement)
        return text


def _replaced(text: str, places: Places, stand_in: str) -> str:
    between, done = [], 0
    for start, stop in places:
        between.append(text[done:start])
        done = stop
    return stand_in.join([*between, text[done:]]) if between else text


def _emails(text: str) -> Places:
    done = 0
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        local = _LOCAL_PART_BACKWARDS.match(text[max(done, at - LONGEST_LOCAL_PART) : at][::-1])
        # `logo@2x.png` is a file, and `git@github.com` is nobody.
        if local and local[0][::-1] != "git" and not domain[0].lower().endswith(_FILE_SUFFIXES):
            yield at - local.end(), (done := domain.end())


def _public_ipv4(text: str) -> Places:
    """In a list, what marks one item as a version or as an address also marks the next."""
    last_stop, is_version, is_address = 0, False, False
    for rest in _LAST_OCTETS.finditer(text):
        if not (first := _FIRST_OCTET.search(text, max(0, rest.start() - 3), rest.start())):
            continue
        start, stop = first.start(), rest.end()
        if not _BETWEEN_ITEMS.fullmatch(text, last_stop, start):
            is_version = is_address = False
        last_stop = stop
        is_version = is_version or _is_marked_as_version(text, start, stop)
        is_address = not is_version and (is_address or _looks_like_address(text, start, stop))
        if is_address and not any(IPv4Address(text[start:stop]) in network for network in _NOT_PUBLIC_V4):
            yield start, stop


def _is_marked_as_version(text: str, start: int, stop: int) -> bool:
    """A weak mark, as in `routing table: 93.184.216.34`, needs a small first or second number."""
    before = max(0, start - CONTEXT_LENGTH)
    if _BEFORE_A_VERSION.search(text, before, start) or _ARCHIVE_SUFFIX.match(text, stop):
        return True
    begins_small = min(map(int, text[start:stop].split(".")[:2])) <= SMALL_NUMBER
    return begins_small and bool(_OFTEN_BEFORE_A_VERSION.search(text, before, start))


def _looks_like_address(text: str, start: int, stop: int) -> bool:
    """Four small numbers, as in `zlib 1.2.0.1`, need a sign that they are an address."""
    numbers, before = text[start:stop], max(0, start - CONTEXT_LENGTH)
    if max(map(int, numbers.split("."))) > SMALL_NUMBER or numbers in _FAMILIAR_ADDRESSES:
        return True
    return bool(_BEFORE_AN_ADDRESS.search(text, before, start) or _PORT_OR_PREFIX.match(text, stop))


def _public_ipv6(text: str) -> Places:
    for rest in _COLONS.finditer(text):
        # Without a first group, the colon ends a word, as in `IPv6:2606:4700::1111`.
        first = _FIRST_GROUP.search(text, max(0, rest.start() - 4), rest.start())
        start = first.start() if first else rest.start() + 1
        whole = text[start : rest.end()]
        # The run may end with a port, with a sentence's colon, or with the first letters of a word.
        readings = (whole, whole.rpartition(":")[0])
        if address := next(filter(_is_public_ipv6, readings), None):
            yield start, start + len(address)


def _is_public_ipv6(text: str) -> bool:
    # Fewer groups are a whole network, or a slice in Python: `values[2000::2]`.
    if text[4:5] != ":" or sum(map(bool, text.split(":"))) < 3:
        return False
    try:
        address = IPv6Address(text)
    except ValueError:
        return False
    return address in _UNICAST_V6 and not any(address in network for network in _DOCUMENTATION_V6)
