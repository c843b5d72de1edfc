"""The parameter server's process: to the trainer it is an engine, and to the engines a trainer with one rank."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future

import torch

from ..engines.attached import engine_at
from ..engines.base import Engine
from ..errors import EngineError, SyncError, WeightsError
from ..net import rpc
from ..net.threads import background, run_into
from ..protocol.parameter_server import (
    AboutModel,
    Announce,
    CloseVersion,
    DeliverLatest,
    Flush,
    OpenedVersion,
    OpenVersion,
    ReadTensor,
    TakeNotices,
)
from ..protocol.state import ServingState
from ..protocol.workers import Agree, Agreement, Commit, ModelInfo
from ..trainer.owner import Owner
from ..wire.chunks import Partition, Portion, holding_all
from ..wire.layout import Layout, Manifest, Spec
from ..wire.plan import LoadPlan
from ..wire.snapshot import Snapshot, new_id
from ..worker.endpoint import Endpoint
from ..worker.receiver import Receiver
from . import agreement
from .fleet import Fleet
from .options import Options
from .peers import Listeners
from .publisher import Publisher
from .rank_links import Rank
from .report import SyncReport
from .session import Session
from .versions import Contract, Snapshots, Version

_MOST_NOTICES = 1000


class WeightServer(Endpoint):
    """A commit only copies the weights aside and hands them to a publisher, so the trainer never waits for an engine.

    The subscribers share one publisher. Each engine that pulls has its own, and so waits for no other.

    Args:
        dtype: What wider values are rounded to, if anything.
    """

    def __init__(self, options: Options, dtype: torch.dtype | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self._options, self._dtype = options, dtype
        self._owner = Owner(options.timeout)
        self._ranks = [Rank(0, self._owner)]
        self._division: tuple[Partition, Portion] | None = None
        self._announced = Announce(AboutModel(), [])
        self._accepted: tuple[Manifest, LoadPlan] | None = None
        self._latest: Version | None = None
        self._subscribers = self._new_publisher()
        self._pullers: dict[Engine, Publisher] = {}
        self._in_use: dict[str, Version] = {}  # By those who pull or read.
        self._readers: dict[str, Mapping[str, torch.Tensor]] = {}
        self._notices: collections.deque[str] = collections.deque(maxlen=_MOST_NOTICES)
        self._delivering: Future[None] | None = None
        self._lock = threading.Lock()

    def handlers(self) -> rpc.Handlers:
        return {
            **super().handlers(),
            Announce: lambda request, caller: caller.run(self.announce, request),
            Flush: lambda _, caller: caller.run(self.flush),
            TakeNotices: lambda *_: self.take_notices(),
            DeliverLatest: lambda request, caller: caller.run(
                self.deliver_latest, engine_at(request.engine), request.subscribe
            ),
            OpenVersion: lambda request, caller: caller.run(self.open_version, request.version),
            ReadTensor: lambda request, _: self._readers[request.reader][request.name],
            CloseVersion: lambda request, _: self.close_version(request.reader),
        }

    def close(self) -> None:
        """Its process ends after this."""

    def _new_publisher(self) -> Publisher:
        return Publisher(Fleet([], self._options, Listeners(self._options, self._owner)))

    # Toward the trainer

    def introduce(self) -> tuple[int, str, ModelInfo]:
        return 0, "", ModelInfo()

    def announce(self, request: Announce) -> None:
        self._announced = request

    def agree(self, request: Agree) -> Agreement:
        """Weights that no engine would take must not replace the latest good ones."""
        manifest = request.manifest
        if self._accepted is None or self._accepted[0] != manifest:
            try:
                taker = self._engine_that_takes(manifest)
            except WeightsError as problem:
                return Agreement(LoadPlan({}, problems=[str(problem).rstrip(".")]))
            kept = Manifest(
                tuple(spec._replace(dtype=self._dtype_for(spec, taker)) for spec in manifest.specs)
            )
            self._accepted = manifest, LoadPlan.whole(kept)
        return Agreement(self._accepted[1])

    def _dtype_for(self, spec: Spec, taker: Session | None) -> torch.dtype:
        stays = not spec.dtype.is_floating_point or any(
            part in spec.name for part in self._announced.unrounded
        )
        return spec.dtype if stays or self._dtype is None else self._dtype

    def _engine_that_takes(self, manifest: Manifest) -> Session | None:
        """Only new names or shapes wait for an engine's word. Each engine has deadlines of its own."""
        asking = [background(_ask, each, manifest) for each in (self._subscribers, *self._pullers.values())]
        refusals: list[str] = []
        for answer in concurrent.futures.as_completed(asking):
            if isinstance(found := answer.result(), Session):
                return found
            refusals += found
        if refusals:
            raise WeightsError(f"has no engine that would take these weights: {refusals[0]}")
        if silent := next(iter(self._subscribers.fleet.failed.values()), None):
            raise WeightsError(f"has no subscriber that answers, and so cannot check these weights: {silent}")
        return None

    def commit(self, receiver: Receiver, order: Commit, before: ServingState) -> None:
        assert order.weights is not None and self._accepted is not None
        staged = receiver.staged("weights", order.weights)
        snapshot = self._allocate(staged.layout)
        with snapshot.writing():
            snapshot.segment.data.copy_(staged.segment.data)
            staged.check()
        self._publish(order.state.version, Manifest(staged.layout.specs, self._accepted[0].ties), snapshot)

    def _allocate(self, layout: Layout) -> Snapshot:
        size = self._options.chunk_bytes
        if self._division is None or self._division[0].layout != layout:
            everything = holding_all(layout.specs)
            self._division = Partition.of(layout, [everything], size), Portion(layout, everything, size)
        with self._lock:
            return self._owner.allocate("weights", new_id(), self._division[1], self._needed())

    def _needed(self) -> list[int]:
        held = [version.weights.id for version in (self._latest, *self._in_use.values()) if version]
        return held + self._subscribers.in_use()

    def _publish(self, number: int, manifest: Manifest, snapshot: Snapshot) -> None:
        """Make the snapshot that was last allocated the latest version."""
        assert self._division is not None
        partition = self._division[0]
        weights = Snapshots("weights", snapshot.id, partition, self._ranks, [snapshot.segment.address])
        version = Version(Contract("merged", manifest, partition.layout, None), weights, number=number)
        version.captured.set_result(None)
        delivery, noted = self._subscribers.deliver(version), Future[None]()
        delivery.add_done_callback(lambda done: run_into(noted, self._note, number, done))
        with self._lock:
            self._latest, self._delivering = version, noted
        self.state = ServingState(number)

    def _note(self, number: int, delivery: Future[SyncReport]) -> None:
        if error := delivery.exception():
            self._notices.append(f"Version {number} did not reach the subscribers: {error}")
        elif (report := delivery.result()).version == number:  # Otherwise it was skipped.
            self._notices.extend(
                f"Version {number} did not reach {error}" for error in report.failed.values()
            )

    def flush(self) -> None:
        if self._delivering is not None:
            self._delivering.result()

    def take_notices(self) -> list[str]:
        with self._lock:
            return [self._notices.popleft() for _ in range(len(self._notices))]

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

    def open_version(self, number: int | None) -> OpenedVersion:
        key, version = self._hold_latest()
        if version is not None and number in (None, version.number):
            manifest, segment = version.contract.manifest, self._owner.snapshot(version.weights.id).segment
            tensors: Mapping[str, torch.Tensor] = segment.views(version.contract.layout)
        else:
            self.close_version(key)
            manifest, tensors = self._other_version(number)
        self._readers[key] = {name: tensors[spec.name] for name, spec in manifest.by_name().items()}
        return OpenedVersion(key, manifest)

    def _other_version(self, number: int | None) -> tuple[Manifest, Mapping[str, torch.Tensor]]:
        if self._latest is None:
            raise SyncError("The parameter server has no weights yet. Publish some first.")
        raise SyncError(
            f"The parameter server has only version {self._latest.number}, not {number}. With store=, it keeps all."
        )

    def close_version(self, reader: str) -> None:
        with self._lock:
            self._in_use.pop(reader, None)
            self._readers.pop(reader, None)


def _ask(publisher: Publisher, manifest: Manifest) -> Session | list[str]:
    """The first of its engines that can take such weights; or why those that answer cannot."""
    refusals: list[str] = []
    with publisher.idle() as fleet:
        fleet.connect()
        for session in fleet.sessions:
            refusals += agreement.refusals(fleet, [session], manifest, None).values()
            if session.agreed:
                return session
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
def run_server(host: str, make: Callable[[], WeightServer]) -> Iterator[str]:
    """The body of a parameter server's process."""
    with (
        contextlib.closing(make()) as server,
        contextlib.closing(rpc.serve(server.handlers(), host, limit=1 << 62)) as listener,
    ):
        yield str(listener.address)
