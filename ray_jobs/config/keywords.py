"""From the arguments of `shardmill.prepare` to a job's settings.

Hydra is not run here: it keeps global state, and the caller may be a Hydra program itself. OmegaConf only
fills in the recipe's interpolations. The caller's values are then laid over the result as they are.
"""

import os
import re
from collections.abc import Iterator, Mapping, MutableSequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from prep.errors import UserError, did_you_mean
from prep.schema import MIXTURE, key_types, listed_transforms
from ray_jobs.config import CONF, recipes
from ray_jobs.config.compose import Settings, explaining, noting, settings_from, tokenizer_keys
from ray_jobs.config.overrides import KEYS_OF_A_PLACE

Config = dict[str, Any]
_IN_A_MIXTURE = re.compile(rf"^{MIXTURE}\.[^.]+\.")
_AROUND_A_RECIPES_NAME = re.compile(r"^/recipe/|\.yaml$|@_(global|here)_$")


def compose_keywords(
    recipe: str | os.PathLike[str], keys: Mapping[str, Any]
) -> tuple[Settings, dict[str | None, object]]:
    """Also return each `data`, by the name of its source. Such a source has no path yet."""
    given: Config = _as_config(keys)
    data = {
        name: found for name, source in _sources(given) if (found := _take_data(name, source)) is not None
    }
    file = _find(recipe)
    with explaining():
        defaults = _load(CONF / "config.yaml")
        del defaults["defaults"], defaults["hydra"]
        layers = list(_layers(file))
        from_files = OmegaConf.to_container(OmegaConf.merge(defaults, *layers))
        unresolved = OmegaConf.create(_merged(from_files, _only_literals(given)))
        resolved: Any = OmegaConf.to_container(unresolved, resolve=True, throw_on_missing=True)
    stated = [key for each in (*layers, given) for key in tokenizer_keys(each)]
    return settings_from(file.stem, noting(stated, _merged(resolved, given))), data


def _find(recipe: str | os.PathLike[str]) -> Path:
    if not isinstance(recipe, str | os.PathLike):
        raise UserError("The first argument is a recipe. Give the input as source={'data': ...} or a path.")
    if recipe in (names := recipes()):
        return CONF / "recipe" / f"{recipe}.yaml"
    if (file := Path(recipe).expanduser()).suffix in (".yaml", ".yml") and file.is_file():
        return file
    raise UserError(
        f"{recipe} is neither a YAML file nor one of the recipes {', '.join(names)}."
        + (did_you_mean(str(recipe), names) or " For input, write source={'path': ...}.")
    )


def _layers(file: Path) -> Iterator[Config]:
    """Yield the file's keys and those of the recipes that its `defaults` list names, in Hydra's order."""
    own = _load(file)
    own.pop("hydra", None)
    names = own.pop("defaults", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{file}: from Python, `defaults` can only list recipes, as in [speedrun, _self_].")
    for name in names if "_self_" in names else [*names, "_self_"]:
        if name == "_self_":
            yield own
            continue
        relative = f"{_AROUND_A_RECIPES_NAME.sub('', name)}.yaml"
        found = [path for folder in (CONF / "recipe", file.parent) if (path := folder / relative).is_file()]
        if not found:
            raise UserError(
                f"{file}: `defaults` lists {name}, which is neither a built-in recipe nor a file beside it."
            )
        yield from _layers(found[0])


def _load(file: Path) -> Config:
    if not isinstance(config := OmegaConf.to_container(OmegaConf.load(file)), dict):
        raise UserError(f"{file} is not a recipe: it must hold a mapping of keys.")
    return {str(name): value for name, value in config.items()}


def _as_config(value: Any, key: str = "") -> Any:
    """Copy containers as plain ones, and paths as text. Data and the user's code stay as they are."""
    steps = key.split(".")[1:]
    if callable(value) or steps == ["source", "data"] or (steps[:1], steps[2:]) == ([MIXTURE], ["data"]):
        return value
    if isinstance(value, Mapping):
        return {name: _as_config(value[name], f"{key}.{str(name).replace('.', '_')}") for name in value}
    if isinstance(value, MutableSequence) or type(value) is tuple:
        return (tuple if type(value) is tuple else list)(_as_config(item, key) for item in value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _sources(given: Config) -> list[tuple[str | None, Config]]:
    mixture = given[MIXTURE] if isinstance(given.get(MIXTURE), dict) else {}
    named = [(None, given.get("source")), *((str(name), mixture[name]) for name in mixture)]
    return [(name, source) for name, source in named if isinstance(source, dict)]


def _take_data(name: str | None, source: Config) -> object:
    """As on the command line, naming an input also clears the recipe's own."""
    places = [key for key in ("data", "path", "dataset") if source.get(key) is not None]
    if places[1:]:
        group = f"{MIXTURE}.{name}" if name else "source"
        raise UserError(f"{group}.{places[0]} and {group}.{places[1]} are both given. Choose one.")
    for key in KEYS_OF_A_PLACE if places else ():
        source.setdefault(key, None)
    return source.pop("data", None)


def _only_literals(value: Any) -> Any:
    """Keep what an interpolation may refer to, and blank out what OmegaConf would refuse or change."""
    if isinstance(value, dict):
        return {name: _only_literals(value[name]) for name in value if type(name) in (str, int)}
    if isinstance(value, list):
        return list(map(_only_literals, value))
    if type(value) is str:
        return None if "${" in value or value == "???" else value
    return value if type(value) in (bool, int, float) else None


def _merged(base: Any, changes: Any, key: str = "") -> Any:
    """As on the command line, a mapping adds to the recipe's, and an empty one clears it."""
    if not isinstance(changes, dict):
        return changes
    like_source = _IN_A_MIXTURE.sub("source.", key)
    if like_source == "source.transforms" and isinstance(base, list):
        base = listed_transforms(key, base)
    if not isinstance(base, dict) or (not changes and like_source in key_types()):
        return changes
    return base | {
        name: _merged(base.get(name), changes[name], f"{key}.{name}".lstrip(".")) for name in changes
    }
