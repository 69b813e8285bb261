"""The resolve step, and the `Job` that it gives."""

import logging
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from prep import storage
from prep.errors import UserError
from prep.filenames import (
    CANONICAL_MASK,
    CONTAMINATION,
    DROPPED,
    DROPPED_NAMES,
    INDEX_NAMES,
    RUN,
    SKIPPED,
    UNIGRAM_COUNTS,
)
from prep.layout.splits import split_rule
from prep.output.folder import OutputFolder, outputs_among
from prep.output.lease import Lease
from prep.output.manifest import Json, Manifest, read_json
from prep.output.names import ShardNames
from prep.output.trainers import Outline, check_trainers, unsuitable_settings
from prep.parts.funnel import AFTER, BUDGET, DEDUP, PACK, REPOSITORIES
from prep.parts.part import narrowest_dtype
from prep.parts.scratch import Scratch
from prep.parts.workspace import Workspace
from prep.recipe import Execution, Recipe
from prep.resolve.bpe_training import Training, with_stand_in
from prep.resolve.checks import check_recipe
from prep.resolve.earlier import resolve_earlier, warn_of_normalized_text
from prep.resolve.file_limits import check_mask_fits, check_shard_settings
from prep.resolve.fim import check_fim
from prep.resolve.identity import Identity
from prep.resolve.loss_masks import check_loss_masks, for_minhash, with_olmos_names
from prep.resolve.shard_tokenizer import open_shards, tokenizer_for
from prep.resolve.sources import ResolvedSource, resolve_sources
from prep.resolve.training_checks import check_execution, training_notices
from prep.shape.after import UsedDocuments, lacks_the_jobs_holes, with_the_jobs_ids
from prep.shape.dedup import corpus_filter
from prep.shape.earlier import UsedOutput
from prep.shape.packing import PACKERS, row_fill
from prep.sources.outputs import FoundOutput
from prep.tokenizer.load import EnginePlan, prepare_engine
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms import Transform
from prep.transforms.chat.origin import with_chat_template
from prep.transforms.classifier.store import is_in_store, locate_scores
from prep.transforms.hashes import TextHash

UNBOUNDED_MAX_LENGTH = 1_000_000
"""Tokenizers with no real limit state a huge `model_max_length`."""
FALLBACK_ROW_LENGTH = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    execution: Execution
    sources: Sequence[ResolvedSource]
    """What the shards are made from. A job that only builds a mask or trains a tokenizer has none."""
    tokenizer: TokenizerSpec
    dtype: str
    row_length: int | None
    mask_size: int | None
    identity: Identity
    output: OutputFolder
    lease: Lease
    scratch: Scratch
    scores_uri: str
    earlier: Sequence[UsedOutput]
    """The outputs of `after`."""
    inputs: Sequence[ResolvedSource]
    """All that the job reads: the `sources`, or the text of a job that only trains a tokenizer."""
    training: Training | None
    trained_on: Json | None = None
    """With `training`, the train step sets this, and replaces the stand-in that `tokenizer` is until then."""

    @property
    def about_tokenizer(self) -> Json:
        """For the manifest."""
        trained = {"sha256": self.tokenizer.definition.sha256, "trained_on": self.trained_on}
        return self.identity.tokenizer | (trained if self.training else {})

    @property
    def tokenizer_files(self) -> Mapping[str, bytes]:
        """By their names in the output, in the order of writing."""
        if not self.recipe.train_tokenizer.only:
            return self.tokenizer.files
        # Other programs know of no manifest, and take a folder that has a tokenizer.json to be whole.
        return {posixpath.basename(name): data for name, data in reversed([*self.tokenizer.files.items()])}

    @cached_property
    def engine(self) -> EnginePlan:
        markup = any(each.pipeline.sets_loss_mask or each.pipeline.fim for each in self.sources)
        plan = prepare_engine(self.tokenizer.definition, self.execution.engine, markup=markup)
        if plan.reason:
            log.warning("%s The reference engine encodes instead: as exact, but far slower.", plan.reason)
        elif plan.splits_by_regex:
            log.info("This tokenizer has no split rule, so it runs on %s: as exact, but slower.", plan)
        return plan

    @property
    def tokenizes(self) -> bool:
        return any(source.tokenizes for source in self.sources)

    @property
    def has_loss_masks(self) -> bool:
        return any(source.has_conversations for source in self.sources)

    @property
    def other_files(self) -> list[str]:
        """The names of what the job writes besides its shards and their index."""
        listed = [each for source in self.sources for each in source.settings.transforms]
        wanted = {
            UNIGRAM_COUNTS: self.recipe.unigram_counts.enabled,
            CANONICAL_MASK: self.recipe.mask.enabled,
            CONTAMINATION: any(each.kind == "decontaminate" for each in listed),
            SKIPPED: any(source.settings.on_error == "skip" for source in self.sources),
        }
        return [*self.tokenizer_files, *(name for name in wanted if wanted[name])]

    @property
    def lists_dropped(self) -> bool:
        return bool(self.sources) and self.recipe.output.dropped != "none"

    def later_steps(self, source: ResolvedSource) -> list[str]:
        """Name the steps after the tokenizer that may drop documents of this source."""
        applies = {
            AFTER: bool(self.earlier),
            DEDUP: bool(corpus_filter(self.recipe.dedup)),
            REPOSITORIES: bool(source.repositories),
            BUDGET: bool(source.budget.tokens or source.budget.train_tokens),
            PACK: PACKERS[self.recipe.pack.mode].drops_documents,
        }
        return [step for step in applies if applies[step]]

    def read_earlier_outputs(self, work: Workspace) -> UsedDocuments | None:
        if not self.earlier or not self.sources:
            return None
        return UsedDocuments(
            work, self.earlier, self.recipe, self.tokenizer, self.execution.engine, self.row_length
        )

    def with_trained(self, tokenizer: TokenizerSpec) -> "Job":
        """Replace the stand-in, and keep the chat template that it was given."""
        return replace(self, tokenizer=with_chat_template(tokenizer, (each.settings for each in self.inputs)))

    def with_signatures(self, more: Sequence[Transform]) -> "Job":
        return replace(self, sources=[source.with_signatures(more) for source in self.sources])

    def finished(self) -> Manifest | None:
        """Return the manifest if the job is already done. Raise if it would replace anything unasked."""
        if manifest := Manifest.find(self.output.uri):
            versions = read_json(storage.join(self.output.uri, RUN)).get("input_versions")
            differences = self.identity.differences(manifest, versions, strict=self.execution.overwrite)
            if differences and not self.execution.overwrite:
                raise UserError(
                    f"{self.output.uri} holds the output of another job:\n  "
                    + "\n  ".join(differences)
                    + "\n"
                    "Choose another output.uri, or set output.overwrite=true to replace it."
                )
            # If a forced run was stopped, the next run finishes its work, even without being forced.
            is_forced = self.execution.force or self.output.is_being_replaced_by(self.identity.fingerprint)
            if not differences and not is_forced and not self.output.missing(manifest):
                return manifest
        folders = ShardNames.of(self.recipe).folders() | ({DROPPED} if self.lists_dropped else set())
        self.output.refuse_foreign_files(self._could_write, folders)
        return None

    def _could_write(self, name: str) -> bool:
        is_shard = ShardNames.of(self.recipe).could_name(name)
        numbered = f"{INDEX_NAMES}|{DROPPED_NAMES}" if self.lists_dropped else INDEX_NAMES
        return is_shard or name in self.other_files or bool(re.fullmatch(numbered, name))


def resolve(recipe: Recipe, execution: Execution) -> Job:
    check_recipe(recipe)
    check_execution(recipe, execution)
    check_trainers(execution.trainers)
    output = OutputFolder(storage.absolute(execution.output_uri))
    storage.check_writable_scheme(output.uri)
    scratch = Scratch.locate(execution.scratch_uri, output.uri)
    scores_uri = locate_scores(execution.scores_uri, output.uri)

    earlier = resolve_earlier(recipe.after, output.uri)
    inputs = _find_inputs(recipe, output, scratch, scores_uri)
    recipe, inputs, tokenizer, trained_on = _choose_tokenizer(recipe, inputs, output.uri)
    if any(source.settings.is_chat for source in inputs):
        from prep.resolve.chat import resolve_chat  # It loads Jinja.

        inputs, tokenizer = resolve_chat(inputs, tokenizer)
    training = Training.of(recipe, inputs, tokenizer) if recipe.train_tokenizer.kind == "bpe" else None
    sources: list[ResolvedSource] = []
    if not recipe.train_tokenizer.only:
        recipe, sources, earlier = _for_shards(recipe, inputs, tokenizer, earlier)
        inputs = sources
    job = Job(
        recipe,
        execution,
        sources,
        tokenizer,
        _dtype(recipe, tokenizer),
        _row_length(recipe, tokenizer),
        _mask_size(recipe, tokenizer),
        Identity.of(recipe, inputs, tokenizer, trained_on, earlier),
        output,
        Lease.new(output.uri),
        scratch,
        scores_uri,
        earlier,
        inputs,
        training,
    )
    _check_job(job)
    return job


def _find_inputs(
    recipe: Recipe, output: OutputFolder, scratch: Scratch, scores_uri: str
) -> list[ResolvedSource]:
    """A job that writes beside its input must find the same input again, so its own files are ignored."""

    def find_outputs(entries: Sequence[storage.Entry]) -> set[str]:
        in_scratch = {entry.uri for entry in entries if entry.uri.startswith(f"{scratch.uri}/")}
        scores = {entry.uri for entry in entries if is_in_store(entry.uri, scores_uri)}
        return outputs_among(entries) | in_scratch | scores

    def find_shards(folder: str) -> FoundOutput | None:
        return None if folder == output.uri else OutputFolder(folder).as_input()

    return resolve_sources(recipe, find_outputs, find_shards)


def _choose_tokenizer(
    recipe: Recipe, sources: list[ResolvedSource], output_uri: str
) -> tuple[Recipe, list[ResolvedSource], TokenizerSpec, str | None]:
    """Token shards may supply the tokenizer, or need it. The last result says what forgebpe trained on."""
    if recipe.train_tokenizer.kind == "bpe":
        return recipe, *with_stand_in(recipe, sources), None
    if recipe.tokenizer.name is None:
        from prep.resolve.forgebpe_training import trained_tokenizer  # It loads the compiler.

        return recipe, sources, *trained_tokenizer(recipe, sources[0], output_uri)
    settings, tokenizer = tokenizer_for(recipe.tokenizer, sources)
    opened = [open_shards(source, settings, tokenizer) for source in sources]
    return replace(recipe, tokenizer=settings), opened, tokenizer, None


def _for_shards(
    recipe: Recipe, inputs: Sequence[ResolvedSource], tokenizer: TokenizerSpec, earlier: list[UsedOutput]
) -> tuple[Recipe, list[ResolvedSource], list[UsedOutput]]:
    """Settle what only a job with shards needs: loss masks, and how `after` compares documents."""
    sources = [each.with_tokenizer(tokenizer) for each in inputs]
    if any(source.has_conversations for source in sources):
        check_loss_masks(recipe, sources, tokenizer, earlier)
        recipe = with_olmos_names(recipe)
        sources, earlier = for_minhash(sources, tokenizer, earlier)
    has_other_ids = len(with_the_jobs_ids(earlier, recipe, tokenizer)) < len(earlier)
    if has_other_ids or any(lacks_the_jobs_holes(each, recipe) for each in earlier):
        warn_of_normalized_text(earlier, sources)
        # `after` must compare text, so a source of tokens must decode them. That changes its parts' names.
        sources = [source.with_signatures([TextHash()]) for source in sources]
    return recipe, sources, earlier


def _check_job(job: Job) -> None:
    """Make the checks that need the input or the tokenizer. `check_recipe` has made the others."""
    recipe, sources, tokenizer = job.recipe, job.sources, job.tokenizer
    has_val = split_rule(recipe.split).makes_validation or any(
        file.split == "val" for each in sources for file in each.input.files
    )
    outline = Outline(recipe, tokenizer, job.dtype, has_val, row_fill(recipe), job.has_loss_masks)
    for warning in unsuitable_settings(job.execution.trainers, outline):
        log.warning(warning)
    check_fim(recipe, sources, tokenizer, job.earlier)
    check_shard_settings(recipe, sources, job.dtype, job.output.uri)
    if job.mask_size:
        check_mask_fits(job.mask_size, job.output.uri, job.scratch.uri)
    for source in sources:
        if source.pipeline.cuts_too_long and not (job.row_length or source.settings.filter.max_tokens):
            raise UserError(
                f"{source.key} cuts conversations that are too long, but nothing limits their length. "
                f"Set {source.key}.filter.max_tokens."
            )
    for notice in training_notices(recipe) if job.training else ():
        log.info(notice)


def _dtype(recipe: Recipe, tokenizer: TokenizerSpec) -> str:
    narrowest = narrowest_dtype(tokenizer.id_limit).name
    if recipe.output.dtype == "uint16" and narrowest != "uint16":
        raise UserError(
            f"output.dtype=uint16 cannot hold this tokenizer's ids, which reach {tokenizer.id_limit - 1:,}. "
            "Set it to uint32 or auto."
        )
    return narrowest if recipe.output.dtype == "auto" else recipe.output.dtype


def _mask_size(recipe: Recipe, tokenizer: TokenizerSpec) -> int | None:
    if not recipe.mask.enabled:
        return None
    from prep.mask import check_mask  # It loads the compiler.

    return check_mask(tokenizer, recipe.mask.size)


def _row_length(recipe: Recipe, tokenizer: TokenizerSpec) -> int | None:
    if not PACKERS[recipe.pack.mode].makes_rows:
        return None
    length = recipe.pack.length or tokenizer.max_length
    if not length or (length > UNBOUNDED_MAX_LENGTH and not recipe.pack.length):
        length = FALLBACK_ROW_LENGTH
        log.warning(
            "The tokenizer states no real model_max_length, so rows hold %d tokens. Set pack.length.", length
        )
    if (recipe.output.shard_tokens or length) < length:
        raise UserError(
            f"output.shard_tokens is less than one row of {length:,}. Raise it, or lower pack.length."
        )
    return length
