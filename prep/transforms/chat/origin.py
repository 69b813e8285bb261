"""Where a job's chat template comes from: the user's option, or the tokenizer's files.

Either way it goes into the config that the output stores, and the transform reads it from there. So a trainer
that opens the output's tokenizer has the template that was used, and so has `verify`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import orjson

from prep import storage
from prep.errors import UserError
from prep.recipe import Source
from prep.tokenizer.origin.folder import TEMPLATE_TOKENS_KEY, TokenizerConfig, serialise_config
from prep.tokenizer.spec import TokenizerSpec

CONFIG = "tokenizer/tokenizer_config.json"
DEFAULT, TOOL_USE = "default", "tool_use"
MOST_TEMPLATE_BYTES = 1 << 20


def read_template(given: str) -> str:
    """Return the text of the option `template`, which is that text itself, a path or a URI."""
    if _is_jinja(given):
        return given
    uri = storage.absolute(given)
    shown = storage.shown(uri)
    if not (entry := storage.stat(uri)):
        raise UserError(
            f"there is no file {shown}. Set template to a Jinja file, its URI, or its text. For another "
            "model's, write hf://OWNER/NAME/chat_template.jinja or hf://OWNER/NAME/tokenizer_config.json."
        )
    if entry.size > MOST_TEMPLATE_BYTES and not uri.endswith("tokenizer_config.json"):
        raise UserError(f"{shown} has over {MOST_TEMPLATE_BYTES:,} bytes, so it is no chat template.")
    try:
        text: str | None = bytes(storage.read(uri)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"the template {shown} is not UTF-8. Save it as that.") from None
    if shown.lower().endswith(".json"):
        text = _by_name(_template_in(text or "", shown)).get(DEFAULT)
    if not text or not _is_jinja(text):
        raise UserError(f"{shown} holds no Jinja template. Name a file such as chat_template.jinja.")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template_in(config: str | bytes, shown: str) -> Any:
    try:
        return orjson.loads(config).get("chat_template")
    except (ValueError, AttributeError):
        raise UserError(f"{shown} is not a JSON object, so it gives no chat template. Fix it.") from None


def _by_name(stored: Any) -> dict[str, str]:
    """A config holds one template, or several with names."""
    if isinstance(stored, list):
        stored = {each.get("name"): each.get("template") for each in stored if isinstance(each, dict)}
    named = stored if isinstance(stored, dict) else {DEFAULT: stored}
    return {str(name): text for name, text in named.items() if text and isinstance(text, str)}


def with_chat_template(tokenizer: TokenizerSpec, sources: Iterable[Source]) -> TokenizerSpec:
    """Put what the sources' `chat` will use into the tokenizer's config."""
    given = {each.options.get("template") for s in sources for each in s.transforms if each.kind == "chat"}
    if len(given) > 1:
        raise UserError(
            "The mixture's sources have different chat templates, and a model is served with one. "
            "Give each source's chat the same template, or none."
        )
    config = orjson.loads(tokenizer.files[CONFIG])
    if template := next(iter(given), None):
        config["chat_template"] = template
    elif not config.get("chat_template") and tokenizer.processor_template:
        config["chat_template"] = _template_in(tokenizer.processor_template, "The chat_template.json")
    # The job may have given a token a role, such as another end token for documents. Turns keep their own.
    saved = TokenizerConfig(config).template_tokens
    if (tokens := saved | dict(tokenizer.template_tokens)) != saved:
        config[TEMPLATE_TOKENS_KEY] = tokens
    return replace(tokenizer, files={**tokenizer.files, CONFIG: serialise_config(config)})


def stored_templates(tokenizer: TokenizerSpec) -> tuple[dict[str, str], dict[str, str]]:
    """Return the templates that transformers would choose from, by name, and the tokens that they get."""
    config = orjson.loads(tokenizer.files[CONFIG])
    templates = _by_name(config.get("chat_template"))
    if DEFAULT not in templates:
        has = f"only chat templates named {', '.join(templates)}" if templates else "no chat template"
        raise UserError(
            f"{tokenizer.name or 'the tokenizer'} has {has}. Set tokenizer.name to a chat model, such as the "
            "Instruct version of yours, or set the option template to a Jinja file."
        )
    usable = {name: templates[name] for name in (DEFAULT, TOOL_USE) if name in templates}
    return usable, TokenizerConfig(config).template_tokens
