"""Choosing and loading an engine, with large real tokenizers."""

import pytest

from prep.recipe import TokenizerSettings
from prep.tokenizer.guard import GuardedEngine
from prep.tokenizer.load import EnginePlan, prepare_engine
from prep.tokenizer.resolve import resolve_tokenizer
from tests.prep.tokenizer.kernel.engines import OTHER_MODELS, Engines, as_texts, definition_of
from tests.prep.tokenizer.test_guard import Clock, Paced
from tests.support.material import vocabulary


@pytest.mark.parametrize("family", OTHER_MODELS)
def test_unigram_and_wordpiece_pass_the_probes(family):
    assert prepare_engine(definition_of(family), "auto", markup=True) == EnginePlan("kernel")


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
