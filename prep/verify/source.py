"""Comparing sampled documents with the source: each is read again, transformed, and encoded by the reference.

The job is rebuilt from the output's own files: the recipe, the tokenizer, and the input's URIs in `run.json`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from prep.arrays import Flags, from_binary, one_array
from prep.encode.conversations import ConversationRules
from prep.encode.documents import DocumentEncoder
from prep.errors import UserError
from prep.filenames import RUN
from prep.formats.foreign import FOREIGN_FORMATS
from prep.loader.foreign import ForeignShards
from prep.loader.fork_safe import REQUESTS_AT_ONCE
from prep.loader.frames import FrameIds
from prep.loader.originals import InputFile, InputFiles
from prep.loader.shard_sets import Vocabulary
from prep.loader.tokenizer import stored_tokenizer
from prep.output.manifest import Manifest
from prep.output.stored_recipe import load_recipe
from prep.recipe import SPLITS, Source
from prep.records import LOSS_MASK
from prep.runner import Runner
from prep.shape.repositories import RepositoryLayout
from prep.sources import readers
from prep.threads import map_ahead
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.pipeline import TransformPipeline
from prep.transforms.user_transform import GIVEN_IN_PYTHON
from prep.verify.files import Findings
from prep.verify.fragments import ConversationSample, Sample, name_token
from prep.verify.input_rows import LONGEST_TEXT_BYTES, UNREACHABLE, FetchedRows, Place, fetch_rows, find_again
from prep.verify.loss_masks import difference

_ByFile = dict[InputFile, list[Sample]]


@dataclass(frozen=True)
class _FirstReading:
    """How the files that the index names were read: by this job, or by one whose output it read."""

    name: str | None
    source: Source
    tokenizer: TokenizerSpec
    is_decoded: bool
    """Whether the tokens have been decoded and encoded again since."""


class SourceCheck:
    """A sample that cannot be compared is not a fault. The reason, called an obstacle, is reported."""

    def __init__(self, output_uri: str, manifest: Manifest, may_run_function: bool) -> None:
        self._manifest, self._may_run_function = manifest, may_run_function
        self._inputs, self._findings = InputFiles(output_uri, manifest), Findings()
        self._tokenizer = stored_tokenizer(output_uri, manifest)

    def run(self, samples: Sequence[Sample], runner: Runner) -> Findings:
        compared, obstacles = set[tuple[str | None, int]](), list[str]()
        groups: dict[tuple[str | None, int | None], _ByFile] = defaultdict(lambda: defaultdict(list))
        for sample in samples:
            file = self._inputs.find(source := sample.row["source"], sample.row["file"], sample.row["split"])
            if file and file.format in (*readers.READERS, *FOREIGN_FORMATS):
                groups[source, file.original][file].append(sample)
            else:
                obstacles.append(f"{RUN} does not say where {sample.row['file']} is stored.")
        for (source, original), by_file in groups.items():
            try:
                for sample, obstacle in self._outcomes(self._reading(source, original), by_file, runner):
                    if obstacle:
                        obstacles.append(obstacle)
                    else:
                        compared.add((source, sample.row["document"]))
            except UNREACHABLE as error:
                obstacles.append(str(error))
        sampled = {(sample.row["source"], sample.row["document"]) for sample in samples}
        done = f"{len(compared):,} of {len(sampled):,} sampled documents read and encoded again"
        coverage = ". ".join([done if compared else "not compared", *sorted(obstacles)[:1]])
        return Findings(self._findings.faults, sorted(set(self._findings.warnings)), {"source": coverage})

    def _reading(self, name: str | None, original: int | None) -> _FirstReading:
        recipe, commits, is_decoded = self._manifest.recipe, self._manifest.input["commits"], False
        source = recipe.sources[name] if name else recipe.source
        if original is not None:
            about = self._inputs.originals[original]
            try:
                recipe = load_recipe(about["recipe"])
                commits, is_decoded = about["commits"], about["is_decoded"]
            except (KeyError, TypeError, AttributeError):
                raise UserError(f"{RUN} does not say how the original input was read.") from None
            source = recipe.source
        source = replace(source, revision=(commits or {}).get(source.dataset))
        tokenizer = replace(self._tokenizer, special_text=recipe.tokenizer.special_text)
        return _FirstReading(name, source, tokenizer, is_decoded)

    def _outcomes(
        self, reading: _FirstReading, by_file: _ByFile, runner: Runner
    ) -> Iterator[tuple[Sample, str | None]]:
        """Record any difference. Yield each sample, with the obstacle if it cannot be compared."""
        if reading.source.format in FOREIGN_FORMATS:
            yield from self._against_shards(reading, by_file)
            return
        pipeline = self._pipeline(reading.source, reading.tokenizer)
        shared = pipeline.for_another_machine(), pipeline.local_scorer()  # So that threads share a model.
        wanted = [(file, {_place(sample) for sample in by_file[file]}) for file in by_file]
        for file, fetched in zip(by_file, runner.map(fetch_rows, shared, wanted), strict=True):
            for sample in by_file[file]:
                yield sample, fetched.obstacle or self._compare(reading, pipeline, sample, file, fetched)

    def _against_shards(
        self, reading: _FirstReading, by_file: _ByFile
    ) -> Iterator[tuple[Sample, str | None]]:
        """The tokens were copied from another tool's shards, which is as far back as they can be followed."""
        if reading.source.decode or next(iter(by_file)).original is not None:
            raise UserError("The documents came from another tool's shards, and may have been changed since.")
        frame = FrameIds(self._tokenizer.before, self._tokenizer.after)
        vocabulary = Vocabulary(b"", self._tokenizer.id_limit, frame)
        for split in SPLITS:
            listed = [file for its_split, file in self._inputs.of_source(reading.name) if its_split == split]
            if not by_file.keys() & set(listed):
                continue
            found = list(map_ahead(lambda file: find_again(file, reading.source), listed, REQUESTS_AT_ONCE))
            shards = ForeignShards.find(found, vocabulary, reading.source.max_document_bytes)
            for file, now in zip(listed, found, strict=True):
                for sample in by_file.get(file, ()):
                    stored = shards.document(now, sample.row["row"])
                    what: str | None = "it"
                    if stored:
                        tokens = np.frombuffer(stored.table["ids"][0].as_py(), stored.dtype)
                        loss_mask = _loss_mask_in(stored.table, "loss_mask")
                        what = difference(sample, "", tokens, loss_mask, self._any_rules(None))
                    is_modified = now.entry.version != file.version
                    yield sample, what and self._differs(sample, file, is_modified, what)

    def _pipeline(self, source: Source, tokenizer: TokenizerSpec) -> TransformPipeline:
        if given := [name for name in source.user_code if name.startswith(GIVEN_IN_PYTHON)]:
            raise UserError(
                f"The text went through {given[0].removeprefix(GIVEN_IN_PYTHON)}, which was given as a "
                "Python object. Only a transform that is named as module:name can be run again."
            )
        # An output may come from anyone, and importing a module runs its code.
        if (code := source.user_code) and not self._may_run_function:
            raise UserError(f"The text went through {code[0]}. If you trust that code, add --run-function.")
        pipeline = TransformPipeline.of(source).with_tokenizer(tokenizer)
        pinned = pipeline.source
        if not source.normalize.function_imports:  # The first release did not store this hash.
            pinned = replace(pinned, normalize=replace(pinned.normalize, function_imports=None))
        if pinned != source:
            raise UserError(f"The code of {' or '.join(code)} has been edited since the job ran.")
        return pipeline

    @cached_property
    def _engine(self) -> ReferenceEngine:
        return ReferenceEngine(self._tokenizer.definition)

    def _compare(
        self,
        reading: _FirstReading,
        pipeline: TransformPipeline,
        sample: Sample,
        file: InputFile,
        fetched: FetchedRows,
    ) -> str | None:
        """Record any difference from the sample's record. Return the obstacle, if there is one."""
        what: str | None = "it"  # What differs, as `difference` names it.
        if _place(sample) in fetched.records:
            if (record := fetched.records[_place(sample)]) is None:
                return f"Documents over {LONGEST_TEXT_BYTES >> 20} MiB are skipped."
            id_, text = (record[name][0].as_py() for name in ("id", "text"))
            encoded = DocumentEncoder(reading.tokenizer, self._engine, fim=pipeline.fim)(record)
            if (fim := pipeline.fim) and fim.repositories and len(encoded.tokens):
                starts = RepositoryLayout(fim).possible_starts(encoded.records, encoded.dtype)
                overlaps = [
                    each[sample.row["document_offset"] :][: len(sample.start)].tolist() for each in starts
                ]
                if not all(overlaps):
                    return "Of a repository, only the first file is compared."
                if id_ == sample.row["id"] and any(each == sample.start[: len(each)] for each in overlaps):
                    what = None
            elif id_ == sample.row["id"]:
                loss_mask = _loss_mask_in(encoded.records, LOSS_MASK)
                rules = self._rules(pipeline, sample, file)
                what = difference(sample, text or "", encoded.tokens, loss_mask, rules)
        if not what:
            return None
        if reading.is_decoded:
            return (
                "Some differ from the original text, since they were decoded and may have been transformed."
            )
        return self._differs(sample, file, fetched.is_modified, what)

    def _rules(self, pipeline: TransformPipeline, sample: Sample, file: InputFile) -> list[ConversationRules]:
        """Return each way in which a conversation may have been cut or ended."""
        manifest = self._manifest
        if file.original is None:
            return [ConversationRules.of(manifest.recipe, pipeline, self._tokenizer, manifest.row_length)]
        length = sample.length if isinstance(sample, ConversationSample) else None
        return self._any_rules(length if pipeline.cuts_too_long else None)

    def _any_rules(self, cut_at: int | None) -> list[ConversationRules]:
        """For tokens that were copied. The rows and the format that they had before are not recorded."""
        return [ConversationRules(cut_at=cut_at, end=end) for end in (None, *self._tokenizer.after[-1:])]

    def _differs(self, sample: Sample, file: InputFile, is_modified: bool, what: str) -> str | None:
        """Blame the shard, unless the input has changed since. Then return that as the obstacle."""
        row = sample.row
        if is_modified:
            self._findings.warnings.append(f"{file.uri} has been modified, and no longer gives these tokens.")
            return "The source has been modified."
        token, origin = name_token(row["offset"], row["document"]), f"row {row['row']:,} of {row['file']}"
        self._findings.blame(row["shard"], f"from {token} {what} is not what {origin} gives")
        return None


def _loss_mask_in(record: pa.Table, name: str) -> Flags | None:
    return from_binary(one_array(record[name]), np.dtype(np.bool_)) if name in record.column_names else None


def _place(sample: Sample) -> Place:
    return sample.row["file"], sample.row["row"]
