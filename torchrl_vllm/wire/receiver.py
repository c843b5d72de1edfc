"""The receiving end of a trainer's link: it stages weights on a thread of its own, while the engine works."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import errors
from ..errors import ResendError, TransportError
from ..net.channel import Address, Channel
from ..net.threads import spawn
from . import stream
from .device_segment import open_segment
from .layout import Layout
from .link import Link, Message
from .segment import DIRTY, Segment, host_id
from .transport import Group


@dataclass
class Shadow:
    """A verified copy of the snapshot ``id`` in this host's memory."""

    id: int
    layout: Layout
    segment: Segment

    def check(self) -> None:
        if self.segment.stamp != self.id:
            raise ResendError("the staged weights were replaced")

    def tensor(self, name: str) -> torch.Tensor:
        return self.layout.tensor(self.segment.data, name)


class Receiver:
    """One worker's session with one trainer. It lives exactly as long as their link.

    ``handlers`` serves further operations on the staging thread; ``on_lost`` runs there last.
    """

    def __init__(
        self,
        invitation: Message,
        device: torch.device,
        handlers: dict[str, Callable[[Message], Any]],
        on_lost: Callable[[], None],
    ) -> None:
        self.key: str = invitation["key"]
        self.trainer: str = invitation["trainer"]
        self.ended = threading.Event()
        self.shadows: dict[str, Shadow] = {}
        self._device, self._on_lost = device, on_lost
        self._handlers = {"stage": self._stage, "share": self._share, "join": self._join, **handlers}
        self._probe, self._trainer_host = invitation["probe"], invitation["host"]
        self._owned: dict[str, Segment] = {}
        self._mapped: dict[str, list[Segment]] = {}
        self._groups: dict[str, Group] = {}
        self._buffers = torch.empty(2, 0, dtype=torch.uint8)
        self._streams: dict[str, queue.SimpleQueue[Message | None]] = {}
        self._joined: Message = {}
        self._tasks: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._progress: float | None = None
        timeout = invitation["timeout"]
        self._channel = Channel.connect(Address.parse(invitation["address"]), min(timeout, 20))
        self.link = Link(self._channel, timeout, self._stalled)

    def start(self, hello: Message) -> None:
        try:
            shares_memory = self._trainer_host == host_id() and bool(Segment.open(self._probe))
        except ResendError:
            shares_memory = False
        self.link.send({**hello, "key": self.key, "host": host_id(), "shares_memory": shares_memory})
        spawn(self._listen, name="link")
        spawn(self._work, name="staging")

    def tick(self) -> None:
        """Note progress. From here until :meth:`rest`, a long gap makes the trainer give this worker up."""
        self._progress = time.monotonic()

    def rest(self) -> None:
        self._progress = None

    def _stalled(self) -> float:
        since = self._progress
        return 0.0 if since is None else time.monotonic() - since

    def answer(self, tag: str, function: Callable[[], Any]) -> None:
        """Run ``function`` and tell the trainer how it went."""
        try:
            self.link.send({"tag": tag, "result": function()})
        except Exception as error:
            self.link.send({"tag": tag, "error": errors.to_message(error)})
        finally:
            self.rest()

    def shadow(self, part: str, wanted: int) -> Shadow:
        shadow = self.shadows.get(part)
        if shadow is None or shadow.id != wanted:
            raise ResendError(f"the {part} to commit are not staged")
        shadow.check()
        return shadow

    def _listen(self) -> None:
        self.link.run(self._route)
        self.ended.set()
        self._channel.close()
        for key in list(self._streams):
            self._abort(key)
        self._tasks.put(None)

    def _route(self, message: Message) -> None:
        if message["op"] == "bucket":
            if headers := self._streams.get(message["stream"]):
                headers.put(message)
        elif message["op"] == "abort":
            self._abort(message["stream"])
        else:
            if "stream" in message:
                self._streams[message["stream"]] = queue.SimpleQueue()
            self._tasks.put(message)

    def _abort(self, key: str) -> None:
        if headers := self._streams.pop(key, None):
            headers.put(None)
            for group in list(self._groups.values()):
                group.abort()

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            self.answer(task["tag"], lambda: self._handlers[task["op"]](task))
        for group in self._groups.values():
            group.abort()
        for held in (self._groups, self._owned, self._mapped, self.shadows):
            held.clear()
        self._buffers = torch.empty(2, 0, dtype=torch.uint8)
        self._on_lost()

    def _group(self, task: Message) -> Group:
        ticket, part = task["ticket"], task["part"]
        if part not in self._groups or self._groups[part].key != ticket["key"]:
            self._groups.pop(part, None)
            self._groups[part] = Group.join(
                lambda: task["stream"] not in self._streams,
                *(ticket, task["rank"], self.link.interface, self._device, self.link.timeout),
            )
        return self._groups[part]

    @contextlib.contextmanager
    def _headers(self, key: str) -> Iterator[Callable[[], Message]]:
        headers = self._streams.get(key)

        def next_header() -> Message:
            self.rest()  # Waiting for the trainer is no stall of ours; the link's deadline bounds it.
            if headers is None or (header := headers.get()) is None:
                raise TransportError("the trainer broke off the transfer")
            return header

        try:
            yield next_header
        except BaseException:
            self._abort(key)  # Others in the group may be waiting for us.
            raise
        self._streams.pop(key, None)

    def _map(self, part: str, address: str) -> Segment:
        """Keep the last few mappings: the trainer takes turns between its snapshots."""
        recent = self._mapped.setdefault(part, [])
        segment = next((s for s in recent if s.address == address), None) or open_segment(
            address, self._device
        )
        self._mapped[part] = [segment, *(s for s in recent if s is not segment)][:3]
        self._owned.pop(part, None)
        return segment

    def _stage(self, task: Message) -> str:
        """Receive this host's shadow. Returns its address."""
        part, layout = task["part"], Layout.from_json(task["layout"])
        held = self.shadows.pop(part, None)
        with self._headers(task["stream"]) as next_header:
            group = self._group(task)
            if part not in self._owned or held is None or held.layout != layout:
                held = None
                self._owned.pop(part, None)
                self._mapped.pop(part, None)
                self._owned[part] = Segment.create(layout.nbytes)
            segment = self._owned[part]
            if self._device.type == "cuda":
                with torch.cuda.device(self._device):
                    segment.pin()
            if task["base"] not in (None, segment.stamp):
                raise ResendError("the shadow does not hold the base of this delta")
            segment.stamp = DIRTY
            stream.receive_into(segment.data, layout, next_header, group.broadcast)
            segment.stamp = task["id"]
        self.shadows[part] = Shadow(task["id"], layout, segment)
        return segment.address

    def _share(self, task: Message) -> None:
        """Use the trainer's snapshot, or the shadow that another worker on this host has staged."""
        segment = self._map(task["part"], task["segment"])
        self.shadows[task["part"]] = Shadow(task["id"], Layout.from_json(task["layout"]), segment)

    def _join(self, task: Message) -> None:
        """Get ready to stream, before the engine pauses."""
        group, layout = self._group(task), Layout.from_json(task["layout"])
        size = min(layout.bucket_bytes, layout.nbytes)
        if self._buffers.shape[1] < size:
            self._buffers = torch.empty(2, size, dtype=torch.uint8, device=group.device)
        self._joined = {**task, "layout": layout}

    @contextlib.contextmanager
    def streaming(self) -> Iterator[tuple[Message, Iterator[tuple[str, torch.Tensor]]]]:
        """The stream that was joined, and its tensors. The trainer starts once every member is here."""
        task, self._joined = self._joined, {}
        if not task:
            raise TransportError("no stream was joined")
        with self._headers(task["stream"]) as next_header:
            self.link.send({"tag": f"{task['stream']}/paused", "result": None})
            group = self._groups[task["part"]]
            yield task, stream.receive_tensors(task["layout"], next_header, group.broadcast, self._buffers)
