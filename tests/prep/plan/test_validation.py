"""A mixture's validation that stays the same, its file for each source, and a weight of 0."""

import json
import pickle

import numpy as np
import pytest

import shardmill as api
from tests.support.jobs import byte_tokens, prepare, refusal, shardmill, write_jsonl
from tests.support.phases import NAMES, mixed, mixing, rows_of, write_sources

pytestmark = pytest.mark.slow

VAL = (300, 200, 250)
BY_SOURCE = "output.val_name=val/{source}"


def first_documents(texts, most):
    ends = [len(byte_tokens(texts[: count + 1])) for count in range(len(texts))]
    return texts[: sum(end <= most for end in ends)]


def test_new_weights_move_a_share_of_the_head_into_train_but_not_a_sources_own_validation(tmp_path):
    write_sources(tmp_path)
    shares = ["split.mode=head", "split.val_tokens=900", "budget.train_tokens=2000"]
    one, two = (mixed(tmp_path, f"share{w[0]}", w, *shares) for w in [(6, 2, 2), (2, 4, 4)])
    assert rows_of(one, "val") & rows_of(two, "train")
    assert "validation of web, code, books changes with the weights" in one.result.err

    one = mixed(tmp_path, "one", (6, 2, 2), "budget.train_tokens=2000", val_tokens=VAL)
    two = mixed(tmp_path, "two", (2, 4, 4), "budget.tokens=1500", val_tokens=VAL)
    assert one.tokens("val") == two.tokens("val")
    assert not rows_of(one, "val") & (rows_of(one, "train") | rows_of(two, "train"))
    assert len(two.tokens("val") + two.tokens("train")) == 1500
    assert "validation" not in one.result.err + two.result.err


def test_a_source_without_validation_is_named(tmp_path):
    write_sources(tmp_path)
    by_hash = ["split.mode=hash", "split.fraction=0.04", "budget.train_tokens=2000"]
    output = mixed(tmp_path, "hash", (18, 1, 1), *by_hash)
    assert {name for name, _ in rows_of(output, "val")} == {"web"}
    planned = json.loads(mixing(tmp_path, "new", (18, 1, 1), *by_hash, "--json", command="plan").result.out)
    for name in NAMES:
        assert (f"mixture.{name} has no validation" in output.result.err) == (name != "web")
        assert (f"mixture.{name} seems to get no validation" in str(planned["warnings"])) == (name != "web")

    output = mixed(tmp_path, "own", (18, 1, 1), "budget.train_tokens=2000", val_tokens=(300, 0, 3))
    assert "mixture.code" not in output.result.err
    assert "mixture.books has no validation. It takes whole documents" in output.result.err


def test_a_source_whose_validation_input_fills_its_share_is_named(tmp_path):
    write_sources(tmp_path)
    write_jsonl(tmp_path / "held_out.jsonl", [f"held-out document {number}" for number in range(40)])
    held_out = f"mixture.code.val_path={tmp_path / 'held_out.jsonl'}"
    output = mixed(tmp_path, "shared", (1, 1, 1), held_out, "budget.tokens=1500")
    assert {name for name, _ in rows_of(output, "train")} == {"web", "books"}
    assert output.result.err.count("gives nothing to train") == 1
    assert "mixture.code gives nothing to train" in output.result.err

    output = mixed(tmp_path, "apart", (1, 1, 1), held_out, "budget.train_tokens=1500")
    assert len(rows_of(output, "val")) == 40
    assert "gives nothing to train" not in output.result.err


@pytest.mark.parametrize("setting", ["dedup.mode=minhash", "shuffle.mode=global"])
def test_an_earlier_sources_train_displaces_no_validation(tmp_path, setting):
    texts = write_sources(tmp_path)
    write_jsonl(tmp_path / "web.jsonl", texts["web"][:12] + texts["code"])
    settings = ["dedup.mode=exact", setting, "source.block_bytes=500", "budget.train_tokens=1500"]
    one, two = (mixed(tmp_path, str(w), (w, 10 - w), *settings, val_tokens=(300, 900)) for w in (1, 9))
    assert one.tokens("val") == two.tokens("val")
    assert not set(two.documents("val")) & set(two.documents("train"))
    assert two.manifest["sources"]["web"]["documents"]["dropped"]["duplicate"]


@pytest.mark.parametrize(
    "settings",
    [[], ["output.format=megatron"], ["pack.mode=concat", "pack.length=16"], ["output.format=text_jsonl"]],
    ids=str,
)
def test_each_source_has_a_validation_file(tmp_path, settings):
    texts = write_sources(tmp_path)
    settings = [*settings, BY_SOURCE, "budget.train_tokens=900", "output.shard_tokens=128"]
    output = mixed(tmp_path, "out", (1, 1, 1), *settings, val_tokens=(300, 0, 250))
    files = {name: each.get("val_file") for name, each in output.manifest["sources"].items()}
    suffix = output.names("train")[0].removeprefix("train_000")
    assert files == {"web": f"val/web{suffix}", "code": None, "books": f"val/books{suffix}"}
    assert {(row["source"], row["shard"]) for row in output.index() if row["split"] == "val"} == {
        (name, files[name]) for name in ("web", "books")
    }
    if suffix == ".bin":
        for name, most in {"web": 300, "books": 250}.items():
            tokens = byte_tokens(first_documents(texts[name], most))
            tokens = tokens[: len(tokens) - len(tokens) % (output.manifest["row_length"] or 1)]
            opened = pickle.loads(pickle.dumps(api.open(output.folder).documents("val", source=name)))
            assert output.shard(files[name]) == tokens == np.concatenate(list(opened)).tolist()
            assert api.open(output.folder).tokens("val", source=name)[:].tolist() == tokens
        for split, said in {
            "val": "Choose one of web, books",
            "train": "no train files of their own",
        }.items():
            with pytest.raises(api.UserError, match=said):
                api.open(output.folder).tokens(split, source="code")
    api.verify(output.folder)
    assert "already done" in mixed(tmp_path, "out", (1, 1, 1), *settings, val_tokens=(300, 0, 250)).result.err
    planned = mixing(
        tmp_path, "out", (1, 1, 1), *settings, "--json", val_tokens=(300, 0, 250), command="plan"
    )
    planned = json.loads(planned.result.out)
    assert (planned["shards"]["val"], [each["val_tokens"] for each in planned["sources"]]) == (
        2,
        [300, 0, 250],
    )


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"val_file": "val/web.bin"', '"val_file": "val/code.bin"', "it gives web the validation file"),
        ('"val_tokens": 300', '"val_tokens": 30', "it allows web 30 val tokens"),
    ],
)
def test_verify_checks_each_sources_validation(tmp_path, old, new, said):
    write_sources(tmp_path)
    output = mixed(tmp_path, "out", (1, 1, 1), BY_SOURCE, "budget.train_tokens=900", val_tokens=VAL)
    manifest = output.folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    result = shardmill("verify", output.folder)
    assert result.code == 1
    assert said in result.out + result.err


@pytest.mark.parametrize(
    ("budget", "setting"),
    [
        ("budget.tokens=1800", "dedup.mode=none"),
        ("budget.train_tokens=900", "dedup.mode=exact"),
        ("budget.tokens=1800", "shuffle.mode=global"),
    ],
)
def test_a_weight_of_0_gives_validation_and_no_train(tmp_path, budget, setting):
    write_sources(tmp_path)
    everything = mixed(tmp_path, "all", (1, 1, 1), budget, setting, val_tokens=(300, 200, 0))
    ablated = mixed(tmp_path, "one", (1, 0, 0), budget, setting, val_tokens=(300, 200, 0))
    assert ablated.tokens("val") == everything.tokens("val")
    assert {name for name, _ in rows_of(ablated, "train")} == {"web"}
    assert ablated.manifest["sources"]["books"]["documents"]["read"] == 0
    assert "warning" not in ablated.result.err.lower()
    api.verify(ablated.folder)
    planned = mixing(
        tmp_path, "one", (1, 0, 0), budget, setting, "--json", val_tokens=(300, 200, 0), command="plan"
    )
    assert json.loads(planned.result.out)["warnings"] == []


def test_a_weight_of_0_keeps_a_validation_input(tmp_path):
    texts = write_sources(tmp_path)
    settings = [f"mixture.web.val_path={tmp_path}/books.jsonl", "dedup.mode=exact", "budget.train_tokens=500"]
    output = mixed(tmp_path, "out", (0, 1), *settings)
    assert output.documents("val") == texts["books"]
    assert output.tokens() == byte_tokens(texts["code"])[:500]


@pytest.mark.parametrize(
    ("weights", "settings", "said"),
    [
        ((0, 0), [], "Every weight of the mixture is 0"),
        ((1, -1), [], "mixture.code.weight is below 0"),
        ((1, 1), ["mixture.web.val_tokens=5"], "It needs split.mode=head"),
        ((1, 1), ["split.mode=head", "mixture.web.val_tokens=-5"], "mixture.web.val_tokens=-5 is not valid"),
        ((1, 1), ["split.mode=head", "mixture.web.val_tokens=900"], "leaves nothing after the sources' 900"),
        ((1, 1), ["split.mode=head", "mixture.web.val_tokens=9"], "Set mixture.code.val_tokens"),
        ((1, 1), [BY_SOURCE, "split.mode=rows", "pack.mode=concat"], "mixes the sources within a row"),
        ((1, 1), ["mixture.index={path:a,weight:1}", "output.val_name={source}/v"], "uses index"),
        ((1, 1), [BY_SOURCE, "mixture.Web={path:a,weight:1}"], "differ only in case"),
        (
            (1, 1),
            ["output.val_name={source}", "mixture.train_1={path:a,weight:1}"],
            "no train shard could have",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, weights, settings, said):
    result = mixing(tmp_path, "out", weights, "budget.tokens=900", *settings).result
    assert result.code == 2
    assert said in result.err


def test_a_file_for_each_source_needs_a_mixture(tmp_path):
    assert "needs a mixture" in refusal(write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "out", BY_SOURCE)
    as_released = ["split.mode=every_nth", "split.every=2", "output.val_name={source}"]
    literal = prepare(write_jsonl(tmp_path / "b.jsonl", ["a", "b"]), tmp_path / "literal", *as_released)
    assert (literal.names("val"), "needs a mixture" in literal.result.err) == (["{source}.bin"], True)
