"""`import shardmill`, without Ray. The tests on Ray are in tests/system."""

import io
import json
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import hydra
import pytest

import prep
import shardmill
from prep.progress import Progress
from ray_jobs.config.compose import compose
from ray_jobs.config.keywords import compose_keywords
from ray_jobs.terminal.live import showing
from tests.support import jobs
from tests.support.api import job_keys
from tests.support.jobs import Output, byte_tokens, job_arguments, prepare, prose, write_jsonl
from tests.support.material import ROOT

TEXTS = prose(60)


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


def settings(recipe="text", **keys):
    return compose_keywords(recipe, keys)[0]


def test_the_public_names():
    assert sorted(shardmill.__all__) == sorted(
        [
            "prepare",
            "plan",
            "verify",
            "open",
            "open_shard",
            "Windows",
            "UserError",
            "Drop",
            "Transform",
            "batch",
            "mask",
            "__version__",
        ]
    )
    assert (shardmill.open, shardmill.UserError) == (prep.open, prep.UserError)
    assert shardmill.mask.build_mask is prep.mask.build_mask
    assert shardmill.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert not hasattr(shardmill, "prepar")


@pytest.mark.parametrize("package", ["prep", "ray_jobs"])
def test_a_file_that_hides_our_package_is_named(tmp_path, package):
    (tmp_path / f"{package}.py").write_text("raise SystemExit('It ran.')")
    program = f"import sys; sys.path.append({str(ROOT)!r}); import shardmill"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert f"ImportError: {tmp_path / package}.py hides shardmill's own package" in done.stderr
    assert "Rename it" in done.stderr


def test_python_writes_the_commands_bytes_and_opens_them(source, tmp_path, capsys):
    keys = {"shuffle": {"mode": "global"}, "split": {"mode": "every_nth", "every": 7}}
    keys |= {"source": {"path": source, "filter": {"min_characters": 50}}, "output": {"shard_tokens": "5k"}}
    output = shardmill.prepare(**job_keys(tmp_path / "python", **keys))

    same = ["shuffle.mode=global", "split.mode=every_nth", "split.every=7", "output.shard_tokens=5k"]
    expected = prepare(source, tmp_path / "command", *same, "source.filter.min_characters=50")
    assert Output(tmp_path / "python").hashes() == expected.hashes()
    assert list(output.tokens("val")) == expected.tokens("val")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("recipe", "keys", "overrides"),
    [
        ("speedrun", {"source": {"path": (Path("a"), "b")}}, ["source.path=[a,b]"]),
        ("tinystories", {"source": {"dataset": "a/b"}, "output": {}}, ["source.dataset=a/b"]),
        ("ircoder", {"source": {"template": {"cases": {}}}}, ["source.template.cases={}"]),
        (
            "mixture",
            {"mixture": {"web": {"path": "a", "filter": {"min": {"a.b": 1}}}, "stories": None}},
            ["mixture.web.path=a", "mixture.web.filter.min.a.b=1", "mixture.stories=null"],
        ),
    ],
)
def test_keys_change_a_recipe_as_overrides_do(recipe, keys, overrides):
    before = repr(keys)
    assert [settings(recipe, **keys)] == compose([f"recipe={recipe}", *overrides])
    assert repr(keys) == before


def test_python_objects_reach_the_recipe_unchanged_and_in_order(tmp_path):
    class Marker(shardmill.Transform):
        def load(self):
            return lambda records: records

    kinds = {"z": lambda record: None, "a": Marker, "m": Marker(), "old": len}
    options = {"words": ("a", Path("b")), "scores": {1: "${x}"}}
    (file := tmp_path / "mine.yaml").write_text("source: {transforms: ['a:first', 'a:old', 'a:gone']}")
    given = kinds | {"gone": None, "last": {"kind": print, **options}}
    first, *others, last = settings(file, source={"transforms": given}).recipe.source.transforms
    assert first.kind == "a:first"
    assert [(each.name, id(each.kind)) for each in others] == [
        (name, id(kinds[name])) for name in ("old", *"zam")
    ]
    assert (last.kind, last.options) == (print, {"words": ("a", "b"), "scores": {1: "${x}"}})
    assert settings(file, source={"transforms": {}}).recipe.source.transforms == ()


@pytest.mark.parametrize("defaults", ["[base]", "[_self_, /recipe/speedrun@_global_]"])
def test_a_yaml_file_builds_on_other_recipes_as_for_the_command(tmp_path, defaults):
    (folder := tmp_path / "recipe").mkdir()
    header = "# @package _global_\n"
    (folder / "base.yaml").write_text(header + "defaults: [crawl]\noutput: {format: trl, digits: 5}")
    own = "hydra: {job: {name: a}}\noutput: {format: npy}\nsource: {transforms: {language: {}, pii: null}}"
    (folder / "mine.yaml").write_text(f"{header}defaults: {defaults}\n{own}")
    assert [settings(folder / "mine.yaml")] == compose([f"--config-dir={tmp_path}", "recipe=mine"])


def test_listed_objects_of_one_name_are_numbered():
    listed = [lambda record: None, partial(print), lambda record: "", print]
    found = settings(source={"transforms": listed}).recipe.source.transforms
    assert [each.name for each in found] == ["lambda", "print", "lambda_2", "print_2"]
    assert [each.kind for each in found] == listed


def test_one_source_cannot_remove_all_shared_transforms_by_naming_one():
    with pytest.raises(shardmill.UserError, match="would leave this source with none"):
        settings("crawl", mixture={"a": {"weight": 1, "transforms": {"language": None}}})
    (found,) = settings("crawl", mixture={"a": {"weight": 1, "transforms": []}}).recipe.mixture
    assert found.source.transforms == ()


def test_a_value_is_taken_as_it_is():
    source = settings(source={"separator": "${price} \\${", "text_column": "???"}).recipe.source
    assert (source.separator, source.text_column) == ("${price} \\${", "???")


def test_a_yaml_file_is_a_recipe_also_inside_a_hydra_program(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("pack: {length: 9}\nsplit:\n  every: ${pack.length}")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        found = settings(file, pack={"length": 5})
        assert hydra.compose("mine").split.every == 9
    assert (found.recipe.split.every, found.execution.output_uri) == (5, "out/mine")


@pytest.mark.parametrize(
    ("recipe", "keys", "words"),
    [
        ("speedrn", {}, "Did you mean speedrun"),
        (["a text"], {}, "The first argument is a recipe"),
        ("text", {}, "There is no input"),
        ("text", {"budget": {"tokns": 1}}, "Did you mean budget.tokens"),
        ("text", {"sourc": {"path": "a"}}, "sourc is not a key"),
        ("text", {"source": "corpus/"}, "source is a group of keys"),
        ("text", {"source": {"path": object()}}, "is not valid"),
        ("text", {"source": {"path": "a", "data": ["b"]}}, "source.data and source.path are both given"),
    ],
)
def test_wrong_arguments_raise_a_user_error(recipe, keys, words):
    for function in (shardmill.prepare, shardmill.plan):
        with pytest.raises(shardmill.UserError, match=words):
            function(recipe, **keys)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: [", "mine.yaml"),
        ("- a", "must hold a mapping"),
        ("defaults: [txt]", "lists txt, which is neither"),
        ("defaults: [mine]", "lead back to the recipe itself"),
        ("defaults: [{group: option}]", "can only list recipes"),
        ("defaults: [crawl]\nsource: {transforms: [pii]}", "write both as mappings"),
    ],
)
def test_a_wrong_yaml_file_raises_a_user_error(tmp_path, text, words):
    (file := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(shardmill.UserError, match=words):
        shardmill.plan(file)


def test_plan_returns_what_the_command_prints_and_writes_nothing(source, tmp_path):
    planned = shardmill.plan(**job_keys(tmp_path / "out", source={"path": source}))
    assert planned == json.loads(
        jobs.shardmill("plan", "--json", *job_arguments(source, tmp_path / "out")[1:]).out
    )
    assert planned["tokens"] == {"val": 0, "train": len(byte_tokens(TEXTS))}
    assert (planned["finished"], planned["sample"]["kept"]) == (False, len(TEXTS))
    assert not (tmp_path / "out").exists()


def test_verify_raises_for_a_bad_file(source, tmp_path):
    folder = prepare(source, tmp_path / "out").folder
    assert "read and encoded again" in shardmill.verify(folder)["coverage"]["source"]
    (folder / "train_000.bin").write_bytes(b"")
    with pytest.raises(
        shardmill.UserError, match=r"1 bad file\. Remove it.*\n  train_000.bin: it is cut off"
    ):
        shardmill.verify(folder)


def test_an_output_stands_for_its_folder(source, tmp_path):
    keys = job_keys(tmp_path / "text", source={"path": source}, output={"format": "text_parquet"})
    output = shardmill.prepare(**job_keys(tmp_path / "out", source={"path": shardmill.prepare(**keys)}))
    assert list(output.tokens()) == byte_tokens(TEXTS)
    assert shardmill.verify(output)["uri"] == str(tmp_path / "out")


def test_jobs_run_in_several_threads(tmp_path):
    def job(number):
        return shardmill.prepare(**job_keys(tmp_path / str(number), source={"data": TEXTS[number::3]}))

    with ThreadPoolExecutor(3) as threads:
        found = [list(output.tokens()) for output in threads.map(job, range(3))]
    assert found == [byte_tokens(TEXTS[number::3]) for number in range(3)]


def test_a_notebook_gets_one_line_that_is_erased_at_the_end(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", stream)
    with showing(Progress()):
        pass
    *shown, last = filter(None, stream.getvalue().split("\r"))
    assert shown[0].startswith("Checking the input: ")
    assert last == " " * len(shown[0])
    assert "\n" not in stream.getvalue()
