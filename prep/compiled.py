"""The project's numba decorators, and the folder where compiled code and tables are kept.

numba's own cache lies beside the source and is keyed by its path, so it is lost on a read-only install and
in the fresh folder of each `ray job submit`. It also misses edits to the functions that a kernel calls. Ours
lies in the user's cache folder and is keyed by the text of the kernel's module and of all that it imports.

With NUMBA_BOUNDSCHECK=1 every index is checked, and that code is cached apart.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import pickle
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
from numba.core import caching
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(r"^ *(?:from|import) (prep[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


def compiled(function: Function) -> Function:
    """Compile a function that Python calls: on first use, once per machine, and free of the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a function into the compiled code that calls it. Python must not call it.

    It counts no references, which would cost more than its work, so it can neither make nor return an array.
    """
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.extending.register_jitable(error_model="numpy", **options)(function))


def subroutine(function: Function) -> Function:
    """As `inlined`, but left apart: for a step whose hot loops should have the registers to themselves."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.extending.register_jitable(error_model="numpy", **options)(function))


@functools.cache
def cache_folder() -> Path:
    """Return SHARDMILL_CACHE, or `shardmill` in the user's cache folder, or failing that a temporary one."""
    try:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get("SHARDMILL_CACHE") or Path(base) / "shardmill")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        # Not a fixed name under /tmp: another user could put code there for us to run.
        folder = Path(tempfile.mkdtemp(prefix="shardmill-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def source_hash(module: str) -> str:
    """Hash the text of a module of `prep`, and of every such module that it imports, directly or not."""
    sources: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in sources:
            sources[name], imports = _read_module(name)
            pending += imports
    return hashlib.sha256("".join(sources[name] for name in sorted(sources)).encode()).hexdigest()


@functools.cache
def _read_module(name: str) -> tuple[str, list[str]]:
    """Return a module's text and the names that it imports from `prep`; nothing if it is no module."""
    stem = _ROOT.joinpath(*name.split("."))
    file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    imports = []
    for package, names in _IMPORT.findall(text):
        imports += [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
    return text, imports


@functools.cache
def _target() -> str:
    """What machine code depends on, besides its source. Unlike machines may share a home folder."""
    config, llvm = numba.config, llvmlite.binding
    cpu = config.CPU_NAME or llvm.get_host_cpu_name()
    features = config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()
    return f"{numba.__version__} {cpu} {features} {bool(config.BOUNDSCHECK)}"


class _Locator(caching._CacheLocator):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._py_file = file
        self._line = function.__code__.co_firstlineno
        self._key = hashlib.sha256(f"{source_hash(function.__module__)} {_target()}".encode()).hexdigest()

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(cache_folder() / "code" / self._key[:32])

    def get_source_stamp(self) -> str:
        return self._key

    def get_disambiguator(self) -> str:
        return str(self._line)


class _CacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CacheImpl

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first load all that it needs to compile, which takes longer than importing it.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except (OSError, EOFError, pickle.UnpicklingError):
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):  # With a full disk we lose only time.
            self._save_overload(signature, result)
