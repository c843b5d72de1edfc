"""The updater as a TorchRL ``WeightSyncScheme``."""

from __future__ import annotations

from typing import Any

from torchrl.weight_update import WeightSyncScheme

from ..trainer.shards import is_a
from .updater_base import CollectorUpdater, UpdaterProxy


class UpdaterScheme(WeightSyncScheme):
    """Sending is a sync. Workers receive nothing: they only report their engines, when they start.

    Shutting a scheme down leaves the updater open, because TorchRL does that to every copy of it.
    """

    def __init__(self, updater: CollectorUpdater) -> None:
        super().__init__()
        self._updater: CollectorUpdater | UpdaterProxy = updater

    def create_transport(self, **_: Any) -> Any:
        raise NotImplementedError("Weights go from the updater straight to the engines.")

    def __getstate__(self) -> dict[str, Any]:
        updater = self._updater
        proxy = UpdaterProxy(updater.callback_address()) if isinstance(updater, CollectorUpdater) else updater
        return {**super().__getstate__(), "_updater": proxy}

    def _init_on_sender_impl(self, *, model_id: str = "policy", context: Any = None, **_: Any) -> None:
        self.model_id, self.context = model_id, context
        if not isinstance(self._updater, CollectorUpdater):
            return self._updater.register_collector(context)
        # Started now, so that forked workers inherit its address.
        self._updater.callback_address()
        # These collectors set up receivers only for schemes of their own kind, or only once they iterate.
        if is_a(context, "Collector", "RayCollector", "RPCCollector"):
            self._updater.register_collector(context)

    def _init_on_receiver_impl(self, model_id: str, context: Any = None, model: Any = None, **_: Any) -> None:
        """A multi-process worker passes its policy as ``model``, before it has a collector."""
        self.model_id, self.context = model_id, context
        assert isinstance(self._updater, UpdaterProxy)
        self._updater.report(getattr(context, "policy", model))

    def _setup_connection_and_weights_on_sender_impl(self, **_: Any) -> None:
        """Nothing is sent at start-up: versions count the user's updates."""

    def _setup_connection_and_weights_on_receiver_impl(self, **_: Any) -> None:
        pass

    def send(self, weights: Any = None, worker_ids: Any = None) -> None:
        if isinstance(self._updater, CollectorUpdater) and is_a(self.context, "DistributedCollector"):
            self._updater.await_reports(self.context.num_workers)
        self._updater(weights)

    def receive(self, timeout: float | None = None) -> None:
        return None
