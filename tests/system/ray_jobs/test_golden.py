"""Parity with the scripts that the recipes replace: the hashes of what those wrote from a real corpus."""

import json

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from tests.support.jobs import Output, sha256, shardmill, shardmill_process
from tests.support.material import material, vocabulary

CASES = [
    "speedrun",
    "fineweb_edu",
    "gemma",
    "gemma_with_gpt2",
    "gemma_with_xlmr",
    "ircoder",
    "tinystories",
    "mask",
]
ON_RAY = ["ircoder", "tinystories"]
"""The others run on a cluster only with `-m exhaustive`."""
DIGESTED = {
    "files": lambda path: path.read_bytes(),
    "input_ids": lambda path: np.asarray(pc.list_flatten(pq.read_table(path)["input_ids"]), "<i4").tobytes(),
    "array": lambda path: np.load(path, mmap_mode="r"),
}


def check(name, folder, run, *overrides):
    case = json.loads(material("golden.json").read_text())["cases"][name]
    places = {"corpus": material("corpus"), "gemma3": name == "gemma" and vocabulary("gemma3")}
    result = run(
        "prepare", *(text.format(**places) for text in case.pop("args")), f"output.uri={folder}", *overrides
    )
    assert result.code == 0, result.err
    ((kind, expected),) = case.items()
    assert {file: sha256(DIGESTED[kind](folder / file)) for file in expected} == expected
    output = Output(folder, result)
    assert {*output.names("train"), *output.names("val")} <= expected.keys()
    return output


@pytest.mark.parametrize("name", [name for name in CASES if name not in ON_RAY])
def test_inline(name, tmp_path):
    check(name, tmp_path, shardmill, "execution.mode=inline")


@pytest.mark.parametrize(
    "name", [name if name in ON_RAY else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES]
)
def test_inline_and_on_ray(name, tmp_path, cluster):
    inline = check(name, tmp_path / "inline", shardmill, "execution.mode=inline")
    on_ray = check(name, tmp_path / "ray", cluster.shardmill)
    assert on_ray.manifest == inline.manifest


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_speedrun_on_a_ray_of_its_own(tmp_path, workers):
    output = check(
        "speedrun", tmp_path, shardmill_process, "execution.mode=ray", f"execution.workers={workers}"
    )
    assert output.run["engine"]["name"] == "kernel"
    assert output.run["text_bytes_by_reference"] == 0


@pytest.mark.exhaustive
def test_speedrun_with_the_reference_engine(tmp_path, cluster):
    output = check("speedrun", tmp_path, cluster.shardmill, "tokenizer.engine=reference")
    assert output.run["text_bytes_by_reference"] == output.manifest["text_bytes"]
