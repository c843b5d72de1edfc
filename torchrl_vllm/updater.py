"""vLLMRemoteWeightUpdater: one sync, from top to bottom."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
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
from .engines.base import Engine
from .errors import EngineError, NoRoomError, SyncError, WeightsError
from .net.messages import Json, decode, encode
from .net.threads import background, run_into
from .protocol import Slot
from .protocol.engine import InFlight
from .protocol.ranks import ReadModel, ScoreTokens, Sharing
from .sync import agreement, verify
from .sync.agreement import Contract
from .sync.fleet import Fleet
from .sync.listeners import Listeners
from .sync.options import Options, Route, resolve
from .sync.publisher import Publisher
from .sync.rank_call import Partitions, RankCall
from .sync.rank_links import RankLinks
from .sync.report import SyncReport, with_names
from .sync.versions import Snapshots, Version
from .trainer import outcomes, ranks
from .trainer.capture import Capture, SourceCache
from .trainer.follower import Follower
from .trainer.owner import Owner
from .trainer.ranks import Weights
from .trainer.source import flatten
from .wire.chunks import Partition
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
        min_engines: int = 1,
        first_version: int = 1,
        bucket_bytes: int = BUCKET_BYTES,
        timeout: float = 120.0,
        bind_address: str | None = None,
        port_range: tuple[int, int] | None = None,
    ) -> None:
        options = self._options = Options(
            master_address=master_address,
            master_port=master_port,
            bind_address=bind_address,
            port_range=port_range,
            routing=resolve(transport, staging, delta),
            lora=lora,
            in_flight=in_flight,
            min_engines=min_engines,
            bucket_bytes=bucket_bytes,
            timeout=timeout,
        )
        super().__init__(discover=engines is None, address=master_address)
        self.model = model
        owner = Owner(timeout, DeviceSegment if options.routing.near is Route.DEVICE else Segment)
        listeners = Listeners(options, owner)
        self._fleet = Fleet(as_engines([] if engines is None else engines), options, listeners)
        self._rank_links, self._follower = RankLinks(owner, listeners, options), Follower(timeout)
        self._publisher = Publisher(self._fleet, options)
        self._publisher.skip_past(first_version - 1)
        self._contract: Contract | None = None
        self._destination = ReadModel()
        self._cache, self._partitions = SourceCache(), Partitions()
        self._outcomes: list[Future[Json]] = []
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
            trainer = ranks.ranks_of(weights)
            if not trainer and self._is_bystander():
                outcome = outcomes.outcome_for(weights, self._options.timeout)
                future = background(lambda: decode(outcome.result(), SyncReport))
            elif ranks.is_follower(trainer):
                outcome = self._follow(weights, trainer)
                future = background(lambda: decode(outcome.result(), SyncReport))
            else:
                outcome = Future()
                if not trainer:
                    outcomes.post(outcome, weights, self._options.timeout)
                with self._leading(weights, trainer, outcome) as call:
                    future = _after_telling(outcome, self._sync(call, wait, started))
                self._outcomes = [*(earlier for earlier in self._outcomes if not earlier.done()), outcome]
        if not wait:
            future.add_done_callback(self._finish_background_push)
            return future
        report = future.result()
        self._call_post_hooks()
        return report

    def _finish_background_push(self, push: Future[SyncReport]) -> None:
        if (error := push.exception()) is not None:  # Nobody need ever look at the future.
            logger.error("A background push failed: %s", error)
        else:
            self._call_post_hooks()

    def _sync(self, call: RankCall, wait: bool, started: float) -> Future[SyncReport]:
        """Agree and capture here. The publisher's thread stages, seals and commits: see ``sync/delivery.py``."""
        contract, connected = self._agree(call, wait)
        agreed = time.monotonic()
        version, unfilled = self._prepare(call, contract)
        version.started, version.phases["agree"] = started, agreed - started
        delivery = None
        try:
            if wait:  # Hosts then pull each chunk as soon as it is copied. Otherwise the copy goes first.
                delivery = self._publisher.submit(version, connected, blocking=True)
            if unfilled:
                call.copy(contract.part, version.weights)
            version.note("capture", agreed)
        except BaseException as error:
            version.captured.set_exception(error)
            if delivery is not None:
                self._publisher.drain()
            raise
        version.captured.set_result(None)
        return delivery or self._publisher.submit(version, connected, blocking=False)

    def _agree(self, call: RankCall, wait: bool) -> tuple[Contract, bool]:
        """The contract, and whether the engines were contacted for it. A background push avoids that."""
        if not wait and self._contract is not None:
            call.all(self._destination)
            if self._contract.covers(call.capture):
                return self._contract, False
        self._publisher.drain()
        self._connect()
        call.all(self._destination)
        self._contract = agreement.agree(self._fleet, call.capture, self._options, self._contract)
        return self._contract, True

    def _prepare(self, call: RankCall, contract: Contract) -> tuple[Version, bool]:
        """A version, and whether its weights are yet to be copied: under an adapter, they may not have changed."""
        size, current = self._options.chunk_bytes, self._publisher.current
        partition = call.divide("weights", contract.part, contract.layout, contract.sharing, size)
        adapter = fingerprint = None
        if contract.adapter is not None:
            to_first = call.divide("adapter", "adapter", contract.adapter, Sharing(), size)
            adapter = self._allocate(call, "adapter", "adapter", to_first)
            fingerprint = call.copy("adapter", adapter, fingerprint="base")
            held = current and (current.fingerprint, current.weights.partition, current.weights.ranks)
            if current and held == (fingerprint, partition, call.ranks):
                return Version(contract, current.weights, adapter, fingerprint), False
        return Version(
            contract, self._allocate(call, "weights", contract.part, partition), adapter, fingerprint
        ), True

    def _allocate(self, call: RankCall, slot: Slot, part: str, partition: Partition) -> Snapshots:
        try:
            return call.allocate(slot, part, partition, self._publisher.in_use())
        except NoRoomError:
            self._publisher.drain()  # A delivery that ends frees some memory.
        return call.allocate(slot, part, partition, self._publisher.in_use())

    @contextlib.contextmanager
    def _leading(self, weights: Weights, trainer: list[int], outcome: Future[Json]) -> Iterator[RankCall]:
        """Wait for the other ranks. An exception inside reaches them all."""
        owner = self._rank_links.owner
        try:
            owner.device = ranks.device_of(weights, self._options.routing.needs_gpu)
            capture = Capture(weights, self.model, trainer, self._cache, owner)
            yield (
                call := RankCall(
                    self._rank_links.meet(trainer, outcome), capture, self._partitions, self._options.timeout
                )
            )
        except BaseException as error:
            outcome.set_exception(error)
            raise
        call.dismiss()

    def _follow(self, weights: Weights, trainer: list[int]) -> Future[Json]:
        device = ranks.device_of(weights, self._options.routing.needs_gpu)
        return self._follower.follow(
            device, functools.partial(Capture, weights, self.model, trainer, self._cache)
        )

    def _connect(self) -> None:
        fleet = self._fleet
        fleet.engines += [engine for engine in self._discovered() if engine not in fleet.engines]
        if not fleet.engines and self._options.min_engines:
            raise SyncError(
                "This updater has no engines. Pass some, or pass the updater to a collector whose policy has."
            )
        fleet.connect()
        fleet.require(len(fleet.sessions), "could be reached")
        if fleet.sessions:
            self._destination = agreement.destination(fleet)

    def _publish_to(self, server: Engine, weights: object, above: int) -> SyncReport:
        """Push to a parameter server, under a version above ``above``."""
        if server not in self._fleet.engines:
            self._fleet.engines.append(server)
        self._publisher.skip_past(above)
        return self.push_weights(weights)

    def _is_bystander(self) -> bool:
        """A rank other than 0, with weights that are whole on every rank and no engines to give them to."""
        return ranks.is_later_rank() and not (self._fleet.engines or self.collectors)

    def add_engine(self, engine: Any) -> None:
        """Bring a new, restarted or woken engine to the current version. The others go on generating.

        Raises:
            EngineError: It cannot be reached. It is not added.
        """
        engine = as_engine(engine)
        with self._using():
            self._publisher.drain()
            known = engine in self._fleet.engines
            if not known:
                self._fleet.engines.append(engine)
            try:
                if not self._publisher.catch_up(engine):
                    self._republish(engine)
            except BaseException:
                if not known:
                    self._fleet.remove(engine)
                raise
            if self._publisher.current is None:
                self._contract = None

    def _republish(self, engine: Engine) -> None:
        if self.model is None or ranks.ranks_of(flatten(self.model)):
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
            trainer = ranks.ranks_of(module)
            if not trainer and self._is_bystander():
                return {}
            if ranks.is_follower(trainer):
                return self._follow(module, trainer).result()
            outcome: Future[Json] = Future()
            with self._leading(module, trainer, outcome) as call:
                self._publisher.drain()
                self._connect()
                versions = self._publisher.current, self._unpublished(call)
                gaps = verify.compare(
                    self._fleet, module, versions, lambda ids: call.all(ScoreTokens(ids))[0], tolerance
                )
            outcome.set_result({repr(engine): gap for engine, gap in gaps.items()})
            return gaps

    def _unpublished(self, call: RankCall) -> Version | None:
        """The model as a push would send it, in the memory that the next push will use. None if that fails."""
        with contextlib.suppress(WeightsError, NoRoomError):
            contract, _ = self._agree(call, wait=True)
            version, unfilled = self._prepare(call, contract)
            if unfilled:
                call.copy(contract.part, version.weights)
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
        concurrent.futures.wait(self._outcomes)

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


def _after_telling(outcome: Future[Json], delivery: Future[SyncReport]) -> Future[SyncReport]:
    """The other ranks hear the outcome before this one can act on it, by exiting for instance."""
    told: Future[SyncReport] = Future()
    told.set_running_or_notify_cancel()

    def tell(_: object) -> None:
        run_into(outcome, lambda: encode(with_names(delivery.result())))
        run_into(told, delivery.result)

    # On a thread of its own: the caller's callbacks may push again.
    delivery.add_done_callback(lambda done: background(tell, done))
    return told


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
