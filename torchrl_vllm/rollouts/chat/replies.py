"""Reads what a model sampled, with its special tokens, into reasoning, text and calls."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from ...net.messages import Json
from .calls import CallReader, Found
from .form import TAG, Form, loosely
from .messages import ToolCall
from .parsers import ToolParser

# What models of the harmony format write before a text, besides what their template does.
_HARMONY_FINAL = "<|channel|>final<|message|>"
_HARMONY_OTHERS = ("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>")
_NEVER = re.compile("(?!)")


@dataclass
class ReplyParts:
    """A reply's parts.

    Attributes:
        is_reasoning: Whether the reply broke off inside its reasoning.
        spans: Each run of calls, where our own reader found them.
    """

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    is_reasoning: bool = False
    spans: list[Found] = field(default_factory=list)


@dataclass(frozen=True)
class Setting:
    """How a reply came to be.

    Attributes:
        opened: Whether the prompt ends inside reasoning; None if it has closed that.
        continues: Whether it goes on with a message that was begun.
        tools: None if the reply is not to be searched for calls.
        is_constrained: Whether a caller's own grammar may have kept the model from closing its reasoning.
    """

    opened: bool | None = False
    continues: bool = False
    tools: list[Json] | None = None
    is_constrained: bool = False


class ReplyReader:
    """With a ``parser``, that reads the calls in place of the form."""

    def __init__(self, form: Form, parser: ToolParser | None = None) -> None:
        self._reasoning, self._parser = form.reasoning, parser
        self._calls = CallReader(form.calls) if form.calls and not parser else None
        self._leading_space = form.text_openings[0] if form.text_openings[0].isspace() else ""
        openings = [opening.strip() for opening in form.text_openings]
        openings += _HARMONY_OTHERS if _HARMONY_FINAL in openings else ()
        closings, joint = TAG.findall(form.text_closing), ""
        self._open = self._joint = _NEVER
        if reasoning := form.reasoning:
            self._open = re.compile(loosely(reasoning.open))
            openings += [reasoning.close, reasoning.joint.strip()]
            if reasoning.joint.strip():  # Such a reply is a series of messages.
                joint = reasoning.close + reasoning.joint
                self._joint = re.compile(loosely(joint))
        self._opening = re.compile(rf"(?:\s*+(?:{_either(openings)})\s*+)+")
        self._closings = closings
        self._trims_end = form.text_closing[:1].isspace() and bool(closings)
        self._markers = [*openings, *closings, joint, reasoning.open.strip() if reasoning else ""]

    @property
    def reads_calls(self) -> bool:
        return bool(self._calls or self._parser)

    def ends_in_reasoning(self, prompt: str) -> bool:
        return self._reasoning is not None and prompt.rstrip().endswith(self._reasoning.open.strip())

    def read(self, raw: str, setting: Setting, specials: Collection[str], end: str | None) -> ReplyParts:
        """``specials`` are the tokens to leave out. ``end`` is the one that stopped it.

        That is empty after a stop string, and None for a reply that was cut short.
        """
        opened, reasoning = bool(setting.opened), self._reasoning
        if opened and reasoning and end and reasoning.close not in raw:
            # This is how some templates write an answer without reasoning.
            opened = reasoning.is_always_closed and not setting.is_constrained
        if setting.tools and self._calls:
            with contextlib.suppress(ValueError, RecursionError):
                return self._trimmed(
                    self._scan(raw, opened, specials, setting.tools, end is not None), setting
                )
            specials = ()  # A call that the model botched is just text, which the reward can judge.
        reading = self._trimmed(self._scan(raw, opened, specials), setting)
        if setting.tools and self._parser and end is not None:
            with contextlib.suppress(Exception):  # For a botched call, a parser may raise anything.
                text, calls = self._parser(
                    self._scan(raw, opened, (), unframed=False).text, end, setting.tools
                )
                if calls:
                    reading.text, reading.calls = _without(text, [*specials, end]).strip(), calls
        return reading

    def read_so_far(
        self, raw: str, setting: Setting, specials: Collection[str], stops: list[str]
    ) -> ReplyParts:
        """As much of a growing reply as the whole is sure to begin with. Beside tools, that is its reasoning."""
        raw = raw[: min([len(raw), *(place for stop in stops if (place := raw.find(stop)) >= 0)])]
        # Twice, since the first cut may fall inside a marker that was whole.
        for markers in ([*self._markers, *stops], self._markers):
            raw = raw[: len(raw) - max(_overlap(raw, marker) for marker in markers)]
        opened, reasoning = bool(setting.opened), self._reasoning
        if opened and reasoning and not reasoning.is_always_closed and reasoning.close not in raw:
            return ReplyParts()  # It may yet turn out to be the answer.
        if not setting.tools:
            reading = self._trimmed(self._scan(raw, opened, specials), setting)
            return ReplyParts(reading.text.rstrip(), reading.reasoning, is_reasoning=reading.is_reasoning)
        if reasoning and (opened or self._open.match(raw.lstrip())):
            thought = self._scan(raw.partition(reasoning.close)[0], opened, specials).reasoning
            return ReplyParts(reasoning=thought, is_reasoning=True)
        return ReplyParts()

    def _trimmed(self, reading: ReplyParts, setting: Setting) -> ReplyParts:
        """Without the whitespace that the template puts before a text."""
        if not setting.continues:
            text = reading.text
            reading.text = text.lstrip() if setting.opened is None else text.removeprefix(self._leading_space)
        return reading

    def _scan(
        self,
        raw: str,
        opened: bool,
        specials: Collection[str],
        tools: list[Json] | None = None,
        has_ended: bool = True,
        unframed: bool = True,
    ) -> ReplyParts:
        reading, thoughts, place = ReplyParts(), [], 0
        texts = [""] if opened else []
        calls = self._calls if tools else None
        while True:
            if opened and self._reasoning:
                thought, closed, _ = raw[place:].partition(self._reasoning.close)
                if again := self._open.match(thought.lstrip()):  # The prompt had opened it already.
                    thoughts.append(thought.lstrip()[again.end() :])
                else:
                    thoughts.append(thought)
                place, reading.is_reasoning = place + len(thought) + len(closed), not closed
            thinking = self._open.search(raw, place)
            calling = calls.start.search(raw, place) if calls else None
            first = min(filter(None, (thinking, calling)), key=lambda match: match.start(), default=None)
            text = raw[place : first.start() if first else None]
            texts.append(self._unframed(text) if unframed else text)
            if first is None:
                break
            opened, place = first is thinking, first.end()
            if not opened and calls:
                reading.spans.append(found := calls.read(raw, place, tools or [], has_ended))
                reading.calls, place = reading.calls + found.calls, found.end
                if not calls.is_marked and _without(raw[place:], specials).strip():
                    raise ValueError("This is text that has something like a call in it.")
        reading.reasoning = "\n\n".join(filter(None, (_without(t, specials).strip() for t in thoughts)))
        texts = [_without(text, specials) for text in texts]
        reading.text = texts[0] if len(texts) == 1 and not thoughts else _joined(texts)
        return reading

    def _unframed(self, text: str) -> str:
        parts = []
        for part in self._joint.split(text):
            opening = self._opening.match(part)
            part = part[opening.end() :] if opening else part
            while closing := next((tag for tag in self._closings if part.rstrip().endswith(tag)), None):
                part = part.rstrip().removesuffix(closing)
            parts.append(part.rstrip() if self._trims_end else part)
        return parts[0] if len(parts) == 1 else _joined(parts)


def _either(literals: list[str]) -> str:
    return (
        "|".join(loosely(literal) for literal in sorted(literals, key=len, reverse=True) if literal) or "(?!)"
    )


def _joined(texts: list[str]) -> str:
    """The first keeps its start, which a stream has sent before it knows of the others."""
    return "\n".join(filter(None, [texts[0].rstrip(), *map(str.strip, texts[1:])]))


def _without(text: str, tokens: Collection[str]) -> str:
    for token in tokens:
        text = text.replace(token, "")
    return text


def _overlap(text: str, marker: str) -> int:
    """The length of the longest end of the text that may be the start of the marker."""
    return next((n for n in range(min(len(marker) - 1, len(text)), 0, -1) if text.endswith(marker[:n])), 0)
