"""The `shardmill` command: the Hydra boundary, the five steps of a job, and their execution on Ray."""

import sys
from importlib.util import find_spec
from pathlib import Path

_prep = find_spec("prep")
if _prep and _prep.origin and not Path(_prep.origin).with_name("recipe.py").exists():
    print(
        f"Error: {_prep.origin} hides shardmill's own package `prep`. "
        "Rename it, or run the `shardmill` command, which does not look in the working directory.",
        file=sys.stderr,
    )
    sys.exit(2)
