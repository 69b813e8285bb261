"""`source.transforms`: finds the user's functions and classes, checks them, and pins what they are."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from traceback import walk_tb
from typing import Any, get_args

import orjson

from prep.errors import UserError
from prep.fingerprint import fingerprint
from prep.recipe import CodeHash, TransformSettings
from prep.records import RESERVED_REASONS, Column, Kind, Records
from prep.runner import ONE_CPU, WorkerNeeds
from prep.schema import build_options, name_of
from prep.transforms import Transform
from prep.transforms.pipeline_step import ListedStep
from prep.transforms.snapshot import Snapshot
from prep.transforms.user_calls import USER_FAILURES, Caller
from prep.transforms.user_code import UserCode

GIVEN_IN_PYTHON = "python "
"""Begins the stored `kind` of an object, which nobody can import by that name."""
_READABLE_KINDS = tuple(kind for kind in get_args(Kind) if kind not in ("json", "record"))


@dataclass(frozen=True)
class UserTransform(ListedStep):
    """An entry of `source.transforms`. It holds none of the user's objects, so any worker can unpickle it."""

    settings: TransformSettings
    code: UserCode | None
    """Set if the entry names its function or class."""
    snapshot: Snapshot
    """Of the function or class, unless it is named, and of its keyword arguments."""
    text_column: str | None
    """The input's column that has become the text, if just one has."""
    others: Column | None
    """The column from which a function's records are made. None for a class."""
    declared_reads: tuple[Column, ...] = ()
    declared_reasons: tuple[tuple[str, str], ...] = ()
    needs: WorkerNeeds = ONE_CPU

    @property
    def reads(self) -> tuple[Column, ...]:
        return (self.others,) if self.others else self.declared_reads

    @property
    def reasons(self) -> Mapping[str, str]:
        return dict(self.declared_reasons)

    @classmethod
    def find(cls, settings: TransformSettings, text_column: str | None) -> "UserTransform":
        key, kind = settings.key, settings.kind
        code = _named_code(kind, key) if isinstance(kind, str) else None
        given = code.load() if code else kind
        home = str(getattr(given, "__module__", "__main__"))
        served = {module.name for module in code.modules} if code else set()
        with _blaming(key, {home, *served}):
            target: object
            if isinstance(given, type) or Transform in type(given).__mro__:
                pinned, options = _pinned(given, settings.options, key)
                target, arguments = type(pinned), _fields_of(pinned)
            else:
                _check_function(given, settings.options, key)
                pinned, options = None, dict(sorted(settings.options.items()))
                target, arguments = given, options
            snapshot = Snapshot.of((None if code else target, arguments), key, home, served)
            digest = fingerprint(
                code and (code.hash, code.imports_hash), pinned and pinned.version, snapshot.hash
            )
            stored_kind = kind if code else GIVEN_IN_PYTHON + name_of(given)
            settings = TransformSettings(settings.name, stored_kind, _as_json(options), CodeHash(digest))
            if pinned is None:
                others = Column("", "record", "source.transforms", required=False, besides=text_column)
                return cls(settings, code, snapshot, text_column, others)
            reads = tuple(replace(column, setting=key) for column in pinned.reads)
            needs = WorkerNeeds(pinned.cpus, pinned.gpus, key)
            reasons = tuple(pinned.reasons.items())
            return cls(settings, code, snapshot, text_column, None, reads, reasons, needs)

    def load(self) -> Callable[[Records], Records]:
        key = self.settings.key
        named: Any = self.code and self.code.load()  # First, since the arguments may need its modules.
        own = {*self.snapshot.modules, *(each.name for each in (self.code.modules if self.code else ()))}
        with _blaming(key, own):
            try:
                copied, arguments = self.snapshot.load()
            except ImportError as error:
                raise UserError(
                    f"{key}: a worker cannot load it: {error}. Install that on every node."
                ) from None
            target = named if self.code else copied
            caller = partial(Caller, key, explain=partial(_explain, key, own), text_column=self.text_column)
            if self.others:
                function = partial(target, **arguments) if arguments else target
                return partial(caller(function).on_each_record, self.others)
            if not callable(function := target(**arguments).load()):
                raise UserError(f"{key}: `load` must return a function from a table to a table.")
            return partial(caller(function).on_table, self.declared_reads)


def _named_code(kind: str, key: str) -> UserCode:
    return replace(UserCode.find(kind, f"{key}.kind", "function"), key=key)


def _check_function(function: Any, options: Mapping[str, Any], key: str) -> None:
    try:
        inspect.signature(function).bind({}, **options)
    except TypeError as error:
        raise UserError(
            f"{key} must be a function of one record, with its options as keyword arguments: {error}."
        ) from None
    except ValueError:  # A compiled function may have no signature.
        pass


def _pinned(given: Any, options: Mapping[str, Any], key: str) -> tuple[Any, dict[str, Any]]:
    """Build and pin a class or an instance. Also return the options, as the class has got them."""
    kind = given if isinstance(given, type) else type(given)
    if not (is_dataclass(kind) and Transform in kind.__mro__):
        raise UserError(f"{key}: {kind.__name__} must be a dataclass that inherits from Transform.")
    if given is not kind and not _can_be_rebuilt(given):
        raise UserError(f"{key}: each worker builds it from its fields, so it may hold nothing else.")
    built = build_options(kind, options, key, {} if given is kind else _fields_of(given))
    pinned = built.pin()
    if fault := _fault_in(kind, pinned):
        raise UserError(f"{key}: {fault}")
    # Stored as converted, and in the order of the fields, so that their spelling changes no manifest.
    return pinned, {name: value for name, value in _fields_of(built).items() if name in options}


def _fields_of(transform: Any) -> dict[str, Any]:
    return {each.name: getattr(transform, each.name) for each in fields(transform) if each.init}


def _can_be_rebuilt(transform: Any) -> bool:
    again = type(transform)(**_fields_of(transform))
    if getattr(again, "__dict__", {}).keys() != getattr(transform, "__dict__", {}).keys():
        return False
    derived = [each.name for each in fields(transform) if not each.init]
    return all(getattr(again, name, None) == getattr(transform, name, None) for name in derived)


def _as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """Of a value that JSON cannot hold, the manifest shows the type. The hash covers the value itself."""
    stored = {}
    for name, value in options.items():
        try:
            stored[name] = orjson.loads(orjson.dumps(value))
        except TypeError:
            stored[name] = GIVEN_IN_PYTHON + type(value).__name__
    return stored


def _fault_in(kind: Any, pinned: Any) -> str | None:
    """Say what is wrong with the user's class, so that the job stops before the cluster starts."""
    if kind.load is Transform.load:
        return "it has no method `load`. Add one that returns a function from a table to a table."
    if type(pinned) is not kind or not _can_be_rebuilt(pinned):
        return "`pin` must return a copy of the transform, with what it pins in fields that `__init__` takes."
    if not isinstance(pinned.reads, tuple | list) or not all(map(_is_readable, pinned.reads)):
        return f"`reads` must be a tuple of Column(name, kind), with a kind of {', '.join(_READABLE_KINDS)}."
    if not isinstance(pinned.reasons, Mapping) or not all(
        isinstance(each, str) for pair in pinned.reasons.items() for each in pair
    ):
        return "`reasons` must map each reason to a sentence that explains it."
    if not isinstance(pinned.cpus, int) or pinned.cpus < 1:
        return "`cpus` must be a whole number above 0."
    if not isinstance(pinned.gpus, int | float) or pinned.gpus < 0 or (pinned.gpus > 1 and pinned.gpus % 1):
        return "`gpus` must be a whole number, or a share of one GPU, such as 0.25."
    if reserved := pinned.reasons.keys() & set(RESERVED_REASONS):
        return f"shardmill itself uses the reason {min(reserved)}. Choose another name."
    return None


def _is_readable(column: object) -> bool:
    return isinstance(column, Column) and column.kind in _READABLE_KINDS


def _explain(key: str, own_modules: Collection[str], error: BaseException) -> str:
    calls = ((frame.f_globals.get("__name__"), line) for frame, line in walk_tb(error.__traceback__))
    places = [f" at line {line} of {module}" for module, line in calls if module in own_modules]
    cause = f"{type(error).__name__}: {error}".rstrip(".: ")
    return f"{key} failed{places[-1] if places else ''} with {cause}. Fix it, or remove it."


@contextmanager
def _blaming(key: str, own_modules: Collection[str]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except USER_FAILURES as error:
        raise UserError(_explain(key, own_modules, error)) from error
