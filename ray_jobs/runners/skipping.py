"""Lets a running pool skip items.

Ray Data has all of a pool's tasks before it starts, and each costs the driver time even if it does nothing.
So the driver puts other items in place of those of the tasks that have not begun. It tells the workers
through the key-value store of Ray's head.
"""

import pickle
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from prep.runner import Result
from ray_jobs.runners.ray_internals import JobStore

TOPIC = "skips"


class SkipBoard:
    """The driver writes to it, and one pool's workers read it."""

    def __init__(self) -> None:
        self._pool, self._is_used = secrets.token_hex(8), False

    @classmethod
    def if_possible(cls) -> "SkipBoard | None":
        return cls() if JobStore.find(TOPIC) else None

    def skip_to(self, position: int) -> None:
        self._put("first", position)

    def first_wanted(self) -> int:
        return self._get("first") or 0

    def replace_task(self, number: int, items: object) -> None:
        self._put(number, items)

    def replacement(self, number: int) -> Any:
        return self._get(number)

    def close(self) -> None:
        if self._is_used:
            with suppress(RayError):  # The pool may be ending because the head is gone.
                _store().delete_all(f"{self._pool}/")

    def _put(self, key: object, value: object) -> None:
        self._is_used = True
        _until_answered(lambda: _store().put_bytes(f"{self._pool}/{key}", pickle.dumps(value)))

    def _get(self, key: object) -> Any:
        data = _until_answered(lambda: _store().get_bytes(f"{self._pool}/{key}"))
        return pickle.loads(data) if data else None


def _until_answered(request: Callable[[], Result]) -> Result:
    """A head that is silent for a while must not fail the job. If it stays so, Ray ends this process."""
    while True:
        with suppress(RayError):
            return request()
        time.sleep(1)


def _store() -> JobStore:
    store = JobStore.find(TOPIC)
    assert store
    return store
