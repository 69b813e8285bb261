"""Resolves a source that is token shards: finished outputs, or the files of another tool."""

import hashlib
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from prep import storage
from prep.errors import UserError
from prep.filenames import CANONICAL_MASK, MANIFEST, SAVED_TOKENIZER, UNIGRAM_COUNTS
from prep.fingerprint import fingerprint
from prep.formats import text_format
from prep.formats.foreign import FOREIGN_FORMATS
from prep.layout.splits import SplitRule, split_rule
from prep.loader.documents import DocumentScan
from prep.loader.files import ListedFiles, shard_starts
from prep.loader.frames import FrameIds
from prep.loader.originals import FROM_OUTPUT, originals_of
from prep.loader.shard_sets import OutputShards, ShardSet, Vocabulary
from prep.output.manifest import Json, Manifest
from prep.output.stored_recipe import unknown_keys
from prep.recipe import SPLITS, Normalize, Recipe, Source, SplitName, Template
from prep.shape.packing import PACKERS
from prep.sources.files import OUTPUT_FORMAT, SourceFile
from prep.sources.pin import Input
from prep.sources.records import Request
from prep.sources.selection import is_excluded

STORED_COLUMNS = ("text", "id", "source")
"""All that token shards know of a document. `source` is its name in the mixture that made them."""
SPLIT_CHOICES: dict[str, SplitName | None] = {
    "train": "train",
    "val": "val",
    "validation": "val",
    "all": None,
}
_IS_VALIDATION = re.compile(r"(?<![a-z])val(id(ation)?)?(?![a-z])", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EarlierOutput:
    """A finished output that a job reads."""

    uri: str
    manifest: Manifest
    manifest_entry: storage.Entry
    role: SplitName
    """`val` if `source.val_path` names it."""
    versions: str
    """A hash of its files' times or ETags, so that the parts of a damaged shard do not outlive its repair."""

    @classmethod
    def open(cls, manifest_file: SourceFile) -> "EarlierOutput":
        uri = posixpath.dirname(manifest_file.entry.uri)
        manifest = Manifest.load(uri)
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
        return cls(uri, manifest, manifest_file.entry, manifest_file.split, versions)

    @property
    def shown(self) -> str:
        return storage.shown(self.uri)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.manifest.serialise()).hexdigest()

    @property
    def source_names(self) -> list[str | None]:
        return [*self.manifest.sources] or [None]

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
        file = ListedFiles(self.uri, self.manifest)[name]
        if hashlib.sha256(data := bytes(storage.read(file.uri))).hexdigest() != file.record.sha256:
            raise file.damaged("it has been changed")
        return data


@dataclass(frozen=True)
class TokenShards:
    """The shards of one source. Those of another tool get their `sets` once the tokenizer is known."""

    sets: Mapping[tuple[str, SplitName], ShardSet] = field(default_factory=dict)
    """By the name and the split of each input file."""
    outputs: Sequence[EarlierOutput] = ()
    originals: Sequence[Json] = ()
    """For `run.json`."""
    may_hold_blanks: bool = False

    @property
    def distinct_sets(self) -> list[ShardSet]:
        return list({id(each): each for each in self.sets.values()}.values())


def shards_among(
    pinned: Input, name: str | None, request: Request, recipe: Recipe, rule: SplitRule
) -> tuple[Input, TokenShards | None]:
    """If the input is token shards, return it with those as its files."""
    source = request.source
    manifests = [file for file in pinned.files if file.format == OUTPUT_FORMAT]
    if source.tokenizer and (manifests or source.format not in FOREIGN_FORMATS):
        raise UserError("source.tokenizer is only for shards that another tool wrote. Remove it.")
    if manifests:
        if other := next((file for file in pinned.files if file.format != OUTPUT_FORMAT), None):
            raise UserError(
                f"source.path names both token shards and text, such as {other.shown}. Make each a source of "
                "a mixture, or tokenize the text first and then name both outputs."
            )
        files, shards = _outputs_files(list(map(EarlierOutput.open, manifests)), name, source, recipe, rule)
    elif source.format in FOREIGN_FORMATS:
        files, shards = _foreign_files(pinned.files, source), TokenShards()
    else:
        return pinned, None
    if conflict := next(_conflicts(request, recipe), None):
        raise UserError(conflict)
    return replace(pinned, files=tuple(files)), shards


def _conflicts(request: Request, recipe: Recipe) -> Iterator[str]:
    source = request.source
    needing_text = {
        f"output.format={recipe.output.format}": bool(text_format(recipe.output)),
        "source.transforms": bool(source.transforms),
        "source.template": source.template != Template(),
        "source.normalize": source.normalize != Normalize(),
    }
    if not source.decode and (key := next((key for key in needing_text if needing_text[key]), None)):
        yield f"source.path holds tokens, and {key} needs text. Set source.decode=true to decode them first."
    if not recipe.tokenizer.name:
        yield (
            "tokenizer.name=null trains a tokenizer on text, and source.path holds tokens. Name a tokenizer, "
            "or first make text of them with source.decode=true and output.format=text_jsonl."
        )
    for column in request.columns:
        is_stored = column.name in STORED_COLUMNS and column.kind != "number"
        is_id = column.setting == "source.id_column"
        if (
            column.required
            and column.kind not in ("text", "record")
            and (column.name != "id" if is_id else not is_stored)
        ):
            yield (
                f"{column.setting} needs the column {column.name!r}, but token shards keep only a document's "
                f"text, id and source. Set {column.setting}=null, and use it in the job that reads the text."
            )


def _foreign_files(found: Sequence[SourceFile], source: Source) -> list[SourceFile]:
    format_, files = FOREIGN_FORMATS[source.format], []
    for split in SPLITS:
        named = [file for file in found if file.split == split]
        shards = [file for file in named if file.stem.endswith(format_.suffix)]
        shards = [
            file for file in shards if posixpath.basename(file.name) not in (UNIGRAM_COUNTS, CANONICAL_MASK)
        ]
        if not shards and len(named) > 1 and len({posixpath.splitext(file.name)[1] for file in named}) > 1:
            raise UserError(
                f"source.format={source.format} reads {format_.suffix} files, and there are none beside "
                f"{named[0].shown}. Check source.format, or name just the shards with a pattern."
            )
        if others := [file for file in named if shards and not _belongs(file, source.format)]:
            log.warning(
                "%s is not read, since source.format=%s takes %s files.",
                others[0].shown,
                source.format,
                format_.suffix,
            )
        files += shards or named
    if packed := next((file for file in files if file.compression or file.format != source.format), None):
        raise UserError(
            f"{packed.shown} is compressed, and token shards are read in ranges. Unpack it first."
        )
    train = [file.name for file in files if file.split == "train"]
    if 0 < len(held_out := list(filter(_IS_VALIDATION.search, train))) < len(train):
        log.warning(
            "%s seems to be validation, but source.path makes it part of train. Name the train shards with a "
            "pattern, and those of validation in source.val_path.",
            held_out[0],
        )
    return files


def _belongs(file: SourceFile, format_name: str) -> bool:
    """Whether it is a shard of the format, or else is unlikely to hold tokens at all."""
    suffixes = {each.suffix for each in FOREIGN_FORMATS.values()} - {FOREIGN_FORMATS[format_name].suffix}
    return not file.stem.endswith(tuple(suffixes))


def _outputs_files(
    outputs: Sequence[EarlierOutput], name: str | None, source: Source, recipe: Recipe, rule: SplitRule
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


def _splits_to_read(output: EarlierOutput, source: Source) -> dict[SplitName | None, SplitName]:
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
    output: EarlierOutput, split: SplitName | None, prefixes: Mapping[str | None, str], exclude: Sequence[str]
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
        if not is_excluded(shard.name, exclude)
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


def _prefixes(outputs: Sequence[EarlierOutput]) -> list[dict[str | None, str]]:
    """Original files keep their names, unless two could share one. Then each name gets a folder."""
    distinct = {output.sha256: output for output in outputs}
    files = [(sha256, file) for sha256, output in distinct.items() for file in output.manifest.input["files"]]
    uses = Counter(name for *_, name in {(sha256, file["source"], file["name"]) for sha256, file in files})
    may_clash = max(uses.values(), default=0) > 1 or any(FROM_OUTPUT in file for _, file in files)
    numbers = {sha256: f"{number}/" for number, sha256 in enumerate(distinct, start=1) if len(distinct) > 1}
    return [
        {
            name: numbers.get(output.sha256, "") + (f"{name}/" if name else "") if may_clash else ""
            for name in output.source_names
        }
        for output in outputs
    ]


def _warn_of_what_changes(output: EarlierOutput, source: Source, may_leak: bool) -> None:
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
