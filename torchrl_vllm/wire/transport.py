"""Broadcast groups over gloo and NCCL. They are stateless: no default process group is touched."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import TransportError
from ..net.store import serve_store
from ..net.threads import background


class Rendezvous:
    """A store on one address of the trainer, for one group. Closing it fails all who still wait on it."""

    def __init__(self, host: str, backend: str, size: int, timeout: float) -> None:
        self._server: dist.TCPStore | None = serve_store(host, timeout)
        port, key = self._server.port, secrets.token_hex(16)
        self.ticket = {"host": host, "port": port, "key": key, "backend": backend, "size": size}

    def close(self) -> None:
        self._server = None


@contextlib.contextmanager
def _as_transport_error(doing: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TransportError(f"{doing} failed: {str(error).splitlines()[0]}") from None


class Group:
    """Rank 0 broadcasts bytes to the others. Every operation has a deadline, and any thread can abort it."""

    def __init__(
        self, ticket: dict[str, Any], rank: int, interface: str, device: torch.device, timeout: float
    ) -> None:
        self.key: str = ticket["key"]
        self.backend: str = ticket["backend"]
        self.device = device if ticket["backend"] == "nccl" else torch.device("cpu")
        self._rank, self._size, self._timeout = rank, ticket["size"], timeout
        self.aborted = False
        limit = timedelta(seconds=timeout)
        with _as_transport_error(f"joining the {ticket['backend']} group"):
            store = dist.PrefixStore(self.key, dist.TCPStore(ticket["host"], ticket["port"], timeout=limit))
            if ticket["backend"] == "nccl":
                self._backend = self._nccl(store)
            else:
                options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
                options._devices = [dist.ProcessGroupGloo.create_device(hostname=interface)]
                options._timeout, options._threads = limit, 1
                self._backend = dist.ProcessGroupGloo(store, rank, self._size, options)

    @classmethod
    def join(cls, aborted: Callable[[], bool], *arguments: Any) -> Group:
        """Make a group, unless ``aborted`` comes true first: waiting for a dead member cannot be cut short."""
        joining = background(cls, *arguments)
        while not concurrent.futures.wait([joining], 0.05).done:
            if aborted():
                raise TransportError("the transfer was aborted")
        return joining.result()

    def _nccl(self, store: dist.Store) -> Any:
        options: Any = dist.ProcessGroupNCCL.Options()
        # Deadlines are ours. The watchdog would end the process on its own, so it must never fire first.
        options._timeout = timedelta(days=365)
        options.config.blocking = 0
        self._stream = torch.cuda.Stream(self.device)
        with _without_watchdog_teardown():
            return dist.ProcessGroupNCCL(store, self._rank, self._size, options)

    def broadcast(self, data: torch.Tensor) -> None:
        """Send or receive ``data``, which may lie on the host or on this group's device."""
        if self.aborted:
            raise TransportError("the transfer was aborted")
        with _as_transport_error("a broadcast"):
            if self.device.type == "cpu":
                self._backend.broadcast([data]).wait()
                return
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                if self._rank == 0 or data.is_cuda:
                    buffer = data.to(self.device, non_blocking=True)
                else:
                    buffer = torch.empty_like(data, device=self.device)
                self._await(self._backend.broadcast([buffer]))
                if self._rank and buffer is not data:
                    data.copy_(buffer)
                self._stream.synchronize()

    def _await(self, work: Any) -> None:
        deadline = time.monotonic() + self._timeout
        while not work.is_completed():
            if self.aborted or time.monotonic() > deadline:
                self.abort()
                raise TransportError("NCCL was aborted, or made no progress in time")
            time.sleep(5e-5)
        work.wait()

    def abort(self) -> None:
        """Fail the operation in flight, here and at every peer. The group is unusable afterwards."""
        if self.aborted:
            return
        self.aborted = True
        if self.device.type == "cuda":
            with contextlib.suppress(RuntimeError):
                self._backend.abort()
            return
        # Gloo has no abort, but a receive that times out closes all of the group's connections.
        for peer in range(self._size):
            if peer != self._rank:
                with contextlib.suppress(RuntimeError):
                    self._backend.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def _without_watchdog_teardown() -> Iterator[None]:
    """A NCCL group reads this setting as it is made; 2 aborts the communicator and spares the process."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before = os.environ.get(name)
    os.environ[name] = "2"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
