"""Bounded retries for web servers that are busy, limit our rate or drop the connection."""

import logging
import random
from collections.abc import Callable
from typing import TypeVar

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers

from prep.errors import JobError
from prep.threads import pause

ATTEMPTS = 7
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 330
"""The Hub's rate limits reset every five minutes."""
PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})

Result = TypeVar("Result")
log = logging.getLogger(__name__)


def with_retries(request: Callable[[], Result], what: str) -> Result:
    """Call until it works. A lasting refusal passes through; running out of attempts is a `JobError`."""
    attempt = 1
    while True:
        try:
            return request()
        except httpx2.HTTPError as error:
            response: httpx2.Response | None = getattr(error, "response", None)
            if response is not None and response.status_code not in PASSING_STATUSES:
                raise
            # Not the error's own text, which holds the address with its signature.
            cause = type(error).__name__ if response is None else f"HTTP {response.status_code}"
            if attempt == ATTEMPTS:
                raise JobError(f"{what} failed {ATTEMPTS} times, last with {cause}") from None
            # The jitter keeps a pool of workers from coming back all at once.
            wait = _asked_wait(response) + FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1)
            log.warning("%s failed with %s; trying again in %.0f s.", what, cause, wait)
            pause(wait)
            attempt += 1


def _asked_wait(response: httpx2.Response | None) -> float:
    if response is None:
        return 0
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return min(limit.reset_in_seconds, LONGEST_WAIT_SECONDS)
    after = response.headers.get("Retry-After", "")
    return min(int(after), LONGEST_WAIT_SECONDS) if after.isdecimal() else 0
