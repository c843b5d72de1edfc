"""vLLMRemoteWeightUpdater: one sync, from top to bottom."""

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
from .engines.base import Engine
from .errors import EngineError, SyncError, WeightsError
from .net.threads import background
from .sync import agreement, verify
from .sync.delivery import Release
from .sync.fleet import Fleet
from .sync.publisher import Publisher
from .sync.report import Options, SyncReport, report_from_json, report_to_json
from .weights import ranks
from .weights.capture import Capture, Destination, Memo, assist
from .weights.source import flatten
from .wire.layout import BUCKET_BYTES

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
        transport: ``"shm"``, ``"gloo"`` or ``"nccl"``. ``"auto"`` takes shared memory on this host, and
            otherwise NCCL between GPUs or gloo. ``"ipc"`` keeps the snapshots on the GPU, for engines that share it.
        staging: ``"host"`` fills a shadow copy while the engine generates. ``"none"`` pauses the engine and
            streams into it. ``"auto"`` streams over NCCL only.
        delta: Send only the values that changed, where a shadow allows it. ``False`` sends and loads
            everything each time; ``True`` also makes NCCL use a shadow.
        lora: ``"merge"``, ``"adapter"``, or ``"auto"`` for an adapter if every engine can apply it.
        in_flight: What a commit does with running requests: ``"wait"`` for them, ``"abort"`` them, or
            ``"keep"`` them going under the new weights.
        min_engines: A sync raises if fewer engines than this commit it.
        first_version: The lowest version to publish, for a resumed run. Versions also stay above the engines'.
        bucket_bytes: The size of one transfer.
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
        in_flight: str = "wait",
        min_engines: int = 1,
        first_version: int = 1,
        bucket_bytes: int = BUCKET_BYTES,
        timeout: float = 120.0,
    ) -> None:
        self._options = Options(
            *(master_address, master_port, transport, staging, delta, lora),
            *(in_flight, min_engines, bucket_bytes, timeout),
        )
        super().__init__(discover=engines is None, address=master_address)
        self.model = model
        self._fleet = Fleet(as_engines([] if engines is None else engines), self._options)
        self._publisher = Publisher(self._fleet, self._options)
        self._publisher.skip_past(first_version - 1)
        self._terms: agreement.Terms | None = None
        self._destination = Destination()
        self._memo = Memo()
        self._bulletin = ranks.Bulletin(timeout)
        self._lock = threading.RLock()
        self._close = weakref.finalize(self, _close, self._publisher, os.getpid())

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
                outcome = self._bulletin.subscribe()
                future = background(lambda: report_from_json(outcome()))
            elif ranks.is_follower(trainer):
                follower = ranks.Follower(self._options.timeout)
                assist(weights, self.model, self._memo, follower)
                future = background(lambda: report_from_json(follower.outcome()))
            else:
                leader = ranks.Leader(trainer, self._options.timeout, None if trainer else self._bulletin)
                with leader.leading():
                    future = self._lead(Capture(weights, self.model, self._memo, leader), wait, started)
                leader.tell("release")
                future = background(_relay, future, leader) if leader.has_audience else future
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

    def _lead(self, capture: Capture, wait: bool, started: float) -> Future[SyncReport]:
        terms, connected = self._agree(capture, wait)
        publisher = self._publisher
        release = self._prepare(capture, terms, started)
        if release.weights.complete:
            return publisher.submit(release, connected)
        # Stage, verify and commit run on the publisher's thread. For a blocking push they start at once and
        # follow the copy bucket by bucket; otherwise the copy has the processor to itself.
        future = publisher.submit(release, connected) if wait else None
        try:
            capture.copy(terms.part, release.weights)
        except BaseException as error:
            release.weights.fail(error)
            if future is not None:
                publisher.drain()
            raise
        return future or publisher.submit(release, connected)

    def _agree(self, capture: Capture, wait: bool) -> tuple[agreement.Terms, bool]:
        """The terms, and whether the engines were contacted for them. A background push avoids that."""
        if not wait and self._terms is not None:
            capture.read(self._destination)
            if self._terms.cover(capture):
                return self._terms, False
        self._publisher.drain()
        self._connect()
        capture.read(self._destination)
        self._terms = agreement.agree(self._fleet, capture, self._options, self._terms)
        return self._terms, True

    def _prepare(self, capture: Capture, terms: agreement.Terms, started: float) -> Release:
        """A release whose weights are yet to be copied, unless an adapter goes and the base has not changed."""
        publisher, current = self._publisher, self._publisher.current
        adapter = fingerprint = None
        if terms.adapter is not None:
            checksums = capture.start_fingerprint("base")
            capture.copy("adapter", adapter := publisher.snapshot("adapter", terms.adapter))
            fingerprint = checksums()
            if current and (current.fingerprint, current.terms.layout) == (fingerprint, terms.layout):
                return Release(terms, current.weights, adapter, fingerprint, started=started)
        return Release(
            terms, publisher.snapshot("weights", terms.layout), adapter, fingerprint, started=started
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
                self._terms = None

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
        """Compare each engine's log-probabilities with the trainer's, on probe sequences.

        Call it after a sync and before the next optimizer step; with a sharded model, on every rank.

        Args:
            model: By default, the updater's.
            tolerance: The mean gap allowed, in nats a token. By default, what the dtypes explain.

        Returns:
            The mean gap of each engine.

        Raises:
            SyncError: An engine is outside the tolerance, or cannot be reached.
        """
        module = self.model if model is None else model
        if not isinstance(module, nn.Module):
            raise TypeError("verify() runs the trainer's model: pass it as model=.")
        timeout = self._options.timeout
        with self._using():
            trainer = ranks.ranks_of(module)
            if not trainer and self._is_bystander():
                return {}
            if ranks.is_follower(trainer):
                follower = ranks.Follower(timeout)
                follower.follow({"probe": lambda ids: _probe(module, ids, follower.check, timeout).tolist()})
                return follower.outcome()
            leader = ranks.Leader(trainer, timeout)
            with leader.leading():
                self._publisher.drain()
                self._connect()
                ids = verify.probes(self._fleet.sessions[0])
                leader.tell("probe", ids=ids)
                expected = (
                    verify.trainer_logprobs(module, ids)
                    if leader.alone
                    else _probe(module, ids, leader.check, timeout)
                )
                leader.replies()
                gaps = verify.compare(self._fleet, module, ids, expected, tolerance)
            leader.finish({repr(engine): gap for engine, gap in gaps.items()})
            return gaps

    def as_scheme(self) -> WeightSyncScheme:
        """This updater for a collector's ``weight_sync_schemes={"policy": ...}``."""
        from .collectors.scheme import UpdaterScheme

        return UpdaterScheme(self)

    def close(self) -> None:
        """Finish background pushes and release the engines. They go on serving."""
        with self._lock:
            self._publisher.drain()
            self._close()
        self._stop_callbacks()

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


def _probe(model: nn.Module, ids: list[list[int]], check: Any, timeout: float) -> Any:
    return ranks.supervise(lambda tick: verify.trainer_logprobs(model, ids), check, timeout)


def _relay(future: Future[SyncReport], leader: ranks.Leader) -> SyncReport:
    """The other ranks hear the outcome before this one can act on it, by exiting for instance."""
    error = future.exception()
    leader.finish(None if error else report_to_json(future.result()), error)
    return future.result()


def _close(publisher: Publisher, owner: int) -> None:
    if os.getpid() == owner:
        publisher.close()
