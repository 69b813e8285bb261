"""The user's own code. The text of its modules identifies the job, and travels to every worker.

A module is the user's own if it is outside Python's library and the installed packages, or if it is in the
same package as the function. Its `import` statements are followed wherever they stand.
"""

import ast
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import psutil

from prep.errors import UserError
from prep.fingerprint import fingerprint
from prep.recipe import CodeHash

OUR_PACKAGES = ("prep", "ray_jobs", "shardmill")


@dataclass(frozen=True)
class ModuleText:
    name: str
    text: str = field(repr=False)
    file: str | None
    """None for a package that is only a folder, without `__init__.py`."""
    is_package: bool


@dataclass(frozen=True)
class UserCode:
    """A function or a class in the user's module."""

    module: str
    name: str
    modules: tuple[ModuleText, ...]
    """That module, unless it is compiled, and the user's own modules that it imports."""
    folder: str
    """The user's working directory."""
    key: str
    """The config key that names it."""

    @classmethod
    def find(cls, path: str, key: str, noun: str) -> "UserCode":
        """`path` is `package.module:name`, or the same with a dot. `noun` says what it should name."""
        module, _, name = path.rpartition(":" if ":" in path else ".")
        if module == "__main__":
            raise UserError(
                f"{key}: {path} is in the running script or notebook, which workers cannot import and whose "
                f"edits cannot be seen. Move it to a module, or give source.transforms the {noun} itself."
            )
        folder = str(Path.cwd())
        _search_in(folder)
        searched = sys.path.copy()
        _text_importer().forget_deleted_files()
        try:
            code = cls(module, name, _own_modules(module), folder, key)
            is_callable = callable(code._import())
            if sys.path != searched:  # A module has added a folder, and may import more from there.
                code = replace(code, modules=_own_modules(module))
        except SystemExit:
            raise UserError(
                f"{key}: importing {module} runs it as a script, which exits. "
                'Put that code under `if __name__ == "__main__":`.'
            ) from None
        except Exception as error:
            remedy = f"Write module:{noun}, for a module that is installed or is in the working directory."
            if hidden := _hidden_file(module):
                remedy = f"Another module has the same name as your {hidden}, so rename that file."
            raise UserError(
                f"{key}: {path} cannot be loaded: {type(error).__name__}: {error}. {remedy}"
            ) from None
        if not is_callable:
            raise UserError(f"{key}: {path} is not a {noun}. Write module:{noun}.")
        return code

    @property
    def hash(self) -> CodeHash:
        """Changes when the module is edited, so that parts made by the old code are not used again."""
        text = next((each.text for each in self.modules if each.name == self.module), None)
        return CodeHash(fingerprint(self.module, self.name, text))

    @property
    def imports_hash(self) -> CodeHash | None:
        texts = [(each.name, each.text) for each in self.modules if each.name != self.module and each.text]
        return CodeHash(fingerprint(texts)) if texts else None

    def load(self) -> Any:
        try:
            _search_in(self.folder)
            return self._import()
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"{self.key}: a worker cannot load it: {error}. Install that on every node."
            ) from None

    def _import(self) -> Any:
        _text_importer().serve(self.modules)
        return reduce(getattr, self.name.split("."), importlib.import_module(self.module))


def is_own_module(name: str, first: str) -> bool:
    """Whether a module is the user's own, if the module `first` is. It need not have been imported."""
    if name == "__main__":
        return True
    if module := sys.modules.get(name):
        spec = getattr(module, "__spec__", None)
        if not spec:  # Made at run time, as a notebook's are. Compiled modules make their submodules so.
            return "." not in name and name not in sys.stdlib_module_names
    elif not (spec := _find_spec(name)):
        return False
    has_text = spec.origin.endswith(".py") if spec.origin else bool(spec.submodule_search_locations)
    return has_text and _is_own(spec, first)


def _search_in(folder: str) -> None:
    # Last on the path, so that a user's tokenize.py or prep.py hides nothing.
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def _hidden_file(module: str) -> Path | None:
    """Return the file of this name in the working directory, if Python imports something else."""
    spec = _find_spec(top := module.partition(".")[0])
    file = Path(f"{top}.py")
    return file if spec and file.is_file() and Path(spec.origin or "").resolve() != file.resolve() else None


def _own_modules(first: str) -> tuple[ModuleText, ...]:
    """Read a module and the user's modules that it imports, directly or not. None of them is run."""
    found: dict[str, ModuleText] = {}
    waiting, seen = [first], set[str]()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if not (spec := _find_spec(name)) or not (module := _read(spec)):
            continue
        if _is_own(spec, first):
            waiting += [name.rpartition(".")[0], *_imports_of(module)]
        elif name != first:
            continue
        found[name] = module
    return tuple(found[name] for name in sorted(found))


def _find_spec(name: str) -> ModuleSpec | None:
    """Find a module on the disk as it is now. Unlike `importlib.util.find_spec`, this imports no parent."""
    parent, path = name.rpartition(".")[0], None
    if parent and not ((above := _find_spec(parent)) and (path := above.submodule_search_locations)):
        return None
    if parent:  # A folder without `__init__.py` is found by its last name, since its parent is not imported.
        spec = PathFinder.find_spec(name.rpartition(".")[2], list(path or ()))
        return spec and _renamed(spec, name)
    finders = [finder for finder in sys.meta_path if not isinstance(finder, _TextImporter)]
    return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None) if name else None


def _renamed(spec: ModuleSpec, name: str) -> ModuleSpec:
    renamed = ModuleSpec(name, None, origin=spec.origin)
    if spec.submodule_search_locations is not None:
        renamed.submodule_search_locations = list(spec.submodule_search_locations)
    return renamed


def _read(spec: ModuleSpec) -> ModuleText | None:
    is_package = spec.submodule_search_locations is not None
    if not spec.origin:
        return ModuleText(spec.name, "", None, is_package)
    if not spec.origin.endswith(".py") or not Path(spec.origin).is_file():  # Built in, compiled or zipped.
        return None
    text = importlib.util.decode_source(Path(spec.origin).read_bytes())
    return ModuleText(
        spec.name, text if text.endswith("\n") or not text else f"{text}\n", spec.origin, is_package
    )


def _is_own(spec: ModuleSpec, first: str) -> bool:
    top = spec.name.partition(".")[0]
    if top in OUR_PACKAGES or top in sys.stdlib_module_names:
        return False
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    # By name, since a layered environment, or a cluster's modules, add such folders to the path.
    is_installed = {"site-packages", "dist-packages"} & {*place.parts}
    is_in_python = place.is_relative_to(sysconfig.get_path("stdlib"))
    return top == first.partition(".")[0] or not (is_installed or is_in_python)


@lru_cache(maxsize=256)
def _imports_of(module: ModuleText) -> tuple[str, ...]:
    """Cached, since each transform of each source reads its modules again."""
    return tuple(_find_imports(module))


def _find_imports(module: ModuleText) -> Iterator[str]:
    package = module.name if module.is_package else module.name.rpartition(".")[0]
    try:
        tree = ast.parse(module.text)
    except SyntaxError:  # It may never be imported. If it is, Python reports the error.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import outside a package.
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif module.is_package and isinstance(node, ast.Constant) and str(node.value).isidentifier():
            yield f"{package}.{node.value!s}"  # `__all__` or a lazy `__getattr__` may load this submodule.


class _TextLoader(SourceFileLoader):
    """Runs the job's text of a module. Like Python's own loader, it also reads the data files beside it."""

    def __init__(self, module: ModuleText, file: str | None) -> None:
        super().__init__(module.name, file or module.name)
        self.text = module.text

    def get_source(self, fullname: str) -> str:
        return self.text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


class _TextImporter:
    """Imports the user's modules from the job's text, and never from a node's own, perhaps older, copy."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleText] = {}

    def serve(self, modules: Sequence[ModuleText]) -> None:
        # If a user's prep.py is named, our package is found instead. It must never be imported a second time.
        modules = [each for each in modules if each.name.partition(".")[0] not in OUR_PACKAGES]
        if any(map(self._is_stale, modules)):  # Then all go, since the others may refer to the stale one.
            for module in modules:
                sys.modules.pop(module.name, None)
        self._modules |= {module.name: module for module in modules}

    def forget_deleted_files(self) -> None:
        """Only for the driver, which may have run an earlier job. A worker never had the files."""
        if any(module.file and not Path(module.file).exists() for module in self._modules.values()):
            for name in self._modules:
                if isinstance(getattr(sys.modules.get(name), "__loader__", None), _TextLoader):
                    del sys.modules[name]
            self._modules.clear()

    def _is_stale(self, module: ModuleText) -> bool:
        if not (spec := getattr(sys.modules.get(module.name), "__spec__", None)):
            return False
        if isinstance(spec.loader, _TextLoader):
            return spec.loader.text != module.text
        on_disk = _read(spec)
        return on_disk is None or on_disk.text != module.text or _may_be_edited(on_disk)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not (module := self._modules.get(name)):
            return None
        # A node's own copy shows where the module's data files and compiled neighbours are.
        local = PathFinder.find_spec(name, path)
        if local and not local.origin and not module.file:
            return local
        file = (local and local.origin) or module.file
        spec = ModuleSpec(name, _TextLoader(module, file), origin=file, is_package=module.is_package)
        if file:
            spec.has_location = True
            spec.submodule_search_locations = [str(Path(file).parent)] if module.is_package else None
        return spec


def _may_be_edited(module: ModuleText) -> bool:
    """Python keeps no text of what it has imported, and a notebook may have imported an older version."""
    started = psutil.Process().create_time() - 1  # The system gives it only to a second.
    return module.file is not None and Path(module.file).stat().st_ctime > started


@cache
def _text_importer() -> _TextImporter:
    sys.meta_path.insert(0, importer := _TextImporter())
    return importer
