"""Checks that need all shards: documents that are cut, the manifest's counts, and the unigram counts."""

import io
from collections.abc import Iterator
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep import storage
from prep.arrays import Int64s, concat
from prep.filenames import MANIFEST, UNIGRAM_COUNTS
from prep.layout.splits import split_rule
from prep.output.index import index_names
from prep.output.manifest import Json, Manifest
from prep.output.names import ShardNames
from prep.recipe import SPLITS
from prep.records import PARTIAL_ROW
from prep.shape.packing import PACKERS, row_fill
from prep.verify.canonical_mask import ForbiddenPair, StoredMask
from prep.verify.files import Findings
from prep.verify.fragments import name_token
from prep.verify.shard import IndexTotals, ShardResults, Verification

CUT = ["source", "document", "cut"]
MATCH = [*CUT, "occurrence"]
"""Columns that match the stop of one fragment of a document to the start of the next.

A repeated document can be cut at the same place many times, so such cuts are numbered.
"""


def check_totals(verification: Verification, results: ShardResults) -> Findings:
    manifest = verification.files.manifest
    if (stated := manifest.padding_tokens) != (indexed := results.padding):
        return Findings({MANIFEST: f"it counts {stated:,} tokens of padding, and the index {indexed:,}"})
    if row_fill(manifest.recipe) == "ragged" and results.rows != (rows := manifest.ragged_rows or 0):
        return Findings({MANIFEST: f"it counts {rows:,} rows, and the shards hold {results.rows:,}"})
    if not results.cut_ends:  # The output is of text, whose documents are whole, or it has no shards.
        faults = list(_wrong_counts(manifest, results, np.zeros(0, np.int64))) if results.totals else []
        return Findings({MANIFEST: faults[0]} if faults else {})
    cuts = _CutDocuments(manifest, results)
    findings = cuts.check()
    if mask := verification.mask:
        for pair in cuts.forbidden_pairs(mask):
            if not results.excused.excuse(pair, mask):
                findings.blame(pair.shard, str(pair))
        # Each shard was checked against the limit for the whole output.
        if len(pairs := results.excused.at_dropped_bytes) > mask.most_pairs_at_dropped_bytes:
            for pair in pairs:
                findings.blame(pair.shard, str(pair))
    if findings.faults:
        return findings
    for fault in _wrong_counts(manifest, results, np.asarray(cuts.unmatched_starts["source"])):
        findings.blame(MANIFEST, fault)
    for fault in _wrong_trained_tokens(manifest, results):
        findings.blame(MANIFEST, fault)
    if verification.counts_ids:
        uri = verification.files[UNIGRAM_COUNTS].uri
        if wrong := _wrong_unigram_counts(uri, np.ravel(results.unigram_counts)):
            findings.blame(UNIGRAM_COUNTS, wrong)
    return findings


class _CutDocuments:
    """Matches up the ends of fragments from all shards, to find documents that have lost tokens."""

    def __init__(self, manifest: Manifest, results: ShardResults) -> None:
        self._manifest, self._totals = manifest, results.totals
        self._shard_names = list(index_names(manifest))
        ends = concat(results.cut_ends)
        self._stops = _with_occurrences(ends.filter(pc.field("is_stop")))
        self._starts = _with_occurrences(ends.filter(~pc.field("is_stop")))
        self.unmatched_starts = _unmatched(self._starts, self._stops)

    def check(self) -> Findings:
        findings = Findings()
        for shard, token in self._one_for_each_shard(self._except_after_split(self.unmatched_starts)):
            findings.blame(shard, f"by the index, {token} continues from tokens that no shard holds")
        unfinished = _unmatched(self._stops.filter(~pc.field("has_ending")), self._starts)
        for shard, token in self._one_for_each_shard(self._except_last_documents(unfinished)):
            after = self._manifest.tokenizer["after"]
            findings.blame(shard, f"a document stops at {token} without the frame's {after}")
        return findings

    def forbidden_pairs(self, mask: StoredMask) -> Iterator[ForbiddenPair]:
        """Yield the forbidden pairs whose two tokens are on either side of a cut."""
        before = self._stops.select([*MATCH, "token"]).rename_columns([*MATCH, "previous"])
        starts = self._starts.filter(~pc.field("at_text_boundary"))
        joined = starts.join(before, MATCH, join_type="inner", use_threads=False)
        tokens = np.stack([np.asarray(joined["previous"]), np.asarray(joined["token"])], axis=1).ravel()
        for position in mask.forbidden(tokens, ignored=np.arange(0, len(tokens), 2)):
            end = joined.slice(position // 2, 1).to_pylist()[0]
            yield ForbiddenPair(*self._locate(end), (end["previous"], end["token"]))

    def _except_after_split(self, starts: pa.Table) -> pa.Table:
        """The split may cut one document of each source, and packing may drop the tokens before that cut."""
        if not split_rule(self._manifest.recipe.split).cuts_a_document:
            return starts
        starts = starts.sort_by([("document", "ascending"), ("cut", "ascending")])
        return _without(starts, np.unique(np.asarray(starts["source"]), return_index=True)[1].tolist())

    def _except_last_documents(self, stops: pa.Table) -> pa.Table:
        """A budget or a partial row may cut the last document that each source gives to a split."""
        manifest, recipe = self._manifest, self._manifest.recipe
        in_any_split = recipe.budget.tokens or manifest.partial_row_tokens
        stops = stops.sort_by([("shard", "ascending"), ("offset", "ascending")])
        sources, splits, documents = (np.asarray(stops[name]) for name in ("source", "split", "document"))
        excused = []
        for (source, split), totals in self._totals.items():
            is_train = split == "train" or split_rule(recipe.split).divides_rows
            if not (in_any_split or (is_train and recipe.budget.train_tokens)):
                continue
            candidates = (sources == source) & (splits == split)
            if split == "val" or not manifest.repeats(manifest.source_names[source]):
                candidates &= documents == totals.highest_document
            elif not PACKERS[recipe.pack.mode].leaves_room:
                candidates &= documents == totals.last_fragment[-1]
            elif candidates.sum() > 1:
                continue  # Packing has reordered the repeats, so the last is unknown. Report them all.
            excused += np.flatnonzero(candidates)[-1:].tolist()
        return _without(stops, excused)

    def _one_for_each_shard(self, ends: pa.Table) -> Iterator[tuple[str, str]]:
        for at in np.unique(np.asarray(ends["shard"]), return_index=True)[1]:
            yield self._locate(ends.slice(at, 1).to_pylist()[0])

    def _locate(self, end: Json) -> tuple[str, str]:
        return self._shard_names[end["shard"]], name_token(end["offset"], end["document"])


def _with_occurrences(ends: pa.Table) -> pa.Table:
    """Add a column that tells equal ends apart, as a repeated source gives them: 0 for the first, then 1."""
    ends = ends.sort_by([(name, "ascending") for name in (*CUT, "shard", "offset")])
    cuts, numbers = np.column_stack([np.asarray(ends[name]) for name in CUT]), np.arange(len(ends))
    firsts = np.where(np.diff(cuts, axis=0, prepend=-1).any(axis=1), numbers, 0)
    return ends.append_column("occurrence", pa.array(numbers - np.maximum.accumulate(firsts)))


def _unmatched(ends: pa.Table, others: pa.Table) -> pa.Table:
    return ends.join(others.select(MATCH), MATCH, join_type="left anti", use_threads=False)


def _without(ends: pa.Table, rows: list[int]) -> pa.Table:
    return ends.filter(~np.isin(np.arange(len(ends)), rows))


def _wrong_counts(manifest: Manifest, results: ShardResults, sources_of_lost_starts: Int64s) -> Iterator[str]:
    all_kept = 0
    for source, name in enumerate(manifest.source_names):
        by_split: dict[str, IndexTotals] = {s: results.totals.get((source, s), IndexTotals()) for s in SPLITS}
        whole = sum(by_split.values(), IndexTotals())
        documents, of = manifest.documents, ""
        if name:
            documents, of = manifest.sources[name]["documents"], f" of {name}"
            for split, tokens in manifest.sources[name]["tokens"].items():
                if tokens != (indexed := by_split.get(split, whole).tokens):
                    yield f"it counts {tokens:,} {split} tokens{of}, and the index {indexed:,}"
            if fault := _wrong_validation(manifest, name, by_split["val"]):
                yield fault
        kept, numbered, starts = documents["kept"], whole.highest_document + 1, whole.document_starts
        all_kept += kept
        # Documents are numbered from 0 with no gap, even with repeats, except for those of a partial row.
        if not kept <= numbered <= kept + documents["dropped"].get(PARTIAL_ROW, 0):
            yield f"it counts {kept:,} kept documents{of}, and the index {numbered:,}"
        lost_starts = int((sources_of_lost_starts == source).sum())
        if kept > starts + lost_starts or (kept < starts and not manifest.repeats(name)):
            yield f"it counts {kept:,} kept documents{of}, and the index {starts:,}"
    read, kept, dropped = (manifest.documents[key] for key in ("read", "kept", "dropped"))
    if kept != all_kept:
        yield f"it counts {kept:,} kept documents, and its sources {all_kept:,}"
    if read != (accounted := kept + manifest.documents.get("joined", 0) + sum(dropped.values())):
        yield f"it counts {read:,} documents read, but {accounted:,} kept or dropped"


def _wrong_trained_tokens(manifest: Manifest, results: ShardResults) -> Iterator[str]:
    if manifest.trained_tokens is None:
        return
    names = manifest.source_names
    stated = {None: manifest.trained_tokens} | {
        name: source["trained_tokens"] for name, source in manifest.sources.items()
    }
    for name, split in product(stated, SPLITS):
        sources = [names.index(name)] if name else range(len(names))
        found = sum(results.totals.get((each, split), IndexTotals()).trained_tokens for each in sources)
        if (count := stated[name].get(split, 0)) != found:
            of = f" of {name}" if name else ""
            yield f"it counts {count:,} trained {split} tokens{of}, and the loss masks {found:,}"


def _wrong_validation(manifest: Manifest, source: str, indexed: IndexTotals) -> str | None:
    most = next((each.val_tokens for each in manifest.recipe.mixture if each.name == source), None)
    if most is not None and indexed.tokens > most:
        return f"it allows {source} {most:,} val tokens, and the index has {indexed.tokens:,}"
    if own_files := ShardNames.of(manifest.recipe).val_files:
        expected = own_files.get(source) if indexed.tokens else None
        if (stated := manifest.val_files.get(source)) != expected:
            return f"it gives {source} the validation file {stated}, and not {expected}"
        names = list(index_names(manifest))
        for shard in (indexed.first_shard, indexed.last_fragment[0]) if expected else ():
            if names[int(shard)] != expected:
                return f"by the index, {names[int(shard)]} holds validation of {source}"
    return None


def _wrong_unigram_counts(uri: str, counted: Int64s) -> str | None:
    try:
        stored = np.load(io.BytesIO(storage.read(uri))).ravel()
    except (ValueError, EOFError):
        return "it is not a .npy file"
    length = max(len(stored), len(counted))
    stored, counted = (np.pad(each, (0, length - len(each))) for each in (stored, counted))
    if np.array_equal(stored, counted):
        return None
    at = np.argmax(stored != counted)
    return f"it counts the id {at} {stored[at]:,} times, and train has {counted[at]:,}"
