"""The earlier outputs of `after`, and the tasks that turn their documents into keys.

Decoding does not always give back the text, since a tokenizer may normalize it. So a document is known by a
hash of what is stored: its ids, or in a text output its text. A new document is brought into that same form.
MinHash's bands ignore such differences, and are taken from the decoded text.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep.arrays import Int64s, concat, flags, one_array, with_columns
from prep.filenames import SAVED_SENTENCEPIECE, SAVED_TOKENIZER
from prep.fingerprint import fingerprint
from prep.formats.text import TextFormat
from prep.loader.documents import DocumentScan
from prep.loader.files import ListedFiles
from prep.loader.index import open_shard_index
from prep.output.index import IS_CONVERSATION, index_names
from prep.output.manifest import Json, Manifest
from prep.parts.workspace import Workspace
from prep.shape.cut_documents import CutDocument
from prep.shape.document_ids import DocumentIds
from prep.shape.exchange import BUCKET
from prep.shape.matches import KEYS, first_keys, with_buckets
from prep.shape.used_ranks import NEAR, PIECE, SAME, rank_of
from prep.transforms.hashes import BANDS, MinHash, hashes_of

if TYPE_CHECKING:
    from prep.transforms.chat.stored import TurnHeaders

TOKENS_IN_A_TASK, DOCUMENTS_IN_A_TASK = 1 << 25, 1 << 17
"""These decide stored bytes: a cut document is compared with the others of its task."""
TOKENIZER_FILES = SAVED_TOKENIZER, SAVED_SENTENCEPIECE
CUT = "cut"
"""In the exchange, a row with this column describes a cut document in JSON, and is no key."""


@dataclass(frozen=True)
class UsedOutput:
    uri: str
    manifest: Manifest
    headers: "TurnHeaders | None" = None
    """By which MinHash finds the messages of its conversations."""

    @cached_property
    def files(self) -> ListedFiles:
        return ListedFiles(self.uri, self.manifest)

    @property
    def holds_text(self) -> bool:
        return isinstance(self.files.format(), TextFormat)

    @property
    def compared_files(self) -> list[str]:
        """The names of the files that say which documents it holds."""
        names = index_names(self.manifest)
        return [*names, *names.values(), *self._tokenizer_files]

    @property
    def identity(self) -> Json:
        """What the new manifest says of it. That is the same wherever it is stored."""
        hashes = [self.files[name].record.sha256 for name in self.compared_files]
        return {"fingerprint": fingerprint(hashes), "documents": self.manifest.documents["kept"]}

    @property
    def tokenizer_key(self) -> str:
        return fingerprint([self.files[name].record.sha256 for name in self._tokenizer_files])

    @property
    def _tokenizer_files(self) -> list[str]:
        return [name for name in TOKENIZER_FILES if name in self.files.records]


def band_keys(bands: pa.ChunkedArray, numbers: Int64s) -> pa.Table:
    """Return a key for each band of each document, with that document's number."""
    count = bands.type.list_size
    high = np.asarray(one_array(bands).flatten())
    low = np.tile(np.arange(1, count + 1, dtype=np.uint64), len(numbers))
    return pa.table([high, low, np.repeat(numbers, count)], KEYS).filter(high != 0)  # A short text has none.


class KeyReader:
    """The task that reads some of one earlier output's documents, and gives their keys to the exchange."""

    def __init__(
        self,
        output: UsedOutput,
        first_source: int,
        minhash: MinHash | None,
        buckets: int,
        endings: Sequence[int],
        cut_lengths: Sequence[int],
    ) -> None:
        self._endings, self._cut_lengths = endings, cut_lengths
        self._file_sizes = {
            (each["source"], each["name"]): each["bytes"] for each in output.manifest.input["files"]
        }
        # Every task gets this object, and the list of input files is the largest part of a manifest.
        self._output = replace(output, manifest=replace(output.manifest, input={}))
        self._first_source, self._minhash, self._bucket_count = first_source, minhash, buckets
        self._scan = None if output.holds_text else DocumentScan(output.uri, self._output.manifest)

    def tasks(self) -> list[tuple[int, int]]:
        """Return ranges of the output's tokens. For a text output, they are ranges of one shard each."""
        manifest = self._output.manifest
        if not self._scan:
            return [(number, number + 1) for number in range(len(manifest.shards()))]
        self._scan.prepare()
        tokens, documents = manifest.tokens(), manifest.documents["kept"]
        count = math.ceil(max(tokens / TOKENS_IN_A_TASK, documents / DOCUMENTS_IN_A_TASK))
        return [(tokens * at // count, tokens * (at + 1) // count) for at in range(count)]

    def __call__(self, _: Workspace, item: tuple[int, int, int]) -> pa.Table:
        """The item is the output's place in `after`, which names the task's file, and one of the ranges."""
        task, cuts = item[1:], list[CutDocument]()
        found = self._keys_of_ids(self._scan, task, cuts) if self._scan else self._keys_of_text(task[0])
        keys = first_keys(concat([KEYS.empty_table(), *found]))
        if self._scan and any(cut.is_distinctive for cut in cuts):
            cuts = _compared_with_others(cuts, self._whole_documents(self._scan, task))
        described = [orjson.dumps([self._output.tokenizer_key, cut]) for cut in cuts]
        rows = [
            with_buckets(keys, self._bucket_count),
            pa.table({CUT: pa.array(described, pa.binary()), BUCKET: np.zeros(len(cuts), np.uint32)}),
        ]
        return concat(rows)

    def _keys_of_ids(
        self, scan: DocumentScan, task: tuple[int, int], cuts: list[CutDocument]
    ) -> Iterator[pa.Table]:
        """Also add the cut documents to `cuts`."""
        output, dtype = self._output, self._output.manifest.dtype
        decoder = None
        if self._minhash:
            from prep.loader.decoding import Decoder  # It loads `tokenizers`.

            decoder = Decoder.of(output.uri, output.manifest)
        for scanned in scan.read(*task):
            documents = scanned.filter(~flags(scanned["is_repeat"]))
            is_conversation, is_whole = flags(documents[IS_CONVERSATION]), flags(documents["is_whole"])
            ids = scan.frame.strip(one_array(documents["ids"]), dtype, is_conversation)
            # Without an end token, a document that may have been cut may just as well be whole.
            may_be_whole = is_whole | (np.asarray(documents["document_offset"]) == 0) & (not scan.frame.after)
            compared = DocumentIds.of(ids, dtype).without_endings(is_conversation, self._endings)
            hashes = compared.hashes(output.tokenizer_key)
            yield self._hash_keys(hashes, documents).filter(may_be_whole)
            for numbers, hashes in compared.hashes_if_cut(
                is_conversation, self._cut_lengths, self._endings, output.tokenizer_key
            ):
                yield self._hash_keys(hashes, documents.take(numbers))
            if decoder:
                texts = decoder.decode_many(ids, dtype)
                said = output.headers.said_in(texts, is_conversation) if output.headers else texts
                yield from self._band_keys(said, documents)
            cut = documents.filter(~is_whole)
            for document, rank in zip(cut.to_pylist(), self._ranks(cut, PIECE).tolist(), strict=True):
                size = self._file_sizes.get((document["source"], document["file"]))
                cuts.append(CutDocument.of(document, dtype, scan.frame, rank, size))

    def _whole_documents(self, scan: DocumentScan, task: tuple[int, int]) -> Iterator[DocumentIds]:
        dtype = self._output.manifest.dtype
        for documents in scan.read(*task):
            whole = one_array(documents["ids"]).filter(flags(documents["is_whole"]))
            yield DocumentIds.of(scan.frame.strip(whole, dtype), dtype)

    def _keys_of_text(self, number: int) -> Iterator[pa.Table]:
        files = self._output.files
        name, index_name = list(index_names(files.manifest).items())[number]
        shard, format_ = files[name], files.format()
        assert isinstance(format_, TextFormat)
        with open_shard_index(files[index_name].uri) as index:
            rows = concat(list(index.read("source", "document")))
        rows = with_columns(rows, {"in_train": np.full(len(rows), shard.record.split == "train")})
        with shard.decoding():
            for stored in format_.read(shard):
                documents, rows = rows[: len(stored)], rows[len(stored) :]
                texts = one_array(stored["text"].cast(pa.large_string()))
                yield self._hash_keys(hashes_of(texts), documents)
                yield from self._band_keys(texts, documents)

    def _hash_keys(self, hashes: NDArray[np.uint64], documents: pa.Table) -> pa.Table:
        return pa.table([hashes[:, 0], hashes[:, 1], self._ranks(documents, SAME)], KEYS)

    def _band_keys(self, texts: pa.LargeStringArray, documents: pa.Table) -> Iterator[pa.Table]:
        if self._minhash and len(texts):
            signed = self._minhash.load()(pa.table({"text": texts, "reason": pa.nulls(len(texts))}))
            yield band_keys(signed[BANDS], self._ranks(documents, NEAR))

    def _ranks(self, documents: pa.Table, match: str) -> Int64s:
        sources = pc.index_in(documents["source"], pa.array(self._output.manifest.source_names, pa.string()))
        earlier_sources = self._first_source + np.asarray(sources, np.int64)
        return rank_of(
            flags(documents["in_train"]), match, earlier_sources, np.asarray(documents["document"])
        )


def _compared_with_others(cuts: list[CutDocument], others: Iterator[DocumentIds]) -> list[CutDocument]:
    """A piece that another document contains too does not tell the two apart."""
    for documents in others:
        cuts = [replace(cut, is_distinctive=False) if len(cut.find_in(documents)) else cut for cut in cuts]
    return cuts
