"""Which of a record's columns hold its conversation: a list of messages, or a prompt and a reply.

Each record is judged by itself, by the columns in which it has a value. So files may differ in their columns.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from prep.errors import UserError
from prep.transforms.chat.messages import (
    HAS_MEDIA,
    MEDIA_KEYS,
    REASONING_KEYS,
    ConversationError,
    Message,
    are_plain,
    as_text,
    has_call_role,
    has_role,
    read_message,
    read_tools,
    unquoted,
)

Fields = dict[str, Any]

NO_CONVERSATION = "no_conversation"
LISTS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "traj", "trajectory")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "inputs", "user", "human")
REPLIES = ("output", "completion", "response", "answer", "solution", "target", "targets", "assistant")
INPUT = "input"
"""Alpaca's addition to its instruction. Without another prompt, it is the prompt."""
ADDITIONS = (INPUT, "context")
SYSTEMS = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
HISTORY, VARIABLES = "history", "chat_template_kwargs"
PREFERENCES = {
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "preferred_output": "non_preferred_output",
}
KTO_LABELS = ("label", "kto_tag")
_REASONING_MODES = ("on", "off", "true", "false", "0", "1", "none", "low", "medium", "high")
"""In some data sets, the column `reasoning` only says how the reply was made."""
_BESIDE_ANY = (*SYSTEMS, *TOOLS, VARIABLES)
_BESIDE_A_PAIR = (*ADDITIONS, HISTORY, *REASONING_KEYS)
_DECIDING = (*LISTS, *PROMPTS, *REPLIES, *PREFERENCES, *PREFERENCES.values(), *KTO_LABELS)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Fields] | None
    variables: Fields | None
    """The record's own variables for the template."""


class ColumnChoiceError(UserError):
    """The user must say which columns to read. `{column}` stands for the key that does."""


def names_to_read(named: tuple[str, ...]) -> list[str]:
    """`named` is the option `column`: none, the messages, or the prompt and the reply."""
    others = (*(named or _DECIDING), *(() if len(named) == 1 else _BESIDE_A_PAIR))
    return list(dict.fromkeys([*others, *_BESIDE_ANY]))


def read_conversation(fields: Fields, named: tuple[str, ...], trains_prompts: bool = False) -> Conversation:
    """`fields` holds the values of `names_to_read` and of the columns of media that are not empty."""
    chosen = named or find_columns(fields)
    if len(fields) == len(chosen) == 1 and chosen[0] in fields:
        return Conversation(_listed(fields[chosen[0]], chosen[0]), None, None)
    if lacking := [name for name in chosen if name not in fields]:
        raise ConversationError(f"{lacking[0]} is empty", NO_CONVERSATION)
    if media := [name for name in MEDIA_KEYS if name in fields]:
        raise ConversationError(f"it has a value in the column {media[0]}", HAS_MEDIA)
    if len(chosen) == 1:
        messages = _listed(fields[chosen[0]], chosen[0])
    else:
        messages = _pair(fields, chosen[0], chosen[1], trains_prompts)
    variables = unquoted(fields.get(VARIABLES))
    if not isinstance(variables, dict | None):
        raise ConversationError(f"{VARIABLES} is not a JSON object")
    tools = read_tools(next((fields[name] for name in TOOLS if name in fields), None))
    return Conversation(_with_system(fields, messages), tools, variables)


def find_columns(fields: Fields) -> tuple[str, ...]:
    """Return the column of the messages, or those of the prompt and the reply."""
    names = tuple(fields)
    if len(names) == 1 and names[0] in LISTS:
        return names
    fitting, may_be_rated = _fitting(names)
    if len(fitting) > 1:  # A column such as `dialogue` may just as well be a text to summarize.
        fitting = [each for each in fitting if len(each) > 1 or _may_be_a_list(fields[each[0]])] or fitting
    if may_be_rated:
        _refuse_preferences(fields, fitting)
    if len(fitting) > 1:
        raise ColumnChoiceError(
            f"its conversation could be in {' or in '.join(' and '.join(each) for each in fitting)}. "
            f"Choose, as in {_setting(fitting[0])} or {_setting(fitting[-1])}."
        )
    if not fitting:
        found = f"it has only {', '.join(names)}" if names else "it has no value in any of the usual columns"
        raise ConversationError(found, NO_CONVERSATION)
    return fitting[0]


@lru_cache(maxsize=256)
def _fitting(names: tuple[str, ...]) -> tuple[list[tuple[str, ...]], bool]:
    """Return each choice of columns, and whether others might say how good the reply is."""
    prompts = [name for name in PROMPTS if name in names] or [name for name in names if name == INPUT]
    pairs = [(prompt, reply) for prompt in prompts for reply in REPLIES if reply in names]
    lists: list[tuple[str, ...]] = [(name,) for name in LISTS if name in names]
    return lists + pairs, not {*PREFERENCES.values(), *KTO_LABELS}.isdisjoint(names)


def fitting_columns(names: tuple[str, ...], named: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return where a file with values in these columns may hold its conversations."""
    if named:
        return [named] if set(named) <= set(names) else []
    return _fitting(names)[0]


def _may_be_a_list(value: object) -> bool:
    return not isinstance(value, str) or value.lstrip().startswith("[")


def _refuse_preferences(fields: Fields, fitting: list[tuple[str, ...]]) -> None:
    for better, worse in PREFERENCES.items():
        if better in fields and worse in fields:
            prompt = next((name for name in (*LISTS, *PROMPTS, INPUT) if name in fields), "PROMPT")
            if isinstance(fields.get(prompt), dict) and "messages" in fields[prompt]:
                prompt += ".messages"
            preferred = unquoted(fields[better])
            is_whole = isinstance(preferred, list) and len(preferred) > 1
            raise _preference_pair(better, worse, (better,) if is_whole else (prompt, better))
        if worse in fields and fitting:
            raise _preference_pair(" and ".join(fitting[0]), worse, fitting[0])
    for label in KTO_LABELS:
        if fitting and str(fields.get(label)).lower() in ("true", "false"):
            raise ColumnChoiceError(
                f"it is preference data, whose {label} marks each reply as good or bad, and shardmill writes "
                "only data for supervised fine-tuning. To train on the good replies alone, set "
                f"'source.filter.one_of.{label}=[true]' and {_setting(fitting[0])}."
            )


def _preference_pair(better: str, worse: str, to_name: tuple[str, ...]) -> ColumnChoiceError:
    return ColumnChoiceError(
        f"it is a preference pair, with {better} and {worse}. Training on preferences needs both replies, "
        "and shardmill writes only data for supervised fine-tuning. To train on the preferred reply alone, "
        f"set {_setting(to_name)}."
    )


def _setting(names: tuple[str, ...]) -> str:
    return f"{{column}}={names[0]}" if len(names) == 1 else f"'{{column}}=[{','.join(names)}]'"


def holds_messages(value: object) -> bool:
    value = unquoted(value)
    return has_role(unquoted(value[0]) if isinstance(value, list) and value else value)


def nested_columns(fields: Fields) -> Fields:
    """Return the columns of messages and tools, with any that is a string of JSON parsed."""
    nested = (*TOOLS, HISTORY, VARIABLES)
    return {
        name: unquoted(value) for name, value in fields.items() if name in nested or holds_messages(value)
    }


def _listed(value: Any, name: str) -> list[Message]:
    if type(value) is not list:
        value = _as_list(unquoted(value), name)
    if value and are_plain(value):
        return list(value)
    messages: list[Message] = []
    for item in value:
        if type(item) is dict and ("role" in item or "from" in item):
            read = read_message(item)
        else:
            read = _unusual_item(item := unquoted(item), name)
        if messages and _continues(messages[-1], read[0]) and has_call_role(item):
            calls = [*messages[-1].get("tool_calls", ()), *read[0]["tool_calls"]]
            messages[-1] = messages[-1] | {"tool_calls": calls}
        else:
            messages += read
    if not messages:
        raise ConversationError(f"{name} is empty", NO_CONVERSATION)
    return messages


def _continues(earlier: Message, call: Message) -> bool:
    """Where each call is a message of its own, a reply's text and its parallel calls are still one turn."""
    is_bare_call = call.keys() - {"loss"} == {"role", "tool_calls"}
    return earlier["role"] == "assistant" and is_bare_call and earlier.get("loss") == call.get("loss")


def _as_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, list):
        return value
    if not has_role(value):
        raise ConversationError(f"{name} is not a list of messages")
    # `datasets` stores a sequence of objects as an object of lists.
    if all(isinstance(each, list) for each in value.values()) and len(set(map(len, value.values()))) == 1:
        return [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=True)]
    return [value]


def _unusual_item(item: Any, name: str) -> list[Message]:
    """An item may also be a whole turn, with a prompt and a reply."""
    if has_role(item):
        return read_message(item)
    if isinstance(item, list) and len(item) == 2:
        return _turn(as_text(item[0], f"a prompt in {name}"), as_text(item[1], f"a reply in {name}"))
    if isinstance(item, dict):
        fields = {key.strip().lower(): value for key, value in item.items() if not is_empty(value)}
        if len(fitting := _fitting(tuple(fields))[0]) == 1 and len(fitting[0]) == 2:
            return _with_system(fields, _pair(fields, fitting[0][0], fitting[0][1], trains_prompts=True))
    raise ConversationError(f"an item of {name} is not a message with a role")


def _turn(prompt: str, reply: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _pair(fields: Fields, prompt: str, reply: str, trains_prompts: bool) -> list[Message]:
    asked, answered = fields[prompt], fields[reply]
    # A string is text, unless both are messages: then the file cannot hold lists, as a CSV cannot.
    if isinstance(asked, str) and asked.startswith("[") and all(map(holds_messages, (asked, answered))):
        asked, answered = unquoted(asked), unquoted(answered)
    if isinstance(asked, list | dict):
        before = _listed(asked, prompt)
        if not trains_prompts:
            before = [each | {"loss": False} if each["role"] == "assistant" else each for each in before]
    else:
        names = [prompt, *(name for name in ADDITIONS if name in fields and name not in (prompt, reply))]
        before = [{"role": "user", "content": "\n".join(_texts(fields, names))}]
    if isinstance(answered, list | dict):
        after = _listed(answered, reply)
    else:
        after = [{"role": "assistant", "content": as_text(answered, reply)}]
        for reasoning in _texts(fields, (name for name in REASONING_KEYS if name not in (prompt, reply))):
            if reasoning.lower() not in _REASONING_MODES:
                after[0].setdefault("reasoning_content", reasoning)
    history = unquoted(fields.get(HISTORY))
    return [*(_listed(history, HISTORY) if history else ()), *before, *after]


def _texts(fields: Fields, names: Iterable[str]) -> list[str]:
    return [as_text(fields[name], name) for name in names if name in fields]


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if messages[0]["role"] == "system" or not (systems := _texts(fields, SYSTEMS)):
        return messages
    return [{"role": "system", "content": systems[0]}, *messages]


def is_empty(value: object) -> bool:
    """Null, an empty text and an empty list count alike everywhere, since a CSV cannot tell them apart."""
    return not value and not isinstance(value, int | float)
