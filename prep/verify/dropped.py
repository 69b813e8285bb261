"""Checks that the files of `output.dropped` list what the manifest counts."""

from collections import Counter

from prep.filenames import MANIFEST
from prep.formats.parquet import RowGroups
from prep.loader.files import ListedFiles
from prep.output.dropped import SAMPLE_SIZE, dropped_names, dropped_schema
from prep.runner import Runner
from prep.verify.files import Findings

Reasons = Counter[tuple[str | None, str]]
"""By source and reason."""


def check_dropped(files: ListedFiles, runner: Runner) -> Findings:
    """The files' hashes must have been checked."""
    manifest, findings, listed = files.manifest, Findings(), Reasons()
    if (mode := manifest.recipe.output.dropped) == "none" or not manifest.shards():
        return findings
    for found, counts in runner.map(_count_reasons, files, dropped_names(manifest)):
        findings.add(found)
        listed += counts
    counted = Reasons()
    for name in manifest.source_names:
        documents = manifest.sources[name]["documents"] if name else manifest.documents
        counted.update({(name, reason): times for reason, times in documents["dropped"].items()})
    for key in [] if findings.faults else counted | listed:
        least = counted[key] if mode == "all" else min(counted[key], SAMPLE_SIZE)
        if not least <= listed[key] <= counted[key]:
            of = f" of {key[0]}" if key[0] else ""
            fault = f"it counts {counted[key]:,} records{of} as {key[1]}, and dropped/ lists {listed[key]:,}"
            findings.blame(MANIFEST, fault)
    return findings


def _count_reasons(files: ListedFiles, name: str) -> tuple[Findings, Reasons]:
    findings, counts, is_mixture = Findings(), Reasons(), bool(files.manifest.sources)
    columns = ["source", "reason"] if is_mixture else ["reason"]
    with findings.catching(), files[name].decoding():
        file = RowGroups(files[name].open, dropped_schema(is_mixture).names)
        for group in range(len(file.groups)):
            for each in (
                file.read(group, columns).group_by(columns).aggregate([([], "count_all")]).to_pylist()
            ):
                counts[each.get("source"), each["reason"]] += each["count_all"]
    return findings, counts
