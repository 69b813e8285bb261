"""Resolves finished outputs as a source: which splits are read, and what their original files are called."""

import hashlib
import logging
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from prep import storage
from prep.errors import UserError
from prep.filenames import MANIFEST, SAVED_TOKENIZER
from prep.fingerprint import fingerprint
from prep.layout.splits import SplitRule, split_rule
from prep.loader.documents import DocumentScan
from prep.loader.files import ListedFiles, shard_starts
from prep.loader.frames import FrameIds
from prep.loader.originals import FROM_OUTPUT, originals_of
from prep.loader.shard_sets import OutputShards, ShardSet, Vocabulary
from prep.output.manifest import Json, Manifest
from prep.output.stored_recipe import unknown_keys
from prep.recipe import SPLITS, Recipe, Source, SplitName
from prep.shape.packing import PACKERS
from prep.sources.files import OUTPUT_FORMAT, SourceFile
from prep.sources.selection import is_excluded

SPLIT_CHOICES: dict[str, SplitName | None] = {
    "train": "train",
    "val": "val",
    "validation": "val",
    "all": None,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceOutput:
    """A finished output that a job reads."""

    uri: str
    folder: str
    """Its path below the folder or pattern that names it, for `source.exclude`."""
    manifest: Manifest
    manifest_entry: storage.Entry
    role: SplitName
    """`val` if `source.val_path` names it."""
    versions: str
    """A hash of its files' times or ETags, so that the parts of a damaged shard do not outlive its repair."""

    @classmethod
    def open(cls, manifest_file: SourceFile) -> "SourceOutput":
        uri = posixpath.dirname(manifest_file.entry.uri)
        manifest = Manifest.load(uri)
        if manifest.recipe.train_tokenizer.only:
            raise UserError(
                f"source.path: {storage.shown(uri)} holds only a tokenizer. Give it as tokenizer.name."
            )
        ListedFiles(uri, manifest).token_format()
        if unknown := unknown_keys(manifest.stored_recipe, manifest.recipe):
            raise UserError(f"{storage.shown(uri)} uses the unknown setting {unknown[0]}. Upgrade shardmill.")
        found = {entry.uri: entry for entry in storage.list_files(uri)}
        entries = {file: found.get(storage.join(uri, file.name)) for file in manifest.files}
        if lost := [file.name for file, entry in entries.items() if not entry or entry.size != file.bytes]:
            raise UserError(
                f"{storage.shown(storage.join(uri, lost[0]))} is missing, or is not of the size that "
                f"{MANIFEST} gives. Copy that output again, or run its job again."
            )
        versions = fingerprint([entry.version for entry in entries.values() if entry])
        folder = posixpath.dirname(manifest_file.name)
        return cls(uri, folder, manifest, manifest_file.entry, manifest_file.split, versions)

    @property
    def shown(self) -> str:
        return storage.shown(self.uri)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.manifest.serialise()).hexdigest()

    @property
    def is_split_by_rows(self) -> bool:
        rule = split_rule(self.manifest.recipe.split)
        return rule.divides_rows and rule.makes_validation

    @cached_property
    def vocabulary(self) -> Vocabulary:
        about = self.manifest.tokenizer
        frame = FrameIds(tuple(about["before"]), tuple(about["after"]))
        return Vocabulary(self.read(SAVED_TOKENIZER), about["id_limit"], frame)

    def read(self, name: str) -> bytes:
        return ListedFiles(self.uri, self.manifest)[name].read_checked()


@dataclass(frozen=True)
class TokenShards:
    """The shards of one source. Those of another tool get their `sets` once the tokenizer is known."""

    sets: Mapping[tuple[str, SplitName], ShardSet] = field(default_factory=dict)
    """By the name and the split of each input file."""
    outputs: Sequence[SourceOutput] = ()
    originals: Sequence[Json] = ()
    """For `run.json`."""
    may_hold_blanks: bool = False

    @property
    def has_loss_masks(self) -> bool:
        return any(each.has_loss_masks for each in self.distinct_sets)

    @property
    def distinct_sets(self) -> list[ShardSet]:
        return list({id(each): each for each in self.sets.values()}.values())


def shards_of_outputs(
    outputs: Sequence[SourceOutput], name: str | None, source: Source, recipe: Recipe, rule: SplitRule
) -> tuple[list[SourceFile], TokenShards]:
    files: list[SourceFile] = []
    sets: dict[tuple[str, SplitName], ShardSet] = {}
    originals: list[Json] = []
    for number, (output, prefixes) in enumerate(zip(outputs, _prefixes(outputs), strict=True), start=1):
        for split, home in _splits_to_read(output, source).items():
            shard_set, shards = _shard_set(output, split, prefixes, source.exclude)
            if shards and home == "val" and rule.makes_validation:
                raise UserError(
                    f"{output.shown} has validation, and split.mode={recipe.split.mode} would make it again. "
                    "To keep it, set split.mode=none. To split all documents anew, set source.split=all. To "
                    "leave it out, name its shards in source.exclude."
                )
            for shard, entry in shards.items():
                files.append(
                    SourceFile(
                        entry, f"{number}/{shard}" if outputs[1:] else shard, OUTPUT_FORMAT, split=home
                    )
                )
                sets[files[-1].name, home] = shard_set
        _warn_of_what_changes(output, source, may_leak=rule.makes_validation and recipe.dedup.mode == "none")
        originals += originals_of(output.uri, output.manifest, name, prefixes, source.decode)
    if not any(file.split == "train" for file in files):
        raise UserError(f"{outputs[-1].shown} has no shards to read. Check source.split and source.exclude.")
    recipes = (output.manifest.recipe for output in outputs)
    kept_blanks = any(
        not each.filter.drop_blank for its in recipes for each in [*its.sources.values()] or [its.source]
    )
    files.sort(key=lambda file: SPLITS.index(file.split))
    return files, TokenShards(sets, outputs, originals, kept_blanks)


def _splits_to_read(output: SourceOutput, source: Source) -> dict[SplitName | None, SplitName]:
    """Map the output's splits to this job's. As with an output of text, they stay as they are by default."""
    if source.split not in SPLIT_CHOICES:
        raise UserError(
            f"source.split={source.split} is not a split of an output. Set it to train, val or all."
        )
    if output.role == "val":
        return {"val" if output.manifest.shards("val") else "train": "val"}
    if source.split == "train" and not source.val_path:
        return {"val": "val", "train": "train"}
    return {SPLIT_CHOICES[source.split]: "train"}


def _shard_set(
    output: SourceOutput, split: SplitName | None, prefixes: Mapping[str | None, str], exclude: Sequence[str]
) -> tuple[OutputShards, dict[str, storage.Entry]]:
    """Also return the shards that are not excluded, by name."""
    manifest = replace(output.manifest, input={})  # Workers get it, and its list of files can be long.
    is_scattered = output.is_split_by_rows or PACKERS[manifest.recipe.pack.mode].leaves_room
    scan = DocumentScan(output.uri, manifest, split, is_scattered)
    shards = [shard for each in SPLITS if split in (None, each) for shard in manifest.shards(each)]
    starts, uris = shard_starts(shards).tolist(), [storage.join(output.uri, shard.name) for shard in shards]
    entries = {
        shard.name: storage.Entry(uri, shard.bytes, output.sha256, pinned=True)
        for shard, uri in zip(shards, uris, strict=True)
        if not is_excluded(posixpath.join(output.folder, shard.name), exclude)
    }
    if scan.goes_by_number and 0 < len(entries) < len(shards):
        raise UserError(
            f"source.exclude leaves out some shards of {output.shown}, whose documents are gathered from all "
            "of them. Remove it, and set budget.tokens to read less."
        )
    if entries:
        scan.prepare()
    shard_set = OutputShards(
        scan,
        output.vocabulary,
        manifest.text_bytes / max(1, manifest.text_tokens()),
        (output.sha256, output.versions, split, list(prefixes.values())),
        output.manifest_entry,
        {uri: range(starts[at], starts[at + 1]) for at, uri in enumerate(uris)},
        prefixes,
    )
    return shard_set, entries


def _prefixes(outputs: Sequence[SourceOutput]) -> list[dict[str | None, str]]:
    """Original files keep their names, unless two could share one. Then each name gets a folder."""
    distinct = {output.sha256: output for output in outputs}
    files = [(sha256, file) for sha256, output in distinct.items() for file in output.manifest.input["files"]]
    uses = Counter(name for *_, name in {(sha256, file["source"], file["name"]) for sha256, file in files})
    may_clash = max(uses.values(), default=0) > 1 or any(FROM_OUTPUT in file for _, file in files)
    numbers = {sha256: f"{number}/" for number, sha256 in enumerate(distinct, start=1) if len(distinct) > 1}
    return [
        {
            name: numbers.get(output.sha256, "") + (f"{name}/" if name else "") if may_clash else ""
            for name in output.manifest.source_names
        }
        for output in outputs
    ]


def _warn_of_what_changes(output: SourceOutput, source: Source, may_leak: bool) -> None:
    if source.split == "all":
        return
    if output.is_split_by_rows:
        log.warning(
            "%s was split by rows, so many documents lie partly in each split. Those are dropped, as "
            "cut_document. To join them again, set source.split=all.",
            output.shown,
        )
    if may_leak and any(each["repeated_tokens"] for each in output.manifest.sources.values()):
        log.warning(
            "%s repeats documents, so validation may get one that train has too. To read each just once, set "
            "source.split=all.",
            output.shown,
        )
