"""`shardmill compare`: how many bytes of each source's text a token holds, for several tokenizers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import orjson

from prep.errors import UserError
from prep.filenames import SAVED_TOKENIZER
from prep.job.text_sample import SampledText, sample_text
from prep.machine import allowed_cpus
from prep.numerals import plural
from prep.output.folder import OutputFolder, outputs_among
from prep.parts.receipt import Counts
from prep.recipe import Budget, Count, Execution, Recipe, TokenizerSettings
from prep.resolve.checks import NO_INPUT, check_recipe
from prep.resolve.shard_tokenizer import open_shards
from prep.resolve.sources import ResolvedSource, naming_source, resolve_sources
from prep.threads import map_ahead
from prep.tokenizer.engine import Engine
from prep.tokenizer.load import EnginePlan, load_engine, prepare_engine
from prep.tokenizer.origin.tokenizer_json import TokenizerJson
from prep.tokenizer.resolve import resolve_tokenizer
from prep.tokenizer.spec import TokenizerSpec

KERNEL_FROM_BYTES = 8e6
"""The reference encodes a smaller sample in less time than it takes to compile the kernel."""
_NO_LIMIT = Count(1 << 62)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampledSource:
    name: str | None
    share: float
    """Of a mixture's tokens."""
    counts: Counts
    """Of the sampled records. Its `text_bytes` is the size of the excerpts that were encoded."""


@dataclass(frozen=True)
class Score:
    bytes_per_token: float | None
    """None if the tokenizer drops all the text."""
    unknown_share: float
    """Of the tokens."""
    dropped_share: float
    """Of the bytes."""


@dataclass(frozen=True)
class ComparedTokenizer:
    name: str
    vocabulary_size: int
    by_source: list[Score]
    overall: Score
    """For the mixture as weighted."""


@dataclass(frozen=True)
class TokenizerComparison:
    sources: list[SampledSource]
    tokenizers: list[ComparedTokenizer]


def compare(
    names: Sequence[str], recipe: Recipe, execution: Execution, sample_bytes: int
) -> TokenizerComparison:
    """Every tokenizer gets the same text. So no setting applies that counts tokens, or adds any."""
    resolved = _resolve_sources(recipe)
    tokenizers = [_resolve_tokenizer(name, recipe.tokenizer) for name in names]
    samples = [_sample(source, sample_bytes) for source in resolved]
    weights = np.array([each.weight for each in recipe.mixture] or [1.0])
    shares = (weights / weights.sum()).tolist()
    is_large = sum(each.counts.text_bytes for each in samples) >= KERNEL_FROM_BYTES

    def measure(at: int) -> ComparedTokenizer:
        tokenizer = tokenizers[at]
        with _naming_tokenizer(names[at]):
            plan = (
                prepare_engine(tokenizer.definition, execution.engine)
                if is_large
                else EnginePlan("reference")
            )
            engine, unknown_id = load_engine(tokenizer.definition, plan), _unknown_id(tokenizer)
            control = tokenizer.special_text == "control"
            scores = [_score(engine, sample, control, unknown_id) for sample in samples]
        return ComparedTokenizer(names[at], tokenizer.id_limit, scores, _weighted(scores, shares))

    return TokenizerComparison(
        [
            SampledSource(source.name, share, sample.counts)
            for source, share, sample in zip(resolved, shares, samples, strict=True)
        ],
        list(map_ahead(measure, range(len(names)), allowed_cpus())),
    )


def _resolve_sources(recipe: Recipe) -> list[ResolvedSource]:
    """Resolve them as for a job with no other settings, in which token shards are decoded."""
    if not recipe.sources:
        raise UserError(NO_INPUT)
    plain = Recipe(
        source=replace(recipe.source, decode=True),
        mixture=tuple(
            replace(each, source=replace(each.source, decode=True), val_tokens=None)
            for each in recipe.mixture
        ),
        budget=Budget(tokens=_NO_LIMIT),
    )
    check_recipe(plain)
    sources = resolve_sources(plain, outputs_among, lambda folder: OutputFolder(folder).as_input())
    return [_opened(source, recipe.tokenizer).as_plain_text() for source in sources]


def _opened(source: ResolvedSource, settings: TokenizerSettings) -> ResolvedSource:
    """Another tool's shards do not say which tokenizer decodes them."""
    if not source.shards or source.shards.outputs:
        return source
    if source.settings.tokenizer:
        settings = TokenizerSettings(source.settings.tokenizer, frame=settings.frame)
    return open_shards(source, settings, resolve_tokenizer(settings))


def _resolve_tokenizer(name: str, settings: TokenizerSettings) -> TokenizerSpec:
    with _naming_tokenizer(name):
        return resolve_tokenizer(
            TokenizerSettings(
                name,
                frame="none",
                special_text=settings.special_text,
                trust_remote_code=settings.trust_remote_code,
            )
        )


@contextmanager
def _naming_tokenizer(name: str) -> Iterator[None]:
    """Messages name the key `tokenizer.name`, which this command does not take its tokenizers from."""
    try:
        yield
    except UserError as error:
        raise UserError(f"The tokenizer {name}: {str(error).removeprefix('tokenizer.name: ')}") from None


def _sample(source: ResolvedSource, sample_bytes: int) -> SampledText:
    with naming_source(source.name):
        sample = sample_text(source, sample_bytes)
    counts = sample.counts
    if not counts.text_bytes:
        raise UserError(
            f"The sample of {source.key} holds no text (records: {counts}). Check the input and its "
            "filters. If they keep only rare documents, raise --sample-bytes."
        )
    if counts.unreadable:
        log.warning(
            "The sample of %s has %s that cannot be read.", source.key, plural(counts.unreadable, "record")
        )
    return sample


def _unknown_id(tokenizer: TokenizerSpec) -> int | None:
    content = orjson.loads(tokenizer.files[SAVED_TOKENIZER])
    token, id_ = content["model"].get("unk_token"), content["model"].get("unk_id")
    return TokenizerJson(content).id_of(token) if token else id_


def _score(engine: Engine, sample: SampledText, control: bool, unknown_id: int | None) -> Score:
    encoded, size = engine.encode(sample.texts, control=control), sample.counts.text_bytes
    if not (tokens := len(encoded.tokens)):
        return Score(None, 0.0, 1.0)
    unknown = 0 if unknown_id is None else int(np.count_nonzero(encoded.tokens == unknown_id))
    dropped = int(np.sum(encoded.notes.get("bytes_without_token", 0)))
    return Score(size / tokens, unknown / tokens, dropped / size)


def _weighted(scores: Sequence[Score], shares: Sequence[float]) -> Score:
    """A mixture's weights are shares of its tokens. Each source's bytes follow from those."""
    size = unknown = dropped = 0.0
    for score, share in zip(scores, shares, strict=True):
        if share and score.bytes_per_token is None:
            return score
        its_size = share * (score.bytes_per_token or 0)
        size += its_size
        unknown += share * score.unknown_share
        dropped += its_size * score.dropped_share
    return Score(size, unknown, dropped / size)
