"""The conversations of an episode, as a tree of messages: which of the messages in a request are our own replies?"""

from __future__ import annotations

import copy
import dataclasses
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import xxhash

from ..net.messages import Json
from .chat.form import TAG
from .chat.messages import ToolCall, assistant, calls_of, merged, tidy_message
from .chat.template import Template
from .decoding import Decoded, Decoder, TokenDecoder
from .rows import Turn, shortened

_ALWAYS_RENDERED = 32  # Messages. Of a longer conversation, the template gets an outline.
_INLINE_REASONING = re.compile(r"\s*<(think|thinking|reasoning)>.*?</\1>", re.DOTALL)
_LEADING_TAGS = re.compile(rf"\s*(?:(?:{TAG.pattern})\s*)?")


@dataclass(eq=False, repr=False)
class Reply:
    """A turn, as its agent got it.

    Attributes:
        context: The last message before it. None for a prompt that came as tokens.
        frame: The tools and the template, which a turn must share in order to go on from it.
        begun: The text of its message that was there before it.
        decoder: Only while it is unfinished: still streaming, or broken off.
        is_continued: Whether the agent has gone on from it, so that it can no longer grow or be cut.
        prompt: All of it, only while this is the newest reply: the next turn is apt to need that.
    """

    turn: Turn
    decoded: Decoded
    context: Said | None = None
    frame: tuple[list[Json] | None, Template] | None = None
    begun: str = ""
    decoder: Decoder | TokenDecoder | None = None
    is_continued: bool = False
    prompt: list[int] | None = None
    name: bytes = field(default_factory=lambda: secrets.token_bytes(16))

    @property
    def tokens(self) -> list[int]:
        prompt = self.prompt
        return self.turn.tokens if prompt is None else prompt + self.turn.completion.token_ids

    @property
    def message(self) -> Json:
        reading = self.decoded.reading
        return assistant(self.begun + reading.text, reading.reasoning, reading.calls)

    def as_openai(self) -> Json:
        reading = self.decoded.reading
        message: Json = {"role": "assistant", "content": reading.text}
        if reading.reasoning:  # Clients look for one name or the other.
            message |= dict.fromkeys(("reasoning_content", "reasoning"), reading.reasoning)
        if reading.calls:
            message |= {"content": reading.text or None, "tool_calls": [c.as_openai() for c in reading.calls]}
        return message

    def texts_in(self, echo: str) -> set[str]:
        """What a message may mean as this reply's text. Some clients put the reasoning in front of that."""
        texts, thought = {echo}, self.decoded.reading.reasoning
        if inline := _INLINE_REASONING.match(echo):
            texts.add(echo[inline.end() :])
        before, found, after = echo.partition(thought) if thought else ("", "", "")
        if found and _LEADING_TAGS.fullmatch(before) and (closing := _LEADING_TAGS.match(after)):
            texts.add(after[closing.end() :])
        return {text.strip() for text in texts}

    def is_echoed_by(self, message: Json) -> bool:
        reading, texts = self.decoded.reading, self.texts_in(message["content"])
        if list(map(_essence, calls_of(message))) != list(map(_essence, reading.calls)):
            return False
        own = {(self.begun + text).strip() for text in (reading.text, self.decoded.completion.text)}
        return bool(texts & own) or (bool(reading.calls) and "" in texts)

    def cut_to(self, message: Json) -> bool:
        """An agent that leaves a stream may have read less than was sent. Returns whether it is such a start."""
        if not isinstance(self.decoder, Decoder) or self.is_continued or "tool_calls" in message:
            return False
        own = (self.begun + self.decoded.reading.text).lstrip()
        for text in self.texts_in(message["content"]):
            if len(text) > len(self.begun.strip()) and own.startswith(text):
                self.decoded = self.decoder.up_to(
                    self.decoded.completion, text[len(self.begun.lstrip()) :].lstrip()
                )
                completion = shortened(self.turn.completion, len(self.decoded.completion.token_ids), "abort")
                self.turn.completion = dataclasses.replace(completion, text=self.decoded.completion.text)
                return True
        return False


def _essence(call: ToolCall) -> tuple[str, object]:
    """Clients write the arguments anew, and some give a call an id of their own."""
    if not isinstance(call.arguments, dict):
        return call.name, call.arguments
    return call.name, {key: value for key, value in call.arguments.items() if value is not None}


@dataclass(eq=False, repr=False, slots=True)
class Said:
    """A message at its place in a conversation.

    Attributes:
        key: The same for all conversations that are the same up to here.
        exchange: Where the exchange began to which it belongs: a reply, and what follows until the next.
        outline: The conversation's opening, and the first exchange of each kind, as ranges of messages.
    """

    message: Json
    previous: Said | None
    key: bytes
    index: int
    reply: Reply | None
    exchange: int
    outline: dict[object, slice]

    def messages(self) -> list[Json]:
        path = [self]
        while (previous := path[-1].previous) is not None:
            path.append(previous)
        return [said.message for said in reversed(path)]


@dataclass(frozen=True)
class Conversation:
    """A request's messages. ``given`` is a copy of them as they came."""

    given: list[object]
    path: list[Said]

    def last_reply(self) -> Said | None:
        return next((said for said in reversed(self.path) if said.reply is not None), None)

    def messages(self, start: int = 0) -> list[Json]:
        return [said.message for said in self.path[start:]]

    def outline_before(self, reply: Said) -> list[Json]:
        """Enough of the earlier messages for a template to go on as it would after all of them.

        Rendering them all would take longer with each turn.
        """
        parts = reply.outline.values() if reply.index > _ALWAYS_RENDERED else [slice(reply.index)]
        return [said.message for part in parts for said in self.path[part]]


class Conversations:
    """It keeps each message once. Only :meth:`add` makes it keep any."""

    def __init__(self) -> None:
        self._known: dict[bytes, Said] = {}
        self._replies: dict[bytes, list[Reply]] = {}
        self._last = Conversation([], [])

    def follow(self, messages: Sequence[object]) -> Conversation:
        """The work is for the messages that the last request did not have, if it goes on from that."""
        given, last = list(messages), self._last
        if (
            not last.path
            or last.path[-1].message["role"] == "assistant"
            or given[: len(last.given)] != last.given
        ):
            last = Conversation([], [])
        new, path = given[len(last.given) :], list(last.path)
        for message in merged([tidy_message(each, index) for index, each in enumerate(new, len(last.given))]):
            path.append(self._said(message, path))
        return Conversation(last.given + copy.deepcopy(new), path)

    def _said(self, message: Json, path: list[Said]) -> Said:
        previous, index = path[-1] if path else None, len(path)
        before, exchange, outline = (
            (previous.key, previous.exchange, previous.outline) if previous else (b"", 0, {})
        )
        reply, content = None, message
        if message["role"] == "assistant":
            reply = self._echoed(message, self._replies.get(before, []))
            content = {"content": message["content"].strip(), "calls": list(map(_essence, calls_of(message)))}
            kind = tuple(
                dict.fromkeys((s.message["role"], "tool_calls" in s.message) for s in path[exchange:])
            )
            outline = outline if kind in outline else {**outline, kind: slice(exchange, index)}
            exchange = index
        key = xxhash.xxh3_128_digest(
            before + (reply.name if reply else json.dumps(content, sort_keys=True, default=repr).encode())
        )
        known = self._known.get(key)
        if known is not None and known.message == message:
            return known
        return Said(message, previous, key, index, reply, exchange, outline)

    @staticmethod
    def _echoed(message: Json, replies: list[Reply]) -> Reply | None:
        def likeness(reply: Reply) -> tuple[bool, ...]:
            reading = reply.decoded.reading
            same_ids = [call.id for call in calls_of(message)] == [call.id for call in reading.calls]
            thought = message.get("reasoning_content", "").strip() or message["content"]
            return same_ids, bool(reading.reasoning) and reading.reasoning in thought, reply.is_continued

        echoed = [reply for reply in reversed(replies) if reply.is_echoed_by(message)]
        if found := max(echoed, key=likeness, default=None):
            found.cut_to(message)  # An echo may lack the whitespace at which a stream broke off.
        else:
            found = next((reply for reply in reversed(replies) if reply.cut_to(message)), None)
        if found is not None:
            found.is_continued = True
        return found

    def add(self, conversation: Conversation, reply: Reply) -> None:
        for said in reversed(conversation.path):
            if said.key in self._known:
                break
            self._known[said.key] = said
        if reply.context is not None:
            reply.context = self._known[reply.context.key]
        self._replies.setdefault(reply.context.key if reply.context else b"", []).append(reply)
        self._last = conversation

    def remove(self, reply: Reply) -> None:
        replies = self._replies.get(reply.context.key if reply.context else b"", [])
        if reply in replies:
            replies.remove(reply)

    def departure(self, conversation: Conversation) -> tuple[str, int]:
        """Why a conversation does not go on from the end of an earlier one, and at which message."""
        new = next(
            (said for said in conversation.path if said.key not in self._known and not said.reply), None
        )
        if new is None:
            return "the same conversation was asked again", len(conversation.path) - 1
        if new.message["role"] == "assistant":
            return "a reply came back changed, or is not the model's", new.index
        return f"a {new.message['role']} message is not what it was in the earlier requests", new.index
