"""Finds the columns of a data set of code by their usual names."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from prep.errors import UserError
from prep.recipe import Source, Template, TransformSettings
from prep.records import Column
from prep.sources import readers
from prep.sources.files import SourceFile
from prep.sources.readers.archive import first_members
from prep.sources.records import Request
from prep.sources.selection import ALSO_PLAIN_TEXT
from prep.transforms.code.fim import KIND, joins_repositories

TEXT_COLUMNS = ("text", "content", "code")
USUAL_COLUMNS = {
    "repository_column": (
        *("repo_name", "max_stars_repo_name", "repository_name", "repo", "repository", "repo_id"),
        *("metadata.repo_name", "meta.repo_name"),
    ),
    "path_column": (
        *("path", "max_stars_repo_path", "file_path", "filepath", "filename", "file_name"),
        *("metadata.path", "meta.path"),
    ),
}


def with_code_columns(source: Source, files: Sequence[SourceFile]) -> Source:
    """Fill in the columns that a source with `fim` leaves open, from its first file."""
    fim = next((each for each in source.transforms if each.kind == KIND), None)
    first = next((file for file in files if file.entry.size or file.dataset), None)
    if not fim or not first or first.format not in readers.READERS:
        return source
    if source.text_column == Source.text_column and source.template == Template():
        found = _first_present(TEXT_COLUMNS, first, source)
        if not found and first.format in ALSO_PLAIN_TEXT:
            raise _no_column(TEXT_COLUMNS, "source.text_column", first, source)
        source = replace(source, text_column=found or source.text_column)
    if not joins_repositories(fim):
        return source
    with _unpacked(first, source) as readable:
        is_plain_text = readable.format == "text"
    if is_plain_text:
        _check_folders(fim, files)
        return source
    options = dict(fim.options)
    for option, names in USUAL_COLUMNS.items():
        options[option] = options.get(option) or _first_present(names, first, source)
        if not options[option]:
            raise _no_column(names, f"{fim.key}.{option}", first, source)
    transforms = (replace(each, options=options) if each is fim else each for each in source.transforms)
    return replace(source, transforms=tuple(transforms))


def _first_present(names: Sequence[str], file: SourceFile, source: Source) -> str | None:
    """A reader's check fails for a missing column. Any other fault is reported later, by the full check."""
    with _unpacked(file, source) as readable:
        for name in names:
            with suppress(UserError):
                readers.check(readable, Request(source, (Column(name, "label"),)))
                return name
    return None


def _no_column(names: Sequence[str], setting: str, file: SourceFile, source: Source) -> UserError:
    with _unpacked(file, source) as readable:
        if readable.format != "csv":  # Its header is found by the name of the text column.
            readers.check(readable, Request(source, ()))  # Damage would be the true cause.
    return UserError(
        f"{file.shown} has none of the columns {', '.join(names)}. Set {setting}. Or, if it is a file in a "
        "checkout, set source.format=text."
    )


@contextmanager
def _unpacked(file: SourceFile, source: Source) -> Iterator[SourceFile]:
    """Give the file itself, or the first member of an archive."""
    if file.format != "archive":
        yield file
        return
    with file.explain_read_errors(), closing(first_members(file, source)) as members:  # type: ignore[type-var]
        yield next(members, file)


def _check_folders(fim: TransformSettings, files: Sequence[SourceFile]) -> None:
    """One checkout would otherwise be taken for a repository in each of its folders."""
    if any(map(fim.options.get, USUAL_COLUMNS)):
        raise UserError(f"{fim.key}: plain files have no columns. Remove repository_column and path_column.")
    if archive := next((file for file in files if file.format == "archive"), None):
        raise UserError(
            f"{fim.key}: it is not known which folders of {archive.shown} are repositories. Unpack it, and "
            "set source.path to the folder that holds a folder for each repository."
        )
    if loose := next((file for file in files if file.format == "text" and "/" not in file.name), None):
        raise UserError(
            f"{fim.key}: {loose.shown} is in no repository. Set source.path to one folder that holds a "
            "folder for each repository, or leave the file out with source.exclude."
        )
