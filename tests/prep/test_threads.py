import itertools
import threading

import pytest

from prep.threads import Cancellation, chain_ahead


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_streams_are_chained_in_order(threads):
    def stream(count):
        return [None, 0, *range(count)]

    counts = [3, 0, 4000, 1, 7, 0, 2]
    chained = chain_ahead(stream, counts, threads, Cancellation())
    assert list(chained) == [result for count in counts for result in stream(count)]


def test_streams_run_at_once_and_an_error_waits_its_turn():
    has_failed = threading.Event()

    def stream(number):
        if number:
            has_failed.set()
            raise ValueError("second")
        yield has_failed.wait(60)

    chained = chain_ahead(stream, range(2), 2, Cancellation())
    assert next(chained) is True
    with pytest.raises(ValueError, match="second"):
        next(chained)


def test_closing_ends_endless_streams_and_begins_few():
    cancellation, begun, ended = Cancellation(), set(), set()

    def stream(number):
        begun.add(number)
        try:
            while True:
                cancellation.check()
                yield number
        finally:
            ended.add(number)

    chained = chain_ahead(stream, itertools.count(), 2, cancellation)
    assert next(chained) == 0
    chained.close()
    assert begun == ended <= {0, 1, 2}
