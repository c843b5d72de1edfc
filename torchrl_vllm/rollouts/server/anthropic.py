"""Anthropic's messages."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...net.messages import Json
from ..ask import Ask
from ..chat.messages import ToolCall, assistant
from ..chat.switches import Wishes
from ..conversations import Reply
from .protocol import SAMPLING, EpisodeContext, Failure, NamedEvents

# Anthropic's coding client puts this first in the system prompt, with a value that changes in each request.
_BILLING = re.compile(r"^x-anthropic-billing-header.*\n?", re.MULTILINE)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_SAMPLING = tuple(name for name in SAMPLING if name not in ("n", "stop"))


class AnthropicMessages(NamedEvents):
    known = (
        *_SAMPLING,
        *("messages", "system", "tools", "tool_choice", "stream", "max_tokens", "stop_sequences", "thinking"),
        *("output_config", "output_format", "chat_template_kwargs", "context_management"),
        *("inference_geo", "speed"),  # Where and how fast Anthropic would run it.
    )

    def __init__(self, fields: Json, context: EpisodeContext) -> None:
        super().__init__(fields, context)
        for edit in (self._get("context_management", dict) or {}).get("edits") or ():
            if not isinstance(edit, dict) or edit.get("keep") != "all":
                raise ValueError(
                    "context_management is not supported here, unless it keeps all. Leave it out."
                )
        choice = self._get("tool_choice", dict) or {"type": "auto"}
        output = self._get("output_config", dict) or {}
        named = [choice["name"]] if choice.get("type") == "tool" and "name" in choice else None
        if not (tool_choice := named or _CHOICES.get(str(choice.get("type")))):
            raise ValueError(
                f"tool_choice has the type auto, any, none, or tool with a name, not {choice!r:.200}."
            )
        answer = self._get("format", dict, output) or self._get("output_format", dict)
        if answer and not isinstance(answer.get("schema"), dict):
            raise ValueError("output_config.format needs a schema.")
        messages = self._messages()
        sampling = {**self._given(_SAMPLING), "max_tokens": fields.get("max_tokens")}
        self.ask = Ask(
            messages,
            tools=list(map(_tool, self._get("tools", list) or ())),
            tool_choice=tool_choice,
            parallel_calls=not choice.get("disable_parallel_tool_use"),
            schema=answer["schema"] if answer else None,
            sampling=sampling | ({"stop": stops} if (stops := self._get("stop_sequences", list)) else {}),
            wishes=self._wishes(self._get("effort", str, output)),
            continuing=bool(messages) and messages[-1]["role"] == "assistant",
        )
        self._blocks: list[str] = []  # The types of those that the stream has begun. The last may be open.

    def _wishes(self, effort: str | None) -> Wishes:
        """A budget is only a target in this protocol, and a high effort is its default."""
        thinking = self._get("thinking", dict) or {}
        hints: Json = {}
        if budget := self._get("budget_tokens", int, thinking):
            hints["thinking_budget"] = budget
        switch = {"enabled": True, "disabled": False}.get(str(thinking.get("type")))
        if effort == "high":
            hints, effort = {**hints, "reasoning_effort": effort}, None
        return Wishes(self._get("chat_template_kwargs", dict) or {}, switch, effort, hints)

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        try:
            if system := _BILLING.sub("", _text_of(self._fields.get("system") or "")):
                messages.append({"role": "system", "content": system})
            messages += self._context.translate(AnthropicMessages, self._get("messages", list) or [], _add)
        except (KeyError, TypeError, AttributeError):
            raise ValueError(
                "One of messages, or system, lacks a field or has one of another type."
            ) from None
        return messages

    def whole(self, replies: list[Reply]) -> Json:
        reply = replies[0]
        reading = reply.decoded.reading
        content = [self._block("thinking", reading.reasoning)] if reading.reasoning else []
        content += [self._block("text", reading.text)] if reading.text else []
        content += [_tool_use(call, call.arguments) for call in reading.calls]
        return {**self._start(reply), "content": content, **_ending(reply), "usage": _usage(reply)}

    def _start(self, reply: Reply) -> Json:
        head = {
            "id": f"msg_{self.name}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model,
        }
        usage = {**_usage(reply), "output_tokens": 0}
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _block(self, kind: str, text: str) -> Json:
        """Clients drop reasoning that has no signature."""
        return {"type": kind, kind: text, **({"signature": self.name} if kind == "thinking" else {})}

    def events(self, replies: list[Reply], is_last: bool) -> Iterator[Json]:
        reply = replies[0]
        if not self._blocks:
            yield {"type": "message_start", "message": self._start(reply)}
        for kind, new in zip(("thinking", "text"), self._news(reply), strict=True):
            if new and self._blocks[-1:] != [kind]:
                yield from self._begin(
                    self._block(kind, "") | ({"signature": ""} if kind == "thinking" else {})
                )
            if new:
                yield self._delta({"type": f"{kind}_delta", kind: new})
        if is_last:
            for call in reply.decoded.reading.calls:
                yield from self._begin(_tool_use(call, {}))
                yield self._delta({"type": "input_json_delta", "partial_json": call.arguments_text})
            yield from self._end_block()
            yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
            yield {"type": "message_stop"}

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._end_block()
        self._blocks.append(block["type"])
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _end_block(self) -> Iterator[Json]:
        if self._blocks[-1:] == ["thinking"]:
            yield self._delta({"type": "signature_delta", "signature": self.name})
        if self._blocks:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    @staticmethod
    def error(failure: Failure) -> Json:
        kind = "api_error" if failure.status >= 500 else _ERRORS.get(failure.status, "invalid_request_error")
        message = failure.message
        if failure.too_long:  # Clients look for these words, and then shorten their conversation.
            message = f"prompt is too long: {failure.too_long[0]} tokens > {failure.too_long[1] - 1} maximum"
        return {"type": "error", "error": {"type": kind, "message": message}}


def _text_of(content: str | list[Json], joint: str = "\n") -> str:
    if isinstance(content, str):
        return content
    for block in content:
        if block["type"] != "text":
            raise ValueError(
                f"A block of the type {block['type']!r:.80} is not supported here. Give text only."
            )
    return joint.join(block["text"] for block in content)


def _add(message: Json, messages: list[Json]) -> None:
    """Each tool's result is a message of its own, and the assistant's messages that follow each other are one."""
    role, content = message["role"], message["content"]
    texts, thought, calls, count = [], "", [], len(messages)
    blocks: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for block in blocks:
        kind = block["type"]
        if kind == "tool_result":
            result = _text_of(block.get("content") or "")
            # No template has a place for it.
            if block.get("is_error") and "error" not in result[:20].lower():
                result = f"Error: {result}"
            messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result})
        elif kind == "tool_use":
            calls.append(ToolCall(block["name"], block["input"], block["id"]))
        elif kind in ("thinking", "redacted_thinking"):
            thought += block.get("thinking", "")
        else:
            texts.append(block)
    if role != "assistant":
        if texts or len(messages) == count:
            messages.append({"role": role, "content": _text_of(texts)})
    elif messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        begun = messages.pop()
        messages.append(
            assistant(begun["content"] + _text_of(texts, ""), begun.get("reasoning_content", thought), calls)
        )
    else:
        messages.append(assistant(_text_of(texts, ""), thought, calls))


def _tool(tool: object) -> Json:
    if not isinstance(tool, dict) or tool.get("type") not in (None, "custom"):
        kind = tool.get("type") if isinstance(tool, dict) else tool
        raise ValueError(
            f"One of tools has the type {kind!r:.80}. Only tools with an input_schema are supported here."
        )
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": tool.get("input_schema"),
        "strict": tool.get("strict") or None,
    }
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(reply: Reply) -> Json:
    decoded = reply.decoded
    if decoded.completion.finish_reason != "stop":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if decoded.reading.calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {
        "stop_reason": "stop_sequence" if decoded.stop_string else "end_turn",
        "stop_sequence": decoded.stop_string,
    }


def _usage(reply: Reply) -> Json:
    """The counts of the cache are for one that the client steers, so all of the prompt is input."""
    usage = {"input_tokens": reply.turn.start, "output_tokens": len(reply.decoded.completion.token_ids)}
    return {**usage, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
