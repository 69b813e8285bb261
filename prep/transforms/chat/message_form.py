"""The few ways in which a template may want its messages to differ from OpenAI's form."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from prep.transforms.chat.messages import REASONING_KEYS, Message


@dataclass(frozen=True)
class MessageForm:
    """The form in which a template takes messages. By default they are passed as transformers passes them."""

    content_as_parts: bool = False
    """Templates for models that also see images write nothing for a plain string."""
    content_required: bool = False
    arguments_as_text: bool = False

    def apply(self, messages: Iterable[Message]) -> list[Message]:
        """Return a copy of each message, without null keys, and with its reasoning under the usual names."""
        copies = []
        for message in messages:
            if len(message) == 2 and type(message.get("content")) is str and message.get("role"):
                copy = message.copy()
            else:
                copy = self._with_all_keys(message)
            if self.content_as_parts and isinstance(copy.get("content"), str):
                copy["content"] = [{"type": "text", "text": copy["content"]}]
            copies.append(copy)
        return copies

    def _with_all_keys(self, message: Message) -> Message:
        copy = {key: value for key, value in message.items() if value is not None}
        for key in REASONING_KEYS:
            if key in copy:
                copy = {"thinking": copy[key], **copy, "reasoning_content": copy[key]}
                break
        if self.content_required:
            copy.setdefault("content", "")
        if self.arguments_as_text and copy.get("tool_calls"):
            copy["tool_calls"] = [_with_arguments_as_text(call) for call in copy["tool_calls"]]
        return copy


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", {})
    if isinstance(function.get("arguments", ""), str):
        return call
    return call | {
        "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    }
