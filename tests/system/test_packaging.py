"""The project as users install it, run from a folder that is not its own."""

import shutil
import subprocess
import sys

import pytest

from tests.support.jobs import Output, job_arguments, prepare, prose, shardmill_process, write_jsonl
from tests.support.material import ROOT

SHIPPED = ["prep", "ray_jobs", "shardmill", "conf", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


def copy_of_the_project(folder):
    folder.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def wheel(project):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", project / "dist", project)
    return next((project / "dist").glob("*.whl"))


def git_url(project):
    if not shutil.which("git"):
        pytest.skip("there is no git")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize(
    ("form", "mode"), [(wheel, "ray"), pytest.param(git_url, "inline", marks=pytest.mark.exhaustive)]
)
def test_an_installed_copy_runs_from_any_folder(tmp_path, form, mode):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    package = form(copy_of_the_project(tmp_path / "project"))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    source = write_jsonl(elsewhere / "a.jsonl", prose(50))
    (elsewhere / "conf").mkdir()  # The user's own, which must not hide ours.
    installed = {"command": [sys.executable, site / "bin/shardmill"], "env": {"PYTHONPATH": str(site)}}
    packages = sorted(path.name for path in site.iterdir() if "-" not in path.name)
    assert packages == ["bin", "prep", "ray_jobs", "shardmill"]
    assert all((site / name / "py.typed").exists() for name in packages[1:])
    assert (
        str(site / "ray_jobs/conf") in shardmill_process("prepare", "--info", "searchpath", **installed).out
    )
    job = job_arguments("a.jsonl", "out", f"execution.mode={mode}")
    result = shardmill_process(*job, **installed, cwd=elsewhere)
    assert result.code == 0, result.err
    assert Output(elsewhere / "out").hashes() == prepare(source, tmp_path / "expected").hashes()
