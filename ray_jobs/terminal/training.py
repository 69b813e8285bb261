"""The summary's and the plan's rows about training a BPE. A job that trains none has no such rows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from prep.numerals import count, share, size
from prep.output.manifest import Manifest
from prep.parts.receipt import Counts
from prep.recipe import TrainTokenizer

if TYPE_CHECKING:
    from prep.job.training import TrainingSource
    from prep.resolve.step import Job


def _vocabulary_row(settings: TrainTokenizer, id_limit: int) -> tuple[str, str]:
    special = ", ".join(f"{token!r} ({id_})" for id_, token in enumerate(settings.special_tokens[:8]))
    special += f" and {more} more" if (more := len(settings.special_tokens[8:])) else ""
    about = f"{id_limit:,} ids of byte-level BPE, split as {settings.split}"
    if added := id_limit - settings.vocabulary_size:
        about += f", with {added} added at the end"
    return "vocabulary", f"{about}; special: {special or 'none'}"


def trained_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if not (trained_on := manifest.bpe_training):
        return
    yield _vocabulary_row(manifest.recipe.train_tokenizer, manifest.tokenizer["id_limit"])
    total = sum(source["text_bytes"] for source in trained_on["sources"])
    words = f"{count(trained_on['words'])} words, {count(trained_on['distinct_words'])} distinct"
    yield "trained on", f"{size(total)} of text: {words}"
    for source in trained_on["sources"]:
        counts = Counts(source["documents"]["kept"], dropped=Counter(source["documents"]["dropped"]))
        text = f"{size(source['text_bytes'])} ({share(source['text_bytes'], total)})"
        yield f"  {source['name'] or 'source'}", f"{text}; documents: {counts}"


def planned_rows(job: "Job", sources: Sequence["TrainingSource"]) -> Iterator[tuple[str, str]]:
    def about(text_bytes: float) -> str:
        return f"about {size(text_bytes)}" if math.isfinite(text_bytes) else "an unknown amount"

    if not job.training:
        return
    yield _vocabulary_row(job.training.settings, job.tokenizer.id_limit)
    yield "trains on", f"{about(sum(each.text_bytes for each in sources))} of text"
    for each in sources:
        yield f"  {each.name or 'source'}", f"{about(each.text_bytes)}, of {about(each.available_bytes)}"
