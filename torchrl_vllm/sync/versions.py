"""A version of the weights, as the first rank knows it: which rank holds which bytes, under which id."""

from __future__ import annotations

import time
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..protocol import Slot, TensorSums
from ..protocol.ranks import Checksums, CountChanges, Seal
from ..wire.chunks import Partition
from .agreement import Contract
from .rank_links import Rank, ask_all
from .report import PHASES
from .session import WorkerLink

Ties = Collection[tuple[str, str]]


@dataclass(eq=False)
class Snapshots:
    """One snapshot on each rank, all with the same id. ``segments`` are their addresses in shared memory."""

    slot: Slot
    id: int
    partition: Partition
    ranks: list[Rank]
    segments: list[str]
    _sealed: set[tuple[str, str]] | None = None

    @property
    def owners(self) -> list[Rank]:
        return self.ranks[: len(self.partition.owned_bytes)]

    def is_mapped_by(self, worker: WorkerLink) -> bool:
        """Where the first rank owns everything, its snapshot is its own host's shadow."""
        return len(self.partition.owned_bytes) <= 1 and worker.reads_memory_of(self.ranks[0])

    def checksums(self) -> TensorSums:
        return [row for rows in ask_all(self.ranks, Checksums(self.id)) for row in rows]

    def changed_share(self, base: Snapshots | None) -> float | None:
        """Of its values. None if the two cannot be compared."""
        if base is None or base.partition is not self.partition or base.ranks != self.ranks:
            return None
        changed = sum(ask_all(self.ranks, CountChanges(self.id, base.id)))
        return min(1.0, changed / max(1, sum(spec.numel for spec in self.partition.layout.specs)))

    def seal(self, base: Snapshots | None, ties: Ties) -> list[str] | None:
        """Have every rank vouch for its part. Returns the tensors that differ from ``base``, if that is known."""
        if base in (None, self) and self._sealed is not None and self._sealed.issuperset(ties):
            return [] if base else None
        found = ask_all(self.ranks, Seal(self.id, base.id if base else None, list(ties)))
        self._sealed = {*(self._sealed or ()), *ties}
        return None if None in found else list({name for names in found for name in names or ()})


@dataclass(eq=False)
class Version:
    """Its snapshots may still be filling when delivery starts.

    Attributes:
        fingerprint: Of the base weights, when LoRA goes as an adapter.
        captured: Done when every rank has filled its snapshots, or one has failed to.
    """

    contract: Contract
    weights: Snapshots
    adapter: Snapshots | None = None
    fingerprint: str | None = None
    number: int = 0
    started: float = field(default_factory=time.monotonic)
    captured: Future[None] = field(default_factory=Future)
    phases: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    @property
    def ids(self) -> list[int]:
        return [snapshots.id for snapshots in (self.weights, self.adapter) if snapshots]

    def changed_share(self, previous: Version | None) -> float | None:
        """Of the adapter, if the base under it is the same."""
        self.captured.result()
        if previous is None:
            return None
        if self.adapter is not None and self.weights is previous.weights:
            return self.adapter.changed_share(previous.adapter)
        return self.weights.changed_share(previous.weights)

    def note(self, phase: str, began: float) -> None:
        self.phases[phase] = max(self.phases[phase], time.monotonic() - began)

    def seal(self, base: Snapshots | None, ties: Ties) -> list[str] | None:
        self.captured.result()
        began = time.monotonic()
        changed = self.weights.seal(base, ties)
        self.note("seal", began)
        return changed
