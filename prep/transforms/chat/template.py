"""Render a conversation with a chat template: its text, the part to train on, and forged control text."""

import bisect
import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import jinja2

from prep.errors import UserError
from prep.tokenizer.control import ControlTokens
from prep.transforms.chat.forgery import ForgeryFinder, as_searchable, unused_marker
from prep.transforms.chat.messages import Message
from prep.transforms.chat.probes import Prober, UnusableTemplateError
from prep.transforms.chat.reply_probes import ReplyProber
from prep.transforms.chat.sandbox import TemplateLimitError
from prep.transforms.chat.tracing import Trace, TracedTemplate
from prep.transforms.chat.turns import Range, UncertainTurnError

DEFAULT_DATE = datetime.date(2025, 1, 1)
"""What `strftime_now` sees, so that the text does not depend on the day of the run."""

REASONS = {
    "template_error": "The template raised an error for the conversation, or passed a limit.",
    "no_trained_tokens": "The conversation has no reply to train on.",
    "tool_calls_omitted": "The template would leave out a tool call.",
    "tools_omitted": "The template would leave out the definitions of the tools.",
    "tool_results_omitted": "The template would leave out a tool's result.",
    "system_omitted": "The template would leave out a system message.",
    "message_omitted": "The template would leave out another message.",
    "uncertain_loss_mask": "The template writes a reply in a way that leaves its start or end uncertain.",
    "control_text_changes_turns": "The template would act on control text in a message.",
}

_INDEX = itemgetter(2)
_TAGS_REMEDY = (
    "use a copy of the template with {% generation %} and {% endgeneration %} around each reply and its "
    "end-of-turn token, such as TRL's NAME_training.jinja, or set train_on=all."
)


class Rendered(NamedTuple):
    """A conversation's text, with the values of the columns `TRAINED` and `LITERAL`."""

    text: str
    trained: list[int]
    literal: list[int]


class Unrenderable(NamedTuple):
    reason: str
    """One of `REASONS`."""
    detail: str


class _DroppedError(Exception):
    """Its arguments are those of `Unrenderable`."""


class ChatTemplate:
    """A checked template, for one thread. Its text is that of transformers' `apply_chat_template`."""

    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        control_tokens: ControlTokens,
        train_on: Literal["assistant", "last", "all"] = "assistant",
        date: datetime.date = DEFAULT_DATE,
        always_has_tools: bool = False,
    ) -> None:
        """`always_has_tools` is for a template named `tool_use`, which may fail without them."""
        self._arguments = (source, dict(variables), control_tokens, train_on, date, always_has_tools)
        self._train_on = train_on
        self._control = control_tokens.pattern
        try:
            self._template = template = TracedTemplate(source, variables, date)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has an error in line {error.lineno}: {error.message}"
            ) from None
        except (SyntaxError, RecursionError, MemoryError, ValueError) as error:
            raise UserError(f"The chat template cannot be compiled: {error}") from None
        try:
            prober = Prober(template, always_has_tools)
            replies = ReplyProber(prober, control_tokens, variables.get("eos_token"))
            in_replies = replies.reply_tokens()
        except (UnusableTemplateError, TemplateLimitError) as error:
            fault = f"was stopped, since {error}" if isinstance(error, TemplateLimitError) else error
            raise UserError(f"The chat template {fault}. Fix it, or use another template.") from None
        try:
            layout = replies.layout()
            self._find_replies = layout.tagged_ranges if template.has_tags else layout.traced_ranges
        except (UnusableTemplateError, TemplateLimitError) as error:
            if train_on != "all":
                edit = error.remedy if isinstance(error, UnusableTemplateError) else ""
                raise UserError(
                    f"The assistant's text cannot be found with certainty: the chat template {error}. "
                    + (f"{edit} Or {_TAGS_REMEDY}" if edit else f"Instead, {_TAGS_REMEDY}")
                ) from None
        self._form = prober.form
        self._omits_calls = functools.cache(prober.omits_calls)
        self._omits_tools = functools.cache(prober.omits_tools)
        self._omits_role = functools.lru_cache(256)(prober.omits_role)
        self._forgery = ForgeryFinder(control_tokens, in_replies, template.constants, template.sought)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatTemplate, self._arguments

    def may_forge(self, value: Any) -> bool:
        """Whether any string within a value holds control text, or might once the template has joined it."""
        return self._forgery.may_forge(as_searchable([], [value]))

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None) -> Rendered | Unrenderable:
        """Render OpenAI's form of messages, with their calls' arguments parsed. They are not changed."""
        try:
            return self._render(self._form.apply(messages), tools)
        except _DroppedError as dropped:
            return Unrenderable(*dropped.args)
        except UncertainTurnError as error:
            return Unrenderable("uncertain_loss_mask", str(error))
        except TemplateLimitError as error:
            return Unrenderable("template_error", f"the template was stopped, since {error}")

    def _render(self, messages: list[Message], tools: Any) -> Rendered:
        data = as_searchable(messages, tools)
        trace = self._trace(messages, tools, len(data))
        text = trace.text
        if " at 0x" in text and " at 0x" not in data:
            raise _DroppedError("template_error", "the template writes a Python object, and not its value")
        wanted = self._check_messages(messages, tools, trace)
        self._check_unplaced(messages, tools, trace, data)

        literal: list[Range] = []
        if self._forgery.may_forge(data):
            trained, literal = self._ranges_with_forgery(messages, tools, trace, wanted, data)
        else:
            trained = self._trained(trace, messages, wanted)
        if not trained:
            raise _DroppedError("no_trained_tokens", "")
        return Rendered(text, _byte_offsets(text, trained), _byte_offsets(text, literal) if literal else [])

    def _trace(self, messages: list[Message], tools: Any, size: int) -> Trace:
        try:
            return self._template.trace(messages, tools, size)
        except TemplateLimitError:
            raise
        except Exception as error:
            raise _DroppedError("template_error", str(error)[:500] or type(error).__name__) from None

    def _check_messages(self, messages: list[Message], tools: Any, trace: Trace) -> set[int]:
        """Drop the conversation if the template omits a part. Return the indexes of the trained messages."""
        replies = []
        written: dict[int, str] = {}
        for index, message in enumerate(messages):
            role = message.get("role")
            if role == "assistant":
                replies.append(index)
            elif role != "user" and self._omits_role(str(role), index == 0):
                raise _omission(messages, index)
            if message.get("tool_calls"):
                written = written or _texts_by_message(trace)
                self._check_calls(message, index, written.get(index, trace.text))
        if tools and self._omits_tools(bool(messages) and messages[0].get("role") == "system"):
            raise _DroppedError("tools_omitted", "")

        if self._train_on == "all":
            replies = list(range(len(messages)))
        elif self._train_on == "last":
            replies = replies[-1:]
        return {index for index in replies if len(messages[index]) <= 2 or _has_loss(messages[index])}

    def _check_unplaced(self, messages: list[Message], tools: Any, trace: Trace, data: str) -> None:
        """A message with no turn of its own must be written elsewhere, as a system message often is."""
        placed = set(map(_INDEX, trace.segments))
        if len(placed) == len(messages):
            return
        unseen, position = [], 0
        for index, message in enumerate(messages):
            if index not in placed:
                found = trace.text.find(_text_of(message).strip(), position)
                position = max(position, found)
                if found < 0:
                    unseen.append(index)
        if not unseen:
            return
        # The template may only have changed these texts. Digits in their place show whether it writes them.
        marker, marked = unused_marker(data + trace.text), list(messages)
        for index in unseen:
            marked[index] = self._form.apply([messages[index] | {"content": f"{marker}{index}x"}])[0]
        text = self._trace(marked, tools, len(data)).text
        if omitted := set(unseen).difference(map(int, re.findall(f"{marker}([0-9]+)", text))):
            raise _omission(messages, min(omitted))

    def _check_calls(self, message: Message, index: int, written: str) -> None:
        """`written` is the message's text, or the whole text where the template's loop cannot be traced."""
        calls = message["tool_calls"]
        if len(calls) > 1 and self._omits_calls("calls"):
            raise _DroppedError("tool_calls_omitted", f"message {index + 1} has {len(calls)} calls")
        names = [str(call.get("function", call).get("name")) for call in calls]
        # A template may escape or split a name that is not a plain word.
        is_missing = any(name not in written and name.isidentifier() and name.isascii() for name in names)
        if is_missing or self._omits_calls("told" if message.get("content") else "call"):
            raise _DroppedError("tool_calls_omitted", f"message {index + 1}")

    def _trained(self, trace: Trace, messages: list[Message], wanted: set[int]) -> list[Range]:
        if self._train_on == "all":
            return _all_but_unwanted(trace, len(messages), wanted)
        if not self._template.has_tags and (missing := wanted.difference(map(_INDEX, trace.segments))):
            raise _omission(messages, min(missing))
        return self._find_replies(trace, messages, wanted)

    def _ranges_with_forgery(
        self, messages: list[Message], tools: Any, trace: Trace, wanted: set[int], data: str
    ) -> tuple[list[Range], list[Range]]:
        """Return the trained and the literal ranges, from a second render with the data's markers."""
        marker = unused_marker(data + trace.text)
        marked_messages, marked_tools = self._forgery.marked(messages, tools, marker)
        if marked_messages == messages and marked_tools == tools:
            return self._trained(trace, messages, wanted), []
        marked = self._trace(marked_messages, marked_tools, len(data) * len(marker))
        pieces = marked.text.split(marker)
        if "".join(pieces) != trace.text:
            # The template has noticed the markers. That is harmless if it escapes control text by itself.
            if self._control.findall(marked.text) != self._control.findall(trace.text):
                raise _DroppedError("control_text_changes_turns", "")
            return self._trained(trace, messages, wanted), []
        after = list(accumulate(map(len, pieces[:-1])))
        markers = [position + count * len(marker) for count, position in enumerate(after)]

        def unmarked(position: int) -> int:
            return position - len(marker) * bisect.bisect_left(markers, position)

        trained = self._trained(marked, marked_messages, wanted)
        literal = self._forgery.forged(trace.text, [position - 1 for position in after])
        return [(unmarked(start), unmarked(stop)) for start, stop in trained], literal


def _omission(messages: list[Message], index: int) -> _DroppedError:
    role = str(messages[index].get("role"))
    reason = {"tool": "tool_results_omitted", "system": "system_omitted"}.get(role, "message_omitted")
    return _DroppedError(reason, f"message {index + 1}, of the role {role!r}")


def _texts_by_message(trace: Trace) -> dict[int, str]:
    texts: dict[int, str] = {}
    for start, stop, index in trace.segments:
        texts[index] = texts.get(index, "") + trace.text[start:stop]
    return texts


def _text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _has_loss(message: Message) -> bool:
    return bool(message.get("loss", True)) and message.get("weight") != 0


def _all_but_unwanted(trace: Trace, messages: int, wanted: set[int]) -> list[Range]:
    unplaced = set(range(messages)) - wanted - {index for _, _, index in trace.segments}
    if unplaced:
        raise UncertainTurnError(f"message {min(unplaced) + 1} has no loss, but has no turn of its own")
    if not wanted:
        return []
    edges = [edge for *bounds, index in trace.segments if index not in wanted for edge in bounds]
    edges = [0, *edges, len(trace.text)]
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


def _byte_offsets(text: str, ranges: list[Range]) -> list[int]:
    """Return ranges of characters as flat offsets into the UTF-8 text. Ranges that touch become one."""
    offsets: list[int] = []
    for start, stop in ranges:
        if offsets and offsets[-1] >= start:
            offsets[-1] = stop
        elif start < stop:
            offsets += (start, stop)
    if text.isascii():
        return offsets
    position = size = 0
    for at, offset in enumerate(offsets):
        size += len(text[position:offset].encode("utf-8", "surrogatepass"))
        position, offsets[at] = offset, size
    return offsets
