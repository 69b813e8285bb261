"""A new transform is one class in one file. This is that file: nothing else knows of these transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import pyarrow.compute as pc
import pytest

from shardmill import Transform
from shardmill.batch import Column, drop, with_columns
from tests.support.jobs import job_arguments, prepare, refusal, shardmill, write_jsonl
from tests.support.material import GPT2

HERE = "tests.prep.transforms.test_adding_a_transform"
URL = Column("url", "label")


@dataclass(frozen=True)
class Censor(Transform):
    """Drops the pages of some sites, and replaces the words that a file lists."""

    words_file: str
    sites: tuple[str, ...] = ()
    words: tuple[str, ...] = ()

    reads = (URL,)
    reasons = {"blocked_site": "Its site is on the list"}  # noqa: RUF012

    def pin(self):
        return replace(self, words=tuple(Path(self.words_file).read_text().split()))

    def load(self):
        def censor(records):
            is_blocked = pc.is_in(records[URL.field], pc.cast(list(self.sites), "large_string"))
            text = pc.replace_substring_regex(records["text"], "|".join(self.words), "")
            return with_columns(drop(records, [("blocked_site", is_blocked)]), {"text": text})

        return censor


@dataclass(frozen=True)
class Append(Transform):
    ending: str = "!"

    def load(self):
        return lambda records: with_columns(
            records,
            {"text": pc.replace_substring_regex(records["text"], r"(?s)\A(.*)\z", rf"\1{self.ending}")},
        )


@dataclass(frozen=True)
class Faulty(Transform):
    fault: str

    reads = (URL,)

    @property
    def reasons(self):
        return {"duplicate": "Taken"} if self.fault == "reserved" else {}

    def load(self):
        return {
            "removes": lambda records: records.slice(1),
            "reverses": lambda records: records[::-1],
            "reserved later": lambda table: drop(table, [("over_budget", [True] * len(table))]),
            "revives": lambda records: with_columns(
                records, {"reason": pc.if_else(False, "", [None] * len(records))}
            ),
            "raises": lambda records: 1 / 0,
            "returns nothing": lambda records: None,
            "sets what it reads": lambda records: with_columns(records, {URL.field: records["text"]}),
            "loads nothing": None,
        }[self.fault]


@dataclass(frozen=True)
class Options(Transform):
    ending: str | None = "!"
    count: int = 1
    level: Literal[1, 2] = 1
    names: list[str] = field(default_factory=list)
    weights: Mapping[str, int] = field(default_factory=dict)
    pinned: object = None

    def pin(self):
        return replace(self, pinned=(b"\xff", frozenset("ab")))

    def load(self):
        return Append(self.ending or "").load()


@dataclass(frozen=True)
class WithoutLoad(Transform):
    pass


@dataclass(frozen=True)
class PinsOutOfSight(Append):
    words: tuple[str, ...] = field(default=(), init=False)

    def pin(self):
        object.__setattr__(self, "words", ("darn",))
        return self


@dataclass(frozen=True)
class Reads(Append):
    column: str = ""
    as_kind: str = ""

    @property
    def reads(self):
        return (Column(self.column, self.as_kind),)


@pytest.fixture
def source(tmp_path):
    rows = [("a darn good page", "a.org"), ("spam", "b.org"), ("darn", "a.org"), ("low", "c.org")]
    records = [{"text": text, "url": url, "score": int(text != "low")} for text, url in rows]
    return write_jsonl(tmp_path / "a.jsonl", records)


@pytest.fixture
def censor(tmp_path):
    (tmp_path / "words.txt").write_text("darn\n")
    options = {"kind": f"{HERE}:Censor", "words_file": tmp_path / "words.txt", "sites": "[b.org,c.org]"}
    return [f"source.transforms.censor.{key}={value}" for key, value in options.items()]


def append(name, ending):
    return [f"source.transforms.{name}.kind={HERE}:Append", f"source.transforms.{name}.ending={ending}"]


def test_it_runs_between_the_column_filters_and_the_text_filters(source, censor, tmp_path):
    settings = [*censor, "source.filter.min.score=1", "source.normalize.white_space=true"]
    output = prepare(source, tmp_path / "out", *settings)
    assert output.documents() == ["a good page"]
    assert output.manifest["documents"]["dropped"] == {"blank": 1, "blocked_site": 1, "score_too_low": 1}
    assert "1 blocked_site" in output.result.out
    assert "Its site is on the list" in (output.folder / "report.html").read_text()
    assert "1 blocked_site" in shardmill("plan", *job_arguments(source, tmp_path / "out", *settings)[1:]).out
    assert "already done" in prepare(source, tmp_path / "out", *settings).result.err


def test_verify_runs_it_again_only_when_told_to(source, censor, tmp_path):
    folder = prepare(source, tmp_path / "out", *censor).folder
    assert "If you trust that code, add --run-function" in shardmill("verify", folder).out
    assert "1 of 1 sampled documents" in shardmill("verify", folder, "--run-function").out


def test_a_change_to_what_it_has_pinned_makes_another_job_and_other_parts(source, censor, tmp_path):
    prepare(source, tmp_path / "out", *censor, "scratch.keep=true")
    (tmp_path / "words.txt").write_text("good\n")
    assert "source.transforms.censor has changed: its code" in refusal(source, tmp_path / "out", *censor)
    assert "has been edited since" in shardmill("verify", tmp_path / "out", "--run-function").out
    output = prepare(source, tmp_path / "out", *censor, "output.overwrite=true")
    assert output.documents() == ["a darn  page", "darn"]


def test_transforms_run_in_their_order_and_null_removes_one(source, tmp_path):
    first, second = append("z", "x"), append("a", "y")
    assert prepare(source, tmp_path / "1", *first, *second).documents()[1] == "spamxy"
    assert 'transforms was ["z","a"], and is ["a","z"]' in refusal(source, tmp_path / "1", *second, *first)
    assert (
        prepare(source, tmp_path / "2", *first, *second, "source.transforms.z=null").documents()[1] == "spamy"
    )
    emptied = prepare(source, tmp_path / "3", *first, "source.transforms={}")
    assert emptied.hashes() == prepare(source, tmp_path / "4").hashes()
    assert "transforms" not in emptied.manifest["recipe"]["source"]


def test_an_option_can_be_null_and_its_spelling_changes_no_byte(source, tmp_path):
    def run(name, *options):
        settings = [f"source.transforms.t.{each}" for each in (f"kind={HERE}:Options", *options)]
        return prepare(source, tmp_path / name, *settings)

    first = run("1", "ending=null", "count=1000", "names=[a]", "weights={1:2}")
    assert first.documents()[1] == "spam"
    assert run("2", "weights={1:2}", "names=a", "count=1k", "ending=null").hashes() == first.hashes()
    assert "4 of 4 sampled documents" in shardmill("verify", first.folder, "--run-function").out


def test_each_source_of_a_mixture_has_its_own(source, tmp_path):
    entries = [f"mixture.{name}.{key}" for name in "ab" for key in (f"path={source}", "weight=1")]
    own = [each.replace("source.", "mixture.b.") for each in append("z", "x")]
    output = prepare("null", tmp_path / "out", *entries, *own, "budget.tokens=36")
    assert output.documents() == ["a darn good page", "a darn good pagex"]
    assert shardmill("verify", output.folder, "--run-function").code == 0


def test_the_normalizer_keeps_what_it_did_to_a_templates_text(source, tmp_path):
    template = ["source.template.default={url}  {text}", "source.normalize.white_space=true"]
    assert prepare(source, tmp_path / "out", *template, *append("z", "x")).documents()[1] == "b.org spamx"


def test_a_template_with_a_special_token_is_refused_beside_it(source, tmp_path):
    template = [f"tokenizer.name={GPT2}", "source.template.default={url}<|endoftext|>{text}"]
    assert "tokenizer.special_text=control" in refusal(source, tmp_path / "out", *template, *append("z", "x"))


def test_it_cannot_bring_back_a_dropped_record(source, tmp_path):
    faulty = [f"source.transforms.f.kind={HERE}:Faulty", "source.transforms.f.fault=revives"]
    assert "low" not in prepare(source, tmp_path / "out", *faulty, "source.filter.min.score=1").documents()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["kind=HERE:Faulty", "fault=removes"], "must keep the rows and their order"),
        (["kind=HERE:Faulty", "fault=reverses"], "must keep the rows and their order"),
        (["kind=HERE:Faulty", "fault=reserved later"], "itself uses the reason over_budget"),
        (["kind=HERE:Faulty", "fault=reserved"], "itself uses the reason duplicate"),
        (["kind=HERE:Faulty", "fault=raises"], f"of {HERE} with ZeroDivisionError"),
        (["kind=HERE:Faulty", "fault=returns nothing"], "must return the table that it gets"),
        (["kind=HERE:Faulty", "fault=sets what it reads"], "Set the column under its plain name, url"),
        (["kind=HERE:Faulty", "fault=loads nothing"], "`load` must return a function"),
        (["kind=HERE:Faulty"], "Set source.transforms.f.fault"),
        (["kind=HERE:Faulty", "fault=5"], "source.transforms.f.fault=5 is not valid"),
        (["kind=HERE:Append", "endng=x"], "Did you mean ending?"),
        (["kind=HERE:Censor", "words_file=nowhere"], "with FileNotFoundError"),
        (["kind=HERE:append"], "must be a function of one record"),
        (["kind=pathlib:Path"], "must be a dataclass that inherits from Transform"),
        (["kind=HERE:Missing"], "cannot be loaded"),
        (["kind=HERE:Options", "level=3"], "it takes one of 1, 2"),
        (["kind=HERE:WithoutLoad"], "has no method `load`"),
        (["kind=HERE:PinsOutOfSight"], "in fields that `__init__` takes"),
        (["kind=HERE:Reads", "column=url", "as_kind=string"], "with a kind of text, number, label"),
        (["kind=HERE:Reads", "column=site", "as_kind=label"], "Set source.transforms.f=null"),
        (["ending=x"], "Set source.transforms.f.kind"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(source, tmp_path, options, said):
    settings = [f"source.transforms.f.{each.replace('HERE', HERE)}" for each in options]
    assert said in refusal(source, tmp_path / "out", *settings)
