"""Training a BPE: with each split rule, on Ray, on object storage, and for transformers."""

import json
from typing import get_args

import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

import prep
from prep import storage
from prep.recipe import WordSplit
from prep.tokenizer.bpe.vocabulary import pre_tokenizer
from prep.tokenizer.load import prepare_engine
from tests.support.bpe import by_shardmill, by_tokenizers, model_of, train, training_arguments
from tests.support.jobs import Output, prepare, prose, refusal, shardmill, write_jsonl, write_parquet
from tests.support.material import GPT2, hub_file, vocabulary

TEXTS = prose(600)
MODELS = {
    "gpt2": GPT2,
    "starcoder": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "llama3": "llama3",
    "qwen": "qwen3",
    "o200k": "gpt4o",
    "tekken": "mistral_nemo",
    "deepseek": "deepseek_v3",
}


def real_text(corpus, step):
    files = [corpus / "web/web_000.parquet", corpus / "multilingual/multilingual.parquet"]
    return [text[:2000] for file in files for text in pq.read_table(file)["text"].to_pylist()[::step]]


@pytest.mark.parametrize("split", get_args(WordSplit))
@pytest.mark.parametrize(
    ("step", "size"), [(150, 1000), pytest.param(2, 20_000, marks=pytest.mark.exhaustive)]
)
def test_real_text_gives_the_merges_of_tokenizers_with_each_split(corpus, split, step, size):
    texts, special = real_text(corpus, step), ("<s>", "</s>")
    tokenizer, model = by_shardmill(texts, size, split=split, special_tokens=special)
    assert model == by_tokenizers(texts, size, pre_tokenizer(split), special)
    if size > 1000:
        assert prepare_engine(tokenizer.definition, "auto").name == "kernel"


@pytest.mark.parametrize("split", MODELS)
def test_a_split_gives_the_words_of_the_model_that_it_is_named_after(corpus, split):
    file = hub_file(MODELS[split]) if "/" in MODELS[split] else vocabulary(MODELS[split]) / "tokenizer.json"
    text, words = "\n".join(real_text(corpus, 150)), []
    for stated in (json.loads(file.read_bytes())["pre_tokenizer"], pre_tokenizer(split)):
        empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "pre_tokenizer": stated}
        words.append(
            [word for word, _ in Tokenizer.from_str(json.dumps(empty)).pre_tokenizer.pre_tokenize_str(text)]
        )
    assert words[0] == words[1]


def test_any_number_of_workers_on_ray_gives_the_inline_tokenizer(tmp_path, cluster):
    job = [
        *(f"mixture.a.path={write_jsonl(tmp_path / 'a.jsonl', TEXTS)}", "mixture.a.weight=3"),
        f"mixture.b.path={write_parquet(tmp_path / 'b.parquet', prose(600, seed=1), row_group_size=50)}",
        *("mixture.b.weight=1", "source.block_bytes=20k", "train_tokenizer.sample_bytes=100k"),
        "train_tokenizer.vocabulary_size=1000",
    ]
    inline = train(tmp_path / "inline", *job).hashes()
    for workers in (1, 2):
        on_ray = "execution.mode=ray", f"execution.workers={workers}"
        result = cluster.shardmill(*training_arguments(tmp_path / str(workers), *job, *on_ray))
        assert result.code == 0, result.err
        assert Output(tmp_path / str(workers)).hashes() == inline


def test_it_is_written_to_a_bucket_and_used_from_there(tmp_path, s3):
    uri, source = s3.new_folder(), write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert "there is no tokenizer at s3://" in refusal(source, tmp_path / "out", f"tokenizer.name={uri}")
    special = "train_tokenizer.special_tokens=[<|pad|>,<|stop|>]", "tokenizer.eos=<|stop|>"
    train(uri, f"source.path={source}", *special)
    assert "already done" in train(uri, f"source.path={source}", *special).result.err
    assert shardmill("verify", uri).code == 0
    stored = bytes(storage.read(f"{uri}/tokenizer.json"))
    assert model_of(stored) == by_tokenizers(TEXTS, 300, special=["<|pad|>", "<|stop|>"])
    prepare(source, tmp_path / "out", f"tokenizer.name={uri}")
    assert prep.open(tmp_path / "out").documents()[0].tolist() == [
        *Tokenizer.from_buffer(stored).encode(TEXTS[0]).ids,
        1,
    ]


def test_transformers_loads_it_with_its_special_tokens_and_gets_the_shards_ids(tmp_path):
    from transformers import AutoTokenizer

    texts = [*TEXTS[:50], "It's 12345 , \t日本語 .\r\n"]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    special = "train_tokenizer.special_tokens=[<pad>,<s>,</s>,<|user|>]"
    train(tmp_path / "mine", f"source.path={source}", special, "train_tokenizer.split=llama3")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "mine")
    assert (len(loaded), loaded.pad_token_id, loaded.bos_token_id, loaded.eos_token_id) == (300, 0, 1, 2)
    assert sorted(loaded.all_special_ids) == [0, 1, 2, 3]
    shards = prepare(source, tmp_path / "out", f"tokenizer.name={tmp_path}/mine", "tokenizer.frame=none")
    assert shards.tokens() == [id_ for ids in loaded(texts)["input_ids"] for id_ in ids]
    assert loaded.decode(loaded.encode(texts[-1])) == texts[-1]


def test_one_job_trains_and_then_mixes_and_fills_in(tmp_path):
    earlier = prepare(write_jsonl(tmp_path / "old.jsonl", TEXTS[:9]), tmp_path / "earlier")
    job = [
        *("prepare", "execution.mode=inline", f"output.uri={tmp_path}/out", f"after=[{earlier.folder}]"),
        *("tokenizer.name=null", "train_tokenizer.kind=bpe", "train_tokenizer.vocabulary_size=500"),
        "train_tokenizer.special_tokens=[<|endoftext|>,<fim_prefix>,<fim_middle>,<fim_suffix>]",
        *(f"mixture.a.path={write_jsonl(tmp_path / 'a.jsonl', TEXTS)}", "mixture.a.weight=3"),
        *(f"mixture.b.path={write_jsonl(tmp_path / 'b.jsonl', prose(300, seed=1))}", "mixture.b.weight=1"),
        *("mixture.b.transforms=[fim]", "budget.train_tokens=20k", "dedup.mode=exact"),
        *("train_tokenizer.sample_bytes=200k", f"scratch.uri={tmp_path}/scratch"),
    ]
    planned = shardmill("plan", *job[1:])
    assert "trains on" in planned.out, planned.err
    result = shardmill(*job)
    assert "Only the shards follow after, dedup, budget" in result.err
    output = Output(tmp_path / "out")
    assert output.manifest["documents"]["dropped"]["used_before"] == 9
    assert {1, 2, 3, 499} <= set(output.tokens())
    assert shardmill("verify", output.folder).code == 0
    hashes = output.hashes()
    assert shardmill(*job, "execution.force=true").code == 0
    assert output.hashes() == hashes
    assert not [path for path in (tmp_path / "scratch").rglob("*") if path.is_file()]


def test_its_canonical_mask_allows_the_pairs_of_its_own_text(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS[:50])
    mine = train(tmp_path / "mine", f"source.path={source}", "mask.enabled=true")
    shards = prepare(source, tmp_path / "out", f"tokenizer.name={mine.folder}", "mask.enabled=true")
    assert mine.hashes()["canonical_mask.npy"] == shards.hashes()["canonical_mask.npy"]
    assert shardmill("verify", mine.folder).code == shardmill("verify", shards.folder).code == 0
