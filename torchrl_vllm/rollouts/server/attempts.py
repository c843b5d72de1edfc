"""A client that has lost a reply asks again by itself. It gets the same, so no row has one that it never saw."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..conversations import Reply


@dataclass(eq=False)
class Attempt:
    """One try at answering a request.

    Attributes:
        replies: All of them once it is whole, and before that the one that is being streamed.
    """

    name: str = field(default_factory=lambda: secrets.token_hex(12))
    replies: list[Reply] = field(default_factory=list)
    is_whole: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Attempts:
    """One episode's requests, by their content. An agent that asks the same twice on purpose gets two replies."""

    def __init__(self) -> None:
        self._made: dict[tuple[str, str, bytes], list[Attempt]] = {}

    async def begin(
        self, path: str, headers: Mapping[str, str], digest: bytes
    ) -> tuple[Attempt, list[Reply]]:
        """The attempt that answers this request, which may be whole; and replies that were begun in vain."""
        key = headers.get("idempotency-key", "")
        made = self._made.setdefault((path, key, digest), [])
        # This is how the openai and anthropic clients, and all that are built on them, mark a retry.
        is_retry = bool(key) or headers.get("x-stainless-retry-count", "0") not in ("", "0")
        lost: list[Reply] = []
        if is_retry and made:
            # Of equal requests, one that is known to have broken off is the one that is repeated.
            broken = [attempt for attempt in made if attempt.ended.is_set() and not attempt.is_whole]
            earlier = (broken or made)[-1]
            await earlier.ended.wait()  # Its turn has the pool's deadline.
            if earlier.is_whole:
                return earlier, []
            if earlier in made:
                made.remove(earlier)
            lost = earlier.replies
        elif all(attempt.ended.is_set() for attempt in made):
            made.clear()  # A retry from now on repeats this request.
        made.append(attempt := Attempt())
        return attempt, lost
