"""OpenAI's chat completions, with the fields that vLLM adds to them."""

from __future__ import annotations

from collections.abc import Iterator

from ...net.messages import Json
from ..ask import OPENAI_OPTIONS, openai_ask
from ..conversations import Reply
from .protocol import SAMPLING, EpisodeContext, Protocol, logprobs_of, openai_usage

_REASONING = ("reasoning_content", "reasoning")


class ChatCompletion(Protocol):
    known = (
        *SAMPLING,
        *OPENAI_OPTIONS,
        *("messages", "tools", "stream", "max_tokens", "max_completion_tokens", "logprobs", "top_logprobs"),
        *("modalities", "include_reasoning", "return_token_ids", "vllm_xargs"),
        "prediction",  # It only makes an answer come sooner.
    )

    def __init__(self, fields: Json, context: EpisodeContext) -> None:
        super().__init__(fields, context)
        if fields.get("modalities") not in (None, ["text"]):
            raise ValueError('modalities can only be ["text"].')
        self._alternatives = self._get("top_logprobs", int) or 0
        if not 0 <= self._alternatives <= 20:
            raise ValueError("top_logprobs is from 0 to 20.")
        self._shows_reasoning = fields.get("include_reasoning") is not False
        self._wants_usage = (self._get("stream_options", dict) or {}).get("include_usage")
        most = fields.get("max_completion_tokens")
        options = self._given((*SAMPLING, *OPENAI_OPTIONS)) | {"logprobs": self._alternatives}
        options["max_tokens"] = fields.get("max_tokens") if most is None else most
        if extra := fields.get("vllm_xargs"):
            options["extra_args"] = extra
        self.ask = openai_ask(self._get("messages", list) or [], self._get("tools", list), options)
        self._has_begun = False

    def whole(self, replies: list[Reply]) -> Json:
        choices = [
            {**self._ending(i, reply), "message": self._message(reply)} for i, reply in enumerate(replies)
        ]
        answer = {**self._head("chat.completion"), "choices": choices, "usage": openai_usage(replies)}
        return answer | self._prompt_ids(replies[0])

    def events(self, replies: list[Reply], is_last: bool) -> Iterator[Json]:
        for index, reply in enumerate(replies):
            if index:
                self._has_begun, self._sent_reasoning, self._sent_text = False, "", ""
            reasoning, text = self._news(reply)
            delta: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
            self._has_begun = True
            if reasoning and self._shows_reasoning:
                yield self._delta(index, {**delta, **dict.fromkeys(_REASONING, reasoning)})
                delta = {}
            if text:
                delta["content"] = text
            if delta:
                yield self._delta(index, delta)
            # Some clients miss one beside a text.
            for number, call in enumerate(reply.decoded.reading.calls):
                yield self._delta(index, {"tool_calls": [{**call.as_openai(), "index": number}]})
            if is_last:
                yield self._chunk({**self._ending(index, reply), "delta": {}}) | self._prompt_ids(reply)
        if is_last and self._wants_usage:
            yield {**self._chunk(), "usage": openai_usage(replies)}

    def _message(self, reply: Reply) -> Json:
        return {k: v for k, v in reply.as_openai().items() if self._shows_reasoning or k not in _REASONING}

    def _head(self, kind: str) -> Json:
        return {
            "id": f"chatcmpl-{self.name}",
            "object": kind,
            "created": self._created,
            "model": self._context.model,
        }

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head("chat.completion.chunk"), "choices": list(choices)}

    def _delta(self, index: int, delta: Json) -> Json:
        return self._chunk({"index": index, "delta": delta, "finish_reason": None})

    def _prompt_ids(self, reply: Reply) -> Json:
        wanted = self._fields.get("return_token_ids")
        return {"prompt_token_ids": reply.turn.tokens[: reply.turn.start]} if wanted else {}

    def _ending(self, index: int, reply: Reply) -> Json:
        completion = reply.decoded.completion
        reason = "length" if completion.finish_reason == "abort" else completion.finish_reason
        if reply.decoded.reading.calls and reason == "stop":
            reason = "tool_calls"
        ending: Json = {"index": index, "finish_reason": reason, "logprobs": None}
        if self._fields.get("logprobs"):
            ending["logprobs"] = {
                "content": logprobs_of(completion, self._alternatives, self._context.text_of)
            }
        if self._fields.get("return_token_ids"):
            ending["token_ids"] = completion.token_ids
        return ending
