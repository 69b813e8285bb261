"""Checking a finished output: against its manifest, against itself, and against its source.

A hash shows that a file is as it was written. The other checks show that it was written correctly.
"""

from dataclasses import replace

import numpy as np

from prep.errors import UserError
from prep.filenames import CANONICAL_MASK, SAVED_SENTENCEPIECE, SAVED_TOKENIZER, UNIGRAM_COUNTS
from prep.formats.format import sidecars_of
from prep.loader.files import ListedFiles, shard_starts
from prep.output.dropped import dropped_names
from prep.output.index import index_names
from prep.output.manifest import Manifest
from prep.output.stored_recipe import unknown_keys
from prep.runner import Runner
from prep.transforms.chat.origin import CONFIG
from prep.verify.canonical_mask import StoredMask
from prep.verify.dropped import check_dropped
from prep.verify.files import Findings, check_file, check_listings, find_strays
from prep.verify.shard import ShardResults, ShardToCheck, Verification, check_shard
from prep.verify.source import SourceCheck
from prep.verify.tokenizer import doubts_about_ids
from prep.verify.totals import check_totals

__all__ = ["Findings", "verify"]


def verify(
    output_uri: str, manifest: Manifest, samples: int, runner: Runner, may_run_function: bool = False
) -> Findings:
    """Check the small files, then each shard, then the totals, and then `samples` documents at the source.

    The last step may need the user's code that the recipe names. It is only run if `may_run_function` is set.
    """
    # Every task gets the manifest, whose list of input files can be long.
    files = ListedFiles(output_uri, replace(manifest, input={}))
    format_ = files.format()
    if unknown := unknown_keys(manifest.stored_recipe, manifest.recipe):
        raise UserError(f"{output_uri} uses the unknown setting {unknown[0]}. Upgrade shardmill.")
    shards = _shards_to_check(files, samples)
    in_shard_tasks = {
        name for shard in shards for name in (shard.name, shard.index_name, *sidecars_of(format_, shard.name))
    }
    findings = find_strays(files)
    for found in runner.map(check_file, files, sorted(files.records.keys() - in_shard_tasks)):
        findings.add(found)
    findings.add(check_listings(files))
    intact = files.records.keys() - findings.faults.keys()

    if intact >= set(dropped_names(manifest)):
        findings.add(check_dropped(files, runner))

    mask = StoredMask.of(files) if CANONICAL_MASK in intact and shards else None
    verification = Verification(files, mask, UNIGRAM_COUNTS in intact, compares_source=samples > 0)
    results = ShardResults()
    for result in runner.map(check_shard, verification, shards):
        results.add(result)
    findings.add(results.findings)
    # With a bad shard the totals are wrong as well, and would blame files that are good.
    if not results.findings.faults:
        findings.add(check_totals(verification, results))
    if manifest.has_loss_masks:
        findings.coverage["loss masks"] = "every one read and counted, and compared wherever the source is"
    if mask:
        findings.coverage["mask"] = "every pair of neighbours within a document looked up"
        findings.warnings += results.excused.warnings(manifest)

    sampled = [sample for sample in results.samples if sample.row["shard"] not in findings.faults]
    tokenizer_files = {SAVED_TOKENIZER, SAVED_SENTENCEPIECE} & files.records.keys()
    if manifest.has_loss_masks:
        tokenizer_files.add(CONFIG)
    has_tokenizer = SAVED_TOKENIZER in intact and tokenizer_files <= intact
    if shards and has_tokenizer:
        findings.warnings += doubts_about_ids(output_uri, manifest)
    if sampled and has_tokenizer:
        findings.add(SourceCheck(output_uri, manifest, may_run_function).run(sampled, runner))
    elif shards:
        findings.coverage["source"] = "not compared"
    return findings


def _shards_to_check(files: ListedFiles, samples: int) -> list[ShardToCheck]:
    """List the shards in order, with `samples` positions spaced evenly over all of their tokens."""
    names = index_names(files.manifest)
    starts = shard_starts([files.records[name] for name in names])
    samples = min(samples, starts[-1])
    positions = ((np.arange(samples) + 0.5) * (starts[-1] / max(samples, 1))).astype(np.int64)
    by_shard = np.split(positions, np.searchsorted(positions, starts[1:-1]))
    return [
        ShardToCheck(number, name, names[name], by_shard[number] - starts[number])
        for number, name in enumerate(names)
    ]
