"""Text output, against the job that writes tokens from the same settings."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prep
from prep.formats import text as text_formats
from prep.formats.json_strings import escaped
from prep.shape import mixture, shuffle
from tests.support.jobs import job_arguments, prepare, prose, refusal, shardmill, write_jsonl
from tests.support.pages import HOSTILE, Page
from tests.support.text import TEXT_FORMATS, rows, texts

pytestmark = pytest.mark.slow

TEXTS = [*prose(60, words=12), 'a "quoted"\\ \n\r\t\0\x1f\x7f \u2028 三 😀', " ", *prose(5, words=12)]
RECORDS = [{"id": f"d{at}", "text": text, "group": at % 7} for at, text in enumerate(TEXTS)]
SMALL = "source.block_bytes=2500", "output.shard_tokens=1000"
JSONL, PARQUET = "output.format=text_jsonl", "output.format=text_parquet"
EVERY_NTH = "split.mode=every_nth", "split.every=5"


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(text_formats, "BYTES_IN_A_GROUP", 600)
    monkeypatch.setattr(text_formats, "BYTES_WRITTEN_AT_ONCE", 600)
    monkeypatch.setattr(shuffle, "TOKENS_IN_A_WINDOW", 2000)
    monkeypatch.setattr(shuffle, "TOKENS_IN_A_BUCKET", 1500)
    monkeypatch.setattr(mixture, "TOKENS_IN_A_WINDOW", 2000)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("source") / "a.jsonl", RECORDS)


def size(text):
    return len(text.encode()) + 1


def up_to(documents, tokens):
    """The documents through the one that reaches so many tokens."""
    count = next(at for at in range(len(documents) + 1) if sum(map(size, documents[:at])) >= tokens)
    return documents[:count]


def shards(output):
    return {name: output.shard(name) for split in ("val", "train") for name in output.names(split)}


@given(st.lists(st.text(st.sampled_from('ab"\\\n\0\x1f é😀'), max_size=200) | st.text()), st.integers(0, 2))
def test_any_text_is_escaped_as_pythons_json_does(strings, skipped):
    expected = [json.dumps(each, ensure_ascii=False)[1:-1].encode() for each in strings[skipped:]]
    assert escaped(pa.array(strings, pa.large_string())[skipped:]).to_pylist() == expected


@pytest.mark.parametrize("compression", ["zstd", "gzip", "none"])
@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_it_holds_whole_documents_whatever_the_blocks(source, tmp_path, name, compression):
    settings = f"output.format={name}", f"output.compression={compression}", SMALL[1]
    output = prepare(source, tmp_path / "out", *settings)
    assert rows(output) == [
        each | {"token_count": size(each["text"])} for each in RECORDS if each["text"] != " "
    ]
    assert list(rows(output)[0]) == ["text", "id", "token_count", "group"]
    listed = [file for file in output.manifest["files"] if file["split"]]
    assert len(listed) > 3
    assert max(file["tokens"] for file in listed) <= 1000
    if name == "text_jsonl":
        assert (
            listed[0]["name"] == "train_000.jsonl" + {"zstd": ".zst", "gzip": ".gz", "none": ""}[compression]
        )
    else:
        codec = pq.read_metadata(output.folder / listed[0]["name"]).row_group(0).column(0).compression
        assert codec == {"zstd": "ZSTD", "gzip": "GZIP", "none": "UNCOMPRESSED"}[compression]
    in_small_blocks = prepare(source, tmp_path / "other", *settings, SMALL[0])
    assert in_small_blocks.manifest["files"] == output.manifest["files"]
    result = shardmill("verify", output.folder, "--samples=9999")
    assert (result.code, "66 of 66 sampled" in result.out) == (0, True), result


@pytest.mark.parametrize(
    "settings",
    [
        (JSONL, *EVERY_NTH, "shuffle.mode=block"),
        (PARQUET, "split.mode=hash", "split.fraction=0.3", "split.column=group", "dedup.mode=exact"),
        (JSONL, *EVERY_NTH, "shuffle.mode=global", "dedup.mode=exact", "source.filter.min_tokens=40"),
        (PARQUET, "shuffle.mode=global", "dedup.mode=minhash", "source.filter.max_tokens=90"),
    ],
    ids=" ".join,
)
def test_tokenizing_its_folder_gives_the_shards_of_one_step(source, tmp_path, settings):
    text = prepare(source, tmp_path / "text", *settings, *SMALL)
    one_step = prepare(source, tmp_path / "one", *settings[1:], *SMALL)
    second_step = prepare(text.folder, tmp_path / "two", *SMALL)
    assert shards(second_step) == shards(one_step)
    assert "Warning" not in second_step.result.err
    assert text.manifest["documents"] == one_step.manifest["documents"]
    assert [row["id"] for row in second_step.index()] == [row["id"] for row in one_step.index()]
    for row in rows(text):
        assert row["group"] == int(row["id"][1:]) % 7
    assert [shardmill("verify", each.folder, "--samples=3").code for each in (text, second_step)] == [0, 0]


KEPT = [text for text in TEXTS if text != " "]


@pytest.mark.parametrize("beyond", [0, 1])
@pytest.mark.parametrize("key", ["tokens", "train_tokens"])
def test_a_budget_and_a_head_split_take_the_document_that_reaches_them(source, tmp_path, key, beyond):
    val_tokens, budget = sum(map(size, KEPT[:9])) + beyond, sum(map(size, KEPT[:30])) + beyond
    settings = "split.mode=head", f"split.val_tokens={val_tokens}", f"budget.{key}={budget}", *SMALL
    output, val = prepare(source, tmp_path / "text", JSONL, *settings), up_to(KEPT, val_tokens)
    train = up_to(KEPT, budget)[len(val) :] if key == "tokens" else up_to(KEPT[len(val) :], budget)
    assert (texts(output, "val"), texts(output)) == (val, train)
    assert shardmill("verify", output.folder, "--samples=0").code == 0
    in_order = f"[{output.folder}/validation_*,{output.folder}/train_*]"
    assert shards(prepare(in_order, tmp_path / "two", *settings)) == shards(
        prepare(source, tmp_path / "one", *settings)
    )


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_a_mixture_repeats_whole_documents(source, tmp_path, name):
    few = prose(4, seed=1, words=12)
    other = write_jsonl(tmp_path / "b.jsonl", [{"text": text, "own": True} for text in few])
    settings = f"mixture.a.path={source}", f"mixture.b.path={other}", "mixture.b.max_passes=99"
    settings += "mixture.a.weight=3", "mixture.b.weight=1", "budget.train_tokens=4000", *SMALL
    output = prepare("null", tmp_path / "out", *settings, f"output.format={name}")
    assert [row["text"] for row in rows(output) if not row.get("own")] == up_to(KEPT, 3000)
    repeated = [row for row in rows(output) if row.get("own")]
    assert [row["text"] for row in repeated] == up_to(few * 99, 1000)
    assert [row["id"] for row in repeated[:5]] == [f"b/b.jsonl/{row}" for row in (0, 1, 2, 3, 0)]
    found = json.loads(shardmill("inspect", output.folder, "--id", "b/b.jsonl/2", "--json").out)["written"]
    assert {(each["source"], each["row"]) for each in found} == {("b", 2)}
    assert shardmill("verify", output.folder).code == 0


@pytest.fixture(scope="module")
def with_validation(source):
    return prepare(source, source.parent.with_name("with-validation"), JSONL, *EVERY_NTH, *SMALL)


def test_the_validation_of_a_text_output_never_becomes_train(with_validation, tmp_path):
    folder, held_out = with_validation.folder, write_jsonl(tmp_path / "val.jsonl", ["Held out."])
    assert "text output that has validation" in refusal(folder, tmp_path / "a", *EVERY_NTH)
    output = prepare(folder, tmp_path / "b", f"source.val_path={held_out}")
    assert (output.documents("val"), output.documents()) == (["Held out."], texts(with_validation))
    output = prepare(held_out, tmp_path / "c", f"source.val_path={folder}")
    assert (output.documents("val"), output.documents()) == (texts(with_validation, "val"), ["Held out."])


def test_a_text_output_that_lacks_a_shard_is_refused_as_input(source, tmp_path):
    output = prepare(source, tmp_path / "text", JSONL, *SMALL)
    (output.folder / "train_001.jsonl.zst").unlink()
    assert "train_001.jsonl.zst is missing" in refusal(output.folder, tmp_path / "out")


@pytest.mark.parametrize("place", ["", "clean"])
def test_a_job_does_not_read_its_own_text_output(tmp_path, place):
    write_jsonl(tmp_path / "a.jsonl", ["One."])
    prepare(tmp_path, tmp_path / place, JSONL)
    assert "already done" in prepare(tmp_path, tmp_path / place, JSONL).result.err


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ((JSONL, "pack.mode=concat"), "Set pack.mode=none,"),
        ((PARQUET, "pack.mode=best_fit"), "Set pack.mode=none,"),
        ((JSONL, "split.mode=rows", "split.fraction=0.1"), "split.mode=hash in place of rows"),
        ((JSONL, "unigram_counts.enabled=true", "mask.enabled=true"), "false and mask.enabled=false"),
        ((JSONL, "output.dtype=uint32"), "output.dtype=auto"),
        (("output.compression=gzip",), "only to the text formats"),
    ],
)
def test_what_needs_tokens_is_refused(source, tmp_path, settings, remedy):
    assert remedy in refusal(source, tmp_path, *settings)


def test_the_loader_traces_documents_and_says_why_it_has_no_tokens(with_validation):
    output = prep.open(with_validation.folder)
    assert output.splits == ("train", "val")
    assert f"{sum(map(size, texts(with_validation))):,} train tokens" in repr(output)
    assert output.locate(size(KEPT[1])).id == "d2"
    for read in (output.tokens, output.documents, lambda: prep.open_shard(with_validation.folder)):
        with pytest.raises(prep.UserError, match="holds text and no tokens"):
            read()


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_inspect_shows_the_document_that_counts_a_token(source, tmp_path, name):
    assert prepare(source, tmp_path, f"output.format={name}", *SMALL).result.out.endswith(" --at 0\n")
    assert f"{name}, zstd" in shardmill("inspect", tmp_path).out
    for row in (0, 9, 33):
        last = sum(map(size, KEPT[: row + 1])) - 1
        shown = json.loads(shardmill("inspect", tmp_path, "--at", last, "--json").out)
        assert (shown["text"], shown["location"]["row"], shown["token"]) == (KEPT[row], row, None)


def test_the_report_shows_text_as_text(tmp_path):
    prepare(write_jsonl(tmp_path / "a.jsonl", [HOSTILE]), tmp_path / "out", JSONL)
    page = Page((tmp_path / "out/report.html").read_text())
    assert not page.tags & {"script", "img"}
    assert "<script>document.title" in page.text
    assert "Documents by length" in page.text


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_plan_estimates_its_size(source, tmp_path, name):
    arguments = job_arguments(source, tmp_path, f"output.format={name}")[1:]
    planned = json.loads(shardmill("plan", *arguments, "--json").out)
    (shard,) = (file for file in prepare(source, tmp_path, arguments[-1]).manifest["files"] if file["split"])
    assert (planned["output_bytes"], planned["tokens"]["train"]) == (shard["bytes"], shard["tokens"])
