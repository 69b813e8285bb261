"""A recipe's groups of settings, back from a manifest."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, TypeVar, get_origin, get_type_hints

Group = TypeVar("Group")


def rebuild(group: type[Group], settings: Mapping[str, Any]) -> Group:
    """Raise `KeyError` for a setting that the manifest lacks."""
    return group(**{name: _value(hint, settings[name]) for name, hint in get_type_hints(group).items()})


def _value(hint: Any, stored: Any) -> Any:
    if isinstance(hint, type) and is_dataclass(hint):
        return rebuild(hint, stored)
    return tuple(stored or ()) if get_origin(hint) is tuple else stored
