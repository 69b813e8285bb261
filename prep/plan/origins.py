"""Where a source's records came from: their row numbers in the input, and those that could not be read."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from prep.errors import UserError
from prep.numerals import plural
from prep.parts.receipt import BlockReceipt, Counts, Receipt
from prep.parts.spans import Span
from prep.parts.workspace import Workspace
from prep.recipe import Source
from prep.records import NEVER_SKIPPED, UNREADABLE, Fault, is_unreadable
from prep.sources import readers
from prep.sources.blocks import Block
from prep.sources.files import Slice, SourceFile
from prep.sources.members import UNREAD
from prep.sources.row_numbers import RowNumbers, count_rows, starts_unnumbered

ROWS_AT_A_TIME = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Skips:
    """Says that a part has unreadable records. The driver holds this, and not the records themselves."""

    part: str
    block: Block
    count: int
    """How many of them the budget reaches."""
    first_row: int = 0
    """What to add to the part's row numbers."""

    def among(self, records: pa.Table) -> Iterator[tuple[SourceFile, int, Fault]]:
        """Yield the file, the row and the fault of each, given the part's records."""
        file_named = lru_cache(1)(lambda name: self.block.slice_of(name).file.holding(name))
        unreadable = records.filter(is_unreadable(records)).slice(0, self.count)
        for batch in unreadable.select(["file", "row", "reason", "detail"]).to_batches(ROWS_AT_A_TIME):
            for name, row, reason, detail in zip(*batch.to_pydict().values(), strict=True):
                yield file_named(name), self.first_row + row, Fault(reason, detail)


class Origins:
    """A worker that starts in the middle of a file of lines numbers its rows from 0. This corrects them."""

    def __init__(self, source: Source, blocks: Sequence[Block], work: Workspace) -> None:
        self._source, self._blocks, self._work = source, blocks, work
        self._row_numbers = RowNumbers(source)
        self._unnumbered: dict[str, Slice] = {}
        self._skips: list[Skips] = []
        self._has_warned = False
        self._with_skips: dict[SourceFile, None] = {}
        self._readable: set[SourceFile] = set()

    def note(self, receipt: BlockReceipt, taken: Counts) -> None:
        """Record the stream's next part, and raise if what the budget took of it has a fatal fault."""
        block = self._blocks[receipt.block]
        if taken.unreadable:
            self._skips.append(skips := Skips(receipt.part, block, taken.unreadable))
            fatal = UNREADABLE if self._source.on_error == "fail" else NEVER_SKIPPED
            if any(taken.dropped[reason] for reason in fatal):
                raise UserError(self._explain_first(skips, fatal))
        if taken.dropped[UNREAD] and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s is not read: it is not in the format of its archive's other members, or in none that is "
                "known. The summary counts such members as %s. To read them, set source.format. To ignore "
                "them in silence, use source.exclude.",
                self._work.records(receipt.part).filter(pc.field("reason") == UNREAD)["file"][0].as_py(),
                UNREAD,
            )
        self._note_files(receipt.part, block, taken)
        piece = block.slices[-1]
        if receipt.reading.is_last:
            self._row_numbers.learn(piece, receipt.reading.rows)
        if starts_unnumbered(piece):
            self._unnumbered[receipt.part] = piece

    def _note_files(self, part: str, block: Block, taken: Counts) -> None:
        files = [piece.file for piece in block.slices]
        readable = files if taken.records > taken.unreadable else []
        if taken.unreadable and len(files) > 1:
            records = self._work.records(part).slice(0, taken.records)
            is_bad = is_unreadable(records)
            bad, good = (set(records["file"].filter(each).unique().to_pylist()) for each in (is_bad, ~is_bad))
            files, readable = ([file for file in files if file.name in names] for names in (bad, good))
        self._readable.update(readable)
        if taken.unreadable:
            self._with_skips |= dict.fromkeys(files)

    def first_rows(self, receipts: Sequence[Receipt]) -> list[int]:
        """Return what to add to these parts' row numbers, before they are noted. A shuffle's need nothing."""
        pieces = {}
        for at, receipt in enumerate(receipts):
            if isinstance(receipt, BlockReceipt):
                pieces[at] = self._blocks[receipt.block].slices[-1]
                if receipt.reading.is_last:
                    self._row_numbers.learn(pieces[at], receipt.reading.rows)
        self._count_rows_before(filter(starts_unnumbered, pieces.values()))
        return [self._row_numbers.first_row(pieces[at]) if at in pieces else 0 for at in range(len(receipts))]

    def count_missing_rows(self) -> None:
        self._count_rows_before(self._unnumbered.values())

    def _count_rows_before(self, pieces: Iterable[Slice]) -> None:
        """A shuffle with a budget leaves earlier slices of a file unread. Count their rows."""
        if uncounted := self._row_numbers.uncounted(pieces):
            self._work.progress.begin("plan")
            for piece, rows in self._work.runner.map(count_rows, self._source, uncounted):
                self._row_numbers.learn(piece, rows)

    def first_row(self, part: str) -> int:
        """Return what to add to the row numbers of a part that has been noted."""
        piece = self._unnumbered.get(part)
        return self._row_numbers.first_row(piece) if piece else 0

    def with_true_rows(self, span: Span) -> Span:
        return replace(span, first_row=first_row) if (first_row := self.first_row(span.part)) else span

    def skips(self, counts: Counts) -> list[Skips]:
        """Return where the skipped records are. Raise if they are too large a share of those read."""
        most = self._source.max_skipped_share
        if counts.unreadable and (share := counts.unreadable / counts.records) > most:
            raise UserError(
                f"{share:.2%} of the records cannot be read (documents: {counts}), "
                f"and source.max_skipped_share is {most:g}. Raise it, or look at the first:\n"
                f"{self._explain_first(self._skips[0], UNREADABLE)}"
            )
        if lost := [file for file in self._with_skips if file not in self._readable]:
            log.warning(
                "No record could be read from %s, such as %s. One skipped record may stand for all of a "
                "file's content. Fix the file, or leave it out with source.exclude.",
                plural(len(lost), "file"),
                lost[0].shown,
            )
        return list(map(self._numbered, self._skips))

    def _numbered(self, skips: Skips) -> Skips:
        return replace(skips, first_row=self._row_numbers.first_row(skips.block.slices[-1]))

    def _explain_first(self, skips: Skips, reasons: Sequence[str]) -> str:
        faults = self._numbered(skips).among(self._work.records(skips.part))
        file, row, fault = next(each for each in faults if each[2].reason in reasons)
        return readers.explain_fault(file, row, fault, can_skip=self._source.on_error == "fail")
