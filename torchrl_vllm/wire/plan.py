"""What one worker does with a manifest, as found by a dry run of its loaders."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .layout import Box, Manifest, enclose


class Use(NamedTuple):
    """How a worker uses a tensor: the box that it reads, the dtype that it keeps, the layers that it fills."""

    box: Box
    dtype: torch.dtype
    layers: tuple[str, ...]

    def beside(self, other: Use | None, unrounded: torch.dtype) -> Use:
        """Both uses of one tensor. If they keep different dtypes, it must come ``unrounded``."""
        if other is None:
            return self
        dtype = self.dtype if self.dtype == other.dtype else unrounded
        return Use(enclose(self.box, other.box), dtype, tuple(sorted({*self.layers, *other.layers})))


@dataclass(frozen=True, eq=False)
class LoadPlan:
    """The outcome of a dry run.

    Attributes:
        uses: By tensor. A tensor that this worker does not read is absent.
        tied: The tensors that fill a parameter which several layers share.
        problems: Why the manifest cannot be loaded.
        partial: The share filled of each parameter that is padded, or fused and missing a part.
        indivisible: Whether the loaders derive values from parameters, which must then all be loaded together.
        stale_draft: Why an MTP head's own layers are not synced, if they are not.
    """

    uses: dict[str, Use]
    tied: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    partial: dict[str, float] = field(default_factory=dict)
    indivisible: bool = False
    stale_draft: str | None = None

    @classmethod
    def whole(cls, manifest: Manifest) -> LoadPlan:
        """For one who keeps every tensor as it is."""
        return cls({spec.name: Use(spec.box, spec.dtype, (spec.name,)) for spec in manifest.specs})

    def with_whole_layers(self, changed: Collection[str] | None) -> list[str]:
        """The tensors to load when ``changed`` (None: all) did. A layer is loaded whole or not at all."""
        if changed is None:
            return list(self.uses)
        names = {name for name in changed if name in self.uses}
        if names and self.indivisible:
            return list(self.uses)
        while True:
            layers = {layer for name in names for layer in self.uses[name].layers}
            needed = [name for name, use in self.uses.items() if not layers.isdisjoint(use.layers)]
            if len(needed) == len(names):
                return needed
            names = set(needed)
