"""How each family of code models marks a hole in a file, and lays out a repository."""

import posixpath
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

Family = Literal["starcoder", "qwen", "deepseek"]


@dataclass(frozen=True)
class Convention:
    tokens: tuple[str, str, str]
    """They come before the prefix, the suffix and the middle."""
    rate: float
    spm_rate: float
    repository_tokens: tuple[str, str] | None
    """They come before the repository's name and before each file. Without them, a comment names the file."""
    holes: Literal["many_files", "last_file", "any_file"]
    """Where a repository's document gets holes.

    many_files  Each file has an even chance. Its path is part of its prefix.
    last_file   The other files are the context of the last one. Its path comes before its prefix.
    any_file    One hole. The files before it belong to the prefix, and those after it to the suffix.
    """
    ends_lines: bool
    """Whether a line end follows the repository's name and each file."""


CONVENTIONS: dict[Family, Convention] = {
    "starcoder": Convention(
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        rate=0.5,
        spm_rate=0.5,
        repository_tokens=("<repo_name>", "<file_sep>"),
        holes="many_files",
        ends_lines=False,
    ),
    "qwen": Convention(
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        rate=0.5,  # Qwen has published none. This is the rate of most other models.
        spm_rate=0.0,
        repository_tokens=("<|repo_name|>", "<|file_sep|>"),
        holes="last_file",
        ends_lines=True,
    ),
    "deepseek": Convention(
        ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
        rate=0.5,
        spm_rate=0.0,
        repository_tokens=None,
        holes="any_file",
        ends_lines=True,
    ),
}
SHARE_OF_FILES_WITH_HOLES = 0.5
"""Under `many_files`, in a repository that is chosen."""
DEEPSEEK_V3_RATE = 0.1
_ONLY_SINCE_DEEPSEEK_V3 = "<｜place▁holder▁no▁0｜>"  # noqa: RUF001

_COMMENTS = {
    "//{}": "c h cc cpp cxx hh hpp cu cuh cs java kt kts scala groovy go rs swift dart zig js jsx mjs ts tsx "
    "php sol proto v sv scss less",
    "--{}": "sql lua hs elm vhd vhdl adb ads",
    ";{}": "lisp el clj scm rkt asm ll",
    "%{}": "tex erl",
    "/*{}*/": "css",
    "(*{}*)": "ml mli",
    "<!--{}-->": "html htm xml svg md vue",
}
_COMMENT_BY_SUFFIX = {f".{each}": comment for comment, listed in _COMMENTS.items() for each in listed.split()}


def find_family(vocabulary: Collection[str]) -> Family | None:
    """Prefer a family whose FIM tokens are there. Some vocabularies have only the tokens for repositories."""
    by_fim = (name for name, each in CONVENTIONS.items() if all(t in vocabulary for t in each.tokens))
    by_repository = (
        name
        for name, each in CONVENTIONS.items()
        if each.repository_tokens and all(token in vocabulary for token in each.repository_tokens)
    )
    return next(by_fim, None) or next(by_repository, None)


def convention_of(family: Family, vocabulary: Collection[str]) -> Convention:
    if family == "deepseek" and _ONLY_SINCE_DEEPSEEK_V3 in vocabulary:
        return replace(CONVENTIONS[family], rate=DEEPSEEK_V3_RATE)
    return CONVENTIONS[family]


def path_comment(path: str) -> str:
    """Return the path as a comment in the file's language."""
    return _COMMENT_BY_SUFFIX.get(posixpath.splitext(path)[1].lower(), "#{}").format(path)
