"""Steps three to five: stage, seal and commit one version, until each engine has it or has failed."""

from __future__ import annotations

import collections
import functools
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import EngineError, ResendError, TransportError
from ..net.threads import at_once
from ..protocol.state import ServingState
from ..protocol.workers import Adopt, Commit, Stream
from . import streams
from .fleet import Fleet
from .options import Route
from .retries import Verdict, after_failure
from .routes import choose_routes
from .session import Session, WorkerLink
from .staging import Staging
from .streams import Collective
from .versions import Snapshots, Version

logger = logging.getLogger("torchrl_vllm")

_numbers = itertools.count(1)
_MOST_TO_PATCH = 0.1  # Of all values. With more, a patch is a third as large as the model.


@dataclass
class _DeliveryAttempt:
    """``behind`` has the route of each engine that lacks the weights. The others need at most an adapter."""

    sessions: list[Session]
    behind: dict[Session, Route]
    number: int = field(default_factory=_numbers.__next__)
    began: float = field(default_factory=time.monotonic)
    stagings: list[Staging] = field(default_factory=list)
    streams: dict[WorkerLink, Stream] = field(default_factory=dict)
    collective: Collective | None = None

    def on(self, *routes: Route) -> list[Session]:
        return [session for session, route in self.behind.items() if route in routes]


class Delivery:
    """A failed attempt drops whoever is at fault, and the rest go on from what they have.

    Args:
        previous: The base for deltas.

    Attributes:
        changed: The tensors that differ from the previous version's, if that is known.
        changed_share: The same as a share of the values.
        ordered: Whether any engine was told to commit, so that the version's number is spent.
    """

    def __init__(self, fleet: Fleet, version: Version, previous: Version | None) -> None:
        self._fleet, self._version, self._routing = fleet, version, fleet.options.routing
        base = previous.weights if previous else None
        comparable = base and base.partition is version.weights.partition and self._routing.deltas
        self._base = base if comparable or base is version.weights else None
        self._previous = previous
        self._sealed = self._shared = self.ordered = False
        self._down_since: dict[Session, float] = {}
        self._sent: list[int] = []
        self._mapped: dict[Snapshots, int] = {}
        self.changed: list[str] | None = None
        self.changed_share: float | None = None
        self.committed: list[Session] = []
        self.stall_seconds = 0.0
        self.bytes_relayed = 0

    @property
    def bytes_sent(self) -> int:
        return sum(self._sent) + sum(self._mapped.values())

    def run(self, sessions: list[Session], blocking: bool = False) -> None:
        """``blocking`` says that every rank waits for it."""
        routes = choose_routes(self._fleet, sessions, self._version.weights, blocking)
        self._shared = len(sessions) > 1
        self._adopt(list(routes))
        history: dict[Session, list[Verdict]] = collections.defaultdict(list)
        try:
            while pending := [s for s in self._fleet.sessions if s in routes and s not in self.committed]:
                behind = {s: routes[s] for s in pending if not s.holds(self._version.weights.id)}
                self._judge(self._attempt(_DeliveryAttempt(pending, behind)), routes, history)
        finally:
            if self._shared:  # Pools stop using the engines that were left behind.
                at_once(Session.end_sync, [session for session in self.committed if session.error is None])
        self._seal()  # Without any engine too: it becomes the version that late joiners get.

    def _attempt(self, attempt: _DeliveryAttempt) -> dict[Session, BaseException]:
        try:
            self._stage(attempt)
            self._seal()
            return self._commit(attempt)
        finally:
            for staging in attempt.stagings:
                for received in staging.finish():
                    self._sent.append(received.from_owners)
                    self.bytes_relayed += received.from_relays

    def _stage(self, attempt: _DeliveryAttempt) -> None:
        """Step three. Hosts go on fetching after this has returned, and ranks may still be copying."""
        version, staged = self._version, attempt.on(Route.MAP, Route.DEVICE, Route.PULL)
        attempt.stagings.append(Staging(self._fleet, attempt.number, version.weights, self._base, staged))
        if version.adapter is not None:
            attempt.stagings.append(
                Staging(self._fleet, attempt.number, version.adapter, None, attempt.sessions)
            )
        for staging in attempt.stagings:
            staging.start()

    def _seal(self) -> None:
        """Step four. No engine changes before this."""
        if not self._sealed:
            self.changed, self._sealed = self._version.seal(self._base, self._fleet.must_equal), True
            if self._previous is not self._version:
                self.changed_share = self._version.changed_share(self._previous)

    def _commit(self, attempt: _DeliveryAttempt) -> dict[Session, BaseException]:
        """Step five. Each engine commits as soon as it is ready, whatever the others do."""
        weights = self._version.weights
        if streamed := {s: self._lacked_by(s) for s in attempt.on(Route.STREAM)}:
            attempt.streams |= streams.pulled(self._fleet, attempt.number, weights, streamed)
        if members := {s: self._lacked_by(s) for s in attempt.on(Route.BROADCAST)}:
            attempt.collective = Collective(self._fleet, attempt.number, weights, members)
            attempt.streams |= attempt.collective.start()
        commits = at_once(functools.partial(self._commit_when_ready, attempt), attempt.sessions)
        if attempt.collective is not None:
            self._sent.append(attempt.collective.finish())
        return {
            session: session.error or error
            for session, done in commits.items()
            if (error := done.exception())
        }

    def _lacked_by(self, session: Session) -> list[str] | None:
        """The tensors that an engine lacks; None for all."""
        return self.changed if self._base and session.holds(self._base.id) else None

    def _to_patch(self, session: Session, route: Route | None) -> list[str] | None:
        """A load from the same GPU is as quick as a patch."""
        is_sparse = self.changed_share is not None and self.changed_share <= _MOST_TO_PATCH
        return self._lacked_by(session) if is_sparse and route in (Route.MAP, Route.PULL) else None

    def _commit_when_ready(self, attempt: _DeliveryAttempt, session: Session) -> None:
        collective = attempt.collective if attempt.behind.get(session) is Route.BROADCAST else None
        release_others = collective.abort if collective else lambda: None
        try:
            for staging in attempt.stagings:
                staging.share(session, self._to_patch(session, attempt.behind.get(session)))
            if collective is not None:
                session.wait([collective.joined])
            self._version.note("stage", attempt.began)
            self._order_commit(session, attempt.streams, release_others)
        except BaseException:
            release_others()
            raise

    def _order_commit(
        self, session: Session, stream_of: dict[WorkerLink, Stream], on_failure: Callable[[], None]
    ) -> None:
        version, began = self._version, time.monotonic()
        state = ServingState(version.number, version.adapter is not None, max_age=self._fleet.options.max_age)
        changed = self._lacked_by(session)
        base = self._base.id if self._base and changed is not None else None
        adapter = version.adapter.id if version.adapter else None
        orders = [
            Commit(state, version.weights.id, adapter, base, changed, stream_of.get(w))
            for w in session.workers
        ]
        self._count_mapped(session.workers[0], changed)
        self.ordered = True
        stall, answers = session.commit(orders, self._fleet.options.in_flight, self._shared, on_failure)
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

    def _count_mapped(self, worker: WorkerLink, changed: list[str] | None) -> None:
        for snapshots, names in ((self._version.weights, changed), (self._version.adapter, None)):
            if snapshots and snapshots.is_mapped_by(worker) and worker.loaded != snapshots.id:
                spans = snapshots.partition.layout.spans
                size = sum(spans[name].spec.nbytes for name in (spans if names is None else names))
                self._mapped[snapshots] = max(size, self._mapped.get(snapshots, 0))

    def _judge(
        self,
        failures: dict[Session, BaseException],
        routes: dict[Session, Route],
        history: dict[Session, list[Verdict]],
    ) -> None:
        """Carry out the verdicts, and set the routes for the next attempt."""
        may_stream = [s for s in failures if routes[s] is Route.PULL and self._routing.may_stream]
        for session, verdict in after_failure(failures, history, may_stream).items():
            history[session].append(verdict)
            if verdict is Verdict.DROP:
                self._fleet.fail(session, failures[session])
            elif verdict is Verdict.RELOAD:
                self._fleet.each([session], Session.force_full_reload)
            elif verdict is Verdict.STREAM:
                logger.warning(
                    "%s pauses for the transfer. %s", self._fleet.name(session.engine), failures[session]
                )
                routes[session] = Route.STREAM
            if routes[session] is Route.BROADCAST:  # The others may be generating again by now.
                routes[session] = self._routing.far

    def _adopt(self, sessions: list[Session]) -> None:
        """Under an adapter, fresh engines whose checkpoint is the trainer's base model need not be sent that."""
        fresh = [s for s in sessions if s.state == ServingState() and s.workers[0].loaded is None]
        if self._version.adapter is None or not fresh:
            return
        self._seal()
        weights = self._version.weights
        sums = weights.checksums()

        def adopt(session: Session) -> None:
            for worker in session.workers:
                worker.set_layout("weights", weights.partition, fetches=False)
            for worker, adopted in zip(session.workers, session.ask(Adopt(weights.id, sums)), strict=True):
                worker.loaded = weights.id if adopted else None

        self._fleet.each(fresh, adopt)
