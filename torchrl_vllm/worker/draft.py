"""A speculative draft beside the model. What it shares with the model follows that; its own layers need a load."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import nn

from ..wire.layout import Manifest
from . import compat
from .boxed import Boxed
from .loader import Loader
from .patch import Patch

_DRAFT = "the draft"  # One layer, in a plan: its loaders may insist on all of their tensors.


def draft_layers(worker: compat.Worker) -> dict[str, nn.Module]:
    """Those that are not the model's too."""
    if (draft := compat.draft_of(worker)) is None:
        return {}
    model = compat.model_of(worker)
    shared = {id(part) for part in (*model.modules(), *model.parameters())}
    return {
        name: layer
        for name, layer in draft.named_modules()
        if shared.isdisjoint(map(id, (layer, *layer.parameters(recurse=False))))
    }


class Loaders:
    """How one manifest goes into a worker: into its model, and into a draft that comes from the same checkpoint.

    A draft that it does not fit is left as it is. That costs speed, and changes no result.
    """

    def __init__(self, worker: compat.Worker, manifest: Manifest, keep_step: Callable[[], object]) -> None:
        self._model, self._draft = Loader(worker, manifest), None
        self._model.keep_step = keep_step
        self.plan, self.feeds, self.copies = self._model.plan, self._model.feeds, self._model.copies
        if (draft := compat.draft_of(worker)) is None or not compat.drafts_from_own_checkpoint(worker):
            return
        borrowed = dict(draft.named_modules()).keys() - draft_layers(worker).keys()
        loader = Loader(compat.as_drafts_worker(worker), manifest, borrowed)
        if not loader.plan.uses or loader.problems:
            why = f"it {loader.problems[0]}" if loader.plan.uses else "the trainer has none of its tensors"
            self.plan = dataclasses.replace(self.plan, stale_draft=why)
            return
        loader.keep_step = keep_step
        self._draft, uses = loader, dict(self.plan.uses)
        specs = manifest.by_name()
        for name, use in loader.plan.uses.items():
            own = use._replace(layers=(_DRAFT,))
            uses[name] = own.beside(uses.get(name), specs[name].dtype)
        self.plan, self.feeds = dataclasses.replace(self.plan, uses=uses), loader.feeds | self.feeds

    def load(
        self,
        names: Collection[str],
        tensors: Iterable[tuple[str, torch.Tensor]],
        tick: Callable[[], None],
        patch: Patch | None = None,
    ) -> None:
        """As :meth:`Loader.load`."""
        if self._draft is None:
            return self._model.load(names, tensors, tick, patch)
        of_model, of_draft = (
            [name for name in names if name in loader.plan.uses] for loader in (self._model, self._draft)
        )
        tensors, early, wanted = iter(tensors), list[tuple[str, torch.Tensor]](), set(of_draft)

        def for_the_model() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in tensors:
                if name in wanted:
                    early.append((name, _host_copy(tensor)))
                if name in self._model.plan.uses:
                    yield name, tensor

        self._model.load(of_model, itertools.islice(for_the_model(), len(of_model)), tick, patch)
        self._draft.load(of_draft, itertools.chain(early, tensors), tick)


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Boxed):
        return Boxed.of(_host_copy(tensor.part), tensor.box, tensor.shape)
    return tensor.to("cpu", copy=True)
