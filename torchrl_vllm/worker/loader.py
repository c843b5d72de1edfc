"""Loads checkpoint-named tensors into a running engine through the model's own loaders."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import nn

from ..wire import fault_points
from ..wire.layout import Manifest
from . import compat
from .dry_run import dry_run, shared_weights
from .patch import Patch
from .reload import Reload


class Loader:
    """How one manifest goes into one model. The ``borrowed`` layers are another's, and left alone.

    Attributes:
        copies: For each tensor that can be patched in.
        keep_step: Called before each layer is turned into its kernel's format, which may be collective.
    """

    def __init__(self, worker: compat.Worker, manifest: Manifest, borrowed: Collection[str] = ()) -> None:
        self._worker = worker
        self.manifest = manifest
        self.keep_step: Callable[[], object] = lambda: None
        self.plan, self._trace = dry_run(worker, manifest, borrowed)
        self.feeds = self._trace.feeds
        model = compat.model_of(worker)
        self._modules = dict(model.named_modules())
        self._shared = shared_weights(model)
        self._in_place = {n for n, layer in self._modules.items() if compat.loads_in_place(worker, layer)}
        self._in_place -= self._trace.replaced
        self.copies = {
            name: copies
            for name, copies in self._trace.copies.items()
            if name in self.plan.uses
            and self._in_place.issuperset(self.plan.uses[name].layers)
            and not self.plan.indivisible
        }

    @property
    def problems(self) -> list[str]:
        """The plan's, and each parameter that lacks at least a sixteenth, which is more than padding leaves out."""
        incomplete = [name for name, share in self.plan.partial.items() if share <= 15 / 16]
        return self.plan.problems + [f"gets only a part of {name}" for name in incomplete]

    @torch.no_grad()
    def load(
        self,
        names: Collection[str],
        tensors: Iterable[tuple[str, torch.Tensor]],
        tick: Callable[[], None] = lambda: None,
        patch: Patch | None = None,
    ) -> None:
        """Load ``tensors``, whose ``names`` make up whole layers, and apply a ``patch``. Other layers are left alone.

        Raises:
            SyncError: A tensor did not reach the memory that the engine computes with.
        """
        if not names and patch is None:
            return
        missing = collections.Counter(layer for name in names for layer in self.plan.uses[name].layers)
        # A tied head shares the embedding's weight, but may keep a packed copy of its own.
        written = {*missing, *(patch.layers if patch else ())}
        followers = written.union(*(holders for holders in self._shared if written.intersection(holders)))
        reload = Reload(
            self._worker,
            {name: layer for name, layer in self._modules.items() if name in missing},
            {name: self._modules[name] for name in followers - missing.keys()},
            self._in_place,
            self._trace,
        )

        def finish(layer: str) -> None:
            self.keep_step()
            reload.finish(layer)
            tick()

        def feed() -> Iterator[tuple[str, torch.Tensor]]:
            for index, (name, tensor) in enumerate(tensors):
                if index == len(names) // 2:
                    fault_points.passing("load")
                tick()
                for layer in self.plan.uses[name].layers:
                    reload.open(layer)
                for alias in self.feeds[name]:
                    yield alias, tensor.clone() if name in self._trace.mutated else tensor
                # The model has asked for the next tensor, so it is done with this one.
                for layer in self.plan.uses[name].layers:
                    missing[layer] -= 1
                    if not missing[layer] and not self.plan.indivisible and layer not in self._trace.late:
                        finish(layer)

        with reload.running():
            if patch is not None:
                patch.apply()
            if names:
                compat.model_of(self._worker).load_weights(feed())
            for layer in reload.unfinished:
                finish(layer)
        # Until the copies have read their source, and other streams are done.
        if self._worker.device.type != "cpu":
            torch.accelerator.synchronize()


class Stash:
    """A host copy of some layers as their kernels see them, which can be put back without a checkpoint."""

    def __init__(self, layers: Collection[nn.Module]) -> None:
        own = (t for layer in layers for t in (*layer.parameters(False), *layer.buffers(False)))
        self._tensors = [(t, t.detach().to("cpu", copy=True)) for t in {id(t): t for t in own}.values()]
        # Packed weights live in plain attributes, which a reload replaces and never overwrites.
        self._attributes = [(layer, dict(vars(layer))) for layer in layers]

    def restore(self) -> None:
        for tensor, saved in self._tensors:
            tensor.data.copy_(saved)
        for layer, attributes in self._attributes:
            vars(layer).update(attributes)
