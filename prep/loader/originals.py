"""Where the documents of an output first came from, if it was made from other outputs.

Its index names the original files, so its `run.json` repeats what the earlier outputs knew of them. Then
`inspect` and `verify` still find the text after those outputs have been removed.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from prep import storage
from prep.filenames import RUN
from prep.output.manifest import Json, Manifest, read_json
from prep.output.stored_recipe import store_recipe
from prep.recipe import Recipe

FROM_OUTPUT = "manifest"
"""The key of an input file that is another output's shard. It holds the sha256 of that one's manifest."""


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
    for original in (*own, *originals_in(run)):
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


def originals_in(run: Json) -> list[Json]:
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
