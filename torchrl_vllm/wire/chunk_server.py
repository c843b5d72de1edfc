"""What ranks and engine hosts have in common: they serve the chunks that they hold, and join collectives."""

from __future__ import annotations

import abc
import collections
import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError

import torch

from ..net.channel import Address, Channel, Listener, is_loopback
from ..net.messages import decode
from .messages import Abort, ChunkRequest, Join, Listen, Machine
from .segment import host_id
from .transports import tcp
from .transports.base import Outgoing
from .transports.collective import BroadcastGroup

ADVERTISE = "TORCHRL_VLLM_ADDRESS"
"""Where others reach this node, if that is none of its own addresses. It then listens on all of them."""
_REMEMBERED = 8


def machine(device: torch.device) -> Machine:
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    return Machine(host_id(), gpu, torch.__version__)


class ChunkServer(abc.ABC):
    """A rank or a worker.

    Attributes:
        interface: The address of this end of its link to the first rank.
        group: The collective's group that it joined last.
    """

    def __init__(self, device: torch.device, timeout: float) -> None:
        self.device, self.timeout = device, timeout
        self.interface = "127.0.0.1"
        self.group: BroadcastGroup | None = None
        self._listener: Listener | None = None
        self._aborted: collections.OrderedDict[int, Future[None]] = collections.OrderedDict()
        self._closed = False
        self._lock = threading.Lock()

    @abc.abstractmethod
    def outgoing(self, request: ChunkRequest) -> Iterator[Outgoing | None] | None:
        """What it can send of that; None if it does not know the snapshot."""

    def serve(self, channel: Channel, request: ChunkRequest) -> None:
        tcp.serve(channel, request, self.outgoing, self.timeout)

    def _own_address(self, beside_first_rank: str) -> str:
        """Loopback is never offered to others: a node that reaches the first rank by it is on that rank's host."""
        return beside_first_rank if is_loopback(self.interface) else self.interface

    def listen(self, request: Listen) -> str:
        bind, advertise = self._own_address(request.bind), self._own_address(request.advertise)
        if ADVERTISE in os.environ:
            advertise = os.environ[ADVERTISE]
            bind = "::" if ":" in advertise else "0.0.0.0"
        if self._listener is not None:
            self._listener.close()
        ports = range(request.ports[0], request.ports[1] + 1) if request.ports else [0]
        self._listener = Listener(
            lambda channel: self.serve(channel, decode(channel.receive(), ChunkRequest)),
            bind,
            ports,
            request.token,
        )
        return str(Address(advertise, self._listener.address.port, request.token))

    def aborted(self, attempt: int) -> Future[None]:
        """Resolves when that attempt is aborted, or the node is closed."""
        with self._lock:
            future = self._aborted.setdefault(attempt, Future())
            while len(self._aborted) > _REMEMBERED:
                self._aborted.popitem(last=False)
            if self._closed and not future.done():
                future.set_result(None)
            return future

    def abort(self, request: Abort) -> None:
        with contextlib.suppress(InvalidStateError):
            self.aborted(request.attempt).set_result(None)

    def join(self, request: Join) -> None:
        aborted = self.aborted(request.attempt)
        if (group := self.group) is None or group.address != request.address:
            if group is not None:
                group.abort()
            group = BroadcastGroup(request.address, request.rank, self.device, self.timeout)
            group.join(self._own_address(request.address.host), aborted)
            self.group = group
        aborted.add_done_callback(lambda _: group.abort())

    def close(self) -> None:
        self._closed = True
        for attempt in list(self._aborted):
            self.abort(Abort(attempt))
        self._aborted.clear()
        if self.group is not None:
            self.group.abort()
        if self._listener is not None:
            self._listener.close()
        self.group = self._listener = None
