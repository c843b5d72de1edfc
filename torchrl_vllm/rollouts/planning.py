"""From what an agent asks to what an engine is asked: the prompt's tokens, the turn that they extend, and a grammar."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..net.messages import Json
from .ask import Ask
from .chat.encoding import ContextLengthError
from .chat.grammar import Grammar
from .chat.messages import checked_tools, first_question
from .chat.replies import Setting
from .chat.switches import SWITCH_NAMES, choose_template
from .chat.template import RenderedPrompt, Template, Templates, Wanted
from .conversations import Conversation, Reply, Said
from .decoding import Decoder, TokenDecoder


@dataclass
class TurnPlan:
    """A prompt, and its place in the episode.

    Attributes:
        parent: The reply whose tokens the prompt begins with.
        split: Why it has none, if its messages are not the reason.
        query: Its first question, if it has no parent.
        conversation: None for a prompt that came as tokens, which has none of what follows either.
        context: The last message before the reply.
        begun: The text of the reply's message that is in the prompt already.
        opened: Whether the prompt ends inside reasoning; None if it has closed that.
        is_recorded: Whether it has a reply yet.
    """

    prompt: list[int]
    parent: Reply | None
    split: str | None = None
    query: str = ""
    conversation: Conversation | None = None
    context: Said | None = None
    begun: str = ""
    template: Template | None = None
    tools: list[Json] | None = None
    opened: bool | None = None
    is_recorded: bool = False


class Planner:
    """``pinned`` are the episode's options for the template. ``notify`` logs a line, once."""

    def __init__(self, templates: Templates, pinned: Json, notify: Callable[[str], None]) -> None:
        self._templates, self._pinned, self._notify = templates, pinned, notify
        self.encoder = templates.encoder(pinned)
        self._tools: list[Json] | None = None

    def of_tokens(
        self, prompt: list[int], extended_by: Callable[[list[int]], Reply | None], limit: int
    ) -> TurnPlan:
        if len(prompt) >= limit:
            raise ContextLengthError(len(prompt), limit)
        known = parent.tokens if (parent := extended_by(prompt)) else []
        for token in (new := prompt[len(known) :]):
            if type(token) is not int or not 0 <= token < 1 << 31:
                raise ValueError(f"token_ids has {token!r:.40}, which is no token id.")
        prompt = known + new
        query = "" if parent else self.encoder.decode(prompt)
        return TurnPlan(prompt, parent, "its token ids do not extend those of the last turn", query)

    def of_messages(self, ask: Ask, conversation: Conversation, limit: int) -> TurnPlan:
        template = choose_template(self._templates, self._pinned, ask.wishes, self._notify)
        tools, last = self._checked_tools(ask, template), conversation.path[-1]
        if ask.continuing and (last.message["role"] != "assistant" or "tool_calls" in last.message):
            raise ValueError("continue_final_message needs a text of the assistant's as the last message.")
        skips = ask.wishes.thinking is False and not self._pinned.keys() & SWITCH_NAMES
        wanted = Wanted(tools, ask.prompting, ask.continuing, skips, limit)
        parent, prompt, split = self._extend(conversation, template, wanted)
        if parent is not None and prompt is not None:
            tokens = parent.tokens + prompt.tokens
        else:
            parent, prompt = None, template.whole(conversation.messages(), wanted)
            tokens = prompt.tokens
        if len(tokens) >= limit:
            raise ContextLengthError(len(tokens), limit)
        context, begun = (last.previous, last.message["content"]) if ask.continuing else (last, "")
        opened = template.opened(prompt, begun if ask.continuing else None)
        if ask.continuing and parent is not None and parent is last.reply:
            opened = parent.decoded.reading.is_reasoning or None
        query = "" if parent else first_question(conversation.messages())
        return TurnPlan(tokens, parent, split, query, conversation, context, begun, template, tools, opened)

    def complete(
        self, ask: Ask, plan: TurnPlan, sampling: Json, limit: int
    ) -> tuple[Json, Decoder | TokenDecoder]:
        """The options for the engine, and what reads its replies."""
        sampling = {**sampling, "detokenize": bool(sampling.get("stop"))}
        if plan.template is None:
            return sampling, TokenDecoder(self.encoder, plan.prompt, sampling)
        is_constrained = bool(sampling.get("structured_outputs"))
        room = min(sampling["max_tokens"] or limit, limit - len(plan.prompt))
        if grammar := _constraint(ask, plan, plan.template, room):
            if is_constrained:
                self._notify(
                    "The episode's structured_outputs outrank an agent's tool_choice or response_format."
                )
            else:
                sampling["structured_outputs"] = grammar
        tools = None if ask.tool_choice == "none" else plan.tools
        setting = Setting(plan.opened, ask.continuing, tools, is_constrained)
        decoder = Decoder(plan.template, setting, plan.prompt, sampling, single_call=not ask.parallel_calls)
        if tools:  # A stop string may have the special tokens that mark a call.
            sampling.setdefault("skip_special_tokens", False)
        return sampling, decoder

    def _checked_tools(self, ask: Ask, template: Template) -> list[Json] | None:
        """All turns with the same tools share one copy."""
        tools = self._tools if ask.tools == self._tools else checked_tools(ask.tools)
        if tools and ask.tool_choice != "none":
            template.check_tools(tools)
            if not template.shows_tools:
                self._notify(
                    "The chat template does not show the model its tools. Describe them in a message."
                )
            if ask.tool_choice == "auto" and any(tool["function"].get("strict") for tool in tools):
                self._notify(
                    "A tool is strict. Its schema binds the model only where tool_choice demands a call."
                )
        self._tools = tools
        return tools

    @staticmethod
    def _extend(
        conversation: Conversation, template: Template, wanted: Wanted
    ) -> tuple[Reply | None, RenderedPrompt | None, str | None]:
        """The turn that a conversation goes on from and what it adds to that, or else a reason."""
        if (said := conversation.last_reply()) is None:
            return None, None, None
        reply = said.reply
        assert reply is not None and reply.frame is not None
        if reply.frame[0] != wanted.tools:
            return None, None, "the tools have changed"
        if not template.begins_like(reply.frame[1]):
            return None, None, "the chat template's options have changed"
        if wanted.continuing and said is conversation.path[-1]:
            if reply.decoded.ending.stopped:
                return None, None, "a reply that had ended is continued"
            return reply, RenderedPrompt([], ""), None
        before = (
            conversation.messages()[: said.index]
            if template.counts_turns
            else conversation.outline_before(said)
        )
        messages = before + conversation.messages(said.index)
        prompt = template.after_reply(messages, len(before), reply.decoded.ending, wanted)
        return reply, prompt, None if prompt else "the chat template puts a new message before the last reply"


def _constraint(ask: Ask, plan: TurnPlan, template: Template, room: int) -> Json | None:
    """The ``structured_outputs`` that a demanded call or a JSON answer needs."""
    functions = [tool["function"] for tool in plan.tools or ()]
    demands_call = ask.tool_choice not in ("auto", "none")
    if not demands_call and ask.schema is None:
        return None
    if ask.sampling.get("structured_outputs") or ask.continuing:
        raise ValueError(
            "A tool_choice that demands a call, or a response_format, cannot be combined with structured_outputs "
            "or continue_final_message."
        )
    if isinstance(ask.tool_choice, list):
        functions = [function for function in functions if function["name"] in ask.tool_choice]
    if demands_call and not functions:
        raise ValueError(f"tool_choice is {ask.tool_choice!r:.200}, but there is no such tool among tools.")
    may_call, form = bool(functions) and ask.tool_choice != "none", template.form
    if may_call and form.calls is None:
        what = "tool_choice" if demands_call else "response_format beside tools"
        raise ValueError(f"{what} cannot be honoured: the chat template does not show how a call is written.")
    grammar = Grammar(form)
    try:
        answers = [grammar.calls(functions, ask.parallel_calls)] if may_call else []
    except (AttributeError, TypeError) as error:
        raise ValueError(f"The parameters of one of tools are no JSON schema: {error}") from None
    if ask.schema is not None and not demands_call:
        answers.append(grammar.json_answer(ask.schema))
    return grammar.of_reply(answers, plan.opened, room)
