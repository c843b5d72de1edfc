"""One updater call on the first rank: whatever it does with the model, it has every rank do."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ..errors import SyncError
from ..net.messages import Request, T
from ..protocol import Slot
from ..protocol.ranks import Allocate, Copy, Discard, Dismiss, ListRanges, Sharing
from ..trainer.capture import Capture
from ..wire.chunks import Partition
from ..wire.layout import Layout
from ..wire.snapshot import new_id
from . import rank_links
from .rank_links import Rank
from .versions import Snapshots


class Partitions:
    """The last partition of each slot. It is made anew only when a rank's claims change."""

    def __init__(self) -> None:
        self.claims: dict[Slot, list[tuple[str, torch.Tensor]]] = {}
        self.made: dict[Slot, Partition] = {}


class RankCall:
    """The ranks that wait in one call of the updater.

    Args:
        ranks: This one first.
        capture: This rank's own.
    """

    def __init__(self, ranks: list[Rank], capture: Capture, partitions: Partitions, timeout: float) -> None:
        self.ranks, self.capture = ranks, capture
        self._partitions, self._timeout = partitions, timeout

    def each(self, requests: Sequence[Request[T]]) -> list[T]:
        """One request for each rank. This one's runs on the caller's thread, beside the others'."""
        asked = [
            (rank, rank.ask(request)) for rank, request in zip(self.ranks[1:], requests[1:], strict=True)
        ]
        own = self.capture.handle(requests[0], functools.partial(rank_links.check, asked))
        # A rank watches over the progress of its own copy.
        return [own, *rank_links.answers(asked, None if isinstance(requests[0], Copy) else self._timeout)]

    def all(self, request: Request[T]) -> list[T]:
        return self.each([request] * len(self.ranks))

    def divide(self, slot: Slot, part: str, layout: Layout, sharing: Sharing, chunk_bytes: int) -> Partition:
        """Find out who owns which bytes."""
        known = self._partitions.claims.get(slot, [])
        if len(known) != len(self.ranks):
            known = [("", torch.empty(0))] * len(self.ranks)
        answers = self.each([ListRanges(part, sharing, digest) for digest, _ in known])
        if len({answer.manifest for answer in answers}) > 1:
            raise SyncError("The trainer's ranks hold different tensors. Pass the same model on each.")
        old = self._partitions.made.get(slot)
        if old is not None and old.layout is layout and all(answer.ranges is None for answer in answers):
            return old
        claims = [
            kept if answer.ranges is None else (answer.digest, answer.ranges.clone())
            for answer, kept in zip(answers, known, strict=True)
        ]
        try:
            partition = Partition.of(layout, [ranges for _, ranges in claims], chunk_bytes)
        except ValueError as error:
            raise SyncError(f"The trainer's ranks are sharded differently: {error}.") from None
        self._partitions.claims[slot], self._partitions.made[slot] = claims, partition
        return partition

    def allocate(self, slot: Slot, part: str, partition: Partition, keep: list[int]) -> Snapshots:
        """Empty snapshots of what was last divided, in the memory of those that are not in ``keep``."""
        number, layout, requests = new_id(), partition.layout, []
        for index, rank in enumerate(self.ranks):
            text = None if rank.layouts.pop(slot, None) is layout else layout.text
            first = partition.first_chunk[min(index, len(partition.owned_bytes))]
            requests.append(Allocate(slot, part, number, text, partition.chunk_bytes, first, keep))
        segments = self.each(requests)
        for rank in self.ranks:
            rank.layouts[slot] = layout
        return Snapshots(slot, number, partition, self.ranks, segments)

    def copy(self, part: str, snapshots: Snapshots, fingerprint: str = "") -> str:
        """Fill them. Returns a checksum of the part ``fingerprint``, if one is named."""
        try:
            return " ".join(self.all(Copy(part, snapshots.id, fingerprint)))
        except BaseException:
            for rank in self.ranks:
                rank.ask(Discard(snapshots.id))
            raise

    def dismiss(self) -> None:
        for rank in self.ranks[1:]:
            rank.ask(Dismiss())
