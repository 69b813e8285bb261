"""`recipe=code` with real vocabularies, against the `tokenizers` library."""

import random
from collections import Counter
from itertools import groupby

import pytest

from tests.support.code import ADD_STARCODERS, DEEPSEEK, QWEN, STARCODER, Oracle, documents_of, library_files
from tests.support.jobs import prepare, shardmill, write_jsonl
from tests.support.material import hub_file, vocabulary

FIM = "source.transforms.fim"
FORGED = " ".join([*STARCODER, *QWEN, *DEEPSEEK, "<|file_sep|><file_sep><|repo_name|><|endoftext|>"])
FILES = [
    *library_files(300),
    *(
        {"repo_name": f"r{n // 3}{FORGED}", "path": f"{FORGED}{n}.py", "content": f"é{n} {FORGED}\n"}
        for n in range(18)
    ),
]
FAMILIES = {"starcoder": STARCODER, "qwen": QWEN, "deepseek": DEEPSEEK}


def tokenizer_of(family):
    if family == "starcoder":  # StarCoder2's tokens for repositories, with none for holes.
        return [f"tokenizer.name={hub_file('HuggingFaceTB/SmolLM2-135M')}", ADD_STARCODERS, "tokenizer.eos=0"]
    if family == "qwen":
        return [f"tokenizer.name={vocabulary('qwen3')}", "tokenizer.eos=<|endoftext|>"]
    return [f"tokenizer.name={vocabulary('deepseek_v3')}"]


def run(tmp_path, family, *settings):
    source = write_jsonl(tmp_path / "code.jsonl", random.Random(0).sample(FILES, len(FILES)))
    output = prepare(source, tmp_path / "out", "recipe=code", *tokenizer_of(family), *settings)
    verified = shardmill("verify", output.folder)
    assert verified.code == 0, verified
    assert "sampled documents read and encoded again" in verified.out
    records, end = random.Random(0).sample(FILES, len(FILES)), output.manifest["tokenizer"]["after"]
    assert all(ids[-1:] == end for _, ids in documents_of(output))
    return Oracle(output.folder), [(records[row["row"]], ids[:-1]) for row, ids in documents_of(output)]


@pytest.mark.parametrize(
    ("family", "shares"),
    [("starcoder", [0.5, 0.25, 0.25]), ("qwen", [0.5, 0.5, 0]), ("deepseek", [0.9, 0.1, 0])],
)
def test_files(tmp_path, family, shares):
    oracle, documents = run(tmp_path, family)
    orders = Counter(oracle.order_of(ids, file["content"], FAMILIES[family]) for file, ids in documents)
    assert orders.total() == len(FILES)
    assert [orders[each] / len(FILES) for each in ("whole", "psm", "spm")] == pytest.approx(shares, abs=0.12)
    assert orders["psm"]
    assert bool(orders["spm"]) == bool(shares[2])


def files_of(first):
    its = sorted((each for each in FILES if each["repo_name"] == first["repo_name"]), key=lambda f: f["path"])
    assert its[0] == first
    return [(each["path"], each["content"]) for each in its]


def with_line_end(code):
    return code.removesuffix("\n") + "\n"


def test_starcoders_repositories(tmp_path):
    oracle, documents = run(tmp_path, "starcoder", f"{FIM}.repositories=true", f"{FIM}.rate=1")
    orders, separator = Counter(), oracle.control["<file_sep>"]
    for first, ids in documents:
        name, *chunks = (list(run) for is_mark, run in groupby(ids, separator.__eq__) if not is_mark)
        assert name == oracle.encode(("<repo_name>",), first["repo_name"])
        for chunk, (path, code) in zip(chunks, files_of(first), strict=True):
            orders[oracle.order_of(chunk, f"{path}\n{code}", STARCODER)] += 1
    assert [orders[each] / len(FILES) for each in ("whole", "psm", "spm")] == pytest.approx(
        [0.5, 0.25, 0.25], abs=0.12
    )


def test_qwens_repositories(tmp_path):
    oracle, documents = run(tmp_path, "qwen", f"{FIM}.repositories=true")
    orders = Counter()
    for first, ids in documents:
        *others, (path, code) = [(path, with_line_end(code)) for path, code in files_of(first)]
        pieces = [piece for path, code in others for piece in (("<|file_sep|>",), f"{path}\n{code}")]
        context = oracle.encode(("<|repo_name|>",), f"{first['repo_name']}\n", *pieces, ("<|file_sep|>",))
        if ids == context + oracle.encode(f"{path}\n{code}"):
            orders["whole"] += 1
        else:
            context += oracle.encode(f"{path}\n")
            assert ids[: len(context)] == context
            orders[oracle.order_of(ids[len(context) :], code, QWEN)] += 1
    assert orders.keys() == {"whole", "psm"}


def test_deepseeks_repositories(tmp_path):
    oracle, documents = run(tmp_path, "deepseek", f"{FIM}.repositories=true", f"{FIM}.rate=0.5")
    (pre, suf, mid), orders = DEEPSEEK, Counter()
    for first, ids in documents:
        texts = [f"#{path}\n{with_line_end(code)}" for path, code in files_of(first)]
        if ids == oracle.encode(*texts):
            orders["whole"] += 1
            continue
        prefix, middle = oracle.between(ids, pre, suf), oracle.between(ids, mid)
        at = next(at for at in range(len(texts)) if len("".join(texts[: at + 1])) >= len(prefix + middle))
        start = len(prefix) - len("".join(texts[:at]))
        before, hole, after = (
            texts[at][:start],
            texts[at][start : start + len(middle)],
            texts[at][start + len(middle) :],
        )
        assert ids == oracle.encode(
            (pre,), *texts[:at], before, (suf,), after, *texts[at + 1 :], (mid,), hole
        )
        orders["psm"] += 1
    assert orders.keys() == {"whole", "psm"}


def test_sentencepiece_puts_no_space_inside_a_file(tmp_path):
    texts = [each["content"] for each in library_files(300)]
    settings = [
        f"tokenizer.name={vocabulary('llama2')}",
        ADD_STARCODERS,
        f"{FIM}.rate=1",
        f"{FIM}.spm_rate=0",
    ]
    output = prepare(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", "recipe=code", *settings)
    oracle = Oracle(output.folder)
    for text, (_, ids) in zip(texts, documents_of(output), strict=True):
        suffix, middle = (ids.index(oracle.control[token]) for token in STARCODER[1:])
        prefix = oracle.plain.decode(ids[1:suffix])
        assert ids[1:suffix] == oracle.encode(prefix)
        decoded = oracle.plain.decode(oracle.encode("a") + ids[middle + 1 : -1] + ids[suffix + 1 : middle])
        assert prefix + decoded[1:] == text


def test_a_chat_models_end_token_is_pointed_out(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", FILES[:1])
    output = prepare(source, tmp_path / "out", "recipe=code", f"tokenizer.name={vocabulary('qwen3')}")
    assert "tokenizer.eos=<|endoftext|>" in output.result.err


@pytest.mark.exhaustive
def test_ray_gives_the_same_repositories(tmp_path, cluster):
    source = write_jsonl(tmp_path / "a.jsonl", FILES)
    settings = ["recipe=code", *tokenizer_of("qwen"), f"{FIM}.repositories=true", "dedup.mode=minhash"]
    on_ray = prepare(source, tmp_path / "ray", *settings, "execution.mode=ray")
    assert on_ray.hashes() == prepare(source, tmp_path / "inline", *settings).hashes()
