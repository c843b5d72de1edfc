"""Learns a template's :class:`Form` by rendering replies with known words in them. There is no list of models."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re

from ...net.messages import Json
from .form import ID, TAG, CallForm, Form, Keyed, Reasoning, common_end, common_start
from .messages import ToolCall, assistant
from .rendering import (
    KEY,
    KEY_2,
    NAME,
    QUESTION,
    TEXT,
    THOUGHT,
    TOOLS,
    USER,
    VALUE,
    VALUE_2,
    CallStyle,
    Rendering,
    results_of,
)

_NUMBER = 4711
_NEXT = {"role": "user", "content": "zqnext"}
# For a template that renders no reasoning, but has such tags in order to open it, or to leave it out.
_KNOWN_REASONING = {"</think>": "<think>", "<channel|>": "<|channel>thought", "[/THINK]": "[THINK]"}


class TemplateProbe:
    """``vocabulary`` is the template's source, and any tags that the tokenizer has tokens for."""

    def __init__(self, rendering: Rendering, vocabulary: str) -> None:
        self._rendering, self._vocabulary = rendering, vocabulary
        self._style = rendering.call_style or CallStyle()
        self._header = self._text_closing = ""  # What comes before any reply, and after one that is text.
        self._reasoning: Reasoning | None = None

    def learn(self) -> Form:
        last, earlier = self._reply(assistant(TEXT)), self._reply(assistant(TEXT), _NEXT)
        if TEXT not in last:
            return Form()
        thinking = self._reply(assistant(TEXT, THOUGHT))
        if THOUGHT not in thinking:  # Some show it only beside calls.
            thinking = self._calls([{KEY: VALUE}], thought=THOUGHT)
        prompt = self._reply(prompting=True)
        header = common_start(prompt, last, earlier or last, thinking if THOUGHT in thinking else last)
        self._header, self._reasoning = self._find_reasoning(header, thinking)
        self._text_closing = last.rpartition(TEXT)[2]
        text_opening = self._answer_of(last).partition(TEXT)[0]
        calls, turn_end = self._find_calls(), self._turn_end(earlier)
        if calls is not None and turn_end and turn_end in calls.opening:
            calls = None  # Some of the prompt was taken for the reply.
        reasoning, openings = self._reasoning, [text_opening]
        if reasoning is not None and THOUGHT in thinking:
            rest = thinking.partition(THOUGHT)[2].partition(reasoning.close)[2]
            answer = text_opening + TEXT if TEXT in rest else (calls.opening + calls.head if calls else rest)
            reasoning = dataclasses.replace(reasoning, joint=rest[: max(0, rest.find(answer))])
        if reasoning is not None:
            reasoning = dataclasses.replace(
                reasoning, is_always_closed=reasoning.close in last.partition(TEXT)[0]
            )
        beside_call, found, _ = self._answer_of(self._calls([{KEY: VALUE}], TEXT)).partition(TEXT)
        if found and VALUE not in beside_call and not (reasoning and beside_call == reasoning.open):
            openings.append(beside_call)
        return Form(tuple(openings), self._text_closing, turn_end, reasoning, calls)

    def answer(self, arguments: list[Json], tools: list[Json]) -> str:
        """A reply with calls as the model would write it, with its ids. For use after :meth:`learn`."""
        calls = [ToolCall(NAME, each, self._style.new_id()) for each in arguments]
        return self._without_end(self._answer_of(self._reply(assistant("", calls=calls), tools=tools)))

    def _reply(self, *messages: Json, tools: list[Json] | None = None, prompting: bool = False) -> str:
        """What follows the question, less the tools if the template puts them there."""

        def after_question(messages: list[Json], tools: list[Json] | None, prompting: bool = False) -> str:
            return self._rendering.attempt([QUESTION, *messages], tools, prompting).rpartition(USER)[2]

        reply = after_question(list(messages), tools, prompting)
        if tools is None:
            return reply
        with_tools, without = after_question([], tools), after_question([], None)
        shared = common_end(with_tools, without)
        with_tools, without = with_tools.removesuffix(shared), without.removesuffix(shared)
        return without + reply[len(with_tools) :] if reply and reply.startswith(with_tools) else reply

    def _calls(self, arguments: list[Json], text: str = "", thought: str = "") -> str:
        calls = [ToolCall(NAME, each, self._style.new_id()) for each in arguments]
        reply = self._reply(assistant(text, thought, calls), tools=TOOLS)
        if not reply:  # Some take no call without its result.
            reply = self._reply(assistant(text, thought, calls), *results_of(calls), tools=TOOLS)
        for call in calls:
            reply = reply.replace(call.id, ID)
        return reply

    def _find_reasoning(self, header: str, thinking: str) -> tuple[str, Reasoning | None]:
        """Also the header, which ends where a reply's reasoning would open."""
        before, found, after = thinking.partition(THOUGHT)
        close, tags = TAG.search(after), list(TAG.finditer(before))
        if found and close and tags:
            if not TAG.search(before[len(header) :]):  # The template opens it for the model.
                header = header[: tags[-1].start()]
            return header, Reasoning(before[len(header) :], close[0])
        for closing, opening in _KNOWN_REASONING.items():
            if closing in self._vocabulary or opening in self._vocabulary:
                return header, Reasoning(opening, closing)
        return header, None

    def _answer_of(self, reply: str) -> str:
        """Without the header, and the empty reasoning that many put after it."""
        answer = reply[len(common_start(reply, self._header)) :]
        if (reasoning := self._reasoning) is None:
            return answer
        opening, closing = re.escape(reasoning.open.strip()), re.escape(reasoning.close)
        return re.sub(rf"^\s*(?:{opening})?\s*{closing}\s*", "", answer)

    def _turn_end(self, earlier: str) -> str:
        tag = TAG.match(earlier.rpartition(TEXT)[2].lstrip())
        before, _, after = self._rendering.attempt([QUESTION]).partition(USER)
        opens_a_message = tag is not None and before.rstrip().endswith(tag[0]) and tag[0] not in after
        return "" if tag is None or opens_a_message else tag[0]

    def _without_end(self, ending: str) -> str:
        """The end of a reply with calls, less the token that ends the turn and whatever follows that."""
        if not (closing := self._text_closing.strip()):
            return ending
        ending = ending.rstrip()
        if end := common_end(ending, closing):
            return ending.removesuffix(end)
        tags = list(TAG.finditer(ending))  # Calls have an end of their own.
        return ending[: tags[-1].start()] if tags and tags[-1].end() == len(ending) else ending

    def _find_calls(self) -> CallForm | None:
        if self._rendering.call_style is None:
            return None
        one = self._answer_of(self._calls([{KEY: VALUE}]))
        two = self._answer_of(self._calls([{KEY: VALUE}, {KEY_2: VALUE_2}]))
        with contextlib.suppress(ValueError):  # A part is not where a call of any known kind has it.
            form, end = _as_json(one) or self._as_keyed(one)
            between, ending, value = None, one[end:], one[one.index(VALUE) + len(VALUE) : end]
            if VALUE_2 in two:
                second = two.rindex(form.head, 0, two.index(KEY_2))
                between, ending = two[end:second], two[two.index(VALUE_2) + len(VALUE_2) + len(value) :]
            closing = max(self._without_end(ending), _ending_each(ending, between), key=len)
            reversed_keys = self._calls([{KEY_2: VALUE_2, KEY: VALUE}])
            sorts = reversed_keys.index(VALUE) < reversed_keys.index(VALUE_2)
            return dataclasses.replace(
                form, between=between, closing=closing, after_value=value + closing, sorts_keys=sorts
            )
        return None

    def _as_keyed(self, one: str) -> tuple[CallForm, int]:
        """Also where the arguments end in ``one``."""
        start = one.rindex(NAME, 0, one.index(KEY))
        before_key, string_open, after_string = _around(one[start:], KEY, VALUE)
        _, value_open, after_value = _around(self._calls([{KEY: _NUMBER}]), KEY, str(_NUMBER))
        _, to_next_key, _ = _around(self._calls([{KEY: VALUE, KEY_2: VALUE_2}]), VALUE, KEY_2)
        no_arguments = self._answer_of(self._calls([{}]))[start:] or one[start:]
        ending = common_end(no_arguments, after_string, after_value)
        head = common_start(no_arguments.removesuffix(ending), before_key)
        key_open, string_close = before_key[len(head) :], after_string.removesuffix(ending)
        keyed = Keyed(
            key_open,
            string_open,
            string_close,
            value_open,
            after_value.removesuffix(ending),
            separator=to_next_key[len(string_close) :].removesuffix(key_open),
            escapes=f"{VALUE}\\\\" in self._calls([{KEY: f"{VALUE}\\"}]),
        )
        return CallForm(one[:start], head, "", None, "", keyed), len(one) - len(ending)


def _ending_each(ending: str, between: str | None) -> str:
    """What follows the last call as well as the others cannot end the turn. It is whole tags."""
    tags = list(TAG.finditer(common_start(ending, between or "")))
    return ending[: tags[-1].end()] if tags else ""


def _around(text: str, first: str, second: str) -> tuple[str, str, str]:
    """What is before, between and after two words."""
    start, stop = text.index(first), text.index(second)
    return text[:start], text[start + len(first) : stop], text[stop + len(second) :]


def _as_json(one: str) -> tuple[CallForm, int] | None:
    """If a call's arguments are JSON, or all of it is: its form, and where it ends in ``one``."""
    objects = {}
    for brace in re.finditer(r"\{", one[: one.index(KEY)]):
        with contextlib.suppress(ValueError):
            objects[brace.start()] = json.JSONDecoder().raw_decode(one, brace.start())
    arguments = {KEY: VALUE}
    if not (spans := [(start, end) for start, (value, end) in objects.items() if value == arguments]):
        return None
    start, end = spans[0]
    for outer, (value, outer_end) in objects.items():
        keys = {str(item): key for key, item in value.items()}
        if NAME in keys and str(arguments) in keys:
            names = keys[NAME], keys[str(arguments)], keys.get(ID)
            return CallForm(
                one[:outer], one[outer:start], one[end:outer_end], None, "", None, names
            ), outer_end
    name = one.rindex(NAME, 0, start)
    return CallForm(one[:name], one[name:start], "", None, ""), end
