"""The storage that TorchRL's samplers and writers see: the fields they decide by, and never a whole row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase
from torchrl.data import LazyTensorStorage

from . import packing
from .files import RowFiles
from .schema import Path, Schema

CELL = "_cell"
_SMALL_BYTES = 16
# For TorchRL's storages and writers. Otherwise each counter has a named semaphore, which outlives a killed actor.
UNSHARED = {"compilable": True}


def as_path(key: Any) -> Path:
    return (key,) if isinstance(key, str) else tuple(key)


def keys_named_by(*parts: Any) -> Iterator[Path]:
    """The keys that samplers and writers are configured with, by TorchRL's habit of naming them."""
    for part in parts:
        for name, value in vars(part).items():
            if name.endswith("_key") and isinstance(value, str | tuple):
                yield as_path(value)
            elif name.endswith("_keys") and isinstance(value, list | tuple):
                yield from map(as_path, value)


class View(LazyTensorStorage):
    """Reading gives small columns and the named keys. Writing only notes which cell goes to which slot."""

    def __init__(self, slots: np.ndarray) -> None:
        super().__init__(len(slots), **UNSHARED)
        self.initialized = True
        self.named: set[Path] = set()
        self.assigned: list[tuple[np.ndarray, np.ndarray]] = []
        self._slots = slots
        self._decoded: dict[int, dict[Path, Any]] = {}

    def attach_files(self, files: RowFiles, schema: Schema) -> None:
        self._files, self._schema = files, schema

    @property
    def _total_shape(self) -> torch.Size:
        return torch.Size([self.max_size])

    def forget(self, cells: np.ndarray) -> None:
        for cell in cells.tolist() if self._decoded else ():
            self._decoded.pop(cell, None)

    def field(self, path: Path, cells: np.ndarray) -> Any:
        """One key of these rows, or None if they do not have it."""
        for field, column in zip(self._schema.columns, self._files.columns, strict=True):
            if field.path == path:
                return packing.as_typed(column.tensor[torch.from_numpy(cells)], field)
        if not any(path[: len(field.path)] == field.path for field in self._schema.others):
            return None
        # Records are slow to decode, so each row's is decoded once.
        missing = [cell for cell in cells.tolist() if path not in self._decoded.get(cell, ())]
        if missing:
            rows = packing.unpack(self._files.read(packing.indices(missing)), self._schema, {})
            for cell, row in zip(missing, rows.unbind(0), strict=True):
                for key in (*self.named, path):
                    value = row.get(key, None)
                    value = value.clone() if isinstance(value, torch.Tensor) else value
                    self._decoded.setdefault(cell, {})[key] = value
        items = [self._decoded[cell][path] for cell in cells.tolist()]
        if not items or items[0] is None:
            return None
        if not isinstance(items[0], torch.Tensor):
            return NonTensorStack(*items)
        same = all(item.shape == items[0].shape for item in items)
        return torch.stack(items if same else [item.float().mean() for item in items])

    def describe(self, cells: np.ndarray) -> TensorDictBase:
        small = [field.path for field in self._schema.columns if field.nbytes <= _SMALL_BYTES]
        fields = {path: self.field(path, cells) for path in {*small, *self.named}}
        return TensorDict({path: value for path, value in fields.items() if value is not None}, [len(cells)])

    def get(self, index: Any) -> Any:
        index = index[0] if isinstance(index, tuple) else index
        cells = self._slots[: len(self)][index if isinstance(index, slice) else np.asarray(index)]
        described = self.describe(packing.indices(cells).copy())
        return described if np.ndim(cells) else described[0]

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        slots = packing.indices(cursor)
        self.assigned.append((slots, packing.indices(data.get(CELL))))
        self.note(slots, set_cursor)

    def note(self, slots: np.ndarray, set_cursor: bool = True) -> None:
        self._len = max(len(self), int(slots.max()) + 1)
        self._bump_mutation_revision()
        if set_cursor:
            self._set_last_cursor(int(slots[-1]))

    def _empty(self) -> None:
        self._len = 0
        self._decoded.clear()
        self._bump_mutation_revision()
