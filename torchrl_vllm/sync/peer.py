"""A rank or a worker, as the first rank sees it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from ..net.messages import Request, T
from ..wire.messages import Listen, Machine


class Peer:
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
