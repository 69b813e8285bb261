"""Each family's real vocabulary against the reference."""

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep.tokenizer.characters import CODE_POINTS
from tests.prep.tokenizer.kernel.engines import (
    FAMILIES,
    OTHER_MODELS,
    OTHER_MODELS_VARIANTS,
    VARIANTS,
    Engines,
    definition_of,
    slice_and_whole,
)
from tests.prep.tokenizer.kernel.texts import random_words, tricky_texts

CONTEXTS = "a{0}b {0}{0} 1{0}2.{0}'s\n{0}A{0}\u0323 "
"""Between letters, doubled after a space, between figures, in punctuation, after a newline, before a mark."""


RARELY_RUN = [pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHER_MODELS_VARIANTS]


@pytest.fixture(scope="module", params=[*FAMILIES, *VARIANTS, *OTHER_MODELS, *RARELY_RUN])
def engines(request):
    return Engines(definition_of(request.param))


def corpus_texts(corpus):
    for file in sorted(corpus.glob("*/*.parquet")):
        table = pq.read_table(file)
        for column in sorted({"text", "source_code", "llvm_ir"} & set(table.column_names)):
            yield table[column].cast(pa.large_string()).combine_chunks().drop_null()
    for file in sorted(corpus.glob("*/*.txt")):
        yield pa.array(file.read_text(encoding="utf-8").split("<|endoftext|>"), pa.large_string())


@pytest.fixture(scope="module")
def corpus_sample(corpus):
    every = [text for texts in corpus_texts(corpus) for text in texts[:: len(texts) // 12].to_pylist()]
    return [text[:3000] for text in every]


def test_a_sample_of_the_corpus(engines, corpus_sample):
    assert len(engines.compare(corpus_sample).tokens) > 50_000


@pytest.mark.exhaustive
def test_all_of_the_corpus(engines, corpus):
    assert sum(len(engines.compare(texts).tokens) for texts in corpus_texts(corpus)) > 50_000_000


@slice_and_whole("step", 211, 1)
def test_code_points_in_several_contexts(engines, step):
    code_points = np.union1d(np.arange(0x400), np.arange(0, CODE_POINTS, step))
    code_points = code_points[(code_points < 0xD800) | (code_points >= 0xE000)]
    for batch in np.array_split(code_points, len(code_points) // 50_000 + 1):
        rows = np.array_split(batch, len(batch) // 16)
        engines.compare(["".join(CONTEXTS.format(chr(each)) for each in row.tolist()) for row in rows])


@pytest.mark.parametrize("control", [False, True])
@slice_and_whole("count", 400, 20_000)
def test_generated_text_with_added_tokens(engines, count, control):
    engines.compare(tricky_texts(control, count, engines.tables["added"].tolist()), control=control)


@slice_and_whole("examples", 20, 1000)
def test_generated_unicode(engines, examples):
    @settings(max_examples=examples)
    @given(st.lists(st.text(), max_size=8), st.booleans())
    def check(documents, control):
        engines.compare(documents, control=control)

    check()


@pytest.mark.parametrize("character", ["a", "7", " ", "\n"])
@slice_and_whole("size", 30_000, 1_000_000)
def test_a_long_run_of_one_character(engines, character, size):
    engines.compare([character * size])


@slice_and_whole("families", ["llama3"], [*FAMILIES, *OTHER_MODELS])
def test_memory_stays_flat_over_60_mb_of_random_words(families):
    for family in families:
        engines, resident = Engines(definition_of(family)), []
        for megabyte in range(60):
            engines.kernel.encode(random_words(megabyte, 1_000_000))
            resident.append(psutil.Process().memory_info().rss)
        # The cache, of under 100 MB, is full after the first 15.
        assert max(resident[15:]) - resident[15] < 16e6
        assert max(resident) - resident[0] < 100e6
        # It has started afresh several times, and must have kept the words that are tokens whole.
        words = engines.tables.get("words.text", np.zeros(0, np.uint8)).tobytes().decode()
        engines.compare([*random_words(59, 1_000_000)[-10:].to_pylist(), words[:100_000]])
