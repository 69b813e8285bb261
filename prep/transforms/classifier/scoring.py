"""A worker's side of scoring: it looks up stored scores, tokenizes the other texts, and asks the service."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from prep.arrays import flags
from prep.recipe import Device
from prep.records import Records, is_kept
from prep.runner import Client, Resources, Service
from prep.sources.blocks import Block
from prep.threads import check_cancelled
from prep.transforms.classifier.model import ModelInput, SequenceClassifier
from prep.transforms.classifier.store import ScoreFile, score_file_name

SERVED_SCORES = "served:score"
"""The column in which a transform gets its model's scores."""
GPU_WAIT_SECONDS = 900
"""Long enough for an autoscaler to start a GPU node."""
REQUEST_TOKENS = {"cpu": 2048, "gpu": 1 << 17}
"""A request should take far longer than its journey, and yet leave work for the other actors."""
TEXTS_AT_ONCE = 2048
SECONDS_BETWEEN_SAVES = 60

ScoreRequest = tuple[str, list[ModelInput]]
"""A model's key, and documents."""


def score_column(score: Callable[[Sequence[str]], list[float]], records: Records) -> pa.Array:
    """It is null for a dropped record, and for one without text, which the text filters will drop."""
    has_text = flags(pc.fill_null(pc.greater(pc.binary_length(records["text"]), 0), False))
    wanted, scores = is_kept(records) & has_text, np.zeros(len(records))
    scores[wanted] = score(records["text"].filter(wanted).to_pylist())
    return pa.array(scores, mask=~wanted)


def service_for(models: Mapping[str, SequenceClassifier]) -> Service:
    """`models` are by their transforms' keys. They share one service, so that one GPU is enough for all."""
    key = max(models, key=lambda key: ("cpu", "auto", "gpu").index(models[key].device))
    return Service(
        partial(_load, tuple(models.values())), Resources(key, models[key].device, GPU_WAIT_SECONDS)
    )


def _load(
    models: Sequence[SequenceClassifier], device: Device
) -> Callable[[ScoreRequest], NDArray[np.float32]]:
    from prep.transforms.classifier.network import Network  # Only the service needs torch.

    networks = {model.key: Network(model, device) for model in models}
    return lambda request: networks[request[0]](request[1])


class Scorer:
    """Each worker has one. It stores scores only for the tables that come through `following`."""

    def __init__(self, client: Client, folder: str | None = None) -> None:
        self._client, self._folder = client, folder
        self._tokenizers: dict[str, Callable[[str], ModelInput]] = {}
        self._file_name: str | None = None
        self._files: dict[str, ScoreFile] = {}
        self._saved = time.monotonic()
        self.scored = 0
        """How many texts have gone through a model."""

    def following(self, block: Block, tables: Iterable[Records]) -> Iterator[Records]:
        """Pass on a block's tables, and keep the files of each one's scores open until the next is taken."""
        records = 0
        for table in tables:
            if (name := score_file_name(block, records)) != self._file_name:
                self.save()
                self._file_name, self._files = name, {}
            yield table
            records += len(table)

    def save(self) -> None:
        for file in self._files.values():
            file.save()
        self._saved = time.monotonic()

    def add_scores(self, model: SequenceClassifier, records: Records) -> Records:
        return records.append_column(SERVED_SCORES, score_column(partial(self.scores, model), records))

    def scores(self, model: SequenceClassifier, texts: Sequence[str]) -> list[float]:
        hashes, known = [xxh3_128_digest(text.encode()) for text in texts], self._known(model)
        new = list(
            {each: text for each, text in zip(hashes, texts, strict=True) if each not in known}.items()
        )
        for start in range(0, len(new), TEXTS_AT_ONCE):
            check_cancelled()
            known.update(self._score(model, new[start : start + TEXTS_AT_ONCE]))
            if time.monotonic() - self._saved > SECONDS_BETWEEN_SAVES:
                self.save()
        return [known[each] for each in hashes]

    def _known(self, model: SequenceClassifier) -> dict[bytes, float]:
        if not (self._folder and self._file_name):
            return {}
        if model.key not in self._files:
            self._files[model.key] = ScoreFile(self._folder, model.key, self._file_name)
        return self._files[model.key].scores

    def _score(self, model: SequenceClassifier, texts: list[tuple[bytes, str]]) -> dict[bytes, float]:
        if model.key not in self._tokenizers:
            self._tokenizers[model.key] = model.load_tokenizer()
        inputs = {each: self._tokenizers[model.key](text) for each, text in texts}
        by_length = sorted(inputs, key=lambda each: inputs[each].shape[1])
        requests: list[ScoreRequest] = []
        room = 0
        for each in by_length:
            if room <= 0:
                requests.append((model.key, []))
                room = REQUEST_TOKENS[self._client.device]
            requests[-1][1].append(inputs[each])
            room -= inputs[each].shape[1]
        self.scored += len(inputs)
        return dict(zip(by_length, np.concatenate(self._client(requests)).tolist(), strict=True))
