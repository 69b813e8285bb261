"""`after`: what a new output leaves out, whatever the earlier ones look like."""

import json

import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import shardmill as api
from prep.shape import earlier
from tests.support.jobs import byte_tokenizer, prepare, prose, refusal, write_jsonl
from tests.support.phases import mixed, mixing, rows_of, write_sources

pytestmark = pytest.mark.slow

TEXTS = prose(30, words=10)
PACKED = ["output.format=parquet", "pack.length=32"]


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """In place of the folder's own, whose many tasks only tests/system/shape/test_phases.py needs."""
    monkeypatch.setattr(earlier, "TOKENS_IN_A_TASK", 700)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


@pytest.fixture
def lower_case(tmp_path):
    """A tokenizer whose ids do not decode to the text."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: id_ for id_, symbol in enumerate(symbols)}, []))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Lowercase(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    (tmp_path / "lower").mkdir()
    tokenizer.save(str(tmp_path / "lower/tokenizer.json"))
    return [f"tokenizer.name={tmp_path}/lower", "tokenizer.eos=<|endoftext|>", "tokenizer.engine=reference"]


def rows(output, split=None):
    return sorted({entry["row"] for entry in output.index() if split in (None, entry["split"])})


def details(output):
    dropped = pq.read_table(output.folder / "dropped").to_pylist()
    return {row["row"]: json.loads(row["detail"]) for row in dropped if row["reason"] == "used_before"}


def test_a_second_phase_repeats_nothing_and_keeps_its_validation(tmp_path):
    write_sources(tmp_path)
    settings, val = ["shuffle.mode=block", "source.block_bytes=700"], (300, 200, 250)
    one = mixed(tmp_path, "one", (6, 2, 2), *settings, "budget.train_tokens=2500", val_tokens=val)
    settings += ["budget.train_tokens=1000"]
    again = mixed(tmp_path, "again", (2, 4, 4), *settings, val_tokens=val)
    assert rows_of(again, "train") <= rows_of(one, "train")

    settings += [f"after={one.folder}"]
    two = mixed(tmp_path, "two", (2, 4, 4), *settings, val_tokens=val)
    assert not rows_of(two, "train") & (rows_of(one, "train") | rows_of(one, "val"))
    assert (two.tokens("val"), len(two.tokens())) == (one.tokens("val"), 1000)
    assert two.manifest["documents"]["dropped"] == {"used_before": len(rows_of(one, "train"))}
    api.verify(two.folder)

    planned = mixing(tmp_path, "new", (2, 4, 4), *settings, "--json", val_tokens=val, command="plan").result
    assert [each["used_before"] for each in json.loads(planned.out)["sources"]] == pytest.approx(
        [1500, 500, 500], rel=0.1
    )
    short = mixing(
        tmp_path, "new", (1, 0, 0), *settings, "budget.train_tokens=2500", val_tokens=val, command="plan"
    )
    assert "mixture.web seems to give only" in short.result.err


@pytest.mark.parametrize(
    "settings",
    [
        ["output.format=megatron", "output.dtype=uint32"],
        ["output.format=llmc", "tokenizer.frame=bos", "output.shard_tokens=50"],
        ["tokenizer.frame=none"],
        ["output.format=text_jsonl", "output.shard_tokens=300"],
        ["output.format=text_parquet"],
        [
            *PACKED,
            "pack.mode=best_fit",
            "output.shard_tokens=128",
            "tokenizer.frame=both",
            "tokenizer.bos=256",
        ],
        [*PACKED, "pack.mode=concat", "split.mode=rows", "split.fraction=0.3", "output.shard_tokens=128"],
        [*PACKED, "pack.mode=concat", "split.mode=head", "split.val_tokens=150", "shuffle.mode=global"],
    ],
    ids=str,
)
def test_any_format_packing_and_frame(tmp_path, source, settings):
    one = prepare(source, tmp_path / "one", "budget.tokens=1100", *settings)
    two = prepare(source.rename(tmp_path / "renamed.jsonl"), tmp_path / "two", f"after=[{one.folder}]")
    assert two.documents() == [text for row, text in enumerate(TEXTS) if row not in rows(one)]


def test_a_tokenizer_that_changes_the_text(tmp_path, lower_case):
    source = write_jsonl(tmp_path / "a.jsonl", [text.upper() for text in TEXTS])
    for name, first, second in [
        ("earlier", lower_case, []),
        ("later", [], lower_case),
        ("both", lower_case, [*lower_case, "output.format=text_jsonl"]),
    ]:
        one = prepare(source, tmp_path / f"{name}1", "budget.tokens=1100", *first)
        two = prepare(source, tmp_path / f"{name}2", f"after={one.folder}", *second)
        assert rows(one) + rows(two) == list(range(len(TEXTS))), name


def test_a_source_whose_tokenizer_has_changed_the_text_gets_a_warning(tmp_path, source, lower_case):
    plain, lower = prepare(source, tmp_path / "plain"), prepare(source, tmp_path / "lower-ids", *lower_case)
    old = prepare(write_jsonl(tmp_path / "old.jsonl", ["a"]), tmp_path / "old", "output.format=text_jsonl")
    for shards, settings in [(plain, []), (lower, lower_case)]:
        new = prepare(shards.folder, f"{shards.folder}-next", f"after={old.folder}", *settings)
        assert ("Set source.path to the original text" in new.result.err) == (shards is lower)


def test_a_templates_special_tokens_are_recognised_under_another_tokenizer(tmp_path, source, lower_case):
    template = "source.template.default={text}<|endoftext|>end"
    one = prepare(source, tmp_path / "one", "budget.tokens=1100", template, *lower_case)
    remix = prepare(one.folder, tmp_path / "remix", *lower_case)
    for used in (one, remix):
        two = prepare(source, f"{used.folder}-next", f"after={used.folder}", template)
        assert rows(used) + rows(two) == list(range(len(TEXTS)))


@pytest.mark.parametrize(
    ("stored", "frame"), [(1, "bos"), (5, "eos"), (30, "bos"), (30, "eos"), (41, "eos"), (41, "bos")]
)
def test_a_cut_document_counts_as_used_and_takes_no_other_with_it(tmp_path, stored, frame):
    texts = [f"The {number} of them all is {'very ' * 4}ok." for number in range(4)]
    write_jsonl(tmp_path / "in/a.jsonl", texts)
    write_jsonl(tmp_path / "in/b.jsonl", ["The one", "The other"])
    budget = f"budget.tokens={len(texts[0]) + 1 + stored}"
    one = prepare(tmp_path / "in", tmp_path / "one", budget, f"tokenizer.frame={frame}")
    (tmp_path / "in/a.jsonl").rename(tmp_path / "in/a2.jsonl")
    two = prepare(tmp_path / "in", tmp_path / "two", f"after={one.folder}")
    assert two.documents() == [*texts[2:], "The one", "The other"]


def test_a_remix_passes_on_no_piece_from_a_sources_own_validation_file(tmp_path):
    texts, frame = write_sources(tmp_path), "tokenizer.frame=bos"
    settings = [*PACKED, "pack.mode=concat", "output.val_name=val/{source}", "budget.tokens=1500", frame]
    first = mixed(tmp_path, "first", (1, 1, 1), *settings, val_tokens=(200, 200, 200))
    remix = prepare(first.folder, tmp_path / "remix", frame)
    stored = bytes(0 if token == 256 else token for token in remix.tokens("val")).split(b"\0")[1:]
    assert stored
    assert set(stored) <= {text.encode() for each in texts.values() for text in each}


def test_a_cut_document_is_found_in_another_row_by_its_tokens_or_its_id(tmp_path):
    texts = [f"{'A licence heads each of these files. ' * 2}{number}{' code' * 9}" for number in range(5)]
    records = [{"text": text, "id": f"#{number}"} for number, text in enumerate(texts)]
    for name, stored, chosen in [("tokens", 90, texts), ("id", 50, records)]:
        budget = f"budget.tokens={len(texts[0]) + 1 + stored}"
        one = prepare(write_jsonl(tmp_path / "a.jsonl", chosen), tmp_path / f"{name}1", budget)
        moved = write_jsonl(tmp_path / "b.jsonl", [chosen[at] for at in (4, 0, 3, 2, 1)])
        two = prepare(moved, tmp_path / f"{name}2", f"after={one.folder}")
        assert two.documents() == texts[:1:-1], name


@pytest.mark.parametrize(
    "split",
    [
        ["split.mode=hash", "split.fraction=0.3"],
        ["split.mode=every_nth", "split.every=3"],
        ["split.mode=head", "split.val_tokens=300"],
    ],
    ids=str,
)
def test_validation_keeps_what_was_validated_on_and_gets_nothing_that_was_trained_on(tmp_path, source, split):
    one = prepare(source, tmp_path / "one", "budget.train_tokens=600", *split)
    two = prepare(source, tmp_path / "two", f"after={one.folder}", "source.block_bytes=400", *split)
    assert set(rows(two, "val")) & set(rows(one)) == set(rows(one, "val")) - set(rows(one, "train")) != set()
    assert rows(two, "train")
    assert not set(rows(two, "train")) & set(rows(one))
    api.verify(two.folder)


def test_a_validation_input_loses_only_what_was_trained_on(tmp_path, source):
    held_out = write_jsonl(tmp_path / "val.jsonl", ["kept", "trained on"])
    one = prepare(
        write_jsonl(tmp_path / "old.jsonl", ["trained on"]), tmp_path / "one", f"source.val_path={held_out}"
    )
    new = write_jsonl(tmp_path / "new.jsonl", ["kept", "new"])
    two = prepare(new, tmp_path / "two", f"source.val_path={held_out}", f"after={one.folder}")
    assert (two.documents("val"), two.documents()) == (["kept"], ["new"])


@pytest.mark.parametrize("format_", ["raw", "text_jsonl"])
def test_a_new_crawl_loses_near_copies_and_says_why(tmp_path, format_):
    old, new = (["word " + text for text in prose(4, seed, words=400)] for seed in (1, 2))
    one = prepare(write_jsonl(tmp_path / "old.jsonl", old[:2]), tmp_path / "one", f"output.format={format_}")
    other = prepare(write_jsonl(tmp_path / "old.jsonl", old[2:]), tmp_path / "other", "split.mode=every_nth")
    crawl = write_jsonl(
        tmp_path / "new.jsonl", [new[0], old[1], f"{old[0]} more", old[2], old[1], new[0], new[1]]
    )
    settings = [f"after=[{one.folder},{other.folder}]", "output.dropped=all"]
    assert f"{old[0]} more" in prepare(crawl, tmp_path / "exact", *settings).documents()

    two = prepare(crawl, tmp_path / "two", *settings, "dedup.mode=minhash")
    assert two.documents() == new[:2]
    assert details(two) == {
        1: {"output": 0, "split": "train", "match": "same", "document": 1},
        2: {"output": 0, "split": "train", "match": "near", "document": 0},
        3: {"output": 1, "split": "val", "match": "same", "document": 0},
        4: {"output": 0, "split": "train", "match": "same", "document": 1},
    }
    assert pq.read_table(two.folder / "dropped")["text"][0].as_py() == old[1]
    funnel = [(row["step"], row["dropped"]) for row in two.run["sources"][0]["funnel"]]
    assert funnel[-2:] == [("after", {"used_before": 4}), ("dedup", {"duplicate": 1})]
    assert "An earlier output holds it" in (two.folder / "report.html").read_text()
    api.verify(two.folder)


def test_a_used_start_does_not_make_the_job_read_everything(tmp_path):
    source, blocks = write_jsonl(tmp_path / "a.jsonl", prose(400, words=10)), "source.block_bytes=600"
    one = prepare(source, tmp_path / "one", "budget.tokens=2000", blocks)
    two = prepare(source, tmp_path / "two", "budget.tokens=500", blocks, f"after={one.folder}")
    assert two.run["parts_encoded"] + two.run["parts_reused"] < 20


def test_an_earlier_output_counts_by_its_content(tmp_path, source):
    one = prepare(source, tmp_path / "one", "budget.tokens=500")
    two = prepare(source, tmp_path / "two", f"after={one.folder}")
    moved = one.folder.rename(tmp_path / "moved, é")
    assert prepare(source, tmp_path / "copy", f"after={moved}").hashes() == two.hashes()
    assert "already done" in prepare(source, two.folder, f"after={moved}").result.err
    assert "after listed 1 output, and lists 0" in refusal(source, two.folder)
    assert (
        "does not list"
        in prepare(source, tmp_path / "three", f"after={two.folder}", "budget.tokens=99").result.err
    )

    prepare(source, moved, "budget.tokens=900", "output.overwrite=true")
    assert "after[0] is another output" in refusal(source, two.folder, f"after={moved}")


def test_python_takes_an_opened_output(tmp_path):
    common = {"tokenizer": {"name": byte_tokenizer()}, "execution": {"mode": "inline"}}
    one = api.prepare(source={"data": ["a", "b"]}, output={"uri": tmp_path / "one"}, **common)
    two = api.prepare(source={"data": ["b", "c"]}, output={"uri": tmp_path / "two"}, after=[one], **common)
    assert two.tokens()[:].tolist() == [ord("c"), 256]


def test_what_cannot_be_compared_is_refused(tmp_path, source):
    one, out = prepare(source, tmp_path / "one"), tmp_path / "two"
    assert "not a finished output" in refusal(source, out, f"after={tmp_path}")
    assert "empty path" in refusal(source, out, "after=")
    assert "own output.uri" in refusal(source, one.folder, f"after={one.folder}/", "output.overwrite=true")
    assert "already hold every document" in refusal(source, out, f"after={one.folder}")
    shard = one.folder / "train_000.bin"
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    assert "train_000.bin has been changed" in refusal(source, tmp_path / "three", f"after={one.folder}")
    shard.unlink()
    assert "train_000.bin is missing" in refusal(source, out, f"after={one.folder}")
