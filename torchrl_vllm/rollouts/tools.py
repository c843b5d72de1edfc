"""Finds the tool calls in a reply, with transformers' parser or one of vLLM's."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import require
from ..net.messages import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ToolParser = Callable[[str, list[int], list[Json]], Json | None]
"""From a reply's text, its prompt and the tools, the assistant's message; None if it calls none."""

# What Qwen, Hermes and SmolLM write.
_TAGGED_JSON = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
        "content": {"content": "text", "repeats": True, "join": "\n"},
    },
}


def calling(content: str | None, functions: list[Json]) -> Json:
    """The message that calls these functions. Raises KeyError or TypeError if one has no name."""
    calls = []
    for function in functions:
        name, arguments = function["name"], function.get("arguments", {})
        if not isinstance(name, str):
            raise TypeError("A tool's name is text.")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append(
            {
                "id": f"call_{secrets.token_hex(8)}",
                "type": "function",
                "function": {"name": name, "arguments": text},
            }
        )
    return {"role": "assistant", "content": content or None, "tool_calls": calls}


def tool_parser_for(tokenizer: PreTrainedTokenizerBase, name: str | None) -> ToolParser:
    if name is not None:
        return _vllm_parser(tokenizer, name)
    own = getattr(tokenizer, "response_template", None)

    def parse(text: str, prompt: list[int], tools: list[Json]) -> Json | None:
        try:
            found = tokenizer.parse_response(
                text, own or _TAGGED_JSON, prefix=prompt if own else "", tools=tools
            )
            functions = [call.get("function", call) for call in found.get("tool_calls") or ()]
            return calling(found.get("content"), functions) if functions else None
        except (ValueError, KeyError, TypeError, AttributeError):
            return None  # A call that the model botched is just text, which the reward can judge.

    return parse


def _vllm_parser(tokenizer: PreTrainedTokenizerBase, name: str) -> ToolParser:
    require("vllm", "vllm")
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    if name not in (known := ToolParserManager.list_registered()):
        raise ValueError(f"vLLM has no tool parser {name!r}. It has: {', '.join(known)}.")
    kind = ToolParserManager.get_tool_parser(name)

    def parse(text: str, prompt: list[int], tools: list[Json]) -> Json | None:
        request = ChatCompletionRequest(messages=[], tools=tools)
        found = kind(tokenizer, request.tools).extract_tool_calls(text, request)
        functions = [{"name": c.function.name, "arguments": c.function.arguments} for c in found.tool_calls]
        return calling(found.content, functions) if found.tools_called and functions else None

    return parse


def forced_call_schema(tools: list[Json], choice: str | Json) -> Json:
    """For a ``tool_choice`` that demands a call: the JSON schema of one."""
    wanted = None if isinstance(choice, str) else choice.get("function", {}).get("name")
    options = [
        {
            "type": "object",
            "properties": {
                "name": {"const": f["name"]},
                "arguments": f.get("parameters") or {"type": "object"},
            },
            "required": ["name", "arguments"],
        }
        for f in (tool["function"] for tool in tools)
        if choice == "required" or f["name"] == wanted
    ]
    if not options:
        raise ValueError(
            f'tool_choice is "auto", "none", "required" or one of the tools, not {choice!r:.200}.'
        )
    return {"anyOf": options}
