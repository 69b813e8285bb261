"""How far a job has come and where its time went. The terminal shows it."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

STEP_TITLES = {
    "resolve": "Checking the input",
    "start": "Starting",
    "measure": "Measuring the sources",
    "count": "Counting words",
    "merge": "Training the tokenizer",
    "encode": "Encoding",
    "shuffle": "Shuffling",
    "after": "Comparing with earlier outputs",
    "dedup": "Finding duplicates",
    "repositories": "Joining repositories",
    "mix": "Mixing",
    "pack": "Packing",
    "plan": "Planning",
    "check": "Checking the input shards",
    "write": "Writing shards",
    "dropped": "Listing dropped records",
    "mask": "Building the mask",
    "publish": "Publishing",
    "push": "Pushing to the Hub",
}


@dataclass
class Step:
    name: str
    started: float = field(default_factory=time.monotonic)
    share: float | None = None
    """How much of it is done, where that can be known."""
    tokens: int = 0
    documents: int | None = None
    first_result: tuple[float, float, int] | None = None
    """The time, share and tokens at the first result. Rates count from there, to leave out the start-up."""

    def advance(self, share: float | None, tokens: int, documents: int | None = None) -> None:
        self.share, self.tokens, self.documents = share, tokens, documents
        self.first_result = self.first_result or (time.monotonic(), share or 0, tokens)

    def pace(self) -> tuple[float | None, float | None]:
        """Return the tokens a second and the seconds left, once there are enough results to tell."""
        then, share, tokens = self.first_result or (0, 0, self.tokens)
        if self.tokens == tokens:
            return None, None
        seconds, gained = time.monotonic() - then, (self.share or 0) - share
        seconds_left = seconds * (1 - share - gained) / gained if gained > 0 else None
        return (self.tokens - tokens) / seconds, seconds_left


class Progress:
    """The steps update it, and the terminal reads it from another thread."""

    def __init__(self) -> None:
        self.step = Step("resolve")
        self.placement = ""
        """Where the job runs, in words."""
        self.totals: Counter[str] = Counter()
        self.funnel_seconds: dict[str | None, dict[str, float]] = defaultdict(dict)
        """By source, and by step of its funnel."""
        self._seconds: dict[str, float] = {}

    def begin(self, name: str) -> None:
        ended, self.step = self.step, Step(name)
        self._seconds[ended.name] = self._seconds.get(ended.name, 0) + self.step.started - ended.started

    def seconds_in(self, name: str) -> float:
        running = time.monotonic() - self.step.started if self.step.name == name else 0
        return self._seconds.get(name, 0) + running

    def add_to_funnel(self, source: str | None, seconds: Mapping[str, float]) -> None:
        totals = self.funnel_seconds[source]
        for step, more in seconds.items():
            totals[step] = totals.get(step, 0) + more

    def statistics(self) -> dict[str, object]:
        """Return the figures for `run.json`."""
        totals = ("parts_encoded", "parts_reused", "text_bytes_in_parts", "text_bytes_by_reference")
        seconds = {name: round(seconds, 3) for name, seconds in self._seconds.items()}
        return {"ran": self.placement, "seconds": seconds, **{name: self.totals[name] for name in totals}}
