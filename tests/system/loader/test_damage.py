"""A flipped bit in a parquet footer, or a damaged manifest, gives an error, and no crash or wrong data."""

import json
import shutil
import subprocess
import sys

import pytest

import prep
from tests.first_release.jobs import HERE
from tests.support.forgery import faults
from tests.support.jobs import shardmill
from tests.support.material import ROOT

FLIP_EACH = """
import pathlib, sys
import prep

folder, name, expression, step = pathlib.Path(sys.argv[1]), *sys.argv[2:4], int(sys.argv[4])
read = lambda: eval(expression, {"output": prep.open(folder)})
right, data, refused = read(), (folder / name).read_bytes(), 0
footer = range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), data.index(b"ARROW:schema"))
for bit in range(8 * footer.start, 8 * footer.stop, step):
    damaged = bytearray(data)
    damaged[bit // 8] ^= 1 << bit % 8
    (folder / name).write_bytes(damaged)
    try:
        assert read() == right, bit
    except prep.UserError as error:
        assert name in str(error), (bit, error)
        refused += 1
print(refused)
"""


@pytest.mark.parametrize("step", [29, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("name", "expression"),
    [
        ("index/documents-001.parquet", "output.locate(29)"),
        ("index/documents-001.parquet", "[ids.tolist() for ids in output.documents()]"),
        ("train_000.parquet", "output.tokens()[:].tolist()"),
    ],
)
def test_a_flipped_bit_in_a_footer_is_refused_or_harmless(tmp_path, name, expression, step):
    folder = shutil.copytree(ROOT / "tests/stored/v1/parquet", tmp_path / "out")
    command = [sys.executable, "-c", FLIP_EACH, folder, name, expression, str(step)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 30


def places(value, path=()):
    """Yield the path of every value in a manifest, looking only at the first item of each list."""
    if isinstance(value, list):
        value = dict(enumerate(value[:1]))
    for key, child in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from places(child, (*path, key))


@pytest.mark.parametrize("damage", ["removed", "of another type"])
def test_no_damage_to_a_manifests_structure_gives_a_traceback(tmp_path, damage):
    folder = shutil.copytree(HERE / "outputs/mixture", tmp_path / "out")
    text = (folder / "manifest.json").read_text()
    for *parents, key in places(json.loads(text)):
        group = manifest = json.loads(text)
        for parent in parents:
            group = group[parent]
        if damage == "removed":
            del group[key]
        else:
            group[key] = 7 if isinstance(group[key], str | list | dict) else "seven"
        (folder / "manifest.json").write_text(json.dumps(manifest))
        assert shardmill("verify", folder, "--samples", 0).code in (0, 1, 2), (parents, key)
        assert shardmill("inspect", folder).code in (0, 2), (parents, key)


def test_the_loader_names_a_damaged_manifest(tmp_path):
    manifest = shutil.copytree(HERE / "outputs/raw", tmp_path / "out") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"kept"', '"kepu"'))
    with pytest.raises(prep.UserError, match=r"manifest\.json is damaged: it lacks 'kept'"):
        prep.open(manifest.parent)


def test_verify_does_not_blame_the_manifest_for_an_error_of_its_own(monkeypatch):
    monkeypatch.setattr("prep.verify.files.ShardNames.of", lambda *_: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        faults(HERE / "outputs/raw")
