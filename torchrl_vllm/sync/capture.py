"""Step two, as the first rank directs it: the ranks divide the weights, make room for them, and copy them."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import NoRoomError, SyncError
from ..protocol import Slot
from ..protocol.ranks import Allocate, Copy, Discard, ListRanges, OwnedRanges, Sharing
from ..wire.chunks import Partition
from ..wire.layout import Layout
from ..wire.snapshot import new_id
from .publisher import Publisher
from .rank_links import RankCall
from .versions import Contract, Snapshots, Version


class _KnownPartition(NamedTuple):
    """A partition, and the ranges of each rank that it was made from."""

    partition: Partition
    owned: list[OwnedRanges]


class Capture:
    """It divides the weights anew only when a rank's ranges change."""

    def __init__(self, publisher: Publisher, chunk_bytes: int) -> None:
        self._publisher, self._chunk_bytes = publisher, chunk_bytes
        self._divisions: dict[Slot, _KnownPartition] = {}

    def reserve(self, call: RankCall, contract: Contract) -> Version:
        """A version for :meth:`fill`. An adapter is copied at once, and the weights under it may not have changed."""
        partition = self._divide(call, "weights", contract.part, contract.layout, contract.sharing)
        if contract.adapter is None:
            return Version(contract, self._allocate(call, "weights", contract.part, partition))
        to_first = self._divide(call, "adapter", "adapter", contract.adapter, Sharing())
        adapter = self._allocate(call, "adapter", "adapter", to_first)
        fingerprint = _copy(call, "adapter", adapter, fingerprint="base")
        current = self._publisher.current
        held = current and (current.fingerprint, current.weights.partition, current.weights.ranks)
        if current and held == (fingerprint, partition, call.ranks):
            version = Version(contract, current.weights, adapter, fingerprint)
            version.captured.set_result(None)
            return version
        return Version(
            contract, self._allocate(call, "weights", contract.part, partition), adapter, fingerprint
        )

    def fill(self, call: RankCall, version: Version, began: float) -> None:
        """The trainer may step again once this has returned. A delivery that is under way learns of a failure."""
        try:
            if not version.captured.done():
                _copy(call, version.contract.part, version.weights)
        except BaseException as error:
            version.captured.set_exception(error)
            raise
        version.note("capture", began)
        if not version.captured.done():
            version.captured.set_result(None)

    def _divide(self, call: RankCall, slot: Slot, part: str, layout: Layout, sharing: Sharing) -> Partition:
        """Find out who owns which bytes."""
        old = self._divisions.get(slot)
        if old is not None and len(old.owned) != len(call.ranks):
            old = None
        known = [own.digest for own in old.owned] if old else [""] * len(call.ranks)
        owned = call.each([ListRanges(part, sharing, digest) for digest in known])
        if len({own.manifest for own in owned}) > 1:
            raise SyncError("The trainer's ranks hold different tensors. Pass the same model on each.")
        if old is not None:
            if old.partition.layout is layout and all(own.ranges is None for own in owned):
                return old.partition
            owned = [kept if own.ranges is None else own for own, kept in zip(owned, old.owned, strict=True)]
        try:
            partition = Partition.of(
                layout, [own.ranges for own in owned if own.ranges is not None], self._chunk_bytes
            )
        except ValueError as error:
            raise SyncError(f"The trainer's ranks are sharded differently: {error}.") from None
        self._divisions[slot] = _KnownPartition(partition, owned)
        return partition

    def _allocate(self, call: RankCall, slot: Slot, part: str, partition: Partition) -> Snapshots:
        try:
            return _allocate(call, slot, part, partition, self._publisher.in_use())
        except NoRoomError:
            self._publisher.drain()  # A delivery that ends frees some memory.
        return _allocate(call, slot, part, partition, self._publisher.in_use())


def _allocate(call: RankCall, slot: Slot, part: str, partition: Partition, keep: list[int]) -> Snapshots:
    """Empty snapshots of what was last divided, in the memory of those that are not in ``keep``."""
    number, layout, requests = new_id(), partition.layout, []
    for index, rank in enumerate(call.ranks):
        text = None if rank.layouts.pop(slot, None) is layout else layout.text
        first = partition.first_chunk[min(index, len(partition.owned_bytes))]
        requests.append(Allocate(slot, part, number, text, partition.chunk_bytes, first, keep))
    segments = call.each(requests)
    for rank in call.ranks:
        rank.layouts[slot] = layout
    return Snapshots(slot, number, partition, call.ranks, segments)


def _copy(call: RankCall, part: str, snapshots: Snapshots, fingerprint: str = "") -> str:
    """Returns a checksum of the part ``fingerprint``, if one is named."""
    try:
        return " ".join(call.all(Copy(part, snapshots.id, fingerprint)))
    except BaseException:
        for rank in call.ranks:
            rank.ask(Discard(snapshots.id))
        raise
