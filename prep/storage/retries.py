"""Retries: one loop, with one policy for web servers and one for broken transfers to object storage."""

import functools
import logging
import random
import time
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from prep.errors import JobError
from prep.threads import pause

ATTEMPTS, FIRST_WAIT_SECONDS = 7, 0.5
BUSY_ATTEMPTS, LONGEST_BACKOFF_SECONDS = 20, 16
"""For a 503 from a web server. Common Crawl's gives many, and one request that gives up ends a job."""
TRANSFER_SECONDS, TRANSFER_ATTEMPTS = 180, 6
"""A transfer is given up once it has had both this long since its first failure, and this many attempts."""
TRANSFER_FIRST_WAIT_SECONDS, TRANSFER_LONGEST_WAIT_SECONDS = 0.2, 15
TRANSFER_QUIET_SECONDS = 10
"""A transfer that succeeds within this time is not worth a warning."""
LONGEST_WAIT_SECONDS = 330
"""The Hub's rate limits reset every five minutes."""
TEMPORARY_STATUSES = frozenset({408, 429, 500, 502, 503, 504, *range(520, 525)})
"""Cloudflare, in front of R2 and many web servers, answers 520 to 524 when the server behind it fails."""

Arguments = ParamSpec("Arguments")
Error = TypeVar("Error", bound=Exception)
Result = TypeVar("Result")
log = logging.getLogger(__name__)


class BrokenTransferError(JobError):
    """A failure that may pass. A streamed upload keeps no copy, so only the code that wrote it can retry."""


def _retry(work: Callable[[], Result], kind: type[Error], policy: Callable[[Error, int], float]) -> Result:
    """Call `work` until it succeeds. After a failure, `policy` returns the seconds to wait, or raises."""
    attempt = 1
    while True:
        try:
            return work()
        except kind as error:
            pause(policy(error, attempt))
        attempt += 1


def with_retries(request: Callable[[], Result], what: str, busy_attempts: int = ATTEMPTS) -> Result:
    """Retry a web request if the server is busy, limits our rate or drops the connection."""
    import httpx2  # Slow to import, and a local job does not need it.

    def policy(error: httpx2.HTTPError, attempt: int) -> float:
        response: httpx2.Response | None = getattr(error, "response", None)
        if response is not None and response.status_code not in TEMPORARY_STATUSES:
            raise error
        # The error's own text is not shown, because it holds the address with its signature.
        cause = type(error).__name__ if response is None else f"HTTP {response.status_code}"
        if attempt >= (busy_attempts if cause == "HTTP 503" else ATTEMPTS):
            raise JobError(f"{what} failed {attempt} times, last with {cause}") from None
        # The jitter keeps the workers from all retrying at once.
        wait: float = min(FIRST_WAIT_SECONDS * 2 ** (attempt - 1), LONGEST_BACKOFF_SECONDS)
        wait *= random.uniform(0.5, 1)
        if response is not None:
            wait += min(_requested_wait(response.headers), LONGEST_WAIT_SECONDS)
        log.warning("%s failed with %s; trying again in %.0f s.", what, cause, wait)
        return wait

    return _retry(request, httpx2.HTTPError, policy)


def _requested_wait(headers: Mapping[str, str]) -> int:
    from huggingface_hub.utils import parse_ratelimit_headers

    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else 0


def retry_broken_transfers(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that it runs again from its start if it raises `BrokenTransferError`."""

    @functools.wraps(work)
    def retried(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return _retry(lambda: work(*arguments, **keywords), BrokenTransferError, _transfer_policy())

    return retried


def _transfer_policy() -> Callable[[BrokenTransferError, int], float]:
    began = first_failure = time.monotonic()

    def policy(error: BrokenTransferError, attempt: int) -> float:
        nonlocal first_failure
        now = time.monotonic()
        if attempt == 1:
            first_failure = now
        if attempt >= TRANSFER_ATTEMPTS and now - first_failure >= TRANSFER_SECONDS:
            # Not the same kind of error, or a caller that retries would do all this again.
            raise JobError(f"{str(error).rstrip('.')}. Gave up after {now - began:.0f} s.") from None
        wait: float = min(TRANSFER_FIRST_WAIT_SECONDS * 2 ** (attempt - 1), TRANSFER_LONGEST_WAIT_SECONDS)
        level = logging.WARNING if now - began >= TRANSFER_QUIET_SECONDS else logging.DEBUG
        log.log(level, "%s. Trying again.", str(error).rstrip("."))
        return wait * random.uniform(0.5, 1)

    return policy
