"""The parameter server's process: to the trainer it is an engine, and to the engines a trainer with one rank."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import torch

from ..engines.attached import engine_at
from ..engines.base import Engine
from ..errors import EngineError, SyncError
from ..net import rpc
from ..net.rpc import Caller
from ..net.threads import background
from ..protocol.parameter_server import (
    CloseVersion,
    DeliverLatest,
    OpenedVersion,
    OpenVersion,
    ReadTensor,
    TakeNotices,
)
from ..protocol.state import ServingState
from ..protocol.workers import Agree, Agreement, Commit, ModelInfo
from ..trainer.owner import Owner
from ..wire.chunks import Partition, Portion, holding_all
from ..wire.layout import Manifest
from ..wire.plan import LoadPlan
from ..wire.snapshot import new_id
from ..worker.endpoint import Endpoint
from ..worker.receiver import Receiver, StagedWeights
from . import agreement
from .fleet import Fleet
from .options import Options
from .peers import Listeners
from .publisher import Publisher
from .rank_links import Rank
from .report import SyncReport
from .versions import Contract, Snapshots, Version


class WeightServer(Endpoint):
    """A commit only copies the weights aside and hands them to a publisher, so the trainer never waits for an engine.

    The subscribers share one publisher. Each engine that pulls has its own, and so waits for no other.
    """

    def __init__(self, options: Options) -> None:
        super().__init__(torch.device("cpu"))
        self._options = options
        self._owner = Owner(options.timeout)
        self._ranks = [Rank(0, self._owner)]
        self._division: tuple[Partition, Portion] | None = None
        self._latest: Version | None = None
        self._subscribers = self._new_publisher()
        self._pullers: dict[Engine, Publisher] = {}
        self._in_use: dict[str, Version] = {}  # By those who pull or read.
        self._deliveries: collections.deque[tuple[int, Future[SyncReport]]] = collections.deque()
        self._lock = threading.Lock()

    def _new_publisher(self) -> Publisher:
        return Publisher(Fleet([], self._options, Listeners(self._options, self._owner)))

    # Toward the trainer

    def introduce(self) -> tuple[int, str, ModelInfo]:
        return 0, "", ModelInfo()

    def agree(self, request: Agree) -> Agreement:
        """Weights that no engine would take must not replace the latest good ones."""
        plan = LoadPlan.whole(request.manifest)
        if problem := self._problem_with(request.manifest):
            plan.problems.append(problem.rstrip("."))
        else:
            self._manifest = request.manifest
        return Agreement(plan)

    def _problem_with(self, manifest: Manifest) -> str | None:
        """Only new names or shapes wait for an engine's word. Each engine has deadlines of its own."""
        if self._latest is not None and self._latest.contract.manifest == manifest:
            return None
        asking = [
            background(_refusals, each, manifest) for each in (self._subscribers, *self._pullers.values())
        ]
        refusals: list[str] = []
        for answer in concurrent.futures.as_completed(asking):
            if (more := answer.result()) is None:
                return None
            refusals += more
        if refusals:
            return f"has no engine that would take these weights: {refusals[0]}"
        if silent := next(iter(self._subscribers.fleet.failed.values()), None):
            return f"has no subscriber that answers, and so cannot check these weights: {silent}"
        return None

    def commit(self, receiver: Receiver, order: Commit, before: ServingState) -> None:
        assert order.weights is not None
        staged = receiver.staged("weights", order.weights)
        contract = Contract("merged", self._manifest, staged.layout, None)
        version = Version(contract, self._copy_of(staged), number=order.state.version)
        version.captured.set_result(None)
        self._deliveries.append((version.number, self._subscribers.deliver(version)))
        with self._lock:
            self._latest = version
        self.state = order.state

    def _copy_of(self, staged: StagedWeights) -> Snapshots:
        layout, size = staged.layout, self._options.chunk_bytes
        if self._division is None or self._division[0].layout != layout:
            everything = holding_all(layout.specs)
            self._division = Partition.of(layout, [everything], size), Portion(layout, everything, size)
        partition, portion = self._division
        with self._lock:
            held = [version.weights.id for version in (self._latest, *self._in_use.values()) if version]
            snapshot = self._owner.allocate("weights", new_id(), portion, held + self._subscribers.in_use())
        with snapshot.writing():
            snapshot.segment.data.copy_(staged.segment.data)
            staged.check()
        return Snapshots("weights", snapshot.id, partition, self._ranks, [snapshot.segment.address])

    def take_notices(self, request: TakeNotices, caller: Caller) -> list[str]:
        if request.finish:
            caller.run(self._subscribers.drain)
        notices = []
        with self._lock:
            while self._deliveries and self._deliveries[0][1].done():
                number, delivery = self._deliveries.popleft()
                if error := delivery.exception():
                    notices.append(f"Version {number} did not reach the subscribers: {error}")
                elif (report := delivery.result()).version == number:  # Otherwise it was skipped.
                    notices += [f"Version {number} did not reach {error}" for error in report.failed.values()]
        return notices

    # Toward the engines

    def deliver_latest(self, engine: Engine, subscribe: bool) -> int:
        if subscribe or engine in self._subscribers.fleet.engines:
            if puller := self._pullers.pop(engine, None):
                with puller.idle():
                    puller.close()
            with self._subscribers.idle():
                return _bring_up_to(self._subscribers.current, engine, self._subscribers)
        with self._lock:
            publisher = self._pullers[engine] = self._pullers.get(engine) or self._new_publisher()
        with publisher.idle():
            key, version = self._hold_latest()
            try:
                return _bring_up_to(version, engine, publisher)
            finally:
                self.close_version(key)

    def _hold_latest(self) -> tuple[str, Version | None]:
        with self._lock:
            key, version = secrets.token_hex(8), self._latest
            if version is not None:
                self._in_use[key] = version
        return key, version

    def open_version(self) -> OpenedVersion:
        key, version = self._hold_latest()
        if version is None:
            raise SyncError("The parameter server has no weights yet. Publish some first.")
        return OpenedVersion(key, version.contract.manifest)

    def read_tensor(self, reader: str, name: str) -> torch.Tensor:
        version = self._in_use[reader]
        data = self._owner.snapshot(version.weights.id).segment.data
        return version.contract.layout.tensor(data, version.contract.manifest.by_name()[name].name)

    def close_version(self, reader: str) -> None:
        with self._lock:
            self._in_use.pop(reader, None)


def _refusals(publisher: Publisher, manifest: Manifest) -> list[str] | None:
    """Why its engines that answer cannot take such weights. None as soon as one can."""
    refusals: list[str] = []
    with publisher.idle() as fleet:
        fleet.connect()
        for session in fleet.sessions:
            refusals += agreement.refusals(fleet, [session], manifest, None).values()
            if session.agreed:
                return None
    return refusals


def _bring_up_to(version: Version | None, engine: Engine, publisher: Publisher) -> int:
    """Unless it serves that version already. Returns its number."""
    fleet, number = publisher.fleet, version.number if version else 0
    has_it = version and any(
        s.error is None and s.holds(version.weights.id) for s in fleet.sessions_of(engine)
    )
    wanted = ServingState(number, max_age=fleet.options.max_age)
    if not has_it or engine.status(fleet.options.timeout).state != wanted:
        with fleet.taking_on(engine):
            if not publisher.catch_up(engine, version):
                raise EngineError(f"{engine!r} is at version {engine.version}, past the server's {number}.")
    return number


@contextlib.contextmanager
def run_server(host: str, options: Options) -> Iterator[str]:
    """The body of a parameter server's process."""
    server = WeightServer(options)
    handlers: rpc.Handlers = {
        **server.handlers(),
        TakeNotices: server.take_notices,
        DeliverLatest: lambda request, caller: caller.run(
            server.deliver_latest, engine_at(request.engine), request.subscribe
        ),
        OpenVersion: lambda *_: server.open_version(),
        ReadTensor: lambda request, _: server.read_tensor(request.reader, request.name),
        CloseVersion: lambda request, _: server.close_version(request.reader),
    }
    with contextlib.closing(rpc.serve(handlers, host, limit=1 << 62)) as listener:
        yield str(listener.address)
