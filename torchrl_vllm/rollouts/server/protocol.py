"""What the protocols have in common. Each translates a request into an :class:`Ask`, and the replies back."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from ...engines.completion import Completion
from ...net.messages import Json
from ..ask import Ask
from ..conversations import Reply

T = TypeVar("T")

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
SAMPLING = (
    *("temperature", "top_p", "n", "seed", "stop", "logit_bias", "presence_penalty", "frequency_penalty"),
    # An openai client sends these as extra_body.
    *("top_k", "min_p", "min_tokens", "repetition_penalty", "stop_token_ids", "ignore_eos", "bad_words"),
    *("allowed_token_ids", "structured_outputs", "include_stop_str_in_output", "skip_special_tokens"),
    *("thinking_token_budget", "repetition_detection"),
)
"""The fields of OpenAI's requests that ``vllm.SamplingParams`` has under the same name."""
BOOKKEEPING = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_salt"),
    *("request_id", "session_id", "priority"),
)
"""Fields that do not change an answer."""


@dataclass
class EpisodeContext:
    """What the protocols may know of an episode.

    Attributes:
        stored: By their ids, what a later request may refer to.
    """

    model: str
    text_of: Callable[[int], str]
    stored: dict[str, object] = field(default_factory=dict)
    _last: tuple[object, list[Json], list[Json]] | None = None

    def translate(
        self, kind: object, items: list[Json], add: Callable[[Json, list[Json]], None]
    ) -> list[Json]:
        """``add`` puts an item at the end of the messages. It gets only those that the last request did not have."""
        last_kind, known, messages = self._last or (None, [], [])
        if last_kind != kind or items[: len(known)] != known:
            known, messages = [], []
        messages = list(messages)
        for item in items[len(known) :]:
            add(item, messages)
        self._last = kind, items, messages
        return list(messages)


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    too_long: tuple[int, float] | None = None
    """For a prompt that does not fit: its tokens, and the limit."""


class Protocol:
    """One request and its answer, whole or as a stream. Making it refuses a request that it cannot honour.

    Attributes:
        name: For the answer's id.
    """

    known: ClassVar[Collection[str]]
    """The fields that it honours. Any other that is set, and is not mere bookkeeping, is refused."""
    ask: Ask

    def __init__(self, fields: Json, context: EpisodeContext) -> None:
        for name, value in fields.items():
            if name not in self.known and name not in BOOKKEEPING and value not in (None, False, "", [], {}):
                raise ValueError(f"{name:.80} is not supported here. Leave it out.")
        self._fields, self._context, self._created = fields, context, int(time.time())
        self.streams, self.name = bool(self._get("stream", bool)), ""
        self._sent_reasoning = self._sent_text = ""

    def _get(self, name: str, kind: type[T], within: Json | None = None) -> T | None:
        value = (self._fields if within is None else within).get(name)
        if value is not None and not isinstance(value, kind):
            raise ValueError(f"{name} must be of the type {kind.__name__}, not {value!r:.200}.")
        return value

    def _given(self, names: Collection[str]) -> Json:
        return {name: value for name in names if (value := self._fields.get(name)) is not None}

    def whole(self, replies: list[Reply]) -> Json:
        raise NotImplementedError

    def events(self, replies: list[Reply], is_last: bool) -> Iterator[Json]:
        """For what is new in the replies since the last call."""
        raise NotImplementedError

    def _news(self, reply: Reply) -> tuple[str, str]:
        """The reasoning and the text that have not been sent."""
        reading = reply.decoded.reading
        news = reading.reasoning[len(self._sent_reasoning) :], reading.text[len(self._sent_text) :]
        self._sent_reasoning, self._sent_text = reading.reasoning, reading.text
        return news

    def encode(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    stream_end: ClassVar[str] = "data: [DONE]\n\n"

    @staticmethod
    def error(failure: Failure) -> Json:
        """In OpenAI's shape."""
        code = "context_length_exceeded" if failure.too_long else {401: "invalid_api_key"}.get(failure.status)
        kind = "server_error" if failure.status >= 500 else "invalid_request_error"
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}

    def error_event(self, failure: Failure) -> Json:
        return self.error(failure)


class NamedEvents(Protocol):
    """A protocol whose events have a type, which a line of its own repeats."""

    stream_end = ""

    def encode(self, event: Json) -> str:
        return f"event: {event['type']}\n{super().encode(event)}"


def openai_usage(replies: list[Reply]) -> Json:
    prompt = replies[0].turn.start
    generated = sum(len(reply.decoded.completion.token_ids) for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": replies[0].decoded.completion.cached_tokens},
    }


def logprobs_of(
    completion: Completion, alternatives: int, spell: Callable[[int], str], start: int = 0
) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        text = spell(token)
        return {"token": text, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(text.encode())}

    entries = []
    for step in range(start, len(completion.logprobs)):
        table = completion.top_logprobs[step] if completion.top_logprobs else {}
        likeliest = sorted(table.items(), key=lambda item: -item[1])[:alternatives]
        own = entry(completion.token_ids[step], completion.logprobs[step])
        entries.append({**own, "top_logprobs": [entry(*item) for item in likeliest]})
    return entries
