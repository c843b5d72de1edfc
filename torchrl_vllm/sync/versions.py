"""A version of the weights, as the first rank knows it: what was agreed, and which rank holds which bytes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..errors import SyncError
from ..protocol import Slot, TensorSums
from ..protocol.ranks import Checksums, CountChanges, ReadModel, Seal, Sharing
from ..trainer.capture import RankCapture
from ..wire.chunks import Partition
from ..wire.layout import Layout, Manifest
from .rank_links import Rank, ask_owners
from .report import PHASES
from .session import WorkerLink

Ties = Collection[tuple[str, str]]


@dataclass(frozen=True)
class Contract:
    """What travels.

    Attributes:
        part: ``merged``, or ``base`` when LoRA goes as an adapter.
        layout: The weights, each in the narrowest dtype that loses nothing for any engine.
        sharing: How the ranks divide them.
        reading: What every rank must know of the engines to read its model.
    """

    part: str
    manifest: Manifest
    layout: Layout
    adapter: Layout | None
    sharing: Sharing = field(default_factory=Sharing)
    reading: ReadModel = field(default_factory=ReadModel)

    def covers(self, capture: RankCapture) -> bool:
        """Whether it holds for these weights too."""
        if self.adapter is not None and (
            capture.source.adapter_problem or capture.part("adapter").manifest.specs != self.adapter.specs
        ):
            return False
        return capture.part(self.part).manifest == self.manifest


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
        return [row for rows in ask_owners(self.ranks, Checksums(self.id)) for row in rows]

    def changed_share(self, base: Snapshots | None) -> float | None:
        """Of its values. None if the two cannot be compared."""
        if base is None or base.partition is not self.partition or base.ranks != self.ranks:
            return None
        changed = sum(ask_owners(self.ranks, CountChanges(self.id, base.id)))
        return min(1.0, changed / max(1, sum(spec.numel for spec in self.partition.layout.specs)))

    def seal(self, base: Snapshots | None, ties: Ties) -> list[str] | None:
        """Have every rank vouch for its part. Returns the tensors that differ from ``base``, if that is known."""
        if base in (None, self) and self._sealed is not None and self._sealed.issuperset(ties):
            return [] if base else None
        found = ask_owners(self.ranks, Seal(self.id, base.id if base else None, list(ties)))
        self._sealed = {*(self._sealed or ()), *ties}
        return None if None in found else list({name for names in found for name in names or ()})


@dataclass(eq=False)
class Version:
    """Its snapshots may still be filling when delivery starts.

    Attributes:
        fingerprint: Of the base weights, when LoRA goes as an adapter.
        number: 0 until the publisher gives it one.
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
        """Of the adapter, if the base under it is the same. None if that is not known."""
        with contextlib.suppress(SyncError):  # A rank may be lost by now.
            if previous and self.adapter and self.weights is previous.weights:
                return self.adapter.changed_share(previous.adapter)
            if previous:
                return self.weights.changed_share(previous.weights)
        return None

    def note(self, phase: str, began: float) -> None:
        self.phases[phase] = max(self.phases[phase], time.monotonic() - began)

    def seal(self, base: Snapshots | None, ties: Ties) -> list[str] | None:
        self.captured.result()
        began = time.monotonic()
        changed = self.weights.seal(base, ties)
        self.note("seal", began)
        return changed
