"""Copies the trainer's weights into a snapshot, one item at a time, with every rank taking part."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import SyncError
from ..wire.snapshot import Snapshot
from . import shards
from .ranks import Follower, Leader, supervise
from .source import Part, Source


def _copy(part: Part, snapshot: Snapshot | None, tick: Callable[[], None]) -> None:
    failure, gather = None, shards.Gatherer()
    for item in part.items:
        gathered = gather(item.inputs)
        if snapshot is not None and failure is None:
            try:
                for spec, tensor in zip(item.specs, item.build(gathered), strict=True):
                    snapshot.write(spec.name, tensor)
                del tensor
            except Exception as error:
                failure = error  # Gather on: leaving now would strand the others inside a collective.
        del gathered  # Before the next gather, so that only one item is ever whole.
        tick()
    if failure is not None:
        raise failure


class Destination(NamedTuple):
    """What every rank must know of the engines.

    Attributes:
        config: Their model's configuration.
        quantization: How their checkpoint is quantized, if it is.
        waking_on: The GPUs of those that may be asleep, and so need their memory back.
    """

    config: str = ""
    quantization: str = ""
    waking_on: tuple[str, ...] = ()


def _free_cached_memory(gpus: tuple[str, ...]) -> None:
    if gpus and torch.cuda.is_initialized():
        own = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        if own in gpus:
            torch.cuda.empty_cache()


@dataclass
class Memo:
    """The parts of the updater's model, kept from sync to sync while its structure stays the same."""

    signature: list[Any] = field(default_factory=list)
    parts: dict[str, Part] = field(default_factory=dict)


class _Parts:
    """One rank's view of the weights. Parts are named ``merged``, ``base`` and ``adapter``."""

    source: Source

    def __init__(self, weights: nn.Module | dict[str, torch.Tensor], model: Any, memo: Memo) -> None:
        self._weights, self._model, self._memo = weights, model, memo
        self._parts: dict[str, Part] = {}

    def read(self, destination: Destination) -> None:
        _free_cached_memory(destination.waking_on)
        self.source = Source(self._weights, self._model, destination.config, destination.quantization)
        if self._weights is self._model:  # Anything else must not be kept alive after its sync.
            if (signature := self.source.signature()) != self._memo.signature:
                self._memo.signature, self._memo.parts = signature, {}
            self._parts = self._memo.parts
        if not self._parts:
            self.source.check_values()

    def part(self, name: str) -> Part:
        if name not in self._parts:
            source = self.source
            self._parts[name] = (
                source.adapter() if name == "adapter" else source.weights(merge=name == "merged")
            )
        return self._parts[name]

    def digest(self, name: str) -> str:
        return hashlib.sha256(repr(self.part(name).manifest).encode()).hexdigest()

    def fingerprint(self, name: str) -> str:
        return self.part(name).fingerprint().result()


class Capture(_Parts):
    """The leader's view: whatever it does, it has the followers do too."""

    def __init__(
        self, weights: nn.Module | dict[str, torch.Tensor], model: Any, memo: Memo, leader: Leader
    ) -> None:
        super().__init__(weights, model, memo)
        self._leader = leader

    def read(self, destination: Destination) -> None:
        self._leader.tell("read", **destination._asdict())
        super().read(destination)
        self._leader.replies()

    def start_fingerprint(self, name: str) -> Callable[[], str]:
        """Returns a function that waits for all ranks' checksums. This rank's is computed meanwhile."""
        self._leader.tell("fingerprint", name=name)
        own = self.part(name).fingerprint()
        others = self._leader.replies()
        return lambda: " ".join([own.result(), *others])

    def copy(self, name: str, snapshot: Snapshot) -> None:
        part, leader = self.part(name), self._leader
        with snapshot.writing(), torch.no_grad():
            if leader.alone:
                return _copy(part, snapshot, lambda: None)
            leader.tell("digest", name=name)
            if set(leader.replies()) != {self.digest(name)}:
                raise SyncError("The trainer's ranks hold different tensors. Pass the same model on each.")
            leader.tell("copy", name=name)
            supervise(functools.partial(_copy, part, snapshot), leader.check, leader.timeout)
            leader.replies()


def assist(weights: nn.Module | dict[str, torch.Tensor], model: Any, memo: Memo, follower: Follower) -> None:
    """A follower's share of a capture."""
    parts = _Parts(weights, model, memo)

    def copy(name: str) -> None:
        supervise(functools.partial(_copy, parts.part(name), None), follower.check, follower.timeout)

    follower.follow(
        {
            "read": lambda **known: parts.read(Destination(**known)),
            "digest": parts.digest,
            "fingerprint": parts.fingerprint,
            "copy": copy,
        }
    )
