"""A fastText classifier: its file, its labels, and the scores that it gives."""

import mmap
import re
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prep.errors import UserError
from prep.transforms.pinned_file import PinnedFile

LIBRARY = "fasttext-community"
SUFFIXES = (".bin", ".ftz")
LABEL_PREFIX = "__label__"
MAGIC = 793712314
SUPERVISED = 3
CENTROIDS = 256

Scores = dict[str, float]
"""By label, without its prefix, and the best first. A label whose score is nearly 0 may be left out."""


@dataclass(frozen=True)
class FastTextModel:
    file: PinnedFile
    labels: tuple[str, ...]
    """Without their prefix."""

    @classmethod
    def find(cls, name: str) -> "FastTextModel":
        """`name` is a path, a URI or a Hub id. The driver does not load the model, which may be gigabytes."""
        file = PinnedFile.find(name, SUFFIXES)
        try:
            with file.path().open("rb") as stream:
                labels = _labels_in(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        except (ValueError, OverflowError, struct.error):
            raise UserError(
                f"{file.shown} is not a whole fastText model. Name a .bin or .ftz file, or fetch it again."
            ) from None
        if not labels:
            raise UserError(f"{file.shown} holds word vectors, and has no labels. Name a supervised model.")
        return cls(file, tuple(label.removeprefix(LABEL_PREFIX) for label in labels))

    def load(self) -> Callable[[Iterable[str], int], list[Scores]]:
        """Return a function of texts and of how many labels to score for each; -1 means all."""
        import fasttext

        model = fasttext.load_model(str(self.file.path()))

        def score(text: str, most: int) -> Scores:
            labels, scores = model.predict(text.replace("\n", " "), k=most)
            # fastText adds 1e-5 before it takes a logarithm, so a sure label scores a little over 1.
            pairs = zip(labels, scores.tolist(), strict=True)
            return {label.removeprefix(LABEL_PREFIX): min(value, 1.0) for label, value in pairs}

        return lambda texts, most: [score(text, most) for text in texts]


def _labels_in(data: mmap.mmap) -> list[str]:
    """Walk through the whole file. Given a truncated one, fastText hangs, or scores with missing weights."""

    def read(layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", data.read(struct.calcsize(f"<{layout}")))

    def skip(count: int) -> None:
        data.seek(data.tell() + count)  # It raises ValueError past the end.

    def skip_matrix(is_quantized: int) -> None:
        if not is_quantized:
            rows, columns = read("qq")
            return skip(4 * rows * columns)
        has_norms, rows, code_bytes = read("?q8xi")
        for count in (code_bytes, rows) if has_norms else (code_bytes,):
            skip(count)
            skip(4 * CENTROIDS * read("i12x")[0])
        return None

    magic, kind, words, label_count, pruned = read("i32xi24x4xii8xq")
    if magic != MAGIC or words < 0:
        raise ValueError
    # An entry of the dictionary is its text, a zero byte, a count of 8 bytes and a type of one.
    if not (entries := re.compile(rb"(?s)(?:[^\0]*+\0.{9}){%d}+" % words).match(data, data.tell())):
        raise ValueError
    data.seek(entries.end())
    labels = []
    for _ in range(label_count):
        labels.append(data.read(data.find(b"\0") - data.tell()).decode())
        skip(10)
    skip(8 * max(pruned, 0))
    (is_quantized,) = read("?")
    skip_matrix(is_quantized)
    skip_matrix(read("?")[0] and is_quantized)
    return labels if kind == SUPERVISED else []
