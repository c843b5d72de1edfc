"""Step two, on every rank: it reads the model, finds its share, and copies that into its snapshot."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..net.messages import Request, T
from ..protocol import Slot
from ..protocol.ranks import Allocate, Copy, ListRanges, OwnedRanges, ReadModel, ScoreTokens
from ..wire import fault_points
from ..wire.chunk_server import machine
from ..wire.chunks import Portion
from ..wire.layout import Layout
from ..wire.snapshot import Snapshot
from . import ownership, shards
from .owner import Owner
from .ownership import Division, Stretch
from .probe import trainer_logprobs
from .ranks import Weights, supervise
from .source import Part, Source


def _copy(division: Division, snapshot: Snapshot, tick: Callable[[], None]) -> None:
    failure, gather = None, shards.Gatherer()
    # LoRA's factors come first and all at once: later, they would queue behind the chunks on every link.
    small = [t for item, share in division.steps if isinstance(share, Stretch) for t in item.inputs[1:]]
    factors = iter(shards.gather_together(small))
    for item, share in division.steps:
        gathered = (
            gather(item.inputs) if isinstance(share, bool) else [next(factors) for _ in item.inputs[1:]]
        )
        if failure is None:
            try:
                if share is True:
                    for spec, tensor in zip(item.specs, item.build(gathered), strict=True):
                        snapshot.write(spec.name, tensor)
                    del tensor
                elif isinstance(share, Stretch) and share.first < share.stop:
                    values = ownership.values_of(item, share, gathered)
                    for name, _, count, offset in ownership.owned(item, share):
                        snapshot.write(name, values[offset : offset + count])
                    del values
            except Exception as error:
                failure = error  # Gather on: leaving now would strand the others inside a collective.
        del gathered  # Before the next gather, so that only one item is ever whole.
        tick()
    if failure is not None:
        raise failure


def _free_cached_memory(gpus: list[str]) -> None:
    if gpus and torch.cuda.is_initialized() and machine(torch.device("cuda")).gpu in gpus:
        torch.cuda.empty_cache()


@dataclass
class SourceCache:
    """What is derived from the updater's model, kept from sync to sync while its structure stays the same."""

    signature: list[object] = field(default_factory=list)
    parts: dict[str, Part] = field(default_factory=dict)
    divisions: dict[str, tuple[object, Division]] = field(default_factory=dict)
    layouts: dict[Slot, Layout] = field(default_factory=dict)
    portions: dict[Slot, tuple[object, Portion]] = field(default_factory=dict)


class RankCapture:
    """One rank's view of the weights during one call. Parts are named ``merged``, ``base`` and ``adapter``.

    Args:
        weights: What is pushed.
        model: The updater's.
        ranks: Those that hold the weights together; empty if they are this process's own.
        cache: The updater's.
        owner: Keeps this rank's snapshots.
    """

    source: Source

    def __init__(
        self, weights: Weights, model: object, ranks: list[int], cache: SourceCache, owner: Owner
    ) -> None:
        self._weights, self._model, self._cache, self._owner = weights, model, cache, owner
        self._ranks, self._rank = (ranks, torch.distributed.get_rank()) if ranks else ([0], 0)
        self._parts: dict[str, Part] = {}
        self._divisions: dict[str, tuple[object, Division]] = {}

    def part(self, name: str) -> Part:
        if name not in self._parts:
            source = self.source
            self._parts[name] = (
                source.adapter() if name == "adapter" else source.weights(merge=name == "merged")
            )
        return self._parts[name]

    def handle(self, request: Request[Any], check: Callable[[], None]) -> Any:
        """``check`` raises once another rank has failed."""
        match request:
            case ReadModel():
                return self._read(request)
            case ListRanges():
                return self._list_ranges(request)
            case Allocate():
                return self._allocate(request)
            case Copy():
                return self._copy(request, check)
            case ScoreTokens():
                model = self._weights
                assert isinstance(model, nn.Module)
                return self._together(lambda tick: trainer_logprobs(model, request.token_ids), check)

    def _together(self, work: Callable[[Callable[[], None]], T], check: Callable[[], None]) -> T:
        if len(self._ranks) > 1:
            return supervise(work, check, self._owner.timeout)
        with torch.no_grad():
            return work(lambda: None)

    def _read(self, request: ReadModel) -> None:
        _free_cached_memory(request.waking_on)
        self.source = Source(self._weights, self._model, request.config, request.quantization)
        cache = self._cache
        self._parts, self._divisions = {}, {}
        if self._weights is self._model:  # Anything else must not be kept alive after its sync.
            if (signature := self.source.signature()) != cache.signature:
                cache.signature, cache.parts, cache.divisions = signature, {}, {}
            self._parts, self._divisions = cache.parts, cache.divisions
        if not self._parts:
            self.source.check_values()

    def _list_ranges(self, request: ListRanges) -> OwnedRanges:
        part, key = self.part(request.part), (self._ranks, request.sharing)
        if request.part not in self._divisions or self._divisions[request.part][0] != key:
            self._divisions[request.part] = key, Division(part, self._ranks, self._rank, request.sharing)
        division = self._divisions[request.part][1]
        return OwnedRanges(
            part.digest, division.digest, None if division.digest == request.known else division.holdings
        )

    def _allocate(self, request: Allocate) -> str:
        cache, slot, division = self._cache, request.slot, self._divisions[request.part][1]
        if request.layout is not None:
            cache.layouts[slot] = Layout.parse(request.layout)
        key = cache.layouts[slot], division.digest, request.chunk_bytes, request.first_chunk
        if slot not in cache.portions or cache.portions[slot][0] != key:
            cache.portions[slot] = (
                key,
                Portion(key[0], division.holdings, request.chunk_bytes, request.first_chunk),
            )
        return self._owner.allocate(slot, request.id, cache.portions[slot][1], request.keep).segment.address

    def _copy(self, request: Copy, check: Callable[[], None]) -> str:
        snapshot = self._owner.snapshot(request.id)
        fingerprint = self.part(request.fingerprint).fingerprint() if request.fingerprint else None
        with snapshot.writing():
            fault_points.passing("capture")
            self._together(functools.partial(_copy, self._divisions[request.part][1], snapshot), check)
        return fingerprint.result() if fingerprint else ""
