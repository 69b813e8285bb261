"""Comparing sampled documents with the source: each is read again, transformed, and encoded by the reference.

The job is rebuilt from the output's own files: the recipe, the tokenizer, and the input's URIs in `run.json`.
"""

import codecs
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from prep import storage
from prep.encode.documents import DocumentEncoder
from prep.errors import JobError, UserError
from prep.filenames import RUN
from prep.loader.files import InputFile, InputFiles
from prep.loader.tokenizer import stored_tokenizer
from prep.output.manifest import Manifest
from prep.recipe import Shuffle, Source
from prep.runner import Runner
from prep.sources import readers
from prep.sources.blocks import cut_blocks
from prep.sources.files import Slice, SourceFile
from prep.sources.records import Request
from prep.sources.row_numbers import count_rows
from prep.sources.selection import source_file
from prep.tokenizer.reference import ReferenceEngine
from prep.transforms.classifier.scoring import Scorer
from prep.transforms.pipeline import TransformPipeline
from prep.transforms.user_transform import GIVEN_IN_PYTHON
from prep.verify.files import Findings
from prep.verify.fragments import Sample, name_token

LONGEST_TEXT_BYTES = 2 << 20
"""The reference tokenizer needs a hundred times a document's size in memory, or more."""
UNREACHABLE = (UserError, JobError, OSError)
_Place = tuple[str, int]
"""A record's file, which may be a member of an archive, and its row."""


@dataclass
class _FetchedRows:
    records: dict[_Place, pa.Table | None] = field(default_factory=dict)
    """By place, after the transforms. None for a document that is too long."""
    is_modified: bool = False
    obstacle: str | None = None


class SourceCheck:
    """A sample that cannot be compared is not a fault. The reason, called an obstacle, is reported."""

    def __init__(self, output_uri: str, manifest: Manifest, may_run_function: bool) -> None:
        self._manifest, self._may_run_function = manifest, may_run_function
        self._inputs, self._findings = InputFiles(output_uri, manifest), Findings()
        self._tokenizer = stored_tokenizer(output_uri, manifest)

    def run(self, samples: Sequence[Sample], runner: Runner) -> Findings:
        compared, obstacles = set[tuple[str | None, int]](), list[str]()
        for source in dict.fromkeys(sample.row["source"] for sample in samples):
            try:
                by_file = self._by_file([sample for sample in samples if sample.row["source"] == source])
                pipeline = self._pipeline(source)
            except UNREACHABLE as error:
                obstacles.append(str(error))
                continue
            shared = pipeline.for_another_machine(), pipeline.local_scorer()  # So that threads share a model.
            wanted = [(file, {_place(sample) for sample in by_file[file]}) for file in by_file]
            for file, fetched in zip(by_file, runner.map(_fetch, shared, wanted), strict=True):
                for sample in by_file[file]:
                    if obstacle := fetched.obstacle or self._compare(sample, file, fetched):
                        obstacles.append(obstacle)
                    else:
                        compared.add((source, sample.row["document"]))
        sampled = {(sample.row["source"], sample.row["document"]) for sample in samples}
        done = f"{len(compared):,} of {len(sampled):,} sampled documents read and encoded again"
        coverage = ". ".join([done if compared else "not compared", *sorted(obstacles)[:1]])
        return Findings(self._findings.faults, sorted(set(self._findings.warnings)), {"source": coverage})

    def _by_file(self, samples: list[Sample]) -> dict[InputFile, list[Sample]]:
        by_file = defaultdict(list)
        for sample in samples:
            file = self._inputs.find(sample.row["source"], sample.row["file"], sample.row["split"])
            if not file or file.format not in readers.READERS:
                raise UserError(f"{RUN} does not say where {sample.row['file']} is stored.")
            by_file[file].append(sample)
        return by_file

    def _pipeline(self, source_name: str | None) -> TransformPipeline:
        recipe = self._manifest.recipe
        source = recipe.sources[source_name] if source_name else recipe.source
        source = replace(source, revision=(self._manifest.input["commits"] or {}).get(source.dataset))
        if given := [name for name in source.user_code if name.startswith(GIVEN_IN_PYTHON)]:
            raise UserError(
                f"The text went through {given[0].removeprefix(GIVEN_IN_PYTHON)}, which was given as a "
                "Python object. Only a transform that is named as module:name can be run again."
            )
        # An output may come from anyone, and importing a module runs its code.
        if (code := source.user_code) and not self._may_run_function:
            raise UserError(f"The text went through {code[0]}. If you trust that code, add --run-function.")
        pipeline = TransformPipeline.of(source)
        pinned = pipeline.source
        if not source.normalize.function_imports:  # The first release did not store this hash.
            pinned = replace(pinned, normalize=replace(pinned.normalize, function_imports=None))
        if pinned != source:
            raise UserError(f"The code of {' or '.join(code)} has been edited since the job ran.")
        if self._tokenizer.special_text == "text":
            return pipeline.with_special_tokens(self._tokenizer.special_tokens)
        return pipeline

    @cached_property
    def _encoder(self) -> DocumentEncoder:
        return DocumentEncoder(self._tokenizer, ReferenceEngine(self._tokenizer.definition))

    def _compare(self, sample: Sample, file: InputFile, fetched: _FetchedRows) -> str | None:
        """Record any difference. Return the obstacle, if the sample cannot be compared."""
        row = sample.row
        if _place(sample) in fetched.records:
            if (record := fetched.records[_place(sample)]) is None:
                return f"Documents over {LONGEST_TEXT_BYTES >> 20} MiB are skipped."
            id_, text = (record[name][0].as_py() for name in ("id", "text"))
            if id_ == row["id"] and sample.is_from(text or "", self._encoder(record).tokens):
                return None
        if fetched.is_modified:
            self._findings.warnings.append(f"{file.uri} has been modified, and no longer gives these tokens.")
            return "The source has been modified."
        token, origin = name_token(row["offset"], row["document"]), f"row {row['row']:,} of {row['file']}"
        self._findings.blame(row["shard"], f"from {token} it is not what {origin} gives")
        return None


def _place(sample: Sample) -> _Place:
    return sample.row["file"], sample.row["row"]


def _fetch(
    shared: tuple[TransformPipeline, Scorer | None], wanted: tuple[InputFile, set[_Place]]
) -> _FetchedRows:
    """Read and transform some rows of an input file."""
    (pipeline, scorer), (recorded, places) = shared, wanted
    try:
        file, transform = _find_again(recorded, pipeline.source), pipeline.load(scorer=scorer)
        fetched = _FetchedRows(is_modified=file.entry.version != recorded.version)
        read = _read_members if file.format == "archive" else _read_rows
        for place, record in read(file, places, pipeline.request):
            record = transform(record)
            fetched.records[place] = record if record["text"].nbytes <= LONGEST_TEXT_BYTES else None
    except UNREACHABLE as error:
        return _FetchedRows(obstacle=f"The source cannot be reached: {error}")
    return fetched


def _find_again(recorded: InputFile, source: Source) -> SourceFile:
    """Return an input file as it is now. Raise if it is gone or has another size."""
    file = None
    if recorded.format == "datasets":
        from prep.sources.hub import dataset_files  # The Hub's client is slow to import.

        file = next((file for file in dataset_files(source)[0] if file.name == recorded.name), None)
    elif entry := storage.stat(recorded.uri):
        if not recorded.size:  # The job did not ask for the size of this file of a crawl's list.
            recorded, entry = replace(recorded, size=entry.size), replace(entry, version=recorded.version)
        file = replace(
            source_file(entry, recorded.name, recorded.format), limit=recorded.limit, exclude=recorded.exclude
        )
    if not file:
        raise UserError(f"{recorded.uri} is not there.")
    if file.entry.size != recorded.size:
        raise UserError(f"{recorded.uri} had {recorded.size:,} bytes, and has {file.entry.size:,}.")
    return replace(file, encoding=codecs.lookup(source.encoding).name, records_key=source.field)


def _read_members(
    file: SourceFile, places: set[_Place], request: Request
) -> Iterator[tuple[_Place, pa.Table]]:
    """Like `_read_rows`, for an archive. It can only be read from its start."""
    missing = set(places)
    for batch in readers.read(Slice.whole(file), request):
        names = batch.records["file"][:1].to_pylist()
        for place in [place for place in missing if place[0] in names]:
            if len(record := batch.records.filter(pc.field("row") == place[1])):
                missing.remove(place)
                yield place, record
        if not missing:
            return


def _read_rows(file: SourceFile, places: set[_Place], request: Request) -> Iterator[tuple[_Place, pa.Table]]:
    """Yield each of these rows that the file has, with a table of that one record."""
    rows = sorted(row for _, row in places)
    for piece, first_row, wanted in _slices_with(file, rows, request.source):
        with closing(readers.read(piece, request)) as batches:  # type: ignore[type-var]
            for batch in batches:
                numbers = pc.add(batch.records["row"], first_row)
                for at in pc.indices_nonzero(pc.is_in(numbers, pa.array(wanted))).to_pylist():
                    yield (file.name, numbers[at].as_py()), batch.records.take([at])
                if first_row + batch.next_row > wanted[-1]:
                    break


def _slices_with(file: SourceFile, rows: list[int], source: Source) -> Iterator[tuple[Slice, int, list[int]]]:
    """Yield the smallest slices that hold the rows: each with an offset for its row numbers, and its rows."""
    reader = readers.READERS[file.format]
    pieces = [block.slices[0] for block in cut_blocks([file], source.block_bytes, Shuffle("none", 0))]
    if len(pieces) > 1 and (find_rows := reader.find_rows):
        # Find the first byte of each row's group. A slice of that one byte reads just the group.
        every_byte, starts = range(file.stored_size), defaultdict(list)
        with file.explain_read_errors():
            for row in rows:
                start = bisect_right(every_byte, row, key=lambda at: find_rows(Slice(file, 0, at + 1)).stop)
                starts[start].append(row)
        yield from ((Slice(file, start, start + 1), 0, wanted) for start, wanted in starts.items())
    elif len(pieces) > 1 and reader.count_rows and reader.entry == "anywhere":
        first_row = 0
        for piece in pieces:
            if first_row > rows[-1]:
                return
            next_row = first_row + count_rows(source, piece)[1]
            if wanted := [row for row in rows if first_row <= row < next_row]:
                yield piece, first_row, wanted
            first_row = next_row
    else:
        yield Slice.whole(file), 0, rows
