"""The share of the encode step that goes to filters and templates, in CPU time.

python -m benchmarks.text_steps CORPUS
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa

from prep.job import resolve
from prep.landmarks import Landmarks
from prep.parts.encoder import BlockEncoder
from prep.text.steps import TextSteps
from ray_jobs.config.compose import compose
from tests.support.material import GPT2

ROUNDS = 5


def share(settings: list[str]) -> float:
    """Of a new worker's time over all blocks, once it has loaded the tokenizer."""
    (composed,) = compose(settings)
    job = resolve(composed.recipe, composed.execution)
    encoder = BlockEncoder(replace(job.encoding(job.feeds[0]), landmarks=Landmarks()))
    encoder._encode_documents  # noqa: B018
    in_steps, run_steps = 0.0, TextSteps.__call__

    def timed(steps: TextSteps, records: pa.Table) -> pa.Table:
        nonlocal in_steps
        began = time.process_time()
        result = run_steps(steps, records)
        in_steps += time.process_time() - began
        return result

    started = time.process_time()
    with patch.object(TextSteps, "__call__", timed):
        assert sum(receipt.counts.tokens for block in job.feeds[0].blocks for receipt in encoder(block))
    return in_steps / (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet and ir/*.parquet")
    corpus = parser.parse_args().corpus
    for recipe, source in {"fineweb_edu": "web", "ircoder": "ir"}.items():
        shares = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as folder:
                places = [f"source.path={corpus / source}", f"output.uri={folder}"]
                shares.append(share([f"recipe={recipe}", f"tokenizer.name={GPT2}", *places]))
        print(f"{recipe}: {statistics.median(shares):.1%} of the encode step")


if __name__ == "__main__":
    main()
