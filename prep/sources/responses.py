"""An HTTP response as a crawler stores it: its status, its type, and its body, decoded."""

import io
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from backports import zstd

_HEAD_END = re.compile(rb"\n\r?\n")
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_CHUNK = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]+)[ \t]*(?:;[^\n]*)?\r?\n")
_MARKUP = re.compile(rb"(?:\xef\xbb\xbf)?\s*<[!?a-zA-Z]")


class BrokenResponseError(Exception):
    """The server sent this, so it is no fault of the file."""


@dataclass(frozen=True)
class Response:
    status: int
    content_type: str
    encodings: tuple[str, ...]
    """Of its content and then of its transfer, in the order in which they were applied."""
    stored_body: bytes

    @classmethod
    def parse(cls, data: bytes) -> "Response":
        from fastwarc.warc import HeaderMap

        end = _HEAD_END.search(data)
        head, body = (data[: end.start()], data[end.end() :]) if end else (data, b"")
        headers = HeaderMap()
        try:
            # Some servers end their lines with LF alone.
            headers.parse(io.BytesIO(b"\r\n".join([*head.splitlines(), b"", b""])))
        except OSError as error:
            raise BrokenResponseError(str(error)) from None
        if headers.status_code is None:
            raise BrokenResponseError("it has no status line")
        named = ",".join(map(",".join, map(headers.get_multiple, ("Content-Encoding", "Transfer-Encoding"))))
        encodings = tuple(re.findall(r"[\w-]+", named.lower()))
        return cls(headers.status_code, headers.get("Content-Type", ""), encodings, body)

    def body(self, most_bytes: int) -> tuple[bytes, bool]:
        """Return the body, decoded no further than just past `most_bytes`, and whether it is whole."""
        data, is_whole = self.stored_body, True
        for encoding in reversed(self.encodings):
            # Some crawlers store the decoded body under the original headers.
            if encoding == "chunked" and _CHUNK.match(data):
                data, has_ended = _joined_chunks(data)
            elif encoding in _DECOMPRESSORS and data and not _MARKUP.match(data):
                data, has_ended = _decompressed(data, encoding, most_bytes + 1)
            else:  # Servers also name no encoding at all here, as in "none" or "UTF-8".
                continue
            is_whole = is_whole and has_ended
        return data, is_whole


def media_type(content_type: str) -> str:
    return re.split("[;,]", content_type)[0].strip().lower()


def charset_of(content_type: str) -> str | None:
    return match[1] if (match := _CHARSET.search(content_type)) else None


def _joined_chunks(data: bytes) -> tuple[bytes, bool]:
    """fastwarc's own reader gives nothing of a body that is cut off."""
    chunks, at = [], 0
    while (match := _CHUNK.match(data, at)) and (size := int(match[1], 16)):
        at = min(match.end() + size, len(data))
        chunks.append(data[match.end() : at])
    return b"".join(chunks), bool(match)


def _decompressed(data: bytes, encoding: str, most_bytes: int) -> tuple[bytes, bool]:
    try:
        return _DECOMPRESSORS[encoding](data, most_bytes)
    except (zlib.error, zstd.ZstdError, OSError):
        raise BrokenResponseError(f"its body is not valid {encoding}") from None


def _streamed(new_decompressor: Callable[[], Any], data: bytes, most_bytes: int) -> tuple[bytes, bool]:
    decompressor = new_decompressor()
    return decompressor.decompress(data, most_bytes), decompressor.eof


def _inflated(data: bytes, most_bytes: int) -> tuple[bytes, bool]:
    """Servers send the same compressed data with gzip's header, with zlib's or with none, under any name."""
    has_header = data.startswith(b"\x1f\x8b") or (data[0] & 15 == 8 and int.from_bytes(data[:2]) % 31 == 0)
    window = 32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
    return _streamed(partial(zlib.decompressobj, window), data, most_bytes)


def _brotli(data: bytes, most_bytes: int) -> tuple[bytes, bool]:
    from fastwarc.stream_io import BrotliReader

    return BrotliReader(io.BytesIO(data)).read(most_bytes), True


_DECOMPRESSORS: dict[str, Callable[[bytes, int], tuple[bytes, bool]]] = {
    **dict.fromkeys(("gzip", "x-gzip", "deflate"), _inflated),
    "br": _brotli,
    "zstd": partial(_streamed, zstd.ZstdDecompressor),
}
