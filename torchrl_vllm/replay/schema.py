"""What a row holds. The first write decides it, and every later write must agree."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, TensorDictBase, is_tensorclass

from ..net.frames import parse_dtype
from .values import NON_TENSORS, class_name

Path = tuple[str, ...]
ANY = -1
# The buffer writes these itself.
RESERVED = frozenset({"index", "index_generation"})
_FLAGS = frozenset({"done", "terminated", "truncated", "is_init"})


class Field(NamedTuple):
    """A tensor whose ``shape`` may have ANY in it, or, without a dtype, any other value."""

    path: Path
    dtype: torch.dtype | None
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return repr(self.path[0] if len(self.path) == 1 else self.path)

    @property
    def fixed(self) -> bool:
        return self.dtype is not None and ANY not in self.shape

    @property
    def nbytes(self) -> int:
        assert self.dtype is not None
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, value: Any, batch_dims: int) -> None:
        """Raise unless ``value`` fits, apart from its leading batch dimensions."""
        if self.dtype is None or not isinstance(value, torch.Tensor):
            if self.dtype is not None or isinstance(value, torch.Tensor):
                held = "tensors" if self.dtype else "no tensors"
                raise ValueError(f"{self.name} is a {type(value).__name__}, but holds {held} in this buffer.")
            return
        shape = value.shape[batch_dims:]
        if value.dtype != self.dtype:
            raise ValueError(
                f"{self.name} has dtype {value.dtype}, but {self.dtype} in this buffer. Cast it."
            )
        if shape != self.shape and (
            len(shape) != len(self.shape)
            or any(a not in (ANY, b) for a, b in zip(self.shape, shape, strict=True))
        ):
            raise ValueError(
                f"{self.name} has rows of shape {tuple(shape)}, but {self.shape} in this buffer. If its length "
                f"varies, make the node with ragged=[{self.name}]."
            )


class Group(NamedTuple):
    """A nested TensorDict or tensorclass, and its batch dimensions within a row."""

    kind: str | None
    dims: tuple[int, ...]


class _NeedsRows(Exception):
    """A batch cannot be taken apart column by column."""


class Leaves:
    """A batch taken apart: for each path, one value for the whole batch (``dense``), or a list by row."""

    def __init__(self, batch: TensorDictBase) -> None:
        self.count = batch.batch_size[0]
        self.values: dict[Path, Any] = {}
        self.groups: dict[Path, Group] = {}
        self.dense = not isinstance(batch, LazyStackedTensorDict)
        if self.dense:
            try:
                self._walk(batch, (), self.values, 1)
                return
            except _NeedsRows:
                self.dense, self.values, self.groups = False, {}, {}
        rows = []
        for row in batch.unbind(0):
            rows.append(leaves := dict[Path, Any]())
            self._walk(row, (), leaves, 0)
            check_keys(leaves.keys(), rows[0].keys(), "the batch's first row")
        self.values = {path: [leaves[path] for leaves in rows] for path in rows[0]}

    def _walk(self, group: Any, path: Path, leaves: dict[Path, Any], batch_dims: int) -> None:
        tensorclass = type(group) is not TensorDict and is_tensorclass(group)
        td = group._tensordict if tensorclass else group
        dims = tuple(td.batch_size[batch_dims:])
        if batch_dims and (isinstance(td, LazyStackedTensorDict) or (dims and _has_text(td))):
            raise _NeedsRows
        if not batch_dims and dims and (isinstance(td, LazyStackedTensorDict) or _has_text(td) or path):
            leaves[path] = group  # A history, or a whole trajectory: it has a length of its own.
            return
        self.groups[path] = Group(class_name(group) if tensorclass else None, dims)
        entries = td._tensordict.items() if type(td) is TensorDict else td.items()
        for key, value in entries:
            if not path and key in RESERVED:
                continue
            if isinstance(value, torch.Tensor):
                if value.is_nested and batch_dims:
                    raise _NeedsRows
                leaves[(*path, key)] = value
            elif isinstance(value, NON_TENSORS):
                leaves[(*path, key)] = value
            else:
                self._walk(value, (*path, key), leaves, batch_dims)
        for key, value in group._non_tensordict.items() if tensorclass else ():
            if value is not None:
                leaves[(*path, key)] = NonTensorData(value, batch_size=td.batch_size)

    def rows(self, path: Path) -> Any:
        return self.values[path].unbind(0) if self.dense else self.values[path]


def _has_text(td: TensorDictBase) -> bool:
    return any(isinstance(value, NON_TENSORS) or is_tensorclass(value) for value in td.values(True))


def check_keys(given: Any, expected: Any, where: str) -> None:
    if given != expected:
        extra, missing = sorted(given - expected), sorted(expected - given)
        name = Field((extra or missing)[0], None, ()).name
        if name == "()":
            raise ValueError(f"Rows here and in {where} differ in their batch dimensions. Use reshape(-1).")
        raise ValueError(f"{name} is {'not in' if extra else 'missing, but is in'} {where}.")


def _outline(value: Any, path: Path = ()) -> set[Path]:
    """The keys and dtypes in a whole trajectory, which is stored as one value."""
    if isinstance(value, torch.Tensor):
        return {(*path, str(value.dtype))}
    if isinstance(value, NON_TENSORS) or (is_tensorclass(value) and class_name(value).endswith(":History")):
        return {path}
    value = value._tensordict if is_tensorclass(value) else value
    if isinstance(value, LazyStackedTensorDict):
        return set().union(*(_outline(item, path) for item in value.tensordicts))
    entries = ((key, item) for key, item in value.items() if path or key not in RESERVED)
    return set().union(*(_outline(item, (*path, key)) for key, item in entries))


@dataclass(frozen=True)
class Schema:
    """Fixed-shape tensors get a column each; a row's other values go into one record in the heap."""

    fields: tuple[Field, ...]
    groups: tuple[tuple[Path, Group], ...]
    outline: frozenset[Path] = frozenset()

    @classmethod
    def infer(cls, leaves: Leaves, ragged: Collection[Path] | None) -> Schema:
        """Without a list of ``ragged`` keys, every tensor of a lazy stack may vary in its first dimension."""
        if unknown := set(ragged or ()) - leaves.values.keys():
            raise ValueError(f"ragged names {sorted(unknown)[0]}, which is not in the data.")
        fields = []
        for path, value in leaves.values.items():
            first = value if leaves.dense else value[0]
            if not isinstance(first, torch.Tensor):
                fields.append(Field(path, None, () if isinstance(first, NON_TENSORS) else (ANY,)))
                continue
            shapes = [first.shape[1:]] if leaves.dense else [getattr(item, "shape", ()) for item in value]
            shape = [sizes[0] if len(set(sizes)) == 1 else ANY for sizes in zip(*shapes, strict=False)]
            varies = path in ragged if ragged is not None else not leaves.dense and path[-1] not in _FLAGS
            if varies and len(shape) > len(leaves.groups[path[:-1]].dims):
                shape[len(leaves.groups[path[:-1]].dims)] = ANY
            fields.append(Field(path, first.dtype, tuple(shape)))
        if not fields:
            raise ValueError("The data has no entries.")
        outline = _outline(leaves.values[()][0]) if () in leaves.values else ()
        return cls(tuple(fields), tuple(leaves.groups.items()), frozenset(outline))

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Schema:
        return cls(
            tuple(Field(tuple(p), d and parse_dtype(d), tuple(shape)) for p, d, shape in value["fields"]),
            tuple((tuple(path), Group(kind, tuple(dims))) for path, kind, dims in value["groups"]),
            frozenset(map(tuple, value["outline"])),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "fields": [[f.path, f.dtype and str(f.dtype), f.shape] for f in self.fields],
            "groups": [[path, *group] for path, group in self.groups],
            "outline": sorted(self.outline),
        }

    @cached_property
    def by_path(self) -> dict[Path, Field]:
        return {field.path: field for field in self.fields}

    @cached_property
    def columns(self) -> list[Field]:
        return [field for field in self.fields if field.fixed]

    @cached_property
    def column_bytes(self) -> int:
        """What a row takes, apart from its record."""
        return sum(field.nbytes for field in self.columns)

    @cached_property
    def others(self) -> list[Field]:
        return [field for field in self.fields if not field.fixed]

    @cached_property
    def ragged(self) -> bool:
        """Whether rows come back as a lazy stack."""
        return any(ANY in field.shape for field in self.fields)

    def check(self, leaves: Leaves) -> None:
        check_keys(leaves.values.keys(), self.by_path.keys(), "this buffer, whose first write set its keys")
        for field in self.fields:
            value = leaves.values[field.path]
            for item in [value] if leaves.dense else value:
                field.check(item, leaves.dense)
                if not field.path:
                    check_keys(_outline(item), self.outline, "this buffer, whose first write set its keys")
