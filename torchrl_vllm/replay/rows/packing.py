"""Columns as plain bytes, the form in which they are stored and sent, and back."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from tensordict import NonTensorData, is_tensor_collection

from ...net import frames
from ..protocol import PackedRows, as_text, indices
from . import spans, texts
from .batch import Batch, Column, Path, bytes_of, holds, join_columns
from .schema import Field, Schema
from .values import NON_TENSORS

_DTYPE, _SHAPE, _NBYTES = map(operator.attrgetter, ("dtype", "shape", "nbytes"))


class Packed(NamedTuple):
    """Rows under a schema, or under its first fields: the others are then absent."""

    rows: int
    parts: list[torch.Tensor]
    """For each field, its bytes, row after row."""
    sizes: np.ndarray
    """For each field in the heap, the size of each row's value."""
    has: np.ndarray | None = None
    """For each field, which rows have it. None if all have all."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.parts))

    def to_message(self) -> PackedRows:
        return self.rows, self.parts, as_text(self.sizes), marks_to_message(self.has)

    @classmethod
    def from_message(cls, message: PackedRows) -> Packed:
        rows, parts, text, has = message
        sizes = indices(text).reshape(-1, rows) if rows else np.zeros((0, 0), np.int64)
        return cls(rows, parts, sizes, marks_from_message(has, len(parts), rows))

    def check(self, schema: Schema) -> Packed:
        """For what came over the network."""
        check_sizes(self.sizes, len(self.parts), schema)
        totals = iter(self.sizes.sum(1).tolist())
        for field, part in zip(schema.fields, self.parts, strict=False):
            size = self.rows * field.nbytes if field.fixed else next(totals)
            if self.rows < 1 or part.dtype != torch.uint8 or part.shape != (size,):
                raise ValueError("The columns of a batch do not fit the buffer's schema.")
        return self

    def take(self, rows: np.ndarray, schema: Schema) -> Packed:
        parts, sizes = [], iter(self.sizes)
        for field, part in zip(schema.fields, self.parts, strict=False):
            each = np.full(self.rows, field.nbytes) if field.fixed else next(sizes)
            parts.append(torch.empty(int(each[rows].sum()), dtype=torch.uint8))
            spans.gather(part.numpy(), spans.starts_of(each)[rows], each[rows], parts[-1].numpy())
        return Packed(len(rows), parts, self.sizes[:, rows], None if self.has is None else self.has[:, rows])

    def digest(self) -> bytes:
        total = xxhash.xxh3_128(self.sizes.tobytes())
        for part in self.parts:
            total.update(frames.memory_of(part))
        return total.digest()


def marks_to_message(has: np.ndarray | None) -> torch.Tensor | None:
    return None if has is None else torch.from_numpy(has)


def marks_from_message(has: torch.Tensor | None, fields: int, rows: int) -> np.ndarray | None:
    return None if has is None else has.bool().numpy().reshape(fields, rows)


def check_sizes(sizes: np.ndarray, fields: int, schema: Schema) -> None:
    """Raise unless these can be the sizes of values for the schema's first ``fields``."""
    steps = [field.nbytes if field.ragged else 1 for field in schema.fields[:fields] if not field.fixed]
    if (
        not 0 < fields <= len(schema.fields)
        or len(steps) != len(sizes)
        or (steps and (sizes.min() < 0 or (sizes % np.array(steps)[:, None]).any()))
    ):
        raise ValueError("The sizes in a batch do not fit the buffer's schema.")


def pack(batch: Batch, schema: Schema) -> Packed:
    """Raises, naming the key, unless every value fits its field."""
    parts, sizes, has = [], [], None
    for number, field in enumerate(schema.fields):
        column = batch.columns.get(field.path) if schema.by_path[field.path] is field else None
        data, each = _field_bytes(field, column) if column else (frames.NO_BYTES, None)
        if column is None or column.has is not None:
            has = np.ones((len(schema.fields), batch.rows), bool) if has is None else has
            has[number] = False if column is None else column.has
            if field.fixed:
                whole = np.zeros((batch.rows, field.nbytes), np.uint8)
                whole[has[number]] = data.numpy().reshape(has[number].sum(), field.nbytes)
                data = torch.from_numpy(whole.reshape(-1))
            else:
                given, each = each, np.zeros(batch.rows, np.int64)
                each[has[number]] = 0 if given is None else given
        parts.append(data)
        if each is not None:
            sizes.append(each)
    return Packed(batch.rows, parts, np.array(sizes, np.int64).reshape(len(sizes), batch.rows), has)


def digest(batch: Batch) -> bytes:
    return pack(batch, Schema.infer(batch, None)).digest()


def _field_bytes(field: Field, column: Column) -> tuple[torch.Tensor, np.ndarray | None]:
    """The values end to end, and unless the field is fixed the size of each."""
    if not field.fixed and not field.ragged:
        try:
            items = _checked_items(field, column.items())
            if field.dtype is not None:
                _check_shapes(field, items)
            return texts.to_bytes(items)
        except TypeError as error:
            raise TypeError(f"{field.name}: {error}") from None
    values, lengths = column.values, column.lengths
    if isinstance(values, list) or (field.fixed and lengths is not None):
        return _joined(field, _checked_items(field, column.items()))
    values = _cast(field, values)
    field.check_shape(values.shape[1:] if lengths is None else (int(lengths[0]), *values.shape[1:]))
    if field.fixed:
        return bytes_of(values), None
    return bytes_of(values), (
        np.full(len(values), values.shape[1]) if lengths is None else lengths
    ) * field.nbytes


def _joined(field: Field, items: list[torch.Tensor]) -> tuple[torch.Tensor, np.ndarray | None]:
    """We check one row's shape, and torch holds the others to it, except that it passes over empty ones."""
    sizes = np.fromiter(map(_NBYTES, items), np.int64, len(items))
    _check_shapes(field, [items[row] for row in (sizes.argmax(), *np.flatnonzero(sizes == 0))])
    try:
        values = torch.stack(items) if field.fixed else torch.cat(items)
    except RuntimeError:
        _check_shapes(field, items)  # For a message that names the key.
        raise
    return bytes_of(values), None if field.fixed else sizes


def _check_shapes(field: Field, items: list[torch.Tensor]) -> None:
    for shape in dict.fromkeys(map(_SHAPE, items)):
        field.check_shape(shape)


def _checked_items(field: Field, items: list[Any]) -> list[Any]:
    """Of the field's kind and dtype."""
    kinds = set(map(type, items))
    if field.shape and NonTensorData in kinds:  # As the jagged and padded layouts give them.
        items = [item.data if _wraps_tensors(item) else item for item in items]
        kinds = set(map(type, items))
    for kind in kinds:
        if issubclass(kind, torch.Tensor) != (field.dtype is not None):
            held = "tensors" if field.dtype else "no tensors"
            raise ValueError(f"{field.name} is a {kind.__name__}, but holds {held} in this buffer.")
    if field.dtype is None:
        if field.shape or texts.all_strings(items):
            return items
        return [item if isinstance(item, NON_TENSORS) else NonTensorData(item) for item in items]
    if set(map(_DTYPE, items)) != {field.dtype}:
        items = [_cast(field, item) for item in items]
    return items


def _wraps_tensors(item: object) -> bool:
    return isinstance(item, NonTensorData) and (torch.is_tensor(item.data) or is_tensor_collection(item.data))


def _cast(field: Field, tensor: torch.Tensor) -> torch.Tensor:
    dtype = field.dtype
    if tensor.dtype == dtype:
        return tensor
    integer = not (tensor.is_floating_point() or tensor.is_complex())
    if dtype and field.score and dtype.is_floating_point and integer and holds(dtype, tensor):
        return tensor.to(dtype)
    raise ValueError(f"{field.name} has dtype {tensor.dtype}, but {dtype} in this buffer. Cast it.")


def unpack(packed: Packed, schema: Schema) -> Batch:
    """The tensors are views of ``packed``."""
    columns: dict[Path, Column] = {}
    sizes = iter(packed.sizes)
    for number, (field, part) in enumerate(zip(schema.fields, packed.parts, strict=False)):
        each = None if field.fixed else next(sizes)
        has = None if packed.has is None or packed.has[number].all() else packed.has[number]
        if has is None or has.any():
            column = _field_column(field, part, packed.rows, each, has)
            columns[field.path] = _merge(columns[field.path], column) if field.path in columns else column
    groups = dict(schema.groups)
    if len(columns) < len(schema.by_path):
        lacking = _ancestors(schema.by_path) - _ancestors(columns) - {()}
        groups = {path: group for path, group in groups.items() if not lacking & {path, *_ancestors([path])}}
    return Batch(packed.rows, columns, groups, schema.ragged)


def _ancestors(paths: Any) -> set[Path]:
    return {path[:depth] for path in paths for depth in range(len(path))}


def _field_column(
    field: Field, part: torch.Tensor, rows: int, sizes: np.ndarray | None, has: np.ndarray | None
) -> Column:
    if sizes is None:
        values = _typed(part, field, (rows, *field.shape))
        return Column(values) if has is None else Column(values).take(has.nonzero()[0])._replace(has=has)
    sizes = sizes if has is None else sizes[has]
    if not field.ragged:
        return Column(texts.from_bytes(part, sizes), None, has)
    values = _typed(part, field, (len(part) // field.nbytes, *field.shape[1:]))
    return Column(values, sizes // field.nbytes, has, field.usual)


def _typed(part: torch.Tensor, field: Field, shape: tuple[int, ...]) -> torch.Tensor:
    assert field.dtype is not None
    return part.view(field.dtype).view(shape) if part.nbytes else torch.empty(shape, dtype=field.dtype)


def _merge(integers: Column, floats: Column) -> Column:
    """The two fields of one key, of which no row has both."""
    assert integers.has is not None and floats.has is not None
    has = integers.has | floats.has
    order = np.concatenate([integers.has.nonzero()[0], floats.has.nonzero()[0]]).argsort()
    joined = join_columns([integers, floats], np.ones(len(order), bool))
    return joined.take(order)._replace(has=None if has.all() else has)
