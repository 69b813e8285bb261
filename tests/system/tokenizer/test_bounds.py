"""The property tests again, in a process whose compiled code checks every index."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.material import ROOT

FAMILIES = Path(__file__).parent / "test_families.py"
QUICK = ROOT / "tests/prep/tokenizer/kernel"
OVERRUNS = """
import numba, numpy as np, pytest
from prep.tokenizer.kernel.intrinsics import fill, least, load
from prep.tokenizer.kernel.view import View

for access, last in [
    (lambda view, at: view[at], 15),
    (lambda view, at: least(load(view, at, 4)), 12),
    (lambda view, at: fill(view, at, 0, 8), 8),
]:
    access, view = numba.njit(access), View(np.zeros(16, np.uint32))
    access(view, last)
    for at in (-1, last + 1):
        with pytest.raises(IndexError):
            access(view, at)
"""


def run_checked(*arguments):
    variables = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_checks_catch_an_overrun():
    run_checked("-c", OVERRUNS)


@pytest.mark.exhaustive
def test_the_property_tests_stay_within_bounds():
    full_cache = f"{FAMILIES}::test_memory_stays_flat_over_60_mb_of_random_words"
    run_checked("-m", "pytest", "-x", QUICK / "test_shapes.py", QUICK / "test_rules.py", full_cache)


@pytest.mark.exhaustive
def test_the_normalizers_stay_within_bounds():
    run_checked("-m", "pytest", "-x", QUICK / "test_normalize.py", FAMILIES.with_name("test_normalizers.py"))


@pytest.mark.exhaustive
def test_the_real_vocabularies_stay_within_bounds():
    run_checked("-m", "pytest", "-x", FAMILIES)
