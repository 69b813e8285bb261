"""The transform `classifier` with a `transformers` model, against `transformers` itself."""

import json
import shutil
import statistics

import numpy as np
import pytest

import shardmill as api
from prep.errors import JobError
from prep.output.lease import LEASE
from prep.transforms.classifier import find
from prep.transforms.classifier.scoring import Scorer
from tests.support.classifiers import (
    DROP_SHORT,
    HOLD,
    SHOW,
    options,
    reference_logits,
    save_tiny_model,
    scores_in,
)
from tests.support.cluster import running_cluster
from tests.support.gate import Gate
from tests.support.jobs import (
    Output,
    byte_tokenizer,
    job_arguments,
    prepare,
    prose,
    refusal,
    shardmill,
    write_jsonl,
)
from tests.support.material import needs_torch
from tests.support.processes import start, wait_until

pytestmark = needs_torch
DOCUMENTS = prose(60, words=25)
SMALL_BLOCKS = "source.block_bytes=2400"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LABELS = {0: "spam", 1: "fine", 2: "good"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def expected(bert):
    return dict(zip(DOCUMENTS, reference_logits(bert, DOCUMENTS)[:, 0].tolist(), strict=True))


@pytest.fixture(scope="module")
def median(expected):
    return statistics.median(expected.values())


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in/a.jsonl", DOCUMENTS)


@pytest.fixture
def scored(monkeypatch):
    """The texts that this process has sent to a model."""
    texts, score = [], Scorer._score

    def noting(self, model, new):
        texts.extend(text for _, text in new)
        return score(self, model, new)

    monkeypatch.setattr(Scorer, "_score", noting)
    return texts


def above(expected, threshold):
    return [text for text in DOCUMENTS if expected[text] >= threshold]


def pinned(folder, dtype="float32", label=None):
    return find.pin_model(str(folder), find.list_model(str(folder)), label, None, dtype, "auto")


def test_one_output_is_the_score_and_a_low_one_drops_the_document(source, tmp_path, bert, expected, median):
    output = prepare(source, tmp_path / "out", *options(bert, min_score=median), SHOW)
    assert list(scores_in(output)) == above(expected, median)
    assert scores_in(output) == pytest.approx(
        {text: expected[text] for text in above(expected, median)}, abs=1e-5
    )
    assert "30 low_score" in output.result.out


@pytest.mark.parametrize(
    ("kind", "config", "activate"),
    [
        ("Bert", {}, lambda logits: logits.softmax(1)),
        ("Bert", {"problem_type": "multi_label_classification"}, lambda logits: logits.sigmoid()),
        ("Roberta", {"problem_type": "regression", "max_position_embeddings": 201}, lambda logits: logits),
        ("Llama", {}, lambda logits: logits.softmax(1)),
        ("Llama", {"pad_token_id": None}, lambda logits: logits.softmax(1)),
        ("ConvBert", {"embedding_size": 32}, lambda logits: logits.softmax(1)),  # Padding changes its scores.
    ],
)
def test_several_labels_and_other_kinds_of_model(tmp_path, monkeypatch, kind, config, activate):
    from prep.transforms.classifier.network import Network

    model = save_tiny_model(tmp_path / "model", f"{kind}ForSequenceClassification", id2label=LABELS, **config)
    texts, pinned_model = DOCUMENTS[:12], pinned(model, label="good")
    wanted = activate(reference_logits(model, texts))[:, 2].tolist()
    network, inputs = Network(pinned_model, "cpu"), list(map(pinned_model.load_tokenizer(), texts))
    assert network(inputs).tolist() == pytest.approx(wanted, abs=1e-5)
    monkeypatch.setattr("prep.transforms.classifier.network.BATCH_TOKENS", 512)
    network._device = "gpu"  # The weights stay on the CPU, and get a GPU's padded batches.
    assert network(inputs).tolist() == pytest.approx(wanted, abs=1e-4)
    assert pinned_model.can_pad == (kind != "ConvBert" and "pad_token_id" not in config)


def test_a_gpu_that_fails_to_take_the_model_is_named(bert, monkeypatch):
    import torch

    from prep.transforms.classifier.network import Network

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation.")

    model = pinned(bert)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.nn.Module.to", fail)
    with pytest.raises(JobError, match=r"The GPU cannot take .*: CUDA out of memory\. .* device to cpu"):
        Network(model, "gpu")


def test_a_real_model_from_the_hub(tmp_path):
    texts = [
        "A fine, moving film.",
        "Dull — and far too long!\n\nÇa ne va pas. [SEP]",
        "Not bad at all. " * 2000,
    ]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    output = prepare(source, tmp_path / "out", *options(SST2, label="POSITIVE"), SHOW)
    wanted = reference_logits(SST2, texts, 512).softmax(1)[:, 1].tolist()
    assert list(scores_in(output).values()) == pytest.approx(wanted, abs=1e-5)


def test_a_long_text_gives_the_tokens_that_all_of_it_would(bert):
    from transformers import AutoTokenizer

    tokenize, reference = pinned(bert).load_tokenizer(), AutoTokenizer.from_pretrained(bert)
    cut_words = [" " * spaces + "a " * 150 + "b" * 400 + " c" * 300 for spaces in range(2100, 2400, 7)]
    for text in [*cut_words, *prose(10, words=3000), "x" * 20_000, " " * 20_000 + "end"]:
        assert tokenize(text)[0].tolist() == reference(text, truncation=True, max_length=200)["input_ids"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_no_bit_of_a_score_depends_on_the_other_documents(bert, expected, device, dtype):
    from prep.transforms.classifier.network import Network

    network = Network(model := pinned(bert, dtype), device)
    inputs = list(map(model.load_tokenizer(), DOCUMENTS))
    scores, order = network(inputs), np.random.default_rng(0).permutation(len(inputs))
    for some in np.split(order, [1, 2, 5, 40]):
        assert network([inputs[at] for at in some]).tolist() == scores[some].tolist()
    assert scores.tolist() == pytest.approx(list(expected.values()), abs=1e-4 if dtype == "float32" else 0.5)


def test_the_bytes_depend_on_neither_threads_nor_what_was_stored(tmp_path, bert):
    import torch

    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "n": len(text) % 100} for text in DOCUMENTS])
    settings, threads = [*options(bert), SMALL_BLOCKS], torch.get_num_threads()
    prepare(source, tmp_path / "a/some", *settings, "execution.workers=3", "source.filter.min.n=60")
    after_some = prepare(source, tmp_path / "a/all", *settings, SHOW)
    assert after_some.hashes() == prepare(source, tmp_path / "b/all", *settings, SHOW).hashes()
    assert torch.get_num_threads() == threads


def test_each_text_is_scored_once_and_only_if_it_is_kept(source, tmp_path, bert, expected, median, scored):
    prepare(source, tmp_path / "one", DROP_SHORT, *options(bert, min_score=median), SMALL_BLOCKS)
    assert sorted(scored) == sorted(text for text in DOCUMENTS if len(text) > 100)
    prepare(source, tmp_path / "two", *options(bert, min_score=median), SMALL_BLOCKS)
    assert sorted(scored) == sorted(DOCUMENTS)
    # A new threshold, output and column, with copies of the input and of the model.
    copy, model = shutil.copytree(source.parent, tmp_path / "copy"), shutil.copytree(bert, tmp_path / "model")
    settings = options(model, min_score=median + 0.2, column="edu", device="cpu")
    assert prepare(copy, tmp_path / "three", *settings, SMALL_BLOCKS).documents() == above(
        expected, median + 0.2
    )
    assert len(scored) == len(DOCUMENTS)
    assert not list(tmp_path.rglob(".scratch"))


def test_other_weights_or_settings_or_texts_are_scored_anew(source, tmp_path, scored):
    model = save_tiny_model(tmp_path / "model")
    for number, settings in enumerate([{}, {"dtype": "bfloat16"}, {"max_tokens": 20}], start=1):
        prepare(source, tmp_path / str(number), *options(model, **settings))
        assert len(scored) == number * len(DOCUMENTS)
    save_tiny_model(model, seed=1)
    assert "another job" in refusal(source, tmp_path / "1", *options(model))
    prepare(source, tmp_path / "4", *options(model))
    write_jsonl(source, [edited := DOCUMENTS[0].replace("0", "7"), *DOCUMENTS[1:]])  # Of the same size.
    prepare(source, tmp_path / "5", *options(model))
    assert scored[4 * len(DOCUMENTS) :] == [edited]


def test_scores_in_a_bucket(source, tmp_path, bert, expected, median, scored, s3):
    folder = s3.new_folder()
    prepare(source, f"{folder}/one", *options(bert))
    settings = [*options(bert, min_score=median), f"scores.uri={folder}/.shardmill-scores"]
    assert prepare(source, tmp_path / "two", *settings).documents() == above(expected, median)
    assert len(scored) == len(DOCUMENTS)


def test_scores_within_the_input_are_not_read_as_input(source, bert):
    for name in ("one", "two"):
        output = prepare(
            source.parent, source.parent / name, *options(bert), f"scores.uri={source.parent}/scores"
        )
        assert output.documents() == DOCUMENTS


def test_plan_scores_its_sample_and_stores_nothing(source, tmp_path, bert, median, scored):
    result = shardmill("plan", *job_arguments(source, tmp_path / "out", *options(bert, min_score=median))[1:])
    assert (result.code, "low_score" in result.out) == (0, True), result
    assert sorted(scored) == sorted(DOCUMENTS[: len(scored)])  # A slow machine samples fewer.
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(("shift", "code"), [(0, 0), (-5e-4, 0), (-1, 1)])
def test_verify_allows_for_another_machines_rounding(tmp_path, bert, expected, monkeypatch, shift, code):
    source = write_jsonl(tmp_path / "a.jsonl", DOCUMENTS[:1])
    prepare(source, tmp_path / "out", *options(bert, min_score=f"{expected[DOCUMENTS[0]] - 1e-4:.6f}"))
    scores = Scorer.scores
    monkeypatch.setattr(Scorer, "scores", lambda *given: [each + shift for each in scores(*given)])
    result = shardmill("verify", tmp_path / "out")
    assert (result.code, "1 of 1 sampled" in result.out or bool(code)) == (code, True), result


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize(
    ("made", "spoil", "settings", "words"),
    [
        ({"id2label": LABELS}, None, {}, "several labels. Set `label` to one of: spam, fine, good"),
        ({"id2label": LABELS}, None, {"label": "god"}, "no label god. Did you mean good?"),
        ({"id2label": LABELS}, None, {"label": "good", "min_score": 3}, "between 0 and 1"),
        ({"kind": "BertForMaskedLM"}, None, {}, "scores would be random"),
        (
            {"kind": "BertModel"},
            lambda at: edit_config(at, architectures=None),
            {},
            "no weights for classifier",
        ),
        ({}, lambda at: edit_config(at, auto_map={"AutoModel": "mine.Mine"}), {}, "needs code of its own"),
        ({}, lambda at: (at / "tokenizer.json").unlink(), {}, "has no tokenizer.json"),
        ({}, lambda at: (at / "model.safetensors").write_bytes(b"cut"), {}, "cannot load"),
        ({}, lambda at: (at / "model.safetensors").unlink(), {}, "does not hold both"),
        ({}, None, {"max_tokens": 201}, "from 3 to 200 tokens"),
        ({}, None, {"column": "text"}, "Set `column`"),
    ],
)
def test_what_cannot_score_is_refused_before_anything_starts(source, tmp_path, made, spoil, settings, words):
    model = save_tiny_model(tmp_path / "model", **made)
    if spoil:
        spoil(model)
    assert words in refusal(source, tmp_path / "out", *options(model, **settings))
    assert {path.name for path in tmp_path.iterdir()} == {"in", "model"}


def test_a_missing_torch_or_gpu_or_place_for_scores_is_named(source, tmp_path, bert, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "classifier.device=cpu" in refusal(source, tmp_path / "out", *options(bert, device="gpu"))
    assert "scores.uri: cannot write" in refusal(
        source, tmp_path / "out", *options(bert), f"scores.uri={source}"
    )
    monkeypatch.setattr(find, "find_spec", lambda name: None)
    assert "shardmill[torch]" in refusal(source, tmp_path / "out", *options(bert))


def test_a_killed_job_keeps_its_scores_and_ends_with_the_same_bytes(tmp_path, bert, scored):
    gate = Gate(tmp_path / "gate")
    source = write_jsonl(tmp_path / "a.jsonl", [*DOCUMENTS[:40], gate.document, *DOCUMENTS[40:]])
    settings = [*options(bert), HOLD, SHOW, SMALL_BLOCKS]
    process = start(*job_arguments(source, tmp_path / "killed/out", *settings, "execution.workers=1"))
    wait_until(gate.visitors, process)
    process.kill()
    process.wait()
    gate.open()
    (tmp_path / "killed/out" / LEASE).unlink()  # Or the next run would wait for it to expire.
    resumed = prepare(source, tmp_path / "killed/out", *settings)
    assert DOCUMENTS[0] not in scored
    assert resumed.hashes() == prepare(source, tmp_path / "whole/out", *settings).hashes()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_two_models_share_one_gpu_beside_one_cpu_and_give_the_inline_bytes(
    source, tmp_path, bert, monkeypatch
):
    """The driver is this process, so only the one actor has to import torch. The GPU may be only Ray's."""
    other = save_tiny_model(tmp_path / "other", seed=1)
    settings = [*options(other, "other", column="b"), *options(bert), SHOW, SMALL_BLOCKS]
    inline = prepare(source, tmp_path / "inline/out", *settings)
    monkeypatch.setattr("ray._private.auto_init_hook.enable_auto_connect", False)
    with running_cluster(agents=False, num_cpus=1, num_gpus=1) as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.nodes.address)
        on_ray = prepare(source, tmp_path / "ray/out", *settings, "execution.mode=ray", "execution.workers=1")
    assert on_ray.hashes() == inline.hashes()


@pytest.mark.parametrize(
    ("device", "mode"), [("cpu", "inline"), pytest.param("gpu", "ray", marks=pytest.mark.cuda)]
)
def test_from_python(tmp_path, bert, expected, median, device, mode):
    transforms = {"classifier": {"model": str(bert), "min_score": median, "device": device}}
    api.prepare(
        "text",
        source={"data": DOCUMENTS, "transforms": transforms},
        tokenizer={"name": str(byte_tokenizer())},
        output={"uri": str(tmp_path / "out")},
        execution={"mode": mode, "workers": 1},
    )
    assert Output(tmp_path / "out").documents() == above(expected, median)
