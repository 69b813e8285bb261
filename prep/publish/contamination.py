"""Gathers what the sources' `decontaminate` transforms have found."""

from prep.filenames import CONTAMINATION
from prep.output.contamination import Contamination
from prep.plan.step import Plan
from prep.resolve.step import Job


def contamination_of(job: Job, plan: Plan) -> list[Contamination]:
    if CONTAMINATION not in job.other_files:
        return []
    from prep.transforms.crawl.decontaminate import findings  # It loads the compiler.

    return findings(
        [each for source in job.sources for each in source.pipeline.transforms], plan.counts.found
    )
