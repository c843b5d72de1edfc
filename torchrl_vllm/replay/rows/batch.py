"""A batch as columns, whichever kind of TensorDict it came in."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, TensorDictBase, is_tensorclass
from torch.nested._internal.nested_tensor import NestedTensor

from ...net import frames
from . import spans, texts
from .values import NON_TENSORS, class_name

Path = tuple[str, ...]
# The buffer writes these itself.
RESERVED = frozenset({"index", "index_generation"})
_LEAVES = (torch.Tensor, *NON_TENSORS)
_BATCH_SIZE, _ENTRIES = operator.attrgetter("_batch_size"), operator.attrgetter("_tensordict")


def as_path(key: str | Sequence[str]) -> Path:
    return (key,) if isinstance(key, str) else tuple(key)


def name_of(path: Path) -> str:
    return repr(path[0] if len(path) == 1 else path)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """In one dimension, and without a copy where they lie in order."""
    if not tensor.nbytes:
        return frames.NO_BYTES
    return frames.plain(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def common_dtype(tensors: Sequence[torch.Tensor]) -> torch.dtype:
    """Wide enough for every value: a float where there are some."""
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    dtype = functools.reduce(torch.promote_types, floats or dtypes)
    if len(dtypes) == 1 or not floats:
        return dtype
    return dtype if all(holds(dtype, tensor) for tensor in tensors) else torch.float64


def holds(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.to(dtype).to(tensor.dtype).equal(tensor)


class Nested(NamedTuple):
    """A nested TensorDict or tensorclass, and its batch dimensions within a row."""

    kind: str | None
    dims: tuple[int, ...]


class Column(NamedTuple):
    """One key, for the rows that have it."""

    values: torch.Tensor | list[Any]
    """An item for each row, or with ``lengths`` the rows end to end."""
    lengths: np.ndarray | None = None
    has: np.ndarray | None = None
    """For each row of the batch, whether it has this key. None if all do."""
    usual: int | None = None
    """A length that was never seen to vary."""

    def items(self) -> list[Any]:
        if isinstance(self.values, list):
            return self.values
        return list(
            self.values.unbind(0) if self.lengths is None else self.values.split(self.lengths.tolist())
        )

    def by_row(self) -> list[Any]:
        """With None for a row that lacks the key."""
        if self.has is None:
            return self.items()
        items = iter(self.items())
        return [next(items) if has else None for has in self.has.tolist()]

    def take(self, rows: np.ndarray) -> Column:
        has = self.has
        if has is not None:
            rows, has = (has.cumsum() - 1)[rows][has[rows]], None if has[rows].all() else has[rows]
        if isinstance(self.values, list):
            return self._replace(values=list(map(self.values.__getitem__, rows.tolist())), has=has)
        lengths = np.ones(len(self.values), np.int64) if self.lengths is None else self.lengths
        starts, sizes = spans.runs(spans.starts_of(lengths)[rows], lengths[rows])
        if len(starts) <= 1:
            values = self.values[starts.sum() : starts.sum() + sizes.sum()]
        else:
            values = self.values.new_empty(int(sizes.sum()), *self.values.shape[1:], device="cpu")
            step = self.values[0].nbytes
            spans.gather(bytes_of(self.values).numpy(), starts * step, sizes * step, bytes_of(values).numpy())
        return Column(values, None if self.lengths is None else lengths[rows], has, self.usual)

    def reduce(self, how: np.ufunc) -> np.ndarray:
        """A number for each row that has the key, such as its least. NaN for an empty one."""
        if isinstance(self.values, list):
            flat = [torch.as_tensor(item).detach().reshape(-1) for item in self.values]
            return Column(torch.cat(flat), np.array([len(item) for item in flat])).reduce(how)
        numbers = self.values.detach().cpu().double().numpy()
        numbers = how.reduce(numbers, axis=tuple(range(1, numbers.ndim)))
        if self.lengths is None:
            return numbers
        result, some = np.full(len(self.lengths), np.nan), self.lengths > 0
        result[some] = how.reduceat(numbers, spans.starts_of(self.lengths)[some])
        return result


def join_columns(columns: Sequence[Column], has: np.ndarray) -> Column:
    """One after another. ``has`` is for the whole."""
    tensors = [column.values for column in columns if isinstance(column.values, torch.Tensor)]
    lengths = [column.lengths for column in columns if column.lengths is not None]
    mask = None if has.all() else has
    if (
        len(tensors) < len(columns)
        or 0 < len(lengths) < len(columns)
        or len({t.shape[1:] for t in tensors}) > 1
    ):
        return Column([item for column in columns for item in column.items()], None, mask)
    dtype = common_dtype(tensors)
    values = torch.cat([tensor.to(dtype) for tensor in tensors])
    return Column(values, np.concatenate(lengths) if lengths else None, mask, columns[0].usual)


class Batch(NamedTuple):
    rows: int
    columns: dict[Path, Column]
    groups: dict[Path, Nested]
    """Children stand after their parents."""
    ragged: bool
    """Whether it is the kind of batch whose rows may differ: a lazy stack, or one with jagged tensors."""

    def take(self, rows: np.ndarray) -> Batch:
        kept = {path: c for path, c in self.columns.items() if c.has is None or c.has[rows].any()}
        return self._replace(rows=len(rows), columns={path: c.take(rows) for path, c in kept.items()})

    def tokens(self, key: Path | None) -> np.ndarray:
        """Each row's length under ``key``, or else under its longest ragged key."""
        lengths = np.zeros(self.rows, np.int64)
        for path, column in self.columns.items():
            if column.lengths is not None and key in (None, path):
                rows = slice(None) if column.has is None else column.has
                lengths[rows] = np.maximum(lengths[rows], column.lengths)
        return lengths


def concatenate(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]

    def has(batch: Batch, path: Path) -> np.ndarray:
        column = batch.columns.get(path)
        return np.full(batch.rows, column is not None) if column is None or column.has is None else column.has

    columns = {
        path: join_columns(
            [batch.columns[path] for batch in batches if path in batch.columns],
            np.concatenate([has(batch, path) for batch in batches]),
        )
        for path in dict.fromkeys(path for batch in batches for path in batch.columns)
    }
    groups = {path: group for batch in batches for path, group in batch.groups.items()}
    return Batch(sum(batch.rows for batch in batches), columns, groups, any(b.ragged for b in batches))


class _NeedsRows(Exception):
    """A batch cannot be taken apart column by column."""


def take_apart(data: TensorDictBase) -> Batch:
    groups: dict[Path, Nested] = {}
    count = data.batch_size[0]
    if not isinstance(data, LazyStackedTensorDict):
        try:
            _walk(data, (), leaves := dict[Path, Any](), groups, 1)
            jagged = any(map(_is_nested, leaves.values()))
            return Batch(count, {path: _column(value) for path, value in leaves.items()}, groups, jagged)
        except _NeedsRows:
            groups = {}
    members = data.unbind(0)
    try:
        _transpose(members, (), columns := dict[Path, Column](), groups)
        return Batch(count, columns, groups, True)
    except _NeedsRows:
        columns, groups = {}, {}
    rows: list[dict[Path, Any]] = []
    for row in members:
        rows.append({})
        _walk(row, (), rows[-1], groups, 0)
    for path in dict.fromkeys(itertools.chain.from_iterable(rows)):
        items = [row[path] for row in rows if path in row]
        has = None if len(items) == count else np.array([path in row for row in rows])
        columns[path] = Column(texts.unwrap(items), None, has)
    return Batch(count, columns, groups, True)


def from_mapping(given: Mapping[Any, Any], count: int) -> Batch:
    """From a tensor or a list for each key."""
    columns = {}
    for key, value in given.items():
        path = as_path(key)
        if (size := value.size(0) if isinstance(value, torch.Tensor) else len(value)) != count:
            raise ValueError(f"{name_of(path)} has {size} values for {count} rows.")
        whole = isinstance(value, _LEAVES)
        columns[path] = _column(value) if whole else Column(list(value))
    return Batch(count, columns, {}, True)


def _is_nested(value: object) -> bool:
    """Asking a jagged tensor itself goes through Python's dispatch, and takes as long as a small copy."""
    return isinstance(value, NestedTensor) or (isinstance(value, torch.Tensor) and value.is_nested)


def _column(value: Any) -> Column:
    if not isinstance(value, torch.Tensor):
        return Column(texts.unstack(value))
    if not _is_nested(value):
        return Column(value)
    nested: Any = value  # Its public accessors each take longer than a small copy.
    if getattr(nested, "_ragged_idx", None) != 1 or nested._lengths is not None:
        return Column(list(value.unbind(0)))
    offsets = nested._offsets.cpu().numpy().astype(np.int64)
    return Column(nested._values[offsets[0] : offsets[-1]], offsets[1:] - offsets[:-1])


def _transpose(
    rows: Sequence[object], path: Path, columns: dict[Path, Column], groups: dict[Path, Nested]
) -> None:
    """What :func:`_walk` finds in plain rows with the same keys, without any Python for each row."""
    if set(map(type, rows)) != {TensorDict} or any(map(_BATCH_SIZE, rows)):
        raise _NeedsRows
    entries = list(map(_ENTRIES, rows))
    if len(set(map(tuple, entries))) > 1:
        raise _NeedsRows
    groups[path] = Nested(None, ())
    for key in entries[0]:
        if not path and key in RESERVED:
            continue
        items = list(map(operator.itemgetter(key), entries))
        if all(issubclass(kind, _LEAVES) for kind in set(map(type, items))):
            columns[(*path, key)] = Column(texts.unwrap(items))
        else:
            _transpose(items, (*path, key), columns, groups)


def _walk(
    group: Any, path: Path, leaves: dict[Path, Any], groups: dict[Path, Nested], batch_dims: int
) -> None:
    tensorclass = type(group) is not TensorDict and is_tensorclass(group)
    td = group._tensordict if tensorclass else group
    dims = tuple(td.batch_size)[batch_dims:]
    if batch_dims and (isinstance(td, LazyStackedTensorDict) or (dims and _has_text(td))):
        raise _NeedsRows
    if not batch_dims and dims and (isinstance(td, LazyStackedTensorDict) or path or _has_text(td)):
        leaves[path] = group  # A history, or a whole trajectory: it has a length of its own.
        return
    if path not in groups:
        groups[path] = Nested(class_name(group) if tensorclass else None, dims)
    for key, value in td._tensordict.items() if type(td) is TensorDict else td.items():
        if not path and key in RESERVED:
            continue
        if type(value) is torch.Tensor or isinstance(value, _LEAVES):
            leaves[(*path, key)] = value
        else:
            _walk(value, (*path, key), leaves, groups, batch_dims)
    for key, value in group._non_tensordict.items() if tensorclass else ():
        if value is not None:
            leaves[(*path, key)] = NonTensorData(value, batch_size=td.batch_size)


def _has_text(td: TensorDictBase) -> bool:
    return any(isinstance(value, NON_TENSORS) or is_tensorclass(value) for value in td.values(True))
