"""A tokenizer in Hugging Face's files: its `tokenizer.json`, and what the config files beside it say.

transformers converts a folder that has no `tokenizer.json`. On saving, one `tokenizer_config.json` replaces
all the config files.
"""

import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import orjson

from prep.errors import UserError
from prep.tokenizer.origin.tokenizer_json import Json, TokenizerJson, added_token, read_bytes, read_json

CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# In the order in which transformers adds them.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
REFERENCE_KEY = "shardmill_reference"
"""In a saved config: the ids came from the SentencePiece model beside it, not from the `tokenizer.json`."""
TEMPLATE_TOKENS_KEY = "shardmill_template_tokens"
"""In a saved config: the tokens that the chat template got, where the job's settings have named others."""
# Every other option is dropped: it names a class, code, a path or a credential, or it rebuilds the pipeline.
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
    REFERENCE_KEY,
    TEMPLATE_TOKENS_KEY,
)
# The one class, in transformers 4 and 5 alike, that runs tokenizer.json as it is.
PLAIN_CLASS = "PreTrainedTokenizerFast"

TOKENIZER_JSON = "tokenizer.json"
MODEL_FILES = ("tekken*.json", "*.model", "*.model.v*", "*.spm", "*.tiktoken")
GPT2_FILES = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))
"""The endings of a vocabulary's name and of its merges' name, which begin alike."""
VOCABULARY_FILES = ("*vocab*.json", "*vocab*.txt", "*merges.txt", "*encoder.json", "*vocab.bpe", *MODEL_FILES)
CODE_FILES = ("*.py",)


@dataclass(frozen=True)
class TokenizerConfig:
    options: Json = field(default_factory=dict)
    """`tokenizer_config.json`, merged with the older files and the chat templates."""
    model: Json = field(default_factory=dict)
    """The model's `config.json`."""
    class_defaults: frozenset[str] = frozenset()
    """The tokens that no file has, and that the tokenizer's class in transformers made up."""
    processor_template: bytes | None = None
    """Its `chat_template.json`, which is parsed only if a job needs it."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        def optional(name: str) -> Json:
            return read_json(folder / name) if (folder / name).is_file() else {}

        options = optional("tokenizer_config.json")
        older = optional("special_tokens_map.json")
        if "added_tokens_decoder" in options:
            options = older | options
        else:  # Before that key existed, the older files took precedence.
            options |= older
            options["added_tokens_decoder"] = {
                str(token_id): {"content": token, "special": token in _texts_of(_named_tokens(options))}
                for token, token_id in optional("added_tokens.json").items()
            }
        if template := _chat_template(folder):
            options["chat_template"] = template
        model = optional("config.json")
        text_model = model.get("text_config")
        model = (text_model if isinstance(text_model, dict) else {}) | _without_nulls(model)
        of_processor = folder / "chat_template.json"
        return cls(
            options, model, processor_template=read_bytes(of_processor) if of_processor.is_file() else None
        )

    @property
    def template_tokens(self) -> dict[str, str]:
        """The tokens that have a role, which transformers gives to a chat template."""
        if isinstance(recorded := self.options.get(TEMPLATE_TOKENS_KEY), dict):
            named = recorded
        else:
            named = _extra_roles(self.options) | self.options
        return {
            key: text for key in sorted(named) if key.endswith("_token") and (text := _text_of(named[key]))
        }

    @property
    def max_length(self) -> int | None:
        length = self.options.get("model_max_length", self.options.get("max_len"))
        return int(length) if isinstance(length, int | float) and 0 < length < math.inf else None

    @property
    def needs_own_code(self) -> bool:
        classes = self.options.get("auto_map")
        return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)

    @property
    def names_a_class(self) -> bool:
        return bool(self.options.get("tokenizer_class") or self.model or self.needs_own_code)

    def declared_ids(self) -> dict[str, int]:
        """Return the ids that the config files state for their added tokens."""
        self.declared_tokens()  # This checks their form.
        stated = self.options.get("added_tokens_decoder", {})
        return {token["content"]: int(token_id) for token_id, token in stated.items()}

    def token(self, role: str) -> str | None:
        return _text_of(self.options.get(role))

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
        return [token for token in tokens if _text_of(token)]

    def saved(self, changes: Json, tokenizer: TokenizerJson, new_tokens: tuple[str, ...]) -> bytes:
        """Return a `tokenizer_config.json` that does not change the ids of the saved `tokenizer.json`."""
        options = self.options | {"model_max_length": self.max_length} | changes
        saved = _without_nulls({key: options.get(key) for key in KEPT_OPTIONS})
        if saved.get("model_max_length", 0) >= 2**63:  # How transformers writes "no limit".
            del saved["model_max_length"]
        # transformers turns every token that has a role into an added token, so give no others a role.
        for key, token in (_extra_roles(options) | options).items():
            if key.endswith("_token") and _text_of(token) in tokenizer.added_ids:
                saved[key] = _text_of(token)
        if extra := dict.fromkeys([*_texts_of(_extra_tokens(options)), *new_tokens]):
            saved["additional_special_tokens"] = list(extra)
        saved["tokenizer_class"] = PLAIN_CLASS
        return serialise_config(saved)


def serialise_config(options: Json) -> bytes:
    return orjson.dumps(
        options, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE
    )


def _named_tokens(options: Json) -> list[Any]:
    with_roles = [*map(options.get, ROLES), *_extra_roles(options).values()]
    return [token for token in with_roles + _extra_tokens(options) if token]


def _extra_roles(options: Json) -> Json:
    extra = options.get("extra_special_tokens")
    return extra if isinstance(extra, dict) else {}


def _extra_tokens(options: Json) -> list[Any]:
    lists = (options.get("extra_special_tokens"), options.get("additional_special_tokens"))
    return next((tokens for tokens in lists if tokens and isinstance(tokens, list)), [])


def _text_of(token: Any) -> str | None:
    """A token is written as its text, or as an object with flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def _texts_of(tokens: list[Any]) -> list[str]:
    return [text for text in map(_text_of, tokens) if text]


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


def read_file(path: Path, content: Json) -> tuple[TokenizerJson, TokenizerConfig]:
    config = TokenizerConfig.read(path.parent)
    return TokenizerJson.checked(content, path).with_tokens(config.declared_tokens()), config


def convert_folder(folder: Path, name: str, trust_remote_code: bool) -> tuple[TokenizerJson, TokenizerConfig]:
    converted = _load_with_transformers(folder, name, trust_remote_code)
    if not getattr(converted, "is_fast", False):
        raise UserError(
            f"tokenizer.name: {name} loads as {type(converted).__name__}, which is written in Python and "
            "yields no tokenizer.json. Name a version of it that has one."
        )
    with tempfile.TemporaryDirectory() as scratch:
        converted.save_pretrained(scratch)
        saved = Path(scratch) / TOKENIZER_JSON
        tokenizer, config = read_file(saved, read_json(saved))
    if tokenizer.id_limit <= len(tokenizer.added_ids):  # transformers gives this if files are missing.
        raise UserError(
            f"tokenizer.name: {type(converted).__name__} finds no vocabulary in {name}. "
            "Add the missing files, or name a version that has a tokenizer.json."
        )
    own = TokenizerConfig.read(folder)
    undeclared = tokenizer.added_ids.keys() - {token["content"] for token in own.declared_tokens()}
    made_up = frozenset(token for token in undeclared if not tokenizer.in_vocabulary(token))
    return tokenizer, TokenizerConfig(
        config.options, own.model, frozenset() if own.needs_own_code else made_up, own.processor_template
    )


def _load_with_transformers(folder: Path, name: str, trust_remote_code: bool) -> Any:
    for model in sorted(folder.glob("*.model")):
        if model.is_file() and read_bytes(model).startswith(b"forgebpe"):
            raise UserError(f"tokenizer.name: name a forgebpe model by its file. Did you mean {model}?")
    config = TokenizerConfig.read(folder)
    if config.needs_own_code and not trust_remote_code:
        raise UserError(
            f"tokenizer.name: {name} has no tokenizer.json, and needs its own Python code to make one. "
            "If you have read that code and trust it, set tokenizer.trust_remote_code=true."
        )
    if not config.needs_own_code and not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        inside = [path.parent for path in sorted(folder.glob(f"*/{TOKENIZER_JSON}"))]
        raise UserError(
            f"tokenizer.name: {name} holds no tokenizer.json and no vocabulary to make one from. "
            + (f"Did you mean {inside[0]}?" if inside else "Name a folder or repository that does.")
        )

    renamed = {} if config.needs_own_code else _gpt2_files(folder, name)
    bare_gpt2 = not config.names_a_class and bool(renamed or (folder / "merges.txt").is_file())

    from transformers import AutoTokenizer  # Takes seconds, so an ordinary run avoids it.

    with tempfile.TemporaryDirectory() as links:
        if renamed:
            for link, file in ({path.name: path for path in folder.iterdir()} | renamed).items():
                (Path(links) / link).symlink_to(file.absolute())
        try:
            return AutoTokenizer.from_pretrained(
                links if renamed else folder,
                trust_remote_code=trust_remote_code,
                tokenizer_type="gpt2" if bare_gpt2 else None,
            )
        except Exception as error:  # Converters and remote code can raise any type.
            raise UserError(
                f"tokenizer.name: {name} has no tokenizer.json, and transformers could not make one: "
                f"{' '.join(str(error).split())}\n"
                "Check its files, or name a version that has a tokenizer.json."
            ) from error


def _gpt2_files(folder: Path, name: str) -> dict[str, Path]:
    """If a vocabulary and its merges have other names than transformers expects, return them by those."""
    pairs = [
        (path, path.with_name(path.name.removesuffix(vocabulary) + merges))
        for vocabulary, merges in GPT2_FILES
        for path in sorted(folder.glob(f"*{vocabulary}"))
    ]
    whole = [pair for pair in pairs if pair[1].is_file()]
    if any((vocabulary.name, merges.name) == GPT2_FILES[0] for vocabulary, merges in whole):
        return {}
    if len(whole) > 1:
        names = ", ".join(vocabulary.name for vocabulary, _ in whole)
        raise UserError(
            f"tokenizer.name: {name} holds several vocabularies: {names}. "
            "Put one of them and its merges in a folder of their own, as vocab.json and merges.txt."
        )
    if pairs and not whole and not TokenizerConfig.read(folder).names_a_class:
        raise UserError(
            f"tokenizer.name: {name} holds the vocabulary {pairs[0][0].name}, but not its merges. "
            f"Put them beside it as {pairs[0][1].name}."
        )
    return dict(zip(GPT2_FILES[0], whole[0], strict=True)) if whole else {}
