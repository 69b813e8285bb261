"""Find the control tokens in a conversation's text that came from its data, and not from the template.

A template may trim, cut and join strings, so searching the data is not enough: `<|im_` and `end|>` can meet.
Instead a marker is put after each character of the data at which a control token might begin, and the
conversation is rendered a second time. A control token that covers such a character is forged. One search of
the data's JSON shows that most conversations have no such character.
"""

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

import orjson

from prep.tokenizer.control import ControlTokens
from prep.transforms.chat.messages import Message

_ROLES = ("assistant", "developer", "system", "tool", "user")
_KEYS = ("content", "messages", "role", "tool_call_id", "tool_calls", "tools")
"""Templates write these roles on purpose, as in `<|user|>`, and only look these keys up."""
_START_LENGTH = 4
"""So many characters of a token are compared. More would make the patterns large, and save few renders."""
_SPACE_IN_JSON = r"(?:\\u....|\\[a-z]|\s)*+"
_END_OF_JSON_STRING = r'"[,:\]}]'


def _any_of(texts: Iterable[str]) -> str:
    return (
        "(?:"
        + ("|".join(map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text)))) or "(?!)")
        + ")"
    )


def _starts(tokens: Iterable[str], then: str) -> str:
    """Return a pattern for the start of any of `tokens`, or for less of it with `then` after that."""
    starts = {token[:_START_LENGTH] for token in tokens}
    shorter = {start[:length] for start in starts for length in range(len(start))}
    return f"(?i:{_any_of(starts)}|{_any_of(shorter)}(?:{then}))"


class ForgeryFinder:
    def __init__(
        self, control: ControlTokens, in_replies: frozenset[str], constants: set[str], sought: set[str]
    ) -> None:
        """`constants` are the template's own texts, and `sought` those that it can cut out of a string."""
        self._control = control.pattern
        self._in_replies = in_replies

        # A token that begins in the data: whole, at the end of a string, or before text that may be cut out.
        openers = {token[0] for token in control.ids}
        cut_out = _any_of({text[0] for text in sought} | (openers if sought else set()))
        escaped = _any_of(json.dumps(text[0], ensure_ascii=False)[1:-1] for text in sought)
        then_in_text = rf"{cut_out}|\s*+(?:\Z|{cut_out})"
        then_in_json = rf"{cut_out}|{escaped}|{_SPACE_IN_JSON}(?:{_END_OF_JSON_STRING}|{cut_out}|{escaped})"
        self._json_patterns = []
        in_text = []
        for opener in sorted(openers):
            rests = [token[1:] for token in control.ids if token[0] == opener]
            self._json_patterns.append((opener, re.compile(re.escape(opener) + _starts(rests, then_in_json))))
            in_text.append(f"{re.escape(opener)}(?={_starts(rests, then_in_text)})")
        self._openers = re.compile("|".join(in_text) or "(?!)")

        # A token that the template begins and the data completes, as in `'<|' + role + '|>'`.
        endings = {
            text[-length:] for text in constants for length in range(1, 32) if text[-length:][:1] in openers
        }
        rests = [
            token[len(ending) :].lower()
            for ending in endings
            for token in control.ids
            if token.startswith(ending) and token != ending
        ]
        self._rests = tuple(set(rests))
        self._parts_of_rests = {rest[:length] for rest in rests for length in range(1, len(rest))}
        usual = f'(?<="role":"){_any_of(_ROLES)}"|{_any_of(_KEYS)}":'
        start = _starts(rests, _SPACE_IN_JSON + _END_OF_JSON_STRING)
        # Testing the first character by itself spares most strings the rest of the pattern.
        first = re.escape("".join(sorted({rest[0] for rest in rests})))
        self._completing = re.compile(rf'"(?i:(?=[\s\\{first}]))(?!{usual}){_SPACE_IN_JSON}(?=[^"]){start}')

    def may_forge(self, searchable: str) -> bool:
        for opener, pattern in self._json_patterns:
            if opener in searchable and pattern.search(searchable):
                return True
        # An escaped quote begins no string, and tools' results are full of them.
        return bool(self._rests and self._completing.search(searchable.replace('\\"', "'")))

    def marked(self, messages: list[Message], tools: Any, marker: str) -> tuple[list[Message], Any]:
        return [self._marked_message(message, marker) for message in messages], self._marked(tools, marker)

    def _marked_message(self, message: Message, marker: str) -> Message:
        marked = {}
        for key, value in message.items():
            is_reply = key == "content" and message.get("role") == "assistant"
            is_usual_role = key == "role" and value in _ROLES
            marked[key] = value if is_usual_role else self._marked(value, marker, is_reply)
        return marked

    def _marked(self, value: Any, marker: str, is_reply: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                self._marked(key, marker): self._marked(item, marker, is_reply) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._marked(item, marker, is_reply) for item in value]
        if not isinstance(value, str):
            return value

        def mark(opener: re.Match[str]) -> str:
            token = self._control.match(value, opener.start()) if is_reply else None
            return opener[0] if token and token[0] in self._in_replies else opener[0] + marker

        marked = self._openers.sub(mark, value)
        if self._rests:
            bare = value.strip().lower()
            if bare in self._parts_of_rests or bare.startswith(self._rests):
                first = len(value) - len(value.lstrip()) + 1
                marked = marked[:first] + marker + marked[first:]
        return marked

    def forged(self, text: str, from_data: list[int]) -> list[tuple[int, int]]:
        """Return the control tokens of `text` that cover any of the sorted positions `from_data`."""
        ranges, remaining = [], iter(from_data)
        position = next(remaining, None)
        for token in self._control.finditer(text):
            while position is not None and position < token.start():
                position = next(remaining, None)
            if position is not None and position < token.end():
                ranges.append(token.span())
        return ranges


def as_searchable(messages: list[Message], tools: Any) -> str:
    """Return all strings of a conversation in one, each between quotes, as JSON has them."""
    texts = [
        message["content"]
        for message in messages
        if len(message) == 2 and message.get("role") in _ROLES and type(message.get("content")) is str
    ]
    if len(texts) == len(messages) and not tools:
        # This is much quicker. Without JSON's escapes the patterns find more, but never less.
        return '"' + '","'.join(texts) + '",'
    data = {"messages": messages, "tools": tools}
    try:
        return orjson.dumps(data).decode()
    except TypeError:  # Numbers of more than 64 bits, mostly.
        return json.dumps(data, ensure_ascii=False, separators=(",", ":"), default=str)


def unused_marker(text: str) -> str:
    """Return digits that are not in `text`, and cannot overlap themselves. No filter escapes digits."""
    used = set(re.findall("9[0-8]{11}", text))
    candidates = (f"9{number:011o}" for number in itertools.count(0o31415265357))
    return next(marker for marker in candidates if marker not in used)
