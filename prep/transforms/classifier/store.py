"""Stored scores, which outlive the job. Each is found by the hash of its text.

One table for a whole corpus would cost a request for each document. So a file holds the scores of one model
for one range of the input, and a worker reads and writes it whole. Its name only says where to look: a
wrong file can cost time, but cannot give a wrong score.

    FOLDER/v1/MODEL/ab/abcd....scores     a checksum of 16 bytes, and then the entries, sorted

An entry is the text's XXH3-128 and a little-endian float32. The checksum is the XXH3-128 of MODEL and the
entries. Later versions read these files, so another layout needs another `VERSION`.
"""

import json
import logging
import posixpath
import re
import struct

from xxhash import xxh3_128_digest

from prep import storage
from prep.errors import UserError
from prep.fingerprint import FINGERPRINT_LENGTH, fingerprint
from prep.sources.blocks import Block
from prep.transforms.classifier.model import SequenceClassifier

VERSION = "v1"
DEFAULT_FOLDER = ".shardmill-scores"
ENTRY = struct.Struct("<16sf")
CHECKSUM_BYTES = 16
RECORDS_FOR_A_FILE = 1 << 16
"""A larger block has several files, so that a worker's memory stays flat."""
_IN_A_MODEL_FOLDER = re.compile(rf"/v\d+/[0-9a-f]{{{FINGERPRINT_LENGTH}}}/")

log = logging.getLogger(__name__)


def locate_scores(scores_uri: str | None, output_uri: str) -> str:
    """By default they are beside the output, where its neighbours find them. A bucket has no neighbours."""
    if scores_uri:
        return storage.absolute(scores_uri)
    parent = posixpath.dirname(output_uri)
    return storage.join(output_uri if parent.endswith(":") else parent, DEFAULT_FOLDER)


def is_in_store(uri: str, folder: str) -> bool:
    """The user may have other files in the folder, even the input."""
    return uri.startswith(folder) and bool(_IN_A_MODEL_FOLDER.match(uri, len(folder)))


def model_folder(folder: str, model_key: str) -> str:
    return storage.join(folder, VERSION, model_key)


def write_marker(folder: str, model: SequenceClassifier) -> str:
    """Say in a model's folder which model it is for. Return that file, for the nodes to look for."""
    uri = storage.join(model_folder(folder, model.key), "about")
    about = {
        "model": storage.shown(model.name),
        "output": model.output,
        "max_tokens": model.max_tokens,
        "dtype": model.dtype,
    }
    try:
        with storage.explain_write_errors(folder, "scores.uri"):
            storage.write(uri, json.dumps(about).encode(), durable=False)
    except storage.RefusedError as error:
        raise UserError(f"{error} Or set scores.uri to another place for the classifier's scores.") from None
    return uri


def score_file_name(block: Block, records_before: int) -> str:
    """It holds no path and no time, so that the input may be moved or copied."""
    slices = [
        (ascii(piece.file.name), piece.file.entry.size, piece.start, piece.stop) for piece in block.slices
    ]
    return fingerprint(slices, records_before // RECORDS_FOR_A_FILE)


class ScoreFile:
    def __init__(self, folder: str, model_key: str, name: str) -> None:
        self._uri = storage.join(model_folder(folder, model_key), name[:2], f"{name}.scores")
        self._model_key = model_key.encode()
        self.scores = self._read()
        """By the hash of the text. Add to it, and then call `save`."""
        self._stored = len(self.scores)

    def _read(self) -> dict[bytes, float]:
        if (data := storage.read_if_present(self._uri)) is None:
            return {}
        checksum, entries = data[:CHECKSUM_BYTES], data[CHECKSUM_BYTES:]
        if checksum != xxh3_128_digest(self._model_key + entries):
            log.warning("%s is damaged, so its documents are scored again.", self._uri)
            return {}
        return dict(ENTRY.iter_unpack(entries))

    def save(self) -> None:
        if len(self.scores) == self._stored:
            return
        self.scores |= self._read()  # Another job may have added to it meanwhile.
        entries = b"".join(ENTRY.pack(*entry) for entry in sorted(self.scores.items()))
        storage.write(self._uri, xxh3_128_digest(self._model_key + entries) + entries, durable=False)
        self._stored = len(self.scores)
