"""Runs Hydra, with its own flags, only to get the configs that it composes."""

import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from prep.errors import UserError, did_you_mean
from prep.recipe import STATED_KEYS, Execution, Recipe, Stated
from prep.schema import MIXTURE, build, listed_transforms
from ray_jobs.config import CONF, WHERE_RECIPES_ARE
from ray_jobs.config.overrides import choice_of_recipe, for_hydra, warn_of_replaced_values

FULL_ERROR = "HYDRA_FULL_ERROR"
"""With this set, Hydra raises its errors. Otherwise it prints them and exits with 1."""
_SETS_THE_TOKENIZER = re.compile(r"\+*tokenizer\.(\w+)=")
_CHANGES_A_TRANSFORM = re.compile(rf"[+~]*((?:source|{MIXTURE}\.[^.]+)\.transforms)(?:\.\D|=\{{.*:)")

OmegaConf.register_new_resolver("first_set", lambda *values: next((v for v in values if v is not None), None))
OmegaConf.register_new_resolver("python_library", lambda: sysconfig.get_path("stdlib"))


@dataclass(frozen=True)
class Settings:
    recipe: Recipe
    execution: Execution


def compose(arguments: Sequence[str]) -> list[Settings]:
    """Return the settings of each job: several with `--multirun`, all checked before the first one runs."""
    warn_of_replaced_values(arguments)
    arguments = [*_recipes_lists(arguments), *arguments]
    stated = [match[1] for each in arguments if (match := _SETS_THE_TOKENIZER.match(each))]
    jobs = [settings_from(name, noting(stated, values)) for name, values in run_hydra(for_hydra(arguments))]
    if len({job.execution.output_uri for job in jobs}) < len(jobs):
        raise UserError(
            "The jobs of a --multirun need outputs of their own, such as output.uri='out/${hydra:job.num}'."
        )
    return jobs


def _recipes_lists(arguments: Sequence[str]) -> list[str]:
    """Hydra cannot change a list's entry by name. So repeat the recipe's list as an override, which can."""
    keys = {match[1] for each in arguments if (match := _CHANGES_A_TRANSFORM.match(each))}
    choice = choice_of_recipe(for_hydra(arguments))
    if not keys or not any(each.startswith("-") for each in choice):  # No built-in recipe has such a list.
        return []
    configs: list[DictConfig] = []
    overrides = []
    with explaining():
        _call_as_main(configs.append, choice)
        for key in sorted(keys):
            found = [OmegaConf.select(config, key) for config in configs]
            if any(isinstance(each, ListConfig) for each in found):
                if any(each != found[0] for each in found):
                    raise UserError(f"These recipes list different {key}. Write each list as a mapping.")
                kinds = listed_transforms(key, found[0]).values()
                overrides.append(f"{key}=[{','.join(map(str, kinds))}]")
    return overrides


def run_hydra(arguments: list[str]) -> list[tuple[str, Any]]:
    """Return the recipe's name and the config, as nested dicts, of each job."""
    composed: list[tuple[str, Any]] = []
    errors: list[Exception] = []

    def collect(config: DictConfig) -> None:
        runtime = HydraConfig.get().runtime
        name = runtime.choices["recipe"]
        try:
            folders = [Path(each.path) for each in runtime.config_sources if each.schema == "file"]
            stated = [
                key for file in _recipe_file(name, folders) for key in tokenizer_keys(OmegaConf.load(file))
            ]
            values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            composed.append((name, noting(stated, values)))
        except (OmegaConfBaseException, UserError) as error:
            errors.append(error)  # If it were raised here, Hydra would print a line of its own.

    with explaining():
        _call_as_main(collect, arguments)
        if errors:
            raise errors[0]
    return composed


def tokenizer_keys(config: Any) -> list[str]:
    return list(group) if isinstance(group := config.get("tokenizer"), Mapping) else []


def noting(stated: Iterable[str], values: Any) -> Any:
    """Mark these keys of `tokenizer` as the user's own."""
    group = values.get("tokenizer")
    if not isinstance(group, dict):
        return values
    keys = (key for key in stated if key in STATED_KEYS and isinstance(group.get(key), str))
    return values | {"tokenizer": group | {key: Stated(group[key]) for key in keys}}


def _recipe_file(name: str, folders: Sequence[Path]) -> list[Path]:
    """Hydra takes the first file of a name, which is ours, and would silently ignore the user's."""
    files = [file for folder in folders if (file := folder / "recipe" / f"{name}.yaml").is_file()]
    if hidden := next((file for file in files if not file.samefile(files[0])), None):
        raise UserError(f"{hidden} has the name of one of shardmill's own recipes. Rename it.")
    return files[:1]


def _call_as_main(task: Callable[[DictConfig], None], arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as unused:
        argv, full_error = sys.argv, os.environ.get(FULL_ERROR, "0")
        sys.argv = ["shardmill", *arguments, f"hydra.run.dir='{unused}'", f"hydra.sweep.dir='{unused}'"]
        os.environ[FULL_ERROR] = "1"
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(task)()
        finally:
            sys.argv, os.environ[FULL_ERROR] = argv, full_error


def settings_from(name: str, values: dict[str, Any]) -> Settings:
    if "recipe" in values:
        raise UserError(
            f"The recipe {name} must begin with the line `# @package _global_`, and no byte-order mark."
        )
    if isinstance(output := values.get("output"), dict) and output.get("uri") is None:
        output["uri"] = str(Path("out", name))
    recipe, execution = build(values)
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        places = {
            "output.uri": execution.output_uri,
            "scratch.uri": execution.scratch_uri,
            "scores.uri": execution.scores_uri,
        }
        for key, uri in places.items():
            if uri and "://" not in uri and not Path(uri).expanduser().is_absolute():
                raise UserError(
                    f"{uri} would be in a Ray job's own folder, which is temporary. "
                    f"Set {key} to storage that all nodes share."
                )
    if execution.dated:
        today = datetime.now(UTC).date()
        execution = replace(execution, output_uri=f"{execution.output_uri.rstrip('/')}/{today}")
    return Settings(recipe, execution)


@contextmanager
def explaining() -> Iterator[None]:
    """Turn what goes wrong in reading a recipe into a `UserError`."""
    try:
        yield
    except RecursionError:
        raise UserError(
            "The recipe's `defaults` lead back to the recipe itself. Remove that entry."
        ) from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from None


def _explain(error: Exception) -> str:
    if isinstance(error, MissingMandatoryValue):
        return f"This recipe needs {error.full_key}. Add {error.full_key}=... to the command."
    if isinstance(error, MissingConfigException) and error.options:
        name = str(error.missing_cfg_file).removeprefix("recipe/")
        remedy = did_you_mean(name, error.options) or f" {WHERE_RECIPES_ARE}"
        return f"There is no recipe {name}, only {', '.join(error.options)}.{remedy}"
    if str(error).startswith("Additional config directory"):
        return f"{error}. {WHERE_RECIPES_ARE}"
    if isinstance(error, UnicodeDecodeError):
        return f"The recipe's file is not UTF-8: {error}. Save it as UTF-8."
    if re.search("Cannot merge (Dict|List)Config with", str(error)):
        return (
            "A key is a list in one place and a mapping in another, and the two cannot be merged. To change "
            "another recipe's transforms, write both as mappings, as in {pii: {}, language: null}."
        )
    if isinstance(error, OverrideParseException):
        override = error.override.lstrip("+")
        names = " The names in a mapping take no quotes, as in {name:4}." if "={" in override else ""
        return f"{override} cannot be read. Check its brackets and quotes.{names}"
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key or 'The config'}: {str(error).splitlines()[0]}"
    return " ".join(str(error).split("\n\n")[0].split())
