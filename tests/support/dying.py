"""`python -m tests.support.dying MOMENT ARGUMENTS`: the command, with a kill -9 at a moment of its work."""

import os
import signal
import sys
from unittest.mock import patch

COMMAND = [sys.executable, "-m", __name__]
MOMENTS = {
    "resolve": "prep.job.Job.mark_scratch",
    "encode": "ray_jobs.progress.Progress.encoded",
    "shape": "prep.shape.mixture.merge",
    "plan": "ray_jobs.progress.Progress.begin_writing",
    "write": "ray_jobs.progress.Progress.wrote",
    "publish": "prep.output.manifest.Manifest.serialise",
    "clear up": "prep.scratch.Scratch.remove",
}

if __name__ == "__main__":
    from ray_jobs.cli import main

    with patch(MOMENTS[sys.argv[1]], lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        sys.exit(main(sys.argv[2:]))
