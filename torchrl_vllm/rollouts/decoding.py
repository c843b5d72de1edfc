"""From sampled ids to what an agent gets. No engine's own text is used, so every kind of engine gives the same."""

from __future__ import annotations

import bisect
import dataclasses
from dataclasses import dataclass

from ..engines.completion import Completion
from ..net.messages import Json
from .chat.encoding import CONTEXT_TOKENS, Encoder
from .chat.replies import ReplyParts, Setting
from .chat.template import Sampled, Template
from .rows import shortened


@dataclass(frozen=True)
class Decoded:
    """A reply's tokens, and what they say.

    Attributes:
        completion: As it was sampled. Its text has its reasoning too, if that is marked by ordinary tokens.
        stop_string: The one that ended it.
        reasoning_tokens: How many of its tokens come before its answer.
    """

    completion: Completion
    reading: ReplyParts
    ending: Sampled
    stop_string: str | None = None
    reasoning_tokens: int = 0


class Decoder:
    """For the replies to one prompt. With ``single_call``, a reply ends after its first call."""

    def __init__(
        self,
        template: Template,
        setting: Setting,
        prompt: list[int],
        sampling: Json,
        single_call: bool = False,
    ) -> None:
        self._template, self._setting, self._single_call = template, setting, single_call
        self._before, stop = prompt[-CONTEXT_TOKENS:], sampling.get("stop") or []
        self._stops: list[str] = [stop] if isinstance(stop, str) else stop
        self._keeps_stop = bool(sampling.get("include_stop_str_in_output"))
        self._skips_special = sampling.get("skip_special_tokens", True)
        self._raw_so_far, self._count_so_far, self._sent = "", 0, ("", "")

    def whole(self, completion: Completion) -> Decoded:
        tokens = completion.token_ids
        raw, end, stop_string = self._raw(tokens), None, None
        if completion.finish_reason == "stop":
            raw, end, stop_string = self._without_stop(raw, tokens)
        reading = self._read(raw, tokens, end)
        ending = Sampled(tokens[-1], bool(end), reading.spans[-1].unwritten[1] if reading.spans else "")
        if self._single_call and len(reading.calls) > 1:
            del reading.calls[1:]
            if reading.spans:  # The tokens after the first call are as if they had never been sampled.
                first, lengths = reading.spans[0], range(len(tokens))
                count = bisect.bisect_left(lengths, first.first_end, key=lambda n: len(self._raw(tokens[:n])))
                completion, raw = shortened(completion, count, "stop"), raw[: first.first_end]
                reading.text = self._read(raw, tokens, "").text
                ending = Sampled(tokens[count - 1], False, first.unwritten[0])
        reading.calls = [call._replace(id=call.id or self._template.new_call_id()) for call in reading.calls]
        thought = self._reasoning_tokens(completion.token_ids, reading)
        return Decoded(self._with_text(completion, raw, reading), reading, ending, stop_string, thought)

    def _read(self, raw: str, tokens: list[int], end: str | None) -> ReplyParts:
        return self._template.reader.read(raw, self._setting, self._specials(tokens), end)

    def _without_stop(self, raw: str, tokens: list[int]) -> tuple[str, str, str | None]:
        """Also the text of the token that stopped it, or else the string that did."""
        string, place = self._stop_in(raw, tokens)
        # An id that the tokenizer lacks has no text.
        last = self._template.encoder.decode(tokens[-1:]) or "\0"
        with_stop, calls = raw if string is None else raw[: place + len(string)], self._template.form.calls
        if calls and (string or last) in calls.closing and self._read(with_stop, tokens, "").calls:
            return with_stop, "", string  # The agent has asked to stop at what closes a call.
        if string is not None:
            return with_stop if self._keeps_stop else raw[:place], "", string
        return raw if self._keeps_stop else self._raw(tokens[:-1]), last, None

    def _reasoning_tokens(self, tokens: list[int], reading: ReplyParts) -> int:
        if (reasoning := self._template.form.reasoning) is None or not reading.reasoning:
            return 0
        if (close := self._template.encoder.control.get(reasoning.close)) in tokens:
            return tokens.index(close) + 1
        if reading.is_reasoning:
            return len(tokens)
        return bisect.bisect_left(
            range(len(tokens)), True, key=lambda n: reasoning.close in self._raw(tokens[:n])
        )

    def so_far(self, completion: Completion) -> Decoded | None:
        """Each call has the tokens of the last, and more. None if there is nothing new to send."""
        tokens, count = completion.token_ids, self._count_so_far
        before = self._before + tokens[max(0, count - CONTEXT_TOKENS) : count]
        if (new := self._template.encoder.decode(tokens[count:], before)).endswith("\ufffd"):
            return None  # Half of a character.
        self._raw_so_far, self._count_so_far = self._raw_so_far + new, len(tokens)
        decoded, sent = self._unfinished(completion, self._raw_so_far), self._sent
        text, reasoning = decoded.reading.text, decoded.reading.reasoning
        if (text, reasoning) == sent or not (text.startswith(sent[0]) and reasoning.startswith(sent[1])):
            return None
        self._sent = text, reasoning
        return decoded

    def up_to(self, completion: Completion, text: str) -> Decoded:
        """The fewest tokens of an unfinished reply that give a text with which it begins."""

        def first(count: int) -> Decoded:
            return self._unfinished(
                shortened(completion, count, "abort"), self._raw(completion.token_ids[:count])
            )

        counts = range(1, len(completion.token_ids))
        return first(
            1
            + bisect.bisect_left(counts, True, key=lambda n: first(n).reading.text.lstrip().startswith(text))
        )

    def _unfinished(self, completion: Completion, raw: str) -> Decoded:
        specials = self._specials(completion.token_ids)
        reading = self._template.reader.read_so_far(raw, self._setting, specials, self._stops)
        return Decoded(
            self._with_text(completion, raw, reading), reading, Sampled(completion.token_ids[-1], False)
        )

    def _raw(self, tokens: list[int]) -> str:
        return self._template.encoder.decode(tokens, self._before)

    def _specials(self, tokens: list[int]) -> list[str]:
        special = self._template.encoder.special
        return [special[token] for token in special.keys() & tokens] if self._skips_special else []

    def _stop_in(self, raw: str, tokens: list[int]) -> tuple[str | None, int]:
        """The stop string that the last token completed, and where it begins."""
        if not self._stops:
            return None, 0
        known = len(self._raw(tokens[:-1]).rstrip("\ufffd"))
        last = self._template.encoder.special.get(tokens[-1])
        stops = self._stops if last is None else [stop for stop in self._stops if last in stop]
        found = [(raw.find(stop, max(0, known - len(stop) + 1)), stop) for stop in stops]
        place, stop = min((each for each in found if each[0] >= 0), default=(0, None))
        return stop, place

    def _with_text(self, completion: Completion, raw: str, reading: ReplyParts) -> Completion:
        if self._skips_special and hides_reasoning(self._template):
            raw = reading.text
        for token in self._specials(completion.token_ids):
            raw = raw.replace(token, "")
        return dataclasses.replace(completion, text=raw)


class TokenDecoder:
    """For a caller that reads the ids itself."""

    def __init__(self, encoder: Encoder, prompt: list[int], sampling: Json) -> None:
        self._encoder, self._before, self._sampling = encoder, prompt[-CONTEXT_TOKENS:], sampling

    def whole(self, completion: Completion) -> Decoded:
        if not self._sampling.get("stop"):
            skip = self._sampling.get("skip_special_tokens", True)
            completion = dataclasses.replace(
                completion, text=self._encoder.decode(completion.token_ids, self._before, skip)
            )
        return Decoded(completion, ReplyParts(completion.text), Sampled(completion.token_ids[-1], False))

    def so_far(self, completion: Completion) -> Decoded:
        return Decoded(completion, ReplyParts(), Sampled(completion.token_ids[-1], False))


def hides_reasoning(template: Template) -> bool:
    """Whether special tokens mark it, so that without those it would run into the answer."""
    reasoning = template.form.reasoning
    return reasoning is not None and template.encoder.control.get(reasoning.close) in template.encoder.special
