import shlex
import sys
from importlib.metadata import PackageNotFoundError

from prep import extras


def command_in(message):
    return shlex.split(message.splitlines()[-1], comments=True)


def test_the_command_installs_the_extra_into_the_python_that_runs_the_job(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/bin/python")
    monkeypatch.setattr(extras, "distribution", lambda name: None)
    message = extras.missing_library("spacy", "source.transforms.c4_quality")
    assert command_in(message) == ["/my env/bin/python", "-m", "pip", "install", "shardmill[crawl]"]


def test_where_shardmill_is_not_installed_the_command_asks_no_index_for_that_name(monkeypatch):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(extras, "distribution", absent)
    assert command_in(extras.missing_library("torch", "mask.device=gpu"))[-1] == ".[torch]"
