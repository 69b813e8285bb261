"""Another job's output as input.

Shards of text are read like any other files. Token shards cannot be read a file at a time, so the output's
manifest stands for all of them.
"""

import logging
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from prep import storage
from prep.errors import UserError
from prep.filenames import CLAIM, MANIFEST
from prep.recipe import Source, SplitName
from prep.sources import selection
from prep.sources.files import OUTPUT_FORMAT, SourceFile
from prep.sources.paths import FolderListing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoundOutput:
    kind: Literal["tokens", "text", "unfinished"]
    shards: Mapping[str, SplitName] = field(default_factory=dict)
    """For text, the split of each shard by its name, in order."""


OutputFinder = Callable[[Sequence[storage.Entry]], set[str]]
"""Given a listing, returns the URIs in it that are some job's output or scratch, and so are not input."""
ShardFinder = Callable[[str], FoundOutput | None]
"""Given a folder, describes the output that it holds."""


@dataclass(frozen=True)
class OtherOutputs:
    """Finds the outputs that a path of the setting `key` asks for."""

    key: str
    source: Source
    find_shards: ShardFinder

    def named_by(self, file: storage.Entry) -> SourceFile | None:
        """If the file is the manifest of an output of tokens, return it as input."""
        folder, name = posixpath.split(file.uri)
        if name == MANIFEST and self.source.format in ("auto", OUTPUT_FORMAT):
            output = self.find_shards(folder)
            if output and output.kind == "tokens":
                return SourceFile(file, MANIFEST, OUTPUT_FORMAT)
        if self.source.format == OUTPUT_FORMAT:
            raise self._no_output_at(file.uri)
        return None

    def meant_by(self, listing: FolderListing, others: Sequence[SourceFile]) -> list[SourceFile]:
        """Return the shards of text or the manifests to read, if the path means outputs.

        `others` are the listing's files that could be read instead. A job may have written beside its own
        input, and then the folder still means that input.
        """
        has_manifest = not listing.is_glob and MANIFEST in listing.entries
        output = self.find_shards(listing.uri) if has_manifest else None
        if output and (shards := self._text_shards(output, listing)):
            return shards
        if self.source.format == OUTPUT_FORMAT:
            if manifests := self._manifests(listing):
                return manifests
            raise self._no_output_at(listing.uri)
        if others:
            self._warn_if_unread(listing, others)
            return []
        return self._manifests(listing) if output or listing.is_glob else []

    def has_tokens(self, listing: FolderListing) -> bool:
        return any(output.kind == "tokens" for _, output in self._within(listing))

    def _within(self, listing: FolderListing) -> Iterator[tuple[SourceFile, FoundOutput]]:
        """Yield each output with its manifest, or with its claim file if it is unfinished."""
        for name, entry in listing.entries.items():
            base = posixpath.basename(name)
            if base in (MANIFEST, CLAIM) and not selection.is_excluded(name, self.source.exclude):
                output = self.find_shards(posixpath.dirname(entry.uri))
                if output and base == (CLAIM if output.kind == "unfinished" else MANIFEST):
                    yield SourceFile(entry, name, OUTPUT_FORMAT), output

    def _text_shards(self, output: FoundOutput, listing: FolderListing) -> list[SourceFile]:
        """The shards keep their splits, unless `source.val_path` is set."""
        wanted = {"train"} if self.source.val_path else {"train", "val"}
        if self.key == "source.val_path" and "val" in output.shards.values():
            wanted = {"val"}
        return [
            replace(selection.source_file(listing.entries[name], name, self.source.format), split=split)
            for name, split in output.shards.items()
            if split in wanted and not selection.is_excluded(name, self.source.exclude)
        ]

    def _manifests(self, listing: FolderListing) -> list[SourceFile]:
        """Return those of the outputs of tokens. Raise if another output cannot be read with them."""
        outputs = list(self._within(listing))
        if not any(output.kind == "tokens" for _, output in outputs):
            return []
        faults = {
            "unfinished": "is unfinished. Run its job again",
            "text": "holds text, and the others hold tokens. Make each a source of a mixture",
        }
        for file, output in outputs:
            if output.kind in faults:
                raise UserError(
                    f"{self.key}: the output {posixpath.dirname(file.shown)} {faults[output.kind]}, "
                    "or leave it out with source.exclude."
                )
        return [file for file, _ in outputs]

    def _warn_if_unread(self, listing: FolderListing, others: Sequence[SourceFile]) -> None:
        """If all the input is within the folders of finished outputs, the user may have meant those."""
        manifests = (
            each.uri for name, each in listing.entries.items() if posixpath.basename(name) == MANIFEST
        )
        folders = tuple(uri.removesuffix(MANIFEST) for uri in manifests)
        if not all(file.entry.uri.startswith(folders) for file in others):
            return
        for file, output in self._within(listing):
            holds_first = others[0].entry.uri.startswith(file.entry.uri.removesuffix(MANIFEST))
            if output.kind == "tokens" and holds_first:
                log.warning(
                    "%s: %s holds a finished output, but also other files, such as %s. Only those are read. "
                    "To read the output's tokens instead, set source.format=%s.",
                    *(self.key, posixpath.dirname(file.shown), others[0].name, OUTPUT_FORMAT),
                )
                return

    def _no_output_at(self, uri: str) -> UserError:
        return UserError(
            f"{self.key}: {storage.shown(uri)} is not the folder of another job's finished token shards, "
            f"with their {MANIFEST}. Check the path; if a run was stopped, run it again. "
            "Or set another source.format."
        )
