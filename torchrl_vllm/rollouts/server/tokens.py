"""vLLM's token route: ids in and ids out, for a client that renders its prompts itself, as ``verifiers`` does."""

from __future__ import annotations

from collections.abc import Iterator

from ...net.messages import Json
from ..ask import Ask
from ..conversations import Reply
from .protocol import EpisodeContext, Protocol, logprobs_of, openai_usage

# They ask for outputs that this route does not give.
_NOT_RETURNED = ("prompt_logprobs", "prompt_logprob_token_ids", "logprob_token_ids")


class TokenRoute(Protocol):
    known = ("token_ids", "sampling_params", "stream", "return_token_ids", "output_mode")

    def __init__(self, fields: Json, context: EpisodeContext) -> None:
        super().__init__(fields, context)
        if not (tokens := self._get("token_ids", list)):
            raise ValueError("token_ids is a list of one or more.")
        if fields.get("output_mode") not in (None, "tokens"):
            raise ValueError('output_mode can only be "tokens" here.')
        sampling = {k: v for k, v in (self._get("sampling_params", dict) or {}).items() if v is not None}
        for name in _NOT_RETURNED:
            if name in sampling:
                raise ValueError(f"sampling_params.{name} is not supported here. Leave it out.")
        sampling.pop("routed_experts_prompt_start", None)  # The episode's rows get those of all tokens.
        self._alternatives = self._get("logprobs", int, sampling)
        if not 0 <= (self._alternatives or 0) <= 20:
            raise ValueError("sampling_params.logprobs is from 0 to 20.")
        self.ask, self._sent = Ask(tokens=tokens, sampling=sampling), 0

    def whole(self, replies: list[Reply]) -> Json:
        choices = [self._choice(index, reply, True) for index, reply in enumerate(replies)]
        return {**self._head(), "choices": choices, "usage": openai_usage(replies)}

    def events(self, replies: list[Reply], is_last: bool) -> Iterator[Json]:
        yield {
            **self._head(),
            "choices": [self._choice(i, reply, is_last) for i, reply in enumerate(replies)],
        }
        self._sent = len(replies[0].decoded.completion.token_ids)
        if is_last and (self._get("stream_options", dict) or {}).get("include_usage"):
            yield {**self._head(), "choices": [], "usage": openai_usage(replies)}

    def _head(self) -> Json:
        head = {"request_id": self._fields.get("request_id") or self.name, "model": self._context.model}
        ids = (
            {"prompt_token_ids": self.ask.tokens}
            if self._fields.get("return_token_ids") and not self._sent
            else {}
        )
        return {**head, "created": self._created, **ids}

    def _choice(self, index: int, reply: Reply, is_last: bool) -> Json:
        completion, logprobs = reply.decoded.completion, None
        if self._alternatives is not None:
            entries = logprobs_of(completion, self._alternatives, "token_id:{}".format, self._sent)
            for entry in (each for own in entries for each in (own, *own["top_logprobs"])):
                entry |= {"token_id": int(entry["token"].removeprefix("token_id:")), "bytes": None}
            logprobs = {"content": entries}
        reason = completion.finish_reason if is_last else None
        return {
            "index": index,
            "token_ids": completion.token_ids[self._sent :],
            "logprobs": logprobs,
            "finish_reason": reason,
        }
