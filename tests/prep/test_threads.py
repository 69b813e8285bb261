import itertools
import threading

import pytest

from prep.threads import chain_ahead, check_cancelled, map_ahead, pause, read_ahead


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


def test_reading_ahead_stops_at_its_weight_and_ends_with_the_caller():
    made, is_full = [], threading.Event()

    def items():
        for number in itertools.count():
            made.append(number)
            if number == 3:
                is_full.set()
            yield number

    threads = threading.active_count()
    ahead = read_ahead(items(), lambda _: 3, 10)
    assert next(ahead) == 0
    assert is_full.wait(60)
    ahead.close()
    assert made == [0, 1, 2, 3]
    assert threading.active_count() <= threads


def test_reading_ahead_gives_every_item_before_the_error():
    def items():
        yield from [None, *range(500)]
        raise ValueError("cut off")

    ahead = read_ahead(items(), lambda item: item or 0, 100)
    assert list(itertools.islice(ahead, 501)) == [None, *range(500)]
    with pytest.raises(ValueError, match="cut off"):
        next(ahead)
