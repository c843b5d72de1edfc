"""Each chunk is broadcast by its owner, over NCCL or gloo, in one order that all members know.

A process has one communicator and drives it from one thread. No default process group is touched.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...errors import TransportError
from ...net.frames import memory_of
from ...net.store import serve_store
from ...net.threads import background
from ..checksum import checksum
from ..messages import HEADER, ChunkHeader, ChunkRequest, GroupAddress
from .base import Fetcher, Place

ADDRESS = "collective://"
_WATCHDOG_SETTINGS = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_ENABLE_MONITORING",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_PROPAGATE_ERROR",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS",
)


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """For a NCCL group that is made here. Its watchdog would end the process after an error that we have handled."""
    before = {name: os.environ[name] for name in _WATCHDOG_SETTINGS if name in os.environ}
    os.environ.update(dict.fromkeys(_WATCHDOG_SETTINGS, "0"))
    try:
        yield
    finally:
        for name in _WATCHDOG_SETTINGS:
            os.environ.pop(name, None)
        os.environ.update(before)


class Rendezvous:
    """A store on one address of the first rank, for one group. Closing it fails all who still wait on it."""

    def __init__(self, host: str, backend: str, size: int, timeout: float) -> None:
        self._server: dist.TCPStore | None = serve_store(host, timeout)
        self.address = GroupAddress(host, self._server.port, secrets.token_hex(16), backend, size)

    def close(self) -> None:
        self._server = None


@contextlib.contextmanager
def _as_transport_error(doing: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TransportError(f"{doing} failed: {str(error).splitlines()[0]}") from None


class BroadcastGroup:
    """Every operation has a deadline, and any thread can abort it. The owners have the first ranks."""

    _backend: Any  # torch's stubs leave out the operations.

    def __init__(self, address: GroupAddress, rank: int, device: torch.device, timeout: float) -> None:
        self.address, self.rank, self._size, self._timeout = address, rank, address.size, timeout
        self.device = device if address.backend == "nccl" else torch.device("cpu")
        self.aborted = False

    def join(self, interface: str, aborted: Future[None]) -> None:
        """Connect on a thread, which can be left behind: waiting for a dead member cannot be cut short."""
        joining = background(self._connect, interface)
        concurrent.futures.wait([joining, aborted], self._timeout, concurrent.futures.FIRST_COMPLETED)
        if not joining.done():
            joining.add_done_callback(lambda late: None if late.exception() else self.abort())
            raise TransportError("the group was not complete in time, or was aborted")
        joining.result()

    def _connect(self, interface: str) -> None:
        address, limit = self.address, timedelta(seconds=self._timeout)
        with _as_transport_error(f"joining the {address.backend} group"):
            store = dist.PrefixStore(address.key, dist.TCPStore(address.host, address.port, timeout=limit))
            if address.backend == "nccl":
                self._connect_nccl(store)
                return
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=interface)]
            options._timeout, options._threads = limit, 1
            self._backend = dist.ProcessGroupGloo(store, self.rank, self._size, options)

    def _connect_nccl(self, store: dist.Store) -> None:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(days=365)
        options.config.blocking = 0
        with _without_watchdog():
            self._backend = dist.ProcessGroupNCCL(store, self.rank, self._size, options)
        # NCCL connects in its first operation. That must happen here, under the deadline and before any pause.
        self.broadcast(torch.zeros(1, dtype=torch.uint8, device=self.device), 0)

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        """``data`` lies on this group's device."""
        if self.aborted:
            raise TransportError("the transfer was aborted")
        options = dist.BroadcastOptions()
        options.rootRank = root
        with _as_transport_error("a broadcast"):
            if self.device.type == "cpu":
                self._backend.broadcast([data], options).wait()
                return
            # NCCL's own stream waits for the current one, and we wait for NCCL's.
            with torch.cuda.device(self.device):
                self._await(self._backend.broadcast([data], options))

    def _await(self, work: dist.Work) -> None:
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
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    self._backend.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))


def _buffer(group: BroadcastGroup, largest: int) -> torch.Tensor:
    """A broadcast is a chunk's header, and then its bytes."""
    return torch.empty(HEADER.size + largest, dtype=torch.uint8, device=group.device)


def send(group: BroadcastGroup, own: Callable[[int], torch.Tensor], schedule: torch.Tensor) -> int:
    """A rank's part in the broadcasts, given as rows of owner, chunk and size. Returns the bytes that it sent."""
    rows, sent = schedule.tolist(), 0
    buffer = _buffer(group, max((size for *_, size in rows), default=0))
    for owner, chunk, size in rows:
        data = buffer[: HEADER.size + size]
        if owner == group.rank:
            payload = data[HEADER.size :].copy_(own(chunk), non_blocking=True)
            header = ChunkHeader(chunk, size, checksum=checksum(payload, portable=True))
            data[: HEADER.size] = torch.frombuffer(bytearray(header.pack()), dtype=torch.uint8)
            sent += size
        group.broadcast(data, owner)
    return sent


class BroadcastTransport:
    """Only for streams: the bytes stay on the device."""

    def __init__(self, group: BroadcastGroup, fetcher: Fetcher) -> None:
        self._group, self._fetcher = group, fetcher

    def fetch(
        self, request: ChunkRequest, place: Place | None
    ) -> Iterator[tuple[ChunkHeader, torch.Tensor | None]]:
        partition = self._fetcher.partition
        buffer = _buffer(self._group, max(map(partition.size, request.chunks), default=0))
        for chunk in request.chunks:
            data = buffer[: HEADER.size + partition.size(chunk)]
            self._group.broadcast(data, partition.owner_of[chunk])
            self._fetcher.tick()
            header = ChunkHeader.unpack(bytes(memory_of(data[: HEADER.size].cpu())))
            yield header._replace(chunk=chunk, checksum=header.checksum or "missing"), data[HEADER.size :]

    def abort(self) -> None:
        self._group.abort()
