"""Doing work again whose transfer broke in a way that the storage client cannot mend."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prep.errors import JobError
from prep.threads import pause

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.2

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
log = logging.getLogger(__name__)


class BrokenTransferError(JobError):
    """An answer was cut off. A streamed upload keeps no copy, so only its writer can try again."""


def redone_if_broken(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(work)
    def redone(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for attempt in range(ATTEMPTS - 1):
            try:
                return work(*arguments, **keywords)
            except BrokenTransferError as error:
                log.debug("%s; trying again.", error)
                pause(FIRST_WAIT_SECONDS * 2**attempt)
        return work(*arguments, **keywords)

    return redone
