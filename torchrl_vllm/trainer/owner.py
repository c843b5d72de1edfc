"""A rank between its calls: it keeps its snapshots, serves their chunks, and vouches for them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch

from ..errors import SyncError, WeightsError
from ..net.messages import Message
from ..protocol import Slot
from ..protocol.ranks import Broadcast, Checksums, CountChanges, Discard, Seal
from ..wire import fault_points
from ..wire.checksum import checksum
from ..wire.chunk_server import ChunkServer
from ..wire.chunks import Portion
from ..wire.messages import Abort, ChunkRequest, Join, Listen
from ..wire.segment import Segment
from ..wire.snapshot import Snapshot
from ..wire.transports import collective
from ..wire.transports.base import Outgoing


class Owner(ChunkServer):
    def __init__(self, timeout: float, memory: type[Segment] = Segment) -> None:
        super().__init__(torch.device("cpu"), timeout)
        self._memory = memory
        self._snapshots: dict[int, tuple[Slot, Snapshot]] = {}

    def allocate(self, slot: Slot, number: int, portion: Portion, keep: Collection[int]) -> Snapshot:
        """An empty snapshot, in the memory of one that is no longer needed if there is such."""
        spare = None
        for old_slot, old in list(self._snapshots.values()):
            if old_slot == slot and old.id not in keep:
                old.fail(SyncError("a newer version has replaced this one"))
                del self._snapshots[old.id]
                if old.portion == portion and old.segment.stamp == old.id:  # Else a copy may be stuck in it.
                    spare = old
            del old  # So that its memory is free before more is taken.
        snapshot = Snapshot(number, portion, spare or self._memory.create(portion.nbytes))
        self._snapshots[number] = slot, snapshot
        return snapshot

    def snapshot(self, number: int) -> Snapshot:
        if number not in self._snapshots:
            raise SyncError("A rank of the trainer no longer has these weights. Push again.")
        return self._snapshots[number][1]

    def _base_for(self, snapshot: Snapshot, number: int | None) -> Snapshot | None:
        _, base = self._snapshots.get(number or 0, (None, None))
        return base if base is not None and base.portion == snapshot.portion else None

    def outgoing(self, request: ChunkRequest) -> Iterator[Outgoing | None] | None:
        fault_points.passing("serve")
        if (found := self._snapshots.get(request.id)) is None:
            return None
        return found[1].outgoing(request, self._base_for(found[1], request.base))

    def handle(self, request: Message) -> object:
        """The requests that need neither the trainer's thread nor its process group."""
        match request:
            case Seal():
                return self._seal(request)
            case CountChanges():
                return self.snapshot(request.id).count_changes(self.snapshot(request.base))
            case Discard():
                if request.id in self._snapshots:
                    self.snapshot(request.id).fail(SyncError("the push was given up"))
            case Checksums():
                snapshot = self.snapshot(request.id)
                return [
                    (name, held.first * held.spec.dtype.itemsize, held.nbytes, checksum(snapshot.raw(name)))
                    for name, held in snapshot.portion.held.items()
                ]
            case Listen():
                return self.listen(request)
            case Join():
                self.join(request)
            case Abort():
                self.abort(request)
            case Broadcast():
                assert self.group is not None
                return collective.send(self.group, self.snapshot(request.id).chunk, request.schedule)
            case _:
                raise SyncError(
                    f"This rank is not inside an updater call, as {type(request).__name__} needs."
                )
        return None

    def _seal(self, request: Seal) -> list[str] | None:
        snapshot = self.snapshot(request.id)
        snapshot.check()
        held = snapshot.portion.held
        for head, embedding in request.ties:
            ranges = {
                (found.first, found.elements) if (found := held.get(n)) else None for n in (head, embedding)
            }
            if len(ranges) > 1:
                raise SyncError(f"An engine ties {head} to {embedding}, which have other owners. Push again.")
            if head in held and not snapshot.values(head).to(held[embedding].spec.dtype).equal(
                snapshot.values(embedding)
            ):
                raise WeightsError(
                    f"An engine ties {head} to {embedding}, but the trainer's differ. Start the engine from a "
                    "checkpoint with tie_word_embeddings=False, or tie the trainer's. No engine was changed."
                )
        base = self._base_for(snapshot, request.base)
        return None if base is None else [] if base is snapshot else snapshot.changes(base)

    def close(self) -> None:
        for _, snapshot in list(self._snapshots.values()):
            snapshot.fail(SyncError("the updater was closed"))
        super().close()
        self._snapshots.clear()
