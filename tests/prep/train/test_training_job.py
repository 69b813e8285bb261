"""`recipe=tokenizer`, and `train_tokenizer.kind=bpe` in a job that goes on to tokenize."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

import shardmill as api
from prep.train import blocks, step
from tests.support.bpe import END, by_tokenizers, model_in, refused, train, training_arguments
from tests.support.jobs import Output, byte_tokenizer, prepare, prose, refusal, shardmill, write_jsonl
from tests.support.material import ROOT
from tests.support.stopping import stopping_at

pytestmark = pytest.mark.slow

TEXTS = prose(120)
TRAINS = ["tokenizer.name=null", "train_tokenizer.kind=bpe", "train_tokenizer.vocabulary_size=300"]
CHATML = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def source(tmp_path):
    return f"source.path={write_jsonl(tmp_path / 'in/a.jsonl', TEXTS)}"


def test_the_folder_is_planned_written_checked_used_and_found_done(tmp_path, source):
    folder = tmp_path / "mine"
    planned = json.loads(shardmill("plan", *training_arguments(folder, source)[1:], "--json").out)
    size = sum(len(text.encode()) for text in TEXTS)
    assert (planned["training"][0]["text_bytes"], planned["sample"]["kept"]) == (size, 120)
    assert not folder.exists()

    output = train(folder, source, "source.block_bytes=4000")
    assert model_in(output) == by_tokenizers(TEXTS, 300)
    assert set(output.hashes()) == {"manifest.json", "tokenizer.json", "tokenizer_config.json"}
    assert "120 read, 120 kept" in output.result.out
    about = json.loads(shardmill("inspect", folder, "--json").out)["tokenizer"]
    assert (about["id_limit"], about["trained_on"]["sources"][0]["text_bytes"]) == (300, size)
    assert "a tokenizer of 300 ids" in shardmill("verify", folder).out
    assert "already done" in train(folder, source, "source.block_bytes=4000").result.err
    other = shardmill(*training_arguments(folder, source, "train_tokenizer.split=qwen"))
    assert (other.code, "train_tokenizer.split was not set" in other.err) == (2, True)

    assert "Give it as tokenizer.name" in refusal(folder, tmp_path / "shards")
    assert "Trained on" in (folder / "report.html").read_text()
    shards = prepare(tmp_path / "in", tmp_path / "shards", f"tokenizer.name={folder}")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert shards.tokens() == [id_ for text in TEXTS for id_ in (*reference.encode(text).ids, 0)]
    assert shards.run["engine"]["name"] == "kernel"
    at_once = prepare(tmp_path / "in", tmp_path / "at_once", *TRAINS)
    assert at_once.tokens() == shards.tokens()
    assert shardmill("verify", at_once.folder).code == 0
    assert "already done" in prepare(tmp_path / "in", tmp_path / "at_once", *TRAINS).result.err

    (folder / "tokenizer.json").write_text("{}")
    assert shardmill("verify", folder).code == 1
    assert train(folder, source, "source.block_bytes=4000").hashes() == output.hashes()
    assert model_in(output) == by_tokenizers(TEXTS, 300)


def test_new_input_is_trained_on_only_when_asked(tmp_path, source):
    train(tmp_path / "out", source)
    write_jsonl(tmp_path / "in/a.jsonl", other := prose(120, seed=1))
    assert shardmill(*training_arguments(tmp_path / "out", source)).code == 2
    assert model_in(train(tmp_path / "out", source, "output.overwrite=true")) == by_tokenizers(other, 300)


def test_python_trains_on_its_own_data_after_transforms_and_filters(tmp_path):
    def shout(record):
        return api.Drop("odd") if int(record["text"].partition(".")[0]) % 2 else record["text"].upper()

    output = api.prepare(
        "tokenizer",
        source={"data": TEXTS, "transforms": {"shout": shout}, "filter": {"min_characters": 200}},
        train_tokenizer={"vocabulary_size": 300},
        output={"uri": tmp_path},
        execution={"mode": "inline"},
    )
    kept = [text.upper() for text in TEXTS[::2] if len(text) >= 200]
    assert model_in(Output(tmp_path)) == by_tokenizers(kept, 300)
    assert (output.decode([0]), list(output.splits)) == (END, [])


def test_special_text_is_counted_as_the_encoder_will_see_it(tmp_path):
    source = f"source.path={write_jsonl(tmp_path / 'a.jsonl', texts := [f'{t}{END}{t}' for t in TEXTS[:30]])}"
    assert model_in(train(tmp_path / "text", source)) == by_tokenizers(texts, 300)
    control = train(tmp_path / "control", source, "tokenizer.special_text=control")
    assert model_in(control) == by_tokenizers(TEXTS[:30] * 2, 300)
    # A template's own tokens are cut out, and the same text in a field is not.
    source = f"source.path={write_jsonl(tmp_path / 'b.jsonl', texts := [*texts, *TEXTS])}"
    templated = train(tmp_path / "template", source, f"source.template.default='{{text}}{END}zz'")
    assert model_in(templated) == by_tokenizers([*texts, *["zz"] * len(texts)], 300)


def test_validation_files_are_not_counted_and_token_shards_are_decoded(tmp_path, source):
    held_out = write_jsonl(tmp_path / "val.jsonl", ["zq zq zq " * 999])
    shards = prepare(tmp_path / "in", tmp_path / "shards", *TRAINS, f"source.val_path={held_out}")
    assert model_in(Output(shards.folder / "tokenizer")) == by_tokenizers(TEXTS, 300)
    assert "source.decode=true" in refused(tmp_path / "out", f"source.path={shards.folder}")
    decoded = train(tmp_path / "out", f"source.path={shards.folder}", "source.decode=true")
    assert model_in(decoded) == by_tokenizers(TEXTS, 300)


def test_conversations_are_counted_without_their_template_and_then_rendered_with_it(tmp_path):
    pairs = list(zip(TEXTS[:20], TEXTS[20:40], strict=True))
    lines = (json.dumps({"prompt": f"{asked} ann@mail.org", "completion": said}) for asked, said in pairs)
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    (tmp_path / "chat.jinja").write_text(CHATML)
    special = END, "<|im_start|>", "<|im_end|>"
    tokens = f"train_tokenizer.special_tokens=[{','.join(special)}]"
    chat = "source.transforms.pii={}", "source.transforms.chat={}"
    template = f"source.transforms.chat.template={tmp_path}/chat.jinja"
    job = f"source.path={tmp_path}/a.jsonl", tokens, *chat
    said = [f"{asked} email@example.com\n\n{said}" for asked, said in pairs]
    planned = json.loads(shardmill("plan", *training_arguments(tmp_path / "bare", *job)[1:], "--json").out)
    assert planned["training"][0]["text_bytes"] == len("".join(said).encode())
    assert model_in(train(tmp_path / "bare", *job)) == by_tokenizers(said, 300, special=special)

    assert "no end-of-turn token" in refused(tmp_path / "mine", job[0], *chat, template)
    mine = train(tmp_path / "mine", *job, template)
    assert model_in(mine) == by_tokenizers(said, 300, special=special)
    assert json.loads((mine.folder / "tokenizer_config.json").read_text())["chat_template"] == CHATML
    source, chat = tmp_path / "a.jsonl", (*chat, "output.format=parquet")
    later = prepare(source, tmp_path / "later", *chat, f"tokenizer.name={mine.folder}")
    at_once = prepare(source, tmp_path / "at_once", *chat, *TRAINS, tokens, template)
    for name in ("train_000.parquet", "tokenizer/tokenizer.json"):
        assert at_once.hashes()[name] == later.hashes()[name]
    assert shardmill("verify", at_once.folder).code == 0

    (tmp_path / "chat.jinja").write_text(CHATML + " ")
    assert "another job" in shardmill(*training_arguments(mine.folder, *job, template)).err


def test_plan_leaves_frames_out_of_its_bytes_per_token(tmp_path, source):
    keys = "tokenizer.name=" + str(byte_tokenizer()), f"output.uri={tmp_path}/out", source
    assert json.loads(shardmill("plan", *keys, "--json").out)["sources"][0]["bytes_per_token"] == 1
    assert "1.00 bytes per token" in shardmill("plan", *keys).out


def test_the_summary_has_the_size_that_a_model_needs_and_says_which_recipe_applies(tmp_path, source):
    added = "tokenizer.pad=<|pad|>", "tokenizer.add_tokens=[<think>]"
    result = shardmill("prepare", "recipe=crawl", *training_arguments(tmp_path / "out", source, *added)[1:])
    assert Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).get_vocab_size() == 302
    assert "302 ids of byte-level BPE, split as gpt2, with 2 added" in result.out
    assert result.err.count("only recipe=tokenizer applies") == 1


def test_an_unreadable_record_is_named_or_counted(tmp_path, source):
    with (tmp_path / "in/a.jsonl").open("a") as file:
        file.write("{broken\n")
    assert "a.jsonl, line 121" in refused(tmp_path / "out", source, "source.block_bytes=9000")
    assert "max_skipped_share" in refused(
        tmp_path / "out", source, "source.on_error=skip", "source.max_skipped_share=0"
    )
    skipping = train(tmp_path / "out", source, "source.on_error=skip")
    assert "skipped 1 record" in skipping.result.err
    assert "1 invalid_json" in skipping.result.out
    assert model_in(skipping) == by_tokenizers(TEXTS, 300)


def test_a_corpus_that_is_too_small_names_its_size_and_is_not_counted_again(tmp_path, source, monkeypatch):
    reached = len(by_tokenizers(TEXTS, 50_000)[0])
    message = refused(tmp_path / "out", source, "train_tokenizer.vocabulary_size=50000")
    assert f"train_tokenizer.vocabulary_size={reached}." in message
    monkeypatch.delattr(blocks.WordWorker, "__call__")
    output = train(tmp_path / "out", source, f"train_tokenizer.vocabulary_size={reached}")
    assert model_in(output) == by_tokenizers(TEXTS, reached)
    assert not (tmp_path / "out/.scratch").exists()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_stopped_run_goes_on_from_its_checkpoint(tmp_path, source, monkeypatch, is_damaged):
    monkeypatch.setattr(step, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    job = source, "source.block_bytes=4000", "execution.workers=1"
    with stopping_at(6, blocks.WordWorker, "__call__"):
        assert shardmill(*training_arguments(tmp_path / "out", *job)).code == 130
    assert not (tmp_path / "out/tokenizer.json").exists()
    (checkpoint,) = (tmp_path / "out/.scratch").rglob("*.words")
    if is_damaged:
        checkpoint.write_bytes(checkpoint.read_bytes().replace(b"[6,", b"[7,", 1))
    blocks_left = -(-(tmp_path / "in/a.jsonl").stat().st_size // 4000) - (0 if is_damaged else 6)
    with stopping_at(blocks_left, blocks.WordWorker, "__call__"):
        resumed = train(tmp_path / "out", *job)
    assert resumed.hashes() == train(tmp_path / "straight", *job).hashes()


def test_too_many_distinct_words_are_refused(tmp_path, source, monkeypatch):
    monkeypatch.setattr(step, "MOST_DISTINCT_BYTES", 1000)
    assert "Set train_tokenizer.sample_bytes" in refused(tmp_path / "out", source)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("dedup.mode=exact", "To count duplicates too, set dedup.mode=none"),
        ("budget.tokens=1M output.format=npy", "budget.tokens, output.format would do nothing"),
        ("split.mode=every_nth source.filter.min_tokens=3", "split.mode, source.filter.min_tokens would"),
        ("tokenizer.frame=bos", "tokenizer.frame would do nothing"),
        ("output.trainer=nanogpt", "output.trainer is for shards"),
        ("tokenizer.name=gpt2", "set tokenizer.name=null"),
        ("source.transforms=[chat] train_tokenizer.only=false", "Set source.transforms.chat.template"),
        ("source.filter.min_characters=99999", "source gives no text"),
        ("train_tokenizer.kind=forgebpe", "train_tokenizer.only needs train_tokenizer.kind=bpe"),
        ("train_tokenizer.vocabulary_size=256", "take 257 ids"),
        ("train_tokenizer.split=gpt3", "Did you mean gpt2?"),
        ("train_tokenizer.special_tokens=[<s>,<s>]", "twice"),
        ("train_tokenizer.special_tokens=[END]", "could also be learnt"),
        ("train_tokenizer.special_tokens=[<|stop|>]", "Set tokenizer.eos"),
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, source, settings, message):
    assert message in refused(tmp_path / "out", source, *settings.split())


def test_the_stored_tokenizer_verifies_tokenizes_and_is_trained_again(tmp_path):
    """Never write this folder again: every later version must open it, and give the same bytes."""
    stored, source = ROOT / "tests/stored/v1/trained_tokenizer", ROOT / "tests/stored/input.jsonl"
    job = f"source.path={source}", "train_tokenizer.vocabulary_size=270", "train_tokenizer.sample_bytes=30"
    assert shardmill("verify", stored).code == shardmill("inspect", stored).code == 0
    assert "already done" in train(shutil.copytree(stored, tmp_path / "copy"), *job).result.err
    new, old = train(tmp_path / "new", *job), Output(stored)
    assert new.hashes() | {"manifest.json": ""} == old.hashes() | {"manifest.json": ""}
    assert new.manifest == old.manifest | {"tokenizer": old.manifest["tokenizer"] | {"bytes_per_token": None}}
    prepare(source, tmp_path / "shards", f"tokenizer.name={stored}")
    output = api.open(tmp_path / "shards")
    assert output.decode(output.documents()[0]) == f"The first document.{END}"
