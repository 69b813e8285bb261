"""The forgebpe trainer. It is BPE in which each document is one word, and each byte's id is its value."""

import numpy as np
import pyarrow as pa

from prep.errors import UserError
from prep.tokenizer.bpe.counting import WordCounts
from prep.tokenizer.bpe.merging import MOST_DISTINCT_BYTES, find_merges
from prep.tokenizer.engine import joined_text
from prep.tokenizer.forgebpe.model import BYTE_IDS, MAX_VOCABULARY_BYTES, Model


def train(texts: pa.LargeStringArray, vocabulary_size: int) -> Model:
    if vocabulary_size < BYTE_IDS:
        raise UserError(
            f"train_tokenizer.vocabulary_size cannot be {vocabulary_size}: the bytes take {BYTE_IDS} ids."
        )
    text, offsets = joined_text(texts)
    if len(text) > MOST_DISTINCT_BYTES:
        raise UserError("The forgebpe trainer takes at most 512 MiB. Lower train_tokenizer.sample_bytes.")
    sizes = np.diff(np.unique(offsets)).astype(np.int64)  # A word may not be empty.
    words = WordCounts(text, sizes, np.ones_like(sizes))
    model = Model(tuple(find_merges(words, vocabulary_size - BYTE_IDS, range(BYTE_IDS))))
    lengths, total = [1] * BYTE_IDS, 0
    for token, (left, right) in enumerate(model.merges, start=BYTE_IDS):
        lengths.append(lengths[left] + lengths[right])
        if (total := total + lengths[token]) > MAX_VOCABULARY_BYTES:
            raise _too_small(f"only merges into huge tokens beyond a vocabulary of {token}", vocabulary_size)
    if model.vocabulary_size < vocabulary_size:
        raise _too_small(f"runs out of pairs at a vocabulary of {model.vocabulary_size}", vocabulary_size)
    return model


def _too_small(problem: str, vocabulary_size: int) -> UserError:
    return UserError(
        f"The training sample {problem}, short of the {vocabulary_size} asked for. "
        "Train on more text (train_tokenizer.sample_bytes), or lower train_tokenizer.vocabulary_size."
    )
