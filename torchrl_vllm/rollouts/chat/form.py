"""What a template writes around reasoning, text and calls, and so what its model was taught to write.

All of it is the template's literal text, in which ``NAME`` and ``ID`` stand for a call's name and id.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from .rendering import NAME

ID = "zqid"
TAG = re.compile(r"<[^<>\n]{1,60}>|\[/?[A-Z_]+\]")
ANY_NAME = r"[\w.:/-]+"
_PIECE = re.compile(rf"{TAG.pattern}|{NAME}|{ID}|(?:(?!{NAME}|{ID})\w)+|.", re.DOTALL)


@dataclass(frozen=True)
class Reasoning:
    """``open`` + the reasoning + ``close`` + ``joint``, and then the answer.

    Attributes:
        is_always_closed: False if the template writes an answer that has no reasoning without these tags.
    """

    open: str
    close: str
    joint: str = ""
    is_always_closed: bool = True


@dataclass(frozen=True)
class Keyed:
    """Arguments as ``key_open`` + a key + its value in one of two wrappings, with ``separator`` between them.

    Attributes:
        escapes: Whether strings are as in Python. Otherwise they stand as they are.
    """

    key_open: str
    string_open: str
    string_close: str
    value_open: str
    value_close: str
    separator: str
    escapes: bool

    @property
    def quote(self) -> str:
        """What sets a string apart from other values, if it does so on both sides alike."""
        return self.string_close if self.string_open == self.value_open + self.string_close else ""


@dataclass(frozen=True)
class CallForm:
    """``opening`` + a call + ``between`` + a call ... + ``closing``. A call is ``head`` + arguments + ``foot``.

    Attributes:
        between: None if a reply has one call at most.
        closing: Without the token that ends the turn.
        keyed: None if the arguments are JSON.
        object_keys: If a call is one JSON object, the keys of its name, its arguments and its id.
        after_value: All that follows a last argument that is a string, up to the token that ends the turn.
    """

    opening: str
    head: str
    foot: str
    between: str | None
    closing: str
    keyed: Keyed | None = None
    object_keys: tuple[str, str, str | None] | None = None
    after_value: str = ""
    sorts_keys: bool = False


@dataclass(frozen=True)
class Form:
    """A text is one of the ``text_openings``, the text, and ``text_closing``, which has the token that ends a turn.

    Attributes:
        turn_end: The tag after a reply when the conversation goes on, unless it belongs to the next message.
    """

    text_openings: tuple[str, ...] = ("",)
    text_closing: str = ""
    turn_end: str = ""
    reasoning: Reasoning | None = None
    calls: CallForm | None = None


def common_start(*texts: str) -> str:
    """It never ends inside a word or a tag."""
    return "".join(_shared([_PIECE.findall(text) for text in texts]))


def common_end(*texts: str) -> str:
    return "".join(reversed(_shared([_PIECE.findall(text)[::-1] for text in texts])))


def _shared(lists: list[list[str]]) -> list[str]:
    shared = []
    for pieces in zip(*lists, strict=False):
        if len(set(pieces)) > 1:
            break
        shared.append(pieces[0])
    return shared


def loosely(literal: str, capturing: bool = False) -> str:
    """A pattern for a literal, with any whitespace or none between its pieces. It has none at its ends."""
    holes = {NAME: rf"(?<![\w.-]){ANY_NAME}" if literal.startswith(NAME) else ANY_NAME, ID: ANY_NAME}
    if capturing:
        holes = {NAME: f"(?P<name>{ANY_NAME})", ID: f"(?P<id>{ANY_NAME})"}
    pieces = [piece for piece in _PIECE.findall(literal) if not piece.isspace()]
    return r"\s*+".join(holes.get(piece) or re.escape(piece) for piece in pieces)
