"""A shortcut past Hydra for jobs that the tests run in their own process.

Hydra takes four fifths of a tiny job's time, nearly all of it to set itself up and to copy configs. So it
composes each recipe once here, and plain overrides are then written into a copy. Hydra's own parser reads
them. Anything else, such as a flag or an interpolation, still goes to Hydra, as do all the tests of the
config and all commands in a process of their own.
"""

from copy import deepcopy
from functools import cache
from unittest.mock import patch

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ray_jobs.config import compose as composing

with_hydra = composing.run_hydra


def skipping_hydra():
    return patch.object(composing, "run_hydra", _run_quickly)


def settings_of(*arguments):
    with skipping_hydra():
        (settings,) = composing.compose(arguments)
    return settings


def _run_quickly(arguments):
    config = quick_config(arguments)
    return [config] if config else with_hydra(arguments)


def quick_config(arguments):
    """Return the recipe's name and the config, or None if only Hydra can tell."""
    if any(each.startswith(("-", "~", "hydra")) or "${" in each or "???" in each for each in arguments):
        return None
    recipes = tuple(each for each in arguments if each.startswith("recipe="))
    if "recipe=speedrun" in recipes:  # One of its keys follows another.
        return None
    try:
        overrides = [_parse(each) for each in arguments if each not in recipes]
    except HydraException:
        return None
    name, config = deepcopy(_recipe(recipes))
    for override in overrides:
        if override.is_sweep_override():
            return None
        *groups, key = override.key_or_group.split(".")
        group, value = config, deepcopy(override.value())
        for each in groups:
            if "transforms" in groups and group.get(each) is None:  # It is null until it gets an entry.
                group[each] = {}
            if not isinstance(group := group.setdefault(each, {}), dict):
                return None
        if isinstance(value, dict) or (isinstance(group.get(key), dict) and value is not None):
            return None
        group[key] = value
    return name, config


@cache
def _recipe(arguments):
    return with_hydra(list(arguments))[0]


@cache
def _parse(override):
    return OverridesParser.create().parse_override(override)
