import itertools
import threading

import pytest

from prep.threads import chain_ahead, check_cancelled, map_ahead, pause


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_streams_are_chained_in_order(threads):
    def stream(count):
        return [None, 0, *range(count)]

    counts = [3, 0, 4000, 1, 7, 0, 2]
    chained = chain_ahead(stream, counts, threads)
    assert list(chained) == [result for count in counts for result in stream(count)]


def test_streams_run_at_once_and_an_error_waits_its_turn():
    has_failed = threading.Event()

    def stream(number):
        if number:
            has_failed.set()
            raise ValueError("second")
        yield has_failed.wait(60)

    chained = chain_ahead(stream, range(2), 2)
    assert next(chained) is True
    with pytest.raises(ValueError, match="second"):
        next(chained)


def test_closing_ends_endless_streams_and_begins_few():
    begun, ended = set(), set()

    def stream(number):
        begun.add(number)
        try:
            while True:
                check_cancelled()
                yield number
        finally:
            ended.add(number)

    chained = chain_ahead(stream, itertools.count(), 2)
    assert next(chained) == 0
    chained.close()
    assert begun == ended <= {0, 1, 2}


def test_closing_ends_a_pause_also_in_a_thread_that_a_stream_started():
    is_pausing, is_over = threading.Event(), threading.Event()

    def wait(seconds):
        is_pausing.set()
        pause(seconds)
        is_over.set()

    chained = chain_ahead(lambda seconds: map_ahead(wait, [seconds], 1) if seconds else [None], [0, 60], 2)
    next(chained)
    assert is_pausing.wait(60)
    chained.close()
    assert not is_over.is_set()
