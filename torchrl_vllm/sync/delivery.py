"""Steps three to five: stage, seal and commit one version, until each engine has it or has failed."""

from __future__ import annotations

import collections
import concurrent.futures
import itertools
import logging
import time
from collections.abc import Callable

from ..errors import EngineError, NoRoomError, ResendError, TransportError
from ..net.threads import background
from ..protocol.state import ServingState
from ..protocol.workers import Adopt, Commit, Stream
from . import staging
from .broadcast import Collective
from .fleet import Fleet
from .options import Options, Route
from .routes import route_for
from .session import Session, WorkerLink
from .staging import Staging
from .versions import Snapshots, Version

logger = logging.getLogger("torchrl_vllm")

_RESENDS = 3
_attempts = itertools.count(1)


class Delivery:
    """A failed attempt drops whoever is at fault, and the rest go on from what they have.

    Args:
        fleet: Whose engines they are.
        version: What to deliver.
        previous: The base for deltas.
        options: The updater's.
        blocking: Whether every rank waits for it, as a collective needs.

    Attributes:
        ordered: Whether any engine was told to commit, so that the version's number is spent.
    """

    def __init__(
        self,
        fleet: Fleet,
        version: Version,
        previous: Version | None,
        options: Options,
        blocking: bool = False,
    ) -> None:
        self._fleet, self._version, self._options = fleet, version, options
        self._blocking = blocking
        base = previous.weights if previous else None
        comparable = base and base.partition is version.weights.partition and options.routing.deltas
        self._base = base if comparable or base is version.weights else None
        self._sealed = background(version.seal, self._base, fleet.must_equal)
        self._failures: collections.Counter[Session] = collections.Counter()
        self._down_since: dict[Session, float] = {}
        self._sent: list[int] = []
        self._mapped: dict[Snapshots, int] = {}
        self.committed: list[Session] = []
        self.ordered = self._shared = False
        self.stall_seconds = 0.0
        self.bytes_relayed = 0

    @property
    def bytes_sent(self) -> int:
        return sum(self._sent) + sum(self._mapped.values())

    @property
    def changed(self) -> list[str] | None:
        """The tensors that differ from the previous version's, if that is known."""
        return self._sealed.result()

    def run(self, sessions: list[Session]) -> None:
        self._routes = self._fleet.each(
            sessions, lambda s: route_for(s, self._version.weights, self._options.routing, self._blocking)
        )
        if self._version.adapter is not None:
            self._adopt([s for s in sessions if s.state == ServingState() and s.workers[0].loaded is None])
        self._shared = len(sessions) > 1
        try:
            while pending := [s for s in sessions if s not in self.committed and s in self._fleet.sessions]:
                self._judge(self._attempt(pending))
                self._routes = {
                    s: self._options.routing.far if r is Route.BROADCAST else r
                    for s, r in self._routes.items()
                }
        finally:
            if self._shared:  # Pools stop using the engines that were left behind.
                alive = [session for session in self.committed if session.error is None]
                concurrent.futures.wait([background(session.end_sync) for session in alive])
        self._sealed.result()

    def _adopt(self, sessions: list[Session]) -> None:
        """Engines whose checkpoint is the trainer's base model need not be sent it."""
        if not sessions:
            return
        self._sealed.result()
        weights = self._version.weights
        sums = weights.checksums()

        def adopt(session: Session) -> None:
            for worker in session.workers:
                worker.set_layout("weights", weights.partition, fetches=False)
            for worker, adopted in zip(session.workers, session.ask(Adopt(weights.id, sums)), strict=True):
                worker.loaded = weights.id if adopted else None

        self._fleet.each(sessions, adopt)

    def _attempt(self, sessions: list[Session]) -> dict[Session, BaseException]:
        """Each engine commits as soon as it is ready, whatever the others do."""
        attempt, began, version = next(_attempts), time.monotonic(), self._version
        behind = [session for session in sessions if not session.holds(version.weights.id)]
        streamed = [session for session in behind if self._routes[session] in (Route.STREAM, Route.BROADCAST)]
        members = [s for s in streamed if self._routes[s] is Route.BROADCAST]
        staged = [session for session in behind if session not in streamed]
        weights = Staging(attempt, version.weights, self._base, staged, self._fleet)
        stagings = {weights: staged}
        if version.adapter is not None:
            stagings[Staging(attempt, version.adapter, None, sessions, self._fleet)] = sessions
        collective = None
        try:
            changed = self._sealed.result()
            streams = self._plan_streams(attempt, members, changed, True) | self._plan_streams(
                attempt, [s for s in streamed if s not in members], changed, False
            )
            if members:
                collective = Collective(attempt, version.weights, members, self._fleet)
                sending = background(collective.run, next(iter(streams.values())).chunks)

            def deliver(session: Session) -> None:
                for own in (each for each, takers in stagings.items() if session in takers):
                    own.share(session)
                if collective is not None and session in members:
                    session.wait([collective.joined])
                version.note("stage", began)
                self._commit(session, changed, streams, collective.abort if collective else lambda: None)

            commits = {session: background(deliver, session) for session in sessions}
            if collective is not None:
                for session in members:
                    commits[session].add_done_callback(collective.abort_if_failed)
            concurrent.futures.wait(commits.values())
            if collective is not None:
                self._sent.append(sending.result())
        finally:
            for received in (fill for each in stagings for fill in each.finish()):
                self._sent.append(received.from_owners)
                self.bytes_relayed += received.from_relays
        return {session: error for session, commit in commits.items() if (error := commit.exception())}

    def _plan_streams(
        self, attempt: int, sessions: list[Session], changed: list[str] | None, broadcast: bool
    ) -> dict[WorkerLink, Stream]:
        """Each worker pulls its own slices of the layers that changed. A broadcast has everybody's."""
        weights, boxes = self._version.weights, {}
        for session in sessions:
            for worker in session.workers:
                worker.set_layout("weights", weights.partition, fetches=True)
                names = worker.plan.with_whole_layers(changed if self._has_base(session) else None)
                boxes[worker] = {name: worker.plan.uses[name].box for name in names}
        if broadcast:
            together = staging.boxes_of(use for own in boxes.values() for use in own.items())
            chunks = staging.chunks_for(weights.partition, together).tolist()
            return {worker: Stream(attempt, list(own), chunks, None) for worker, own in boxes.items()}
        return {
            worker: Stream(
                attempt,
                list(own),
                staging.chunks_for(weights.partition, own).tolist(),
                [ways[0] if ways else "" for ways in staging.sources(worker, weights, self._fleet)],
            )
            for worker, own in boxes.items()
        }

    def _has_base(self, session: Session) -> bool:
        return self._base is not None and session.holds(self._base.id)

    def _commit(
        self,
        session: Session,
        changed: list[str] | None,
        streams: dict[WorkerLink, Stream],
        on_failure: Callable[[], None],
    ) -> None:
        version, began = self._version, time.monotonic()
        state = ServingState(version.number, version.adapter is not None)
        base = self._base.id if self._base and self._has_base(session) and changed is not None else None
        adapter = version.adapter.id if version.adapter else None
        changed = changed if base else None
        self._count_mapped(session, changed)
        orders = [
            Commit(state, version.weights.id, adapter, base, changed, streams.get(w)) for w in session.workers
        ]
        self.ordered = True
        stall, answers = session.commit(orders, self._options.in_flight, self._shared, on_failure)
        self._sent += [answer.pulled for answer in answers]
        if not session.state.serving:
            self._down_since.setdefault(session, began)
        failures = [answer.error for answer in answers if answer.error]
        for worker in session.workers:
            worker.loaded = None if failures else version.weights.id
        if failures:  # A worker's own error says more than the broken transfers that follow from it.
            raise min(failures, key=lambda e: (isinstance(e, TransportError), isinstance(e, ResendError)))
        if session.state != state:
            raise EngineError(f"it serves {session.state.label} after committing {state.label}")
        version.note("commit", began)
        self.stall_seconds = max(self.stall_seconds, stall + began - self._down_since.get(session, began))
        self.committed.append(session)

    def _count_mapped(self, session: Session, changed: list[str] | None) -> None:
        for snapshots, names in ((self._version.weights, changed), (self._version.adapter, None)):
            worker = session.workers[0]
            if snapshots and snapshots.is_mapped_by(worker) and worker.loaded != snapshots.id:
                spans = snapshots.partition.layout.spans
                size = sum(spans[name].spec.nbytes for name in (spans if names is None else names))
                self._mapped[snapshots] = max(size, self._mapped.get(snapshots, 0))

    def _judge(self, failures: dict[Session, BaseException]) -> None:
        """Drop the engines at fault. A broken transfer may be another's fault, and is tried again."""
        culprits = [s for s, error in failures.items() if s.error or not isinstance(error, TransportError)]
        may_stream = self._options.routing.may_stream
        for session, error in failures.items():
            if session.error is None:
                if isinstance(error, NoRoomError) and may_stream and self._routes[session] is Route.PULL:
                    logger.warning("%s pauses for the transfer. %s", self._fleet.name(session.engine), error)
                    self._routes[session] = Route.STREAM
                    continue
                if isinstance(error, TransportError) and (culprits or not self._failures[session]):
                    self._failures[session] += not culprits
                    continue
                if isinstance(error, ResendError) and self._failures[session] < _RESENDS:
                    self._failures[session] += 1
                    self._fleet.each([session], Session.force_full_reload)
                    continue
            self._fleet.fail(session, error)
