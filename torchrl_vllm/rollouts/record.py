"""What has happened in an episode: its replies, what each goes on from, and why one begins a new row."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from ..engines.completion import Completion
from ..net.messages import Json
from .chat.encoding import ContextLengthError
from .chat.messages import check_messages
from .conversations import Conversation, Conversations, Reply
from .decoding import Decoded
from .planning import TurnPlan
from .rows import Turn

_MOST_MESSAGES = 1 << 15


class Record:
    """Its episode's lock guards it. ``notify`` logs a line and a detail."""

    def __init__(self, temperature: float, notify: Callable[[str, str], None]) -> None:
        self._temperature, self._notify = temperature, notify
        self._conversations = Conversations()
        self._replies: dict[Reply, None] = {}  # In order.
        self._extended: set[Turn] = set()
        self._latest: Conversation | Reply | None = None
        self._query = ""
        self.transcript: list[Json] = []
        """Once it is closed, the last conversation."""

    def follow(self, messages: Sequence[object], limit: int) -> Conversation:
        check_messages(messages)
        if len(messages) >= limit:
            raise ContextLengthError(len(messages), limit, or_more=True)
        if len(messages) > _MOST_MESSAGES:
            raise ValueError(f"A conversation may have {_MOST_MESSAGES} messages.")
        self._latest = conversation = self._conversations.follow(messages)
        return conversation

    def extended_by(self, prompt: list[int]) -> Reply | None:
        """The latest reply with whose tokens a prompt begins."""
        for reply in reversed(self._replies):
            turn = reply.turn
            if (
                prompt[turn.start : turn.length] == turn.completion.token_ids
                and prompt[: turn.length] == reply.tokens
            ):
                reply.is_continued = True
                return reply
        return None

    def add(self, plan: TurnPlan, decoded: Decoded, trained: Completion, grown: Reply | None) -> Reply:
        """``trained`` is what a row gets of the reply. ``grown`` is the same reply, as it was added before."""
        self._query = self._query or plan.query
        parent = plan.parent.turn if plan.parent else None
        turn = Turn.after(parent, plan.prompt, trained, self._temperature, self._query)
        sampled = dataclasses.replace(decoded.completion, prompt_token_ids=[], routed_experts=None)
        decoded = dataclasses.replace(decoded, completion=sampled)
        if grown is not None:
            grown.turn, grown.decoded, grown.decoder = turn, decoded, None
            return grown
        if self._replies and (parent is None or parent in self._extended) and not plan.is_recorded:
            self._explain(plan)
        frame = None if plan.template is None else (plan.tools, plan.template)
        if newest := next(reversed(self._replies), None):
            newest.prompt = None
        reply = Reply(turn, decoded, plan.context, frame, plan.begun, prompt=plan.prompt)
        self._replies[reply], plan.is_recorded = None, True
        if parent is not None:
            self._extended.add(parent)
        if plan.conversation is not None:
            self._conversations.add(plan.conversation, reply)
            self._latest = reply
        return reply

    def _explain(self, plan: TurnPlan) -> None:
        reason, where = plan.split, ""
        if reason is None and plan.conversation is not None:
            reason, index = self._conversations.departure(plan.conversation)
            where = f" See message {index} of its request."
        self._notify(f"An episode begins a new row, since {reason}.", where)

    def remove(self, reply: Reply) -> None:
        """Unless the agent has gone on from it."""
        if reply in self._replies and not reply.is_continued:
            del self._replies[reply]
            self._conversations.remove(reply)
            self._extended = {other.turn.parent for other in self._replies if other.turn.parent}

    def close(self) -> list[Turn]:
        """Its turns. It keeps nothing but the transcript."""
        turns, latest = [reply.turn for reply in self._replies], self._latest
        if isinstance(latest, Reply):
            self.transcript = [*(latest.context.messages() if latest.context else ()), latest.message]
        elif latest is not None:
            self.transcript = latest.messages()
        self._conversations, self._replies, self._extended, self._latest = Conversations(), {}, set(), None
        return turns
