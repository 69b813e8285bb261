"""What every runner's pool must do when it is told to skip."""

import secrets
from contextlib import closing
from functools import partial

from prep.errors import UserError

ITEMS = 3000


def make_worker(folder):
    """It leaves a file for each item that it begins. The items after each hundred fail."""
    name = secrets.token_hex(8)

    def work(item):
        (folder / f"{item}").write_text(name)
        if item % 100 == 1:
            raise UserError(f"item {item} was not skipped")
        return [(item, "first"), (item, "second")]

    return work


def check_skipping(runner, folder, workers):
    items = list(range(ITEMS))
    pool = runner.pool(partial(make_worker, folder), items, may_stop_early=True, is_thread_safe=True)
    with closing(pool):
        assert [next(pool), pool.send(2), next(pool)] == [(0, "first"), (2, "first"), (2, "second")]
        assert [pool.send(at) for at in (1000, 2000)] == [(1000, "first"), (2000, "first")]
        assert pool.send(ITEMS - 20) == (ITEMS - 20, "first")
        assert list(pool) == [(item, each) for item in items[-20:] for each in ("first", "second")][1:]
    begun = [path.read_text() for path in folder.iterdir()]
    assert len(begun) < 60
    assert len(set(begun)) <= workers
