"""Gives a job the data that is already in Python. What is not in files yet is copied to scratch.

A copy is named by the hash of its bytes. So the same rows are the same job, which can resume or be found
done, and other rows are another job.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from prep import storage
from prep.errors import UserError
from prep.filenames import COPY_NAMES, copy_name
from prep.fingerprint import fingerprint
from prep.output.files import HashingSink
from prep.parts.scratch import Scratch
from prep.recipe import Execution, Recipe, Source
from prep.resolve.checks import check_recipe
from prep.resolve.sources import naming_source
from prep.sources.objects import chosen_split, files_of, with_json_columns, write_copy
from prep.transforms.chat.columns import names_to_read

Data = Mapping[str | None, object]
"""By the name of its source in a mixture, or None."""


@contextmanager
def copies_of(data: Data, execution: Execution) -> Iterator[str]:
    """Yield the folder for a job's copies, and empty it at the end. A stopped job resumes from them."""
    output_uri = storage.absolute(execution.output_uri)
    scratch = Scratch.locate(execution.scratch_uri, output_uri)
    folder = storage.join(scratch.uri, f"data-{fingerprint(output_uri)}")
    if not data:
        yield folder
        return
    storage.check_writable_scheme(folder)

    def listed() -> set[str]:
        return {entry.uri for entry in storage.list_files(folder)}

    def remove(uris: set[str]) -> None:
        storage.delete(sorted(uris))
        storage.remove_if_empty([folder, scratch.uri])

    earlier = listed()  # Another run may be using these.
    try:
        with naming_data(folder):
            yield folder
    except UserError:
        remove(listed() - earlier)
        raise
    if not execution.keep_scratch:
        remove(listed())


@contextmanager
def naming_data(folder: str) -> Iterator[None]:
    """In a message, name the data rather than a copy that the user has never seen."""
    try:
        yield
    except UserError as error:
        message, copies = re.subn(f"{re.escape(folder)}/{COPY_NAMES}", "source.data", str(error))
        if not copies:
            raise
        raise UserError(message).with_traceback(error.__traceback__) from error.__cause__


def with_data(recipe: Recipe, data: Data, folder: str) -> Recipe:
    def with_paths(find: Callable[[object, Source], list[str]]) -> Recipe:
        def changed(name: str | None, source: Source) -> Source:
            if name not in data:
                return source
            with naming_source(name):
                paths = find(chosen_split(data[name], source), source)
            return replace(source, path=tuple(paths), format="auto")

        mixture = tuple(replace(each, source=changed(each.name, each.source)) for each in recipe.mixture)
        return replace(recipe, source=changed(None, recipe.source), mixture=mixture)

    check_recipe(with_paths(lambda rows, source: [folder]))  # Before a copy, which may take long.
    return with_paths(lambda rows, source: files_of(rows) or [_copy(rows, source, folder)])


def _chat_columns(source: Source) -> set[str]:
    named = next(each.options.get("column") for each in source.transforms if each.kind == "chat") or ()
    named = named if isinstance(named, list | tuple) else [named]
    return {name.casefold() for name in (*map(str, named), *names_to_read(()))}


def _copy(rows: object, source: Source, folder: str) -> str:
    if source.is_chat:
        rows = with_json_columns(rows, _chat_columns(source))
    unnamed = storage.join(folder, secrets.token_hex(8))
    with ExitStack() as stack:
        with storage.explain_write_errors(folder, "output.uri or scratch.uri"):
            sink = stack.enter_context(storage.create(unnamed))
        write_copy(rows, source, hashing := HashingSink(sink.write))
    # An earlier copy stays as it is, since stored parts are tied to its modification time.
    if storage.stat(uri := storage.join(folder, copy_name(hashing.hash.hexdigest()))):
        storage.delete([unnamed])
    else:
        storage.move(unnamed, uri)
    return uri
