"""OpenAI's chat completions: the request that we take, and the objects that answer it."""

from __future__ import annotations

import secrets
import time
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, Field

from ..engines.completion import Completion, Sample
from ..net.messages import Json
from .episode import Reply

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SAME_IN_VLLM = (
    *("temperature", "top_p", "n", "seed", "stop", "logit_bias", "presence_penalty", "frequency_penalty"),
    # An openai client sends these as extra_body.
    *(
        "top_k",
        "min_p",
        "min_tokens",
        "repetition_penalty",
        "stop_token_ids",
        "ignore_eos",
        "allowed_token_ids",
    ),
    "structured_outputs",
)


class ChatRequest(BaseModel):
    """The pool checks the sampling options. Fields that mean nothing here, such as ``user``, are ignored."""

    model_config = ConfigDict(extra="allow")

    messages: list[Json]
    model: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int | None = Field(None, ge=1, le=128)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    response_format: Json | None = None
    stream: bool | None = None
    stream_options: Json | None = None

    def options(self) -> Json:
        options = {name: value for name in _SAME_IN_VLLM if (value := getattr(self, name, None)) is not None}
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        options |= {"max_tokens": most, "tool_choice": self.tool_choice, "logprobs": self.top_logprobs or 0}
        match self.response_format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"}:
                options["structured_outputs"] = {"json_object": True}
            case {"type": "json_schema", "json_schema": {"schema": schema}}:
                options["structured_outputs"] = {"json": schema}
            case _:
                raise ValueError(
                    "response_format has the type text, json_object, or json_schema with a schema."
                )
        return options


def error_body(message: str, kind: str, code: str | None = None) -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class Answer:
    """The answer to one request: whole, or in chunks."""

    def __init__(self, request: ChatRequest, model: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._sent = ""

    def whole(self, replies: list[Reply]) -> Json:
        choices = [{**self._ending(i, reply), "message": reply.message} for i, reply in enumerate(replies)]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": _usage(replies)}

    def text_chunks(self, text: str) -> list[Json]:
        """For the first choice's text so far."""
        if len(text) <= len(self._sent):
            return []
        delta = {"content": text[len(self._sent) :]} | ({} if self._sent else {"role": "assistant"})
        self._sent = text
        return [self._chunk({"index": 0, "delta": delta, "finish_reason": None})]

    def last_chunks(self, replies: list[Reply]) -> list[Json]:
        chunks = []
        for index, reply in enumerate(replies):
            delta = dict(reply.message)
            if self._sent:
                delta = {"content": delta["content"][len(self._sent) :]}
            if "tool_calls" in delta:
                delta["tool_calls"] = [{**call, "index": i} for i, call in enumerate(delta["tool_calls"])]
            chunks.append(self._chunk({"index": index, "delta": delta, "finish_reason": None}))
            chunks.append(self._chunk({**self._ending(index, reply), "delta": {}}))
        if (self._request.stream_options or {}).get("include_usage"):
            chunks.append({**self._chunk(), "usage": _usage(replies)})
        return chunks

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": "chat.completion.chunk", "choices": list(choices)}

    def _ending(self, index: int, reply: Reply) -> Json:
        reason = reply.completion.finish_reason
        return {
            "index": index,
            "finish_reason": "tool_calls" if "tool_calls" in reply.message and reason == "stop" else reason,
            "logprobs": {"content": self._logprobs(reply.completion)} if self._request.logprobs else None,
        }

    def _logprobs(self, completion: Completion) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            text = self._tokenizer.decode([token])
            return {"token": text, "logprob": max(logprob, -9999.0), "bytes": list(text.encode())}

        entries = []
        for step, pair in enumerate(zip(completion.token_ids, completion.logprobs, strict=True)):
            table = completion.top_logprobs[step] if completion.top_logprobs else {}
            likeliest = sorted(table.items(), key=lambda item: -item[1])[: self._request.top_logprobs or 0]
            entries.append({**entry(*pair), "top_logprobs": [entry(*item) for item in likeliest]})
        return entries


def _usage(replies: list[Reply]) -> Json:
    first, generated = replies[0].completion, sum(len(reply.completion.token_ids) for reply in replies)
    return {
        "prompt_tokens": len(first.prompt_token_ids),
        "completion_tokens": generated,
        "total_tokens": len(first.prompt_token_ids) + generated,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
    }


class LiveText:
    """The text of a growing sample, less any end that may yet turn out to be the start of a stop string."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop: str | list[str] | None) -> None:
        from tokenizers.decoders import DecodeStream

        self._tokenizer, self._decoder = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=True)
        self._stops = [stop] if isinstance(stop, str) else stop or []
        self._text, self._tokens = "", 0

    def of(self, sample: Sample) -> str:
        if not self._tokens:  # They tell whether the text starts with a space.
            for token in sample.prompt[-5:]:
                self._decoder.step(self._tokenizer, token)
        new = sample.token_ids[self._tokens :]
        self._tokens += len(new)
        self._text += "".join(self._decoder.step(self._tokenizer, token) or "" for token in new)
        held = max((len(stop) - 1 for stop in self._stops), default=0)
        found = [place for stop in self._stops if (place := self._text.find(stop)) >= 0]
        return self._text[: min([max(0, len(self._text) - held), *found])]
