"""The input files that an output's documents first came from, as its `run.json` describes them.

An output may be made from other outputs. Its index still names the original files, so its `run.json` repeats
what the earlier outputs knew of them. `inspect` and `verify` then find the text after those are removed.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields

from prep import storage
from prep.filenames import RUN
from prep.output.manifest import Json, Manifest, read_json
from prep.output.stored_recipe import store_recipe
from prep.recipe import Recipe

FROM_OUTPUT = "manifest"
"""The key of an input file that is another output's shard. It holds the sha256 of that one's manifest."""


@dataclass(frozen=True)
class InputFile:
    """An input file, as it was when the job ran."""

    name: str
    size: int
    version: str
    uri: str
    format: str
    limit: int | None
    exclude: tuple  # type: ignore[type-arg]
    """For an archive, the patterns of the members that were left out."""
    original: int | None = None
    """If its documents came by way of other outputs, its entry among the `originals`."""

    def __post_init__(self) -> None:
        if not all(isinstance(getattr(self, each.name), each.type) for each in fields(self)):  # type: ignore[arg-type]
            raise TypeError(self)


class InputFiles:
    """Where an output's input was stored. Only `run.json` says so, and no hash covers that file."""

    def __init__(self, output_uri: str, manifest: Manifest) -> None:
        run = read_json(storage.join(output_uri, RUN))
        described = manifest.input["files"], run.get("input_versions", ()), run.get("input_files", ())
        self._files: dict[tuple[str | None, str, str], InputFile] = {}
        with suppress(TypeError):  # If `run.json` is damaged, ignore it from the first bad entry on.
            for file, version, rest in zip(*described, strict=False):
                if FROM_OUTPUT in file:  # The index names its original files instead.
                    continue
                key = file["source"], file["name"], file["split"]
                self._files[key] = InputFile(
                    file["name"],
                    file["bytes"],
                    version,
                    **rest,
                    exclude=tuple(map(str, file.get("exclude", ()))),
                )
        self.originals = _originals_in(run)
        with suppress(KeyError, TypeError):
            for number, original in enumerate(self.originals):
                for file in original["files"]:
                    about = {key: file[key] for key in ("name", "version", "uri", "format", "limit")}
                    exclude = tuple(map(str, file.get("exclude", ())))
                    found = InputFile(**about, size=file["bytes"], exclude=exclude, original=number)
                    self._files[original["source"], found.name, "train"] = found

    def of_source(self, source: str | None) -> list[tuple[str, InputFile]]:
        """Return each file with its split, in order."""
        return [(split, file) for (name, _, split), file in self._files.items() if name == source]

    def find(self, source: str | None, name: str, split: str) -> InputFile | None:
        # A validation input may use the same names as the main one.
        found = self._files.get((source, name, split)) or self._files.get((source, name, "train"))
        if not found and (folder := name.rpartition("/")[0]):
            return self.find(source, folder, split)  # A member's name begins with its archive's.
        return found


def originals_of(
    uri: str, manifest: Manifest, source: str | None, prefixes: Mapping[str | None, str], is_decoded: bool
) -> Iterator[Json]:
    """Describe an output's original input, for a job that reads the output as its source of this name."""
    run = read_json(storage.join(uri, RUN))
    described = zip(
        manifest.input["files"], _listed(run, "input_versions"), _listed(run, "input_files"), strict=False
    )
    files = [
        file | {"version": version} | rest for file, version, rest in described if isinstance(rest, dict)
    ]
    own = [
        {
            "source": name,
            "recipe": store_recipe(Recipe(settings, tokenizer=manifest.recipe.tokenizer)),
            "commits": manifest.input["commits"],
            "is_decoded": settings.decode,
            "files": [file for file in files if file["source"] == name and FROM_OUTPUT not in file],
        }
        for name, settings in (manifest.recipe.sources or {None: manifest.recipe.source}).items()
    ]
    for original in (*own, *_originals_in(run)):
        if original["files"] and original["source"] in prefixes:
            # Documents may move to another split, so a name that both splits use no longer tells the file.
            uses = Counter(file["name"] for file in original["files"])
            renamed = [
                file | {"name": prefixes[original["source"]] + file["name"], "split": "train"}
                for file in original["files"]
                if uses[file["name"]] == 1
            ]
            yield original | {
                "source": source,
                "is_decoded": is_decoded or original["is_decoded"],
                "files": renamed,
            }


def _originals_in(run: Json) -> list[Json]:
    """No hash covers `run.json`. If an entry is damaged, ignore them all."""
    originals = _listed(run, "originals")
    try:
        keys = {"source", "recipe", "commits", "is_decoded"}
        is_sound = all(
            keys <= each.keys() and all(isinstance(file["name"], str) for file in each["files"])
            for each in originals
        )
    except (AttributeError, KeyError, TypeError):
        return []
    return originals if is_sound else []


def _listed(run: Json, key: str) -> list[Json]:
    return found if isinstance(found := run.get(key), list) else []
