"""Files on a web server, read by range requests if it supports them."""

import os
import re
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, BinaryIO, TypeVar

import httpx2

from prep.errors import JobError, UserError
from prep.storage.ranged import SeekableFile, open_by_ranges
from prep.storage.retries import ATTEMPTS, BUSY_ATTEMPTS, TEMPORARY_STATUSES, with_retries
from prep.storage.store import Bytes, Entry, Ranges, shown

TIMEOUT_SECONDS = 60
FILE_STATUSES = (httpx2.codes.OK, httpx2.codes.PARTIAL_CONTENT, httpx2.codes.RANGE_NOT_SATISFIABLE)
"""With any other status, even a 202 or a 300, the body is a web page and not the file."""
UNCOMPRESSED = {"Accept-Encoding": "identity"}
"""Offsets and sizes must be those of the file, not of a compressed transfer."""
_CONTENT_RANGE = re.compile(r"(\d+)-(\d+)/(\d+|\*)")

Result = TypeVar("Result")


class WebRefusalError(UserError):
    """A web server refuses to send a file."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class WrongAnswerError(httpx2.HTTPError):
    """A server's answer cannot be right, so the request is made again. The text is fit to show."""


class WrongRangeError(WrongAnswerError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. The fault is the server's, or a proxy's. Run the job again later.")


class WebStore:
    def stat(self, uri: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return until_answered(partial(_describe, uri, {}), f"Finding {shown(uri)}", BUSY_ATTEMPTS)
        return None

    def list(self, uri: str, recursive: bool) -> Iterable[Entry]:
        return ()

    def read(self, uri: str, start: int, stop: int | None) -> Bytes:
        return until_answered(
            partial(get_range, uri, start, stop, {}), f"Reading {shown(uri)}", BUSY_ATTEMPTS
        )

    def open(self, entry: Entry, expected: Ranges) -> BinaryIO:
        return open_by_ranges(self, entry, expected) if entry.seekable else _Download(entry).buffered()


def until_answered(request: Callable[[], Result], what: str, busy_attempts: int = ATTEMPTS) -> Result:
    """Retry a request. If its last failure is a wrong answer, the error also says what was wrong."""
    try:
        return with_retries(request, what, busy_attempts)
    except JobError as error:
        if isinstance(last := error.__context__, WrongAnswerError):
            raise JobError(f"{error}: {last}") from None
        raise


@cache
def _client() -> httpx2.Client:
    # Not the client of `huggingface_hub`, which refuses every address if HF_HUB_OFFLINE is set.
    return httpx2.Client(follow_redirects=True, timeout=TIMEOUT_SECONDS, headers=UNCOMPRESSED)


os.register_at_fork(after_in_child=_client.cache_clear)  # A data loader's workers must not share sockets.


@contextmanager
def get(url: str, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
    """Start a download, following redirects. The client drops credentials on a redirect to another host."""
    if not _has_host(url):
        raise UserError(f"{shown(url)} is not a web address. Write https://HOST/PATH.")
    with _client().stream("GET", url, headers=headers) as response:
        status = response.status_code
        if status in TEMPORARY_STATUSES:
            response.raise_for_status()
        if status == httpx2.codes.NOT_FOUND:
            raise FileNotFoundError(f"{shown(url)} does not exist")
        if status not in FILE_STATUSES:
            message = f"{shown(url)} returns HTTP {status}. Check the address and your access."
            raise WebRefusalError(message, status)
        if status != httpx2.codes.OK and "Range" not in headers:
            raise WrongRangeError(f"HTTP {status} answers a request for the whole file")
        yield response


def _has_host(url: str) -> bool:
    with suppress(httpx2.InvalidURL):
        return bool(httpx2.URL(url).host)
    return False


def _describe(url: str, headers: Mapping[str, str]) -> Entry:
    # GET one byte instead of sending HEAD: a signed address allows only one method, and not every
    # server that supports ranges says so.
    with get(url, {**headers, "Range": "bytes=0-0"}) as response:
        if response.status_code == httpx2.codes.OK:
            size = response.headers.get("Content-Length") or sum(map(len, response.iter_raw()))
            return Entry(url, int(size), _version(response), seekable=False)
        if response.status_code == httpx2.codes.PARTIAL_CONTENT:
            if (total := response.headers.get("Content-Range", "").rpartition("/")[2]).isdecimal():
                return Entry(url, int(total), _version(response))
            raise WebRefusalError(f"The server does not report the size of {shown(url)}. Download it first.")
    # Only an empty file lacks a first byte, but servers also send a 416 by mistake.
    with get(url, headers) as whole:
        if any(whole.iter_raw()):
            raise WrongRangeError("HTTP 416 answers a request for the first byte of a file that has one")
    return Entry(url, 0, _version(response))


def _version(response: httpx2.Response) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified") or "")


def get_range(url: str, start: int, stop: int | None, headers: Mapping[str, str]) -> Bytes:
    """Return a range of a file. The result is short only if the file really ends there."""
    if stop is not None and stop <= start:
        return b""
    asked = f"bytes={start}-{'' if stop is None else stop - 1}"
    with get(url, {**headers, "Range": asked}) as response:
        if response.status_code == httpx2.codes.OK:
            return read_body(response, stop)[start:]
        if response.status_code == httpx2.codes.PARTIAL_CONTENT:
            data, sent = read_body(response), response.headers.get("Content-Range", "")
            if not _is_range(sent, len(data), start, stop):
                raise WrongRangeError(
                    f"{len(data)} bytes with the range {sent!r} answer a request for {asked}"
                )
            return data
    if (size := _describe(url, headers).size) > start:
        raise WrongRangeError(f"HTTP 416 answers a request for {asked} of a file of {size} bytes")
    return b""


def _is_range(content_range: str, length: int, start: int, stop: int | None) -> bool:
    if not (match := _CONTENT_RANGE.search(content_range)):
        return False
    sent_start, sent_stop, size = int(match[1]), int(match[2]) + 1, match[3]
    is_to_the_end = size in ("*", str(sent_stop)) and (stop is None or sent_stop < stop)
    return (sent_start, sent_stop) == (start, start + length) and (sent_stop == stop or is_to_the_end)


def read_body(response: httpx2.Response, stop: int | None = None) -> memoryview:
    """Return the body up to `stop`. The rest is not downloaded."""
    chunks, size = [], 0
    for chunk in response.iter_raw():
        chunks.append(chunk)
        size += len(chunk)
        if stop is not None and size > stop:
            break
    return memoryview(b"".join(chunks))[:stop]


class _Download(SeekableFile):
    """A file on a server without range requests. It is copied to the local disk only as far as it is read."""

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry.size)
        self._uri = entry.uri
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._copied = 0
        self._chunks: Generator[None] | None = None

    def readinto(self, buffer: Any) -> int:
        stop = min(self.position + len(buffer), self.size)
        until_answered(partial(self._copy_up_to, stop), f"Reading {shown(self._uri)}", BUSY_ATTEMPTS)
        self._copy.seek(self.position)
        count = self._copy.readinto(buffer)
        self.position += count
        return count

    def _copy_up_to(self, stop: int) -> None:
        while self._copied < stop:
            # A broken download cannot be resumed, so forget it until `next` has succeeded.
            chunks, self._chunks = self._chunks or self._download(), None
            next(chunks)
            self._chunks = chunks

    def _download(self) -> Generator[None]:
        offset = 0
        with get(self._uri, {}) as response:
            for chunk in response.iter_raw():
                self._copy.seek(offset)
                offset += self._copy.write(chunk)
                self._copied = max(self._copied, offset)
                yield
        raise JobError(f"{shown(self._uri)} ended after {offset} of {self.size} bytes: the file has changed")

    def close(self) -> None:
        if self._chunks:
            self._chunks.close()
        self._copy.close()
        super().close()
