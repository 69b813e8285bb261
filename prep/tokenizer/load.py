"""Choose an engine once, on the driver; load it in each worker."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal
from weakref import WeakValueDictionary

import pyarrow as pa

from prep.machine import allowed_cpus
from prep.tokenizer.engine import Encoded, Engine
from prep.tokenizer.guard import GuardedEngine, is_slow_to_load
from prep.tokenizer.markup import MarkupBatch
from prep.tokenizer.pipeline import Unrecognised
from prep.tokenizer.probes import run_probes
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.spec import Definition


@dataclass(frozen=True)
class EnginePlan:
    name: Literal["kernel", "reference"]
    reason: str | None = None
    """Why the kernel does not support this tokenizer, as a sentence."""
    splits_by_regex: bool = False
    """Whether the kernel has no split rule for this tokenizer, and runs its regular expressions instead."""

    def __str__(self) -> str:
        return f"the {self.name}" + (", split by its regex engine" if self.splits_by_regex else "")


def prepare_engine(
    definition: Definition, choice: Literal["auto", "reference"], *, markup: bool = False
) -> EnginePlan:
    """Decide which engine runs, and put its tables and compiled code in this machine's cache.

    Raise `JobError` if the kernel and the reference differ on a probe. A tokenizer that the reference
    cannot load is refused here, and not in the workers. `markup` says whether the job will encode any.
    """
    reference = _SharedReference.of(definition)
    if choice == "reference":
        reference()
        return EnginePlan("reference")
    try:
        kernel, added_tokens, splits_by_regex = _kernel(
            definition, reference, has_spare_core=allowed_cpus() > 1
        )
    except Unrecognised as reason:
        reference()
        return EnginePlan("reference", str(reason))
    run_probes(kernel, reference, definition, added_tokens)
    if markup:
        run_probes(kernel, reference, definition, added_tokens, markup=True)
    if is_slow_to_load(definition):
        from prep.tokenizer.abridged import load_index  # It imports numba, which is slow.

        load_index(definition)
    return EnginePlan("kernel", splits_by_regex=splits_by_regex)


def load_engine(definition: Definition, plan: EnginePlan) -> Engine:
    """Return the engine that the plan names, building whatever is missing from this machine's cache."""
    if plan.name == "reference":
        return _load_reference(definition)
    reference = _SharedReference.of(definition)
    return GuardedEngine(_kernel(definition, reference)[0], reference, definition)


def _kernel(
    definition: Definition, reference: Callable[[], Engine], *, has_spare_core: bool = False
) -> tuple[Engine, list[str], bool]:
    """Return the fast engine, the added tokens' text, and whether it splits by regular expressions."""
    if definition.kind == "forgebpe":
        from prep.tokenizer.forgebpe.encoder import ForgeEngine
        from prep.tokenizer.forgebpe.model import from_definition

        return ForgeEngine(definition), list(from_definition(definition)[1]), False
    from prep.tokenizer.kernel.engine import KernelEngine
    from prep.tokenizer.kernel.tables import load_tables

    tables = load_tables(definition)
    kernel = KernelEngine(tables, reference, has_spare_core=has_spare_core)
    return kernel, tables["added"].tolist(), str(tables["rule"]) == "regex"


def _load_reference(definition: Definition) -> Engine:
    if definition.kind == "forgebpe":
        from prep.tokenizer.origin.conversion import as_tokenizers

        return ReferenceEngine(as_tokenizers(definition))
    return ReferenceEngine(definition)


class _SharedReference:
    """The reference for all kernels of a process, whose threads take turns. Calling it loads it.

    Loading stops all other threads for up to some seconds, and a kernel seldom needs its reference.
    """

    _in_use: ClassVar[WeakValueDictionary[str, "_SharedReference"]] = WeakValueDictionary()

    def __init__(self, definition: Definition) -> None:
        self._engine, self._turn = functools.cache(lambda: _load_reference(definition)), threading.Lock()

    @classmethod
    def of(cls, definition: Definition) -> "_SharedReference":
        return cls._in_use.setdefault(definition.sha256, cls(definition))

    def __call__(self) -> Engine:
        with self._turn:
            self._engine()
        return self

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        with self._turn:
            return self._engine().encode(texts, control=control)

    def encode_markup(self, markup: MarkupBatch) -> Encoded:
        with self._turn:
            return self._engine().encode_markup(markup)
