"""Other people's parsers of tool calls: one of vLLM's by its name, or a tokenizer's ``response_template``."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...errors import require
from ...net.messages import Json
from .calls import checked_call
from .messages import ToolCall

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ToolParser = Callable[[str, str, list[Json]], tuple[str, list[ToolCall]]]
"""From a reply without its reasoning, the token that ended it, and the tools: its text and its calls."""


def response_template_parser(tokenizer: PreTrainedTokenizerBase) -> ToolParser | None:
    if "tool_calls" not in (getattr(tokenizer, "response_template", None) or {}).get("fields", ()):
        return None

    def parse(text: str, end: str, tools: list[Json]) -> tuple[str, list[ToolCall]]:
        found = tokenizer.parse_response(text + end, prefix="", tools=tools)
        functions = [call.get("function", call) for call in found.get("tool_calls") or ()]
        return found.get("content") or "", [
            checked_call(f["name"], f.get("arguments", {})) for f in functions
        ]

    return parse


def vllm_parser(tokenizer: PreTrainedTokenizerBase, name: str) -> ToolParser:
    require("vllm", "vllm")
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    if name not in (known := ToolParserManager.list_registered()):
        raise ValueError(f"vLLM has no tool parser {name!r}. It has: {', '.join(known)}.")
    kind = ToolParserManager.get_tool_parser(name)
    try:
        kind(tokenizer, [])
    except Exception as error:
        raise ValueError(f"vLLM's tool parser {name!r} does not fit this tokenizer: {error}") from None

    def parse(text: str, end: str, tools: list[Json]) -> tuple[str, list[ToolCall]]:
        request = ChatCompletionRequest(messages=[], tools=tools)
        found = kind(tokenizer, request.tools).extract_tool_calls(text, request)
        calls = found.tool_calls if found.tools_called else []
        return found.content or "", [checked_call(c.function.name, c.function.arguments) for c in calls]

    return parse
