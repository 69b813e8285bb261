"""A `transformers` sequence classifier, as the driver has pinned it. This module needs no torch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from prep.fingerprint import fingerprint
from prep.recipe import Device

if TYPE_CHECKING:  # It loads the compiler.
    from prep.transforms.pinned_file import PinnedFile

Precision = Literal["float32", "bfloat16"]
Activation = Literal["none", "sigmoid", "softmax"]
ModelInput: TypeAlias = NDArray[np.int32]
"""One document, as two rows: its token ids, and their type ids."""

CHARACTERS_FOR_A_TOKEN = 8
SPARE_TOKENS = 128
"""Cutting a text can change the tokens of its last word. WordPiece gives a word up to 100."""


@dataclass(frozen=True)
class SequenceClassifier:
    name: str
    files: Mapping[str, "PinnedFile"] = field(repr=False)
    """Its config and its weights, by name."""
    tokenizer: str = field(repr=False)
    """The JSON of its tokenizer, which truncates to `max_tokens`."""
    max_tokens: int
    takes_type_ids: bool
    can_pad: bool
    """False if padding would change a score. Documents then go through the model one at a time."""
    output: int
    """The position of the label."""
    activation: Activation
    dtype: Precision
    device: Device

    @cached_property
    def key(self) -> str:
        """A hash of all that decides a text's score, apart from the machine. It names the stored scores."""
        hashes = {name: file.sha256 for name, file in self.files.items()}
        return fingerprint(hashes, self.tokenizer, self.max_tokens, self.output, self.activation, self.dtype)

    def load_tokenizer(self) -> Callable[[str], ModelInput]:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.tokenizer)
        keeps_start = tokenizer.truncation["direction"] == "right"

        def tokenize(text: str) -> ModelInput:
            # The library tokenizes all of a text before it truncates, so it gets only as much as is needed.
            size = CHARACTERS_FOR_A_TOKEN * (self.max_tokens + SPARE_TOKENS) if keeps_start else len(text)
            while True:
                encoding = tokenizer.encode(text[:size])
                spare = sum(each.special_tokens_mask.count(0) for each in encoding.overflowing)
                if size >= len(text) or spare >= SPARE_TOKENS:
                    # A model cannot take an empty sequence.
                    return np.array([encoding.ids or [0], encoding.type_ids or [0]], np.int32)
                size *= 4

        return tokenize


@contextmanager
def folder_of(files: Mapping[str, "PinnedFile"]) -> Iterator[str]:
    """Yield a folder with only these files, each checked against its hash. So it holds no code."""
    with TemporaryDirectory(prefix="shardmill-model-") as folder:
        for name, file in files.items():
            Path(folder, name).symlink_to(file.path())
        yield folder
