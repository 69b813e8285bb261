"""A source's transforms, in the order in which they run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import flags, with_columns
from prep.errors import UserError
from prep.machine import allowed_cpus
from prep.parts.funnel import FUNNEL_PREFIX, READ, TOKENIZE
from prep.recipe import Source
from prep.records import (
    FIXED_COLUMNS,
    KEY_PREFIX,
    LITERAL,
    NOTE_PREFIX,
    PAYLOAD_PREFIX,
    TRAINED,
    Column,
    Records,
    is_kept,
)
from prep.runner import LocalClient, Service, WorkerNeeds
from prep.sources.blocks import Block
from prep.sources.readers import name_record
from prep.sources.records import Request
from prep.sources.row_numbers import RowNumbers
from prep.tokenizer.engine import DocumentError
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms import in_turn
from prep.transforms.built_in import BuiltIn, BuiltInEntry, MarkupWriter, pinned_among, with_pinned
from prep.transforms.classifier.model import SequenceClassifier
from prep.transforms.classifier.scoring import Scorer, service_for
from prep.transforms.code.fim import ResolvedFim, joins_repositories
from prep.transforms.filters import ColumnFilter, TextFilter
from prep.transforms.hashes import COMPARED, TextHash
from prep.transforms.normalize import Normalizer
from prep.transforms.pipeline_step import SECOND_FILTER, TEXT_FILTER, ListedStep, PipelineStep
from prep.transforms.template import PIECES, SpecialTokenPieces, Templates
from prep.transforms.tracing import Tracer
from prep.transforms.user_calls import TransformError
from prep.transforms.user_transform import UserTransform

_FOR_THE_ENCODER = NOTE_PREFIX, KEY_PREFIX, PAYLOAD_PREFIX, FUNNEL_PREFIX, PIECES, LITERAL, TRAINED, COMPARED
"""How the names of the columns begin that a pipeline passes on, besides the fixed ones."""


@dataclass(frozen=True)
class TransformPipeline:
    source: Source
    """With the hashes of the user's code filled in."""
    transforms: tuple[PipelineStep, ...]

    @classmethod
    def of(cls, source: Source, last: Iterable[PipelineStep] = ()) -> "TransformPipeline":
        """`last` are transforms that add the key columns which later steps need."""
        templates = Templates.parse(source)
        text_column = source.text_column if templates.is_plain and not source.is_chat else None
        listed = [
            BuiltInEntry.find(settings) if settings.is_built_in else UserTransform.find(settings, text_column)
            for settings in source.transforms
        ]
        making_text: list[PipelineStep] = [templates, *listed]
        if source.is_chat:
            from prep.transforms.chat.placement import arranged_for_chat  # It loads Jinja.

            making_text = arranged_for_chat(source, listed)
        transforms = [ColumnFilter(source.filter), *making_text, TextFilter(source.filter)]
        normalize = source.normalize
        if any(vars(normalize).values()):
            # After a listed transform, the text may no longer be what its template's fields give.
            normalizer = Normalizer(normalize, None if templates.is_plain or listed else templates).pin()
            transforms += [normalizer, TextFilter(source.filter, SECOND_FILTER)]
            normalize = normalizer.settings
        if any(map(joins_repositories, source.transforms)):
            last = [TextHash(), *last]  # It orders the files that have the same path.
        pinned = replace(source, normalize=normalize, transforms=tuple(each.settings for each in listed))
        pipeline = cls(pinned, (*transforms, *dict.fromkeys(last)))
        pipeline._check_markup()
        return pipeline

    def _check_markup(self) -> None:
        keys = list(self._markup_writers)
        if len(keys) > 1:
            raise UserError(f"{keys[0]} and {keys[1]} would both write the text. Remove one.")
        if keys and any(vars(self.source.normalize).values()):
            raise UserError(
                f"source.normalize would change the text that {keys[0]} has written, and shift its loss "
                "mask. Remove it, and clean the messages in a transform that is listed before that one."
            )

    @property
    def _markup_writers(self) -> dict[str, MarkupWriter]:
        return dict(pinned_among(self.transforms, MarkupWriter))

    @property
    def sets_loss_mask(self) -> bool:
        """Whether its documents are conversations."""
        return bool(self._markup_writers)

    @property
    def cuts_too_long(self) -> bool:
        return any(each.cuts_too_long for each in self._markup_writers.values())

    @property
    def fim(self) -> ResolvedFim | None:
        """It is known only after `with_tokenizer`."""
        return next((fim for _, fim in pinned_among(self.transforms, ResolvedFim)), None)

    def with_tokenizer(self, tokenizer: TokenizerSpec) -> "TransformPipeline":
        """Tell the transforms of the job's tokenizer. What they take from it goes into their hashes."""
        transforms = tuple(
            each.with_tokenizer(tokenizer) if isinstance(each, BuiltInEntry) else each
            for each in self.transforms
        )
        listed = tuple(each.settings for each in transforms if isinstance(each, ListedStep))
        pipeline = TransformPipeline(replace(self.source, transforms=listed), transforms)
        if tokenizer.special_text == "text" and not self.source.is_chat:
            return pipeline._with_special_tokens(tokenizer.special_tokens)
        return pipeline

    def _with_special_tokens(self, special_tokens: Iterable[str]) -> "TransformPipeline":
        """Have these tokens encoded as control ids where a template contains them, and nowhere else."""
        templates = next(each for each in self.transforms if isinstance(each, Templates))
        if not (pieces := SpecialTokenPieces.if_needed(templates, special_tokens)):
            return self
        if self.source.transforms:
            raise UserError(
                "source.template contains a special token. After source.transforms it could not be told from "
                "the same text in a document. Remove it, or set tokenizer.special_text=control."
            )
        return replace(self, transforms=(*self.transforms, pieces))

    @property
    def only_drops_blanks(self) -> bool:
        """Whether it has no other use for a document's text or columns."""
        has_no_other_step = {each.step_name for each in self.transforms} == {READ, TEXT_FILTER}
        bounds = self.source.filter
        return has_no_other_step and bounds.min_characters is None and bounds.max_characters is None

    @property
    def request(self) -> Request:
        """What to ask of the reader."""
        columns: dict[str, Column] = {}
        for column in (self._id, *(column for each in self.transforms for column in each.reads)):
            if column.required or column.field not in columns:
                columns[column.field] = column
        return Request(self.source, tuple(columns.values()))

    @property
    def step_names(self) -> list[str]:
        """The rows of the funnel, as far as the tokenizer."""
        return list(dict.fromkeys([READ, *(each.step_name for each in self.transforms), TOKENIZE]))

    @property
    def steps_before_scrubbing(self) -> list[str]:
        """Name the steps that get text which has yet to go through `pii`. None do if it is not listed."""
        listed = (each for each in self.transforms if isinstance(each, ListedStep))
        names, scrubs = self.step_names, [each.step_name for each in listed if each.settings.kind == "pii"]
        return names[: names.index(scrubs[-1]) + 1] if scrubs else []

    @property
    def reasons(self) -> dict[tuple[str, str], str]:
        """The explanations, by step and reason."""
        return {
            (each.step_name, reason): words
            for each in self.transforms
            for reason, words in each.reasons.items()
        }

    @property
    def needs(self) -> WorkerNeeds:
        """The transforms take turns in one worker, so it needs the most that any of them does."""
        needs = [each.needs for each in self.transforms]
        largest = max(needs, key=lambda each: (each.gpus, each.cpus))
        return replace(largest, cpus=max(each.cpus for each in needs))

    @property
    def served_models(self) -> dict[str, SequenceClassifier]:
        """By their transforms' keys."""
        built_in = pinned_among(self.transforms, BuiltIn)
        return {key: each.served_model for key, each in built_in if each.served_model}

    @property
    def service(self) -> Service | None:
        return service_for(models) if (models := self.served_models) else None

    def local_scorer(self) -> Scorer | None:
        """For work outside the encode step. It runs the models in this process, and stores nothing."""
        return Scorer(LocalClient(service, allowed_cpus())) if (service := self.service) else None

    def for_another_machine(self) -> "TransformPipeline":
        """For `verify`, whose machine may round a model's scores differently from the job's."""
        return replace(
            self, transforms=with_pinned(self.transforms, BuiltIn, lambda each: each.for_another_machine())
        )

    @property
    def _id(self) -> Column:
        named = self.source.id_column
        return Column(named or "id", "label", "source.id_column", required=named is not None)

    def load(
        self, tracer: Tracer | None = None, scorer: Scorer | None = None
    ) -> Callable[[Records], Records]:
        """Return a function from a reader's records to the columns that the encoder needs."""
        scorer, id_field = scorer or self.local_scorer(), self._id.field
        steps = [(each.step_name, each.load_with(scorer)) for each in self.transforms]
        if self._markup_writers:
            steps = [(name, partial(_keeping_ranges_true, name, function)) for name, function in steps]
        run = partial(tracer.run, steps) if tracer else in_turn(*(function for _, function in steps))

        def apply(records: Records) -> Records:
            records = run(with_columns(records, {"id": records[id_field]}))
            extra = [name for name in records.column_names if name.startswith(_FOR_THE_ENCODER)]
            return pa.table({name: records[name] for name in (*FIXED_COLUMNS, *extra)})

        return apply


def _keeping_ranges_true(name: str, step: Callable[[Records], Records], records: Records) -> Records:
    """Run a step. Once the records have ranges, which are offsets into their text, that must not change."""
    after = step(records)
    if TRAINED in records.column_names and not after["text"].equals(records["text"]):
        is_changed = is_kept(after) & ~flags(pc.equal(after["text"], records["text"]))
        if is_changed.any():
            raise TransformError(
                f"The transform {name} changes the text of a conversation, which would shift its loss mask. "
                "List it before the chat transform, and let it change the messages.",
                int(is_changed.argmax()),
            )
    return after


@contextmanager
def naming_record(block: Block, records: Records, source: Source) -> Iterator[None]:
    """Add the file and the row to a transform's or an engine's error about one of these records."""
    try:
        yield
    except DocumentError as error:
        name, row = (records[column][error.document].as_py() for column in ("file", "row"))
        piece = block.slice_of(name)
        if name != piece.file.name:
            place = f"{piece.file.holding(name).shown}, row {row}"
        else:
            place = name_record(piece.file, RowNumbers(source).first_row(piece) + row)
        raise error.at(place) from error.__cause__
