"""Step three: one worker on each engine host fills a shadow, which the host's other workers map."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import time
from collections.abc import Iterable
from concurrent.futures import Future

import torch

from ..errors import NoRoomError, TransportError
from ..net.threads import background
from ..protocol.workers import ReadOrder, Share, Stage, Staged
from ..wire.chunks import Partition
from ..wire.layout import Box, enclose
from ..wire.messages import Abort
from ..wire.plan import LoadPlan
from . import planner, rank_links
from .fleet import Fleet
from .session import Session, WorkerLink
from .versions import Snapshots

_LISTEN_SECONDS = 1.0  # A host that takes longer to open its port relays nothing this time.
_SHUNNED_SECONDS = 300.0  # A silent relay may be behind NAT, or may only have been busy.


def sources(worker: WorkerLink, snapshots: Snapshots, fleet: Fleet) -> list[list[str]]:
    """For each owner, the addresses under which this worker gets its chunks, best first."""
    owners = snapshots.owners
    instruction = fleet.listeners.instruction
    asked = [(rank, rank.listen(instruction)) for rank in owners[1:] if rank.alive]
    addresses = {rank: [address] for (rank, _), address in zip(asked, rank_links.answers(asked), strict=True)}
    addresses[owners[0]] = [worker.session.address]
    for rank, segment in zip(owners, snapshots.segments, strict=False):
        if worker.reads_memory_of(rank):
            addresses[rank] = [f"shm://{segment}", *addresses.get(rank, [])]
    return [addresses.get(rank, []) for rank in owners]


def chunks_for(partition: Partition, boxes: dict[str, Box]) -> torch.Tensor:
    return partition.covering(partition.layout.bytes_around(name, box) for name, box in boxes.items())


def boxes_of(uses: Iterable[tuple[str, Box]]) -> dict[str, Box]:
    boxes: dict[str, Box] = {}
    for name, box in uses:
        boxes[name] = box if boxes.get(name, box) == box else enclose(box, boxes[name])
    return boxes


@functools.lru_cache(maxsize=256)
def needs(partition: Partition, plans: tuple[LoadPlan, ...] | None) -> tuple[int, torch.Tensor]:
    """A hash of the chunks that workers with these plans read, and those chunks. Without plans, all."""
    if plans is None:
        return _hashed_chunks(partition, tuple((spec.name, spec.box) for spec in partition.layout.specs))
    boxes = boxes_of((name, use.box) for plan in plans for name, use in plan.uses.items())
    return _hashed_chunks(partition, tuple(boxes.items()))


@functools.lru_cache(maxsize=16)
def _hashed_chunks(partition: Partition, boxes: tuple[tuple[str, Box], ...]) -> tuple[int, torch.Tensor]:
    """Most hosts need the same."""
    chunks = chunks_for(partition, dict(boxes))
    return hash(tuple(chunks.tolist())), chunks


class Staging:
    """One attempt to bring one set of snapshots to the hosts of some engines."""

    def __init__(
        self,
        fleet: Fleet,
        attempt: int,
        snapshots: Snapshots,
        base: Snapshots | None,
        sessions: list[Session],
    ) -> None:
        self._fleet, self._attempt, self._snapshots, self._sessions = fleet, attempt, snapshots, sessions
        self._base = base.id if base and base is not snapshots else None
        self._fills: dict[str, tuple[WorkerLink, Future[Staged]]] = {}

    def start(self) -> None:
        """Have one worker on each host begin to fetch, unless that host maps the snapshot itself."""
        wanting: dict[str, list[WorkerLink]] = collections.defaultdict(list)
        for worker in (worker for session in self._sessions for worker in session.workers):
            if not self._snapshots.is_mapped_by(worker):
                wanting[worker.machine.host].append(worker)
        if not wanting:
            return
        snapshots, slot = self._snapshots, self._snapshots.slot
        keepers = [w for s in self._fleet.sessions if not s.error for w in s.workers if slot in w.staged]
        keepers.sort(
            key=lambda worker: (worker.staged[slot] == snapshots.id, worker.staged[slot] == self._base)
        )
        best = {worker.machine.host: worker for worker in keepers}
        stagers = [best.get(host, workers[0]) for host, workers in wanting.items()]
        holders = [w for host, w in best.items() if host not in wanting and w.staged[slot] == snapshots.id]
        relays = self._relays([*stagers, *holders])
        hosts, chunks = [], []
        for stager, workers in zip(stagers, wanting.values(), strict=True):
            stager.set_layout(slot, snapshots.partition, fetches=True)
            key, own = needs(
                snapshots.partition, tuple(w.plan for w in workers) if slot == "weights" else None
            )
            near = frozenset(i for i, rank in enumerate(snapshots.ranks) if stager.reads_memory_of(rank))
            based = stager.staged.pop(slot, 0) == self._base
            hosts.append(planner.Host(key, len(own), relays.get(stager), based, near))
            chunks.append(own)
        plan = planner.plan(
            snapshots.partition.owned_bytes, hosts, [relays[w] for w in holders if w in relays]
        )
        for stager, own, reads in zip(stagers, chunks, plan, strict=True):
            count = planner.connections(len(own), len(hosts))
            self._fills[stager.machine.host] = (
                stager,
                background(self._fill, stager, own, reads, relays, count),
            )

    def _relays(self, workers: list[WorkerLink]) -> dict[WorkerLink, str]:
        instruction = self._fleet.listeners.instruction
        lately = time.monotonic() - _SHUNNED_SECONDS
        asked = {w: w.listen(instruction) for w in workers if len(workers) > 1 and w.silent_since < lately}
        done, _ = concurrent.futures.wait(asked.values(), _LISTEN_SECONDS)
        return {worker: a.result() for worker, a in asked.items() if a in done and not a.exception()}

    def _fill(
        self,
        stager: WorkerLink,
        chunks: torch.Tensor,
        reads: list[ReadOrder],
        relays: dict[WorkerLink, str],
        count: int,
    ) -> Staged:
        snapshots = self._snapshots
        owners = sources(stager, snapshots, self._fleet)
        peers = [address for worker, address in relays.items() if worker is not stager]
        order = Stage(
            self._attempt, snapshots.slot, snapshots.id, self._base, chunks, reads, owners, peers, count
        )
        staged = stager.ask(order).result()
        stager.staged[snapshots.slot] = snapshots.id
        for worker, address in relays.items():
            if address in staged.silent:
                worker.silent_since = time.monotonic()
        return staged

    def share(self, session: Session, changed: list[str] | None) -> None:
        """Wait for the engine's hosts, and have each of its workers map the result, and patch what ``changed``."""
        if session not in self._sessions:
            return
        snapshots, shares = self._snapshots, []
        for worker in session.workers:
            stager, segment = None, snapshots.segments[0]
            if not snapshots.is_mapped_by(worker):
                stager, fill = self._fills[worker.machine.host]
                try:
                    segment = session.wait([fill])[0].segment
                except Exception as error:
                    if stager.session is session or isinstance(error, NoRoomError):
                        raise
                    raise TransportError(f"the engine that fetches for its host failed: {error}") from None
            if stager is not worker:
                worker.staged.pop(snapshots.slot, None)
            worker.set_layout(snapshots.slot, snapshots.partition, fetches=False)
            shares.append(worker.ask(Share(snapshots.slot, snapshots.id, segment, changed)))
        session.wait(shares)

    def finish(self) -> list[Staged]:
        """What the hosts that were filled have received. None is still fetching when this returns."""
        for stager, fill in self._fills.values():
            if not fill.done():
                stager.ask(Abort(self._attempt))
        return [fill.result() for _, fill in self._fills.values() if fill.exception() is None]
