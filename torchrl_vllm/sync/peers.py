"""The first rank and its peers, the workers and the other ranks: where they find it, and where they serve chunks."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..net.channel import LOOPBACK, Address, Channel, Listener, is_loopback
from ..net.messages import Message, Request, T, decode
from ..protocol.ranks import RankHello
from ..protocol.workers import WorkerHello
from ..trainer.owner import Owner
from ..wire.messages import ChunkRequest, Listen, Machine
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


class Peer:
    """A rank or a worker, as the first rank sees it."""

    def __init__(self, machine: Machine, ask: Callable[[Request[T]], Future[T]]) -> None:
        self.machine = machine
        self._ask = ask
        self._listening: tuple[Listen, Future[str]] | None = None

    def ask(self, request: Request[T]) -> Future[T]:
        return self._ask(request)  # type: ignore[arg-type,return-value]

    def listen(self, instruction: Listen) -> Future[str]:
        """Where it serves chunks. It opens no port until somebody may need one."""
        known = self._listening
        if known is None or known[0] != instruction or (known[1].done() and known[1].exception()):
            known = self._listening = instruction, self.ask(instruction)
        return known[1]
