"""The transform `chat`: its options, and how it turns a batch of records into rendered text and ranges."""

import datetime
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import with_columns
from prep.errors import UserError
from prep.records import LITERAL, NOTE_PREFIX, RANGES, TRAINED, Column, Records, is_kept
from prep.sources import json_column
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.built_in import MarkupWriter
from prep.transforms.chat import template as rendering
from prep.transforms.chat.columns import (
    NO_CONVERSATION,
    TOOLS,
    VARIABLES,
    ColumnChoiceError,
    Conversation,
    Fields,
    is_empty,
    names_to_read,
    read_conversation,
)
from prep.transforms.chat.messages import (
    HAS_MEDIA,
    MALFORMED,
    MEDIA_KEYS,
    UNKNOWN_ROLE,
    ConversationError,
    Message,
    read_tools,
    said_in,
)
from prep.transforms.chat.origin import DEFAULT, TOOL_USE, read_template, stored_templates
from prep.transforms.chat.template import ChatTemplate, Rendered, Unrenderable
from prep.transforms.crawl.pii import Pii
from prep.transforms.hashes import COMPARED
from prep.transforms.user_calls import TransformError
from prep.transforms.verdicts import DropVerdict, with_verdicts

REASONS = {
    NO_CONVERSATION: "It has no messages, or a prompt without a reply",
    MALFORMED: "A message, a tool call or a tool is not in a known form",
    UNKNOWN_ROLE: "A message's role is none of system, user, assistant and tool, under any usual name",
    HAS_MEDIA: "It has an image, audio or video",
}
SHOWN = "chat:shown"
"""The text as the transforms before `chat` got it."""
TEMPLATES_KEPT = 64
"""A template is probed for each set of variables that the records bring."""
_NO_MEDIA = (None, "", "[]", "{}", "null", "false", "0")
_SET_BY_CHAT = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Chat(MarkupWriter):
    column: tuple[str, ...] = ()
    """That of the messages, or those of the prompt and the reply. By default the usual names are tried."""
    template: str | None = None
    """A path, a URI or the text. Once it is pinned, the text. By default the tokenizer's own."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    too_long: Literal["drop", "cut"] = "drop"
    date: str = rendering.DEFAULT_DATE.isoformat()
    variables: Mapping[str, bool | int | float | str] = field(default_factory=dict)

    stored_as_pinned: ClassVar[tuple[str, ...]] = ("template",)

    @property
    def cuts_too_long(self) -> bool:
        return self.too_long == "cut"

    @property
    def reads(self) -> tuple[Column, ...]:
        """An image's bytes are no JSON. As a label, any value shows that there is one."""
        media = (Column(name, "label", required=False) for name in MEDIA_KEYS)
        return *self.json_columns, *media

    @property
    def json_columns(self) -> list[Column]:
        return [Column(name, "json", required=False) for name in names_to_read(self.column)]

    @property
    def reasons(self) -> Mapping[str, str]:
        return {**REASONS, **rendering.REASONS}

    def pin(self) -> "PinnedChat":
        if len(self.column) > 2 or len(set(self.column)) < len(self.column):
            raise UserError("column takes the column of the messages, or two: the prompt's and the reply's.")
        if taken := [name for name in _SET_BY_CHAT if name in self.variables]:
            raise UserError(f"variables.{taken[0]} is set for each conversation. Remove it.")
        try:
            date = datetime.date.fromisoformat(self.date).isoformat()
        except ValueError:
            raise UserError(f"date={self.date} is not a date. Write it as YYYY-MM-DD.") from None
        template = None if self.template is None else read_template(self.template)
        return replace(PinnedChat(**vars(self)), date=date, template=template)


@dataclass(frozen=True)
class PinnedChat(Chat):
    """With what the job has found, which is no option."""

    key: str = "source.transforms.chat"
    scrubbers: tuple[Pii, ...] = ()
    """The source's `pii`. It must run on the messages, since it would move the ranges of a rendered text."""
    adds_compared_text: bool = False
    """For MinHash, which would otherwise find conversations alike for their template or system prompt."""
    expects_tools: bool = False
    """The first records have tools. Otherwise a bad `tool_use` template is no reason to refuse the job."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """The text of each template, by name."""
    tokens: Mapping[str, str] = field(default_factory=dict)
    control: ControlTokens | None = field(default=None, repr=False)

    @property
    def identity(self) -> object:
        """The tokenizer's hash stands for its control tokens, and `pii` has an entry of its own."""
        return replace(
            self, key="", scrubbers=(), adds_compared_text=False, expects_tools=False, control=None
        )

    def with_tokenizer(self, tokenizer: TokenizerSpec) -> "PinnedChat":
        sources, tokens = stored_templates(tokenizer)
        pinned = replace(self, sources=sources, tokens=tokens, control=ControlTokens.of(tokenizer.definition))
        pinned.compile(DEFAULT, {})  # To refuse it before any work.
        if self.expects_tools and TOOL_USE in sources:
            pinned.compile_for_tools()
        return pinned

    def compile_for_tools(self) -> ChatTemplate:
        try:
            return self.compile(TOOL_USE, {})
        except UserError as error:
            raise UserError(f"tools need the template {TOOL_USE}, which is refused. {error}") from None

    def compile(self, name: str, variables: Fields) -> ChatTemplate:
        assert self.control, "it has yet to learn of the tokenizer"
        variables = {**self.tokens, **self.variables, **variables}
        date = datetime.date.fromisoformat(self.date)
        return ChatTemplate(
            self.sources[name], variables, self.control, self.train_on, date, name == TOOL_USE
        )

    def conversations(self, records: Records) -> Iterator[tuple[int, Conversation | ConversationError]]:
        """Read each record that is kept so far."""
        named, trains_prompts = self.column, self.train_on == "all"
        for at, fields in self.fields_of(records):
            try:
                conversation = read_conversation(fields, named, trains_prompts)
                yield at, self._scrubbed(conversation) if self.scrubbers else conversation
            except ConversationError as error:
                yield at, error
            except RecursionError:
                yield at, ConversationError("it is nested too deeply")
            except ColumnChoiceError as error:
                raise TransformError(str(error).replace("{column}", f"{self.key}.column"), at) from None

    def fields_of(self, records: Records) -> Iterator[tuple[int, Fields]]:
        """Yield the values that are not empty. A column of media has the value True."""
        filled = {
            each: records[each.field] for each in self.reads if records[each.field].null_count < len(records)
        }
        columns = [(each.name, _as_json(values, each).to_pylist()) for each, values in filled.items()]
        for at in np.flatnonzero(is_kept(records)).tolist():
            fields = {}
            for name, values in columns:
                if values[at] and not is_empty(value := json_column.loads(values[at])):
                    fields[name] = value
            yield at, fields

    def _scrubbed(self, conversation: Conversation) -> Conversation:
        def scrub(value: Any) -> Any:
            if isinstance(value, str):
                return self.scrub_text(value)
            if isinstance(value, dict):
                return {scrub(key): scrub(each) for key, each in value.items()}
            return list(map(scrub, value)) if isinstance(value, list) else value

        return Conversation(*map(scrub, conversation))

    def scrub_text(self, text: str) -> str:
        for each in self.scrubbers:
            text = each.mask(text)
        return text

    def as_read(self, records: Records, at: int) -> str:
        """Return the text by which the report and `output.dropped` show a record that is not rendered."""
        values = ((each.name, records[each.field][at].as_py()) for each in self.json_columns)
        fields = {name: json_column.loads(value) for name, value in values if value}
        return self.scrub_text(json_column.dumps(fields).decode().lstrip())

    def load(self) -> Callable[[Records], Records]:
        return _Renderer(self)


def _as_json(values: pa.ChunkedArray, column: Column) -> pa.ChunkedArray:
    if column.kind == "json":
        return values
    return pc.if_else(pc.is_in(values, pa.array(_NO_MEDIA, values.type)), None, b"true")


class _Renderer:
    def __init__(self, chat: PinnedChat) -> None:
        self._chat = chat
        self._plain = {DEFAULT: chat.compile(DEFAULT, {})}
        self._template = lru_cache(TEMPLATES_KEPT)(self._compile)

    def _compile(self, name: str, variables: bytes) -> ChatTemplate | Unrenderable:
        own = json_column.loads(variables) or {}
        # A template trusts its variables. A record's are data, and so must not be able to forge a turn.
        names_a_token = any(key.endswith("_token") or key in _SET_BY_CHAT for key in own)
        if names_a_token or self._plain[name].may_forge(own):
            return Unrenderable(MALFORMED, f"{VARIABLES} holds control text, or sets a token or the messages")
        try:
            return self._chat.compile(name, own)
        except UserError as error:
            return Unrenderable("template_error", str(error))

    def _render(self, conversation: Conversation, at: int) -> Rendered | Unrenderable:
        messages, tools, variables = conversation
        name = TOOL_USE if tools and TOOL_USE in self._chat.sources else DEFAULT
        if name not in self._plain:
            try:
                self._plain[name] = self._chat.compile_for_tools()
            except UserError as error:
                raise TransformError(str(error), at) from None
        if not variables:
            return self._plain[name].render(messages, tools)
        template = self._template(name, json_column.dumps(variables))
        return template if isinstance(template, Unrenderable) else template.render(messages, tools)

    def __call__(self, records: Records) -> Records:
        self._refuse_changed_text(records)
        count = len(records)
        texts: list[str | None] = [None] * count
        compared: list[str | None] = [None] * count
        trained: list[list[int] | None] = [None] * count
        literal: list[list[int] | None] = [None] * count
        verdicts: list[DropVerdict | None] = [None] * count
        lost_reasoning = np.zeros(count, np.int64)
        for at, found in self._chat.conversations(records):
            result = found if isinstance(found, ConversationError) else self._render(found, at)
            if isinstance(found, Conversation) and isinstance(result, Rendered):
                omitted = _omitted_keys(found.messages, result.text)
                if refusal := _refusal_for(omitted):
                    result = refusal
                elif omitted:
                    lost_reasoning[at] = 1
            if not isinstance(result, Rendered):
                verdicts[at] = DropVerdict(result.reason, result.detail)
                texts[at] = self._chat.as_read(records, at)
                continue
            texts[at], trained[at], literal[at] = result.text, result.trained, result.literal
            if self._chat.adds_compared_text and isinstance(found, Conversation):
                compared[at] = said_in(found.messages, with_system=False)
        columns = {
            "text": pa.array(texts, pa.large_string()),
            TRAINED: pa.array(trained, RANGES),
            LITERAL: pa.array(literal, RANGES),
        }
        if self._chat.adds_compared_text:
            columns[COMPARED] = pa.array(compared, pa.large_string())
        if lost_reasoning.any():
            columns[f"{NOTE_PREFIX}reasoning_omitted"] = pa.array(lost_reasoning)
        return with_verdicts(with_columns(records, columns), verdicts)

    def _refuse_changed_text(self, records: Records) -> None:
        if SHOWN not in records.column_names:
            return
        is_same = np.asarray(pc.equal(records["text"], records[SHOWN]).fill_null(False))
        for at in np.flatnonzero(is_kept(records) & ~is_same).tolist():
            raise TransformError(
                f"a transform before {self._chat.key} has changed its text, which is only a view of the "
                "messages. Remove that transform, or have it set the column that holds them.",
                at,
            )


def _omitted_keys(messages: list[Message], text: str) -> list[str]:
    """Look in the text for what only some templates write: reasoning, and OLMo's form of calls and tools."""
    sought = []
    for message in messages:
        content = message.get("content")
        if len(message) > 2 or content is None:
            sought += [(key, str(message.get(key) or "")) for key in ("reasoning_content", "function_calls")]
            sought += [(key, name) for key in TOOLS if key in message for name in _tool_names(message[key])]
        if content and message["role"] == "assistant" and "</think>" in content:
            sought.append(("content", content.partition("</think>")[0].rpartition("<think>")[2]))
    return [key for key, value in sought if value.strip() not in text] if sought else []


def _refusal_for(omitted_keys: list[str]) -> Unrenderable | None:
    """A conversation may lose its reasoning, but not its calls or its tools."""
    if "function_calls" in omitted_keys:
        return Unrenderable("tool_calls_omitted", "they are text, under the key function_calls")
    if keys := [key for key in TOOLS if key in omitted_keys]:
        return Unrenderable("tools_omitted", f"they are in a message, under the key {keys[0]}")
    return None


def _tool_names(tools: Any) -> list[str]:
    try:
        return [tool["function"]["name"] for tool in read_tools(tools) or () if tool.get("function")]
    except ConversationError:
        return [str(tools)]
