"""The project's numba decorators, and how compiled code and tables are named in the cache.

numba stores its own cache beside the source and keys it by the path, so it is lost on a read-only install and
in the fresh folder of each `ray job submit`. It also misses edits to the functions that a kernel calls. Ours
is in the user's cache folder, keyed by the text of the kernel's module and of every module that it imports.

With NUMBA_BOUNDSCHECK=1 every index is checked, and that code is cached separately.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import re
import subprocess
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
from numba.core import caching, serialize
from numba.core.runtime import rtsys
from numpy.typing import NDArray

from prep import cache
from prep.machine import python_command

Function = TypeVar("Function", bound=Callable[..., Any])
Arrays = dict[str, NDArray[Any]]

_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(r"^ *(?:from|import) (prep[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)
_COMPILE = """
import gc, os, pickle, pkgutil, sys; gc.disable()
signature = sys.stdin.buffer.read()
pkgutil.resolve_name({name!r}).compile(pickle.loads(signature))
os._exit(0)
"""


def compiled(function: Function) -> Function:
    """Compile a function that Python calls: on first use, once per machine. It releases the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    dispatcher._cache = _CodeCache(function)
    dispatcher.typeof_pyval = _remembering(dispatcher.typeof_pyval)
    return cast(Function, dispatcher)


def _remembering(type_of: Callable[[object], Any]) -> Callable[[object], Any]:
    """numba derives the type of a tuple of views anew in each call, which takes about a millisecond."""
    known: dict[object, Any] = {}

    def layout(value: object) -> object:
        if isinstance(value, tuple):
            return type(value), *map(layout, value)
        return (getattr(value, "_numba_type_", None) or type_of(value))._code

    def remembered(value: object) -> Any:
        if (key := layout(value)) not in known:
            known[key] = type_of(value)
        return known[key]

    return remembered


def compile_in_another_process(function: Callable[..., Any], *arguments: object) -> None:
    """Begin to compile a function for such arguments, unless it is cached. Its first call waits for that.

    A process compiles only one function at a time, so this lets the caller compile others meanwhile.
    """
    dispatcher: Any = function
    signature = tuple(map(dispatcher.typeof_pyval, arguments))
    if signature in dispatcher.overloads or dispatcher._cache.has(signature, dispatcher.targetctx):
        return
    code = _COMPILE.format(name=f"{function.__module__}:{function.__name__}")
    # If the other process fails in any way, the caller compiles the function, and sees any error.
    with contextlib.suppress(OSError):
        dispatcher._cache.compiler = child = subprocess.Popen(
            python_command(code),
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"SHARDMILL_CACHE": str(cache.cache_folder())},
        )
        with cast(BinaryIO, child.stdin) as pipe:
            pipe.write(serialize.dumps(signature))


def inlined(function: Function) -> Function:
    """Compile a function into the compiled code that calls it. Python must not call it.

    It does no reference counting, which would cost more than its work, so it cannot make or return an array.
    """
    return subroutine(function, forceinline=True)


def subroutine(function: Function, **options: bool) -> Function:
    """Like `inlined`, but compiled as a call: for a step whose hot loops need all the CPU's registers."""
    options |= {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.extending.register_jitable(error_model="numpy", **options)(function))


def cached_arrays(module: str, library: str, subject: str, make: Callable[[], Arrays]) -> Arrays:
    """Return `make()`, cached on disk by a module's source, a library's version and the subject's name."""

    def parse(stream: BinaryIO) -> Arrays:
        return {name: np.load(stream) for name in np.load(stream).tolist()}

    key = f"{source_hash(module)} {library} {version(library)} {subject}"
    entry = f"tables/{_short_hash(key)}.arrays"
    if (arrays := cache.load(entry, parse)) is None:
        arrays, content = make(), io.BytesIO()
        for array in (np.array(list(arrays)), *arrays.values()):
            np.save(content, array, allow_pickle=False)
        cache.store(entry, content.getvalue())
    return arrays


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def source_hash(module: str) -> str:
    """Hash a module of `prep` and all such modules that it imports. Cached code refers to them by name."""
    sources: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in sources:
            sources[name], imports = _read_module(name)
            pending += imports
    return hashlib.sha256("".join(name + sources[name] for name in sorted(sources)).encode()).hexdigest()


@functools.cache
def _read_module(name: str) -> tuple[str, list[str]]:
    """Return a module's text and the names that it imports from `prep`. Both are empty for a non-module."""
    stem = _ROOT.joinpath(*name.split("."))
    file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    imports = []
    for package, names in _IMPORT.findall(text):
        imports += [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
    return text, imports


@functools.cache
def _target() -> str:
    """What machine code depends on besides its source. Machines with different CPUs may share a cache."""
    config, llvm = numba.config, llvmlite.binding
    cpu = config.CPU_NAME or llvm.get_host_cpu_name()
    features = config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()
    return f"{numba.__version__} {cpu} {features} {bool(config.BOUNDSCHECK)}"


class _Locator(caching._CacheLocator):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._py_file = file
        self._line = function.__code__.co_firstlineno
        self._key = _short_hash(f"{source_hash(function.__module__)} {_target()}")

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(cache.cache_folder() / "code")

    def get_source_stamp(self) -> str:
        return self._key

    def get_disambiguator(self) -> str:
        return str(self._line)


class _CodeCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class _CodeCache(caching.FunctionCache):  # type: ignore[misc]
    """Each signature has a file of its own. numba's index is not used, nor its files, which have no check."""

    _impl_class = _CodeCacheImpl
    compiler: subprocess.Popen[bytes] | None = None

    def has(self, signature: Any, context: Any) -> bool:
        return (cache.cache_folder() / self._entry(self._index_key(signature, context.codegen()))).exists()

    def load_overload(self, signature: Any, context: Any) -> Any:
        if self.compiler:
            self.compiler.wait()
        # numba's own method first loads the whole compiler, which takes longer than importing numba.
        rtsys.initialize(context)
        key = self._index_key(signature, context.codegen())
        stored_key, code = cache.load(self._entry(key), pickle.load) or (None, None)
        # Two types may print alike, and then their signatures share a file.
        return self._impl.rebuild(context, code) if stored_key == key else None

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._impl.check_cachable(result):
            key = self._index_key(signature, result.codegen)
            cache.store(self._entry(key), serialize.dumps((key, self._impl.reduce(result))))

    def _entry(self, key: object) -> str:
        name = _short_hash(f"{self._impl.locator.get_source_stamp()} {key}")
        return f"code/{self._impl.filename_base}.{name}.code"
