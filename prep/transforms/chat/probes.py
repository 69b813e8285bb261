"""Learn how a template behaves, by rendering small made-up conversations with it: the probes.

Here they show in which form it takes messages, and what it leaves out without a word. `reply_probes` learns
from them how it starts and ends a reply.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from prep.transforms.chat.message_form import MessageForm
from prep.transforms.chat.messages import Message
from prep.transforms.chat.sandbox import TemplateLimitError
from prep.transforms.chat.tracing import Trace, TracedTemplate

# Every text of a probe is a word that no template has, so it can be found in the result.
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "zq_defined",
            "description": "Zqdescription",
            "parameters": {
                "type": "object",
                "properties": {"zq_key": {"type": "string", "description": "Zqparameter"}},
                "required": ["zq_key"],
            },
        },
    }
]
CALLS = ("call", "calls", "told")
"""Stand-ins for the role of a reply: with one call, with two, and with a call and text."""
_WITH_REPLIES = (
    ("user", "assistant"),
    ("user", "assistant", "user", "assistant"),
    ("system", "user", "assistant", "user", "assistant"),
    ("user", "thought", "user", "thought"),
    ("user", "call"),
    ("user", "call", "tool", "assistant", "user", "assistant"),
    ("user", "call", "tool", "thought"),
    ("user", "told", "tool", "call", "tool", "assistant"),
    ("user", "calls", "tool", "tool", "assistant"),
    ("user", "assistant", "assistant"),
    ("system", "assistant", "user", "assistant"),
    ("assistant", "user", "assistant"),
)


class Probe(NamedTuple):
    messages: list[Message]
    trace: Trace
    roles: tuple[str, ...]
    is_usual: bool
    """Whether it is a plain dialogue, which every usable template must get right."""


def _conversation(*roles: str) -> list[Message]:
    """Make a probe. Besides the real roles, it takes `CALLS`, and `thought` for a reply with reasoning."""
    messages: list[Message] = []
    for index, role in enumerate(roles):
        message: Message = {"role": role, "content": f"Zqtext{index}x"}
        if role in CALLS:
            calls = [_call(index, number) for number in range(2 if role == "calls" else 1)]
            message |= {"role": "assistant", "tool_calls": calls}
            if role != "told":
                del message["content"]
        elif role == "thought":
            message |= {"role": "assistant", "reasoning_content": f"Zqreasoning{index}x"}
        elif role == "tool":
            caller = max(at for at in range(index) if roles[at] != "tool")
            call = _call(caller, index - caller - 1)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        messages.append(message)
    return messages


def _call(index: int, number: int) -> dict[str, Any]:
    function = {"name": f"zq_called{index}_{number}", "arguments": {"zq_key": f"Zqargument{index}x{number}"}}
    # Mistral's templates want ids of nine letters and digits.
    return {"id": f"zqcall{index:02}{number}", "type": "function", "function": function}


def words_in(message: Message) -> list[str]:
    return re.findall(r"Zq(?:text|reasoning|argument)\w+", json.dumps(message))


class UnusableTemplateError(Exception):
    """The probes show that the template cannot be used. The message continues "the chat template ..."."""

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(fault)
        self.remedy = remedy
        """A sentence, where a small edit would fix the template."""


class Prober:
    def __init__(self, template: TracedTemplate, always_has_tools: bool) -> None:
        self.template = template
        self._always_has_tools = always_has_tools
        self._traces: dict[tuple[Any, ...], Trace | Exception] = {}
        self.form = MessageForm()
        self._choose_form()

    def _attempt(self, roles: Sequence[str], tools: bool = False, prompt: bool = False) -> Trace | Exception:
        tools = tools or self._always_has_tools
        key = (self.form, tuple(roles), tools, prompt)
        if key not in self._traces:
            messages = self.form.apply(_conversation(*roles))
            try:
                self._traces[key] = self.template.trace(messages, _TOOLS if tools else None, prompt=prompt)
            except TemplateLimitError:
                raise
            except Exception as error:
                self._traces[key] = error
        return self._traces[key]

    def trace(self, roles: Sequence[str], tools: bool = False, prompt: bool = False) -> Trace | None:
        """Return None if the template raises. It will then raise for the conversations of that kind too."""
        trace = self._attempt(roles, tools, prompt)
        return None if isinstance(trace, Exception) else trace

    def _writes(self, roles: Sequence[str], at: int) -> bool | None:
        """Tell whether the text or the calls of one message are written. None if the template raises."""
        trace = self.trace(roles)
        if trace is None:
            return None
        words = words_in(_conversation(*roles)[at])
        return all(word in trace.text for word in [word for word in words if "argument" in word] or words)

    def _choose_form(self) -> None:
        plain = ("user", "assistant")
        first_attempt = self._attempt(plain)
        for as_parts in (False, True):
            self.form = MessageForm(content_as_parts=as_parts)
            if self._writes(plain, 0) and self._writes(plain, 1):
                break
        else:
            if isinstance(first_attempt, Exception):
                raise UnusableTemplateError(f"fails on a question and its answer: {first_attempt}")
            raise UnusableTemplateError("does not write the text of a question and its answer")
        usual = self.form
        for as_text, required in ((False, False), (False, True), (True, False), (True, True)):
            self.form = replace(usual, arguments_as_text=as_text, content_required=required)
            if self._writes(("user", "call"), 1):
                return
        # Its calls are omitted or rejected. With a text in every message, that is what the user is told.
        self.form = replace(usual, content_required=True)

    def omits_calls(self, kind: str) -> bool:
        return self._writes(("user", kind), 1) is False

    def omits_tools(self, has_system: bool) -> bool:
        trace = self.trace(("system", "user", "assistant")[0 if has_system else 1 :], tools=True)
        return trace is not None and "zq_defined" not in trace.text

    def omits_role(self, role: str, is_first: bool) -> bool:
        if role == "tool":
            after_call = self._writes(("user", "call", "tool", "assistant"), 2)
            # A template that rejects that may still take a result elsewhere, and write an empty turn for it.
            written = self._writes(("user", "tool", "assistant"), 1) if after_call is None else after_call
            return written is False
        if is_first:
            return self._writes((role, "user", "assistant"), 0) is False
        late = self._writes(("user", "assistant", role, "user", "assistant"), 2)
        return late is False or self._writes(("system", role, "user", "assistant"), 1) is False

    def accepted(self) -> Iterator[Probe]:
        """Yield the probes with replies that the template accepts, and whose calls it writes."""
        for roles in _WITH_REPLIES:
            kinds = set(CALLS).intersection(roles)
            trace = self.trace(roles)
            if trace is not None and not any(map(self.omits_calls, kinds)):
                is_usual = roles[0] != "assistant" and "user" in roles[:2] and roles[-2] != "assistant"
                yield Probe(_conversation(*roles), trace, roles, is_usual and not kinds)
