"""What to tell a user who lacks a library that only one of shardmill's extras installs."""

import shlex
import sys
from importlib.metadata import PackageNotFoundError, distribution


def missing_library(library: str, needed_by: str, instead: str | None = None) -> str:
    """Return a message whose last line is the command to run. `instead` is a setting that needs no extra."""
    extra = "torch" if library == "torch" else "crawl"
    remedy = f"Set {instead}, or install" if instead else "Install"
    return (
        f"{needed_by} needs {library}. {remedy} the {extra} extra (on a cluster, on every node):\n"
        f"  {_install_command(extra)}"
    )


def _install_command(extra: str) -> str:
    """A pip that does not find shardmill installed would look for the name on PyPI, where it is not ours.

    So the command names this Python, and not whichever `pip` is first on the PATH.
    """
    python = shlex.quote(sys.executable)
    try:
        distribution("shardmill")
    except PackageNotFoundError:  # As in a job that Ray runs from an uploaded folder.
        return f"{python} -m pip install '.[{extra}]'  # In a clone of shardmill."
    return f"{python} -m pip install 'shardmill[{extra}]'"
