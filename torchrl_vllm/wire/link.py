"""The connection between a trainer and one worker: small messages and heartbeats, never weights.

It tells each side at once when the other dies, and within the timeout when the other freezes or is cut off.
"""

from __future__ import annotations

import contextlib
import select
import time
from collections.abc import Callable
from typing import Any

from ..net.channel import Channel

Message = dict[str, Any]
DIED = "closed its connection: it has died"


class Link:
    """Either end of the connection. ``stalled`` says for how long this side's work has not progressed."""

    def __init__(self, channel: Channel, timeout: float, stalled: Callable[[], float] = lambda: 0.0) -> None:
        channel.socket.settimeout(timeout)
        self.timeout = timeout
        self.interface: str = channel.socket.getsockname()[0]
        self._channel = channel
        self._stalled = stalled

    def send(self, message: Message) -> None:
        """A failure is not raised here: it ends :meth:`run`, the one place where a loss is handled."""
        try:
            self._channel.send(message)
        except OSError:
            self.close()

    def run(self, handle: Callable[[Message], None]) -> str:
        """Pass incoming messages to ``handle`` until the link is lost, and return why it was."""
        interval = min(1.0, self.timeout / 8)
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        heard = spoke = time.monotonic()
        with contextlib.suppress(OSError, ValueError):
            while True:
                if poller.poll(1000 * interval / 2):
                    message = self._channel.receive()
                    heard = time.monotonic()
                    if "stalled" not in message:
                        handle(message)
                    elif message["stalled"] > self.timeout:
                        return f"made no progress for {self.timeout:g} s"
                elif time.monotonic() - heard > self.timeout - interval / 2:
                    return f"was silent for {self.timeout:g} s: it is frozen or cut off"
                if time.monotonic() - spoke > interval:
                    self.send({"stalled": self._stalled()})
                    spoke = time.monotonic()
        return DIED

    def close(self) -> None:
        self._channel.interrupt()
