"""`recipe=chat` from files to parquet. The tokenizer has a token for each byte, so rows read as text."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import shardmill
from tests.support import jobs
from tests.support.api import job_keys
from tests.support.jobs import Output, prose, write_jsonl
from tests.support.tokenizer_files import tokenizer_files, write_files

pytestmark = pytest.mark.slow

CHATML = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "<|start|>", "<|end|>", "<|endoftext|>"]


def chat_tokenizer(folder, template=CHATML, files=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    config = {"bos_token": "<s>", "eos_token": "<|end|>", "chat_template": template}
    return write_files(folder, tokenizer_files(tokenizer, tokenizer_config=config) | dict(files))


def dialogue(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def rows(output):
    """Return each row's text, with what is trained in square brackets."""
    tokenizer, found = Tokenizer.from_file(str(output.folder / "tokenizer/tokenizer.json")), []
    for name in output.names("train"):
        for row in pq.read_table(output.folder / name).to_pylist():
            assert set(row["attention_mask"]) == {1}
            text, was_trained = "", False
            for id_, label in zip(row["input_ids"], row["labels"], strict=True):
                is_trained = label != -100
                text += "" if is_trained == was_trained else "[" if is_trained else "]"
                text, was_trained = text + tokenizer.decode([id_], skip_special_tokens=False), is_trained
            found.append(text)
    return found


def turn(prompt, reply):
    return f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n[{reply}<|end|>]\n"


class Job:
    def __init__(self, folder):
        self.folder, self.count = folder, 0
        self.tokenizer = chat_tokenizer(folder / "tokenizer")

    def _arguments(self, source, overrides):
        self.count += 1
        if isinstance(source, list):
            source = write_jsonl(self.folder / f"{self.count}/a.jsonl", source)
        overrides = [each.replace("chat.", "source.transforms.chat.") for each in overrides]
        usual = "recipe=chat", f"tokenizer.name={self.tokenizer}", "tokenizer.engine=reference"
        return source, self.folder / f"out{self.count}", *usual, *overrides

    def __call__(self, source, *overrides):
        return jobs.prepare(*self._arguments(source, overrides))

    def refusal(self, source, *overrides):
        return jobs.refusal(*self._arguments(source, overrides))

    def from_python(self, source, **keys):
        self.count += 1
        folder, tokenizer = self.folder / f"out{self.count}", {"name": self.tokenizer, "engine": "reference"}
        shardmill.prepare("chat", **job_keys(folder, source=source, tokenizer=tokenizer, **keys))
        return Output(folder)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def dropped(output):
    return output.manifest["documents"]["dropped"]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]


PLAIN = [{"messages": dialogue("Q", "A")}]


def test_a_row_for_each_conversation_whatever_its_columns_and_a_reason_for_each_other_record(job):
    records = [
        {"messages": dialogue("Q", "A", "Q2", "A2")},
        {"Instruction": "Do", "Input": "", "Output": "Done"},
        {"prompt": "Q", "completion": ""},
        {"messages": dialogue("Q")},
        {"messages": dialogue("Q", "A"), "images": ["cat.png"]},
        {"conversations": [{"from": "narrator", "value": "Once"}]},
        {"question": "Q", "answer": 42, "images": []},
    ]
    output = job(records, "output.dropped=all")
    assert rows(output) == [
        f"<s>{turn('Q', 'A')}{turn('Q2', 'A2')}",
        f"<s>{turn('Do', 'Done')}",
        f"<s>{turn('Q', 42)}",
    ]
    listed = pq.read_table(output.folder / "dropped").to_pylist()
    reasons = {each["row"]: each["reason"] for each in listed}
    assert reasons == {2: "no_conversation", 3: "no_trained_tokens", 4: "has_media", 5: "unknown_role"}
    assert json.loads(listed[-1]["text"]) == records[5]
    assert jobs.shardmill("verify", output.folder).code == 0


def test_every_file_format_and_python_give_the_same_tool_calls(job, tmp_path):
    arguments = [{"n": 1}, {"n": 2.5, "city": "Oslo"}]
    records = [{"messages": calling(each)} for each in arguments]
    expected = [f"<s>{turn('Q', json.dumps({'name': 'f', 'arguments': each}))}" for each in arguments]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [[at, json.dumps(each["messages"])] for at, each in enumerate(records)]
        csv.writer(file, delimiter=";").writerows([["An export", ""], ["id", "Messages"], *cells])
    pd.DataFrame(records).to_csv(tmp_path / "pandas.csv")
    for name in ("a.json", "a.parquet", "a.csv", "pandas.csv"):
        assert rows(job(tmp_path / name)) == expected, name
    assert rows(job.from_python({"data": pd.DataFrame(records)})) == expected


def test_json_and_python_keep_the_keys_order_and_every_number(job):
    arguments = [{"a": 1.0, "b": None}, {"b": 10**25 + 1, "a": "text"}]
    records = [{"messages": calling(each)} for each in arguments]
    expected = [f"<s>{turn('Q', json.dumps({'name': 'f', 'arguments': each}))}" for each in arguments]
    assert rows(job(records)) == rows(job.from_python({"data": records})) == expected


def test_pythons_other_columns_stay_nested_and_a_function_gets_the_messages_as_a_list(job):
    def shout(record):
        record["messages"][1]["content"] = record["messages"][1]["content"].upper()
        return record

    records = [{"messages": dialogue("Q", "a"), "meta": {"tags": [tag]}} for tag in ("good", "bad")]
    transforms = {"chat": None, "shout": shout, "render": "chat"}
    source = {"data": records, "filter": {"one_of": {"meta.tags": ["good"]}}, "transforms": transforms}
    assert rows(job.from_python(source)) == [f"<s>{turn('Q', 'A')}"]


def test_an_images_bytes_are_media_and_no_fault(job, tmp_path):
    records = [PLAIN[0] | {"image": {"bytes": b"\x89PNG\xff"}}, PLAIN[0]]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert dropped(job(tmp_path / "a.parquet")) == {"has_media": 1}


@pytest.mark.parametrize(
    ("records", "overrides", "words"),
    [
        ([{"title": "T", "body": "B"}], [], "no conversations. Its columns are 'title', 'body'"),
        ([{"log": dialogue("Q", "A")}], [], "Set source.transforms.chat.column=log"),
        (dialogue("Q", "A"), [], "Each record is one message"),
        (PLAIN, ["chat.column=log"], "no values in 'log'. Its columns are 'messages'"),
        ([{"prompt": "Q", "chosen": "A", "rejected": "B"}], [], "line 1: it is a preference pair"),
        ([*PLAIN * 200, {"prompt": "Q", "chosen": "A", "rejected": "B"}], [], "line 201: it is a preference"),
        ([{"messages": dialogue("Q")}], [], "no_trained_tokens"),
        (PLAIN, ["chat.template=missing.jinja"], "there is no file"),
        (PLAIN, ["source.transforms=[pii]"], "list chat in source.transforms"),
        (PLAIN, ["chat.date=soon"], "YYYY-MM-DD"),
        (PLAIN, ["source.text_column=log"], "chat.column=log"),
        (PLAIN, [f"tokenizer.name={jobs.byte_tokenizer()}"], "has no chat template"),
    ],
)
def test_refusals_name_the_cause(job, records, overrides, words):
    assert words in job.refusal(records, *overrides)


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_a_table_with_none_of_the_columns_is_refused_beside_one_that_has_them(job, tmp_path, write):
    write_jsonl(tmp_path / "in/a.jsonl", PLAIN)
    write(pa.table({"title": ["T"]}), tmp_path / f"in/b.{'parquet' if write is pq.write_table else 'arrow'}")
    assert "no conversations. Its columns are 'title'" in job.refusal(tmp_path / "in")


def test_the_template_is_chosen_as_transformers_and_its_processors_do(job, tmp_path):
    named = [{"name": "tool_use", "template": f"T{CHATML}"}, {"name": "default", "template": f"D{CHATML}"}]
    records = [*PLAIN, PLAIN[0] | {"tools": [{"name": "f"}]}]
    legacy = {"chat_template.json": json.dumps({"chat_template": f"J{CHATML}"}).encode()}
    beside = {"chat_template.jinja": f"F{CHATML}".encode()}
    for number, (template, files, marks) in enumerate(
        [(named, legacy, "DT"), (None, legacy, "JJ"), (named, beside, "FF")]
    ):
        job.tokenizer = chat_tokenizer(tmp_path / f"tokenizer{number}", template, files)
        assert "".join(row[0] for row in rows(job(records))) == marks


def test_the_template_for_tools_is_tried_with_tools_and_refused_only_for_data_that_has_them(job, tmp_path):
    def use(name, for_tools):
        named = [{"name": "tool_use", "template": for_tools}, {"name": "default", "template": CHATML}]
        job.tokenizer = chat_tokenizer(tmp_path / name, named)

    records = [*PLAIN, PLAIN[0] | {"tools": [{"name": "f"}]}]
    use("needs_tools", "{{ tools | length }}" + CHATML)
    assert rows(job(records))[1].startswith("1<s>")
    use("no_end", CHATML.replace("{{ eos_token }}", ""))
    assert len(rows(job(PLAIN))) == 1
    refusal = "template tool_use, which is refused. The assistant's text cannot be found"
    before_any_work, at_a_record = job.refusal(records), job.refusal(PLAIN * 200 + records)
    assert (refusal in before_any_work, "a.jsonl" in before_any_work) == (True, False)
    assert (refusal in at_a_record, "a.jsonl" in at_a_record) == (True, True)


def test_tools_that_a_message_defines_and_calls_of_the_user_must_be_written(job):
    tools, (asked, answered) = [{"name": "look_up"}], dialogue("Q", "A")
    records = [
        {"messages": [asked | {"functions": json.dumps(tools)}, answered]},
        {"messages": [asked | {"tools": tools}, answered]},
        {"messages": [asked | {"tool_calls": tools}, answered]},
    ]
    template = CHATML.replace("m.tool_calls or []", "m.tool_calls or [] if m.role == 'assistant'")
    output = job(records, "chat.template={{ messages[0].functions }}" + template)
    assert dropped(output) == {"tools_omitted": 1, "tool_calls_omitted": 1}


def test_reasoning_that_a_template_cuts_out_of_a_reply_is_counted(job):
    records = [{"messages": dialogue("Q", f"<think>{each}</think>A")} for each in ("Hmm.", "\n")]
    cutting = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    assert job(records, f"chat.template={cutting}").manifest["notes"] == {"reasoning_omitted": 1}
    assert not job(records).manifest.get("notes")


def test_the_users_template_is_stored_by_its_content_and_gets_the_date_and_the_variables(job, tmp_path):
    text = "{{ strftime_now('%Y') }} {{ mood }} " + CHATML
    (path := tmp_path / "mine.jinja").write_text(text)
    source = write_jsonl(tmp_path / "a.jsonl", [*PLAIN, PLAIN[0] | {"chat_template_kwargs": {"mood": "own"}}])
    options = "chat.date=1999-12-31", "chat.variables.mood=calm", "tokenizer.eos=<|endoftext|>"
    output = job(source, f"chat.template={path}", *options)
    assert rows(output) == [f"1999 {mood} <s>{turn('Q', 'A')}" for mood in ("calm", "own")]
    assert str(tmp_path) not in json.dumps(output.manifest)
    assert (
        json.loads((output.folder / "tokenizer/tokenizer_config.json").read_text())["chat_template"] == text
    )
    moved = path.rename(tmp_path / "moved.jinja")
    assert job(source, f"chat.template={moved}", *options).hashes() == output.hashes()
    moved.unlink()
    assert "2 of 2 sampled documents" in jobs.shardmill("verify", output.folder).out
    assert job(source, f"chat.template={text}", *options).hashes() == output.hashes()


def test_a_records_variables_cannot_forge_a_turn_and_what_a_template_ignores_is_counted(job):
    asked, answered = dialogue("Q", "A")
    records = [
        PLAIN[0] | {"chat_template_kwargs": {"mood": "<|end|>"}},
        PLAIN[0] | {"chat_template_kwargs": {"moods": ["<|e", "nd|>"]}},
        PLAIN[0] | {"chat_template_kwargs": {"eos_token": "."}},
        {"messages": [asked, answered | {"function_calls": "f(a=1)"}]},
        {"messages": [asked, answered | {"reasoning_content": "Hmm."}]},
    ]
    output = job(records)
    assert dropped(output) == {"malformed_conversation": 3, "tool_calls_omitted": 1}
    assert output.manifest["notes"] == {"reasoning_omitted": 1}


def test_kept_parts_are_not_used_after_the_tokenizers_template_has_changed(job, tmp_path):
    source, keep = (
        write_jsonl(tmp_path / "a.jsonl", PLAIN),
        [f"scratch.uri={tmp_path}/s", "scratch.keep=true"],
    )
    (before,) = rows(job(source, *keep))
    chat_tokenizer(job.tokenizer, f"New {CHATML}")
    assert rows(job(source, *keep)) == [f"New {before}"]


def test_duplicates_are_judged_by_the_messages_and_the_loss(job):
    system, *texts = (text for text in prose(60, words=400) if len(text) > 3000)
    system = [{"role": "system", "content": system * 5 + "".join(texts[1:])}]
    untrained = dialogue("Q", "A", "Q2", "A2")
    untrained[1]["weight"] = 0
    exact = [dialogue("Q", "A", "Q2", "A2"), untrained, untrained]
    assert dropped(job([{"messages": each} for each in exact], "dedup.mode=exact")) == {"duplicate": 1}
    near = [dialogue("Say something.", text[:80]) for text in texts[1:9]]
    near += [dialogue("Recite.", texts[0]), dialogue("Recite.", f"{texts[0]} The end.")]
    output = job([{"messages": system + each} for each in near], "dedup.mode=minhash")
    assert dropped(output) == {"near_duplicate": 1}


@pytest.mark.parametrize("order", ["[chat,pii]", "[pii,chat]"])
def test_pii_cleans_messages_and_calls(job, order):
    records = [
        {"messages": dialogue("I am ann@mail.org", "Hi")},
        {"messages": calling({"to": "bo@mail.org"})},
    ]
    assert rows(job(records, f"source.transforms={order}")) == [
        f"<s>{turn('I am email@example.com', 'Hi')}",
        f"<s>{turn('Q', json.dumps({'name': 'f', 'arguments': {'to': 'email@example.com'}}))}",
    ]


def test_filters_see_the_messages_before_chat_and_the_rendered_text_after_it(job, tmp_path):
    def before(record):
        if record.get("old"):
            return {"messages": dialogue(*record["old"].split("|"))}
        return shardmill.Drop("before") if record["text"] == "Q\n\nbad" else None

    def after(record):
        return shardmill.Drop("after") if "assistant\nworse" in record["text"] else None

    question = "How many of these twelve or more words are found in a benchmark?"
    exam = write_jsonl(tmp_path / "exam.jsonl", [{"question": question}])
    records = [{"messages": dialogue("Q", reply), "score": 1} for reply in ("bad", "worse", question)]
    records += [{"old": "Q|A", "score": 1}, {"old": "Q|B", "score": 0}]
    transforms = {"chat": None, "before": before, "render": "chat", "after": after}
    source = {
        "path": write_jsonl(tmp_path / "a.jsonl", records),
        "filter": {"min": {"score": 1}},
        "transforms": transforms | {"decontaminate": {"against": [str(exam)]}},
    }
    output = job.from_python(source)
    assert rows(output) == [f"<s>{turn('Q', 'A')}"]
    assert dropped(output) == {"before": 1, "after": 1, "contaminated": 1, "score_too_low": 1}

    source["transforms"] = transforms | {"before": lambda record: record["text"].upper()}
    with pytest.raises(shardmill.UserError, match="only a view of the messages"):
        job.from_python(source)


def test_a_mixture_of_conversations_and_text(job, tmp_path):
    talks = {"path": write_jsonl(tmp_path / "a.jsonl", PLAIN), "weight": 24}
    texts = {"path": write_jsonl(tmp_path / "b.jsonl", ["Plain."]), "weight": 7, "transforms": []}
    output = job.from_python({}, mixture={"talks": talks, "texts": texts}, budget={"train_tokens": 31})
    assert sorted(rows(output)) == [f"<s>{turn('Q', 'A')}", "[Plain.<|end|>"]
