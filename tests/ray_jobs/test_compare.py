"""`shardmill compare`, against the `tokenizers` library and against what `prepare` writes."""

import gzip
import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from prep.job import compare as comparing
from tests.support.jobs import byte_tokenizer, prepare, prose, shardmill, write_jsonl, write_parquet
from tests.support.material import GPT2, hub_file

pytestmark = pytest.mark.slow

MIXTURE = ["mixture.a.path=a.jsonl", "mixture.a.weight=3", "mixture.b.path=b.jsonl", "mixture.b.weight=1"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_tokenizers(tmp_path, monkeypatch):
    """`words.json` gives a token for each word, and has no EOS. `lossy.json` has a token only for `a`."""
    monkeypatch.chdir(tmp_path)
    words = Tokenizer(models.WordPiece({"a": 0, "[UNK]": 1, "mill": 2}, unk_token="[UNK]"))
    words.normalizer, words.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    words.save("words.json")
    lossy = Tokenizer(models.BPE({"a": 0}, []))
    lossy.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    lossy.save("lossy.json")
    write_jsonl(tmp_path / "a.jsonl", ["a mill", "a quern", " "])
    write_jsonl(tmp_path / "b.jsonl", ["millstone"])


def compare(*arguments):
    result = shardmill("compare", *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def figure(*arguments):
    return compare(*arguments)["tokenizers"][0]["bytes_per_token"]


def test_a_small_source_gets_the_figure_of_the_library(tmp_path):
    write_jsonl(tmp_path / "c.jsonl", texts := prose(300))
    library = Tokenizer.from_file(str(hub_file(GPT2)))
    size, tokens = len("".join(texts).encode()), sum(len(library.encode(text)) for text in texts)
    result = compare(GPT2, byte_tokenizer(), "source.path=c.jsonl", "source.block_bytes=4k")
    assert [(each["vocabulary_size"], each["bytes_per_token"]) for each in result["tokenizers"]] == [
        (50257, size / tokens),
        (256, 1),
    ]
    sample = {"read": 300, "kept": 300, "dropped": {}}
    assert result["sources"] == [{"name": None, "share": 1, "text_bytes": size, "sample": sample}]
    assert not (tmp_path / "out").exists()


def test_the_tables_show_the_weights_and_what_is_lost():
    assert shardmill("compare", "words.json", "lossy.json", *MIXTURE).out.splitlines() == [
        "Bytes per token; more means fewer tokens for the same text",
        "               words.json  lossy.json",
        "  a (75.0%)          3.25        6.50",
        "  b (25.0%)          9.00        none",
        "  as weighted        4.69        none",
        "  vocabulary            3           1",
        "Unknown tokens, as a share of all tokens. Their text is lost",
        "               words.json  lossy.json",
        "  a (75.0%)         25.0%        none",
        "  b (25.0%)        100.0%        none",
        "  as weighted       43.8%        none",
        "Bytes that have no token, as a share of the text. They are lost",
        "               words.json  lossy.json",
        "  a (75.0%)          none       84.6%",
        "  b (25.0%)          none      100.0%",
        "  as weighted        none      100.0%",
        "Sample",
        "  a  13 B of text, from these records: 3 read, 2 kept; dropped: 1 blank",
        "  b  9 B of text, from these records: 1 read, 1 kept",
    ]


def test_the_weighted_figure_is_that_of_the_mixture_that_prepare_writes(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["a a a"] * 400)
    write_jsonl(tmp_path / "b.jsonl", ["millstone"] * 400)
    settings = [*MIXTURE, "budget.tokens=400", "tokenizer.name=words.json", "tokenizer.frame=none"]
    assert shardmill("prepare", *settings, "execution.mode=inline", "output.uri=out").code == 0
    manifest = json.loads((tmp_path / "out/manifest.json").read_bytes())
    assert figure("words.json", *settings) == pytest.approx(manifest["text_bytes"] / 400)


@pytest.mark.parametrize("form", ["jsonl", "gzip", "files", "row groups", "one row group", "one document"])
def test_the_sample_is_even_and_repeats(tmp_path, form):
    """The first quarter has 2 bytes for each word, and the rest has 10. That makes 5 in all."""
    texts = ["a " * 100] * 500 + ["millstone " * 60] * 500
    folder = tmp_path / "in"
    if form == "files":
        for at in range(0, 1000, 20):
            write_jsonl(folder / f"{at:04}.jsonl", texts[at : at + 20])
    elif "group" in form:
        write_parquet(folder / "a.parquet", texts, row_group_size=1000 if "one" in form else 50)
    else:
        file = write_jsonl(folder / "a.jsonl", ["".join(texts)] if form == "one document" else texts)
        if form == "gzip":
            file.rename(folder / "a.jsonl.gz").write_bytes(gzip.compress(next(folder.iterdir()).read_bytes()))
    arguments = "words.json", "source.path=in", "--sample-bytes", "100k"
    result = compare(*arguments)
    assert result["tokenizers"][0]["bytes_per_token"] == pytest.approx(5, rel=0.05)
    assert result["sources"][0]["text_bytes"] == pytest.approx(100_000, rel=0.05)
    assert compare(*arguments, "shuffle.mode=block") == result


def test_a_large_input_is_sampled_to_its_end_without_being_read_whole(tmp_path):
    write_jsonl(tmp_path / "c.jsonl", ["a " * 100] * 2000 + ["millstone " * 20] * 6000)
    result = compare("words.json", "source.path=c.jsonl", "source.block_bytes=4k", "--sample-bytes=8k")
    assert result["tokenizers"][0]["bytes_per_token"] == pytest.approx(5, rel=0.1)
    assert result["sources"][0]["sample"]["read"] < 2000


def test_more_is_drawn_where_a_transform_keeps_little(tmp_path):
    records = [{"text": "mill " * 20 if at % 5 else "mill a@example.com"} for at in range(4000)]
    write_jsonl(tmp_path / "c.jsonl", records)
    settings = "source.transforms=[pii]", "source.filter.max_characters=50", "--sample-bytes=3k"
    result = compare("words.json", "source.path=c.jsonl", *settings)
    assert result["sources"][0]["text_bytes"] == pytest.approx(3000, rel=0.3)
    assert list(result["sources"][0]["sample"]["dropped"]) == ["too_long"]


def test_a_cut_falls_between_characters(tmp_path):
    write_jsonl(tmp_path / "c.jsonl", ["風車🌾" * 2000])
    assert figure(byte_tokenizer(), "source.path=c.jsonl", "--sample-bytes=5001") == 1


def test_tokens_are_decoded():
    prepare("a.jsonl", "out/text")
    assert figure("words.json", "source.path=out/text") == 13 / 4
    foreign = "source.path=out/text/train_000.bin", "source.format=raw"
    assert figure("words.json", *foreign, f"source.tokenizer={byte_tokenizer()}") == 13 / 4


def test_conversations_and_code_need_no_template_and_no_special_tokens(tmp_path):
    messages = [{"role": "user", "content": "a mill"}, {"role": "assistant", "content": "a quern"}]
    write_jsonl(tmp_path / "c.jsonl", [{"messages": messages}, {"messages": [{"role": "user"}]}])
    assert figure("words.json", "recipe=chat", "source.path=c.jsonl") == len("a mill\n\na quern") / 4
    assert figure("words.json", "recipe=code", "source.path=a.jsonl") == 13 / 4


def test_a_large_sample_gets_the_same_figures_from_the_kernel(monkeypatch):
    by_reference = compare(GPT2, "words.json", *MIXTURE)
    monkeypatch.setattr(comparing, "KERNEL_FROM_BYTES", 0)
    assert compare(GPT2, "words.json", *MIXTURE) == by_reference


def test_a_tokenizers_path_may_hold_an_equals_sign(tmp_path):
    (tmp_path / "size=3").mkdir()
    (tmp_path / "words.json").rename(tmp_path / "size=3/tokenizer.json")
    assert figure("./size=3", "source.path=a.jsonl") == 13 / 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("source.path=a.jsonl tokenizer.name=words.json", "Name the tokenizers by themselves"),
        ("words.json", "There is no input. Set source.path"),
        ("word.json source.path=a.jsonl", "The tokenizer word.json: there is no file or folder word.json"),
        ("words.json source.path=a.jsonl --sample-bytes=0", "--sample-bytes is 0"),
        ("words.json source.path=a.jsonl,b.jsonl --multirun", "compare takes no --multirun"),
        ("words.json source.path=a.jsonl source.filter.min_characters=99", "holds no text (records: 3 read"),
        ("words.json mixture.a.path=a.jsonl mixture.a.weight=1 mixture.a.text_column=x", "mixture.a.text_"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    result = shardmill("compare", *arguments.split())
    assert (result.code, message in result.err) == (2, True), result.err
