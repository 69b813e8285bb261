"""The kinds of `source.transforms` that shardmill brings. Each is imported only when a recipe lists it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pkgutil import resolve_name
from typing import ClassVar, TypeVar

from prep import storage
from prep.errors import UserError, did_you_mean
from prep.extras import missing_library
from prep.fingerprint import fingerprint
from prep.recipe import CodeHash, TransformSettings
from prep.records import Column, Records
from prep.runner import WorkerNeeds
from prep.schema import build_options
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms import Transform
from prep.transforms.classifier.model import SequenceClassifier
from prep.transforms.classifier.scoring import SERVED_SCORES, Scorer
from prep.transforms.pipeline_step import ListedStep, PipelineStep
from prep.transforms.user_calls import Caller

KINDS: dict[str, str] = {
    # Reading pages
    "extract": "prep.transforms.crawl.extract:Extract",
    # Choosing documents
    "url": "prep.transforms.crawl.url:Url",
    "language": "prep.transforms.crawl.language:Language",
    "pii": "prep.transforms.crawl.pii:Pii",
    "decontaminate": "prep.transforms.crawl.decontaminate:Decontaminate",
    # Quality rules
    "gopher_repetition": "prep.transforms.quality.gopher_repetition:GopherRepetition",
    "gopher_quality": "prep.transforms.quality.gopher_quality:GopherQuality",
    "c4_quality": "prep.transforms.quality.c4_quality:C4Quality",
    "fineweb_quality": "prep.transforms.quality.fineweb_quality:FineWebQuality",
    # Fine-tuning
    "chat": "prep.transforms.chat.transform:Chat",
    # Code
    "fim": "prep.transforms.code.fim:Fim",
    # Models
    "classifier": "prep.transforms.classifier.transform:Classifier",
}
"""The class of each kind, as module:name."""


class BuiltIn(Transform):
    """It keeps to the protocol of a user's class, and is called in the same way.

    `pin` raises `UserError` for a wrong option. The message gets the transform's key before it.
    """

    stored_as_pinned: ClassVar[tuple[str, ...]] = ()
    """The options that the manifest stores as `pin` has left them: a file's content, and not its path."""

    @property
    def libraries(self) -> tuple[str, ...]:
        """The distributions whose versions decide its results. Every worker must have the driver's."""
        return ()

    @property
    def identity(self) -> object:
        """All else that decides its results, once it is pinned: a file's hash, and not its place."""
        return self

    @property
    def served_model(self) -> SequenceClassifier | None:
        """A model that runs in a pool of its own. The records arrive with its scores in `SERVED_SCORES`."""
        return None

    def for_another_machine(self) -> "BuiltIn":
        """Return a copy that keeps all that this one keeps, even on a machine that rounds differently."""
        return self

    def with_tokenizer(self, tokenizer: TokenizerSpec) -> "BuiltIn":
        """Runs on the driver, after `pin`. Return a copy with what it needs of the job's tokenizer."""
        return self

    def load(self) -> Callable[[Records], Records]:
        raise NotImplementedError("Only what `pin` returns can be loaded.")


class MarkupWriter(BuiltIn):
    """It writes conversations: their `text`, and the columns `LITERAL` and `TRAINED`."""

    @property
    def cuts_too_long(self) -> bool:
        """Whether a conversation that is too long loses its end, instead of being dropped."""
        return False


@dataclass(frozen=True)
class BuiltInEntry(ListedStep):
    """An entry of `source.transforms` that names one of `KINDS`."""

    settings: TransformSettings
    pinned: BuiltIn
    versions: tuple[tuple[str, str], ...]
    """Of its libraries, on the driver."""

    @property
    def reads(self) -> tuple[Column, ...]:
        return tuple(replace(column, setting=self.settings.key) for column in self.pinned.reads)

    @property
    def reasons(self) -> Mapping[str, str]:
        return self.pinned.reasons

    @property
    def needs(self) -> WorkerNeeds:
        return WorkerNeeds(self.pinned.cpus, self.pinned.gpus, self.settings.key)

    @classmethod
    def find(cls, settings: TransformSettings) -> "BuiltInEntry":
        key, kind = settings.key, str(settings.kind)
        if kind not in KINDS:
            remedy = did_you_mean(kind, KINDS) or f" The built-in ones are {', '.join(sorted(KINDS))}."
            raise UserError(
                f"{key}: there is no transform {kind}.{remedy} "
                f"Set {key}.kind=module:name, for your own function or class."
            )
        built: BuiltIn = build_options(resolve_name(KINDS[kind]), settings.options, key, {})
        for library in built.libraries:
            _installed(library, key)
        try:
            pinned = built.pin()
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
        assert isinstance(pinned, BuiltIn)
        versions = tuple((library, _installed(library, key)) for library in pinned.libraries)
        # Stored as converted, and in the order of the fields, so that their spelling changes no manifest.
        options = {name: _stored(value) for name, value in vars(built).items() if name in settings.options}
        options |= {name: getattr(pinned, name) for name in pinned.stored_as_pinned if name in options}
        digest = fingerprint(pinned.version, pinned.identity, versions)
        return cls(TransformSettings(settings.name, kind, options, CodeHash(digest)), pinned, versions)

    def with_tokenizer(self, tokenizer: TokenizerSpec) -> "BuiltInEntry":
        try:
            pinned = self.pinned.with_tokenizer(tokenizer)
        except UserError as error:
            raise UserError(f"{self.settings.key}: {error}") from None
        if pinned is self.pinned:
            return self
        digest = fingerprint(pinned.version, pinned.identity, self.versions)
        return replace(self, settings=replace(self.settings, code=CodeHash(digest)), pinned=pinned)

    def load(self) -> Callable[[Records], Records]:
        key = self.settings.key
        for library, wanted in self.versions:
            if (found := _installed(library, key)) != wanted:
                raise UserError(
                    f"{key}: a worker has {library} {found}, and the driver has {wanted}. Their results may "
                    "differ, so install one version on every node."
                )
        return partial(Caller(key, self.pinned.load(), partial(_explain, key)).on_table, self.reads)

    def load_with(self, scorer: Scorer | None) -> Callable[[Records], Records]:
        call = self.load()
        if scorer and (model := self.pinned.served_model):
            # Outside the caller, which would blame a record for a failure of the pool or of storage.
            return lambda records: call(scorer.add_scores(model, records)).drop_columns(SERVED_SCORES)
        return call


B = TypeVar("B", bound=BuiltIn)


def pinned_among(steps: Iterable[PipelineStep], kind: type[B]) -> list[tuple[str, B]]:
    """Return the built-in transforms of this class, each after its config key."""
    entries = (each for each in steps if isinstance(each, BuiltInEntry))
    return [(each.settings.key, each.pinned) for each in entries if isinstance(each.pinned, kind)]


def with_pinned(
    steps: Iterable[PipelineStep], kind: type[B], change: Callable[[B], BuiltIn]
) -> tuple[PipelineStep, ...]:
    """Change the built-in transforms of this class. Their stored settings and hashes stay as they are."""
    return tuple(
        replace(each, pinned=change(each.pinned))
        if isinstance(each, BuiltInEntry) and isinstance(each.pinned, kind)
        else each
        for each in steps
    )


def _stored(option: object) -> object:
    """A manifest is published, so a web address loses its password and its signed query."""
    if isinstance(option, tuple):
        return list(map(_stored, option))
    return storage.shown(option) if isinstance(option, str) else option


def _installed(library: str, key: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        raise UserError(missing_library(library, key)) from None


def _explain(key: str, error: BaseException) -> str:
    cause = f"{type(error).__name__}: {error}".rstrip(".")
    return f"{key} failed on this record with {cause}. Leave the record out with source.filter."
