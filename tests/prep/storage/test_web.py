"""Ranged reads, downloads and retries, against servers on this machine."""

import itertools
import random
import time
from unittest import mock

import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from prep import storage
from prep.errors import JobError, UserError
from prep.storage import ranged, retries
from tests.support.hub import Hub

DATA = random.Random(0).randbytes(3_000_000)
OFFSETS = st.integers(0, len(DATA))


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    hub.waits = []
    monkeypatch.setattr(time, "sleep", hub.waits.append)
    yield hub
    hub.close()


@given(st.lists(st.tuples(OFFSETS, st.integers(0, 200_000))), st.sets(OFFSETS, max_size=8))
def test_a_ranged_file_reads_as_a_file_does_whatever_it_expected(reads, bounds):
    expected = list(zip(sorted(bounds)[::2], sorted(bounds)[1::2], strict=False))
    file = ranged.RangedFile(lambda start, stop: DATA[start:stop], len(DATA), expected).buffered()
    for start, size in reads:
        file.seek(start)
        assert file.read(size) == DATA[start : start + size]


def test_expected_ranges_that_lie_close_take_one_request(hub):
    entry = storage.stat(hub.serve("a", DATA))
    ranges = [(1000, 90_000), (200_000, 300_000), (2_500_000, 2_600_000)]
    with storage.open_file(entry, ranges) as file:
        for start, stop in ranges:
            file.seek(start)
            assert b"".join(file.read(1000) for _ in range(start, stop, 1000)) == DATA[start:stop]
    assert len(hub.requests) == 1 + 2


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("status", [429, 503, None])
def test_a_passing_failure_is_tried_again(hub, ranges, status):
    entry = storage.stat(hub.serve("a", DATA, ranges=ranges))
    assert (entry.size, entry.seekable) == (len(DATA), ranges)
    hub.fail("/web/a", status, times=3)
    with storage.open_file(entry) as file:
        assert file.read(len(DATA) + 1) == DATA
    assert len(hub.waits) == 3
    assert hub.waits == sorted(hub.waits)


@pytest.mark.parametrize(("status", "attempts"), [(500, retries.ATTEMPTS), (503, retries.BUSY_ATTEMPTS)])
def test_retries_are_bounded_and_the_error_holds_no_signature(hub, status, attempts):
    url = hub.serve("a", DATA)
    hub.fail("/web/a", status, times=99)
    with pytest.raises(JobError, match=f"{url} failed {attempts} times, last with HTTP {status}$"):
        storage.read(f"{url}?signature=secret", 0, 9)
    assert len(hub.requests) == attempts


@pytest.mark.parametrize(
    ("status", "said"),
    [(403, "HTTP 403"), (202, "HTTP 202"), (300, "HTTP 300"), (206, "not report the size")],
)
def test_a_refusal_is_not_tried_again(hub, status, said):
    url = hub.serve("a", DATA)
    hub.fail("/web/a", status)
    with pytest.raises(UserError, match=said):
        storage.stat(url)
    assert storage.stat(f"{url}-missing") is None
    assert not hub.waits


@pytest.mark.parametrize("url", ["https://", "http://127.0.0.1:port/a", "http://[::1/a"])
def test_a_malformed_address_is_refused(url):
    with pytest.raises(UserError, match="is not a web address"):
        storage.stat(url)


def test_a_file_that_shrinks_is_named(hub):
    entry = storage.stat(hub.serve("a", DATA))
    url = hub.serve("a", DATA[:5])
    with pytest.raises(JobError, match=f"{url} has changed"), storage.open_file(entry) as file:
        file.read(9)


def test_a_rate_limit_is_waited_out(hub):
    url = hub.serve("a", DATA)
    hub.fail("/web/a", 429, reset_seconds=123)
    assert storage.read(url, 5, 9) == DATA[5:9]
    assert 123 < hub.waits[0] < 124


def test_the_hubs_offline_switch_does_not_stop_the_web(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for ranges in (True, False):
        with storage.open_file(storage.stat(hub.serve("a", DATA, ranges=ranges))) as file:
            assert file.read() == DATA


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("size", [0, 1, 10])
def test_a_read_is_a_slice_also_past_the_end(hub, ranges, size):
    url = hub.serve("a", DATA[:size], ranges=ranges)
    assert storage.stat(url).size == size
    for start, stop in itertools.product([0, 1, 9, 10, 11], [None, 0, 1, 10, 11]):
        assert storage.read(url, start, stop) == DATA[:size][start:stop]
    assert not hub.waits


@pytest.mark.parametrize("times", [1, 2, 3])
@pytest.mark.parametrize("headers", [{}, {"Content-Range": "bytes */0"}])
def test_a_stray_416_is_not_taken_for_the_end_of_the_file(hub, times, headers):
    url = hub.serve("a", DATA)
    hub.fail("/web/a", 416, times, headers=headers)
    entry = storage.stat(url)
    assert entry.size == len(DATA)
    hub.fail("/web/a", 416, times, headers=headers)
    assert storage.read(url) == DATA
    hub.fail("/web/a", 416, times, headers=headers)
    with storage.open_file(entry) as file:
        file.seek(5)
        assert file.read(4) == DATA[5:9]


def test_a_lasting_416_is_blamed_on_the_server(hub):
    url = hub.serve("a", DATA)
    hub.fail("/web/a", 416, times=99)
    with pytest.raises(JobError, match=r"failed 7 times, .* HTTP 416 .* The fault is the server's"):
        storage.read(url, 5, 9)


@pytest.mark.parametrize("sent", ["bytes=0-3", "bytes=5-7", "bytes=5-9", "bytes=6-8"])
@pytest.mark.parametrize("stop", [9, None])
def test_another_range_than_the_one_asked_for_is_never_used(hub, sent, stop):
    url = hub.serve("a", DATA)
    hub.wrong_ranges = [sent]
    assert storage.read(url, 5, stop) == DATA[5:stop]
    assert len(hub.waits) == 1


@given(st.lists(st.tuples(OFFSETS, st.integers(0, 200_000))))
def test_a_one_pass_file_reads_as_a_file_does_also_out_of_order(reads):
    with mock.patch.object(ranged, "ONE_PASS_REQUEST", 70_000):
        file = ranged.OnePassFile(lambda start, stop: DATA[start:stop], len(DATA), "a").buffered()
    for start, size in reads:
        file.seek(start)
        assert file.read(size) == DATA[start : start + size]
