"""The names of shards. A name is relative to the output's folder, and may begin with subfolders."""

import logging
import posixpath
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from prep import filenames
from prep.errors import UserError
from prep.formats import FORMATS, format_of
from prep.formats.olmo import NAME_WITH_LOSS_MASKS
from prep.recipe import SPLITS, OutputSettings, Recipe, SplitName

_VISIBLE_NAME = re.compile(r"[^./\\\0][^/\\\0]*")
_FIXED_NAMES = (
    *(filenames.MANIFEST, filenames.RUN, filenames.REPORT, filenames.SKIPPED),
    *(filenames.UNIGRAM_COUNTS, filenames.CANONICAL_MASK, filenames.CONTAMINATION),
    *map(posixpath.dirname, (filenames.INDEX_PREFIX, filenames.SAVED_TOKENIZER)),
)
_RESERVED = re.compile("|".join([*map(re.escape, _FIXED_NAMES), r"tok\d+\.model"]), re.IGNORECASE)
"""What else an output's folder may hold. Some file systems ignore case."""
SOURCE = "{source}"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShardNames:
    output: OutputSettings
    sources: tuple[str, ...] = ()
    """The names of a mixture's sources."""

    @classmethod
    def of(cls, recipe: Recipe) -> "ShardNames":
        return cls(recipe.output, tuple(each.name for each in recipe.mixture))

    @property
    def val_files(self) -> dict[str, str]:
        """If each source has its own validation file, their names by source, in the order of those names."""
        names = {source: self._of_source(source).assign({"val": 1})["val"][0] for source in self._own_files}
        return dict(sorted(names.items(), key=lambda named: named[1]))

    @property
    def _own_files(self) -> tuple[str, ...]:
        return self.sources if SOURCE in (self.output.val_name or "") else ()

    def _of_source(self, source: str) -> "ShardNames":
        return ShardNames(replace(self.output, val_name=str(self.output.val_name).replace(SOURCE, source)))

    def _variants(self) -> list["ShardNames"]:
        """Return the names as each source's validation sees them."""
        return list(map(self._of_source, self._own_files)) or [self]

    def check(self) -> None:
        val_name = self.output.val_name
        if SOURCE in (val_name or "") and not self.sources:
            needs_mixture = f"{SOURCE} in output.val_name needs a mixture"
            if "/" in str(val_name):
                raise UserError(f"{needs_mixture}. For one source, leave it out.")
            log.warning("%s, so the file is named %s as it stands.", needs_mixture, val_name)
        for variant in self._variants():
            variant._check_patterns()
        if len({name.lower() for name in self.val_files.values()}) < len(self.val_files):
            raise UserError(
                f"With output.val_name={val_name}, two sources would have files whose names differ only in "
                "case, which some disks ignore. Rename one of the sources."
            )

    def _check_patterns(self) -> None:
        pattern, val_name = self.output.name, self.output.val_name
        tells_splits = _fields(pattern) - {"number"} == {"split"} or pattern == NAME_WITH_LOSS_MASKS
        if not tells_splits or "number" in _fields(posixpath.dirname(pattern)):
            raise UserError(
                f"output.name={pattern} must be a name that holds {{split}}, and may hold {{number}} after "
                "its last /. output.digits pads the number, and the format adds the extension."
            )
        self._check_path(f"output.name={pattern}", pattern, "train")
        if val_name is None:
            self._check_path(f"output.name={pattern}", pattern, "val")
            return
        self._check_path(f"output.val_name={val_name}", val_name, "val")
        if re.fullmatch(self._regex("train"), val_name):
            raise UserError(f"output.val_name={val_name} must be a name that no train shard could have.")
        if "/" in val_name and _fields(val_name):
            raise UserError(
                f"output.val_name={val_name} is used as it is. Write it without braces, but for {SOURCE}."
            )

    def _check_path(self, setting: str, text: str, split: SplitName) -> None:
        if not all(map(_VISIBLE_NAME.fullmatch, text.split("/"))):
            raise UserError(
                f"{setting} must be a path inside the output, such as train/part. "
                "No part of it may be empty, begin with a dot or hold a backslash."
            )
        path = PurePosixPath(self._name(split, "0") + self._suffix)
        top = path.parts[0]
        if _RESERVED.fullmatch(top) or (top.lower() == filenames.DROPPED and self.output.dropped != "none"):
            raise UserError(f"{setting} uses {top}, which the output needs for itself. Choose another name.")
        for folder in map(str, path.parents):
            if self.could_name(folder):
                raise UserError(f"{setting} has a folder named like a shard, {folder}. Choose another name.")

    def folders_of(self, split: SplitName) -> set[str]:
        """Return the subfolders that hold a split's shards. The output's own folder has an empty name."""
        return {posixpath.dirname(each._name(split, "0")) for each in self._variants()}

    def folders(self) -> set[str]:
        """Return the subfolders that shards can be in, without those that only lead to them."""
        return {folder for split in SPLITS for folder in self.folders_of(split)} - {""}

    def assign(self, counts: Mapping[SplitName, int]) -> dict[SplitName, list[str]]:
        """Name so many shards of each split, so that the names sort in order."""
        first = {"val": 0, "train": counts["val"] if self.output.numbering == "continuous" else 0}
        last = max(0, *(first[split] + count - 1 for split, count in counts.items()))
        digits = max(self.output.digits, len(str(last)))
        return {
            split: [self._name(split, f"{first[split] + at:0{digits}}") + self._suffix for at in range(count)]
            for split, count in counts.items()
        }

    def examples(self, has_validation: bool) -> dict[SplitName, list[str]]:
        """Return the names of the first shards."""
        names = self.assign({"val": int(has_validation), "train": 1})
        return names | {"val": list(self.val_files.values())} if has_validation and self.val_files else names

    def could_name(self, name: str) -> bool:
        """Whether a shard or a file beside it could have this name, however many there turn out to be."""
        format_, (folder, base) = FORMATS[self.output.format], posixpath.split(name)
        if format_.listing and base == format_.listing.name:
            return any(folder in self.folders_of(split) for split in SPLITS)
        suffixes = "|".join(map(re.escape, [self._suffix, *(each.suffix for each in format_.sidecars)]))
        patterns = [f"({self._regex('val')}|{self._regex('train')})({suffixes})"]
        shards = (each._name(split, "\0") + self._suffix for each in self._variants() for split in SPLITS)
        patterns += map(_as_regex, filter(None, map(format_.loss_mask_file, shards)))
        return any(re.fullmatch(pattern, name) for pattern in patterns)

    @property
    def _suffix(self) -> str:
        return format_of(self.output).suffix

    def _regex(self, split: SplitName) -> str:
        return "|".join(sorted({_as_regex(each._name(split, "\0")) for each in self._variants()}))

    def _name(self, split: SplitName, number: str) -> str:
        name = self._by_pattern(split, number)
        needs_own_folder = FORMATS[self.output.format].listing or self.output.name == NAME_WITH_LOSS_MASKS
        if split == "val" and needs_own_folder:
            folder, base = posixpath.split(name)
            if folder == posixpath.dirname(self._by_pattern("train", number)):
                return posixpath.join(folder, "val", base)
        return name

    def _by_pattern(self, split: SplitName, number: str) -> str:
        if split == "val" and self.output.val_name:
            return self.output.val_name
        pattern = self.output.name
        if self.output.shard_tokens and "number" not in _fields(pattern):
            pattern += "_{number}"
        word = FORMATS[self.output.format].val_word if split == "val" else split
        return pattern.format(split=word, number=number)


def _as_regex(name: str) -> str:
    """A null character in the name stands for any number."""
    return re.escape(name).replace("\0", r"\d+")


def _fields(pattern: str) -> set[str | None]:
    """Return the names that stand in braces, and None for any other use of a brace."""
    try:
        parsed = list(string.Formatter().parse(pattern))
    except ValueError:
        return {None}
    return {None if spec or conversion else name for _, name, spec, conversion in parsed if name is not None}
