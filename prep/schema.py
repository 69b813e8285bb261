"""Builds a `Recipe` and an `Execution` from nested dicts, and checks each value against its annotation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from decimal import Decimal
from functools import cache, partial
from itertools import chain, count
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from prep.errors import UserError, did_you_mean
from prep.recipe import (
    CodeHash,
    Count,
    Execution,
    Fraction,
    Label,
    MixtureComponent,
    Recipe,
    Source,
    TransformSettings,
)

_NUMBER = re.compile(r"([+-]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) ?([a-z]*)", re.IGNORECASE | re.ASCII)
_UNITS = {
    "": 1,
    "b": 10**9,
    **{letter + end: 1000**power for power, letter in enumerate("kmgt", 1) for end in ("", "b")},
    **{f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)},
}
_LARGEST = 2**62
MIXTURE = "mixture"
_COMPONENT_DEFAULTS = {"weight": None, "max_passes": 1, "val_tokens": None}
_MAIN_NAMES = ("path", "uri", "name", "mode", "kind", "enabled")
_WORDS_FOR_A_URI = ("path", "dir", "directory", "folder", "url")
_DESCRIPTIONS: dict[object, str] = {
    Count: "a whole number above 0, such as 4096, 3.2e9, 100M or 100MiB",
    Fraction: "a number from 0 to 1",
    int: "a whole number, 0 or more",
    float: "a number",
    bool: "true or false",
    str: "text (in a YAML file, put it in quotes)",
    Label: "text or a number",
    NoneType: "null",
}


class _WrongTypeError(Exception):
    """A value is not of the type that was tried."""


@cache
def key_types() -> dict[str, Any]:
    """Return the type of every key, by its dotted name."""
    return dict(_leaves(Recipe, "")) | dict(_execution_keys().values())


@cache
def _component_types() -> dict[str, Any]:
    return {name: get_type_hints(MixtureComponent)[name] for name in _COMPONENT_DEFAULTS}


def split_entry(key: str) -> tuple[str, str]:
    """Split `source.filter.min.meta.score` into the mapping's key and the entry's name, if it has one."""
    for known, hint in _keys_beside(key).items():
        if key.startswith(f"{known}.") and get_origin(hint) is Mapping:
            return known, key.removeprefix(f"{known}.")
    return key, ""


def _keys_beside(key: str) -> dict[str, Any]:
    """Return the type of every key, or of every key of the mixture's source that this key is in."""
    component = re.match(rf"{MIXTURE}\.[^.]+\.", key)
    return _keys_of_component(component[0]) if component else key_types()


@cache
def _keys_of_component(prefix: str) -> dict[str, Any]:
    return dict(_leaves(Source, prefix)) | {prefix + name: hint for name, hint in _component_types().items()}


def type_of(key: str) -> Any:
    """Return the type of a key, of a group, or of an entry in a key that is a mapping."""
    if re.fullmatch(rf"{MIXTURE}(\.[^.]+)?|(source|{MIXTURE}\.[^.]+)\.transforms(\..+)?", key):
        return Mapping[str, Any]
    keys = _keys_beside(key)
    for known, hint in keys.items():
        if key == known:
            return hint
        if known.startswith(f"{key}."):
            return Mapping[str, Any]
        if key.startswith(f"{known}.") and get_origin(hint) is Mapping:
            return get_args(hint)[1]
    raise UserError(f"{key} is not a key.{_suggestion(key)} `shardmill prepare --cfg job` lists them all.")


def _suggestion(unknown: str) -> str:
    keys = _keys_beside(unknown)
    group, _, name = unknown.rpartition(".")
    if name in _WORDS_FOR_A_URI and f"{group}.uri" in keys:
        return f" Did you mean {group}.uri?"
    ends_alike = [known for known in keys if known.endswith(f".{name}")]
    return (
        did_you_mean(unknown, keys, cutoff=0.8)
        or did_you_mean(unknown, ends_alike, cutoff=0)
        or did_you_mean(unknown, [*keys, "recipe"])
    )


def _main_key(group: str) -> str:
    """Return the key that someone who gives the whole group a value most likely means."""
    keys = [key for key in _keys_beside(group) if key.startswith(f"{group}.")]
    return next((key for name in _MAIN_NAMES if (key := f"{group}.{name}") in keys), keys[0])


def build(config: Mapping[str, Any]) -> tuple[Recipe, Execution]:
    """A key that the config leaves out gets its default."""
    given = dict(_flatten(config, ""))
    mixture = _named(MIXTURE, given.pop(MIXTURE, None))
    values = {key: _convert(key, given[key], hint) for key, hint in key_types().items() if key in given}
    values[MIXTURE] = tuple(_component(name, mixture[name], given) for name in mixture)
    execution = {name: values[key] for name, (key, _) in _execution_keys().items() if key in values}
    return _assemble(Recipe, "", values), Execution(**execution)


def _named(key: str, entries: object) -> dict[str, Any]:
    """An entry set to null is removed: that is how a command line undoes a recipe's."""
    if not isinstance(entries, Mapping | None):
        raise UserError(f"{key}={entries} is not valid: it takes {_describe(Mapping)}.")
    return {str(name): entry for name, entry in (entries or {}).items() if entry is not None}


def _component(name: str, entry: object, shared: Mapping[str, Any]) -> MixtureComponent:
    """A source of a mixture takes its own few keys, and those of `source`, which are its defaults."""
    prefix = f"{MIXTURE}.{name}"
    given = _COMPONENT_DEFAULTS | (dict(entry) if isinstance(entry, Mapping) else _named(prefix, entry))
    own = {key: _convert(f"{prefix}.{key}", given.pop(key), hint) for key, hint in _component_types().items()}
    values = {key.replace("source", prefix, 1): shared[key] for key in shared if key.startswith("source.")}
    _refuse_removing_shared(f"{prefix}.transforms", given.get("transforms"), shared.get("source.transforms"))
    values |= _flatten(given, f"{prefix}.")
    source = {
        key: _convert(key, values[key], hint) for key, hint in _leaves(Source, f"{prefix}.") if key in values
    }
    return MixtureComponent(name, source=_assemble(Source, f"{prefix}.", source), **own)


def _refuse_removing_shared(key: str, own: object, shared: object) -> None:
    """A source's transforms replace the shared ones. So removing one would silently remove the others too."""
    if shared and own and isinstance(own, Mapping) and all(entry is None for entry in own.values()):
        raise UserError(
            f"{key}.{next(iter(own))}=null would leave this source with none of source.transforms, since its "
            f"own replace them all. List those that it keeps, as in {key}=[NAME], or write {key}=[] for none."
        )


def _transform(key: str, name: str, entry: object) -> TransformSettings:
    """An entry is its options, or only its kind."""
    options = dict(entry) if isinstance(entry, Mapping) else {"kind": entry}  # An option may be null.
    kind = options.pop("kind", None)
    if not (isinstance(kind, str | None) or callable(kind) or hasattr(kind, "load")):
        raise UserError(f"{key}={kind} is not valid: it takes module:name, a function or a Transform.")
    return TransformSettings(name, name if kind is None else kind, options)


def name_of(kind: object) -> str:
    """Return the last word of `module:name`, or the name of a function, a class or an instance's class."""
    if isinstance(kind, str):
        return re.split("[:.]", kind)[-1]
    if isinstance(kind, partial):
        return name_of(kind.func)
    return str(getattr(kind, "__name__", type(kind).__name__)).strip("<>")


def listed_transforms(key: str, kinds: Sequence[object]) -> dict[str, object]:
    """Return the entries that a list of kinds stands for."""
    entries: dict[str, object] = {}
    for kind in kinds:
        if isinstance(kind, Mapping | None):
            raise UserError(
                f"{key}: a list holds only names. To give options, write {{name: {{option: 1}}}}."
            )
        if (name := name_of(kind)) in entries and isinstance(kind, str):
            raise UserError(
                f"{key} lists {name} twice. Give each its own name, as in {{name: {{kind: ...}}}}."
            )
        # Two lambdas, or two instances of a class, cannot help sharing a name.
        names = chain([name], (f"{name}_{number}" for number in count(2)))
        entries[next(each for each in names if each not in entries)] = kind
    return entries


def build_options(group: Any, options: Mapping[str, Any], prefix: str, values: Mapping[str, Any]) -> Any:
    """Build a transform, whose fields are its keys. Their types are checked as those of any other key are.

    `values` are the fields of an instance, which options may replace. They need no check.
    """
    hints, declared = get_type_hints(group) if options else {}, [each for each in fields(group) if each.init]
    names = [each.name for each in declared]
    for name in options:
        if name not in names:
            remedy = did_you_mean(name, names) or f" It takes {', '.join(names) or 'none'}."
            raise UserError(f"{prefix}.{name} is not an option of this transform.{remedy}")
    for each in declared:
        if (
            each.name not in {*options, *values}
            and each.default is MISSING
            and each.default_factory is MISSING
        ):
            raise UserError(f"{prefix} needs the option {each.name}. Set {prefix}.{each.name}.")
    converted = {name: _convert(f"{prefix}.{name}", options[name], hints[name]) for name in options}
    return group(**{**values, **converted})


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _execution_keys() -> dict[str, tuple[str, Any]]:
    hints = get_type_hints(Execution, include_extras=True)
    return {name: (get_args(hint)[1], get_args(hint)[0]) for name, hint in hints.items()}


def _leaves(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, hint in get_type_hints(group).items():
        if is_dataclass(hint):
            yield from _leaves(hint, f"{prefix}{name}.")
        elif CodeHash not in alternatives(hint):
            yield prefix + name, hint


def _assemble(group: Any, prefix: str, values: Mapping[str, Any]) -> Any:
    arguments = {}
    for name, hint in get_type_hints(group).items():
        if is_dataclass(hint):
            arguments[name] = _assemble(hint, f"{prefix}{name}.", values)
        elif prefix + name in values:
            arguments[name] = values[prefix + name]
    return group(**arguments)


def _flatten(group: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in group.items():
        key = f"{prefix}{name}"
        if "." in str(name):  # Hydra would keep it beside the real key, and it would override that.
            raise UserError(f"In a YAML file, write {key} as nested keys: each part of the name is a level.")
        if key in _keys_beside(key):
            yield key, value
        elif type_of(key) and isinstance(value, Mapping):
            yield from _flatten(value, f"{key}.")
        else:
            raise UserError(
                f"{key} is a group of keys, and takes no value of its own. Set one of its keys, "
                f"such as {_main_key(key)}."
            )


def _convert(key: str, value: object, hint: Any) -> Any:
    if isinstance(value, str) and str in alternatives(hint):  # A token's text may look like a number.
        return value
    for alternative in alternatives(hint):
        try:
            return _convert_to(key, value, alternative)
        except _WrongTypeError:
            continue
    choices = [
        choice for each in alternatives(hint) if get_origin(each) is Literal for choice in get_args(each)
    ]
    wanted = " or ".join(map(_describe, alternatives(hint)))
    shown = "null" if value is None else value
    raise UserError(
        f"{key}={shown} is not valid: it takes {wanted}.{did_you_mean(str(value), map(str, choices))}"
    )


def _convert_to(key: str, value: object, hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if TransformSettings in arguments:
        if not isinstance(value, Mapping | list | tuple | None):
            raise UserError(f"{key} takes a list or a mapping, even for one transform. Put it in brackets.")
        value = listed_transforms(key, value) if isinstance(value, list | tuple) else value
        return tuple(_transform(f"{key}.{name}", name, entry) for name, entry in _named(key, value).items())
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return origin(_convert(key, item, arguments[0]) for item in items)
    if origin is Mapping and isinstance(value, Mapping | None):
        is_flat = get_origin(arguments[1]) is not Mapping
        entries = _named(key, dict(_dotted(value)) if value and is_flat else value)
        return {name: _convert(f"{key}.{name}", entries[name], arguments[1]) for name in sorted(entries)}
    if hint in (Count, Fraction, float, int):
        return _number(value, hint)
    if hint is Label and isinstance(value, str | int | float):
        return str(value).lower() if isinstance(value, bool) else str(value)
    if (origin is Literal and value in arguments) or (
        hint in (bool, str, NoneType) and isinstance(value, hint)
    ):
        return value
    raise _WrongTypeError


def _dotted(entries: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`{meta: {score: 3}}` is another way to write `{meta.score: 3}`."""
    for name, entry in entries.items():
        if isinstance(entry, Mapping):
            yield from _dotted(entry, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", entry


def whole_number(text: str) -> int | None:
    try:
        return int(_number(text, int))
    except _WrongTypeError:
        return None


def _number(value: object, hint: object) -> int | float:
    match = _NUMBER.fullmatch(str(value))
    if not match or match[2].lower() not in _UNITS:
        raise _WrongTypeError
    number = Decimal(match[1].replace("_", "")) * _UNITS[match[2].lower()]
    if hint is float or (hint is Fraction and 0 <= number <= 1):
        return float(number)
    smallest = 1 if hint is Count else 0
    if hint is not Fraction and number == int(number) and smallest <= number < _LARGEST:
        return int(number)
    raise _WrongTypeError


def _describe(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return f"one of {', '.join(map(str, get_args(hint)))}"
    return _DESCRIPTIONS.get(hint, "a mapping, such as {name: value}")
