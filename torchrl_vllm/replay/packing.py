"""Batches as plain bytes, the form in which they are stored and sent, and back."""

from __future__ import annotations

import binascii
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase

from ..net import frames
from . import values
from .schema import Field, Leaves, Path, Schema

_ALIGN = 16


class Packed(NamedTuple):
    """``columns`` has a matrix of bytes for each fixed field; ``records`` one record for each row, if any."""

    rows: int
    columns: list[torch.Tensor]
    records: torch.Tensor
    sizes: list[int]

    def check(self, schema: Schema) -> None:
        """For what came over the network."""
        shapes = [(self.rows, field.nbytes) for field in schema.columns]
        if (
            self.rows < 1
            or [tuple(column.shape) for column in self.columns] != shapes
            or any(part.dtype != torch.uint8 for part in (*self.columns, self.records))
        ):
            raise ValueError("The columns of a batch do not fit the buffer's schema.")
        check_sizes(self.sizes, self.rows, schema, self.records.numel())

    def split_records(self) -> list[list[Any]]:
        """For each row, its values in encoded form. Their tensors are views of ``records``."""
        memory, decoded = frames.memory_of(self.records), []
        for start, size in zip(itertools.accumulate(self.sizes, initial=0), self.sizes, strict=False):
            text_size, _ = frames.PREFIX.unpack_from(memory, start)
            text = start + frames.PREFIX.size
            body = self.records[text + text_size : start + size]
            decoded.append(frames.decode(bytes(memory[text : text + text_size]), body))
        return decoded


def check_sizes(sizes: list[int], rows: int, schema: Schema, total: int) -> None:
    if (
        len(sizes) != rows * bool(schema.others)
        or sum(sizes) != total
        or any(s <= 0 or s % _ALIGN for s in sizes)
    ):
        raise ValueError("The records of a batch do not fit the buffer's schema.")


def as_bytes(column: torch.Tensor, field: Field) -> torch.Tensor:
    if not field.nbytes:
        return torch.empty(len(column), 0, dtype=torch.uint8)
    column = frames.plain(column)
    if column.stride() == (*field.shape, 1) and len(field.shape) == 1:  # A matrix needs only one view.
        return column.view(torch.uint8)
    return column.view(-1).view(torch.uint8).view(-1, field.nbytes)


def as_typed(column: torch.Tensor, field: Field) -> torch.Tensor:
    assert field.dtype is not None
    if not field.nbytes:
        return torch.empty(len(column), *field.shape, dtype=field.dtype)
    typed = column.view(field.dtype)
    return typed if len(field.shape) == 1 else typed.view(column.shape[0], *field.shape)


def encode_field(field: Field, items: Sequence[Any]) -> list[Any]:
    try:
        return [values.encode(item) for item in items]
    except TypeError as error:
        raise TypeError(f"{field.name}: {error}") from None


def join_records(rows: Sequence[Sequence[Any]]) -> tuple[torch.Tensor, list[int]]:
    """A record is a frame, its text padded so that its tensors are aligned."""
    parts: list[Any] = []
    sizes = []
    for row in rows:
        head, *body = frames.encode(row)
        text_size, body_size = frames.PREFIX.unpack_from(head)
        padding = -len(head) % _ALIGN
        parts += [
            frames.PREFIX.pack(text_size + padding, body_size),
            head[frames.PREFIX.size :],
            b" " * padding,
            *body,
        ]
        sizes.append(len(head) + padding + body_size)
    return (torch.frombuffer(bytearray().join(parts), dtype=torch.uint8) if parts else frames.NO_BYTES), sizes


def pack(leaves: Leaves, schema: Schema) -> Packed:
    """Raises, naming the key, unless every row fits the schema."""
    schema.check(leaves)
    columns = [
        as_bytes(leaves.values[field.path] if leaves.dense else torch.stack(leaves.values[field.path]), field)
        for field in schema.columns
    ]
    if not schema.others:
        return Packed(leaves.count, columns, frames.NO_BYTES, [])
    encoded = [encode_field(field, leaves.rows(field.path)) for field in schema.others]
    return Packed(leaves.count, columns, *join_records(list(zip(*encoded, strict=True))))


def unpack(packed: Packed, schema: Schema, extras: dict[str, torch.Tensor]) -> TensorDictBase:
    """The batch, with ``extras`` (a value for each row) added. Ragged rows make a lazy stack."""
    leaves: dict[Path, Any] = {
        f.path: as_typed(c, f) for f, c in zip(schema.columns, packed.columns, strict=True)
    }
    records = [[values.decode(item) for item in record] for record in packed.split_records()]
    by_row = {field.path: [record[i] for record in records] for i, field in enumerate(schema.others)}
    if () in by_row:
        for index, row in enumerate(by_row[()]):
            row.update(
                {key: value[index].expand(*row.shape, *value.shape[1:]) for key, value in extras.items()}
            )
        return LazyStackedTensorDict(*by_row[()])
    dims = schema.groups[0][1].dims
    for key, value in extras.items():
        inner = value.shape[1:]
        leaves[key,] = value.view(-1, *[1] * len(dims), *inner).expand(-1, *dims, *inner) if dims else value
    if not packed.rows or not schema.ragged:
        stacks = {path: NonTensorStack(*items) for path, items in by_row.items() if items}
        return _assemble(leaves | stacks, schema, (packed.rows,))
    by_row |= {path: list(column.unbind(0)) for path, column in leaves.items()}
    rows = [dict(zip(by_row, row, strict=True)) for row in zip(*by_row.values(), strict=True)]
    return LazyStackedTensorDict(*(_assemble(row, schema, ()) for row in rows))


def _assemble(leaves: dict[Path, Any], schema: Schema, batch_size: tuple[int, ...]) -> Any:
    entries: dict[Path, dict[str, Any]] = {path: {} for path, _ in schema.groups}
    for path, value in leaves.items():
        entries[path[:-1]][path[-1]] = value
    for path, group in reversed(schema.groups):  # Children stand after their parents.
        td = values.as_class(group.kind, values.make_td(entries[path], (*batch_size, *group.dims)), {})
        if path:
            entries[path[:-1]][path[-1]] = td
    return td


def encode_patch(schema: Schema | None, given: dict[Path, Sequence[Any]], rows: int) -> list[Any]:
    """New values for some fields of ``rows`` rows, checked against the schema."""
    fields = []
    for path, items in given.items():
        if schema is None or path not in schema.by_path:
            raise KeyError(
                f"{Field(path, None, ()).name} is not in this buffer. Put a placeholder in every write."
            )
        field = schema.by_path[path]
        if len(items) != rows:
            raise ValueError(f"{field.name} has {len(items)} values for {rows} rows.")
        for item in items:
            field.check(item, 0)
        if field.dtype is None and not field.shape:
            items = [item if isinstance(item, values.NON_TENSORS) else NonTensorData(item) for item in items]
        fields.append(
            [path, as_bytes(torch.stack(list(items)), field) if field.fixed else encode_field(field, items)]
        )
    return fields


def patched(packed: Packed, schema: Schema, fields: list[Any], chosen: list[int]) -> Packed:
    """``packed`` with the ``chosen`` rows of an encoded patch in place of its own values."""
    columns, records = list(packed.columns), packed.split_records()
    for path, items in fields:
        field = schema.by_path[tuple(path)]
        if field.fixed:
            columns[schema.columns.index(field)] = items[chosen]
        else:
            for record, row in zip(records, chosen, strict=True):
                record[schema.others.index(field)] = items[row]
    result = Packed(packed.rows, columns, *join_records(records))
    result.check(schema)
    return result


def digest(packed: Packed) -> bytes:
    total = xxhash.xxh3_128()
    for part in (*packed.columns, packed.records):
        total.update(frames.memory_of(part))
    return total.digest()


def as_text(numbers: np.ndarray) -> str:
    """For a message: far quicker than a JSON list. :func:`indices` reads it."""
    return binascii.b2a_base64(np.ascontiguousarray(numbers, np.int64).data, newline=False).decode()


def indices(values: Any) -> np.ndarray:
    if isinstance(values, str):
        return np.frombuffer(bytearray(binascii.a2b_base64(values)), np.int64)
    return np.asarray(values, dtype=np.int64).reshape(-1)
