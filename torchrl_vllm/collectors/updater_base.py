"""How an updater meets TorchRL's collectors, including those that pickle it into another process."""

from __future__ import annotations

import abc
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchrl.collectors import WeightUpdaterBase

from ..engines.attached import address_of, engine_at
from ..engines.base import Engine
from ..errors import SyncError
from ..net import rpc
from ..net.channel import Listener
from ..net.messages import Request, T
from ..net.ray import node_address
from ..net.rpc import Caller
from ..protocol.engine import EngineAddress
from ..sync.report import SyncReport, with_names
from ..trainer.shards import is_a
from ..trainer.source import flatten
from . import discovery

CALLBACK_SECONDS = 60.0


class ReportEngines(Request[None]):
    engines: list[EngineAddress]


class Push(Request[SyncReport]):
    weights: dict[str, torch.Tensor] | None


class _QuietSubclassing:
    """``LLMCollector`` takes nothing but a ``WeightUpdaterBase``, which warns when it is subclassed."""

    def __init_subclass__(cls) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            super().__init_subclass__()


class _Updater(_QuietSubclassing, WeightUpdaterBase):
    """Serves any number of collectors, and always all of their workers: engines share one version."""

    _collector_wrs: list[Any] | None

    @property
    def collectors(self) -> list[Any]:
        return [collector for ref in self._collector_wrs or () if (collector := ref()) is not None]

    @property
    def collector(self) -> Any:
        return next(reversed(self.collectors), None)

    def __call__(self, policy_or_weights: Any = None, worker_ids: Any = None) -> SyncReport:
        return self.push_weights(None if _is_stand_in(policy_or_weights) else policy_or_weights)

    def _sync_weights_with_worker(self, **_: Any) -> None:
        raise NotImplementedError("push_weights syncs all engines at once.")


def _is_stand_in(weights: Any) -> bool:
    """The collector's policy, or its parameters, of which it has none: the trainer's model is meant."""
    if isinstance(weights, nn.Module):
        return bool(discovery.engines_of_policy(weights)) and next(weights.parameters(), None) is None
    return is_a(weights, "TensorDictBase") and not flatten(weights)


class CollectorUpdater(_Updater):
    """The trainer's end. Copies are itself; pickles are proxies that call it back."""

    def __init__(self, discover: bool, address: str | None) -> None:
        self._discover, self._callback_host = discover, address
        self._searched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reported: list[Engine] = []
        self._reports, self._reporting = 0, threading.Condition()
        self._callbacks: Listener | None = None
        self._callback_lock = threading.Lock()

    @abc.abstractmethod
    def push_weights(self, weights: Any = None) -> Any: ...

    def _discovered(self) -> list[Engine]:
        """The engines that have come to light since the last call."""
        found: list[Engine] = []
        for collector in self.collectors if self._discover else ():
            if collector not in self._searched:
                found += discovery.engines_of(collector)
                self._searched.add(collector)
        while self._reported:
            found.append(self._reported.pop(0))
        return list(dict.fromkeys(found))

    def callback_address(self) -> str:
        with self._callback_lock:
            if self._callbacks is None:
                handlers: rpc.Handlers = {
                    ReportEngines: _weakly(self._report),
                    Push: _weakly(self._push_for_proxy),
                }
                # No size limit: TorchRL hands a proxy whatever weights the user gave the collector.
                self._callbacks = rpc.serve(handlers, self._callback_host or node_address(), limit=1 << 62)
                self._close_callbacks = weakref.finalize(self, self._callbacks.close)
            return str(self._callbacks.address)

    def _stop_callbacks(self) -> None:
        if self._callbacks is not None:
            self._close_callbacks()

    def _report(self, request: ReportEngines, _: Caller) -> None:
        if self._discover:
            self._reported += map(engine_at, request.engines)
        with self._reporting:
            self._reports += 1
            self._reporting.notify_all()

    def await_reports(self, count: int) -> None:
        """For a collector that does not wait for its workers to start."""
        with self._reporting:
            if self._discover and not self._reporting.wait_for(
                lambda: self._reports >= count, discovery.STARTUP_SECONDS
            ):
                raise SyncError(f"Only {self._reports} of the collector's {count} workers have started.")

    def _push_for_proxy(self, request: Push, caller: Caller) -> SyncReport:
        return with_names(caller.run(self.push_weights, request.weights))

    def __reduce__(self) -> tuple[Any, ...]:
        return UpdaterProxy, (self.callback_address(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> CollectorUpdater:
        return self

    def __copy__(self) -> CollectorUpdater:
        return self


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> Any:
        if (bound := reference()) is None:
            raise SyncError("The trainer's updater no longer exists. Keep a reference to it.")
        return bound(*arguments)

    return call


class UpdaterProxy(_Updater):
    """What a pickled updater becomes: it asks the original, which has the live weights, to sync."""

    def __init__(self, address: str) -> None:
        self._client = rpc.Client(address)

    def __reduce__(self) -> tuple[Any, ...]:
        return UpdaterProxy, (str(self._client.address),)

    def _ask(self, request: Request[T]) -> T:
        try:
            return self._client.ask(request, CALLBACK_SECONDS)
        except ConnectionError as error:
            raise SyncError(
                f"The trainer's updater cannot be reached ({error}). It must stay open and referenced; from "
                "another machine, give it a master_address."
            ) from None

    def report(self, policy: Any) -> None:
        """Tell the original about the engines of a policy in this process."""
        engines = discovery.engines_of_policy(policy)
        self._ask(ReportEngines([address_of(engine) for engine in engines]))

    def register_collector(self, collector: Any) -> None:
        super().register_collector(collector)
        self.report(getattr(collector, "policy", None))

    def push_weights(self, weights: Any = None) -> SyncReport:
        if isinstance(weights, nn.Module):
            weights = weights.state_dict()
        report = self._ask(Push(None if weights is None else cast(dict[str, Tensor], flatten(weights))))
        self._call_post_hooks()
        return report
