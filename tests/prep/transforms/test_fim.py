"""`fim` on single files. tests/system/transforms/test_code.py has the real vocabularies."""

from collections import Counter

import pyarrow as pa
import pytest

from prep.transforms.code.fim import ResolvedFim
from tests.support.code import STARCODER
from tests.support.fim import CODE, FIM, TEXTS, files_of, parts_of
from tests.support.jobs import prepare, refusal, shardmill, write_jsonl, write_parquet


@pytest.fixture
def code(tmp_path):
    return write_jsonl(tmp_path / "code.jsonl", [{"content": text} for text in TEXTS])


def test_the_rates_hold_and_every_file_is_whole(tmp_path):
    texts = [f"def f{number}(é):\n    return '語{'x' * 200}🙂'\n" for number in range(2000)]
    output = prepare(write_parquet(tmp_path / "a.parquet", {"code": texts}), tmp_path / "out", *CODE)
    assert files_of(output) == texts
    orders = Counter("whole" if isinstance(each, str) else bool(each[0]) for each in parts_of(output))
    assert [orders[each] / 2000 for each in ("whole", True, False)] == pytest.approx(
        [0.5, 0.25, 0.25], abs=0.04
    )
    assert output.manifest["notes"] == {"fim_holes": 2000 - orders["whole"]}
    assert "holes to fill in" in output.result.out
    assert "Warning" not in output.result.err
    assert output.manifest["text_bytes"] == len("".join(texts).encode())


def test_cuts_are_even_over_the_characters_and_not_the_bytes():
    text, cuts = "a🙂é語", Counter()
    for seed in range(1000):
        fim = ResolvedFim(seed=seed)
        holes = fim.choose_holes(pa.array(["é", text], pa.large_string())[1:], None)
        if holes.is_chosen[0]:
            assert holes.starts[0] <= holes.stops[0]
            cuts.update([holes.starts[0], holes.stops[0]])
    assert sorted(cuts) == [0, 1, 5, 7, 10]
    assert [count / cuts.total() for count in cuts.values()] == pytest.approx([0.2] * 5, abs=0.04)


def test_only_the_seed_and_the_text_decide(tmp_path, code):
    first = list(parts_of(prepare(code, tmp_path / "first", *CODE)))
    other = write_parquet(tmp_path / "other.parquet", {"Content": TEXTS[::-1]}, row_group_size=7)
    again = prepare(other, tmp_path / "again", *CODE, "source.block_bytes=4k", "execution.workers=2")
    assert list(parts_of(again))[::-1] == first
    assert list(parts_of(prepare(code, tmp_path / "seeded", *CODE, f"{FIM}.seed=1"))) != first


@pytest.mark.parametrize("setting", ["tokenizer.special_text=text", "tokenizer.special_text=control"])
def test_a_file_cannot_forge_a_token(tmp_path, setting):
    texts = [f"{number} {''.join(STARCODER)}<|endoftext|><file_sep>" for number in range(40)]
    assert (
        files_of(prepare(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", *CODE, setting)) == texts
    )


def test_a_block_may_keep_no_file(tmp_path):
    blank = {"repo_name": "a", "path": "a.py", "content": " " * 99}
    source = write_jsonl(tmp_path / "a.jsonl", [blank] * 50 + [blank | {"content": "x"}])
    for name in ("false", "true"):
        output = prepare(
            source, tmp_path / name, *CODE, "source.block_bytes=2k", f"{FIM}.repositories={name}"
        )
        assert output.manifest["documents"] == {"read": 51, "kept": 1, "dropped": {"blank": 50}}


def test_verify_and_inspect(tmp_path, code):
    output = prepare(code, tmp_path / "out", *CODE, f"{FIM}.rate=1", f"{FIM}.spm_rate=0", "mask.enabled=true")
    verified = shardmill("verify", output.folder)
    assert verified.code == 0, verified
    assert "sampled documents read and encoded again" in verified.out
    assert "<fim_prefix>" in shardmill("inspect", output.folder, "--at", 0).out
    assert (output.folder / "report.html").exists()


def test_the_users_own_tokens(tmp_path, code):
    names = [f"{FIM}.{name}_token=<{name}>" for name in ("prefix", "suffix", "middle")]
    output = prepare(
        code, tmp_path / "out", "recipe=code", "tokenizer.add_tokens=[<prefix>,<suffix>,<middle>]", *names
    )
    assert output.tokens() == prepare(code, tmp_path / "starcoder", *CODE).tokens()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["recipe=code"], "'tokenizer.add_tokens=[<fim_prefix>,<fim_suffix>,<fim_middle>]'"),
        ([*CODE, f"{FIM}.rate=1.5"], f"{FIM}.rate"),
        ([*CODE, f"{FIM}.prefix_token=<a>"], "three different tokens"),
        ([*CODE, *(f"{FIM}.{n}_token={n[0]}" for n in ("prefix", "suffix", "middle"))], "no control token p"),
        ([*CODE, f"{FIM}.path_column=path"], "without repositories=true"),
        ([*CODE, "output.format=text_jsonl"], f"Set {FIM}=null"),
        ([*CODE, "mask.enabled=true"], f"{FIM}.spm_rate=0"),
        ([*CODE, "source.transforms.again.kind=fim"], "Remove one"),
        ([*CODE, "source.text_column=body"], "no column 'body'"),
    ],
)
def test_refusals(tmp_path, code, settings, message):
    assert message in refusal(code, tmp_path / "out", *settings)
