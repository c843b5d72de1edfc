"""Finds the versions in a store, and rebuilds one: part by part, from a whole version or from one that is at hand."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..errors import NoRoomError, ResendError, StoreError
from ..wire import delta
from ..wire.checksum import checksum_of_parts
from ..wire.compiled import expect_deltas, loading_kernels
from ..wire.layout import Layout
from ..wire.memory import available_memory
from ..wire.messages import HEADER, ChunkHeader
from . import records
from .objects import Objects, in_parallel
from .records import CHUNK_BYTES, StoredModel, StoredPart, VersionName, VersionRecord

Allocate = Callable[[Layout], torch.Tensor]


class Rebuilt(NamedTuple):
    """A version in memory. ``data`` has its tensors end to end."""

    name: VersionName
    model: StoredModel
    layout: Layout
    data: torch.Tensor

    @property
    def dtype(self) -> str:
        """That of its largest tensor, as a configuration names it."""
        return str(max(self.layout.specs, key=lambda spec: spec.numel).dtype).removeprefix("torch.")

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.layout.tensor(self.data, name) for name in self.layout.spans}


class Chain(NamedTuple):
    """The way to a version, oldest first. Without a ``start`` in memory, the first is read whole."""

    start: Rebuilt | None
    steps: list[VersionRecord]
    model: StoredModel

    @property
    def bytes_to_read(self) -> int:
        return sum(r.bytes_to_read(self.start is None and r is self.steps[0]) for r in self.steps)


class StoreReader:
    def __init__(self, url: str | os.PathLike[str], timeout: float = 120.0) -> None:
        self.objects = Objects(url, timeout)
        self.url = self.objects.url

    def newest_first(self) -> Iterator[int]:
        shelves = [n for n in self.objects.names(records.MANIFESTS) if re.fullmatch(records.SHELF_NAME, n)]
        for shelf in sorted(shelves, reverse=True):
            names = self.objects.names(f"{records.MANIFESTS}/{shelf}")
            numbers = [int(name[:12]) for name in names if re.fullmatch(records.MANIFEST_NAME, name)]
            yield from sorted((number for number in numbers if number // 100 == int(shelf)), reverse=True)

    def newest(self) -> int:
        """0 if there is none."""
        return next(self.newest_first(), 0)

    def has(self, version: int) -> bool:
        return self.objects.read(records.manifest_of(version), 1) is not None

    def lacking(self, version: int | None) -> StoreError:
        if not (kept := list(self.newest_first())):
            return StoreError(f"There is no version at {self.url}. Check the address, or publish one.")
        return StoreError(
            f"There is no version {version} at {self.url}. It has {len(kept)}, from {kept[-1]} to {kept[0]}."
        )

    def record(self, version: int, most: int = records.MOST_MANIFEST_BYTES) -> VersionRecord | None:
        name = records.manifest_of(version)
        if (data := self.objects.read(name, most + 1)) is None:
            return None
        if len(data) > most:
            limit = records.MOST_MANIFEST_BYTES >> 20
            raise records.damaged(self.objects.shown(name), f"a version's manifests may have {limit} MiB")
        return records.from_bytes(data, version, self.objects.shown(name))

    def _back_from(self, version: int) -> Iterator[VersionRecord]:
        if version < 1 or (record := self.record(version)) is None:
            raise self.lacking(version)
        room = records.MOST_MANIFEST_BYTES - record.size
        yield record
        while (base := record.base) is not None:
            if (record := self.record(base.version, room)) is None:
                raise self._missing(records.manifest_of(base.version), version)
            if record.name != base:
                shown = self.objects.shown(records.manifest_of(base.version))
                raise records.damaged(shown, f"it is not the one that version {version} builds on")
            room -= record.size
            yield record

    def _missing(self, name: str, version: int) -> StoreError:
        return StoreError(
            f"{self.objects.shown(name)} is missing, and version {version} needs it. Restore it from a copy, or "
            "use another version."
        )

    def chain(self, version: int) -> Chain:
        """From the last whole version."""
        steps = []
        for record in self._back_from(version):
            steps.append(record)
            if record.whole:
                break
        return Chain(None, steps[::-1], next(record.model for record in steps if record.model))

    def _chain_from(self, start: Rebuilt, version: int) -> Chain | None:
        """None unless there are deltas all the way, and fewer bytes of them than a model has."""
        steps, size = [], 0
        for record in self._back_from(version):
            steps.append(record)
            size += record.bytes_to_read(as_whole=False)
            if record.base is None or record.base.version < start.name.version or size > start.layout.nbytes:
                break
            if record.base == start.name:
                model = next((record.model for record in steps if record.model), start.model)
                return Chain(start, steps[::-1], model) if model.tensors == start.model.tensors else None
        return None

    def rebuild(
        self, version: int, start: Rebuilt | None = None, allocate: Allocate | None = None
    ) -> Rebuilt:
        """In new memory, or in what ``allocate`` gives. ``start``, an earlier version, is only read."""
        chain = None
        try:
            if start and (chain := self._chain_from(start, version)):
                return self._read(chain, allocate)
        except StoreError:
            if chain and not any(record.whole for record in chain.steps):  # There is no way around it.
                raise
        return self._read(self.chain(version), allocate)

    def _read(self, chain: Chain, allocate: Allocate | None) -> Rebuilt:
        name = chain.steps[-1].name
        layout = chain.start.layout if chain.start else Layout(chain.model.tensors.specs)
        expect_deltas(layout)
        if allocate is None and layout.nbytes > (free := available_memory()):
            raise NoRoomError(
                f"Version {name.version} at {self.url} needs {layout.nbytes / 1e9:.1f} GB of memory, and "
                f"{free / 1e9:.1f} GB are free."
            )
        data = allocate(layout) if allocate else torch.empty(layout.nbytes, dtype=torch.uint8)
        in_parallel(
            lambda part: self._read_part(chain, layout, part, data.numpy()), records.count_parts(layout)
        )
        return Rebuilt(name, chain.model, layout, data)

    def _read_part(self, chain: Chain, layout: Layout, part: int, target: np.ndarray) -> None:
        chunks = records.chunks_in(layout, part)
        for record in chain.steps:
            is_first = record is chain.steps[0]
            kind = "whole" if is_first and chain.start is None else "delta"
            parts, name = record.whole if kind == "whole" else record.delta, record.name.part(kind, part)
            if len(parts) != records.count_parts(layout):
                shown = self.objects.shown(records.manifest_of(record.name.version))
                raise records.damaged(shown, "it has too few parts, or too many")
            if (data := self.objects.read(name, parts[part].size + 1)) is None:
                raise self._missing(name, chain.steps[-1].name.version)
            try:
                if StoredPart.of(data) != parts[part]:
                    raise ValueError("it does not match its checksum")
                old = chain.start.data.numpy() if is_first and chain.start else None
                _apply(data, chunks, target, old, check=record is chain.steps[-1])
            except (ValueError, struct.error, ResendError) as error:
                raise records.damaged(self.objects.shown(name), error) from None


def _apply(data: bytes, chunks: range, target: np.ndarray, old: np.ndarray | None, check: bool) -> None:
    """Each chunk is copied from ``old``, changed and checked while it is in the processor's cache.

    Only the last step's result need be checked: a wrong byte before it stays wrong, or is replaced.
    """
    offset = 0
    for number in chunks:
        chunk = target[span := slice(number * CHUNK_BYTES, (number + 1) * CHUNK_BYTES)]
        header = ChunkHeader.unpack(data[offset : offset + HEADER.size])
        if header.chunk != number or not 0 <= header.size <= len(chunk):
            raise ValueError("its chunks are not those of its place")
        payload = np.frombuffer(data, np.uint8, header.size, offset + HEADER.size)
        offset += HEADER.size + header.size
        if not header.width:
            chunk[:] = payload
        elif old is not None:
            chunk[:] = old[span]
        if header.width and header.changes:
            list(loading_kernels())
            delta.apply(chunk, [[0, len(chunk)]], torch.tensor(payload), header.width, header.changes)
        if check and checksum_of_parts([chunk.data]) != header.checksum:
            raise ValueError("it does not give the weights that were published")
