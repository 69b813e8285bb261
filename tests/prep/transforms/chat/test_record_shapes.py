"""Each shape in which data sets keep a conversation, against the messages that it stands for."""

import json

import pytest

from prep.transforms.chat.columns import ColumnChoiceError, read_conversation
from prep.transforms.chat.messages import ConversationError


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


ASKED, ANSWERED, SYSTEM = said("user", "Q"), said("assistant", "A"), said("system", "S")
PAIR = [ASKED, ANSWERED]
FUNCTION = {"name": "add", "arguments": {"b": 1, "a": 2.0, "c": None, "huge": 10**25 + 1}}
CALLING = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]}
AS_STRING = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
DEFINITION = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}

SHAPES = {
    "messages": ({"messages": PAIR}, PAIR),
    "beside a prompt": ({"prompt": "Q", "messages": PAIR}, PAIR),
    "as a string": ({"messages": json.dumps(PAIR)}, PAIR),
    "as a string in a string": ({"messages": json.dumps(json.dumps(PAIR))}, PAIR),
    "each as a string": ({"messages": list(map(json.dumps, PAIR))}, PAIR),
    "as pandas prints": ({"messages": str(PAIR)}, PAIR),
    "as an object of lists": ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, PAIR),
    "other case": ({"chat": [{"Role": "USER", "Content": "Q"}, said(" Assistant", "A")]}, PAIR),
    "null keys": ({"messages": [ASKED | {"name": None}, ANSWERED | {"tool_calls": [], "weight": 1.0}]}, PAIR),
    "sharegpt": ({"conversations": sharegpt(("human", "Q"), ("gpt", "A")), "system": "S"}, [SYSTEM, *PAIR]),
    "its own system": ({"messages": [SYSTEM, *PAIR], "system_prompt": "S"}, [SYSTEM, *PAIR]),
    "turns": ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, [SYSTEM, *PAIR]),
    "alpaca": (
        {"instruction": "Do", "input": "this", "output": "A", "system": "S", "history": [["Q", "A"]]},
        [SYSTEM, *PAIR, said("user", "Do\nthis"), ANSWERED],
    ),
    "dolly": (
        {"instruction": "Do", "context": "this", "response": "A"},
        [said("user", "Do\nthis"), ANSWERED],
    ),
    "input alone": ({"input": "Q", "output": "A"}, PAIR),
    "a number": ({"question": "Q", "answer": 42}, [ASKED, said("assistant", "42")]),
    "text that is JSON": (
        {"prompt": "[1]", "completion": "[2]"},
        [said("user", "[1]"), said("assistant", "[2]")],
    ),
    "beside a text called dialogue": ({"dialogue": "Ann: Hi", "prompt": "Q", "response": "A"}, PAIR),
    "a prompt of messages": (
        {"prompt": [*PAIR, ASKED], "completion": [ANSWERED]},
        [ASKED, ANSWERED | {"loss": False}, *PAIR],
    ),
    "such a prompt in a cell": ({"prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWERED])}, PAIR),
    "a column of reasoning": (
        {"problem": "Q", "solution": "A", "reasoning": "R"},
        [ASKED, ANSWERED | {"reasoning_content": "R"}],
    ),
    "a mode of reasoning": ({"input": [ASKED], "output": "A", "reasoning": "on"}, PAIR),
    "masked": ({"messages": [ANSWERED | {"masked": True}]}, [ANSWERED | {"loss": False}]),
    "thinking": ({"messages": [ANSWERED | {"thinking": "R"}]}, [ANSWERED | {"reasoning_content": "R"}]),
    "no loss": (
        {"messages": [ANSWERED | {"weight": 0}, ANSWERED | {"loss": "False"}, ANSWERED | {"loss": True}]},
        [ANSWERED | {"loss": False}, ANSWERED | {"loss": False}, ANSWERED],
    ),
    "parts": (
        {
            "messages": [
                said("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "image": None}]),
                said(
                    "assistant",
                    [
                        {"type": "reasoning", "value": "R"},
                        {"type": "tool_call", "value": json.dumps(FUNCTION)},
                    ],
                ),
            ]
        },
        [said("user", "ab"), {"role": "assistant", "reasoning_content": "R"} | CALLING],
    ),
    "arguments as a string": (
        {"messages": [said("assistant", None, tool_calls=[{"function": AS_STRING}])]},
        [CALLING],
    ),
    "calls as a string": (
        {"messages": [said("assistant", None, tool_calls=json.dumps([AS_STRING]))]},
        [CALLING],
    ),
    "a message for each parallel call": (
        {"messages": [ASKED, ANSWERED, said("tool_call", FUNCTION), said("tool_call", json.dumps(FUNCTION))]},
        [ASKED, ANSWERED | {"tool_calls": CALLING["tool_calls"] * 2}],
    ),
    "two turns of the assistant": ({"messages": [ANSWERED, CALLING]}, [ANSWERED, CALLING]),
    "the older function_call": ({"messages": [said("assistant", None, function_call=AS_STRING)]}, [CALLING]),
    "sharegpt's call": (
        {"conversations": sharegpt(("function_call", json.dumps(FUNCTION)), ("observation", "3"))},
        [CALLING, said("tool", "3")],
    ),
    "a result that is data": (
        {"messages": [said("tool", [{"type": "é"}])]},
        [said("tool", '[{"type": "é"}]')],
    ),
    "anthropic's": (
        {
            "messages": [
                said("assistant", [{"type": "tool_use", "name": "add", "input": FUNCTION["arguments"]}]),
                said("user", [{"type": "tool_result", "tool_use_id": "7", "content": "3"}]),
            ]
        },
        [CALLING, said("tool", "3", tool_call_id="7")],
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_gives_its_messages(name):
    record, expected = SHAPES[name]
    messages = read_conversation(record, ()).messages
    assert messages == expected
    for call in (call for each in messages for call in each.get("tool_calls", ())):
        assert json.dumps(call["function"]) == json.dumps(
            FUNCTION
        )  # The keys' order, and the numbers' types.


@pytest.mark.parametrize(
    "tools",
    [
        [{"type": "function", "function": DEFINITION}],
        json.dumps([DEFINITION]),
        [json.dumps(DEFINITION)],
        [DEFINITION | {"parameters": '{"type": "object"}'}],
        [{"name": "add", "description": "Adds.", "input_schema": {"type": "object"}}],
    ],
)
def test_tools_get_one_form(tools):
    found = read_conversation({"messages": PAIR, "tools": tools}, ()).tools
    assert json.dumps(found) == json.dumps([{"type": "function", "function": DEFINITION}])


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({}, "no_conversation"),
        ({"prompt": "Q"}, "no_conversation"),
        ({"messages": "[]"}, "no_conversation"),
        ({"messages": "Hello"}, "malformed_conversation"),
        ({"messages": ["Q", "A"]}, "malformed_conversation"),
        ({"messages": [ASKED, None]}, "malformed_conversation"),
        ({"messages": [ASKED, {"role": "assistant", "reply": "A"}]}, "malformed_conversation"),
        ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, "malformed_conversation"),
        ({"messages": [said("assistant", [{"type": "chart"}])]}, "malformed_conversation"),
        (
            {"conversations": sharegpt(("function_call", '{"name": "f", "arguments": "{"}'))},
            "malformed_conversation",
        ),
        ({"messages": PAIR, "tools": "a calculator"}, "malformed_conversation"),
        ({"question": "Q", "answer": {"text": ["A"]}}, "malformed_conversation"),
        ({"messages": [said("narrator", "Once")]}, "unknown_role"),
        ({"messages": [said(["user"], "Q")]}, "unknown_role"),
        ({"messages": [said("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])]}, "has_media"),
        ({"messages": [ASKED | {"images": ["a.png"]}]}, "has_media"),
        ({"messages": PAIR, "image": "a.png"}, "has_media"),
    ],
)
def test_a_record_that_cannot_be_used_gets_a_reason(record, reason):
    with pytest.raises(ConversationError) as error:
        read_conversation(record, ())
    assert error.value.reason == reason


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ("prompt", "chosen")),
        ({"prompt": "Q", "chosen": PAIR, "rejected": PAIR, "messages": PAIR}, ("chosen",)),
        ({"conversations": [ASKED], "chosen": ANSWERED, "rejected": ANSWERED}, ("conversations", "chosen")),
        ({"messages": PAIR, "rejected_response": "B"}, ("messages",)),
        ({"prompt": "Q", "completion": "A", "label": True}, ("prompt", "completion")),
        ({"messages": PAIR, "instruction": "Q", "response": "A"}, ("messages",)),
    ],
)
def test_preferences_and_a_choice_of_columns_are_refused_with_a_remedy_that_works(record, named):
    with pytest.raises(ColumnChoiceError) as error:
        read_conversation(record, ())
    assert (f"={named[0]}" if len(named) == 1 else f"=[{','.join(named)}]") in str(error.value)
    assert read_conversation(record, named).messages == PAIR


@pytest.mark.parametrize(
    "message",
    [
        said("assistant", "", tool_calls=[{"name": "f", "kwargs": {"a": 1}}]),
        said("assistant", "", tool_calls=[{"function": {"name": "f", "kwargs": {"a": 1}}}]),
        said("function_call", "[]"),
    ],
)
def test_a_call_is_never_emptied_without_a_word(message):
    with pytest.raises(ConversationError, match=r"arguments under none of|has no content"):
        read_conversation({"messages": [ASKED, message]}, ())
