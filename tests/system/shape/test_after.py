"""`after` with the outputs of earlier releases, with token shards, on S3, on Ray, and after a stop."""

import gzip
import json
from pathlib import Path

import pytest

from prep.formats import FORMATS
from tests.first_release import jobs as first_release
from tests.support.jobs import Output, job_arguments, prepare, prose, shardmill, write_jsonl
from tests.support.material import GPT2
from tests.support.stopping import stopping_at
from tests.test_stored import SOURCE, STORED

TEXTS = prose(200, words=30)


@pytest.mark.parametrize("name", ["raw", "best_fit", "mixture"])
def test_an_output_of_the_first_release(tmp_path, name):
    old = Output(first_release.HERE / "outputs" / name)
    inputs = {}
    for file, opener in {"web.jsonl": open, "more.jsonl.gz": gzip.open}.items():
        with opener(first_release.HERE / "input" / file, "rb") as lines:
            inputs[file] = [json.loads(line)["text"] or "" for line in lines]
    texts, used = (
        [*inputs["web.jsonl"], "New."],
        {inputs[entry["file"]][entry["row"]] for entry in old.index()},
    )
    source = write_jsonl(tmp_path / "renamed.jsonl", texts)
    output = prepare(source, tmp_path / "out", f"after={old.folder}", f"tokenizer.name={GPT2}")
    kept = [texts[entry["row"]] for entry in output.index()]
    assert used
    assert kept == [text for text in texts if text.strip() and text not in used]


@pytest.mark.parametrize("name", FORMATS)
def test_a_stored_output_of_each_format(tmp_path, name):
    folder = STORED / f"v{FORMATS[name].version}/{name}"
    (tmp_path / "a.jsonl").write_text(SOURCE.read_text() + '{"text": "New."}\n')
    assert prepare(tmp_path / "a.jsonl", tmp_path / "out", f"after={folder}").documents() == ["New."]


@pytest.mark.parametrize("settings", [[], ["output.format=text_jsonl"], [f"tokenizer.name={GPT2}"]], ids=str)
def test_token_shards_as_the_source(tmp_path, settings):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    tokens = prepare(source, tmp_path / "tokens")
    one = prepare(source, tmp_path / "one", "budget.tokens=5000", "shuffle.mode=global", *settings)
    two = prepare(tokens.folder, tmp_path / "two", f"after={one.folder}")
    used = {entry["row"] for entry in one.index()}
    assert two.documents() == [text for row, text in enumerate(TEXTS) if row not in used]
    assert not list(two.folder.rglob("*.part"))


@pytest.fixture
def second_phase(tmp_path):
    """The arguments of a job that compares in all ways at once, and the hashes that it must give."""
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS + [f"{text} more" for text in TEXTS[:60]])
    shape = ["split.mode=head", "split.val_tokens=2000", "source.block_bytes=6k"]
    kinds = {"own": [], "text": ["output.format=text_parquet"], "other": [f"tokenizer.name={GPT2}"]}
    for seed, (name, settings) in enumerate(kinds.items()):
        order = ["shuffle.mode=global", f"shuffle.seed={seed}"]
        prepare(source, tmp_path / name, *shape, *order, *settings, "budget.tokens=4000")
    after = f"after=[{','.join(str(tmp_path / name) for name in kinds)}]"
    settings = [*shape, after, "dedup.mode=minhash", "budget.train_tokens=5000", "output.dropped=all"]
    return job_arguments(source, tmp_path / "out", *settings), prepare(
        source, tmp_path / "inline", *settings
    ).hashes()


def test_ray_and_s3_give_the_inline_bytes(second_phase, tmp_path, s3, cluster):
    arguments, expected = second_phase
    uris = {name: s3.new_folder() for name in ("own", "text", "other")}
    for name, uri in uris.items():
        for path in filter(Path.is_file, (tmp_path / name).rglob("*")):
            s3.upload(path, f"{uri}/{path.relative_to(tmp_path / name)}")
    assert (
        shardmill(*arguments, f"after=[{','.join(uris.values())}]", f"output.uri={tmp_path}/from_s3").code
        == 0
    )
    assert Output(tmp_path / "from_s3").hashes() == expected
    result = cluster.shardmill(*arguments, "execution.mode=ray")
    assert result.code == 0, result.err
    assert Output(tmp_path / "out").hashes() == expected


def test_a_stop_and_damage_to_scratch_change_no_byte(second_phase, tmp_path):
    arguments, expected = second_phase
    for calls, name in [(2, "store_bucket"), (5, "look_up"), (3, "dropping")]:
        with stopping_at(calls, "prep.shape.used_keys", name):
            assert shardmill(*arguments).code == 130
    for keys in (files := list((tmp_path / "out").rglob("*.rows"))):
        keys.write_bytes(keys.read_bytes()[:-9])
    assert files
    assert shardmill(*arguments).code == 0
    assert Output(tmp_path / "out").hashes() == expected
