"""The library behind shardmill. It imports neither Ray nor Hydra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prep.errors import UserError
    from prep.loader.output import open, open_shard
    from prep.loader.windows import Windows

__all__ = ["UserError", "Windows", "open", "open_shard"]

_HOMES = {
    "UserError": "prep.errors",
    "Windows": "prep.loader.windows",
    "open": "prep.loader.output",
    "open_shard": "prep.loader.output",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `shardmill --help` and a config error do not wait for NumPy and Arrow.
    if name not in _HOMES:
        raise AttributeError(f"module 'prep' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
