"""Messages into token ids, without ever tokenizing generated text again."""

from __future__ import annotations

import functools
import itertools
import json
import logging
import math
import re
import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ...net.messages import Json
from .encoding import Encoder, source_of
from .form import ANY_NAME, ID, TAG, Form, common_start
from .messages import ToolCall, assistant, calls_of
from .parsers import ToolParser, vllm_parser
from .rendering import NAME, QUESTION, TEXT, TOOLS, CallStyle, Rendering, results_of
from .replies import ReplyReader, Setting
from .trial import choose_reader

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")

_MOST_RENDERED = 4096  # Messages. Some templates look at every pair of them.
_REPLY = f"reply{secrets.token_hex(8)}"
_REMEMBERED = 256
_SLACK = 32  # Times the limit, for what a template may not show.
_ENDING = 200  # Characters.


@dataclass(frozen=True)
class Wanted:
    """What a prompt is to have besides its messages.

    Attributes:
        prompting: Whether it ends with the template's start of a reply.
        continuing: Whether it ends inside its last message.
        skips_reasoning: Whether reasoning that the template opens is closed at once.
        limit: Work stops early on a prompt that clearly has more tokens.
    """

    tools: list[Json] | None = None
    prompting: bool = True
    continuing: bool = False
    skips_reasoning: bool = False
    limit: float = math.inf


class Sampled(NamedTuple):
    """How an earlier reply ended.

    Attributes:
        stopped: Whether its last token is what ended it.
        unwritten: What it lacks to close its calls.
    """

    last_token: int
    stopped: bool
    unwritten: str = ""


class RenderedPrompt(NamedTuple):
    """Token ids, and the end of their text."""

    tokens: list[int]
    ending: str


class Template:
    """A tokenizer's chat template under one set of options. What it learns about that, it learns once."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: Json, encoder: Encoder, parser: ToolParser | None
    ) -> None:
        self._tokenizer, self._parser, self.options, self.encoder = tokenizer, parser, options, encoder
        self.rendering = Rendering(tokenizer, encoder, options)
        self._left_out: dict[object, str | None] = {}
        self._warn_of_system = functools.cache(
            lambda: logger.warning("The chat template leaves out the system message.")
        )
        self.example = functools.lru_cache(_REMEMBERED)(self._example)

    def _example(self, name: str | None = None, value: object = None) -> str:
        """The prompt for a question, perhaps with a variable set. Empty if the template refuses."""
        return self.rendering.attempt([QUESTION], None, True, **({name: value} if name else {}))

    @property
    def form(self) -> Form:
        return self._learned[0]

    @property
    def reader(self) -> ReplyReader:
        return self._learned[1]

    @functools.cached_property
    def _learned(self) -> tuple[Form, ReplyReader]:
        return choose_reader(
            self.rendering, self._tokenizer, source_of(self._tokenizer, self.options), self._parser
        )

    def begins_like(self, other: Template) -> bool:
        """Options may change within a row if they bear only on how a reply starts, as ``enable_thinking`` may."""
        return other is self or other._beginning == self._beginning

    @functools.cached_property
    def _beginning(self) -> list[str]:
        system = {"role": "system", "content": TEXT}
        cases = itertools.product([[QUESTION], [system, QUESTION]], [None, TOOLS])
        return [self.rendering.attempt(messages, tools) for messages, tools in cases]

    def new_call_id(self) -> str:
        return (self.rendering.call_style or CallStyle()).new_id()

    def check_tools(self, tools: list[Json]) -> None:
        if not self.reader.reads_calls:
            how = (
                "renders no tool call"
                if self.rendering.call_style is None
                else "has calls in an unknown form"
            )
            raise ValueError(
                f"tools cannot be used: this model's chat template {how}. Give a template that has tools as "
                'chat_template_kwargs={"chat_template": ...}, or name one of vLLM\'s parsers as tool_parser.'
            )
        if self._parser is None and self.form.calls and not self.form.calls.object_keys:
            for name in (tool["function"]["name"] for tool in tools):
                if not re.fullmatch(ANY_NAME, name):
                    raise ValueError(f"One of tools is named {name!r:.80}. Use letters, digits, _ and -.")

    @functools.cached_property
    def shows_tools(self) -> bool:
        return NAME in self.rendering.attempt([QUESTION], TOOLS, prompting=True)

    def left_out(self, messages: list[Json], tools: list[Json] | None, start: int = 0) -> str | None:
        """The role of a message from ``start`` on that is not shown after the one before ``start``.

        Many templates pass over a role that they do not know, or move each system message to the top.
        """
        roles = tuple((message["role"], "tool_calls" in message) for message in messages[max(0, start - 1) :])
        if (shape := (bool(tools), bool(start), roles)) not in self._left_out:
            marks = {i: secrets.token_hex(8) for i, m in enumerate(messages) if m["role"] != "assistant"}
            marked = [{**m, "content": marks[i]} if i in marks else m for i, m in enumerate(messages)]
            text = self.rendering.render(marked, tools).rpartition(_REPLY)[2]
            lost = [messages[i]["role"] for i, mark in marks.items() if i >= start and mark not in text]
            if len(self._left_out) >= _REMEMBERED:
                self._left_out = {}
            self._left_out[shape] = role = min(lost, key=lambda role: role == "system", default=None)
            return role
        return self._left_out.get(shape)

    def whole(self, messages: list[Json], wanted: Wanted, may_lose_system: bool = False) -> RenderedPrompt:
        text = self._render(messages, wanted)
        tokens = self.encoder.encode(text, wanted.limit)
        role = self.left_out(messages, wanted.tools)
        if role == "system" and may_lose_system:
            self._warn_of_system()
        elif role is not None:
            raise ValueError(f"The chat template leaves out a message of the role {role!r}.")
        return RenderedPrompt(tokens, text[-_ENDING:])

    def after_reply(
        self, messages: list[Json], reply: int, sampled: Sampled, wanted: Wanted
    ) -> RenderedPrompt | None:
        """What follows the generated tokens of ``messages[reply]``; None unless all later messages are in that.

        A mark stands in for the reply, so it does not matter what the template makes of earlier turns.
        """
        calls = [ToolCall(call.name, {"key": _REPLY}, call.id) for call in calls_of(messages[reply])]
        form = self.form.calls if self.rendering.call_style else None
        if form is not None and form.between is None:
            calls = calls[-1:]
        stand_in = assistant("" if calls and self.rendering.call_style else _REPLY, calls=calls)
        marked = [*messages[:reply], stand_in, *messages[reply + 1 :]]
        text = self._render(marked, wanted)
        _, found, rest = text.rpartition(_REPLY)
        if not found or self.left_out(marked, wanted.tools, reply + 1):
            return None
        if calls and form is not None:
            rest = rest.removeprefix(common_start(rest, form.after_value.replace(ID, calls[-1].id)))
        elif calls and self.rendering.call_style:
            rest = rest[max(0, rest.find(self.form.turn_end)) :]
        rest = self._past(sampled.last_token, rest) if sampled.stopped else sampled.unwritten + rest
        return RenderedPrompt(self.encoder.after(sampled.last_token, rest, wanted.limit), text[-_ENDING:])

    def _past(self, stop_token: int, rest: str) -> str:
        """A model's own end of its turn takes the place of the template's."""
        stop = self.encoder.decode([stop_token]) or "\0"
        before, found, after = rest.partition(stop)
        is_end = stop_token in self.encoder.special or TAG.fullmatch(stop)  # An agent may stop at any token.
        if is_end and found and (self.form.text_closing.startswith(before + stop) or not before.strip()):
            return after
        end = self.form.turn_end
        if stop_token in self.encoder.special and end and rest.lstrip().startswith(end):
            return rest.partition(end)[2]
        return rest

    def _render(self, messages: list[Json], wanted: Wanted) -> str:
        if len(messages) > _MOST_RENDERED:
            raise ValueError(f"A request may bring {_MOST_RENDERED} messages that the episode has not seen.")
        if wanted.limit < math.inf:
            outside = [message for message in messages if message["role"] != "assistant"]
            self.encoder.check_length("".join(message["content"] for message in outside), wanted.limit)
            # Marking the other fields is work too. A template shows only some, and in its own way.
            others = json.dumps([wanted.tools, [{**message, "content": ""} for message in outside]])
            self.encoder.check_length(others, _SLACK * wanted.limit)
        if wanted.continuing:
            return self.rendering.render(messages, wanted.tools, prompting=False, continue_final_message=True)
        text = self.rendering.render(messages, wanted.tools, wanted.prompting)
        if (
            wanted.skips_reasoning
            and (reasoning := self.form.reasoning)
            and self.reader.ends_in_reasoning(text)
        ):
            text += reasoning.close + reasoning.joint
        return text

    def opened(self, prompt: RenderedPrompt, begun: str | None) -> bool | None:
        """Whether a prompt ends inside reasoning, or the message that it has ``begun``. None if that is over."""
        if begun is not None:
            return self.reader.read(begun, Setting(), (), None).is_reasoning or None
        reasoning = self.form.reasoning
        # Where a reply is a series of messages, the same tag closes any message.
        if reasoning and not reasoning.joint.strip() and prompt.ending.rstrip().endswith(reasoning.close):
            return None
        return self.reader.ends_in_reasoning(prompt.ending)

    @functools.cached_property
    def counts_turns(self) -> bool:
        """Whether what it writes after a reply depends on how many came before, as where rounds have numbers."""
        calls = [ToolCall(NAME, {"key": _REPLY}, self.new_call_id())]
        for exchange in ([assistant(_REPLY), QUESTION], [assistant("", calls=calls), *results_of(calls)]):
            texts = [self.rendering.attempt([QUESTION, *exchange * n], TOOLS, prompting=True) for n in (2, 5)]
            if len({text.rpartition(_REPLY)[2] for text in texts if _REPLY in text}) > 1:
                return True
        return False


class Templates:
    """A tokenizer's templates, by their options. ``tool_parser`` names one of vLLM's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tool_parser: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._parser = None if tool_parser is None else vllm_parser(tokenizer, tool_parser)
        self._encoders: dict[str, Encoder] = {}
        self._templates: dict[str, Template] = {}

    def encoder(self, options: Json) -> Encoder:
        if (source := source_of(self._tokenizer, options)) not in self._encoders:
            self._encoders[source] = Encoder(self._tokenizer, source)
        return self._encoders[source]

    def has_one(self, options: Json) -> bool:
        return bool(source_of(self._tokenizer, options))

    def of(self, options: Json) -> Template:
        if not self.has_one(options):
            raise ValueError(
                'This tokenizer has no chat template. Pass chat_template_kwargs={"chat_template": ...}.'
            )
        if (template := self._templates.get(key := repr(sorted(options.items())))) is None:
            if len(self._templates) >= _REMEMBERED:
                self._templates = {}
            template = Template(self._tokenizer, options, self.encoder(options), self._parser)
            self._templates[key] = template
        return template
