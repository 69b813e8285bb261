"""The funnel, in `run.json`, the report and `shardmill plan`, compared with a serial version of the steps."""

import json
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

import shardmill
from tests.support import jobs
from tests.support.api import job_keys
from tests.support.dropping import listed, run, write_source
from tests.support.jobs import job_arguments, prepare, prose, refusal, write_jsonl
from tests.support.pages import HOSTILE, Page
from tests.support.stopping import stopping_at

STEPS = [
    "read",
    "filter.columns",
    "unwrap",
    "sign",
    "filter.text",
    "normalize",
    "filter.normalized",
    "tokenize",
]


def entering(fates, steps):
    """Return the documents and the bytes that enter each step, and what it drops."""
    dropped = defaultdict(Counter)
    for _, fate, _ in fates:
        if fate:
            dropped[fate[0]][fate[1]] += 1
    texts = {step: [entered[step] or "" for *_, entered in fates if step in entered] for step in steps}
    return [(step, len(texts[step]), len("".join(texts[step]).encode()), dropped[step]) for step in steps]


def as_entering(funnel):
    for row, following in pairwise(funnel):
        assert (row["documents_out"], row["bytes_out"]) == (following["documents_in"], following["bytes_in"])
    return [(row["step"], row["documents_in"], row["bytes_in"], row["dropped"]) for row in funnel]


def page_of(output):
    return Page((output.folder / "report.html").read_text())


@pytest.mark.parametrize("shuffle", ["none", "block", "global"])
def test_it_counts_what_the_budget_reaches(tmp_path, shuffle):
    source, fates = write_source(tmp_path / "a.jsonl")
    shaping = {"shuffle": {"mode": shuffle}, "dedup": {"mode": "exact"}, "budget": {"tokens": 3900}}
    packing = {"pack": {"mode": "concat", "length": 800}, "output": {"dropped": "all"}}
    output = run(tmp_path / "out", source=source, **shaping, **packing)
    rows, funnel = listed(output), output.run["sources"][0]["funnel"]
    reached = [fates[row] for row in {row["row"] for row in rows + output.index()}]
    assert as_entering(funnel)[:-3] == entering(reached, STEPS)
    dedup, budget, pack = funnel[-3:]
    sizes = Counter()
    for row in rows:
        sizes[row["step"]] += len((row["text"] or "").encode())
    assert dedup["bytes_in"] - dedup["bytes_out"] == sizes["dedup"] > 0
    assert budget["bytes_out"] == output.manifest["text_bytes"]
    cut = budget["bytes_in"] - budget["bytes_out"] - sizes["budget"]  # From the end of the last document.
    assert 0 <= cut < 150
    assert pack["bytes_in"] - pack["bytes_out"] == sizes["pack"] - cut > 0
    documents = output.manifest["documents"]
    assert (funnel[0]["documents_in"], pack["documents_out"]) == (documents["read"], documents["kept"])
    assert all(row["seconds"] > 0 for row in funnel if row["step"] in ("read", "sign", "tokenize", "dedup"))


def test_a_resumed_job_counts_the_parts_that_it_reuses_and_shows_examples(tmp_path):
    source, fates = write_source(tmp_path / "a.jsonl")
    keys = {"source": source, "dedup": {"mode": "exact"}, "pack": {"mode": "concat", "length": 1000}}
    with stopping_at(3, "prep.encode.blocks:BlockEncoder", "_make"), pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out", **keys)
    output = run(tmp_path / "out", **keys)
    assert output.run["parts_reused"] == 3
    assert as_entering(output.run["sources"][0]["funnel"])[:-2] == entering(fates.values(), STEPS)
    text = page_of(output).text
    assert "leave out the parts that an earlier run had encoded" in text
    assert "|unwrap||133|123|7.5%|" in text
    # Each with its text as it entered the step. The tokenizer's own drops and later ones too.
    counts = {"<p>hollow": 3, "void": 3, "ab  é": 3, "x é": 3, "long " * 40: 3, "A copy of 0. é": 3}
    examples = text[text.index("read · invalid_json") : text.index("Duplicates")]
    assert {shown: examples.count(shown) for shown in counts} == counts
    last = max(row for row in fates if not fates[row][1] and row % 17 != 9)
    first_unwritten = 1 + max(row["row"] for row in output.index())
    unwritten = [row for row in range(first_unwritten, last + 1) if row in fates and not fates[row][1]]
    assert any(f"row {row} · id a-{row}{fates[row][2]['pack']}" in examples for row in unwritten)


def test_dropped_text_and_names_stay_text(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": HOSTILE, "id": HOSTILE}, "Kept.", "é" * 400])
    steps = {"<b>": lambda record: None if record["text"] == "Kept." else shardmill.Drop("<img src=x>")}
    page = page_of(run(tmp_path / "out", source={"path": source, "transforms": steps}))
    assert page.text.count(HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")) == 2
    assert "<b> · <img src=x> 2 documents." in page.text
    assert "é" * 300 + " …" in page.text
    assert not page.tags & {"script", "img"}


def test_a_transform_named_like_a_step_has_its_own_row(tmp_path):
    source = {
        "path": write_jsonl(tmp_path / "a.jsonl", ["Twice."]),
        "transforms": {"read": lambda r: r["text"] * 2},
    }
    funnel = run(tmp_path / "out", source=source).run["sources"][0]["funnel"]
    assert [(row["step"], row["bytes_in"], row["bytes_out"]) for row in funnel[:2]] == [
        ("read", 6, 6),
        ("transforms.read", 6, 12),
    ]


def test_text_that_has_not_been_through_pii_is_shown_or_published_only_on_request(tmp_path):
    records = [{"text": "Write to ann@mail.org", "score": 0}, {"text": "bob@mail.org, " * 9, "score": 1}]
    source = write_jsonl(tmp_path / "a.jsonl", [*records, {"text": "Kept.", "score": 1}])
    settings = ["source.filter.min.score=1", "source.transforms=[pii]", "source.filter.max_characters=50"]
    output = prepare(source, tmp_path / "out", *settings)
    assert not [path for path in output.folder.rglob("*.*") if b"@mail.org" in path.read_bytes()]
    assert "row 0Not shown, because pii had not run yet" in page_of(output).text
    assert "row 1Not shown" not in page_of(output).text
    settings.append("output.dropped=sample")
    assert "Write to ann@mail.org" in page_of(prepare(source, tmp_path / "asked", *settings)).text
    push = ["push.dataset=owner/name", "push.private=false"]
    assert "have not been through pii" in refusal(source, tmp_path / "pushed", *settings, *push)


def test_plan_gives_the_funnel_and_each_source_of_a_mixture(tmp_path):
    (web, fates), (code, _) = (write_source(tmp_path / f"{n}/a.jsonl", n, seed=n) for n in (160, 20))
    large = {"block_bytes": 1 << 20}  # So that the sample is all of the input.
    mixture = {"web": web | large | {"weight": 1}, "code": code | large | {"weight": 3, "max_passes": 9}}
    keys = job_keys(tmp_path / "out", mixture=mixture, budget={"tokens": 4000})
    first, second = shardmill.plan(**keys)["sources"]
    assert as_entering(first["funnel"]) == entering(fates.values(), STEPS)
    sizes = [len(entered["pack"].encode()) for _, fate, entered in fates.values() if not fate]
    assert (first["name"], first["tokens"], first["share"], second["share"]) == ("web", 1000, 0.25, 0.75)
    assert first["passes"] == pytest.approx(1000 / (sum(sizes) + len(sizes)))
    assert first["bytes_per_token"] == 1
    output = run(tmp_path / "out", mixture=mixture, budget={"tokens": 4000})
    repeated = output.manifest["sources"]["code"]["repeated_tokens"]
    assert second["passes"] == pytest.approx(3000 / (3000 - repeated))


def test_the_command_prints_them_and_on_request_some_dropped_texts(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [*prose(3, words=50), "\x1b[2J\nx"])
    arguments = ["plan", *job_arguments(source, tmp_path / "out", "source.filter.min_characters=7")[1:]]
    lines = [line.split() for line in jobs.shardmill(*arguments).out.splitlines()]
    assert ["name", "tokens", "in", "val", "share", "passes", "bytes", "per", "token"] in lines
    assert ["too_short", "-1", "25.0%"] in lines
    assert next(line for line in lines if line[0] == "source")[2:5] == ["0", "100.0%", "1"]
    assert ["filter.text", "4", "3", "25.0%"] in [line[:4] for line in lines]
    assert not [line for line in lines if "│" in line]
    asked = jobs.shardmill(*arguments, "output.dropped=sample", "--json")
    assert "Dropped by filter.text as too_short\n  │ \\x1b[2J\\nx\n" in asked.err
    assert json.loads(asked.out)["sources"][0]["funnel"][1]["dropped"] == {"too_short": 1}


def test_plan_takes_a_smaller_sample_when_the_transforms_run_out_of_time(tmp_path, monkeypatch):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", prose(2000)), "transforms": {"same": lambda _: None}}
    whole = shardmill.plan(**job_keys(tmp_path / "out", source=source))
    monkeypatch.setattr("prep.job.sample.TRANSFORM_SECONDS", 0)
    hurried = shardmill.plan(**job_keys(tmp_path / "out", source=source))
    assert (whole["sample"]["read"], hurried["sample"]["read"]) == (2000, 8)
    assert hurried["available_tokens"] == pytest.approx(whole["available_tokens"], rel=0.1)
