"""Which rank copies which elements of a part. A rank owns one flat range of a tensor, or none.

What is no such range of a rank's own memory is gathered, to one rank after another.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..protocol.ranks import Sharing
from . import shards
from .source import Item, Part

_LEAST_SHARE = 1 << 14  # Elements. Replicas do not divide less than this for each.


class Stretch(NamedTuple):
    """Elements ``first:stop`` of an item's first input, whose local part begins at element ``held``."""

    first: int
    stop: int
    held: int


class Division:
    """One rank's share of a part. Every rank derives the same steps, and so joins the same collectives.

    Attributes:
        steps: For each item, the stretch that this rank owns, or whether it owns what is gathered.
        holdings: Rows of tensor number, first element and count.
    """

    def __init__(self, part: Part, ranks: list[int], rank: int, sharing: Sharing) -> None:
        self._ranks, self._rank, self._sharing = ranks, rank, sharing
        self._turns = itertools.cycle(ranks)
        to_first = self._tied_but_unlike(part)
        self.steps: list[tuple[Item, Stretch | bool]] = [
            (item, rank == ranks[0] if id(item) in to_first else self._share_of(item)) for item in part.items
        ]
        numbers = {spec.name: number for number, spec in enumerate(part.manifest.specs)}
        rows = [
            (numbers[name], first, count)
            for item, share in self.steps
            for name, first, count, _ in owned(item, share)
        ]
        self.holdings = torch.tensor(rows, dtype=torch.int64).view(-1, 3)
        self.digest = hashlib.sha256(f"{part.digest}{rows}".encode()).hexdigest()

    def _cut(self, item: Item) -> shards.Cut | None:
        if not self._sharing.shards or item.value is None:
            return None
        # Ranges spare a lone rank only the experts' copies.
        if len(self._ranks) == 1 and len(item.specs) == 1:
            return None
        cut = shards.cut_of(item.inputs[0], self._ranks, self._rank)
        return cut if cut is not None and item.starts() is not None else None

    def _tied_but_unlike(self, part: Part) -> set[int]:
        """Tensors that must be equal are compared by their owners, so those have to be the same."""
        items = {spec.name: item for item in part.items for spec in item.specs}
        found: set[int] = set()
        for pair in ([items[name] for name in names if name in items] for names in self._sharing.ties):
            kinds = {
                shards.kind_of(item.inputs[0]) if len(item.specs) == 1 and self._cut(item) else None
                for item in pair
            }
            if None in kinds or len(kinds) > 1:
                found.update(map(id, pair))
        return found

    def _share_of(self, item: Item) -> Stretch | bool:
        cut = self._cut(item)
        if cut is None:
            spread = self._sharing.shards and any(map(shards.is_sharded, item.inputs))
            return self._rank == (next(self._turns) if spread else self._ranks[0])
        size, replicas = cut.stop - cut.first, cut.replicas
        if not self._sharing.replicas or size < replicas * _LEAST_SHARE:
            replicas = 1
        if cut.replica is None or cut.replica >= replicas:
            return Stretch(0, 0, 0)
        first, stop = (cut.first + size * index // replicas for index in (cut.replica, cut.replica + 1))
        return Stretch(first, stop, cut.first)


def owned(item: Item, share: Stretch | bool) -> Iterator[tuple[str, int, int, int]]:
    """Each tensor that it owns some of: name, first element, count, and where those lie in the stretch."""
    if isinstance(share, bool):
        yield from ((spec.name, 0, spec.numel, 0) for spec in item.specs if share and spec.numel)
        return
    for spec, start in zip(item.specs, item.starts() or (), strict=True):
        first, stop = max(share.first, start), min(share.stop, start + spec.numel)
        if first < stop:
            yield spec.name, first - start, stop - first, first - share.first


def values_of(item: Item, stretch: Stretch, factors: list[torch.Tensor]) -> torch.Tensor:
    """The stretch's values, flat. ``factors`` are the item's further inputs, whole."""
    assert item.value is not None
    first, stop, held = stretch
    flat = shards.local(item.inputs[0]).reshape(-1)[first - held : stop - held]
    if item.value.rows is None:
        return flat
    # ZeRO-3 cuts in mid-row. The rest of such a row is computed from zeros, and dropped.
    inner = item.value.shape[1:]
    width = math.prod(inner)
    before, after = first % width, -stop % width
    if before or after:
        flat = torch.nn.functional.pad(flat, (before, after))
    factors = [factor.to(flat.device) for factor in factors]
    rows = item.value.rows(slice(first // width, (stop + after) // width), flat.view(-1, *inner), *factors)
    return rows.reshape(-1)[before : before + stop - first]
