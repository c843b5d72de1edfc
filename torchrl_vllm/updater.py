"""vLLMRemoteWeightUpdater: one sync, from top to bottom.

1. **Agree** on names, dtypes and owners: ``sync/agreement.py``.
2. **Capture** each rank's ranges: ``sync/capture.py``.
3. **Stage** them on each engine host, 4. **seal** them, and 5. **commit** each engine: ``sync/delivery.py``.

This is the first rank's part. That of the others is in ``trainer/follower.py``.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from torch import nn

from .collectors.updater_base import CollectorUpdater
from .engines.attached import as_engine, as_engines
from .engines.backend import LastSync
from .engines.base import Engine
from .errors import EngineError, NoRoomError, SyncError, WeightsError
from .net.messages import decode
from .net.threads import background
from .protocol.engine import InFlight
from .sync import agreement, verify
from .sync.capture import Capture
from .sync.fleet import Fleet
from .sync.options import MAX_CONTEXT_AGE, Options, Route, resolve
from .sync.peers import Listeners
from .sync.publisher import Publisher
from .sync.rank_links import RankCall, RankLinks
from .sync.report import SyncReport
from .sync.versions import Contract, Version
from .trainer.follower import Follower
from .trainer.owner import Owner
from .trainer.ranks import ranks_of
from .trainer.source import flatten
from .wire.device_segment import DeviceSegment
from .wire.layout import BUCKET_BYTES
from .wire.segment import Segment

if TYPE_CHECKING:
    from torchrl.weight_update import WeightSyncScheme

logger = logging.getLogger("torchrl_vllm")


class vLLMRemoteWeightUpdater(CollectorUpdater):
    """Keeps any number of vLLM engines, of any tensor-parallel sizes, on the trainer's weights.

    Pass it to a TorchRL collector as ``weight_updater=``, or call :meth:`push_weights` yourself. An engine
    always serves a whole old version, a whole new one, or nothing.

    Args:
        engines: One engine or several; a ``vllm.LLM`` counts as one. With None, the updater finds those
            of its collector's workers. Trainer ranks other than the first need none.
        model: The model as you train it, wrappers, shards and LoRA included.
        master_address: The address of this machine that workers connect to. By default, the one that
            leads to each engine, which is loopback for a local one.
        master_port: The port for that. By default, a free one.
        bind_address: The address to listen on, if ``master_address`` is not this machine's own, as behind NAT.
        port_range: The first and the last port on which ranks and engine hosts may serve weights. By default, any.
        transport: With ``"auto"``, engines map the memory of ranks on their own host, and pull the rest from the
            ranks and from each other. ``"shm"`` insists on the first and ``"tcp"`` on the second. ``"nccl"`` and
            ``"gloo"`` broadcast to paused engines. ``"ipc"`` keeps the snapshots on the GPU, for engines that share it.
        staging: ``"host"`` fills a shadow copy while the engine generates. ``"none"`` pauses the engine and
            streams into it. ``"auto"`` streams in a broadcast, and to a host that has no room for a shadow.
        delta: Send only the values that changed, where a shadow allows it. ``False`` sends and loads
            everything each time; ``True`` insists on a shadow.
        lora: ``"merge"``, ``"adapter"``, or ``"auto"`` for an adapter if every engine can apply it.
        in_flight: What a commit does with running requests: ``"wait"`` for them, ``"abort"`` them, or
            ``"keep"`` them going under the new weights. A number waits that many seconds, and keeps the rest.
        cache: With ``"keep"``, running requests and episodes go on from what older weights have computed, and
            their ``context_age`` says so. New ones are exact. With ``"drop"``, all compute their context again.
        max_context_age: Under ``"keep"``, the versions after which a context is computed again.
        min_engines: A sync raises if fewer engines than this commit it.
        first_version: The lowest version to publish, for a resumed run. Versions also stay above the engines'.
        bucket_bytes: The size of one broadcast. Chunks that are pulled have at most 1 MiB.
        timeout: Seconds without progress after which an engine or a trainer rank is given up.

    Example:
        >>> with LocalEngine(path) as engine, vLLMRemoteWeightUpdater([engine], model=model) as updater:
        ...     updater.push_weights().version
        1
    """

    def __init__(
        self,
        engines: Any = None,
        model: Any = None,
        *,
        master_address: str | None = None,
        master_port: int | None = None,
        transport: str = "auto",
        staging: str = "auto",
        delta: str | bool = "auto",
        lora: str = "auto",
        in_flight: InFlight = "wait",
        cache: str = "drop",
        max_context_age: int = MAX_CONTEXT_AGE,
        min_engines: int = 1,
        first_version: int = 1,
        bucket_bytes: int = BUCKET_BYTES,
        timeout: float = 120.0,
        bind_address: str | None = None,
        port_range: tuple[int, int] | None = None,
    ) -> None:
        options = Options(
            master_address=master_address,
            master_port=master_port,
            bind_address=bind_address,
            port_range=port_range,
            routing=resolve(transport, staging, delta),
            lora=lora,
            in_flight=in_flight,
            cache=cache,
            max_context_age=max_context_age,
            min_engines=min_engines,
            bucket_bytes=bucket_bytes,
            timeout=timeout,
        )
        super().__init__(discover=engines is None, address=master_address)
        self.model = model
        owner = Owner(timeout, DeviceSegment if options.routing.near is Route.DEVICE else Segment)
        listeners = Listeners(options, owner)
        self._fleet = Fleet(as_engines([] if engines is None else engines), options, listeners)
        self._publisher = Publisher(self._fleet)
        self._publisher.skip_past(first_version - 1)
        self._capture = Capture(self._publisher, options.chunk_bytes)
        self._ranks = RankLinks(owner, listeners, options)
        self._follower = Follower(timeout, options.routing.needs_gpu)
        self._contract: Contract | None = None
        self._lock = threading.RLock()
        self._close = weakref.finalize(self, _close, self._publisher, self._follower, owner, os.getpid())
        _updaters.add(self)

    @property
    def engines(self) -> list[Engine]:
        """The engines that it syncs. Failed ones stay, and each sync tries them again."""
        return list(self._fleet.engines)

    @property
    def last_report(self) -> SyncReport | None:
        """The report of the last sync that succeeded, which ``update_policy_weights_()`` does not return."""
        return self._publisher.last_report

    @overload
    def push_weights(self, weights: Any = None, *, wait: Literal[True] = True) -> SyncReport: ...
    @overload
    def push_weights(self, weights: Any = None, *, wait: Literal[False]) -> Future[SyncReport]: ...

    def push_weights(self, weights: Any = None, *, wait: bool = True) -> SyncReport | Future[SyncReport]:
        """Make every engine serve these weights. With a sharded or DDP model, every rank calls it.

        Args:
            weights: A module, a state dict, a TensorDict or a safetensors folder. By default, ``model``.
            wait: With False, return a future as soon as the weights are copied. A push that is still
                waiting its turn is superseded by the next, and gets that one's report.

        Raises:
            WeightsError: The weights do not fit an engine, or are not finite. No engine was changed.
            SyncError: Fewer than ``min_engines`` engines committed, or a trainer rank failed.
        """
        started = time.monotonic()
        if weights is None and self.model is None:
            raise WeightsError("There is nothing to push. Give the updater a model=, or pass weights.")
        weights = flatten(self.model if weights is None else weights)
        with self._using():
            if outcome := self._follower.follow(weights, self.model, self._has_engines, is_push=True):
                future = background(_leaders_report, outcome)
            else:
                with self._ranks.call(weights, self.model, is_push=True) as call:
                    future = self._ranks.tell(call, self._push(call, wait, started), wait)
        if not wait:
            future.add_done_callback(self._finish_background_push)
            return future
        report = future.result()
        self._call_post_hooks()
        return report

    def _push(self, call: RankCall, wait: bool, started: float) -> Future[SyncReport]:
        contract = self._agree(call, wait)
        agreed = time.monotonic()
        version = self._capture.reserve(call, contract)
        version.started, version.phases["agree"] = started, agreed - started
        if not wait:
            self._capture.fill(call, version, agreed)
            return self._publisher.deliver(version)
        # Hosts pull each chunk as soon as it is copied.
        delivery = self._publisher.deliver(version, blocking=True)
        try:
            self._capture.fill(call, version, agreed)
        except BaseException:
            self._publisher.drain()
            raise
        return delivery

    def _agree(self, call: RankCall, wait: bool) -> Contract:
        """A background push does not wait for the engines' word on weights like the last."""
        if not wait and self._contract is not None and agreement.still_holds(self._contract, call):
            return self._contract
        with self._publisher.idle():
            self._connect()
            self._contract = agreement.agree(self._fleet, call, self._contract)
        return self._contract

    def _connect(self) -> None:
        fleet = self._fleet
        fleet.engines += [engine for engine in self._discovered() if engine not in fleet.engines]
        if not fleet.engines and fleet.options.min_engines:
            raise SyncError(
                "This updater has no engines. Pass some, or pass the updater to a collector whose policy has."
            )
        fleet.connect()
        fleet.require(len(fleet.sessions), "could be reached")

    @property
    def _has_engines(self) -> bool:
        return bool(self._fleet.engines or self.collectors)

    def _finish_background_push(self, push: Future[SyncReport]) -> None:
        if (error := push.exception()) is not None:  # Nobody need ever look at the future.
            logger.error("A background push failed: %s", error)
        else:
            self._call_post_hooks()

    def add_engine(self, engine: Any) -> None:
        """Bring a new, restarted or woken engine to the current version. The others go on generating.

        Raises:
            EngineError: It cannot be reached. It is not added.
        """
        engine = as_engine(engine)
        with self._using():
            self._publisher.drain()
            with self._fleet.taking_on(engine):
                if not self._publisher.catch_up(engine, self._publisher.current):
                    self._republish(engine)
            if self._publisher.current is None:
                self._contract = None

    def _republish(self, engine: Engine) -> None:
        if self.model is None or ranks_of(flatten(self.model)):
            raise EngineError(
                f"{engine!r} needs the weights in another dtype or form than the other engines, or is at a "
                "later version. Make a new updater with all engines, and push."
            )
        if error := self.push_weights().failed.get(engine):
            raise error

    def remove_engine(self, engine: Any) -> None:
        """Stop syncing an engine. It goes on serving its version, and another updater may take it."""
        engine = as_engine(engine)
        with self._using():
            if engine not in self._fleet.engines:
                raise ValueError(f"{engine!r} is not one of this updater's engines.")
            self._publisher.drain()
            self._fleet.remove(engine)

    def verify(self, model: nn.Module | None = None, *, tolerance: float | None = None) -> dict[Any, float]:
        """Prove that each engine serves this model: by checksums, and by log-probabilities of given and sampled tokens.

        Call it after a sync and before the next optimizer step; with a sharded model, on every rank.

        Args:
            model: By default, the updater's.
            tolerance: The mean gap allowed, in nats a token. By default, what the dtypes explain. With a
                larger one, the weights need not be the same.

        Returns:
            The mean gap of each engine.

        Raises:
            SyncError: An engine has other weights, is outside the tolerance, or cannot be reached.
        """
        module = self.model if model is None else model
        if not isinstance(module, nn.Module):
            raise TypeError("verify() runs the trainer's model: pass it as model=.")
        with self._using():
            if outcome := self._follower.follow(module, self.model, self._has_engines, is_push=False):
                return outcome.result()
            with self._ranks.call(module, self.model, is_push=False) as call:
                now = self._unpublished(call)
                gaps = verify.compare(self._fleet, call, module, (self._publisher.current, now), tolerance)
            call.outcome.set_result({repr(engine): gap for engine, gap in gaps.items()})
            return gaps

    def _unpublished(self, call: RankCall) -> Version | None:
        """The model as a push would send it, in the memory that the next push will use. None if that fails."""
        with contextlib.suppress(WeightsError, NoRoomError):
            version = self._capture.reserve(call, self._agree(call, wait=True))
            self._capture.fill(call, version, time.monotonic())
            return version
        return None

    def as_scheme(self) -> WeightSyncScheme:
        """This updater for a collector's ``weight_sync_schemes={"policy": ...}``."""
        from .collectors.scheme import UpdaterScheme

        return UpdaterScheme(self)

    def close(self) -> None:
        """Finish background pushes and release the engines. They go on serving."""
        with self._lock:
            self._drain()
            self._close()
        self._stop_callbacks()

    def _drain(self) -> None:
        self._publisher.drain()
        self._follower.drain()
        self._ranks.drain()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._close()
        self.close()

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            if not self._close.alive:
                raise SyncError("This updater was closed.")
            yield


def _leaders_report(outcome: Future[object]) -> SyncReport:
    report = decode(outcome.result(), SyncReport)
    LastSync.note()
    return report


def _close(publisher: Publisher, follower: Follower, owner: Owner, process: int) -> None:
    if os.getpid() == process:
        owner.close()
        publisher.close()
        follower.close()


_updaters: weakref.WeakSet[vLLMRemoteWeightUpdater] = weakref.WeakSet()


def _finish_pushes() -> None:
    for updater in list(_updaters):
        updater._drain()


# A program may end without close(). By the time of atexit, thread pools no longer take work.
threading._register_atexit(_finish_pushes)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_updaters.clear)
