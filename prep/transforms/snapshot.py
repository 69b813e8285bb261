"""A copy of a Python object with the user's code that it uses, and a hash that is the same in every process.

The copy is what runs, on this machine too, so the hash describes it even if a file has been edited since it
was imported. Pickled bytes would not do as the hash: they hold paths, line numbers and the order of sets.

The hash of a cached function includes the full name of `_cached`, so this module may not be moved or renamed.
"""

import copyreg
import dis
import hashlib
import io
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, reduce
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from prep.errors import UserError
from prep.fingerprint import fingerprint
from prep.transforms.user_code import is_own_module

REMEDY = "Make it in the `load` method of a Transform class, or name your code as kind=module:name."
_ATOMS = {str, int, float, complex, bool, type(None), type(...), type(NotImplemented)}
_CACHED_FUNCTION = type(cache(len))
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)
_BOOKKEEPING = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__", "__warningregistry__"),
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__", "_abc_impl"),
    *("_value2member_map_", "__orig_bases__"),
}
"""What Python keeps in a module or a class. It depends on the place, or on what has run before."""
_REGISTRY_LOCK = threading.Lock()


@dataclass(frozen=True)
class Snapshot:
    hash: str
    pickled: bytes = field(repr=False)
    modules: frozenset[str]
    """The user's modules whose code it holds."""

    @classmethod
    def of(cls, value: object, key: str, home: str, served: Collection[str] = ()) -> "Snapshot":
        """The package of the module `home` counts as the user's. Workers can import the `served` modules."""
        hasher = _Hasher(key, lambda name: name not in served and is_own_module(name, home))
        digest = hasher.of_variables({"": value})
        try:
            return cls(fingerprint(digest), _pickled(value, hasher.modules), frozenset(hasher.modules))
        except Exception as error:
            raise UserError(f"{key} cannot be sent to the workers: {error}. {REMEDY}") from error

    def load(self) -> Any:
        return pickle.loads(self.pickled)


class _Hasher:
    """Follows what pickle would store. The user's code counts by its content, and other code by its name."""

    def __init__(self, key: str, is_own: Callable[[str], bool]) -> None:
        self._key, self._is_own = key, cache(is_own)
        self._seen: dict[int, tuple[int, object]] = {}
        self.modules: set[str] = set()

    def of_variables(self, variables: Mapping[str, object]) -> list[tuple[str, str]]:
        hashes = []
        for name in sorted(variables):
            try:
                hashes.append((name, self._of(variables[name])))
            except UserError:
                raise
            except Exception as error:
                what = f"`{name}`, which" if name else "a value that"
                raise UserError(
                    f"{self._key} uses {what} cannot be hashed or sent to the workers: {error}. {REMEDY}"
                ) from error
        return hashes

    def _of(self, value: Any) -> str:
        kind = type(value)
        if kind in _ATOMS:
            return repr(value)
        if kind in (bytes, bytearray):
            return f"{kind.__name__} {hashlib.sha256(value).hexdigest()}"
        if kind not in (tuple, frozenset, CodeType):  # Whether two of these are one object is up to Python.
            if id(value) in self._seen:
                return f"seen {self._seen[id(value)][0]}"
            self._seen[id(value)] = len(self._seen), value
        return fingerprint(kind.__name__, self._content(value))

    def _content(self, value: Any) -> object:
        kind = type(value)
        if kind in (tuple, list):
            return list(map(self._of, value))
        if kind in (dict, MappingProxyType):
            return [(self._of(name), self._of(item)) for name, item in value.items()]
        if isinstance(value, set | frozenset):
            return self._of((kind, getattr(value, "__dict__", None))), sorted(map(self._of_member, value))
        if kind is CodeType:
            return [self._of(getattr(value, name)) for name in _CODE_FIELDS]
        if isinstance(value, ModuleType):
            return self._namespace(value) if self._copies(value.__name__) else value.__name__
        if isinstance(value, type | FunctionType) and self._goes_by_name(value):
            return value.__module__, value.__qualname__
        if isinstance(value, type):
            return value.__name__, self._of((kind, value.__bases__)), self._namespace(value)
        if kind is FunctionType:
            state = value.__name__, value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
            return self._of(state), self.of_variables(dict(self._variables(value)))
        return self._of(self._reduced(value))

    def _of_member(self, member: object) -> str:
        """The order of a set differs between processes, so no member may count as seen by the next."""
        count, digest = len(self._seen), self._of(member)
        while len(self._seen) > count:
            self._seen.popitem()
        return digest

    def _namespace(self, owner: object) -> object:
        return self.of_variables({name: v for name, v in vars(owner).items() if name not in _BOOKKEEPING})

    def _copies(self, module: str) -> bool:
        if is_own := self._is_own(module):
            self.modules.add(module)
        return is_own

    def _goes_by_name(self, value: type | FunctionType) -> bool:
        if self._copies(module := value.__module__ or "__main__"):
            return False
        found: Any = sys.modules.get(module)
        found = reduce(lambda owner, name: getattr(owner, name, None), value.__qualname__.split("."), found)
        return found is value or module == "builtins"

    def _variables(self, function: FunctionType) -> Iterator[tuple[str, object]]:
        """Yield the closed-over values and the globals that a function uses."""
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                yield name, cell.cell_contents
        steps = list(_instructions(function.__code__))
        for at, step in enumerate(steps):
            if step.opname.endswith(("_GLOBAL", "LOAD_NAME")) and step.argval in function.__globals__:
                yield step.argval, function.__globals__[step.argval]
            elif step.opname == "IMPORT_NAME":
                is_relative = steps[at - 2].argval  # Python loads the level, and then the names.
                if self._is_own(function.__module__ if is_relative else step.argval):
                    raise UserError(
                        f"{self._key}: {function.__qualname__} imports your module {step.argval or '.'} as "
                        "it runs, which cannot be followed. Move that import to the top of its file, or "
                        "name your code as kind=module:name."
                    )

    def _reduced(self, value: Any) -> object:
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if isinstance(value, property):
            return value.fget, value.fset, value.fdel
        by_type: Any = copyreg.dispatch_table.get(type(value))
        reduced = _reduce_cache(value) or (by_type(value) if by_type else value.__reduce_ex__(4))
        if not isinstance(reduced, str):  # The fourth and the fifth are iterators over a container.
            return (*reduced[:3], *(list(items or ()) for items in reduced[3:5]))
        if self._is_own(module := getattr(value, "__module__", None) or "builtins"):
            raise TypeError("pickle stores only its name")
        return module, reduced


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _reduce_cache(value: Any) -> tuple[Any, ...] | None:
    """Pickle stores only the name of a cached function, and fails on the lock of a cached property."""
    if isinstance(value, _CACHED_FUNCTION):
        return _cached, (value.__wrapped__, value.cache_parameters())
    if isinstance(value, cached_property):
        return cached_property, (value.func,), {"attrname": value.attrname}
    return None


def _cached(function: Callable[..., object], parameters: Mapping[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _pickled(value: object, copied_modules: Collection[str]) -> bytes:
    # Unlike cloudpickle itself, numba's copy of it leaves a class alone when it is loaded where it was made.
    from numba import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            return _reduce_cache(value) or super().reducer_override(value)

    with _REGISTRY_LOCK, ExitStack() as registered:
        for module in {sys.modules[name] for name in copied_modules if name in sys.modules}:
            if module.__name__ in sys.modules:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
