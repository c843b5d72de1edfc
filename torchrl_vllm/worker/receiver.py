"""A worker's end of its session with one trainer. It stages weights on threads of its own, while the engine works."""

from __future__ import annotations

import gc
import queue
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from ..errors import ResendError, SyncError
from ..net.channel import Address, Channel
from ..net.link import Link
from ..net.messages import Message, Request, encode
from ..net.threads import run_into, spawn
from ..protocol import Slot
from ..protocol.engine import Connect
from ..protocol.workers import (
    Agree,
    Commit,
    FindForeignWeights,
    ForgetWeights,
    KeepStash,
    Paused,
    SetLayout,
    Share,
    Stage,
    Staged,
    Stream,
    WorkerHello,
)
from ..wire import fault_points
from ..wire.chunk_server import ChunkServer
from ..wire.chunks import Partition
from ..wire.device_segment import open_segment
from ..wire.layout import Box, Layout
from ..wire.messages import Abort, ChunkRequest, Join, Listen
from ..wire.segment import Segment
from ..wire.shadow import Shadow
from ..wire.transports import open_transport
from ..wire.transports.base import Fetcher, Outgoing, Transport
from ..wire.transports.collective import BroadcastTransport
from . import stream
from .fetch import Fetch
from .upload import Uploader

Work = tuple[Request[Any], Future[Any]]


class StagedWeights(NamedTuple):
    """A checked copy of the snapshot ``id`` in this host's memory."""

    id: int
    layout: Layout
    segment: Segment

    def check(self) -> None:
        if self.segment.stamp != self.id:
            raise ResendError("the staged weights were replaced")

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.segment.views(self.layout)


class Receiver(ChunkServer):
    """It lives exactly as long as its link.

    Args:
        invitation: From the trainer.
        device: The worker's.
        handle: Serves further requests on the staging thread.
        on_lost: Runs there last.

    Attributes:
        boxes: The part of each tensor that the worker loads, once it has agreed.
    """

    def __init__(
        self,
        invitation: Connect,
        device: torch.device,
        handle: Callable[[Message], object],
        on_lost: Callable[[], None],
    ) -> None:
        super().__init__(device, invitation.timeout)
        self.key, self.trainer = invitation.key, invitation.trainer
        self.layouts: dict[Slot, Layout] = {}
        self.boxes: dict[str, Box] = {}
        self.pulled = 0
        self._handle_more, self._on_lost = handle, on_lost
        self._partitions: dict[Slot, Partition] = {}
        self._shadows: dict[Slot, Shadow] = {}
        self._mapped: dict[Slot, list[StagedWeights]] = {}  # The latest first.
        self._uploader: Uploader | None = None
        self._staging: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._turns: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._progress: float | None = None
        self._address = Address.parse(invitation.address)

    def start(self, hello: WorkerHello) -> None:
        """Dial the trainer."""
        self._channel = Channel.connect(self._address, min(self.timeout, 20))
        self.link = Link(
            self._channel, self.timeout, lambda why: SyncError(f"the trainer {why}"), self._stalled
        )
        self.interface = self.link.interface
        self._channel.send(encode(hello))
        spawn(self._listen, name="link")
        spawn(self._stage_until_lost, name="staging")

    def tick(self) -> None:
        """Note progress. From here until :meth:`rest`, a long gap makes the trainer give this worker up."""
        self._progress = time.monotonic()

    def rest(self) -> None:
        self._progress = None

    def _stalled(self) -> float:
        since = self._progress
        return 0.0 if since is None else time.monotonic() - since

    def _listen(self) -> None:
        self.link.run(self._route)
        self._channel.close()
        self.close()
        self._staging.put(None)
        self._turns.put(None)

    def _route(self, request: Request[Any], answer: Future[Any]) -> None:
        match request:
            case Abort():
                run_into(answer, self.abort, request)
            case SetLayout():  # At once: the next request, on whichever thread, builds on it.
                run_into(answer, self._learn, request)
            case Agree() | FindForeignWeights() | Commit() | KeepStash():
                self._turns.put((request, answer))
            case _:
                self._staging.put((request, answer))

    def take_turn(self, handle: Callable[[Message], object]) -> None:
        """On the worker's main thread. The request may still be on its way, for as long as the link lasts."""
        if (work := self._turns.get()) is not None:
            run_into(work[1], handle, work[0])
        self.rest()

    def _stage_until_lost(self) -> None:
        if self.device.type == "cuda":  # A new thread starts on the first GPU, which may be another worker's.
            torch.cuda.set_device(self.device)
        while (work := self._staging.get()) is not None:
            run_into(work[1], self._handle, work[0])
            self.rest()
            del work
        self.close()
        self._forget()
        self._on_lost()
        gc.collect()  # The traceback of a failed fetch may still hold a shadow.

    def _handle(self, request: Message) -> object:
        match request:
            case Stage():
                return self._stage(request)
            case Share():
                self._share(request)
            case Listen():
                return self.listen(request)
            case Join():
                self.join(request)
            case ForgetWeights():
                self._forget()
        return self._handle_more(request)

    def _forget(self) -> None:
        self._shadows.clear()
        self._mapped.clear()
        self._uploader = None

    def _learn(self, request: SetLayout) -> None:
        layout = self.layouts[request.slot] = Layout.parse(request.layout)
        if request.ranges is not None:
            self._partitions[request.slot] = Partition(layout, request.ranges, request.chunk_bytes)

    def _stage(self, order: Stage) -> Staged:
        slot, partition = order.slot, self._partitions[order.slot]
        if slot not in self._shadows or self._shadows[slot].partition is not partition:
            self._shadows.pop(slot, None)
            self._mapped.pop(slot, None)
            self._shadows[slot] = Shadow(partition)
        shadow = self._shadows[slot]
        fetch = Fetch(order, shadow, self.timeout, self.tick)
        abort = weakref.WeakMethod(fetch.abort)  # Or the record of attempts would keep the shadow alive.
        self.aborted(order.attempt).add_done_callback(lambda _: (alive := abort()) and alive())
        return fetch.run()

    def outgoing(self, request: ChunkRequest) -> Iterator[Outgoing | None] | None:
        return next(
            (shadow.outgoing(request) for shadow in list(self._shadows.values()) if shadow.id == request.id),
            None,
        )

    def _share(self, request: Share) -> None:
        slot, shadow = request.slot, self._shadows.get(request.slot)
        recent = self._mapped.get(slot, [])
        if shadow is not None and shadow.segment.address == request.segment:
            segment, recent = shadow.segment, []
        else:
            fault_points.passing("receive")
            self._shadows.pop(slot, None)
            known = (mapped.segment for mapped in recent if mapped.segment.address == request.segment)
            segment = next(known, None) or open_segment(request.segment, self.device)
        # The last few stay mapped: the trainer takes turns between its snapshots.
        others = [mapped for mapped in recent if mapped.segment is not segment][:2]
        self._mapped[slot] = [StagedWeights(request.id, self.layouts[slot], segment), *others]
        if slot == "weights" and self.device.type == "cuda":
            self._uploader = self._uploader or Uploader(self.device)
            self._uploader.prepare(segment, self.layouts[slot], self.boxes)

    def staged(self, slot: Slot, number: int) -> StagedWeights:
        mapped = next(iter(self._mapped.get(slot, ())), None)
        if mapped is None or mapped.id != number:
            raise ResendError(f"the {slot} to commit are not staged")
        mapped.check()
        return mapped

    def staged_tensors(
        self, mapped: StagedWeights, names: Iterable[str]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        views = mapped.tensors()
        if self._uploader is None:
            return ((name, views[name]) for name in names)
        return self._uploader.tensors(views, ((name, self.boxes[name]) for name in names))

    def packed(self, view: torch.Tensor) -> torch.Tensor:
        """The values of a view of the staged weights, from where a GPU gets them quickest."""
        return view if self._uploader is None else self._uploader.packed(view)

    def streamed(
        self, number: int, order: Stream, boxes: Mapping[str, Box]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors of a stream. A broadcast starts once every member has said that it is paused."""
        partition, aborted = self._partitions["weights"], self.aborted(order.attempt)

        def connect(address: str) -> Transport:
            fetcher = Fetcher(partition, self.timeout, self.tick)
            if order.owners is None and self.group is not None:
                transport: Transport = BroadcastTransport(self.group, fetcher)
            else:
                transport = open_transport(address, fetcher)
            aborted.add_done_callback(lambda _: transport.abort())
            return transport

        def chunks() -> Iterator[tuple[int, torch.Tensor]]:
            self.rest()  # Waiting for others is no stall of ours. Each transport has a deadline.
            for chunk, data in stream.checked_chunks(number, order, partition, boxes, connect):
                self.pulled += len(data) if order.owners else 0
                self.tick()
                yield chunk, data
                self.rest()

        if order.owners is None:
            self.link.ask(Paused()).result()
        return stream.tensors(partition, boxes, chunks(), self.device)
