"""A tokenizer library's failures, as messages for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from prep.errors import UserError


@contextmanager
def explaining_refusal(problem: str, remedy: str) -> Iterator[None]:
    """The libraries raise plain `Exception`, or panic. A panic is no `Exception`, and has no import."""
    try:
        yield
    except BaseException as error:
        is_refusal = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not is_refusal or isinstance(error, MemoryError):
            raise
        raise UserError(f"{problem}: {error}. {remedy}") from None
