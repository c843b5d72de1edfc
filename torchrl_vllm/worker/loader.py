"""Loads checkpoint-named tensors into a running engine through the model's own loaders."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..wire.layout import Manifest
from . import compat
from .dry_run import dry_run, shared_parameters


class Loader:
    """How one manifest goes into one worker."""

    def __init__(self, worker: Any, manifest: Manifest) -> None:
        self._worker = worker
        self.manifest = manifest
        self.plan, self.feeds, self._mutated = dry_run(worker, manifest)
        model = compat.model_of(worker)
        self._modules = dict(model.named_modules())
        self._shared = shared_parameters(model)
        self._attention = {name for name, layer in self._modules.items() if compat.is_attention(layer)}
        self._in_place = {n for n, layer in self._modules.items() if compat.loads_in_place(worker, layer)}

    @property
    def incomplete(self) -> list[str]:
        """Parameters that lack at least a sixteenth, which is more than padding leaves out."""
        return [name for name, share in self.plan.partial.items() if share <= 15 / 16]

    @torch.no_grad()
    def load(
        self,
        names: Collection[str],
        tensors: Iterable[tuple[str, torch.Tensor]],
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Load ``tensors``, whose ``names`` make up whole layers. Other layers are left alone."""
        if not names:
            return
        model: Any = compat.model_of(self._worker)
        layers = {layer for name in names for layer in self.plan.uses[name].layers}
        # A tied head shares the embedding's weight, but may keep a packed copy of its own.
        followers = {name for holders in self._shared if layers.intersection(holders) for name in holders}
        direct = (layers | followers) & self._in_place
        if len(names) == len(self.plan.uses) and not direct:
            scope = model
        else:
            reloaded = ((layers | followers) - direct) | self._attention
            scope = nn.ModuleList(layer for name, layer in self._modules.items() if name in reloaded)

        def feed() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in tensors:
                tick()
                for alias in self.feeds[name]:
                    yield alias, tensor.clone() if name in self._mutated else tensor
            tick()

        with compat.reloading(self._worker, scope):
            model.load_weights(feed())
        with compat.current_config(self._worker):
            for name in direct | (followers - layers):
                compat.repack(self._modules[name])
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()


class Stash:
    """A host copy of a model as its kernels see it, which can be put back without a checkpoint."""

    def __init__(self, model: nn.Module) -> None:
        tensors = (*model.parameters(), *model.buffers())
        self._tensors = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        # Packed weights live in plain attributes, which a reload replaces and never overwrites.
        self._attributes = [(layer, dict(vars(layer))) for layer in model.modules()]

    def restore(self) -> None:
        for tensor, saved in self._tensors:
            tensor.data.copy_(saved)
        for layer, attributes in self._attributes:
            vars(layer).update(attributes)
