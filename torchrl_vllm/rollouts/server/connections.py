"""uvicorn waits for ever for a request that never comes, or never ends its headers. This has a deadline for both."""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

KEYED = "torchrl_vllm.keyed"
"""The app sets this in the scope of a request whose key it knows."""
KEYLESS_SECONDS = 10.0
IDLE_SECONDS = 75  # Longer than a client keeps an idle connection, so that it is the one to close it.


class TimedConnection(H11Protocol):
    """On h11, which unlike httptools limits the size of headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._closing = self.loop.call_later(KEYLESS_SECONDS, self._close_unless_at_work)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closing.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        if self.cycle.scope.get(KEYED):
            self._closing.cancel()
            self._closing = self.loop.call_later(IDLE_SECONDS, self._close_unless_at_work)
        super().on_response_complete()

    def _close_unless_at_work(self) -> None:
        # If this loop was held up, a request may have come just now, and its key is yet to be looked at.
        self._closing = self.loop.call_later(0.5, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete or not self.cycle.scope.get(KEYED):
            self.transport.abort()
