"""The one form of a conversation: messages as transformers has them, with any reasoning under ``reasoning_content``."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...net.messages import Json

DEEPEST = 64
"""The most levels of nesting in a message, a tool or a call's arguments."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Clients and templates have all of these names for it."""
_CLIENTS_OWN = ("cache_control", "provider_specific_fields")


class ToolCall(NamedTuple):
    name: str
    arguments: Json
    id: str = ""

    @property
    def arguments_text(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)

    def as_openai(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments_text}
        return {"id": self.id, "type": "function", "function": function}


def check_depth(value: object, what: str, deepest: int = DEEPEST) -> None:
    level = [value]
    for _ in range(deepest + 1):
        nested = [item for item in level if isinstance(item, dict | list | tuple)]
        if not nested:
            return
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"{what} is nested more than {deepest} levels deep.")


def check_messages(messages: Sequence[object]) -> None:
    if isinstance(messages, str | Mapping) or not messages:
        raise ValueError('messages is a list of one or more, such as [{"role": "user", "content": "Hi"}].')


def tidy_messages(messages: Sequence[object]) -> list[Json]:
    check_messages(messages)
    return [tidy_message(message, index) for index, message in enumerate(messages)]


def tidy_message(given: object, index: int) -> Json:
    """A copy, from a dict or one of the ``openai`` package's objects."""
    given = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"Message {index} has no role.")
    message = {k: v for k, v in given.items() if v not in (None, []) and k not in _CLIENTS_OWN}
    check_depth(message, f"Message {index}", DEEPEST + 4)  # A call's arguments lie that deep in it.
    message = copy.deepcopy(message)
    if "function_call" in message:
        raise ValueError(f"Message {index} has a function_call. Send tool_calls instead.")
    if message["role"] == "developer":
        message["role"] = "system"
    thoughts = [message.pop(key) for key in REASONING_KEYS if isinstance(message.get(key), str)]
    message["content"] = _text_of(message.get("content", ""), thoughts, index)
    if any(thoughts):
        message["reasoning_content"] = next(filter(None, thoughts))
    try:
        for call in message.get("tool_calls", ()):
            call.setdefault("type", "function")
            call["function"]["arguments"] = _as_value(call["function"].get("arguments"), index)
            if not isinstance(call["function"]["name"], str):
                raise TypeError
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"Message {index} has a tool call without a function's name.") from None
    return message


def _text_of(content: str | list[Json], thoughts: list[str], index: int) -> str:
    """Parts that are reasoning go to ``thoughts``."""
    if isinstance(content, str):
        return content
    texts = []
    try:
        for part in content:
            if isinstance(part, str):
                texts.append(part)
            elif part.get("type") in REASONING_KEYS:
                thought = part.get(part["type"]) or part.get("text")
                thoughts.append(thought if isinstance(thought, str) else "")
            else:
                texts.append(part["text"])
        return "".join(texts)
    except (KeyError, TypeError, AttributeError):
        raise ValueError(
            f"Message {index} has content other than text, such as an image. Give text only."
        ) from None


def _as_value(arguments: object, index: int) -> object:
    """OpenAI has JSON text, and templates the value. Text that is no JSON stays as it is."""
    if not isinstance(arguments, str) or not arguments:
        return arguments or {}
    what = f"A call's argument in message {index}"
    try:
        value = json.loads(arguments)
    except RecursionError:
        raise ValueError(f"{what} is nested more than {DEEPEST} levels deep.") from None
    except ValueError:
        return arguments
    check_depth(value, what)
    return value


def checked_tools(tools: Sequence[Json] | None) -> list[Json] | None:
    """A copy. None if there are none."""
    try:
        check_depth(listed := list(tools or ()), "tools")
        functions = [tool["function"] for tool in listed]
        if all(isinstance(f["name"], str) and isinstance(f.get("parameters") or {}, dict) for f in functions):
            return json.loads(json.dumps(listed)) or None
    except (KeyError, TypeError):
        pass
    raise ValueError(
        'Each of tools has the form {"type": "function", "function": {"name": ..., "parameters": ...}}.'
    )


def merged(messages: list[Json]) -> list[Json]:
    """Some clients send one reply back as several messages: its reasoning, its text, and each of its calls."""
    whole: list[Json] = []
    for message in messages:
        last = whole[-1] if whole else {"role": None}
        if last["role"] == message["role"] == "assistant" and not (last["content"] and message["content"]):
            calls = [*calls_of(last), *calls_of(message)]
            thought = last.get("reasoning_content") or message.get("reasoning_content", "")
            whole[-1] = assistant(last["content"] or message["content"], thought, calls)
        else:
            whole.append(message)
    return whole


def first_question(messages: list[Json]) -> str:
    return next((message["content"] for message in messages if message["role"] == "user"), "")


def calls_of(message: Json) -> list[ToolCall]:
    return [
        ToolCall(call["function"]["name"], call["function"]["arguments"], call.get("id") or "")
        for call in message.get("tool_calls", ())
    ]


def assistant(text: str, reasoning: str = "", calls: Sequence[ToolCall] = ()) -> Json:
    message: Json = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message
