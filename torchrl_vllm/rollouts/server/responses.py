"""OpenAI's responses, which its Agents SDK speaks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...net.messages import Json
from ..ask import openai_ask
from ..chat.messages import ToolCall
from ..conversations import Reply
from .protocol import SAMPLING, EpisodeContext, Failure, NamedEvents, logprobs_of

_OPTIONS = ("tool_choice", "parallel_tool_calls", "chat_template_kwargs")
_LOGPROBS = "message.output_text.logprobs"
# For each kind of item that has a text: the start of its id, the type of its part, and that of its events.
_KINDS = {"reasoning": ("rs", "reasoning_text"), "message": ("msg", "output_text")}


class _Stored(NamedTuple):
    """A response. Its ``instructions`` do not carry over to the next, but the ``system`` text of its input does."""

    reply: Reply
    instructions: bool
    system: list[str]


class Response(NamedEvents):
    known = (
        *(name for name in SAMPLING if name != "n"),
        *_OPTIONS,
        *(
            "input",
            "instructions",
            "previous_response_id",
            "tools",
            "stream",
            "max_output_tokens",
            "reasoning",
        ),
        *("text", "include", "top_logprobs"),
        "max_tool_calls",  # It is about built-in tools.
        "truncation",  # Only for a prompt that does not fit, which is refused.
        "client_metadata",
    )

    def __init__(self, fields: Json, context: EpisodeContext) -> None:
        super().__init__(fields, context)
        text, reasoning = self._get("text", dict) or {}, self._get("reasoning", dict) or {}
        self._alternatives = self._get("top_logprobs", int) or 0
        self._wants_logprobs = _LOGPROBS in (self._get("include", list) or ()) or self._alternatives > 0
        options = self._given((*SAMPLING, *_OPTIONS)) | {
            "max_tokens": fields.get("max_output_tokens"),
            "logprobs": self._alternatives,
            "response_format": text.get("format"),
            "verbosity": text.get("verbosity"),
            "reasoning_effort": reasoning.get("effort"),
        }
        options.pop("n", None)
        self.ask = openai_ask(self._messages(), list(map(_tool, self._get("tools", list) or ())), options)
        self._numbers = itertools.count()
        self._items: list[Json] = []  # Those that the stream has begun. The last may be open.

    def _messages(self) -> list[Json]:
        """All system text at the start becomes one message, since many templates take no more."""
        given, instructions = self._fields.get("input"), self._get("instructions", str)
        items = (
            [{"role": "user", "content": given}] if isinstance(given, str) else self._get("input", list) or []
        )
        earlier: list[Json] = []
        self._system: list[str] = []
        if name := self._get("previous_response_id", str):
            if not isinstance(stored := self._context.stored.get(name), _Stored):
                raise ValueError(f"previous_response_id {name!r:.80} is no response of this episode.")
            earlier = [
                *(stored.reply.context.messages() if stored.reply.context else ()),
                stored.reply.message,
            ]
            earlier, self._system = earlier[bool(stored.instructions or stored.system) :], stored.system
        try:
            messages = self._context.translate(Response, items, self._add)
        except (KeyError, TypeError, AttributeError):
            raise ValueError(
                "An item of input lacks a field, or has content other than text, such as an image."
            ) from None
        while not earlier and messages and messages[0]["role"] in ("system", "developer"):
            self._system = [*self._system, messages.pop(0)["content"]]
        system = "\n\n".join([instructions, *self._system] if instructions else self._system)
        return [
            *([{"role": "system", "content": system}] if instructions or self._system else []),
            *earlier,
            *messages,
        ]

    def _add(self, item: Json, messages: list[Json]) -> None:
        """A reply's items become messages that follow each other, which an episode takes as one."""
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "item_reference":
            if not isinstance(stored := self._context.stored.get(item["id"]), dict):
                raise ValueError(f"input refers to {item['id']!r:.80}, which is no item of this episode.")
            item, kind = stored, stored["type"]
        if kind == "message":
            messages.append({"role": item["role"], "content": _text_of(item["content"])})
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": _text_of(item["output"])}
            )
        elif kind == "function_call":
            call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
            messages.append({"role": "assistant", "tool_calls": [call]})
        elif kind == "reasoning":
            thought = _text_of(item.get("content") or item.get("summary") or "")
            messages.append({"role": "assistant", "reasoning_content": thought})
        else:
            raise ValueError(f"An item of input has the type {kind!r:.80}, which is not supported here.")

    def whole(self, replies: list[Reply]) -> Json:
        reply = replies[0]
        reading, completion = reply.decoded.reading, reply.decoded.completion
        output = [self._item("reasoning", reading.reasoning)] if reading.reasoning else []
        if reading.text or not reading.calls:
            output.append(self._item("message", reading.text, reply))
        output += [self._call(index, call) for index, call in enumerate(reading.calls)]
        generated, is_cut = len(completion.token_ids), completion.finish_reason != "stop"
        response = self._response("incomplete" if is_cut else "completed", output)
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        response["usage"] = {
            "input_tokens": reply.turn.start,
            "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": reply.decoded.reasoning_tokens},
            "total_tokens": reply.turn.start + generated,
        }
        self._context.stored |= {item["id"]: item for item in output}
        self._store(reply)
        return response

    def _store(self, reply: Reply) -> None:
        self._context.stored[f"resp_{self.name}"] = _Stored(
            reply, bool(self._fields.get("instructions")), self._system
        )

    def _response(self, status: str, output: list[Json]) -> Json:
        asked = {"tool_choice": "auto", "tools": [], "parallel_tool_calls": True}
        asked |= self._given(
            (*asked, "instructions", "previous_response_id", "max_output_tokens", "metadata")
        )
        head = {"id": f"resp_{self.name}", "object": "response", "created_at": self._created}
        return {
            **head,
            "model": self._context.model,
            "status": status,
            "error": None,
            "output": output,
            **asked,
        }

    def _part(self, kind: str, text: str, reply: Reply | None = None) -> Json:
        part: Json = {"type": _KINDS[kind][1], "text": text}
        if kind == "message":
            part |= {"annotations": [], "logprobs": []}
        if reply is not None and self._wants_logprobs:
            part["logprobs"] = logprobs_of(
                reply.decoded.completion, self._alternatives, self._context.text_of
            )
        return part

    def _item(self, kind: str, text: str, reply: Reply | None = None) -> Json:
        item = {"id": f"{_KINDS[kind][0]}_{self.name}", "type": kind, "status": "completed"}
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        return {**item, **own, "content": [self._part(kind, text, reply)]}

    def _call(self, index: int, call: ToolCall) -> Json:
        item = {"id": f"fc_{self.name}_{index}", "type": "function_call", "status": "completed"}
        return {**item, "call_id": call.id, "name": call.name, "arguments": call.arguments_text}

    def events(self, replies: list[Reply], is_last: bool) -> Iterator[Json]:
        reply = replies[0]
        if not self._items:
            self._store(reply)
            for kind in ("created", "in_progress"):
                yield self._event(kind, response=self._response("in_progress", []))
        for kind, new in zip(_KINDS, self._news(reply), strict=True):
            if new:
                yield from self._grow(kind, new)
        if is_last:
            response = self.whole(replies)
            for item in response["output"]:
                if item["type"] == "function_call":
                    yield from self._begin({**item, "arguments": ""})
                    yield self._about("function_call_arguments.delta", delta=item["arguments"])
                    self._items[-1] = item
                elif item["id"] not in (begun["id"] for begun in self._items):
                    yield from self._grow(item["type"], "")
                elif item["id"] == self._items[-1]["id"]:
                    self._items[-1] = item
            yield from self._end_item()
            yield self._event(response["status"], response=response)

    def _grow(self, kind: str, text: str) -> Iterator[Json]:
        if not self._items or self._items[-1]["type"] != kind:
            yield from self._begin({**self._item(kind, ""), "content": []})
            self._items[-1] = self._item(kind, "")
            yield self._about("content_part.added", content_index=0, part=self._part(kind, ""))
        self._items[-1]["content"][0]["text"] += text
        yield self._about(f"{_KINDS[kind][1]}.delta", content_index=0, delta=text, logprobs=[])

    def _begin(self, item: Json) -> Iterator[Json]:
        if self._items:
            yield from self._end_item()
        self._items.append(item)
        yield self._event(
            "output_item.added", output_index=len(self._items) - 1, item={**item, "status": "in_progress"}
        )

    def _end_item(self) -> Iterator[Json]:
        item = self._items[-1]
        if item["type"] == "function_call":
            yield self._about("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            [part] = item["content"]
            logprobs = part.get("logprobs", [])
            yield self._about(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs)
            yield self._about("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _about(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def error_event(self, failure: Failure) -> Json:
        """The ``openai`` package raises for the nested form, and other clients read the flat one."""
        error = self.error(failure)["error"]
        return {**error, "type": "error", "sequence_number": next(self._numbers), "error": error}


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _tool(tool: object) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        kind = tool.get("type") if isinstance(tool, dict) else tool
        raise ValueError(f"One of tools has the type {kind!r:.80}. Only functions are supported here.")
    keys = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}
