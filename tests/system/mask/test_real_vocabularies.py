"""Each real family's canonical mask, checked against the pairs in the corpus and in difficult texts."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from prep.mask import GPT2_WRONG_BITS, build_mask, check_mask, write_mask
from prep.mask.build import as_spec
from prep.tokenizer.load import load_engine, prepare_engine
from prep.tokenizer.recognition.definition import recognise
from tests.prep.mask.families import FAMILIES, NASTY, all_strings, nasty_texts, pipeline, real_file, real_spec

# An empty mask would pass all else.
LEAST_SHARE = {"gpt2": 0.028, "smollm2": 0.02, "llama3": 0.01, "qwen3": 0.01, "forgebpe": 0.044}


class Sieve:
    """A sink that keeps no batch, only those of the given pairs that it forbids."""

    def __init__(self, pairs, size):
        self.previous, self.token = np.divmod(pairs, size)
        self.size, self.row, self.bits, self.hit = size, None, 0, set()

    def write(self, data):
        if self.row is None:  # The header.
            self.row = 0
            return
        batch = np.frombuffer(data, np.uint8).reshape(-1, self.size // 8)
        mine = slice(*np.searchsorted(self.previous, [self.row, self.row + len(batch)]))
        previous, token = self.previous[mine], self.token[mine]
        forbidden = batch[previous - self.row, token // 8] >> token % 8 & 1 == 1
        self.hit |= set(zip(previous[forbidden].tolist(), token[forbidden].tolist(), strict=True))
        self.bits += int(np.bitwise_count(batch.view(np.uint64)).sum())
        self.row += len(batch)


def sieve(spec, engine, batches):
    size, pairs = check_mask(spec, None), []
    for texts, control in batches:
        encoded = engine.encode(pa.array(texts, pa.large_string()), control=control)
        keys = encoded.tokens[:-1].astype(np.int64) * size + encoded.tokens[1:]
        ends = np.cumsum(encoded.lengths) - 1
        keys = np.sort(np.delete(keys, ends[(ends >= 0) & (ends < len(keys))]))
        pairs.append(keys[np.diff(keys, prepend=-1) > 0])
    sink = Sieve(np.sort(np.concatenate(pairs)), size)
    write_mask(sink, spec, None, None)
    assert sink.row == size
    return sink


def corpus_texts(corpus):
    for file in sorted(corpus.glob("*/*.parquet")):
        for name in sorted({"text", "source_code", "llvm_ir"}.intersection(pq.read_schema(file).names)):
            yield pq.read_table(file, columns=[name])[name].drop_null().to_pylist()
    for file in sorted(corpus.glob("stories/*.txt")):
        yield file.read_bytes().decode(errors="ignore").split("<|endoftext|>")


@pytest.fixture(scope="module")
def corpus_sample(corpus):
    return [text[:2000] for texts in corpus_texts(corpus) for text in texts[::100]]


def corpus_spec(family, corpus):
    return as_spec(corpus / "stories/tok4096.model") if family == "forgebpe" else real_spec(family)


def engine_of(spec, choice):
    return load_engine(spec.definition, prepare_engine(spec.definition, choice))


@pytest.mark.parametrize("count", [8000, pytest.param(500_000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_nasty_text_has_a_forbidden_pair(family, count):
    spec = real_spec(family)
    texts = [*all_strings(sorted(set(NASTY)), 2), *nasty_texts(seed=0, count=count)]
    result = sieve(spec, engine_of(spec, "reference"), [(texts, False), (texts[-count // 4 :], True)])
    assert result.hit <= (GPT2_WRONG_BITS if family == "gpt2" else set())
    assert result.bits / spec.id_limit**2 > LEAST_SHARE[family]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_forbidden_pairs_do_not_come_out_when_they_are_spelt(family):
    """No text has most tokens side by side, so write some of each row's pairs, between nasty neighbours."""
    spec, rng, texts = real_spec(family), random.Random(0), []
    token_bytes = {id_: spelt for spelt, id_ in recognise(spec.definition).model.vocabulary.items()}
    for previous, row in enumerate(build_mask(spec)):
        forbidden = np.flatnonzero(np.unpackbits(row, bitorder="little").view(bool))
        for token in rng.choices(forbidden, k=4) if len(forbidden) else ():
            pair = (token_bytes[previous] + token_bytes[token]).decode(errors="ignore")
            texts.append(rng.choice(NASTY) + pair + rng.choice(NASTY))
    assert len(texts) > spec.id_limit
    result = sieve(spec, engine_of(spec, "reference"), [(texts, False)])
    assert result.hit <= (GPT2_WRONG_BITS if family == "gpt2" else set())


@pytest.mark.parametrize("family", [*FAMILIES, "forgebpe"])
def test_a_sample_of_the_corpus_has_no_forbidden_pair(family, corpus, corpus_sample):
    spec = corpus_spec(family, corpus)
    result = sieve(spec, engine_of(spec, "reference"), [(corpus_sample, False)])
    assert len(result.token) > 20_000
    assert result.hit == set()
    assert result.bits / spec.id_limit**2 > LEAST_SHARE[family]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*FAMILIES, "forgebpe"])
def test_no_text_of_the_corpus_has_a_forbidden_pair(family, corpus):
    spec = corpus_spec(family, corpus)
    result = sieve(spec, engine_of(spec, "auto"), ((texts, False) for texts in corpus_texts(corpus)))
    assert len(result.token) > 100_000
    assert result.hit == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_quick_tests_use_the_real_pipelines(family):
    def steps(content):
        """The library fills in defaults. `trim_offsets` changes no id."""
        loaded = Tokenizer.from_str(
            json.dumps(content | {"model": {"type": "BPE", "vocab": {}, "merges": []}})
        )
        saved = json.loads(loaded.to_str().replace('"trim_offsets":false', '"trim_offsets":true'))
        return saved["normalizer"], saved["pre_tokenizer"]

    assert steps(pipeline(family)) == steps(json.loads(real_file(family).read_bytes()))


def test_bytes_that_smollm2_drops_void_the_promise():
    spec = real_spec("smollm2")
    assert len(sieve(spec, engine_of(spec, "reference"), [([" t\x04he"], False)]).hit) == 1
