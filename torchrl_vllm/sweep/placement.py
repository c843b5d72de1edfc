"""What a trial asks of Ray, and which of its ranks runs where."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Resources = dict[str, float]


@dataclass(frozen=True)
class TrialNeeds:
    """With ``engine``, the first rank starts engines beside itself, which get the CPUs and GPUs that are left."""

    ranks: int
    cpus: float
    gpus: int
    engine: bool

    def __str__(self) -> str:
        return f"{self.ranks} ranks, {self.cpus:g} CPUs and {self.gpus} GPUs"

    @property
    def whole(self) -> Resources:
        return _resources(self.cpus, self.gpus)

    def bundles(self, nodes: Sequence[Resources]) -> list[Resources]:
        """One if a node can hold the trial, and otherwise one for each rank."""
        if self.ranks == 1 or slots([self.whole], nodes):
            return [self.whole]
        share = self.cpus / (self.ranks + self.engine)
        cpus = math.floor(share) or math.floor(100 * share) / 100
        gpus = min(self.gpus, 1) if self.engine else self.gpus // self.ranks
        others = self.ranks - 1
        first = _resources(cpus * (1 + self.engine), self.gpus - others * gpus)
        return [first, *[_resources(cpus, gpus)] * others]


def _resources(cpus: float, gpus: float) -> Resources:
    return {kind: count for kind, count in (("CPU", cpus), ("GPU", gpus)) if count}


def slots(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> int:
    """How many trials these nodes hold at once."""
    free, count = [dict(node) for node in nodes], 0
    while True:
        for bundle in bundles:
            node = next((n for n in free if all(n.get(kind, 0) >= bundle[kind] for kind in bundle)), None)
            if node is None:
                return count
            node.update({kind: node[kind] - bundle[kind] for kind in bundle})
        count += 1


class Site(NamedTuple):
    """Where Ray has put a bundle."""

    node: str
    address: str
    gpus: list[str]


class Seat(NamedTuple):
    """A rank's bundle, and the variables that tell it its place."""

    bundle: int
    env: dict[str, str]


def seats(sites: Sequence[Site], ranks: int) -> list[Seat]:
    """In the order of ranks, which are numbered node by node. A rank's GPU is the one at its local rank."""
    bundles = list(range(ranks)) if len(sites) > 1 else [0] * ranks
    found: list[Seat] = []
    for number, node in enumerate(dict.fromkeys(site.node for site in sites)):
        here = [bundle for bundle in bundles if sites[bundle].node == node]
        held = [sites[bundle].gpus for bundle in dict.fromkeys(here)]
        gpus = [gpu for own in held for gpu in own[:1]] + [gpu for own in held for gpu in own[1:]]
        for local, bundle in enumerate(here):
            place = {
                "RANK": len(found),
                "WORLD_SIZE": ranks,
                "LOCAL_RANK": local,
                "LOCAL_WORLD_SIZE": len(here),
            }
            env = {
                name: str(value)
                for name, value in {**place, "GROUP_RANK": number, "NODE_RANK": number}.items()
            }
            found.append(Seat(bundle, env | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})))
    return found
