"""Learn from the probes how a template starts and ends a reply, and which control tokens belong inside one.

A template that leaves a reply's start or end uncertain is refused. Every word of a probe begins with `Zq`.
"""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, permutations

from prep.tokenizer.control import ControlTokens
from prep.transforms.chat.messages import Message
from prep.transforms.chat.probes import CALLS, Prober, UnusableTemplateError, words_in
from prep.transforms.chat.tracing import Trace
from prep.transforms.chat.turns import Range, TurnLayout, UncertainTurnError, role_before

_THINK_TOKENS = frozenset({"<think>", "</think>"})
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
"""A tag, a word, or any other character. A header never stops inside one."""


class ReplyProber:
    def __init__(self, prober: Prober, control: ControlTokens, eos_token: object) -> None:
        self._prober, self._template = prober, prober.template
        self._control, self._eos_token = control, eos_token

    def _prompt(self, roles: Sequence[str]) -> str | None:
        """Return the generation prompt: the text after the last message, or else what asking for it adds."""
        without, asked = self._prober.trace(roles), self._prober.trace(roles, prompt=True)
        if without is None or asked is None:
            return None
        if asked.segments and (tail := asked.text[asked.segments[-1][1] :]):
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
        for messages, trace, roles, is_usual in self._prober.accepted():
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
        is_call = roles[index] in CALLS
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
        first_question = self._prober.trace(("user", "assistant"))
        assert first_question is not None
        opening = self._control.pattern.findall(first_question.text.partition("Zq")[0])[-1:]
        opens_next_turn = self._eos_token in tokens[:-1] or [tokens[-1]] == opening
        return set() if opens_next_turn and tokens[-1] != self._eos_token else {tokens[-1]}

    def _check(self, layout: TurnLayout) -> None:
        find = layout.tagged_ranges if self._template.has_tags else layout.traced_ranges
        for messages, trace, _, is_usual in self._prober.accepted():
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
                for word in words_in(message):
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

    def reply_tokens(self) -> frozenset[str]:
        """Return the control tokens that a reply is meant to contain: those of reasoning and of calls."""
        control, find = self._control, self._control.pattern.findall
        candidates = {*_THINK_TOKENS, *self._template.sought}
        candidates |= {*find("\0".join(self._template.constants))} - control.special
        framing = {self._eos_token}
        for messages, trace, _, _ in self._prober.accepted():
            outside, position = [], 0
            for start, stop, index in trace.segments:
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
    """Yield each reply's index, its first segment of text, and the text of the messages after that."""
    seen = set()
    for start, stop, index in trace.segments:
        if messages[index]["role"] == "assistant" and index not in seen:
            seen.add(index)
            yield index, trace.text[start:stop], trace.text[stop : trace.segments[-1][1]]


def _ending(reply: str) -> str:
    """Return what the template writes after the last of a reply's own words."""
    return re.split(r"Zq\w+", reply)[-1].rstrip()


def _without_think_tokens(text: str) -> str:
    return text.replace("<think>", "").replace("</think>", "")


def _outline(text: str) -> str:
    return re.sub(r"Zq\w+", "...", text)
