"""Messages and tools as data sets write them, brought into the one form that chat templates take.

That is OpenAI's: a `role`, text as `content`, `reasoning_content`, and `tool_calls` whose arguments are an
object. A message that already has this form keeps its other keys and their order, since templates print some.
"""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from prep.sources import json_column

Message = dict[str, Any]

MALFORMED, UNKNOWN_ROLE, HAS_MEDIA = "malformed_conversation", "unknown_role", "has_media"
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
CALL = "function_call"
"""ShareGPT's role for an assistant's message that is a tool call."""
ROLES = {
    **{role: role for role in ("system", "developer", "environment")},
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response", "tool_result"], "tool"),
    **dict.fromkeys([CALL, "tool_call"], CALL),
}
_PLAIN_ROLES = ("user", "assistant", "system")
_PLAIN_SHAREGPT_ROLES = ("human", "gpt", "system")
_LOSS_KEYS = dict.fromkeys(["loss", "weight", "loss_weight", "train", "training"], False) | {"masked": True}
"""Each with the value that takes the loss off a message."""
_SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args", "params")
_ABOUT_A_CALL = ("name", "id", "call_id", "type", "index")
_KNOWN_KEYS = {*ROLE_KEYS, *CONTENT_KEYS, *REASONING_KEYS, *_LOSS_KEYS, *_CALL_KEYS, *MEDIA_KEYS}
_MEDIA_WORDS = ("image", "video", "audio", "file", "document")


class ConversationError(Exception):
    """Why a record is dropped. The detail quotes no message, since `pii` has not seen them yet."""

    def __init__(self, detail: str, reason: str = MALFORMED) -> None:
        super().__init__(detail, reason)
        self.detail, self.reason = detail, reason


def unquoted(value: Any) -> Any:
    """Return the list or the object that a string holds, as JSON or as pandas prints it. Else the value."""
    if type(value) is not str or not value.lstrip().startswith(("[", "{", '"')):
        return value
    try:
        inner = unquoted(json_column.parse(value))
    except ValueError:
        inner = _printed_by_python(value)
    return inner if isinstance(inner, list | dict) else value


def _printed_by_python(text: str) -> Any:
    failures = ValueError, TypeError, SyntaxError, MemoryError, RecursionError
    with suppress(*failures), warnings.catch_warnings(action="ignore"):
        return json_column.loads(json_column.dumps(ast.literal_eval(text.strip())))
    return None


def has_role(item: object) -> bool:
    return isinstance(item, dict) and any(key.strip().lower() in ROLE_KEYS for key in item)


def are_plain(items: list[Any]) -> bool:
    """Whether each is just a usual role and a text, as most are. Those need no change."""
    for item in items:
        is_pair = type(item) is dict and len(item) == 2
        if not is_pair or item.get("role") not in _PLAIN_ROLES or type(item.get("content")) is not str:
            return False
    return True


def has_call_role(item: object) -> bool:
    return isinstance(item, dict) and any(ROLES.get(str(item.get(key)).lower()) == CALL for key in ROLE_KEYS)


def read_message(item: Message) -> list[Message]:
    """Return one message, or several if its parts are tools' results."""
    if are_plain([item]):
        return [item]
    if len(item) == 2 and type(item.get("value")) is str and item.get("from") in _PLAIN_SHAREGPT_ROLES:
        return [{"role": ROLES[item["from"]], "content": item["value"]}]
    fields = {_spelling(key): value for key, value in item.items() if value is not None}
    named = _take(fields, ROLE_KEYS)
    if not (role := ROLES.get(str(named).strip().lower())):
        raise ConversationError(f"a message has the role {str(named)[:40]!r}", UNKNOWN_ROLE)
    content = _take(fields, CONTENT_KEYS)
    message: Message = {"role": "assistant" if role == CALL else role}
    results: list[Message] = []
    if role == CALL and content is not None:
        if calls := _calls(content):
            message["tool_calls"] = calls
    elif isinstance(content, str):
        message["content"] = content
    elif content is not None:
        results = _read_content(content, message)
    if fields:
        _read_other_keys(fields, message)
    if message.keys() & {"content", "tool_calls", "reasoning_content", "function_calls"}:
        return [*results, message]
    if not results:
        raise ConversationError(f"a message of the role {role} has no content")
    return results


def _spelling(key: str) -> str:
    return folded if (folded := key.strip().lower()) in _KNOWN_KEYS else key


def _take(fields: Message, keys: tuple[str, ...]) -> Any:
    """Remove all of these keys. Return the first value that is not empty, or else the first."""
    values = [fields.pop(key) for key in keys if key in fields]
    return next(filter(None, values), values[0]) if values else None


def _read_other_keys(fields: Message, message: Message) -> None:
    if _take(fields, MEDIA_KEYS):
        raise ConversationError("a message has an image, audio or video", HAS_MEDIA)
    if reasoning := _take(fields, REASONING_KEYS):
        message["reasoning_content"] = as_text(reasoning, "a message's reasoning")
    if calls := _calls(_take(fields, _CALL_KEYS)):
        message["tool_calls"] = calls
    for key, without_loss in _LOSS_KEYS.items():
        if key not in fields:
            continue
        if (value := _SWITCHES.get(str(fields.pop(key)).lower())) is None:
            raise ConversationError(f"a message's {key} is neither 0 nor 1, which a loss mask cannot hold")
        if value == without_loss:
            message["loss"] = False
    message.update(fields)


def as_text(value: object, what: str) -> str:
    """A number is text too: a file's format may have made one of an answer such as 42."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    raise ConversationError(f"{what} is {'a list' if isinstance(value, list) else 'an object'}, and not text")


def _read_content(content: Any, message: Message) -> list[Message]:
    """Fill a message in from content that is not a string. Return the tools' results among its parts."""
    parts = content if isinstance(content, list) else [content]
    if message["role"] == "tool" and not (parts and all(map(_is_part, parts))):
        message["content"] = json.dumps(content, ensure_ascii=False)
        return []
    results = []
    for part in parts:
        if not isinstance(part, dict):
            _append(message, "content", as_text(part, "a part of a message"))
            continue
        kind = str(part.get("type") or "text").lower()
        if any(word in kind for word in _MEDIA_WORDS) or any(map(part.get, (*MEDIA_KEYS, "image_url"))):
            raise ConversationError("a message has an image, audio, video or a file", HAS_MEDIA)
        value = next((part[key] for key in (*CONTENT_KEYS, kind) if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text") and value is not None:
            _append(message, "content", as_text(value, "a part of a message"))
        elif kind in REASONING_KEYS and value is not None:
            _append(message, "reasoning_content", as_text(value, "a message's reasoning"))
        elif kind in ("tool_call", "tool_use", CALL):
            message.setdefault("tool_calls", []).extend(_calls(part if value is None else value))
        elif kind == "tool_result":
            result = {"role": "tool", "content": value or "", "tool_call_id": part.get("tool_use_id")}
            results += read_message(result)
        else:
            raise ConversationError(f"a message has a part of the type {kind[:40]!r}, with no text")
    return results


def _is_part(item: object) -> bool:
    """Tell a part of a tool's result from data that happens to have a `type`."""
    kinds = ("text", "image", "image_url", "audio", "video")
    return isinstance(item, dict) and item.get("type") in kinds and item.keys() <= {"type", "value", *kinds}


def _append(message: Message, key: str, text: str) -> None:
    message[key] = message.get(key, "") + text


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Take one object or a list of them. Either may be given as a string."""
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    value = unquoted(value)
    items = list(map(unquoted, value)) if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise ConversationError(f"{what} is not a JSON object")
    return items


def _calls(value: Any) -> list[dict[str, Any]]:
    return list(map(_call, _objects(value, "a tool call")))


def _call(call: dict[str, Any]) -> dict[str, Any]:
    call = {key: value for key, value in call.items() if value is not None}
    if "function" in call:
        function = unquoted(call["function"])
    else:
        function = {"name": call.get("name"), "arguments": _take(call, _ARGUMENT_KEYS)}
        if function["arguments"] is None:
            function |= {key: value for key, value in call.items() if key not in _ABOUT_A_CALL}
        call = {"id": call["id"]} if "id" in call else {}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ConversationError("a tool call has no name")
    key = next((key for key in _ARGUMENT_KEYS if function.get(key) is not None), "arguments")
    if function.get(key) is None and any(value and k not in _ABOUT_A_CALL for k, value in function.items()):
        raise ConversationError(f"a tool call has its arguments under none of {', '.join(_ARGUMENT_KEYS)}")
    arguments = unquoted(function.get(key) or {})
    if not isinstance(arguments, dict):
        raise ConversationError("the arguments of a tool call are not a JSON object")
    function = {name: value for name, value in function.items() if name != key or key == "arguments"}
    return call | {"type": "function", "function": function | {"arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    return [_tool(tool) for tool in _objects(value, "a tool's definition") if tool] or None


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    is_wrapped = tool.get("function") is not None
    if not is_wrapped and "name" not in tool and "type" in tool:
        return tool  # One that a model has built in, such as code_interpreter.
    function = unquoted(tool["function"]) if is_wrapped else {k: v for k, v in tool.items() if k != "type"}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ConversationError("a tool's definition has no name")
    function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if "parameters" in function:
        function["parameters"] = unquoted(function["parameters"])
    return (tool if is_wrapped else {"type": "function"}) | {"function": function}


def said_in(messages: list[Message], with_system: bool) -> str:
    """Return the messages' text, with nothing that a template adds."""
    pieces = []
    for message in messages:
        if not with_system and message["role"] in ("system", "developer"):
            continue
        if "reasoning_content" in message:
            pieces.append(message["reasoning_content"])
        if "content" in message:
            pieces.append(message["content"])
        for call in message.get("tool_calls", ()):
            pieces.append(json_column.dumps(call["function"]).decode())
    return "\n\n".join(pieces)
