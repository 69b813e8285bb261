"""Which members of an archive are input. Each is presented to the readers as a file named ARCHIVE/MEMBER."""

import logging
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import BinaryIO, NamedTuple

from prep.errors import UserError
from prep.recipe import Source
from prep.sources import crawls, layouts, selection
from prep.sources.archives import MEMBER_BYTES_IN_MEMORY, Allowance, Member, MemberCopy, members
from prep.sources.content import first_content, is_not_text, open_stored
from prep.sources.files import MemberEntry, SourceFile
from prep.sources.kinds import is_archive

IGNORED, UNREAD = "ignored_member", "unread_member"
REASONS = {
    IGNORED: "a member of an archive that is not input, such as a picture or a README",
    UNREAD: "a member of an archive that may hold documents, but not in the format of the others",
}
MEMBERS_PREVIEWED = 1000
"""These, or as many as fit in memory, decide how an archive is read. A stream has no list of its members."""
NAMES_REMEMBERED = 100_000
DEEPEST = 4
REREAD_BYTES = 128 << 20
"""A reader of text goes back no further than this and one document, when it looks for a file's columns."""

log = logging.getLogger(__name__)


class MemberFile(NamedTuple):
    file: SourceFile
    reason: str | None
    """Why it is not to be read."""
    stored_per_byte: Callable[[], float]
    """Roughly how much of the outermost archive each of its bytes takes."""


def member_files(
    archive: SourceFile, stored: BinaryIO, source: Source, allowance: Allowance, depth: int = 1
) -> Iterator[MemberFile]:
    """Yield each member that is not excluded, and in place of an inner archive its members."""
    if depth > DEEPEST:
        raise UserError(f"{archive.shown} is nested in {DEEPEST} archives. Unpack the outermost.")
    listing = _MemberList(archive, stored, source, allowance)
    with archive.explain_read_errors():
        for file, reason in _chosen(iter(listing), source):
            if reason or file.format != "archive" or not file.entry.size:
                yield MemberFile(file, reason, listing.stored_per_byte)
                continue
            with open_stored(file.entry) as inner:
                for each in member_files(file, inner, source, allowance, depth + 1):
                    rate = each.stored_per_byte
                    yield each._replace(stored_per_byte=lambda rate=rate: rate() * listing.stored_per_byte())  # type: ignore[misc]


class _Listed(NamedTuple):
    file: SourceFile
    copy: MemberCopy
    reason: str | None
    """Set if the member is not input, whatever the other members are."""


class _MemberList:
    """An archive's members as files, each with the copy that it is read from."""

    def __init__(self, archive: SourceFile, stored: BinaryIO, source: Source, allowance: Allowance) -> None:
        self._archive, self._stored, self._source, self._allowance = archive, stored, source, allowance
        self._names: set[int] = set()
        self._stems: set[int] = set()
        self._sign_of_copies: str | None = None
        self._passed_bytes = 0
        self._latest: MemberCopy | None = None

    def stored_per_byte(self) -> float:
        return self._stored.tell() / max(
            1, self._passed_bytes + (self._latest.reached if self._latest else 0)
        )

    def __iter__(self) -> Iterator[_Listed]:
        for member in members(self._archive, self._stored, self._allowance):
            # Nothing is written under these names, so a path that leaves the archive is only tidied.
            name = selection.as_text(posixpath.normpath(f"/{member.name}").lstrip("/"))
            is_excluded = self._is_excluded(name)
            # Excluding a Delta table's log does not exclude the files that the table has replaced.
            if layouts.is_delta_log(name) or (layouts.is_map_cache(name) and not is_excluded):
                self._note_copies(name)
            if not is_excluded:
                self._latest = (listed := self._describe(member, name)).copy
                yield listed
            self._passed_bytes, self._latest = self._passed_bytes + member.size, None

    def _is_excluded(self, name: str) -> bool:
        """A pattern may include the archive's name. It cannot exclude an archive that the user named."""
        outer, patterns = self._archive.name, self._archive.exclude
        return selection.is_excluded(
            name if selection.is_excluded(outer, patterns) else f"{outer}/{name}", patterns
        )

    def _describe(self, member: Member, name: str) -> _Listed:
        archive, source = self._archive, self._source
        entry = MemberEntry(f"{archive.shown}/{name}", member.size, "", pinned=True, archive=archive.entry)
        forced = "auto" if source.format == "archive" else source.format
        file = selection.source_file(entry, f"{archive.name}/{name}", forced)
        is_read_from_end = file.format in ("parquet", "arrow") or file.stem.endswith(".zip")
        is_read_twice = bool(source.field) and file.format in ("json", "jsonl")
        copy = MemberCopy(
            member,
            member.size if is_read_from_end or is_read_twice else REREAD_BYTES + source.max_document_bytes,
        )
        file = replace(
            file,
            entry=replace(entry, open=copy.open, metered=self._allowance.meter()),
            encoding=archive.encoding,
            exclude=archive.exclude,
            records_key=source.field,
        )
        if not member.open or selection.HIDDEN.search(name) or selection.MEDIA.search(name):
            return _Listed(file, copy, IGNORED)
        self._check_repeat(name, file.compression)
        if file.format == "text" and not selection.is_data(file):
            if is_archive(head := first_content(file)) and file.compression:
                return _Listed(replace(file, format="archive"), copy, None)
            if is_not_text(head, file.encoding):
                return _Listed(file, copy, _reason_to_leave(file))
        return _Listed(file, copy, None)

    def _check_repeat(self, name: str, compression: str | None) -> None:
        if hash(name) in self._names:
            raise UserError(
                f"{self._archive.shown} holds {name} twice, as after tar --append or --update. "
                "Unpack it, which keeps the later one."
            )
        if (stem := hash(posixpath.splitext(name)[0] if compression else name)) in self._stems:
            self._note_copies(f"{name} both packed and unpacked")
        if len(self._names) < NAMES_REMEMBERED:
            self._names.add(hash(name))
            self._stems.add(stem)

    def _note_copies(self, sign: str) -> None:
        self._sign_of_copies = self._sign_of_copies or sign
        _warn_of_copies(self._archive, self._sign_of_copies)


@lru_cache(maxsize=16)  # An archive is opened to check it, and again to read it.
def _warn_of_copies(archive: SourceFile, sign: str) -> None:
    """A stream has no list of its members, so copies cannot be left out as they are in a folder."""
    log.warning(
        "%s holds %s, so the same documents may be written twice. Unpack it, and name the folder.",
        archive.shown,
        sign,
    )


def _chosen(listing: Iterator[_Listed], source: Source) -> Iterator[tuple[SourceFile, str | None]]:
    with ExitStack() as copies:
        first, room = list[_Listed](), MEMBER_BYTES_IN_MEMORY
        for file, copy, reason in listing:
            first.append(_Listed(file, copies.enter_context(closing(copy)), reason))
            room -= file.entry.size
            if (room < 0 and not reason) or len(first) == MEMBERS_PREVIEWED:
                break
            if not reason:
                with file.explain_read_errors():
                    copy.reach(file.entry.size)
        choice = _Choice.of([each.file for each in first if not each.reason], source)
        for file, copy, reason in chain(first, listing):
            with closing(copy):
                yield (file, reason) if reason else choice.apply(file)


@dataclass(frozen=True)
class _Choice:
    """As in a folder, the members are either data or a tree of text."""

    forced_format: str | None
    is_tree: bool = False
    unread_formats: tuple[str, ...] = ()
    is_all_text: bool = False
    """The first members are all `.txt`. In a folder, a later `.md` would be read too."""
    pages: str | None = None
    """The format of the only members that are read, if the archive holds a crawl."""

    @classmethod
    def of(cls, first: Sequence[SourceFile], source: Source) -> "_Choice":
        content = [file for file in first if not selection.is_about_the_data(file)]
        if pages := crawls.format_of_pages(content, source):
            return cls(None, pages=pages)
        if source.format not in ("auto", "archive"):
            return cls(source.format, is_tree=source.format == "text")
        data = [file for file in content if selection.is_data(file) and file.format != "warc"]
        # WebDataset stores a sample's text in KEY.txt, and often again in KEY.json.
        fields = Counter(map(_key, content))
        samples = {_key(file) for file in data if file.format == "text" and fields[_key(file)] > 1}
        if samples and 2 * len(samples) >= len(fields):
            has_json = any(file.format == "json" for file in data)
            wants_json = has_json and source.text_column not in ("text", "txt")
            return cls(None, unread_formats=("text" if wants_json else "json",))
        if content and not selection.is_folder_of_data(content, data):
            # The first members are too few to say that all JSON and CSV is plain text, as in a folder.
            return cls(None, is_tree=True, unread_formats=selection.ALSO_PLAIN_TEXT)
        return cls(None, is_all_text={file.format for file in content} == {"text"})

    def apply(self, file: SourceFile) -> tuple[SourceFile, str | None]:
        """Return the member as it is to be read, or the reason why it is not."""
        if not self.pages or file.format == "archive":
            return file, self._reason_against(file)
        if crawls.is_named_as(self.pages, file):
            return replace(file, format=self.pages), None
        return file, IGNORED if crawls.is_left_by_a_crawler(file) else _reason_to_leave(file)

    def _reason_against(self, file: SourceFile) -> str | None:
        if file.format == "warc" and not self.forced_format:
            return _reason_to_leave(file)
        is_known = self.forced_format or self.is_all_text or selection.is_data(file)
        is_data = is_known and not selection.is_about_the_data(file)
        if (self.is_tree or is_data) and file.format not in self.unread_formats:
            return None
        return _reason_to_leave(file)


def _reason_to_leave(file: SourceFile) -> str:
    return UNREAD if file.entry.size and selection.may_hold_documents(file.name) else IGNORED


def _key(file: SourceFile) -> tuple[str, str]:
    folder, name = posixpath.split(file.name)
    return folder, name.partition(".")[0]
