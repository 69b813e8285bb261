"""The manual against the product."""

import re
import sys

import pytest

from prep.recipe import Execution
from prep.schema import key_types
from ray_jobs.config import recipes
from ray_jobs.config.compose import compose
from tests.support.jobs import Output, byte_tokenizer, shardmill, write_jsonl
from tests.support.material import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
KEY_ROW = re.compile(r"^\| `([\w.]+)`( \*)? \| `(.*?)` \|", re.MULTILINE)


def page(name):
    return (ROOT / "docs/reference" / name).read_text()


def test_configuration_lists_every_key_once_and_marks_those_that_decide_no_bytes():
    rows = KEY_ROW.findall(page("configuration.md"))
    assert sorted(key for key, _, _ in rows) == sorted(key_types())
    of_execution = {hint.__metadata__[0] for hint in Execution.__annotations__.values()}
    assert {key for key, mark, _ in rows if mark} == of_execution


def test_configuration_gives_the_true_defaults():
    rows = KEY_ROW.findall(page("configuration.md"))
    assert compose([f"{key}={default}".replace("\\|", "|") for key, _, default in rows]) == compose([])


def test_every_recipe_and_every_page_is_listed():
    assert set(recipes()) <= set(re.findall(r"^\| `(\w+)` \|", page("recipes.md"), re.MULTILINE))
    in_readme = re.findall(r"docs/[\w/-]+\.md", PAGES[0].read_text())
    assert {path.relative_to(ROOT).as_posix() for path in PAGES[1:]} <= set(in_readme)


def test_the_guides_can_all_be_followed_in_one_folder():
    """A job refuses a folder that holds another job's output."""
    pages = [PAGES[0], *(ROOT / "docs/guides").glob("*.md")]
    written = re.compile(r"""(?:output\.uri=|"uri": ")(out/[\w/-]+)""")
    names = [name for path in pages for name in written.findall(path.read_text())]
    assert [name for name in names if names.count(name) > 1] == []
    # The guides' `plan` commands check the default folder, so it must stay empty.
    for path in pages:
        for command in re.findall(r"^shardmill prepare .*", path.read_text().replace("\\\n", ""), re.M):
            assert "output.uri=" in command or "recipe=" in command


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_example_of_a_users_own_recipe_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine/recipe").mkdir(parents=True)
    (tmp_path / "mine/recipe/papers.yaml").write_text(
        page("recipes.md").split("```yaml\n")[1].split("```")[0]
    )
    papers = [{"title": "T", "abstract": "word " * 50, "language": each} for each in ("en", "de", "en")]
    write_jsonl(tmp_path / "a.jsonl", papers)
    settings = ["source.path=a.jsonl", f"tokenizer.name={byte_tokenizer()}", "execution.mode=inline"]
    assert shardmill("prepare", "--config-dir", "mine", "recipe=papers", *settings).code == 0
    assert Output(tmp_path / "out/papers").documents() == ["T\n\n" + "word " * 50]


@pytest.mark.parametrize("title", ["### A function", "### A class"])
def test_the_example_of_a_users_own_transform_runs(tmp_path, monkeypatch, title):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cleaning", raising=False)
    code, command = re.findall(r"```\w+\n(.*?)```", page("transforms.md").partition(title)[2], re.S)[:2]
    (tmp_path / "cleaning.py").write_text(code)
    write_jsonl(
        tmp_path / "pages.jsonl", [{"text": f" {url} ", "url": url} for url in ("poker.com", "a.org")]
    )
    result = shardmill(*command.split()[1:], f"tokenizer.name={byte_tokenizer()}", "execution.mode=inline")
    del sys.modules["cleaning"]
    assert "1 spam" in result.out, result.err
    assert Output(tmp_path / "out/text").documents() == ["a.org"]
