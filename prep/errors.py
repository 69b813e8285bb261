"""The errors that reach a user as a message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """The config or the input is wrong. The message names the cause and the remedy; the command exits 2."""


class JobError(Exception):
    """The job failed through no fault of its config or input; the command exits 1."""


class KernelFaultError(JobError):
    """The tokenizer's kernel has given wrong ids, so nothing that it has encoded can be trusted."""


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that suggests the nearest choice, with a space before it, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def refuse_first(conflicts: Iterator[str]) -> None:
    """Raise the first of these messages, if there is one. So a check may assume that earlier ones passed."""
    if conflict := next(conflicts, None):
        raise UserError(conflict)
