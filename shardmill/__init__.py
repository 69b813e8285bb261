"""Turn text corpora into token shards, and read them. These are the public names."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from pathlib import Path as _Path
from typing import TYPE_CHECKING

for _package, _module in {"prep": "recipe.py", "ray_jobs": "cli.py"}.items():
    _spec = _find_spec(_package)
    if _spec and _spec.origin and not _Path(_spec.origin).with_name(_module).exists():
        raise ImportError(
            f"{_spec.origin} hides shardmill's own package `{_package}`. "
            "Rename it, or run Python in another folder."
        )

from prep.version import VERSION as _VERSION  # noqa: E402

__version__ = _VERSION
__all__ = [
    "Drop",
    "Transform",
    "UserError",
    "Windows",
    "__version__",
    "batch",
    "mask",
    "open",
    "open_shard",
    "plan",
    "prepare",
    "verify",
]

_HOMES = {
    **dict.fromkeys(("UserError", "Windows", "open", "open_shard"), "prep"),
    **dict.fromkeys(("Drop", "Transform"), "prep.transforms"),
    **dict.fromkeys(("plan", "prepare", "verify"), "ray_jobs.api"),
}

if TYPE_CHECKING:
    from prep import UserError, Windows, open, open_shard
    from prep.transforms import Drop, Transform
    from ray_jobs.api import plan, prepare, verify
    from shardmill import batch, mask
else:  # Hidden from type checkers, so that they report a misspelled name.

    def __getattr__(name: str) -> object:
        # On first use, since NumPy, Arrow and torch are slow to import.
        if name in ("batch", "mask"):
            return _import_module(f"shardmill.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
        return getattr(_import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        # `help` and completion fetch every name that is listed here, and `Windows` raises without torch.
        return [name for name in __all__ if name != "Windows" or _find_spec("torch")]
