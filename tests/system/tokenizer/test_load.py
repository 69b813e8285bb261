"""Choosing and loading an engine, with large real tokenizers."""

import pytest

from prep.recipe import TokenizerSettings
from prep.tokenizer.guard import GuardedEngine
from prep.tokenizer.resolve import resolve_tokenizer
from prep.tokenizer.spec import Definition
from tests.prep.tokenizer.kernel.engines import Engines, as_texts
from tests.prep.tokenizer.test_guard import Clock, Paced
from tests.prep.tokenizer.test_load import assert_goes_to_the_reference
from tests.support.material import hub_file, vocabulary


@pytest.mark.parametrize(
    ("repository", "reason"),
    [("google-bert/bert-base-uncased", "WordPiece"), ("FacebookAI/xlm-roberta-base", "Unigram")],
)
def test_models_that_are_not_bpe(repository, reason):
    assert_goes_to_the_reference(Definition("tokenizers", hub_file(repository).read_bytes()), reason)


def test_a_large_reference_is_not_loaded_until_the_worker_has_run_a_while():
    gemma = resolve_tokenizer(TokenizerSettings(str(vocabulary("gemma3")))).definition
    engines = Engines(gemma)
    clock, loads, texts = Clock(), [], as_texts(["The wheel turns."])
    reference = Paced(engines.reference, clock, 1e6)

    def load():
        loads.append(clock.now)
        return reference

    guarded = GuardedEngine(Paced(engines.kernel, clock, 16), load, gemma, clock)
    for _ in range(40):
        guarded.encode(texts)
    assert 25 < loads[0] < 35
    assert reference.seen
