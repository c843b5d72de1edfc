"""Brings one release to a set of engines, attempt after attempt, until each has it or has failed."""

from __future__ import annotations

import collections
import concurrent.futures
import itertools
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..errors import EngineError, ResendError, TransportError, WeightsError
from ..net.threads import background
from ..wire.checksum import checksum
from ..wire.label import Label
from ..wire.snapshot import Snapshot
from .agreement import Terms
from .fleet import Fleet
from .report import Options
from .routes import Routes, route
from .session import Session
from .transfer import Transfer

_RESENDS = 3


@dataclass(eq=False)
class Release:
    """The weights of one version. Its snapshots may still be filling when delivery starts."""

    terms: Terms
    weights: Snapshot
    adapter: Snapshot | None
    fingerprint: str | None
    """Of the base weights, when LoRA goes as an adapter."""
    version: int = 0
    started: float = field(default_factory=time.monotonic)

    def inspect(self, base: Snapshot | None, must_equal: set[tuple[str, str]]) -> list[str] | None:
        """Wait for the snapshots and refuse bad values. Returns what differs from ``base``, if there is one."""
        for snapshot in filter(None, (self.weights, self.adapter)):
            snapshot.wait_complete()
        changed = None if base is None else [] if base is self.weights else self.weights.changes(base)
        for head, embedding in must_equal:
            tied = self.weights.tensor(embedding)
            if not self.weights.tensor(head).to(tied.dtype).equal(tied):
                raise WeightsError(
                    f"An engine ties {head} to {embedding}, but the trainer's differ. Start the engine from a "
                    "checkpoint with tie_word_embeddings=False, or tie the trainer's. No engine was changed."
                )
        return changed


class Delivery:
    """Stage, verify and commit. A failed attempt drops whoever is at fault and regroups the rest.

    Attributes:
        ordered: Whether any engine was told to commit, so that the version number is spent.
    """

    def __init__(self, fleet: Fleet, release: Release, previous: Release | None, options: Options) -> None:
        self._fleet, self._release, self._options = fleet, release, options
        base = previous.weights if previous else None
        same_weights = base is release.weights
        comparable = base is not None and base.layout == release.weights.layout and options.delta is not False
        self._base = base if same_weights or comparable else None
        self._changed: Future[list[str] | None] = background(release.inspect, self._base, fleet.must_equal)
        self._resends: collections.Counter[Session] = collections.Counter()
        self._isolated: set[Session] = set()
        self._down_since: dict[Session, float] = {}
        self._mapped: set[str] = set()
        self.committed: list[Session] = []
        self.ordered = False
        self.stall_seconds = 0.0
        self.bytes_sent = 0

    def run(self, sessions: list[Session]) -> None:
        if self._release.adapter is not None:
            self._adopt([s for s in sessions if s.label == Label() and s.peers[0].loaded is None])
        while pending := [s for s in sessions if s not in self.committed and s in self._fleet.sessions]:
            self._judge(self._attempt(pending))
        self._changed.result()

    def _adopt(self, sessions: list[Session]) -> None:
        """Engines whose checkpoint is the trainer's base model need not be sent it."""
        if not sessions:
            return
        self._changed.result()
        weights = self._release.weights
        sums = {spec.name: checksum(weights.raw(spec.name)) for spec in weights.layout.specs}

        def adopt(session: Session) -> None:
            task = {"id": weights.id, "layout": weights.layout.to_json(), "checksums": sums}
            answers = session.wait([peer.ask("adopt", **task) for peer in session.peers])
            for peer, adopted in zip(session.peers, answers, strict=True):
                peer.loaded = weights.id if adopted else None

        self._fleet.each(sessions, adopt)

    def _plan(self, sessions: list[Session]) -> list[Transfer]:
        release, routes = self._release, Routes(self._isolated)
        if any(peer.gpu for session in sessions for peer in session.peers):
            release.weights.wait(min(1, release.weights.layout.nbytes))  # Only now is its device known.
        staged, adapters = {}, {}
        for session in sessions:
            try:
                backend, streaming = route(session, self._options, release.weights.gpu)
            except EngineError as error:
                self._fleet.fail(session, error)
                continue
            # A second NCCL communicator beside a generating engine's own can deadlock.
            adapters[session] = "gloo" if backend == "nccl" else backend
            if all(peer.loaded == release.weights.id for peer in session.peers):
                continue
            if streaming:
                routes.stream(session, backend, release.weights, self._delta_base, self._changed.result())
            else:
                staged[session] = backend
        others = [
            session for session in self._fleet.sessions if session not in sessions and not session.error
        ]
        routes.stage("weights", release.weights, self._delta_base, staged, others)
        if release.adapter is not None:
            routes.stage("adapter", release.adapter, None, adapters, others)
        return routes.transfers

    @property
    def _delta_base(self) -> Snapshot | None:
        return None if self._base is self._release.weights else self._base

    def _attempt(self, sessions: list[Session]) -> dict[Session, BaseException]:
        """Each engine commits as soon as it is ready, whatever the others do."""
        transfers = self._plan(sessions)
        sending = [background(transfer.run) for transfer in transfers]
        commits = {s: background(self._commit, s, transfers) for s in sessions if s in self._fleet.sessions}
        concurrent.futures.wait([*sending, *commits.values()])
        for transfer in transfers:
            transfer.ready.clear()  # Their callbacks form a cycle, which would hold the snapshot.
        changed = self._changed.result()
        for transfer in transfers:
            self.bytes_sent += transfer.bytes_sent
            if transfer.backend == "shm" and transfer.part not in self._mapped:
                self._mapped.add(transfer.part)
                names = changed if transfer.base and changed is not None else transfer.layout.spans
                self.bytes_sent += sum(transfer.layout.spans[name].spec.nbytes for name in names)
        return {session: error for session, commit in commits.items() if (error := commit.exception())}

    def _commit(self, session: Session, transfers: list[Transfer]) -> None:
        release = self._release
        own = [t for t in transfers if any(peer in t.ready for peer in session.peers)]
        streams = [transfer for transfer in own if transfer.streaming]
        try:
            ready = [t.ready[peer] for t in own for peer in session.peers if peer in t.ready]
            for future, transfer in itertools.product(ready, streams):
                future.add_done_callback(transfer.abort_if_failed)
            concurrent.futures.wait(ready)
            _raise_most_telling([future.exception() for future in ready])
            label = Label(release.version, release.adapter is not None)
            order = {
                "label": str(label),
                "weights": release.weights.id,
                "adapter": release.adapter and release.adapter.id,
                "base": self._base and self._base.id,
                "changed": self._changed.result(),
                "streaming": bool(streams),
            }
            self.ordered = True
            began = time.monotonic()
            # One rank's error must release the others, or the engine's call would never return.
            watchers = [transfer.abort_if_failed for transfer in streams]
            stall, errors = session.commit(order, self._options.in_flight, watchers)
            if session.label.state:
                self._down_since.setdefault(session, began)
            for peer in session.peers:
                peer.loaded = None if errors else release.weights.id
            _raise_most_telling(errors)
            if session.label != label:
                raise EngineError(f"it serves {session.label} after committing {label}")
        except BaseException:
            for transfer in streams:
                transfer.abort()
            raise
        self.stall_seconds = max(self.stall_seconds, stall + began - self._down_since.get(session, began))
        self.committed.append(session)

    def _judge(self, errors: dict[Session, BaseException]) -> None:
        """Drop the engines at fault. One failure breaks a broadcast for all, so the rest try again."""
        bystanders = [s for s, error in errors.items() if isinstance(error, TransportError) and not s.error]
        for session, error in errors.items():
            if session in bystanders:
                # Nobody is to blame yet: give each a broadcast of its own, where the next failure is its own.
                if len(bystanders) < len(errors):
                    continue
                if session not in self._isolated:
                    self._isolated.add(session)
                    continue
            elif isinstance(error, ResendError) and not session.error and self._resends[session] < _RESENDS:
                self._resends[session] += 1
                self._fleet.each([session], Session.distrust)
                continue
            self._fleet.fail(session, error)


def _raise_most_telling(errors: list[BaseException] | list[BaseException | None]) -> None:
    """A worker's own error says more than the broken transfers that follow from it."""
    found = [error for error in errors if error is not None]
    if found:
        raise min(
            found, key=lambda error: (isinstance(error, TransportError), isinstance(error, ResendError))
        )
