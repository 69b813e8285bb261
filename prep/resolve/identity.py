"""What makes two jobs the same job, and how to tell a user where they differ."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from prep.filenames import COPY_NAMES, MANIFEST, RUN
from prep.fingerprint import fingerprint
from prep.loader.originals import FROM_OUTPUT
from prep.numerals import plural
from prep.output.manifest import Json, Manifest
from prep.output.stored_recipe import NOT_SET, changed_settings, store_recipe
from prep.recipe import Recipe
from prep.resolve.sources import ResolvedSource
from prep.shape.earlier import UsedOutput
from prep.sources.files import OUTPUT_FORMAT
from prep.tokenizer.spec import TokenizerSpec

MOST_DIFFERENCES_SHOWN = 6


@dataclass(frozen=True)
class Identity:
    """The first three fields go into the manifest, so they hold no path and no time."""

    recipe: Json
    input: Json
    tokenizer: Json
    versions: list[str]
    """The modification time or ETag of each input file. They go into `run.json`."""
    tokenizer_files: dict[str, str]
    """The sha256 of each. Its config file matters too: it gives the pad token and the default row length."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        sources: Sequence[ResolvedSource],
        tokenizer: TokenizerSpec,
        trained_on: str | None,
        earlier: Sequence[UsedOutput],
    ) -> "Identity":
        pinned = {source.name: source.settings for source in sources}
        mixture = tuple(replace(each, source=pinned[each.name]) for each in recipe.mixture)
        shared = replace(recipe.source, transforms=())  # Each source of a mixture has its own, pinned copy.
        stored = store_recipe(replace(recipe, source=pinned.get(None, shared), mixture=mixture))
        files = [
            {"name": file.name, "split": file.split, "bytes": file.entry.size, "source": source.name}
            | ({"exclude": list(file.exclude)} if file.exclude else {})
            | ({FROM_OUTPUT: file.entry.version} if file.format == OUTPUT_FORMAT else {})
            for source in sources
            for file in source.input.files
        ]
        commits = {
            name: commit for source in sources for name, commit in (source.input.commits or {}).items()
        }
        about_tokenizer = {
            "name": tokenizer.name,
            "sha256": tokenizer.definition.sha256,
            "id_limit": tokenizer.id_limit,
            "before": list(tokenizer.before),
            "after": list(tokenizer.after),
            "trained_on": trained_on,
        }
        versions = [file.entry.version for source in sources for file in source.input.files]
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in tokenizer.files.items()}
        if recipe.train_tokenizer.kind == "bpe":  # It is not trained yet. The recipe and the input decide it.
            about_tokenizer["sha256"], hashes = None, {}
        after = {"after": [each.identity for each in earlier]} if earlier else {}
        return cls(
            stored, {"commits": commits or None, "files": files, **after}, about_tokenizer, versions, hashes
        )

    @property
    def fingerprint(self) -> str:
        return fingerprint(self)

    def differences(self, manifest: Manifest, versions: list[str] | None, strict: bool) -> list[str]:
        """Say how a finished output's job differs from this one. A new Hub commit alone does not count.

        What cannot be compared is a difference only if `strict`: the first release stored no hash of a
        function's imports, and the inputs' versions are lost with `run.json`.
        """
        if fault := manifest.damage():
            return [f"its {MANIFEST} is damaged: {fault}"]
        if strict and versions is None:
            return [f"its {RUN} is missing or damaged"]
        settings = (
            _describe_change(key, old, new)
            for key, old, new in changed_settings(manifest.stored_recipe, self.recipe)
            if strict or not (key.endswith(".function_imports") and old == NOT_SET)
        )
        found = list(
            islice(chain(settings, self._changed_inputs(manifest, versions)), MOST_DIFFERENCES_SHOWN + 1)
        )
        return found if len(found) <= MOST_DIFFERENCES_SHOWN else [*found[:-1], "and more"]

    def _changed_inputs(self, manifest: Manifest, versions: list[str] | None) -> Iterator[str]:
        compared = ("sha256", "before", "after") if self.tokenizer["sha256"] else ()
        if any(manifest.tokenizer[key] != self.tokenizer[key] for key in compared):
            yield f"the tokenizer was {_describe(manifest.tokenizer)}, and is {_describe(self.tokenizer)}"
        else:
            for stored in manifest.files:
                if self.tokenizer_files.get(stored.name, stored.sha256) != stored.sha256:
                    yield f"{stored.name} has changed"
        yield from _changed_outputs(manifest.input.get("after", []), self.input.get("after", []))
        then, now = manifest.input["files"], self.input["files"]
        if then != now:
            yield from list(_changed_files(then, now)) or ["the input files are in another order"]
        elif versions:
            for file, old, new in zip(now, versions, self.versions, strict=False):
                # Each run copies Python's data anew, and the copy's name is its hash.
                if old != new and not re.fullmatch(COPY_NAMES, file["name"]):
                    yield f"the input {file['name']} has been modified, or copied anew"


def _describe_change(key: str, old: str, new: str) -> str:
    if transform := re.fullmatch(r"(.+\.transforms\.[^.]+)\.code", key):
        return f"{transform[1]} has changed: its code, or a value, file or library that it uses"
    return f"{key} was {old}, and is {new}"


def _changed_outputs(then: list[Json], now: list[Json]) -> Iterator[str]:
    if len(then) != len(now):
        yield f"after listed {plural(len(then), 'output')}, and lists {len(now)}"
        return
    for number, (old, new) in enumerate(zip(then, now, strict=True)):
        if old != new:
            yield f"after[{number}] is another output than it was, or has been made anew"


def _changed_files(then: list[Json], now: list[Json]) -> Iterator[str]:
    old, new = (
        {"/".join(filter(None, [file["source"], file["name"]])): file["bytes"] for file in files}
        for files in (then, now)
    )
    for name in old | new:
        if name not in old or name not in new:
            yield f"the input {name} is {'new' if name in new else 'gone'}"
        elif old[name] != new[name]:
            yield f"the input {name} had {old[name]:,} bytes, and has {new[name]:,}"
    if {file.get(FROM_OUTPUT) for file in then} - {file.get(FROM_OUTPUT) for file in now} - {None}:
        yield "an output that it read has been replaced by another"
    for before, after in zip(then, now, strict=False):
        if before["name"] == after["name"] and before.get("exclude") != after.get("exclude"):
            yield f"source.exclude was {before.get('exclude', [])} for the members of {before['name']}"


def _describe(tokenizer: Json) -> str:
    frame = f"{tokenizer['before']} before and {tokenizer['after']} after a document"
    return f"{tokenizer['name'] or 'your own'} (sha256 {tokenizer['sha256'][:8]}, {frame})"
