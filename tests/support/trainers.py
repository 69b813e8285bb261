"""Calls the functions of tests/system/formats/real_readers.py, which use the trainers' own libraries."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.material import CACHE, ROOT


def ask_trainers(calls, folder):
    """Return each call's result, by its key. The libraries are slow to import, so one process does all."""
    if not ((CACHE / "readers").exists() and find_spec("torch")):
        pytest.skip("the trainers' readers are absent: run `make test-tools`")
    done = subprocess.run(
        [sys.executable, "-P", ROOT / "tests/system/formats/real_readers.py", folder / "results.json"],
        input=json.dumps(list(calls.values())),
        env={
            **os.environ,
            "PYTHONPATH": str(CACHE / "readers"),
            "HF_DATASETS_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(calls, json.loads((folder / "results.json").read_text()), strict=True))
