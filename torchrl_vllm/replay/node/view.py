"""The storage that TorchRL's samplers and writers see: the fields they decide by, and never a whole row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import LazyTensorStorage

from ..client.interface import UNSHARED
from ..protocol import indices
from ..rows import layouts, packing, texts
from ..rows.batch import Column, Path, as_path
from ..storage.files import RowFiles

CELL = "_cell"
_SMALL_BYTES = 16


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

    _len = 0  # TorchRL's is a property behind torch.compile's guards, which each call would pay for several times.

    def __init__(self, slots: np.ndarray) -> None:
        super().__init__(len(slots), **UNSHARED)
        self.initialized = True
        self.named: set[Path] = set()
        self.assigned: list[tuple[np.ndarray, np.ndarray]] = []
        self._slots = slots
        self._decoded: dict[int, dict[Path, Any]] = {}

    def __len__(self) -> int:
        return self._len

    def attach_files(self, files: RowFiles) -> None:
        self._files = files

    @property
    def _total_shape(self) -> torch.Size:
        return torch.Size([self.max_size])

    def forget(self, cells: np.ndarray) -> None:
        for cell in cells.tolist() if self._decoded else ():
            self._decoded.pop(cell, None)

    def column(self, path: Path, cells: np.ndarray) -> Column | None:
        """One key of these rows, or None if none has it."""
        schema = self._files.schema
        if numbers := schema.numbers_of([path]):
            return packing.unpack(self._files.read(cells, numbers), schema.select(numbers)).columns.get(path)
        if not schema.numbers_of([path[:depth] for depth in range(len(path))]):
            return None
        # It lies inside a history or a trajectory. Those are slow to decode, so each row's is decoded once.
        if missing := [cell for cell in cells.tolist() if path not in self._decoded.get(cell, ())]:
            rows = layouts.assemble(packing.unpack(self._files.read(indices(missing)), schema), None, {})
            for cell, row in zip(missing, rows.unbind(0), strict=True):
                for key in (*self.named, path):
                    value = row.get(key, None)
                    value = value.clone() if isinstance(value, torch.Tensor) else value
                    self._decoded.setdefault(cell, {})[key] = value
        items = [self._decoded[cell][path] for cell in cells.tolist()]
        has = np.array([item is not None for item in items], bool)
        present = [item for item in items if item is not None]
        return Column(present, None, None if has.all() else has) if present else None

    def describe(self, cells: np.ndarray) -> TensorDictBase:
        small = [f.path for f in self._files.schema.fields if f.fixed and f.nbytes <= _SMALL_BYTES]
        columns = {path: self.column(path, cells) for path in {*small, *self.named}}
        return TensorDict({path: _entry(column) for path, column in columns.items() if column}, [len(cells)])

    def get(self, index: Any) -> Any:
        index = index[0] if isinstance(index, tuple) else index
        cells = self._slots[: len(self)][index if isinstance(index, slice) else np.asarray(index)]
        described = self.describe(indices(cells).copy())
        return described if np.ndim(cells) else described[0]

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        slots = indices(cursor)
        self.assigned.append((slots, indices(data.get(CELL))))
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


def _entry(column: Column) -> Any:
    """Tensors of different shapes are given as their means, and missing ones as zero."""
    values = column.values
    if isinstance(values, list) and not isinstance(values[0], torch.Tensor):
        return texts.stack(column.by_row())
    if isinstance(values, list) or column.lengths is not None:
        items = column.items()
        same = all(item.shape == items[0].shape for item in items)
        values = torch.stack(items if same else [item.float().mean() for item in items])
    return layouts.with_zeros(values, column.has)
