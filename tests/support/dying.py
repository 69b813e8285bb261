"""`python -m tests.support.dying MOMENT ARGUMENTS`: the command, with a kill -9 at a moment of its work."""

import os
import signal
import sys
from unittest.mock import patch

COMMAND = [sys.executable, "-m", __name__]
MOMENTS = {
    "resolve": "prep.job.steps.open_workspace",
    "encode": "prep.encode.step.Encoder._show_progress",
    "shuffle": "prep.shape.shuffle.sort_bucket",
    "send keys": "prep.shape.matches.distinct_keys",
    "match keys": "prep.shape.matches.KeyMatcher.__call__",
    "name originals": "prep.shape.matches.name_originals",
    "drop copies": "prep.shape.matches.drop_copies",
    "shape": "prep.shape.mixture.merge",
    "pack": "prep.shape.packed_rows.RowWriter.store_rows",
    "plan": "prep.output.folder.OutputFolder.claim",
    "write": "prep.write.shard.Written.add",
    "publish": "prep.output.manifest.Manifest.serialise",
    "swap": "prep.storage.move",
    "clear up": "prep.parts.scratch.Scratch.end",
}

if __name__ == "__main__":
    from ray_jobs.cli import main

    with patch(MOMENTS[sys.argv[1]], lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        sys.exit(main(sys.argv[2:]))
