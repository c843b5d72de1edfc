"""The parameter server's process: a host that needs everything, and then owns everything."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import secrets
import threading
from collections.abc import Iterator

import torch

from ..engines.attached import engine_at
from ..engines.base import Engine
from ..errors import EngineError, SyncError
from ..net import rpc
from ..net.rpc import Caller
from ..net.threads import background, spawn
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
from ..wire.chunks import Partition, Portion, whole_claim
from ..wire.layout import Manifest
from ..wire.plan import LoadPlan
from ..wire.snapshot import new_id
from ..worker.endpoint import Endpoint
from ..worker.receiver import Receiver
from . import agreement
from .delivery import Delivery
from .fleet import Fleet
from .options import Options
from .peers import Listeners
from .rank_links import Rank
from .versions import Contract, Snapshots, Version


class _Outlet:
    """A fleet that is brought to the latest version on request. It holds on to what it last delivered."""

    def __init__(self, owner: Owner, options: Options) -> None:
        self.fleet, self._options = Fleet([], options, Listeners(options, owner)), options
        self.lock = threading.Lock()
        self.delivered: Version | None = None
        self.delivering: Version | None = None

    def deliver(self) -> None:
        fleet, version = self.fleet, self.delivering
        assert version is not None
        fleet.connect()
        for session in fleet.sessions:
            if session.state.version > version.number:
                fleet.fail(
                    session, EngineError(f"it is at version {session.state.version}, past the server's")
                )
        behind = [s for s in fleet.sessions if not s.holds(version.weights.id)]
        fleet.each(behind, lambda session: agreement.admit(fleet, [session], version))
        Delivery(fleet, version, self.delivered).run(behind)
        self.delivered = version

    def refusals(self, manifest: Manifest) -> list[str | None]:
        """For each engine that answers, why it cannot take such weights; None if it can."""
        with self.lock:
            self.fleet.connect()
            found: list[str | None] = []
            for session in self.fleet.sessions:
                refused = agreement.refusals(self.fleet, [session], manifest, None)
                found += [None] if session.agreed else [refusal.rstrip(".") for refusal in refused.values()]
                if None in found:
                    break
            return found


class WeightServer(Endpoint):
    """A commit only copies the weights aside, so the trainer never waits for an engine."""

    def __init__(self, options: Options) -> None:
        super().__init__(torch.device("cpu"))
        self._options = options
        self._owner = Owner(options.timeout)
        self._ranks = [Rank(0, self._owner)]
        self._division: tuple[Partition, Portion] | None = None
        self._latest: Version | None = None
        self._subscribers = _Outlet(self._owner, options)
        self._pullers: dict[Engine, _Outlet] = {}
        self._readers: dict[str, Version] = {}
        self._news = threading.Event()
        self._distributed: Version | None = None
        self._notices: collections.deque[str] = collections.deque(maxlen=64)
        self._lock = threading.Lock()
        self.closed = False

    def introduce(self) -> tuple[int, str, ModelInfo]:
        return 0, "", ModelInfo()

    def agree(self, request: Agree) -> Agreement:
        """Weights that no engine would take must not replace the latest good ones."""
        manifest = request.manifest
        plan = LoadPlan.whole(manifest)
        if problem := self._problem_with(manifest):
            plan.problems.append(problem)
        else:
            self._manifest = manifest
        return Agreement(plan)

    def _problem_with(self, manifest: Manifest) -> str | None:
        """Only new names or shapes wait for an engine's word. Each engine has deadlines of its own."""
        if self._latest is not None and self._latest.contract.manifest == manifest:
            return None
        asking = [background(o.refusals, manifest) for o in (self._subscribers, *self._pullers.values())]
        refusals: list[str | None] = []
        for answer in concurrent.futures.as_completed(asking):
            if None in (refusals := refusals + answer.result()):
                return None
        if refusals:
            return f"has no engine that would take these weights: {refusals[0]}"
        if silent := next(iter(self._subscribers.fleet.failed.values()), None):
            return f"has no subscriber that answers, and so cannot check these weights: {str(silent).rstrip('.')}"
        return None

    def commit(self, session: Receiver, order: Commit, before: ServingState) -> None:
        assert order.weights is not None
        shadow = session.staged("weights", order.weights)
        layout, size = shadow.layout, self._options.chunk_bytes
        if self._division is None or self._division[0].layout != layout:
            claims = whole_claim(layout.specs)
            self._division = Partition.of(layout, [claims], size), Portion(layout, claims, size)
        with self._lock:
            outlets = [self._subscribers, *self._pullers.values()]
            held = [
                self._latest,
                *self._readers.values(),
                *(v for o in outlets for v in (o.delivered, o.delivering)),
            ]
            keep = [version.weights.id for version in held if version]
            snapshot = self._owner.allocate("weights", new_id(), self._division[1], keep)
        with snapshot.writing():
            snapshot.segment.data.copy_(shadow.segment.data)
            shadow.check()
        weights = Snapshots(
            "weights", snapshot.id, self._division[0], self._ranks, [snapshot.segment.address]
        )
        contract = Contract("merged", self._manifest, layout, None)
        version = Version(contract, weights, number=order.state.version)
        version.captured.set_result(None)
        with self._lock:
            self._latest = version
        self.state = order.state
        self._news.set()

    def _bring(self, outlet: _Outlet) -> int:
        with self._lock:
            outlet.delivering = version = self._latest
        if version is None:
            outlet.fleet.connect()
            return 0
        try:
            outlet.deliver()
        finally:
            outlet.delivering = None
            if outlet is not self._subscribers:
                outlet.delivered = None  # Pullers would pin one old version each.
        return version.number

    def distribute(self) -> None:
        while not self.closed:
            if self._news.wait(0.2):
                self._news.clear()
                self._distribute()

    def _distribute(self) -> None:
        outlet = self._subscribers
        with outlet.lock:
            if (version := self._latest) is None or version is self._distributed:
                return
            try:
                number = self._bring(outlet)
                self._notices += [f"Version {number} did not reach {e}" for e in outlet.fleet.failed.values()]
            except Exception as error:
                self._notices.append(f"Version {version.number} did not reach the subscribers: {error}")
            self._distributed = version

    def notices(self, request: TakeNotices, caller: Caller) -> list[str]:
        if request.finish:
            caller.run(self._distribute)
        return [self._notices.popleft() for _ in range(len(self._notices))]

    def bring(self, request: DeliverLatest, caller: Caller) -> int:
        handle = engine_at(request.engine)

        def work() -> int:
            outlet = self._subscribers
            if not request.subscribe and handle not in outlet.fleet.engines:
                with self._lock:
                    outlet = self._pullers.get(handle) or _Outlet(self._owner, self._options)
                    self._pullers[handle] = outlet
            elif puller := self._pullers.pop(handle, None):
                with puller.lock:
                    puller.fleet.close()
            with outlet.lock:
                if not (known := handle in outlet.fleet.engines):
                    outlet.fleet.engines.append(handle)
                try:
                    number = self._bring(outlet)
                    if handle in outlet.fleet.failed:
                        raise outlet.fleet.failed[handle]
                except Exception:
                    if not known:
                        outlet.fleet.remove(handle)
                    raise
                return number

        return caller.run(work)

    def open(self, request: OpenVersion, _: Caller) -> OpenedVersion:
        with self._lock:
            if self._latest is None:
                raise SyncError("The parameter server has no weights yet. Publish some first.")
            key = secrets.token_hex(8)
            self._readers[key] = self._latest
            return OpenedVersion(key, self._latest.contract.manifest)

    def read(self, request: ReadTensor, _: Caller) -> torch.Tensor:
        version = self._readers[request.reader]
        data = self._owner.snapshot(version.weights.id).segment.data
        return version.contract.layout.tensor(data, version.contract.manifest.by_name()[request.name].name)

    def done(self, request: CloseVersion, _: Caller) -> None:
        self._readers.pop(request.reader, None)


@contextlib.contextmanager
def run_server(host: str, options: Options) -> Iterator[str]:
    """The body of a parameter server's process."""
    server = WeightServer(options)

    handlers: rpc.Handlers = {
        **server.handlers(),
        DeliverLatest: server.bring,
        TakeNotices: server.notices,
        OpenVersion: server.open,
        ReadTensor: server.read,
        CloseVersion: server.done,
    }
    listener = rpc.serve(handlers, host, limit=1 << 62)
    spawn(server.distribute, name="distributor")
    try:
        yield str(listener.address)
    finally:
        server.closed = True
        listener.close()
