"""Runs a sequence classifier, so that a score depends on its text and the machine, and on no other document.

The last bits of a matrix product depend on its shape. So on a GPU a document's length alone decides the shape
of its batch, and a batch that is short of documents is filled with copies. On a CPU they also depend on the
row's place and on the threads. There each document goes alone, on one thread.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from prep.errors import JobError, UserError
from prep.recipe import Device
from prep.transforms.classifier.model import ModelInput, Precision, SequenceClassifier, folder_of

PADDING_STEP = 64
BATCH_TOKENS = 8192
"""Small for a GPU, since the copies that fill a batch are wasted work."""

log = logging.getLogger(__name__)


class BatchShape(NamedTuple):
    rows: int
    width: int
    is_padded: bool
    """`transformers` takes another attention kernel for a batch in which no row is padded."""


def shape_for(length: int, model: SequenceClassifier, device: Device) -> BatchShape:
    width = min((length // PADDING_STEP + 1) * PADDING_STEP, model.max_tokens)
    most_rows = BATCH_TOKENS // width
    if device == "cpu" or not model.can_pad or most_rows < 2:
        return BatchShape(1, length, is_padded=False)
    # A power of two, since a kernel may treat the rows that are left over after its last tile differently.
    return BatchShape(1 << (most_rows.bit_length() - 1), width, width > length)


class Network:
    def __init__(self, model: SequenceClassifier, device: Device) -> None:
        """`device` is where the service runs, which this model may share with others."""
        self._model = model
        self._device: Device = "cpu" if model.device == "cpu" else device
        if self._device == "gpu" and not torch.cuda.is_available():
            log.warning(
                "torch can use no GPU on this node, so %s runs on one CPU for each GPU. Install a torch "
                "for CUDA there, or set the classifier's device to cpu, which uses all the CPUs.",
                model.name,
            )
            self._device = "cpu"
        with folder_of(model.files) as folder:
            self._module = load_module(folder, model.dtype)[0]
        try:
            self._module.to("cuda" if self._device == "gpu" else "cpu")
        except RuntimeError as error:
            raise JobError(
                f"The GPU cannot take {model.name}: {first_line(error)}. "
                "See what else is using the GPU, or set the classifier's device to cpu."
            ) from None
        self._threads = torch.get_num_threads()

    def __call__(self, inputs: Sequence[ModelInput]) -> NDArray[np.float32]:
        by_shape = defaultdict(list)
        for at, each in enumerate(inputs):
            by_shape[shape_for(each.shape[1], self._model, self._device)].append(at)
        order, logits = [], []
        try:
            with self._one_thread():
                for shape, positions in by_shape.items():
                    for start in range(0, len(positions), shape.rows):
                        order += (batch := positions[start : start + shape.rows])
                        rows = [inputs[at] for at in batch]
                        logits.append(run_batch(self._module, rows, shape, self._model.takes_type_ids))
                outputs = torch.cat(logits).double().cpu().numpy()
        except RuntimeError as error:
            raise JobError(
                f"{self._model.name} failed: {first_line(error)}. "
                "If memory ran out, lower the classifier's max_tokens."
            ) from None
        if not np.isfinite(outputs).all():
            raise UserError(f"{self._model.name} gives a score that is not a number. Check its weights.")
        scores = np.empty(len(inputs), np.float32)
        scores[order] = self._activated(outputs)[:, self._model.output]
        return scores

    def _activated(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._model.activation == "softmax":
            return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))
        if self._model.activation == "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -logits)))
        return logits

    @contextmanager
    def _one_thread(self) -> Iterator[None]:
        """The number is put back, since this may be the process of a program that uses torch itself."""
        torch.get_num_threads()  # Else this thread's first operation would take the process's number again.
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(self._threads)


def run_batch(module: Any, inputs: Sequence[ModelInput], shape: BatchShape, takes_type_ids: bool) -> Any:
    """Return the documents' logits, without waiting for the device."""
    batch = np.zeros((3, shape.rows, shape.width), np.int64)
    batch[0] = getattr(module.config, "pad_token_id", None) or 0
    for row in range(shape.rows):
        length = (each := inputs[row % len(inputs)]).shape[1]
        batch[:2, row, :length], batch[2, row, :length] = each, 1
    ids, type_ids, mask = torch.from_numpy(batch).to(module.device)
    more = {"token_type_ids": type_ids} if takes_type_ids else {}
    with torch.inference_mode(), torch.autocast(module.device.type, enabled=False):
        return module(input_ids=ids, attention_mask=mask, **more).logits[: len(inputs)]


def load_module(folder: str, dtype: Precision) -> tuple[Any, list[str]]:
    """Also return the weights that the files lack, which `transformers` has made up at random."""
    with quietly():
        module, loaded = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            trust_remote_code=False,
            weights_only=True,
            local_files_only=True,
            output_loading_info=True,
        )
    return module.eval(), sorted(loaded["missing_keys"])


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


@contextmanager
def quietly() -> Iterator[None]:
    logs: Any = transformers.utils.logging
    with ExitStack() as undo:
        undo.callback(logs.set_verbosity, logs.get_verbosity())
        logs.set_verbosity(logging.CRITICAL)
        if logs.is_progress_bar_enabled():
            undo.callback(logs.enable_progress_bar)
            logs.disable_progress_bar()
        yield
