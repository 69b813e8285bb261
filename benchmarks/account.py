"""Where all of a job's CPU time goes, in the program and in the system. The job runs inline, on one thread.

python -m benchmarks.account KEY=VALUE ...

A timer interrupts the job every millisecond of CPU time. Python handles that when the current call into
compiled code returns, so all the time since the last interrupt is charged to the functions that are running.
"""

import contextlib
import gc
import io
import resource
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import FrameType

from tests.support.isolation import isolate

COSTS = {
    "importlib._bootstrap": "start: imports",
    "prep.tokenizer.load:load_engine": "start: loading and testing the tokenizer",
    "prep.job.setup:open_workspace": "start: loading and testing the tokenizer",
    "ray_jobs.config": "start: the config",
    "prep.resolve": "start: finding the input and the tokenizer",
    "prep.tokenizer.guard:check": "checking the kernel",
    "prep.sources.readers.parquet:_decoded": "decoding parquet",
    "prep.sources.values:in_batches": "decoding parquet",  # A generator's time shows in its caller.
    "prep.sources": "making records, and validating UTF-8",
    "prep.tokenizer": "the kernel",
    "prep.transforms": "filters, and the funnel",
    "prep.encode.documents:_frame": "narrowing and framing the ids",
    "prep.parts.part:store": "writing scratch",
    "prep.encode": "the parts' tables and receipts",
    "prep.write.shard:_write": "reading scratch, the index, and statistics",
    "prep.storage.local:write": "writing shards",
    "prep.storage.local:finish": "writing shards",
    "prep.output.files:write": "hashing shards",
    "prep.publish": "the manifest and the report",
    "prep.job.setup:clean_up": "removing scratch",
}
"""By the start of `module:function`. The innermost match counts, except that the start-up's always do."""


def cost_of(frame: FrameType | None) -> str:
    found = []
    while frame:
        place = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
        found += [cost for start, cost in COSTS.items() if place.startswith(start)][:1]
        frame = frame.f_back
    wins = (cost for cost in found if cost.startswith(("start", "checking", "the manifest")))
    return next(wins, found[0] if found else "all else")


def main() -> None:
    isolate(Path(__file__).parents[1] / ".cache/home")
    gc.set_threshold(100_000)  # As the command does.
    user, system = Counter[str](), Counter[str]()

    def charge(_: int, frame: FrameType | None) -> None:
        used, cost = resource.getrusage(resource.RUSAGE_SELF), cost_of(frame)
        user[cost] += used.ru_utime - user.total()
        system[cost] += used.ru_stime - system.total()
        signal.setitimer(signal.ITIMER_PROF, 0.001)

    signal.signal(signal.SIGPROF, charge)
    signal.setitimer(signal.ITIMER_PROF, 0.001)
    from ray_jobs import cli

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = *sys.argv[1:], "execution.mode=inline", "execution.workers=1", f"output.uri={folder}"
        code = cli.main(["prepare", *settings])
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
    both = user + system
    for cost, seconds in both.most_common():
        print(f"{cost:<45} {seconds:6.2f} s {seconds / both.total():6.1%}, system {system[cost]:.2f} s")
    print(f"{'all':<45} {both.total():6.2f} s {1:6.1%}, system {system.total():.2f} s")
    sys.exit(code)


if __name__ == "__main__":
    main()
