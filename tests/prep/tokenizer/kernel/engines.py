"""The real vocabularies, and the comparison of the kernel with the reference."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from prep.recipe import TokenizerSettings
from prep.tokenizer.kernel.engine import KernelEngine
from prep.tokenizer.kernel.tables import load_tables
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.resolve import resolve_tokenizer
from prep.tokenizer.spec import Definition
from tests.support.material import GPT2, hub_file, seed_tiktoken_cache, vocabulary

FAMILIES = {
    "gpt2": GPT2,
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "llama3": "llama3",
    "qwen3": "qwen3",
    "o200k": "gpt4o",
    "gemma3": "gemma3",
    "llama2": "llama2",
}
VARIANTS = {
    "roberta": "FacebookAI/roberta-base",
    "tekken": "mistral_nemo",
    "deepseek": "deepseek_v3",
    "neox": "EleutherAI/pythia-70m",
    "tiktoken": "tiktoken:gpt2",
}
OTHER_MODELS = {
    "t5": "google-t5/t5-small",
    "xlm-r": "FacebookAI/xlm-roberta-base",
    "bert": "google-bert/bert-base-uncased",
}
OTHER_MODELS_VARIANTS = {
    "flan-t5": "google/flan-t5-small",
    "multilingual minilm": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "bert cased": "google-bert/bert-base-cased",
    "multilingual bert": "google-bert/bert-base-multilingual-cased",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}


def slice_and_whole(name, part, whole):
    """Run a test with a small value by default, and with the full one under `-m exhaustive`."""
    values = [pytest.param(part, id="slice"), pytest.param(whole, id="whole", marks=pytest.mark.exhaustive)]
    return pytest.mark.parametrize(name, values)


@cache
def definition_of(family):
    source = (FAMILIES | VARIANTS | OTHER_MODELS | OTHER_MODELS_VARIANTS)[family]
    if source.startswith("tiktoken:"):
        seed_tiktoken_cache()
        return resolve_tokenizer(TokenizerSettings(source)).definition
    file = hub_file(source) if "/" in source else vocabulary(source) / "tokenizer.json"
    return Definition("tokenizers", file.read_bytes())


def as_texts(documents):
    return pa.array(documents, pa.large_string())


def by_document(encoded):
    return [ids.tolist() for ids in np.split(encoded.tokens, np.cumsum(encoded.lengths))[:-1]]


class Engines:
    """A tokenizer's kernel, with no guard, beside its reference."""

    def __init__(self, definition):
        self.tables = load_tables(definition)
        self.reference = ReferenceEngine(definition)
        self.kernel = KernelEngine(self.tables, lambda: self.reference)

    def compare(self, documents, *, control=False, may_fall_back=False):
        """Assert that the kernel gives the reference's ids and notes, on new words and on cached ones."""
        texts = as_texts(documents) if isinstance(documents, list) else documents
        expected = self.reference.encode(texts, control=control)
        for _ in range(2):
            encoded = self.kernel.encode(texts, control=control)
            same_lengths = np.array_equal(encoded.lengths, expected.lengths)
            if not (same_lengths and np.array_equal(encoded.tokens, expected.tokens)):
                for text, ours, theirs in zip(
                    texts, by_document(encoded), by_document(expected), strict=True
                ):
                    assert ours[:2000] == theirs[:2000], ascii(text.as_py()[:500])
                pytest.fail("The ids differ late in a long document.")
            assert _notes(encoded) == _notes(expected)
            assert may_fall_back or encoded.reference_bytes == 0
        return encoded


def _notes(encoded):
    return {name: counts.tolist() for name, counts in encoded.notes.items()}
