"""A new process compiles nothing and builds no table, wherever the code lies. A bad cache costs only time."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from prep.tokenizer.load import load_engine, prepare_engine
from tests.prep.tokenizer.kernel.engines import as_texts, definition_of
from tests.support.material import ROOT

TEXT = "The wheel turns.\n\nIt grinds."
WORKER = f"""
import json, sys
from pathlib import Path
import pyarrow as pa
from numba.core import event
from prep.tokenizer.kernel import tables
from prep.tokenizer.load import load_engine, prepare_engine
from prep.tokenizer.spec import Definition

tables.recognise = None
with event.install_recorder("numba:compile") as compiling:
    definition = Definition("tokenizers", Path(sys.argv[1]).read_bytes())
    engine = load_engine(definition, prepare_engine(definition, "auto"))
    ids = engine.encode(pa.array([{TEXT!r}], pa.large_string())).tokens.tolist()
print(json.dumps([ids, len(compiling.buffer), tables.__file__, "tokenizers" in sys.modules]))
"""
CALLER = """
from prep.callee import step
from prep.compiled import compiled

@compiled
def kernel():
    return step()
"""
CALLEE = """
from prep.compiled import inlined

@inlined
def step():
    return {}
"""


def run_python(folder, code, *arguments, **variables):
    command = [sys.executable, "-B", "-c", code, *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def install(tmp_path):
    shutil.copytree(ROOT / "prep", tmp_path / "install/prep", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "install"


@pytest.mark.parametrize("family", ["gpt2", pytest.param("gemma3", marks=pytest.mark.exhaustive)])
def test_a_fresh_read_only_copy_starts_from_the_cache(install, tmp_path, family):
    definition = definition_of(family)
    expected = load_engine(definition, prepare_engine(definition, "auto")).encode(as_texts([TEXT]))
    (tmp_path / "tokenizer.json").write_bytes(definition.data)
    files = set(install.rglob("*"))
    for path in files:
        path.chmod(0o555)
    ids, compiled, module, has_reference = run_python(install, WORKER, tmp_path / "tokenizer.json")
    assert (ids, compiled) == (expected.tokens.tolist(), 0)
    assert module.startswith(str(install))
    assert has_reference == (family == "gpt2")
    assert set(install.rglob("*")) == files  # Permissions do not stop root.


@pytest.mark.exhaustive
def test_code_is_compiled_anew_after_an_edit_to_its_callee_or_damage_to_the_cache(install, tmp_path):
    def result_and_hits(cache=tmp_path / "cache"):
        code = "from prep.caller import kernel; print([kernel(), len(kernel.stats.cache_hits)])"
        return run_python(install, code, SHARDMILL_CACHE=str(cache))

    (install / "prep/caller.py").write_text(CALLER)
    (install / "prep/callee.py").write_text(CALLEE.format(1))
    assert [result_and_hits(), result_and_hits()] == [[1, 0], [1, 1]]
    (install / "prep/callee.py").write_text(CALLEE.format(2))
    assert result_and_hits() == [2, 0]
    for file in (tmp_path / "cache/code").iterdir():
        file.write_bytes(file.read_bytes().replace(b".text", b".teyt"))  # One bit of the machine code.
    assert [result_and_hits(), result_and_hits()] == [[2, 0], [2, 1]]
    (install / "prep/caller.py").rename(install / "prep/moved.py")
    moved = "from prep.moved import kernel; print([kernel(), len(kernel.stats.cache_hits)])"
    assert run_python(install, moved, SHARDMILL_CACHE=str(tmp_path / "cache")) == [2, 0]
    (install / "prep/moved.py").rename(install / "prep/caller.py")
    cannot_be_made = install / "prep/caller.py/cache"
    assert result_and_hits(cannot_be_made) == [2, 0]
