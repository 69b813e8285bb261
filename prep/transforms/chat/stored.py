"""Conversations that an output stores: they are rendered already, and their messages must be found again.

MinHash compares what the messages say. With the template's text and a long system prompt, distinct
conversations would look alike, and a stored one would not look like the same one read from its messages.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix

import pyarrow as pa

from prep.arrays import Flags, flags, one_array, with_columns
from prep.errors import UserError
from prep.records import TRAINED, Records
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms import Transform
from prep.transforms.chat.origin import DEFAULT, stored_templates
from prep.transforms.chat.template import ChatTemplate, Rendered
from prep.transforms.hashes import COMPARED

_SAID, _SYSTEM, _TOOL = "Zqsaid", "Zqsystem", "zqtool"
DIALOGUE = [{"role": role, "content": _SAID} for role in ("user", "assistant") * 2]
_WITH_SYSTEM = [{"role": "system", "content": _SYSTEM}, *DIALOGUE]
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class StoredTemplate:
    template: ChatTemplate
    control: ControlTokens

    @classmethod
    def of(cls, tokenizer: TokenizerSpec) -> "StoredTemplate | None":
        """Return None if the tokenizer has no template that works by itself."""
        control = ControlTokens.of(tokenizer.definition)
        try:
            sources, tokens = stored_templates(tokenizer)
            return cls(ChatTemplate(sources[DEFAULT], tokens, control, "all"), control)
        except UserError:
            return None

    def headers(self) -> "TurnHeaders | None":
        """Learn them from made-up conversations. Return None if nothing marks the start of a prompt."""
        plain, with_system, with_tools = (
            rendered.text if isinstance(rendered := self.template.render(*each), Rendered) else ""
            for each in ((DIALOGUE, None), (_WITH_SYSTEM, None), (DIALOGUE, _TOOLS))
        )
        if len(gaps := plain.split(_SAID)) != len(DIALOGUE) + 1:
            return None
        first_prompt, early_reply, later_prompt, last_reply, _ = gaps
        prompt = self._shared_end(first_prompt, later_prompt)
        headers = {prompt, early_reply, later_prompt, last_reply}
        is_always_written = all(
            prompt in text.partition(_SAID)[0] for text in (with_system, with_tools) if text
        )
        if not is_always_written or not all(re.search(r"\w", each) for each in headers):
            return None
        return TurnHeaders(
            "|".join(map(re.escape, sorted(headers, key=lambda each: (-len(each), each)))),
            self.control.pattern.pattern,
            keeps_system=_SYSTEM in with_system.partition(prompt)[2],
            keeps_tools=_TOOL in with_tools.partition(prompt)[2],
        )

    def _shared_end(self, *texts: str) -> str:
        """Return what the texts all end with, in whole control tokens."""
        unit = re.compile(f"{self.control.pattern.pattern}|.", re.DOTALL)
        backwards = [unit.findall(text)[::-1] for text in texts]
        return "".join(reversed(commonprefix(backwards)))  # noqa: RUF071 (these are not paths)


@dataclass(frozen=True)
class TurnHeaders:
    """What a template writes before a prompt or a reply. All before the first of these is no message."""

    headers: str
    control_tokens: str
    """Both are regular expressions."""
    keeps_system: bool
    keeps_tools: bool
    """Whether the template writes these among the prompts, where they cannot be taken out."""

    def said_in(self, texts: pa.LargeStringArray, is_conversation: Flags) -> pa.LargeStringArray:
        """Take the system prompt, the tools and the template's text out of each conversation."""
        if not is_conversation.any():
            return texts
        header, markup = re.compile(self.headers), re.compile(f"{self.headers}|{self.control_tokens}")

        def said(text: str) -> str:
            return markup.sub("\n\n", text[first.start() :] if (first := header.search(text)) else text)

        pairs = zip(texts.to_pylist(), is_conversation.tolist(), strict=True)
        return pa.array([said(text) if is_one and text else text for text, is_one in pairs], texts.type)


@dataclass(frozen=True)
class StoredMessages(Transform):
    """Gives MinHash the messages of decoded conversations."""

    headers: TurnHeaders

    def load(self) -> Callable[[Records], Records]:
        def add_compared(records: Records) -> Records:
            if TRAINED not in records.column_names:
                return records
            said = self.headers.said_in(one_array(records["text"]), flags(records[TRAINED].is_valid()))
            return with_columns(records, {COMPARED: said})

        return add_compared
