"""Where the first rank is found: by workers and ranks for their links, and by hosts that want its chunks."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from typing import Any

from ..net.channel import LOOPBACK, Address, Channel, Listener, is_loopback
from ..net.messages import Message, decode
from ..protocol.ranks import RankHello
from ..protocol.workers import WorkerHello
from ..trainer.owner import Owner
from ..wire.messages import ChunkRequest, Listen
from .options import Options


class Listeners:
    """One for each interface that somebody needs.

    Attributes:
        handlers: What serves a connection, by its first message.
    """

    def __init__(self, options: Options, owner: Owner) -> None:
        self.handlers: dict[type[Message], Callable[[Channel, Any], None]] = {ChunkRequest: owner.serve}
        self._hosts: dict[bool, str] = {}
        self._options = options
        self._token = secrets.token_hex(16)
        self._open: dict[str, Listener] = {}
        self._lock = threading.Lock()

    def on(self, host: str, for_engine: bool = False) -> str:
        """The address to give to those who reach this machine as ``host``."""
        options = self._options
        bind = options.bind_address or host
        first, last = options.port_range or (0, 0)
        with self._lock:
            if bind not in self._open:
                ports = options.master_port or range(first, last + 1)
                self._open[bind] = Listener(self._serve, bind, ports, self._token)
            if not is_loopback(host):
                self._hosts.setdefault(for_engine, host)
        return str(Address(host, self._open[bind].address.port, self._token))

    @property
    def public(self) -> str:
        """This rank's address for other hosts, on the engines' network if it can; loopback if there are none."""
        return self._hosts.get(True) or self._hosts.get(False) or LOOPBACK

    @property
    def instruction(self) -> Listen:
        """How other nodes are to listen."""
        return Listen(
            self._token, self._options.bind_address or self.public, self.public, self._options.port_range
        )

    def _serve(self, channel: Channel) -> None:
        first = decode(channel.receive(), WorkerHello | RankHello | ChunkRequest)
        if handler := self.handlers.get(type(first)):
            handler(channel, first)

    def close(self) -> None:
        for listener in self._open.values():
            listener.close()
        self._open.clear()
        self.handlers.clear()
