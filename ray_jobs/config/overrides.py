"""Translates command-line overrides, as people type them, into Hydra's grammar.

Hydra wants inner quotes around `s3://b/date=2024/x` or `My Données (1).csv`, and reads `2024_01` as a number.
The schema knows which keys take text, so their values are quoted here.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import get_origin

from hydra.core.override_parser.types import Quote, QuotedString

from prep.errors import UserError
from prep.schema import alternatives, key_types, listed_transforms, split_entry, type_of
from ray_jobs.config import recipes

_OVERRIDE = re.compile(r"([+~]*)([^=]+)(?:=(.*))?", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(rf"\s*({_QUOTED}|(?:\$\{{[^}}]*\}}|[^,])+)", re.DOTALL)
_LIST = re.compile(rf"\[((?:{_QUOTED}|[^\]])*)\]", re.DOTALL)
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
_FOLDER_FLAGS = {"--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"}
_FLAGS_WITH_A_VALUE = {"--cfg", "-c", "--package", "-p", "--info", "-i", *_FOLDER_FLAGS}
SWEEP_FLAGS = {"--multirun", "-m"}
_NAMES_A_SOURCE = re.compile(r"(source|mixture\.[^.]+)\.(?:path|dataset)")
_TAKES_A_PATH = re.compile(r"(source|mixture\.[^.]+)\.(val_)?path|output\.uri")
_LISTS_PATHS = re.compile(r"(source|mixture\.[^.]+)\.(path|val_path|exclude)|after")
_LISTS_TRANSFORMS = re.compile(r"\+*((?:source|mixture\.[^.]+)\.transforms)=\[([^][{}]*)\]")
_CHAT_TEMPLATE = ".transforms.chat.template"
"""The schema does not know a transform's options, and Jinja's text is full of Hydra's grammar."""
KEYS_OF_A_PLACE = ("path", "val_path", "dataset", "config")
"""If the command line names a source, all these keys of the recipe's own source are cleared."""
_COMBINING = "To combine recipes, list them under `defaults` in a recipe of your own."

log = logging.getLogger(__name__)


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Return the flags first, since Hydra takes no override after one, and then the overrides."""
    flags: list[str] = []
    overrides: list[str] = []
    for previous, argument in pairwise(["", *arguments]):
        (flags if argument.startswith("-") or previous in _FLAGS_WITH_A_VALUE else overrides).append(argument)
    for flag in flags:
        if (key := flag.lstrip("-").partition("=")[0]) == "recipe" or key in key_types():
            raise UserError(f"{key} is a key, not a flag. Write {key}=VALUE, with no dashes.")
    is_sweep = bool(SWEEP_FLAGS & set(flags))
    given = {key for key, _, value in (each.partition("=") for each in overrides) if value != "null"}
    groups = [match[1] for each in overrides if (match := _NAMES_A_SOURCE.match(each)) and match[0] in given]
    for group in groups:
        if {f"{group}.path", f"{group}.dataset"} <= given:
            raise UserError(f"{group}.path and {group}.dataset are both given. Choose one.")
    cleared = [key for group in groups for name in KEYS_OF_A_PLACE if (key := f"{group}.{name}") not in given]
    overrides = [each for override in overrides for each in _without_list_of_transforms(override)]
    return [
        *flags,
        *(_translate(each, is_sweep) for each in (*overrides, *(f"{key}=null" for key in cleared))),
    ]


def warn_of_replaced_values(arguments: Sequence[str]) -> None:
    """Hydra takes the last, where a user may well expect both."""
    chosen = [each for each in arguments if each.startswith("recipe=")]
    if len(set(chosen)) > 1:
        log.warning("A job has one recipe, so only %s applies. %s", chosen[-1], _COMBINING)
    values = defaultdict(set)
    for key, _, value in (each.partition("=") for each in arguments):
        if _LISTS_PATHS.fullmatch(key) and value != "null":
            values[key].add(value)
    for key in values:
        if len(values[key]) > 1:
            log.warning("Only the last %s applies. To name several paths, write '%s=[A,B]'.", key, key)


def split_off_names(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the arguments that are neither overrides nor flags, and then the others."""
    names: list[str] = []
    others: list[str] = []
    for previous, argument in pairwise(["", *arguments]):
        key, equals, _ = argument.partition("=")
        is_path = "/" in key and not key.startswith(("mixture.", "source.", "hydra"))  # As in runs/size=32k.
        is_flag = argument.startswith("-") or previous in _FLAGS_WITH_A_VALUE
        is_deletion = argument.startswith("~") and "/" not in key
        (others if (equals and not is_path) or is_flag or is_deletion else names).append(argument)
    return names, others


def choice_of_recipe(arguments: Sequence[str]) -> list[str]:
    """Return only the arguments that say which recipe to read, and where it is."""
    return [
        argument
        for previous, argument in pairwise(["", *arguments])
        if previous in _FOLDER_FLAGS or argument.partition("=")[0] in {"recipe", *_FOLDER_FLAGS, *SWEEP_FLAGS}
    ]


def _without_list_of_transforms(override: str) -> list[str]:
    """Write the list as the mapping that it stands for, so that later overrides can set its options."""
    if not (match := _LISTS_TRANSFORMS.fullmatch(override)):
        return [override]
    kinds = [item.strip().strip("'\"") for item in _ITEM.findall(match[2])]
    entries = listed_transforms(key := match[1], kinds)
    return [f"{key}=null", *(f"{key}.{name}.kind={_text(str(kind))}" for name, kind in entries.items())]


def _translate(override: str, is_sweep: bool) -> str:
    match = _OVERRIDE.fullmatch(override)
    if not match or (match[3] is None and match[1] != "~"):
        raise UserError(f"{override} is not key=value. {_remedy_for_a_bare(override)}")
    sign, key, value = match.groups()
    if key == "recipe" and (sign or value == "null"):
        raise UserError(f"{override} names no recipe. Write recipe=NAME; recipe=text is the plain one.")
    if key == "recipe" and value.startswith("["):
        raise UserError(f"{override} is a list, and a job has one recipe. {_COMBINING}")
    if value == "" and _TAKES_A_PATH.fullmatch(key):  # As from a shell variable that is not set.
        raise UserError(f"{key} is empty. Give it a path; the working directory is {key}=.")
    if key == "recipe" or key.startswith(("hydra.", "hydra/")) or value is None:
        return override
    hints = alternatives(str if key.endswith(_CHAT_TEMPLATE) else type_of(key))
    is_mapping = get_origin(hints[0]) is Mapping
    if (key not in key_types() or is_mapping) and sign != "~":
        sign = "++"  # The recipe's mapping may not have these entries.
    if value == "{}" and key in key_types() and is_mapping:
        value = "null"  # Hydra would merge it into the recipe's mapping, and change nothing.
    elif get_origin(hints[0]) is tuple and _is_list(value):
        lists = _LIST.findall(value) if is_sweep else [value[1:-1]]
        value = ",".join(f"[{','.join(map(_text, _ITEM.findall(items)))}]" for items in lists)
    elif get_origin(hints[0]) is tuple or str in hints or value.startswith("<"):  # A token, in an option.
        items = _ITEM.findall(value) if is_sweep else [value]
        value = ",".join(item if int in hints and item.isdecimal() else _text(item) for item in items)
    elif not is_sweep and _THOUSANDS.fullmatch(value):
        value = value.replace(",", "")
    mapping, name = split_entry(key)
    if re.search("[. ]", name) and sign != "~" and not is_sweep:
        # In a key, Hydra allows no space. It would also nest `a.b`, and so discard an entry named `a`.
        return f"++{mapping}={{{name}:{value}}}"
    return f"{sign}{key}={value}"


def _remedy_for_a_bare(word: str) -> str:
    if word == "recipe" or word in key_types():
        return f"Write {word}=VALUE, with no spaces."
    if word in recipes() and not Path(word).exists():
        return f"For the recipe, write recipe={word}."
    return f"For input, write source.path={word}, or for several paths 'source.path=[A,B]'."


def _is_list(value: str) -> bool:
    return value.startswith("[") and value.endswith("]") and not Path(value[:200]).exists()


def _text(value: str) -> str:
    if value == "null" or re.fullmatch(_QUOTED, value, re.DOTALL):
        return value
    return QuotedString(value, Quote.single).with_quotes()
