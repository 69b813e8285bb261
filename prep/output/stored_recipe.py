"""A recipe as the manifest stores it. No other module looks inside that JSON.

The keys of the first release are always stored. Any later key is stored only when it differs from its
default, and gets that default back when it is read. So a new key changes no old manifest, and an old
output still verifies and is still found to be done.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from typing import Any, Literal, get_args, get_origin, get_type_hints

import orjson

from prep.recipe import MixtureComponent, Recipe, Source
from prep.schema import alternatives, key_types

_FIRST_RELEASE = {
    "source.": "dataset config split format encoding csv_quotes text_column id_column separator max_bytes "
    "val_max_bytes block_bytes max_document_bytes on_error max_skipped_share",
    "source.filter.": "drop_blank min_characters max_characters min max one_of none_of",
    "source.normalize.": "unicode line_ends control_characters white_space function function_code",
    "source.template.": "column cases default",
    "tokenizer.": "eos bos frame special_text pad padding_side add_tokens trust_remote_code",
    "train_tokenizer.": "vocabulary_size sample_bytes",
    "shuffle.": "mode seed",
    "dedup.": "mode",
    "split.": "mode every val_tokens fraction seed column",
    "budget.": "tokens train_tokens on_short",
    "pack.": "mode length",
    "output.": "format dtype shard_tokens name val_name digits numbering",
    "unigram_counts.": "enabled length",
    "mask.": "enabled size",
    "": "mixture",
}
ALWAYS_STORED = {prefix + name for prefix, names in _FIRST_RELEASE.items() for name in names.split()}
"""Never add to these."""
NEVER_STORED = {
    *("source.path", "source.val_path", "source.exclude", "source.revision"),
    *("tokenizer.name", "tokenizer.revision", "after"),
}
"""These only say where to look. The manifest's `input` and `tokenizer` describe what was found there."""
NOT_SET = "not set"


def store_recipe(recipe: Recipe) -> dict[str, Any]:
    mixture = {
        each.name: {"place": place, "weight": each.weight, "max_passes": each.max_passes}
        | ({} if each.val_tokens is None else {"val_tokens": each.val_tokens})
        | _store(each.source, "source.")
        for place, each in enumerate(recipe.mixture)
    }
    return dict(orjson.loads(orjson.dumps(_store(recipe, "") | {"mixture": mixture})))


def _store(group: Any, prefix: str) -> dict[str, Any]:
    stored, defaults = {}, type(group)()
    for field in fields(group):
        key, value = prefix + field.name, getattr(group, field.name)
        if is_dataclass(value):
            if settings := _store(value, f"{key}."):
                stored[field.name] = settings
        elif key in ALWAYS_STORED or (key not in NEVER_STORED and value != getattr(defaults, field.name)):
            stored[field.name] = value
    return stored


def load_recipe(stored: Mapping[str, Any]) -> Recipe:
    """Undo `store_recipe`. Raise `KeyError` for a missing key, and `TypeError` for a value's wrong type."""
    mixture = tuple(
        MixtureComponent(
            name,
            each["weight"],
            _from_json(int, each["max_passes"]),
            _load_source(each),
            _from_json(int | None, each.get("val_tokens")),
        )
        for name, each in sorted(stored["mixture"].items(), key=lambda named: named[1]["place"])
    )
    return replace(Recipe(**_load(Recipe, {**stored, "mixture": ()}, "")), mixture=mixture)


def _load_source(stored: Mapping[str, Any]) -> Source:
    return Source(**_load(Source, stored, "source."))


def _load(group: type, stored: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    values = {}
    for name, hint in get_type_hints(group).items():
        if isinstance(hint, type) and is_dataclass(hint):
            values[name] = hint(**_load(hint, stored.get(name, {}), f"{prefix}{name}."))
        elif name in stored:
            values[name] = _from_json(hint, stored[name])
        elif prefix + name in ALWAYS_STORED:
            raise KeyError(prefix + name)
    return values


def _from_json(hint: Any, value: Any) -> Any:
    if get_origin(hint) is tuple:
        return tuple(_from_json(get_args(hint)[0], item) for item in value)
    if get_origin(hint) is Mapping:
        return {name: _from_json(get_args(hint)[1], item) for name, item in value.items()}
    if isinstance(hint, type) and is_dataclass(hint):
        return hint(**_load(hint, value, ""))
    kinds = [
        str if get_origin(each) is Literal else getattr(each, "__supertype__", each)
        for each in alternatives(hint)
    ]
    if hint is not Any and not isinstance(value, tuple(kinds)):
        raise TypeError(value)
    return value


def changed_settings(then: object, now: object, key: str = "") -> Iterator[tuple[str, str, str]]:
    """Compare two stored recipes. Yield each key that differs, with its two values as text."""
    if key.endswith(".transforms") and isinstance(then, list) and isinstance(now, list):
        before, after = ({each["name"]: each for each in entries} for entries in (then, now))
        then, now = (before, after) if list(before) == list(after) else (list(before), list(after))
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then | now:
            yield from changed_settings(then.get(name, ...), now.get(name, ...), f"{key}.{name}".lstrip("."))
    elif then != now:
        old, new = (NOT_SET if value is ... else orjson.dumps(value).decode() for value in (then, now))
        yield key, old, new


def unknown_keys(stored: Mapping[str, Any], loaded: Recipe) -> list[str]:
    """Return the keys and the modes that a later version of shardmill has stored, and this one lacks."""
    keys = [key for key, _, _ in changed_settings(stored, store_recipe(loaded))]
    for key, hint in key_types().items():
        if get_origin(hint) is Literal and key in ALWAYS_STORED:
            value = reduce(getattr, key.split("."), loaded)
            keys += [] if value in get_args(hint) else [f"{key}={value}"]
    return keys
