"""Control tokens: the added tokens that give a text its structure, and that a document must not forge.

The `special` flag does not tell them apart. DeepSeek's role tokens and Qwen's FIM tokens lack it, and so do
Gemma's runs of newlines and its HTML tags, which are plain vocabulary and must keep their ids.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix

import orjson

from prep.tokenizer.pipeline import METASPACE, AddedToken
from prep.tokenizer.spec import Definition

_HTML_NAMES = (
    "a|b|i|p|s|u|br|hr|em|strong|sub|sup|code|pre|blockquote|h[1-6]|ul|ol|li|div|span|img|iframe|html|head|"
    "body|title|header|footer|table|caption|thead|tbody|tfoot|tr|th|td"
)
_HTML_TAG = re.compile(f"</?(?:{_HTML_NAMES})>")
_BRACKETED = re.compile(r"[^\w\s].*[^\W_].*[^\w\s]", re.DOTALL)


@dataclass(frozen=True)
class ControlTokens:
    ids: Mapping[str, int]
    """By their text."""
    special: frozenset[str]
    """Those that the vocabulary flags as special."""

    @classmethod
    def of(cls, definition: Definition) -> "ControlTokens":
        return cls.among(_added_tokens(definition))

    @classmethod
    def among(cls, added: Iterable[AddedToken]) -> "ControlTokens":
        """Choose the special tokens, and the names between symbols, such as `<think>` or `[INST]`."""
        added = list(added)
        # Elsewhere `<s>` or `<code>` is a marker that only looks like HTML.
        knows_html = any(token.content == "<td>" for token in added)

        def is_marker(text: str) -> bool:
            is_tag = knows_html and _HTML_TAG.fullmatch(text)
            return not is_tag and bool(_BRACKETED.fullmatch(text.replace(METASPACE, " ").strip()))

        ids = {token.content: token.id for token in added if token.special or is_marker(token.content)}
        return cls(ids, frozenset(token.content for token in added if token.special))

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches the leftmost token's text, and of those the longest."""
        return re.compile(_as_trie(sorted(self.ids)) if self.ids else "(?!)")


def _as_trie(texts: list[str]) -> str:
    """Write sorted texts as an expression that tries each character once. Gemma has over 6,000."""
    shared = commonprefix(texts)  # noqa: RUF071 (these are not paths)
    branches: dict[str, list[str]] = {}
    for text in texts:
        if rest := text[len(shared) :]:
            branches.setdefault(rest[0], []).append(rest)
    if not branches:
        return re.escape(shared)
    optional = "?" if texts[0] == shared else ""
    return f"{re.escape(shared)}(?:{'|'.join(map(_as_trie, branches.values()))}){optional}"


def _added_tokens(definition: Definition) -> list[AddedToken]:
    if definition.kind in ("tokenizers", "sentencepiece"):
        listed = orjson.loads(definition.data).get("added_tokens") or ()
        return [AddedToken(token["content"], token["id"], token["special"]) for token in listed]
    if definition.kind == "tiktoken":
        special = orjson.loads(definition.data)["special_tokens"]
    else:
        from prep.tokenizer.forgebpe.model import from_definition

        special = from_definition(definition)[1]
    return [AddedToken(text, id_, special=True) for text, id_ in special.items()]
