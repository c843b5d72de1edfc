"""What a worker keeps from one patch to the next."""

from __future__ import annotations

import functools

import torch

from . import compat
from .copies import PlainCopy
from .draft import Loaders
from .imprint import Imprint
from .patch import Comparison, Patch
from .receiver import Receiver


class Patcher:
    def __init__(self, worker: compat.Worker, device: torch.device) -> None:
        self._worker, self._device = worker, device
        self._patches: dict[int, Patch] = {}  # At most one, by the snapshot that it leads to.
        self._proven: set[str] = set()  # Parameters that a patch has left just as it foresaw.

    @functools.cached_property
    def room(self) -> int:
        """On the GPU. Asked once: later, what torch has kept of earlier patches would not count as free."""
        return compat.spare_gpu_memory(self._worker, self._device) // 2

    def prepare(self, receiver: Receiver, number: int, changed: list[str], loaders: Loaders) -> None:
        """While the engine generates, for the staged snapshot ``number``."""
        views = receiver.staged("weights", number).tensors()

        def source(copy: PlainCopy) -> torch.Tensor:
            return receiver.packed(copy.view_of(views[copy.tensor]))

        parameters = dict(compat.model_of(self._worker).named_parameters())
        comparison = Comparison(parameters, source, self._device, self.room, receiver.tick)
        if patch := comparison.patch(loaders.plan, changed, loaders.copies):
            self._patches = {number: patch}

    def prepared(self, number: int) -> Patch | None:
        patch = self._patches.get(number)
        return patch if patch is not None and patch.is_valid else None

    def forget(self) -> None:
        self._patches = {}

    def imprint_after(self, patch: Patch) -> Imprint:
        """A patched parameter is read until its sum has once been as foreseen: a model's hook may change it further."""
        foreseen = {name: each.sum for name, each in patch.parameters.items()}
        known = {name: total for name, total in foreseen.items() if name in self._proven}
        imprint = Imprint(compat.model_of(self._worker), known)
        self._proven |= {name for name, total in foreseen.items() if imprint.sums.get(name) == total}
        return imprint
