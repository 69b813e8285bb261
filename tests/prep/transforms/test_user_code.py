"""An edit to any of the user's own modules makes another job, and `execution.force` covers the rest."""

import pickle
import subprocess
import sys

import pytest

from prep.errors import UserError
from prep.transforms.user_code import UserCode
from tests.support.forgery import edit_manifest
from tests.support.jobs import job_arguments, prepare, refusal, shardmill, write_jsonl
from tests.support.stopping import stopping_at

pytestmark = pytest.mark.slow

FUNCTION = "source.normalize.function=mine.clean:clean"
KEEP = ["scratch.keep=true", "source.block_bytes=20"]
WAYS_TO_IMPORT = {
    "at the top": "import my_ending\ndef clean(text): return text + my_ending.END",
    "in the function": "def clean(text):\n from my_ending import END\n return text + END",
    "through a neighbour": "from .words import END\ndef clean(text): return text + END",
    "through a plain folder": "from my_folder.inner import deep\ndef clean(text): return text + deep.END",
    "from a folder added to the path": (
        "import sys\nsys.path.append('my_lib')\nimport my_far\ndef clean(text): return text + my_far.END"
    ),
    "named in __all__": "from my_star import *\ndef clean(text): return text + listed.END",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write("mine/__init__.py", "")
    write("mine/words.py", "from my_ending import END")
    write("my_folder/inner/deep.py", "import json\nfrom my_ending import *")
    monkeypatch.setattr(sys, "path_importer_cache", {})  # It remembers where a relative folder was.
    write("my_lib/my_far.py", "from my_ending import END")
    write("my_star/__init__.py", "__all__ = ['listed']")
    write("my_star/listed.py", "from my_ending import END")
    write("my_ending.py", "END = '1'")
    write("unused.py", "")
    yield write
    for name in [name for name in sys.modules if name.startswith(("mine", "my_"))]:
        del sys.modules[name]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", ["a", "b", "c"])


@pytest.mark.parametrize("way", WAYS_TO_IMPORT)
def test_an_edit_to_an_imported_module_makes_another_job_and_other_parts(write, source, tmp_path, way):
    write("mine/clean.py", WAYS_TO_IMPORT[way])
    assert prepare(source, tmp_path / "out", FUNCTION, *KEEP).documents() == ["a1", "b1", "c1"]
    write("unused.py", "edited = True")
    assert "already done" in prepare(source, tmp_path / "out", FUNCTION, *KEEP).result.err
    write("my_ending.py", "END = '2'")  # Of the same size, and within the same second.
    assert "source.normalize.function_imports was" in refusal(source, tmp_path / "out", FUNCTION, *KEEP)
    assert "has been edited since" in shardmill("verify", tmp_path / "out", "--run-function").out
    output = prepare(source, tmp_path / "out", FUNCTION, *KEEP, "output.overwrite=true")
    assert output.documents() == ["a2", "b2", "c2"]


@pytest.mark.parametrize("way", WAYS_TO_IMPORT)
@pytest.mark.parametrize("workers_copy", ["none", "older"])
def test_a_worker_runs_the_drivers_text_of_each_module(write, tmp_path, way, workers_copy):
    write("mine/clean.py", WAYS_TO_IMPORT[way])
    shipped = pickle.dumps(UserCode.find("mine.clean:clean", "a.key", "function"))
    write("my_ending.py", "END = 'older'")
    if workers_copy == "none":
        for path in list(tmp_path.iterdir()):
            path.rename(path.with_name(f"gone-{path.name}"))
    worker = "import pickle, sys; print(pickle.load(sys.stdin.buffer).load()('a'))"
    assert subprocess.check_output([sys.executable, "-c", worker], input=shipped).strip() == b"a1"


def test_installed_packages_and_pythons_library_are_not_followed(write):
    write("mine/clean.py", "import json, numpy.linalg, prep.records\ntry: import absent\nexcept: clean = str")
    assert UserCode.find("mine.clean:clean", "a.key", "function").imports_hash is None
    assert UserCode.find("html:unescape", "a.key", "function").imports_hash is None


def test_a_package_of_another_environment_on_the_path_is_not_followed(write, tmp_path):
    write("other/site-packages/my_installed.py", "VERSION = 1")
    sys.path.append(str(tmp_path / "other/site-packages"))
    write("mine/clean.py", "import my_installed\nclean = str")
    assert UserCode.find("mine.clean:clean", "a.key", "function").imports_hash is None


@pytest.mark.parametrize(
    "ending",
    [
        "importlib.resources.files('mine').joinpath('ending.txt').read_text()",
        "pkgutil.get_data('mine', 'ending.txt').decode()",
        "pathlib.Path(__file__).with_name('ending.txt').read_text()",
    ],
)
def test_a_package_reads_its_own_data_files(write, source, tmp_path, ending):
    write("mine/ending.txt", "!")
    write("mine/clean.py", f"import importlib.resources, pathlib, pkgutil\nclean = lambda t: t + {ending}")
    assert prepare(source, tmp_path / "out", FUNCTION).documents() == ["a!", "b!", "c!"]


def test_a_syntax_error_matters_only_in_a_module_that_is_run(write, source, tmp_path):
    write("my_ending.py", "print 'old'")
    write("mine/clean.py", "clean = str.upper\nif __name__ == '__main__': import my_ending")
    assert prepare(source, tmp_path / "out", FUNCTION).documents() == ["A", "B", "C"]
    write("mine/clean.py", WAYS_TO_IMPORT["at the top"])
    assert "(my_ending.py, line 1)" in refusal(source, tmp_path / "other", FUNCTION)


def test_a_file_that_another_module_hides_is_named(write, monkeypatch):
    ours = sys.modules["prep"]
    monkeypatch.setattr("prep.transforms.user_code._may_be_edited", lambda _: True)  # As after an install.
    write("prep.py", "def clean(record): ...")
    with pytest.raises(UserError, match=r"the same name as your prep\.py, so rename that file"):
        UserCode.find("prep:clean", "key", "function")
    assert sys.modules["prep"] is ours


def test_a_function_of_the_running_script_cannot_be_named(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "clean", str.strip, raising=False)
    with pytest.raises(UserError, match="edits cannot be seen"):
        UserCode.find("__main__:clean", "key", "function")


def test_a_module_that_was_deleted_is_not_served_from_an_earlier_job(write, source, tmp_path):
    write("mine/clean.py", WAYS_TO_IMPORT["at the top"])
    prepare(source, tmp_path / "first", FUNCTION)
    (tmp_path / "my_ending.py").unlink()
    assert "No module named 'my_ending'" in refusal(source, tmp_path / "second", FUNCTION)


def test_an_output_of_the_first_release_is_done_unless_it_may_be_overwritten(write, source, tmp_path):
    write("mine/clean.py", WAYS_TO_IMPORT["at the top"])
    folder = prepare(source, tmp_path / "out", FUNCTION).folder
    edit_manifest(folder, lambda manifest: manifest["recipe"]["source"]["normalize"].pop("function_imports"))
    assert "3 of 3 sampled" in shardmill("verify", folder, "--run-function").out
    assert "already done" in prepare(source, folder, FUNCTION).result.err
    write("my_ending.py", "END = '2'")
    assert prepare(source, folder, FUNCTION, "output.overwrite=true").documents()[0] == "a2"


@pytest.mark.parametrize("scratch", ["null", "shared"])
@pytest.mark.parametrize("is_stopped", [False, True])
def test_force_does_the_work_again_and_a_rerun_finishes_that(write, source, tmp_path, scratch, is_stopped):
    write("mine/clean.py", "def clean(text): return text + open('ending.txt').read()")
    write("ending.txt", "1")
    job = [source, tmp_path / "out", FUNCTION, *KEEP, f"scratch.uri={scratch}"]
    prepare(*job)
    write("ending.txt", "2")
    assert prepare(*job, "output.overwrite=true").documents() == ["a1", "b1", "c1"]
    if is_stopped:
        with stopping_at(1, "prep.encode.blocks:BlockEncoder", "_make"):
            assert shardmill(*job_arguments(*job, "execution.force=true")).code == 130
        assert shardmill("verify", tmp_path / "out").code == 0
    output = prepare(*job, f"execution.force={not is_stopped}")
    assert (output.documents(), output.run["parts_reused"]) == (["a2", "b2", "c2"], is_stopped)
    assert "already done" in prepare(*job).result.err


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("how", ["forced", "parts lost"])
def test_a_stopped_run_leaves_no_shard_of_the_text_that_the_function_gave_then(
    write, source, tmp_path, is_staged, how
):
    write("mine/clean.py", "def clean(text): return text + open('ending.txt').read()")
    folder, settings = tmp_path / "out", [FUNCTION, "output.shard_tokens=20", "output.overwrite=true"]
    if is_staged:
        prepare(source, folder)
    write("ending.txt", "x" * 30)
    with stopping_at(0, "prep.job.steps", "publish"):
        assert shardmill(*job_arguments(source, folder, *settings)).code == 130
    write("ending.txt", "y")
    if how == "parts lost":
        for part in folder.rglob("*.part"):
            part.unlink()
    output = prepare(source, folder, *settings, f"execution.force={how == 'forced'}")
    assert output.documents() == ["ay", "by", "cy"]
    assert output.hashes() == prepare(source, tmp_path / "fresh", *settings).hashes()


def test_a_forced_run_that_stops_while_it_removes_parts_is_not_continued_from_them(write, source, tmp_path):
    job = [source, tmp_path / "out", *KEEP]
    prepare(*job)
    with stopping_at(0, "prep.parts.scratch:Scratch", "discard"):
        assert shardmill(*job_arguments(*job, "execution.force=true")).code == 130
    assert "already done" in prepare(*job).result.err
