"""Hands a conversation to a chat template in the shape that this one wants, which it finds out by trying."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import secrets
from typing import TYPE_CHECKING, NamedTuple

from ...net.messages import Json
from .encoding import Encoder
from .messages import REASONING_KEYS, ToolCall, assistant

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Words that no template has, to be found again in what it renders.
USER, TEXT, THOUGHT, RESULT, NAME, KEY, KEY_2, VALUE, VALUE_2 = (
    f"zq{word}" for word in ("user", "text", "thought", "result", "name", "akey", "bkey", "avalue", "bvalue")
)
QUESTION = {"role": "user", "content": USER}
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in (KEY, KEY_2)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": _PARAMETERS}}
]


class CallStyle(NamedTuple):
    """How a template wants a message with calls."""

    id_prefix: str = "call_"
    id_digits: int = 16
    no_text: str | None = ""
    arguments_as_text: bool = False

    def new_id(self) -> str:
        return self.id_prefix + secrets.token_hex(self.id_digits)[: self.id_digits]


def results_of(calls: list[ToolCall]) -> list[Json]:
    return [{"role": "tool", "content": RESULT, "tool_call_id": c.id, "name": c.name} for c in calls]


class Rendering:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, encoder: Encoder, options: Json) -> None:
        self._tokenizer, self._encoder, self._options = tokenizer, encoder, options

    def render(
        self, messages: list[Json], tools: list[Json] | None = None, prompting: bool = True, **more: object
    ) -> str:
        """With marks in the outside text, for :meth:`Encoder.encode`."""
        messages, tools = list(map(self._encoder.marked, messages)), self._encoder.as_text(tools)
        has_calls = any("tool_calls" in message for message in messages)
        style = (has_calls and self.call_style) or CallStyle()
        more["add_generation_prompt"] = prompting
        try:
            return self._apply(messages, tools, self._wants_parts, style, more)
        except ValueError:
            # Some cannot do without a tool's description, or take reasoning beside both text and a call.
            bare = [{k: v for k, v in message.items() if k != "reasoning_content"} for message in messages]
            return self._apply(bare, tools and list(map(_filled_in, tools)), self._wants_parts, style, more)

    def attempt(
        self, messages: list[Json], tools: list[Json] | None = None, prompting: bool = False, **more: object
    ) -> str:
        """Empty if the template refuses."""
        with contextlib.suppress(ValueError):
            return self.render(messages, tools, prompting, **more)
        return ""

    def _apply(
        self, messages: list[Json], tools: list[Json] | None, parts: bool, style: CallStyle, more: Json
    ) -> str:
        shaped = [_shaped(message, parts, style) for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                shaped, **{**self._options, **more, "tools": tools or None, "tokenize": False}
            )
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"The chat template refuses these messages: {error!s:.500}") from None

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Those of vision-language models may pass over content that is a plain string."""

        def shows(parts: bool) -> bool:
            with contextlib.suppress(ValueError):
                return USER in self._apply([QUESTION], None, parts, CallStyle(), {})
            return False

        return not shows(parts=False) and shows(parts=True)

    @functools.cached_property
    def call_style(self) -> CallStyle | None:
        """None if the template renders no call."""
        ids = [("call_", 16), ("", 9)]
        for (prefix, digits), as_text in itertools.product(ids, [False, True]):
            lengths = {}
            for style in (CallStyle(prefix, digits, no_text, as_text) for no_text in ("", None)):
                calls = [ToolCall(NAME, {KEY: VALUE}, style.new_id())]
                with contextlib.suppress(ValueError):
                    messages = [QUESTION, assistant("", calls=calls), *results_of(calls)]
                    text = self._apply(messages, TOOLS, self._wants_parts, style, {})
                    if VALUE in text and f"{{'{KEY}'" not in text:  # Python's own spelling of a dict.
                        lengths[style] = len(text)
            if lengths:  # The shorter has neither an empty text nor the word None.
                return min(lengths, key=lengths.__getitem__)
        return None


def _shaped(message: Json, parts: bool, style: CallStyle) -> Json:
    shaped = dict(message)
    if "reasoning_content" in message:
        shaped |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
    if parts:
        shaped["content"] = [{"type": "text", "text": message["content"]}]
    if "tool_calls" in message:
        shaped["content"] = shaped["content"] or style.no_text
        if style.arguments_as_text:
            shaped["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
    return shaped


def _with_text_arguments(call: Json) -> Json:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


def _filled_in(tool: Json) -> Json:
    if "function" not in tool:
        return tool
    given = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = {"type": "object", "properties": {}, **given.get("parameters", {})}
    return {**tool, "function": {"description": "", **given, "parameters": parameters}}
