"""Learn how a template behaves, by rendering small made-up conversations with it.

The probes answer three questions: in which form it takes messages, what it leaves out without a word, and how
it starts and ends a reply. A template that gives no certain answer to the last is refused.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations
from typing import Any

from prep.tokenizer.control import ControlTokens
from prep.transforms.chat.sandbox import TemplateLimitError
from prep.transforms.chat.tracing import Message, Trace, TracedTemplate
from prep.transforms.chat.turns import Range, TurnLayout, UncertainTurnError, role_before

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THINK_TOKENS = frozenset({"<think>", "</think>"})
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
"""A tag, a word, or any other character. A header never stops inside one."""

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


def _conversation(*roles: str) -> list[Message]:
    """Make a probe. A reply may be a `call`, two `calls`, a call `told` with text, or a `thought`."""
    messages: list[Message] = []
    for index, role in enumerate(roles):
        message: Message = {"role": role, "content": f"Zqtext{index}x"}
        if role in ("call", "calls", "told"):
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


def _words(message: Message) -> list[str]:
    return re.findall(r"Zq(?:text|reasoning|argument)\w+", json.dumps(message))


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
        for key in _REASONING_KEYS:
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


class UnusableTemplateError(Exception):
    """The probes show that the template cannot be used. The message continues "the chat template ..."."""

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(fault)
        self.remedy = remedy
        """A sentence, where a small edit would fix the template."""


class Prober:
    def __init__(
        self, template: TracedTemplate, control: ControlTokens, eos_token: object, always_has_tools: bool
    ) -> None:
        self._template = template
        self._always_has_tools = always_has_tools
        self._control = control
        self._eos_token = eos_token
        self._traces: dict[tuple[Any, ...], Trace | Exception] = {}
        self.form = MessageForm()
        self._choose_form()

    def _attempt(self, roles: Sequence[str], tools: bool = False, prompt: bool = False) -> Trace | Exception:
        tools = tools or self._always_has_tools
        key = (self.form, tuple(roles), tools, prompt)
        if key not in self._traces:
            messages = self.form.apply(_conversation(*roles))
            try:
                self._traces[key] = self._template.trace(messages, _TOOLS if tools else None, prompt=prompt)
            except TemplateLimitError:
                raise
            except Exception as error:
                self._traces[key] = error
        return self._traces[key]

    def _trace(self, roles: Sequence[str], tools: bool = False, prompt: bool = False) -> Trace | None:
        """Return None if the template raises. It will then raise for the conversations of that kind too."""
        trace = self._attempt(roles, tools, prompt)
        return None if isinstance(trace, Exception) else trace

    # The form of messages, and what is left out

    def _writes(self, roles: Sequence[str], at: int) -> bool | None:
        """Tell whether the text or the calls of one message are written. None if the template raises."""
        trace = self._trace(roles)
        if trace is None:
            return None
        words = _words(_conversation(*roles)[at])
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
        trace = self._trace(("system", "user", "assistant")[0 if has_system else 1 :], tools=True)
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

    # The start and the end of a reply

    def _probes(self) -> Iterator[tuple[list[Message], Trace, tuple[str, ...], bool]]:
        """Yield the probes that the template accepts, and whose calls it writes."""
        for roles in (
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
        ):
            kinds = {"call", "calls", "told"}.intersection(roles)
            trace = self._trace(roles)
            if trace is not None and not any(map(self.omits_calls, kinds)):
                is_usual = roles[0] != "assistant" and "user" in roles[:2] and roles[-2] != "assistant"
                yield _conversation(*roles), trace, roles, is_usual and not kinds

    def _prompt(self, roles: Sequence[str]) -> str | None:
        """Return the generation prompt: the text after the last message, or else what asking for it adds."""
        without, asked = self._trace(roles), self._trace(roles, prompt=True)
        if without is None or asked is None:
            return None
        if asked.stretches and (tail := asked.text[asked.stretches[-1][1] :]):
            return tail
        return asked.text[len(os.path.commonprefix([without.text, asked.text])) :]  # noqa: RUF071

    def _header(self, prompt: str, reply: str, first_word: int) -> str | None:
        """Return the start that a reply shares with the generation prompt, if it is surely its header."""
        shared = ""
        for ours, theirs in zip(_PIECE.findall(prompt), _PIECE.findall(reply[:first_word]), strict=False):
            if ours != theirs:
                break
            shared += ours
        if not shared.strip():
            # With no header, nothing may stand before the text that could be one.
            lead = reply[:first_word]
            has_header = first_word < len(reply) and _without_think_tokens(lead).strip()
            return None if has_header or _without_think_tokens(prompt).strip() else shared
        # The prompt may go on to open a block of reasoning, which a stored reply need not have.
        rest = prompt[len(shared) :].strip()
        opens_reasoning = rest.startswith(("<", "[")) and not re.search("(?i)assistant|model|bot", rest)
        return shared if not rest or opens_reasoning else None

    def layout(self) -> TurnLayout:
        """Return the template's headers and end tokens, once they are seen to fit the probes."""
        headers: dict[str, set[str]] = {
            role: set() for role in ("start", "system", "user", "tool", "assistant")
        }
        ends: set[str] = set()
        endings = set()
        for messages, trace, roles, is_usual in self._probes():
            for index, reply, rest in _replies(messages, trace):
                before = role_before(messages, index)
                header = self._header_at(roles, index, reply, headers["user"])
                if header is not None:
                    headers[before].add(header)
                    if header.strip() and before in ("user", "tool"):
                        # A reply's own text may begin with the rest of the prompt, such as `<think>`.
                        headers[before].add(self._prompt(roles[:index]) or header)
                elif is_usual and not self._template.has_tags:
                    prompt = self._prompt(roles[:index])
                    raise UnusableTemplateError(
                        f"writes a reply as {_outline(reply)!r}, which does not fit its "
                        f"generation prompt {prompt!r}",
                        "End the template with {% if add_generation_prompt %}, the header of a reply, "
                        "and {% endif %}.",
                    )
                if is_usual:
                    endings.add(_ending(reply))
                elif rest == "" and "tool_calls" in messages[index]:
                    ends |= self._control.special & {self._last_token(_ending(reply))}
        trailers = self._trailers(endings)
        for ending in endings:
            if not any(ending.endswith(end + trailer) for end, trailer in trailers):
                ends |= self._end_of(ending)
        named = {header for found in headers.values() for header in found if header.strip()}
        ordered = {
            role: tuple(sorted(found | named, key=lambda h: (-len(h), h))) for role, found in headers.items()
        }
        layout = TurnLayout(ordered, tuple(sorted(ends)), trailers, self._control.pattern)
        self._check(layout)
        return layout

    def _header_at(self, roles: Sequence[str], index: int, reply: str, usual: set[str]) -> str | None:
        first_word = word.start() if (word := re.search("Zq", reply)) else len(reply)
        if index == 0 or roles[index - 1] == "system":
            # The first turn of a loop may also write the start of the whole text.
            found = [reply[: reply.index(h) + len(h)] for h in usual if h.strip() and h in reply[:first_word]]
            return max(found, key=len, default=None)
        prompt = self._prompt(roles[:index])
        if prompt is None:
            return None
        is_call = roles[index] in ("call", "calls", "told")
        if is_call and not prompt.strip():
            # A call has markup before its first word. Plain replies show whether there is a header.
            return None if roles[index - 1] != "user" else ""
        return self._header(prompt, reply, first_word)

    def _last_token(self, ending: str) -> str:
        """Return the control token that a text ends with, or the empty text."""
        tokens: list[str] = self._control.pattern.findall(ending)
        return tokens[-1] if tokens and ending.endswith(tokens[-1]) else ""

    def _trailers(self, endings: set[str]) -> tuple[tuple[str, str], ...]:
        """A special token that can end a reply by itself also ends one that goes on, as with a last EOS."""
        trailers = {
            (end, longer.removeprefix(ending))
            for ending, longer in permutations(endings, 2)
            if longer.startswith(ending) and (end := self._last_token(ending)) in self._control.special
        }
        return tuple(sorted(trailers, key=lambda pair: (-len(pair[1]), pair)))

    def _end_of(self, ending: str) -> set[str]:
        """Return the end-of-turn token of a reply, in a set that is empty if there is none."""
        if not self._last_token(ending):
            return set()
        tokens = self._control.pattern.findall(ending)
        first_question = self._trace(("user", "assistant"))
        assert first_question is not None
        opening = self._control.pattern.findall(first_question.text.partition("Zq")[0])[-1:]
        opens_next_turn = self._eos_token in tokens[:-1] or [tokens[-1]] == opening
        return set() if opens_next_turn and tokens[-1] != self._eos_token else {tokens[-1]}

    def _check(self, layout: TurnLayout) -> None:
        find = layout.tagged_ranges if self._template.has_tags else layout.traced_ranges
        for messages, trace, _, is_usual in self._probes():
            replies = {index for index, message in enumerate(messages) if message["role"] == "assistant"}
            try:
                ranges = find(trace, messages, replies)
            except UncertainTurnError as error:
                if not is_usual:
                    continue  # Such conversations will be dropped one by one.
                raise UnusableTemplateError(
                    f"writes no end-of-turn token of this tokenizer after a reply: "
                    f"{_outline(error.excerpt)!r}",
                    "End each reply with {{ eos_token }}, or with another of the tokenizer's special tokens.",
                ) from None
            for index, message in enumerate(messages):
                for word in _words(message):
                    if self._template.has_tags and "reasoning" in word:
                        continue  # The author of the tags decides whether reasoning is trained.
                    self._check_word(word, trace.text, ranges, index in replies)

    def _check_word(self, word: str, text: str, ranges: list[Range], is_generated: bool) -> None:
        for found in re.finditer(word, text):
            if any(start <= found.start() < stop for start, stop in ranges) == is_generated:
                continue
            if self._template.has_tags:
                fault = "leave out a reply" if is_generated else "take in a message that is not a reply"
                raise UnusableTemplateError(f"has generation tags that {fault}")
            raise UnusableTemplateError(
                "does not write each message in its own turn of a loop over `messages`"
            )

    # Control tokens

    def reply_tokens(self) -> frozenset[str]:
        """Return the control tokens that a reply is meant to contain: those of reasoning and of calls."""
        control, find = self._control, self._control.pattern.findall
        candidates = {*_THINK_TOKENS, *self._template.sought}
        candidates |= {*find("\0".join(self._template.constants))} - control.special
        framing = {self._eos_token}
        for messages, trace, _, _ in self._probes():
            outside, position = [], 0
            for start, stop, index in trace.stretches:
                if messages[index]["role"] != "assistant":
                    continue
                text = trace.text[start:stop]
                tokens = find(text)
                # Where a reply has several parts with a header each, a token before a header ends a part.
                framing.update(end for end, following in pairwise(tokens) if following == tokens[0])
                if "tool_calls" in messages[index]:
                    candidates.update(tokens)
                    framing.update(
                        control.special.intersection(tokens[-1:]) if stop == len(trace.text) else ()
                    )
                elif "reasoning_content" in messages[index]:
                    candidates.update(tokens)
                else:
                    framing.update(set(tokens) - _THINK_TOKENS - self._template.sought)
                outside.append(trace.text[position:start])
                position = stop
            framing.update(set(find("\0".join([*outside, trace.text[position:]]))) - _THINK_TOKENS)
        return frozenset(candidates.intersection(control.ids) - framing)


def _replies(messages: list[Message], trace: Trace) -> Iterator[tuple[int, str, str]]:
    """Yield each reply's index, its first stretch of text, and the text of the messages after that."""
    seen = set()
    for start, stop, index in trace.stretches:
        if messages[index]["role"] == "assistant" and index not in seen:
            seen.add(index)
            yield index, trace.text[start:stop], trace.text[stop : trace.stretches[-1][1]]


def _ending(reply: str) -> str:
    """Return what the template writes after the last of a reply's own words."""
    return re.split(r"Zq\w+", reply)[-1].rstrip()


def _without_think_tokens(text: str) -> str:
    return text.replace("<think>", "").replace("</think>", "")


def _outline(text: str) -> str:
    return re.sub(r"Zq\w+", "...", text)
