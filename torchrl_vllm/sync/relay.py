"""The parameter server's process: an engine to the trainer, and a trainer to the engines."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ..engines.attached import engine_from_json
from ..engines.base import Engine
from ..errors import EngineError, SyncError, WeightsError
from ..net import rpc
from ..net.threads import background, spawn
from ..wire.attendant import Attendant
from ..wire.label import Label
from ..wire.layout import Manifest
from ..wire.link import Message
from ..wire.plan import LoadPlan, Use
from ..wire.receiver import Receiver
from ..wire.snapshot import SnapshotPool
from . import agreement
from .delivery import Delivery, Release
from .fleet import Fleet
from .report import Options

_CHECK_SECONDS = 5.0


class _Outlet:
    """A fleet that is brought to the latest version on request. It holds on to what it last delivered."""

    def __init__(self, engines: list[Engine], options: Options) -> None:
        self.fleet, self._options = Fleet(engines, options), options
        self.lock = threading.Lock()
        self.delivered: Release | None = None
        self.delivering: Release | None = None

    def deliver(self) -> None:
        fleet, release = self.fleet, self.delivering
        assert release is not None
        fleet.connect()
        for session in fleet.sessions:
            if session.label.version > release.version:
                fleet.fail(
                    session, EngineError(f"it is at version {session.label.version}, past the server's")
                )
        behind = [s for s in fleet.sessions if s.peers[0].loaded != release.weights.id]
        fleet.each(behind, lambda session: agreement.admit(fleet, [session], release.terms))
        Delivery(fleet, release, self.delivered, self._options).run(behind)
        self.delivered = release

    def refusals(self, manifest: Manifest) -> list[str | None]:
        """For each engine that answers, why it cannot take such weights; None if it can."""
        with self.lock:
            found: list[str | None] = []
            for session in self.fleet.sessions:
                try:
                    agreement.check(self.fleet, [session], manifest, None)
                    found += [None] if session.agreed else []
                except WeightsError as error:
                    found.append(str(error).removesuffix(". No engine was changed."))
            return found


class Relay(Attendant):
    """A commit only copies the weights aside, so the trainer never waits for an engine."""

    def __init__(self, options: Options) -> None:
        super().__init__(torch.device("cpu"))
        self.label = "0"
        self._options = options
        self._pool = SnapshotPool()
        self._latest: Release | None = None
        self._subscribers = _Outlet([], options)
        self._pullers: dict[Engine, _Outlet] = {}
        self._readers: dict[str, Release] = {}
        self._news = threading.Event()
        self._distributed: Release | None = None
        self._notices: collections.deque[str] = collections.deque(maxlen=64)
        self._lock = threading.Lock()
        self.closed = False

    def hello(self) -> Message:
        model: Message = {"config": "", "quantization": None, "max_lora_rank": 0}
        model |= {"checkpoint_quantization": "", "sleeps": False}
        return {"rank": 0, "gpu": None, "vllm": None, "model": model}

    def op_agree(self, session: Receiver, message: Message) -> Message:
        """Weights that no engine would take must not replace the latest good ones."""
        manifest = Manifest.from_json(message["manifest"])
        asking = [background(o.refusals, manifest) for o in (self._subscribers, *self._pullers.values())]
        # A slow engine holds nobody up for long, unless a good version is at stake. A late refusal is a notice.
        at_stake = self._latest is not None and self._latest.terms.manifest != manifest
        seconds = self._options.timeout / 2
        done, late = concurrent.futures.wait(asking, seconds if at_stake else min(_CHECK_SECONDS, seconds))
        refusals = [refusal for future in done for refusal in future.result()]
        plan = LoadPlan({s.name: Use(s.box, str(s.dtype), (s.name,)) for s in manifest.specs})
        if refusals and all(refusals) and not late:
            plan.problems.append(f"has no engine that would take these weights: {refusals[0]}")
        else:
            self._manifest = manifest
        return {"plan": dataclasses.asdict(plan), "adapter_problem": None}

    def op_commit(self, session: Receiver, order: Message) -> None:
        shadow = session.shadow("weights", order["weights"])
        with self._lock:
            outlets = [self._subscribers, *self._pullers.values()]
            held = [
                self._latest,
                *self._readers.values(),
                *(r for o in outlets for r in (o.delivered, o.delivering)),
            ]
            snapshot = self._pool.take(shadow.layout, [release.weights for release in held if release])
        with snapshot.writing():
            snapshot.segment.data.copy_(shadow.segment.data)
            shadow.check()
        terms = agreement.Terms("merged", self._manifest, shadow.layout, None)
        with self._lock:
            self._latest = Release(terms, snapshot, None, None, Label.parse(order["label"]).version)
        self.label = order["label"]
        self._news.set()

    def _bring(self, outlet: _Outlet) -> int:
        with self._lock:
            outlet.delivering = release = self._latest
        if release is None:
            outlet.fleet.connect()
            return 0
        try:
            outlet.deliver()
        finally:
            outlet.delivering = None
            if outlet is not self._subscribers:
                outlet.delivered = None  # Pullers would pin one old version each.
        return release.version

    def distribute(self) -> None:
        while not self.closed:
            if self._news.wait(0.2):
                self._news.clear()
                self._distribute()

    def _distribute(self) -> None:
        outlet = self._subscribers
        with outlet.lock:
            if (release := self._latest) is None or release is self._distributed:
                return
            try:
                version = self._bring(outlet)
                self._notices += [
                    f"Version {version} did not reach {e}" for e in outlet.fleet.failed.values()
                ]
            except Exception as error:
                self._notices.append(f"Version {release.version} did not reach the subscribers: {error}")
            self._distributed = release

    def notices(self, finish: bool) -> list[str]:
        """What went wrong since the last call. With ``finish``, the latest version is delivered first."""
        if finish:
            rpc.pulsing(self._distribute)
        return [self._notices.popleft() for _ in range(len(self._notices))]

    def bring(self, engine: Message, subscribe: bool) -> int:
        """Give one engine the latest version now, and every later one too if it subscribes."""
        handle = engine_from_json(engine)

        def work() -> int:
            outlet = self._subscribers
            if not subscribe and handle not in outlet.fleet.engines:
                with self._lock:
                    outlet = self._pullers.get(handle) or _Outlet([], self._options)
                    self._pullers[handle] = outlet
            elif puller := self._pullers.pop(handle, None):
                with puller.lock:
                    puller.fleet.close()
            with outlet.lock:
                if not (known := handle in outlet.fleet.engines):
                    outlet.fleet.engines.append(handle)
                try:
                    version = self._bring(outlet)
                    if handle in outlet.fleet.failed:
                        raise outlet.fleet.failed[handle]
                except Exception:
                    if not known:
                        outlet.fleet.remove(handle)
                    raise
                return version

        return rpc.patiently(background(work))

    def open(self, reader: str | None = None) -> Message:
        """The latest version's tensors. It stays readable for this reader until it opens another."""
        with self._lock:
            if self._latest is None:
                raise SyncError("The parameter server has no weights yet. Publish some first.")
            key = reader or secrets.token_hex(8)
            self._readers[key] = self._latest
            return {"reader": key, "manifest": self._latest.terms.manifest.to_json()}

    def read(self, reader: str, name: str) -> torch.Tensor:
        release = self._readers[reader]
        return release.weights.tensor(release.terms.manifest.by_name()[name].name)

    def done(self, reader: str) -> None:
        self._readers.pop(reader, None)


@contextlib.contextmanager
def run_relay(host: str, options: Options) -> Iterator[str]:
    """The body of a parameter server's process."""
    relay = Relay(options)

    def commit(order: Message, in_flight: str) -> Message:
        return {"label": rpc.patiently(background(relay.call, order))["label"], "stall": 0.0}

    methods: dict[str, Any] = {
        "describe": lambda: {"sizes": [1, 1, 1]},
        "status": lambda: {"label": relay.label, "load": 0, "stuck": 0},
        "call_workers": lambda message: [relay.call(message)],
        "commit": commit,
        **{name: getattr(relay, name) for name in ("bring", "notices", "open", "read", "done")},
    }
    listener = rpc.serve(methods, host, limit=1 << 62)
    spawn(relay.distribute, name="distributor")
    try:
        yield str(listener.address)
    finally:
        relay.closed = True
        listener.close()
