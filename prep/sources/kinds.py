"""Saying what a file is when that is not what its name says, and what to do about it."""

import posixpath
import re
from functools import cache

from pure_magic_rs import MagicDb

from prep.errors import UserError
from prep.sources.files import DECOMPRESSORS, SourceFile

_CONTROL = re.compile(rb"[\0-\x08\x10-\x19\x1c-\x1f]")
_LEAVE_OUT = "or leave it out with source.exclude."
_CODECS = {"gzip": ".gz", "Zstandard": ".zst", "bzip2": ".bz2", "XZ": ".xz", "LZMA": ".lzma", "LZ4": ".lz4"}
"""The suffix for each codec that is read, by the first word of its description."""
_UNPACK = f"shardmill cannot decompress that. Unpack it, {_LEAVE_OUT}"
_OTHER_CODEC = re.compile(r"\.(snappy|deflate|zlib|zz|lzo_deflate|lzf)$")
"""These have no signature, and much of a snappy file is plain text."""
_ZIP = "Zip archive"
_REMEDIES = {
    "Apache Parquet": "End its name in .parquet, or set source.format=parquet.",
    "Apache Arrow": "End its name in .arrow, or set source.format=arrow.",
    "Apache (ORC|Avro)": "Write it again as parquet.",
    "SQLite 3": "Export its table as CSV or JSON Lines.",
    "OLE 2|Composite Document": (f"Save a workbook as CSV and a document as text, {_LEAVE_OUT}"),
    "POSIX tar": "End its name in .tar, before any suffix of compression, or set source.format=archive.",
    _ZIP: f"Save a workbook as CSV. For an archive of input files, set source.format=archive; {_LEAVE_OUT}",
    r"snappy|7-zip|RAR|lzip|lzop|compress'd": _UNPACK,
}
"""For the kinds that may hold any number of records, by the start of their descriptions."""
_UTF16 = {"utf-16-le": rb"(?:[\t\n\r -~]\0){8}", "utf-16-be": rb"(?:\0[\t\n\r -~]){8}"}
_TOKEN_SHARD = re.compile(r"\.(bin|npy|ds|idx|tokens)$", re.IGNORECASE)
_database = cache(MagicDb)


def describe(head: bytes) -> str:
    """Name the kind of a binary file as the `file` command does. Text, and an unknown kind, have no name."""
    if is_zip(head):  # Whichever of the many formats that are built on zip.
        return _ZIP
    if not _CONTROL.search(head, 0, 512):
        return ""
    found: str = _database().best_magic_buffer(head).message.partition(",")[0]
    return "" if found == "data" else found


def is_binary(head: bytes) -> bool:
    """Whether over 2% of the bytes are control characters. In compressed data, about 9% are."""
    return 50 * len(_CONTROL.findall(head, 0, 4096)) > min(len(head), 4096)


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\3\4", b"PK\5\6"))


def is_archive(head: bytes) -> bool:
    return is_zip(head) or head.startswith((b"ustar\0", b"ustar  \0"), 257)


def is_named_as_tokens(file: SourceFile) -> bool:
    return bool(_TOKEN_SHARD.search(file.stem))


def refuse_wrong_codec(file: SourceFile, stored_head: bytes) -> None:
    """Raise if a file that is named as compressed is clearly not, or has another codec."""
    assert file.compression
    kind = describe(stored_head)
    named = posixpath.splitext(file.name)[1].lower()
    tar = "" if named == file.compression else ".tar"  # A suffix such as .tgz stands for two.
    if suffix := _CODECS.get(kind.partition(" ")[0]):
        if DECOMPRESSORS[suffix] is not DECOMPRESSORS[file.compression]:
            raise UserError(f"{file.shown} is {kind}. End its name in {tar}{suffix}, not {named}.")
    elif kind.startswith(("Apache", "POSIX tar")) or _is_plain_text(stored_head):
        raise UserError(
            f"{file.shown} is not compressed: it may have been unpacked while it was downloaded. "
            + (f"End its name in {tar}, not {named}." if tar else f"Remove {named} from its name.")
        )
    elif remedy := _remedy(kind):
        raise UserError(f"{file.shown} is not what its name says ({kind}). {remedy}")


def refuse_wrong_kind(file: SourceFile, head: bytes) -> None:
    """Raise if the content holds records that the file's reader cannot reach. `head` is decompressed."""
    kind = describe(head)
    if suffix := _CODECS.get(kind.partition(" ")[0]):
        if file.compression:
            raise UserError(
                f"{file.shown} is compressed twice: inside it is {kind}. "
                f"Unpack it once, and end the new file's name in {suffix}."
            )
        raise UserError(f"{file.shown} is {kind}. End its name in {suffix}.")
    if (codec := _OTHER_CODEC.search(file.stem)) and not (kind.startswith("Apache") or _is_plain_text(head)):
        raise UserError(f"{file.shown} is compressed as {codec[1]}. {_UNPACK}")
    if (remedy := _remedy(kind)) and not kind.lower().startswith(f"apache {file.format}"):
        raise UserError(f"{file.shown} is not {file.format} ({kind}). {remedy}")


def refuse_unmarked_utf16(file: SourceFile, head: bytes) -> None:
    for encoding, pattern in _UTF16.items():
        if re.match(pattern, head):
            raise UserError(
                f"{file.shown} is UTF-16 with no byte-order mark. Set source.encoding={encoding}."
            )


def explain_binary(file: SourceFile, head: bytes) -> str:
    """Return the message for a file that holds no text in any encoding."""
    if is_named_as_tokens(file):
        return (
            f"{file.shown} is binary, and is named like a token shard. To read its tokens, name the folder "
            "of its manifest.json, or set source.format to raw, npy, llmc, megatron, datatrove or olmo. "
            f"Otherwise name the text that it was made from, {_LEAVE_OUT}"
        )
    guess = f" (perhaps {kind})" if (kind := describe(head)) else ""
    return (
        f"{file.shown} is binary{guess}, not text. If it is compressed, unpack it. If it is a token shard, "
        f"set source.format to its layout. Otherwise convert it, {_LEAVE_OUT}"
    )


def _remedy(kind: str) -> str | None:
    return next((remedy for pattern, remedy in _REMEDIES.items() if re.match(pattern, kind)), None)


def _is_plain_text(head: bytes) -> bool:
    """A few bytes cannot tell: they may be the start of a compressed file that is cut off."""
    text = head[:512].decode(errors="replace")
    is_enough = len(text) > (200 if "\ufffd" in text[:-1] else 10)
    return is_enough and not _CONTROL.search(head, 0, 512)
