"""A normalizer that changes nothing, but holds a worker at a marked document until the test lets it go.

The document is `GATE folder`. A worker that reaches it leaves its process id in that folder.
"""

import os
import time
from pathlib import Path

SETTING = "source.normalize.function=tests.support.gate:pass_through"


def pass_through(text):
    if text.startswith("GATE "):
        folder = Path(text.removeprefix("GATE "))
        (folder / f"{os.getpid()}.pid").touch()
        if (folder / "deadly").exists():
            os._exit(1)
        while not (folder / "open").exists():
            time.sleep(0.05)
    return text


class Gate:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.document = f"GATE {folder}"

    def visitors(self):
        return [int(path.stem) for path in self.folder.glob("*.pid")]

    def open(self):
        (self.folder / "open").touch()

    def make_deadly(self):
        (self.folder / "deadly").touch()
