"""Columns as the TensorDict that a user asked for."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDictBase
from torch.nested._internal.nested_tensor import NestedTensor

from . import spans, texts
from .batch import Batch, Column, Nested, Path, bytes_of
from .values import as_class, make_td

Layout = Literal["jagged", "padded"] | None
_ABSENT = type(None)


def assemble(batch: Batch, layout: Layout, extras: dict[Path, torch.Tensor]) -> TensorDictBase:
    """The batch with ``extras``, a value for each row. By default, rows that differ make a lazy stack."""
    if () in batch.columns:
        return _trajectories(batch, layout, extras)
    if dims := batch.groups[()].dims:
        extras = {
            path: value.view(-1, *[1] * len(dims), *value.shape[1:]).expand(-1, *dims, *value.shape[1:])
            for path, value in extras.items()
        }
    parents = {path[:depth]: Nested(None, dims) for path in extras for depth in range(1, len(path))}
    columns = batch.columns | {path: Column(value) for path, value in extras.items()}
    batch = batch._replace(columns=columns, groups=batch.groups | parents | batch.groups)
    if layout is None and (batch.ragged or any(column.has is not None for column in batch.columns.values())):
        return _lazy_stack(batch)
    return _whole(batch, layout)


def _trajectories(batch: Batch, layout: Layout, extras: dict[Path, torch.Tensor]) -> TensorDictBase:
    if layout is not None:
        raise ValueError(
            f'Rows that are whole trajectories have no "{layout}" layout. Write reshape(-1) of them.'
        )
    rows = batch.columns[()].items()
    for number, row in enumerate(rows):
        row.update({key: value[number].expand(*row.shape, *value.shape[1:]) for key, value in extras.items()})
    return LazyStackedTensorDict(*rows)


def _lazy_stack(batch: Batch) -> TensorDictBase:
    entries: dict[Path, dict[str, list[Any]]] = {path: {} for path in batch.groups}
    for path, column in batch.columns.items():
        items = column.by_row()
        if isinstance(column.values, list):
            items = [NonTensorData(item) if type(item) is str else item for item in items]
        entries[path[:-1]][path[-1]] = items
    for path, group in reversed(batch.groups.items()):
        keys, size = entries[path], torch.Size(group.dims)
        rows = [dict(zip(keys, row, strict=True)) for row in zip(*keys.values(), strict=True)]
        if any(_ABSENT in set(map(type, items)) for items in keys.values()):
            rows = [{key: item for key, item in row.items() if item is not None} for row in rows]
        made = [
            as_class(group.kind, make_td(row, size), {}) if row or not (path and keys) else None
            for row in rows or [{} for _ in range(batch.rows)]
        ]
        if path:
            entries[path[:-1]][path[-1]] = made
    return LazyStackedTensorDict(*made)


def _whole(batch: Batch, layout: Layout) -> TensorDictBase:
    entries: dict[Path, dict[str, Any]] = {path: {} for path in batch.groups}
    notes: dict[Path, torch.Tensor] = {}
    offsets: dict[bytes, torch.Tensor] = {}
    for path, column in batch.columns.items():
        if column.has is not None:
            notes["present", *path] = torch.from_numpy(column.has.copy())
        values, lengths = column.values, column.lengths
        if isinstance(values, list):
            entry = texts.stack(column.by_row())
        elif lengths is None:
            entry = with_zeros(values, column.has)
        elif column.usual is not None and (lengths == column.usual).all():
            entry = with_zeros(values.view(len(lengths), column.usual, *values.shape[1:]), column.has)
        else:
            per_row = with_zeros(torch.from_numpy(lengths), column.has)
            if layout == "padded":
                entry, notes["lengths", *path] = _padded(values, per_row.numpy()), per_row
            else:
                entry = _jagged(values, per_row.numpy(), offsets)
        entries[path[:-1]][path[-1]] = entry
    for path, group in reversed(batch.groups.items()):
        td = as_class(group.kind, make_td(entries[path], (batch.rows, *group.dims)), {})
        if path:
            entries[path[:-1]][path[-1]] = td
    for (kind, *rest), note in notes.items():
        name = f"_{kind}" if (kind,) in batch.columns or (kind,) in batch.groups else kind
        td.set((name, *rest), note.view(-1, *[1] * len(group.dims)).expand(td.shape))
    return td


def with_zeros(values: torch.Tensor, has: np.ndarray | None) -> torch.Tensor:
    if has is None:
        return values
    return _padded(values, has.astype(np.int64))[:, 0]


def _padded(values: torch.Tensor, lengths: np.ndarray) -> torch.Tensor:
    padded = values.new_zeros(len(lengths), int(lengths.max()), *values.shape[1:])
    if values.nbytes:
        starts = np.arange(len(lengths)) * padded[0].nbytes
        spans.scatter(bytes_of(values).numpy(), starts, lengths * values[0].nbytes, bytes_of(padded).numpy())
    return padded


def _jagged(values: torch.Tensor, lengths: np.ndarray, offsets: dict[bytes, torch.Tensor]) -> torch.Tensor:
    """Keys of equal lengths share their offsets: only then does torch let them be multiplied."""
    if (key := lengths.tobytes()) not in offsets:
        offsets[key] = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
    # As torch.nested.nested_tensor_from_jagged would make it, in a quarter of the time.
    bounds = {
        "min_seqlen": torch.empty(int(lengths.min()), 0),
        "max_seqlen": torch.empty(int(lengths.max()), 0),
    }
    return NestedTensor(values, offsets[key], _metadata_cache=bounds)
