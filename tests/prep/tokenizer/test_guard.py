"""The guard, around kernels that are wrong on purpose and with a clock that the test moves."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from prep.errors import JobError
from prep.tokenizer import abridged, guard
from prep.tokenizer.engine import Mismatch, joined_text
from prep.tokenizer.guard import EXCERPT_BYTES, GuardedEngine
from prep.tokenizer.kernel.engine import KernelEngine
from prep.tokenizer.load import EnginePlan, load_engine, prepare_engine
from tests.prep.tokenizer.kernel.engines import Engines, as_texts, definition_of
from tests.prep.tokenizer.kernel.texts import random_words
from tests.support.jobs import job_arguments, prepare, prose, shardmill, write_jsonl
from tests.support.material import GPT2

RIGHT_ENCODE = KernelEngine.encode


@pytest.fixture(scope="module")
def definition():
    return definition_of("gpt2")


@pytest.fixture(scope="module")
def engines(definition):
    return Engines(definition)


def spoil_kernel(monkeypatch, word, *, only_with_control=False):
    """Make the kernel's last id wrong in each document that holds a word."""

    def encode(self, texts, *, control=False):
        encoded = RIGHT_ENCODE(self, texts, control=control)
        tokens = encoded.tokens.copy()
        if control or not only_with_control:
            tokens[np.cumsum(encoded.lengths)[[word in text for text in texts.to_pylist()]] - 1] ^= 1
        return replace(encoded, tokens=tokens)

    monkeypatch.setattr(KernelEngine, "encode", encode)


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class Paced:
    """An engine that moves the clock as if it ran at a given speed, and keeps what it was given."""

    def __init__(self, engine, clock, bytes_per_second):
        self.engine, self.clock, self.speed, self.seen = engine, clock, bytes_per_second, []

    def encode(self, texts, *, control=False):
        self.clock.now += 1e-4 + len(joined_text(texts)[0]) / self.speed
        self.seen.append(texts)
        return self.engine.encode(texts, control=control)


@pytest.mark.parametrize("word", ["miller's", "1234567", "\u98a8\u8eca", "\r\n", "<|endoftext|>"])
def test_a_wrong_kernel_fails_the_probes_even_after_a_right_one_passed(definition, monkeypatch, word):
    assert prepare_engine(definition, "auto") == EnginePlan("kernel")
    spoil_kernel(monkeypatch, word)
    with pytest.raises(JobError, match=r"On the probe .* differ from token \d+.*tokenizer.engine=reference"):
        prepare_engine(definition, "auto")
    assert prepare_engine(definition, "reference") == EnginePlan("reference")


def test_the_probes_run_with_control_tokens_too(definition, monkeypatch):
    spoil_kernel(monkeypatch, "<|endoftext|>", only_with_control=True)
    with pytest.raises(JobError, match="On the probe"):
        prepare_engine(definition, "auto")


@pytest.mark.parametrize("repeats", [100, 10_000], ids=["whole", "excerpt"])
def test_a_difference_in_the_first_batch_names_its_document(definition, monkeypatch, repeats):
    spoil_kernel(monkeypatch, "quern")
    engine = load_engine(definition, prepare_engine(definition, "auto"))
    with pytest.raises(Mismatch, match=r"In bytes [\d,]+ to [\d,]+ of the document, .* differ") as caught:
        engine.encode(as_texts(["unseen", "a", "", "b", "the quern \u98a8" * repeats, "c"])[1:])
    assert caught.value.document == 3
    sent = pickle.loads(pickle.dumps(caught.value))
    assert (sent.document, str(sent)) == (3, str(caught.value))


@pytest.mark.parametrize("reference_speed", [1e5, 2e6])
def test_the_sample_takes_under_5_percent_of_the_time_and_goes_on_to_the_end(
    definition, engines, reference_speed
):
    clock, texts = Clock(), random_words(0, 200_000)
    kernel, reference = Paced(engines.kernel, clock, 3e6), Paced(engines.reference, clock, reference_speed)
    guarded, checks = GuardedEngine(kernel, lambda: reference, definition, clock), []
    for _ in range(60):
        encoded = guarded.encode(texts)
        checks.append(len(reference.seen))
    assert 0.95 * clock.now < 60 * 200_000 / 3e6
    assert 1 <= checks[0] < checks[30] < checks[-1]
    assert max(len(joined_text(sample)[0]) for sample in reference.seen) <= EXCERPT_BYTES
    assert np.array_equal(encoded.tokens, engines.kernel.encode(texts).tokens)
    assert encoded.reference_bytes == 0


def test_the_sample_is_seeded_and_spread_over_the_batch(definition, engines):
    def sample():
        clock = Clock()
        kernel, reference = Paced(engines.kernel, clock, 1e4), Paced(engines.reference, clock, 1e6)
        guarded = GuardedEngine(kernel, lambda: reference, definition, clock)
        guarded.encode(as_texts([f"{number}" for number in range(1000, 2000)]))
        return [int(texts[0].as_py()) for texts in reference.seen]

    assert sample() == sample()
    assert {number // 250 for number in sample()} == {4, 5, 6, 7}


def test_batches_with_no_text_pass(definition):
    engine = load_engine(definition, EnginePlan("kernel"))
    assert engine.encode(as_texts([])).lengths.tolist() == []
    assert engine.encode(as_texts(["", ""])).lengths.tolist() == [0, 0]


@pytest.fixture
def _every_reference_is_slow_to_load(monkeypatch):
    monkeypatch.setattr(guard, "_LOADED_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(guard, "_LOADED_BYTES_PER_SECOND", 1)


@pytest.mark.usefixtures("_every_reference_is_slow_to_load")
@pytest.mark.parametrize("can_be_abridged", [True, False])
def test_no_ids_are_returned_until_a_check_has_passed(definition, engines, monkeypatch, can_be_abridged):
    if not can_be_abridged:
        definition = replace(definition, kind="tiktoken")
    spoil_kernel(monkeypatch, "quern")
    guarded = GuardedEngine(engines.kernel, lambda: engines.reference, definition)
    guarded.encode(as_texts([""]))
    for _ in range(2):
        with pytest.raises(Mismatch):
            guarded.encode(as_texts(["the wheel", "the quern"]))


@pytest.mark.usefixtures("_every_reference_is_slow_to_load")
def test_the_whole_reference_decides_where_the_abridged_one_differs(definition, engines, monkeypatch):
    abridge, texts = abridged.abridge, as_texts(["the millstone"])
    monkeypatch.setattr(abridged, "abridge", lambda definition, _: abridge(definition, ["the"]))
    reference = Paced(engines.reference, Clock(), 1)
    GuardedEngine(engines.kernel, lambda: reference, definition).encode(texts)
    assert reference.seen == [texts]


@pytest.mark.parametrize(
    ("scratch", "remedy"),
    [
        ([], "execution.force=true"),
        (["scratch.uri=scratch", "scratch.keep=true"], "tokenizer.engine=reference"),
    ],
    ids=["own", "kept"],
)
def test_a_rerun_publishes_no_part_that_a_wrong_kernel_made(tmp_path, monkeypatch, scratch, remedy):
    """The sample misses the first file's fault, and a later block's stops the job."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in/a.jsonl", [*prose(100), "quern"])
    write_jsonl(tmp_path / "in/b.jsonl", [*prose(100), "last"])
    settings = [f"tokenizer.name={GPT2}", "source.block_bytes=8k", "execution.workers=1", *scratch]

    def stop_at_the_last(self, texts, *, control=False):
        if "last" in texts.to_pylist():
            raise Mismatch("The engines differ.", 0)
        return self._kernel.encode(texts, control=control)

    with monkeypatch.context() as patched:
        spoil_kernel(patched, "quern")
        patched.setattr(GuardedEngine, "encode", stop_at_the_last)
        stopped = shardmill(*job_arguments("in", "out", *settings))
    assert (stopped.code, "so they were removed" in stopped.err) == (1, True)
    refused = shardmill(*job_arguments("in", "out", *settings))  # Its sample would find no fault.
    assert (refused.code, "An earlier run of this job found the kernel wrong" in refused.err) == (1, True)
    rerun = prepare("in", "out", *settings, remedy)
    assert not list(tmp_path.rglob("*kernel-fault*"))
    assert rerun.run["parts_reused"] == 0
    assert rerun.tokens() == prepare("in", "right", f"tokenizer.name={GPT2}").tokens()
