"""Object storage, as `s3://BUCKET/KEY`, `gs://BUCKET/KEY` or `az://CONTAINER/KEY`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

import obstore
from obstore import exceptions

from prep.errors import JobError, UserError
from prep.storage.clouds import connect
from prep.storage.ranged import open_by_ranges
from prep.storage.redo import BrokenTransferError, redone_if_broken
from prep.storage.store import Bytes, Entry, Ranges, Sink

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

UPLOAD_PART_BYTES = 16 << 20
"""S3 takes 10,000 parts, so a file can reach 156 GiB."""
UPLOAD_PARTS_AT_ONCE = 3
KEYS_IN_A_LISTING = 1000
_URI = re.compile(r"(\w+)://([^/]+)/?(.*)", re.DOTALL)
_QUERY = re.compile(r"(https?://[^\s?]+)\?\S*")
_PAST_THE_END = re.compile(r"416 Range Not Satisfiable|but object was only \d+ bytes long")
"""The server may say so, or answer with no bytes and leave it to the client."""
_REFUSED = re.compile(r"\b40[13] (Unauthorized|Forbidden)")


class BucketStore:
    def stat(self, uri: str) -> Entry | None:
        with suppress(FileNotFoundError), _object(uri) as (bucket, key):
            return _entry(uri, obstore.head(bucket, key)) if key else None
        return None

    @redone_if_broken
    def list(self, uri: str, recursive: bool) -> Iterator[Entry]:
        with _object(uri) as (bucket, key):
            if recursive:
                found = (
                    meta for page in obstore.list(bucket, key, chunk_size=KEYS_IN_A_LISTING) for meta in page
                )
            else:
                found = (meta for meta in obstore.list_with_delimiter(bucket, key)["objects"])
            root = uri.removesuffix(key).rstrip("/")
            entries = [_entry(f"{root}/{meta['path']}", meta) for meta in found]
        # Consoles and some tools store an empty object for each folder.
        folders = {entry.uri.rpartition("/")[0] for entry in entries} | {uri}
        return (entry for entry in entries if entry.size or entry.uri not in folders)

    @redone_if_broken
    def read(self, uri: str, start: int, stop: int | None) -> Bytes:
        if stop is not None and stop <= start:
            return b""
        with _object(uri) as (bucket, key):
            try:
                if stop is not None:
                    return memoryview(obstore.get_range(bucket, key, start=start, end=stop))
                response = obstore.get(bucket, key, options={"range": {"offset": start}} if start else {})
                return memoryview(response.bytes())
            except exceptions.GenericError as error:
                if _PAST_THE_END.search(str(error)):
                    return b""
                raise

    def open(self, entry: Entry, expected: Ranges) -> BinaryIO:
        return open_by_ranges(self, entry, expected)

    @contextmanager
    def create(self, uri: str, durable: bool) -> Iterator[Sink]:
        upload = _Upload(uri)
        yield upload
        upload.finish()

    @redone_if_broken
    def create_if_absent(self, uri: str, data: bytes) -> None:
        with _object(uri) as (bucket, key), suppress(exceptions.AlreadyExistsError):
            obstore.put(bucket, key, data, mode="create")

    @redone_if_broken
    def delete(self, uris: Sequence[str]) -> None:
        with _object(uris[0]) as (bucket, _):
            keys = [_split(uri)[2] for uri in uris]
            try:
                obstore.delete(bucket, keys)
            except FileNotFoundError:  # S3 does not mind a missing key; the others stop at it.
                for key in keys:
                    with suppress(FileNotFoundError):
                        obstore.delete(bucket, key)

    def remove_if_empty(self, folders: Sequence[str]) -> None:
        """A bucket has no folders."""


class _Upload:
    """Streams in parts, or sends a small file in one request. Nothing is visible until `finish`."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        with _object(uri) as (bucket, key):
            self._writer = obstore.open_writer(
                bucket, key, buffer_size=UPLOAD_PART_BYTES, max_concurrency=UPLOAD_PARTS_AT_ONCE
            )

    def write(self, data: Bytes, /) -> int:
        view = memoryview(data)
        with _object(self._uri):
            # The writer copies all that it is given before it sends any.
            for at in range(0, len(view), UPLOAD_PART_BYTES):
                self._writer.write(view[at : at + UPLOAD_PART_BYTES])
        return len(view)

    def finish(self) -> None:
        try:
            with _object(self._uri):
                self._writer.close()
        except FileNotFoundError:  # The last request was repeated after its answer was lost.
            raise BrokenTransferError(f"The upload of {self._uri} was lost") from None


def _entry(uri: str, meta: "ObjectMeta") -> Entry:
    # Azure quotes an ETag in one kind of answer and not in the other.
    return Entry(uri, meta["size"], (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"'))


def _split(uri: str) -> tuple[str, str, str]:
    if not (match := _URI.fullmatch(uri)):
        raise UserError(f"{uri} names no bucket. Write {uri.partition(':')[0]}://BUCKET/PATH.")
    return match[1].lower(), match[2], match[3]


@contextmanager
def _object(uri: str) -> Iterator[tuple["ObjectStore", str]]:
    """Give the client and the key for a URI, and turn the client's errors into ours."""
    scheme, name, key = _split(uri)
    bucket = connect(scheme, name)
    try:
        yield bucket.client, key
    except (exceptions.BaseError, OSError, ValueError) as error:
        # Its first paragraph, without the query of an address, which may be a signature.
        cause = _QUERY.sub(r"\1", " ".join(str(error).split("\n\n")[0].split()))
        if "NoSuchBucket" in cause or "ContainerNotFound" in cause:
            raise UserError(f"There is no bucket {scheme}://{name}. Check the name, or create it.") from None
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(f"{uri} does not exist") from None
        if isinstance(error, exceptions.InvalidPathError | ValueError):
            raise UserError(f"{uri} is not a name that object storage takes: {cause}") from None
        if isinstance(error, exceptions.PermissionDeniedError) or _REFUSED.search(cause):
            raise UserError(f"Access to {uri} is refused. {bucket.when_refused}") from None
        if "incorrectly configured region" in cause:
            raise UserError(f"{scheme}://{name} lies in another region. Set AWS_REGION to that.") from None
        kind = BrokenTransferError if "body error" in cause else JobError
        raise kind(f"Storage failed at {uri}: {cause}") from None
