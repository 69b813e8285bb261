"""What the files beside a `tokenizer.json` say, and the one `tokenizer_config.json` that replaces them."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import orjson

from prep.errors import UserError
from prep.tokenizer.origin.json_file import Json, read_bytes, read_json
from prep.tokenizer.origin.tokenizer_json import TokenizerJson, added_token

CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# In the order in which transformers adds them.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# All else is left behind: it names a class, code, a path or a credential, or it rebuilds the pipeline.
KEPT_OPTIONS = (
    "chat_control_tokens",
    "chat_template",
    "clean_up_tokenization_spaces",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "response_template",
    "sanitize_control_tokens",
    "truncation_side",
)
# The one class, in transformers 4 and 5 alike, that runs tokenizer.json as it is.
PLAIN_CLASS = "PreTrainedTokenizerFast"


@dataclass(frozen=True)
class Config:
    options: Json = field(default_factory=dict)
    """`tokenizer_config.json`, with the older files and the chat templates folded in."""
    model: Json = field(default_factory=dict)
    """The model's `config.json`."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        def optional(name: str) -> Json:
            return read_json(folder / name) if (folder / name).is_file() else {}

        options = optional("tokenizer_config.json")
        older = optional("special_tokens_map.json")
        if "added_tokens_decoder" in options:
            options = older | options
        else:  # Before that key existed, the older files had the last word.
            options |= older
            options["added_tokens_decoder"] = {
                str(token_id): {"content": token, "special": token in _spellings(_named_tokens(options))}
                for token, token_id in optional("added_tokens.json").items()
            }
        if template := _chat_template(folder):
            options["chat_template"] = template
        model = optional("config.json")
        text_model = model.get("text_config")
        return cls(options, (text_model if isinstance(text_model, dict) else {}) | _without_nulls(model))

    @property
    def max_length(self) -> int | None:
        length = self.options.get("model_max_length", self.options.get("max_len"))
        return int(length) if isinstance(length, int | float) and 0 < length < math.inf else None

    @property
    def needs_own_code(self) -> bool:
        classes = self.options.get("auto_map")
        return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)

    def token(self, role: str) -> str | None:
        return _spelling(self.options.get(role))

    def model_token_id(self, role: str) -> int | None:
        """Return the model's id for a role. Chat models list several end tokens, the plain one first."""
        stated = self.model.get(f"{role}_id")
        first = stated[0] if isinstance(stated, list) and stated else stated
        return first if isinstance(first, int) else None

    def declared_tokens(self) -> list[Json]:
        """Return the tokens that transformers would add on loading, in its order."""
        try:
            numbered = sorted(self.options.get("added_tokens_decoder", {}).items(), key=lambda x: int(x[0]))
            tokens = [_added_token({"special": False} | token) for _, token in numbered]
            tokens += [_added_token(token, special=True) for token in _named_tokens(self.options)]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"tokenizer.name: its config files declare a token in an unknown form ({error!r}). "
                "Save the tokenizer again with save_pretrained."
            ) from error
        return [token for token in tokens if _spelling(token)]

    def saved(self, changes: Json, tokenizer: TokenizerJson, new_tokens: tuple[str, ...]) -> bytes:
        """Return a `tokenizer_config.json` that leaves the ids of the `tokenizer.json` beside it alone."""
        options = self.options | {"model_max_length": self.max_length} | changes
        saved = _without_nulls({key: options.get(key) for key in KEPT_OPTIONS})
        if saved.get("model_max_length", 0) >= 2**63:  # How transformers writes "no limit".
            del saved["model_max_length"]
        # transformers makes an added token of every token that has a role, so only those may have one.
        for key, token in (_extra_roles(options) | options).items():
            if key.endswith("_token") and _spelling(token) in tokenizer.added_ids:
                saved[key] = _spelling(token)
        if extra := dict.fromkeys([*_spellings(_extra_tokens(options)), *new_tokens]):
            saved["additional_special_tokens"] = list(extra)
        saved["tokenizer_class"] = PLAIN_CLASS
        return orjson.dumps(
            saved, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE
        )


def _named_tokens(options: Json) -> list[Any]:
    tokens = [
        *(options.get(role) for role in ROLES),
        *_extra_roles(options).values(),
        *_extra_tokens(options),
    ]
    return [token for token in tokens if token]


def _extra_roles(options: Json) -> Json:
    extra = options.get("extra_special_tokens")
    return extra if isinstance(extra, dict) else {}


def _extra_tokens(options: Json) -> list[Any]:
    lists = (options.get("extra_special_tokens"), options.get("additional_special_tokens"))
    return next((tokens for tokens in lists if tokens and isinstance(tokens, list)), [])


def _spelling(token: Any) -> str | None:
    """A token is written as its text, or as an object with flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def _spellings(tokens: list[Any]) -> list[str]:
    return [spelling for spelling in map(_spelling, tokens) if spelling]


def _added_token(token: str | Json, **forced: bool) -> Json:
    fields = {"content": token} if isinstance(token, str) else token
    flags = {flag: bool(fields[flag]) for flag in TOKEN_FLAGS if flag in fields}
    return added_token(fields["content"], **(flags | forced))


def _chat_template(folder: Path) -> str | list[Json] | None:
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    templates = {name: read_bytes(path).decode(errors="replace") for name, path in paths.items()}
    if templates.keys() <= {"default"}:
        return templates.get("default")
    return [{"name": name, "template": template} for name, template in templates.items()]


def _without_nulls(options: Json) -> Json:
    return {key: value for key, value in options.items() if value is not None}
