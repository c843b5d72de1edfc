"""Reads tool calls in the form that a template gives them."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from ...net.messages import Json
from .form import ANY_NAME, TAG, CallForm, Keyed, common_start, loosely
from .literals import read_json, read_literal, typed
from .messages import ToolCall, check_depth

# A template in the harmony format puts the recipient before the channel. Its models do it either way.
_HARMONY = "to=functions."
_HARMONY_OPENING = r"(?:<\|channel\|>\w+\s*+)?to=functions\."
_HARMONY_HEAD = rf"(?P<name>{ANY_NAME})(?:\s|<\|channel\|>|<\|constrain\|>|\b\w+\b)*<\|message\|>"


class Found(NamedTuple):
    """Calls that follow each other in a text.

    Attributes:
        first_end: Where the first one ends, with what closes each call.
        unwritten: What the first one lacks there, and what the last one lacks, of the template's closing.
    """

    calls: list[ToolCall]
    end: int
    first_end: int
    unwritten: tuple[str, str]


def checked_call(name: object, arguments: object, call_id: object = "") -> ToolCall:
    """Raises ValueError for one that an agent could not run, or not send back."""
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("A call has a name, and its arguments are a mapping.")
    check_depth(arguments, "An argument")
    json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    return ToolCall(name, arguments, call_id if isinstance(call_id, str) else "")


class CallReader:
    """Reads one form.

    Attributes:
        start: Finds where calls begin.
        is_marked: Whether they have a tag. Without one, only what ends a reply counts as a call.
    """

    def __init__(self, form: CallForm) -> None:
        self._form, self.is_marked = form, bool(TAG.search(form.opening + form.head))
        opening, head, ahead = loosely(form.opening), loosely(form.head, capturing=True), loosely(form.head)
        if form.object_keys is not None:
            keys = "|".join(map(re.escape, ("type", *form.object_keys[:2])))
            head, ahead = "", r"\{" if self.is_marked else rf'\{{\s*+"(?:{keys})"'
        elif form.opening.endswith(_HARMONY):
            opening, head, ahead = _HARMONY_OPENING, _HARMONY_HEAD, ""
        self.start = re.compile(rf"{opening}\s*+(?={ahead})" if opening else f"(?={ahead})")
        self._head, self._closing = re.compile(head), re.compile(rf"\s*+{loosely(form.closing)}")
        self._between = re.compile(
            "(?!)" if form.between is None else rf"\s*+{loosely(form.between)}\s*+(?={ahead})"
        )
        self._each_closing = common_start(form.closing, form.between or form.closing).rstrip()
        if form.keyed is not None:
            self._keyed = _KeyedReader(form.keyed, f"{self._between.pattern}|{self._closing.pattern}")

    def read(self, text: str, place: int, tools: list[Json], has_ended: bool) -> Found:
        """From the end of a match of ``start``. Raises ValueError for a call that is botched or cut short."""
        call, place = self._read_one(text, place, tools)
        calls, each_closed = [call], re.compile(rf"\s*+{loosely(self._each_closing)}").match(text, place)
        first_end = each_closed.end() if each_closed and self._each_closing else place
        first_lacks = self._form.closing[len(self._each_closing) :]
        while following := self._between.match(text, place):
            call, place = self._read_one(text, following.end(), tools)
            calls.append(call)
        if closed := self._closing.match(text, place):
            return Found(calls, closed.end(), first_end, (first_lacks, ""))
        # A stop string, or the model itself, may end a reply before all is closed.
        written, closing = text[place:].strip(), self._form.closing
        if not has_ended or not closing.lstrip().startswith(written):
            raise ValueError("The call is not closed.")
        lacks = closing.lstrip()[len(written) :] if written else closing
        return Found(calls, len(text), first_end, (first_lacks, lacks))

    def _read_one(self, text: str, place: int, tools: list[Json]) -> tuple[ToolCall, int]:
        if self._form.object_keys is not None:
            return self._read_object(text, place, *self._form.object_keys)
        if not (head := self._head.match(text, place)):
            raise ValueError("The call has no name.")
        arguments: object
        if self._form.keyed is None:
            arguments, place = read_json(text, head.end())
        else:
            schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
            arguments, place = self._keyed.read(text, head.end(), schemas.get(head["name"]) or {})
        return checked_call(head["name"], arguments, head.groupdict().get("id")), place

    def _read_object(
        self, text: str, place: int, name: str, arguments: str, call_id: str | None
    ) -> tuple[ToolCall, int]:
        value, place = read_json(text, place)
        assert isinstance(value, dict)
        given = [value[key] for key in (arguments, "arguments", "parameters") if key in value]
        if not given and (not self.is_marked or value.keys() - {name, call_id}):
            raise ValueError("The call has no arguments.")
        return checked_call(value.get(name), given[0] if given else {}, value.get(call_id)), place


class _KeyedReader:
    """``ending`` is a pattern for what may follow the last argument."""

    def __init__(self, form: Keyed, ending: str) -> None:
        self._form, key = form, r"[^<>\n]+?" if form.key_open.strip() else r"[\w$.-]+"
        start = rf"\s*+(?:{loosely(form.separator)})?\s*+{loosely(form.key_open)}\s*+"
        opens = f"{loosely(form.string_open)}|{loosely(form.value_open)}"
        self._key = re.compile(rf"{start}(?P<key>{key})\s*+(?={opens})")
        # Whitespace beside a string is the string's own, but for that which the template puts there.
        inner_start = form.string_open[len(form.string_open.rstrip()) :]
        inner_end = form.string_close[: len(form.string_close) - len(form.string_close.lstrip())]
        self._string_open = re.compile(f"{loosely(form.string_open)}(?:{inner_start})?")
        # A string may hold its own closing sign. It ends at the one after which the call goes on.
        goes_on = rf"\s*+{loosely(form.separator)}\s*+{loosely(form.key_open)}\s*+{key}\s*+(?:{opens})|{ending}|\s*+\Z"
        self._string_close = re.compile(f"(?:{inner_end})?{loosely(form.string_close)}(?={goes_on})")
        self._value_open = re.compile(loosely(form.value_open))
        self._value_close = re.compile(rf"\s*+{loosely(form.value_close)}" if form.value_close else "")

    def read(self, text: str, place: int, parameters: Json) -> tuple[Json, int]:
        form, arguments = self._form, {}
        while named := self._key.match(text, place):
            key, place = named["key"], named.end()
            if not form.escapes and (opened := self._string_open.match(text, place)):
                if closed := self._string_close.search(text, opened.end()):
                    string = text[opened.end() : closed.start()]
                    is_sure = form.string_open != form.value_open
                    arguments[key] = string if is_sure else typed(string, key, parameters)
            else:
                opened = self._value_open.match(text, place)
                own_quote = form.quote if len(form.quote) > 1 else ""
                arguments[key], place = read_literal(text, opened.end() if opened else place, own_quote)
                closed = self._value_close.match(text, place)
            if not closed:
                raise ValueError("An argument is not closed.")
            place = closed.end()
        return arguments, place
