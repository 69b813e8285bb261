"""Hub data sets: one commit is pinned and its files are listed once, so that workers only fetch ranges."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from prep import storage
from prep.errors import UserError, did_you_mean
from prep.recipe import Source
from prep.sources.files import SourceFile
from prep.sources.readers.dataset import explaining_loader
from prep.sources.selection import source_file
from prep.storage.hub import HubPath


def pin_paths(paths: Sequence[str], revision: str | None) -> tuple[list[str], dict[str, str]]:
    """Pin each `hf://` path to a commit. Return the paths, and the commit of each repository."""
    commits: dict[HubPath, str] = {}
    pinned = list(paths)
    for at, path in enumerate(paths):
        if storage.scheme_of(path) == "hf":
            named = HubPath.parse(path)
            repository = replace(named, revision=named.revision or revision, path="")
            if repository not in commits:
                commits[repository] = repository.commit()
            pinned[at] = replace(named, revision=commits[repository]).uri
    return pinned, {root.repository: commit for root, commit in commits.items()}


def dataset_files(source: Source, fallbacks: Sequence[str] = ()) -> tuple[list[SourceFile], dict[str, str]]:
    """Return the files of `source.dataset`'s config and split, and the commit that they belong to.

    With `fallbacks`, a missing split is replaced by the first of those that exists, or by the only one.
    """
    if not source.dataset or not HubPath.is_repository(source.dataset):
        raise UserError(
            f"source.dataset={source.dataset} is not a Hub name, OWNER/NAME. For files, set source.path."
        )
    root = HubPath("dataset", source.dataset, source.revision)
    root = replace(root, revision=root.commit())
    # Anyone may list a gated repository, so check access now rather than fail in a worker.
    root.ask(lambda api: api.auth_check(root.repository, repo_type="dataset"))
    with explaining_loader(root.uri), _without_bars():
        builder = root.ask(lambda _: _builder(root, source.config))
    splits = {str(split): uris for split, uris in builder.config.data_files.items()}
    if fallbacks and source.split not in splits:
        usable = [name for name in fallbacks if name in splits] or (list(splits) if len(splits) == 1 else [])
        source = replace(source, split=usable[0]) if usable else source
    if source.split not in splits:
        raise UserError(
            f"source.split: {source.dataset} has no split {source.split!r}, only {', '.join(splits)}."
            f"{did_you_mean(source.split, splits)}"
        )
    if not (files := _plain_files(root, builder, splits[source.split])):
        with explaining_loader(root.uri), _without_bars():
            files = root.ask(lambda _: _shards(root, builder, source))
    return files, {root.repository: str(root.revision)}


@contextmanager
def _without_bars() -> Iterator[None]:
    import datasets  # Takes seconds to import.

    were_off = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if not were_off:
            datasets.enable_progress_bars()


def _builder(root: HubPath, config: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset_builder(root.repository, config, revision=root.revision)
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        raise UserError(f"{root.repository} cannot be opened; check source.config. {error}") from None


def _plain_files(root: HubPath, builder: Any, uris: Sequence[str]) -> list[SourceFile]:
    """Return the files if our own readers give the same records as `datasets`. Otherwise return none."""
    if any(getattr(builder.config, option, None) for option in ("field", "columns", "filters")):
        return []
    if not all(uri.startswith(f"{root.uri}/") for uri in uris):
        return []
    names = [HubPath.parse(uri).path for uri in uris]
    entries = {entry.uri: entry for entry in root.entries(names)}
    files = [source_file(entries[uri], name, "auto") for uri, name in zip(uris, names, strict=True)]
    # A .json file is left to `datasets`, since it may hold a table or a nested object.
    ours = {"parquet": "parquet", "json": "jsonl"}.get(builder.name)
    return files if all(file.format == ours for file in files) else []


def _shards(root: HubPath, builder: Any, source: Source) -> list[SourceFile]:
    dataset = builder.as_streaming_dataset(split=source.split)
    count = dataset.num_shards
    version = f"{root.revision}/{builder.config.name}"
    return [
        SourceFile(
            storage.Entry(f"{root.uri}#{number}", 0, version, pinned=True),
            f"{source.split}-shard-{number}",
            "datasets",
            dataset=pickle.dumps(dataset.shard(count, number)),
        )
        for number in range(count)
    ]
