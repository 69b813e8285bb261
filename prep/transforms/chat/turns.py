"""From the text that a template writes for an assistant's message to the part of it that the model generates.

That part starts after the header, which at inference is the generation prompt, and stops with the end-of-turn
token. `reply_probes` finds a template's headers and end tokens. Every reply of every conversation is
checked against them here.
"""

import bisect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from prep.transforms.chat.messages import Message
from prep.transforms.chat.tracing import NO_MESSAGE, Trace

Range = tuple[int, int]


class UncertainTurnError(Exception):
    """A reply is not written as the probes' replies were. The message quotes none of the data."""

    def __init__(self, message: str, excerpt: str = "") -> None:
        super().__init__(message)
        self.excerpt = excerpt


def role_before(messages: Sequence[Message], index: int) -> str:
    """Return the role that decides the header of the reply at `index`."""
    if index == 0:
        return "start"
    role = messages[index - 1].get("role")
    if role in ("system", "developer"):
        return "system"
    return role if role in ("tool", "assistant") else "user"


@dataclass(frozen=True)
class TurnLayout:
    headers: Mapping[str, tuple[str, ...]]
    """What can start a reply, by `role_before`, the longest first. Mistral's header is the empty text."""
    ends: tuple[str, ...]
    """The end-of-turn tokens."""
    trailers: tuple[tuple[str, str], ...]
    """An end-of-turn token, and what follows it in only some replies, such as an EOS after the last."""
    control: re.Pattern[str]

    def header_end(self, text: str, start: int, stop: int, before: str) -> int | None:
        for header in self.headers[before]:
            if text.startswith(header, start, stop):
                return start + len(header)
        return None

    def turn_end(self, text: str, start: int, stop: int) -> int | None:
        """Return where the end-of-turn token stops, if only white space or a trailer follows it."""
        while stop > start and text[stop - 1].isspace():
            stop -= 1
        for end, trailer in self.trailers:
            if text.endswith(end + trailer, start, stop):
                return stop - len(trailer)
        return stop if text.endswith(self.ends, start, stop) else None

    def traced_ranges(self, trace: Trace, messages: Sequence[Message], wanted: set[int]) -> list[Range]:
        """Return the generated text of the replies whose indexes are `wanted`."""
        text, segments = trace.text, trace.segments
        ranges = []
        begun = set()
        for position, (start, stop, index) in enumerate(segments):
            if index not in wanted:
                continue
            is_resumed = index in begun
            begun.add(index)
            if not is_resumed:
                after_header = self.header_end(text, start, stop, role_before(messages, index))
                if after_header is None:
                    raise UncertainTurnError(f"message {index + 1} has no known header", text[start:stop])
                start = after_header
            end = self.turn_end(text, start, stop)
            if end is None:
                end = self._end_before_result(trace, messages, position)
            if end is None and is_resumed:
                # Text after a tool's result, in a turn that the next reply continues.
                end = stop
            if end is None:
                raise UncertainTurnError(f"message {index + 1} has no end-of-turn token", text[start:stop])
            ranges.append((start, end))
        return ranges

    def _end_before_result(self, trace: Trace, messages: Sequence[Message], position: int) -> int | None:
        """Gemma 4 writes a tool's result inside the model's turn, and stops at the token that opens it."""
        if position + 1 == len(trace.segments):
            return None
        start, _, index = trace.segments[position + 1]
        token = self.control.match(trace.text, start)
        is_adjacent = start == trace.segments[position][1] and messages[index].get("role") == "tool"
        return token.end() if is_adjacent and token and token[0] in self.ends else None

    def tagged_ranges(self, trace: Trace, messages: Sequence[Message], wanted: set[int]) -> list[Range]:
        """Return the same by the generation tags, but with no header, and up to the end-of-turn token."""
        text = trace.text
        replies = [index for index, message in enumerate(messages) if message.get("role") == "assistant"]
        headers: dict[int, Range] = {}
        for start, stop, index in trace.segments:
            if index in wanted and index not in headers:
                headers[index] = (
                    start,
                    self.header_end(text, start, stop, role_before(messages, index)) or start,
                )

        tagged = trace.tagged
        if not trace.segments and len(tagged) == len(replies):
            # The template loops over messages of its own making, and has kept the replies apart.
            tagged = [(start, stop, at) for (start, stop, _), at in zip(tagged, replies, strict=True)]
        blocks: list[tuple[int, int, int]] = []
        for start, stop, index in tagged:
            if index == NO_MESSAGE and len(wanted) < len(replies):
                raise UncertainTurnError("its generation tags stand outside a loop over the messages")
            # Tags may stand in a later message, for a token that ends the reply before it.
            earlier = bisect.bisect_right(replies, index)
            if index != NO_MESSAGE and (not earlier or replies[earlier - 1] not in wanted):
                continue
            if blocks and blocks[-1][1:] == (start, index):
                start = blocks.pop()[0]
            blocks.append((start, stop, index))
        ranges = []
        for start, stop, index in blocks:
            header_start, header_stop = headers.get(index, (start, start))
            # Tags that begin further on in a header do so on purpose, to train a `<think>` that it ends with.
            if start == header_start or text[start:header_stop].isspace():
                start = header_stop
            stop = self.turn_end(text, start, stop) or self._end_after_tags(text, stop) or stop
            if start < stop:
                ranges.append((start, stop))
        return ranges

    def _end_after_tags(self, text: str, stop: int) -> int | None:
        """Tags often close before the end-of-turn token. A model that is trained so never stops."""
        while text[stop : stop + 1].isspace():
            stop += 1
        token = self.control.match(text, stop)
        return token.end() if token and token[0] in self.ends else None
