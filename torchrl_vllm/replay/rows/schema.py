"""What a row may hold. The first write founds the schema; later ones can only add to its end."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, is_tensorclass

from ...net.frames import parse_dtype
from .batch import RESERVED, Batch, Column, Nested, Path, common_dtype, name_of
from .values import NON_TENSORS, class_name

ANY = -1
MAX_OPEN_FIELDS = 256
"""A row has so many bits to say which fields it has."""
_FLAGS = frozenset({"done", "terminated", "truncated", "is_init"})
_CLOSED = (
    "this buffer, whose first write set its keys. For keys that only some rows have, make the node with ragged=, "
    "or begin with a lazy stack"
)


@dataclass(frozen=True)
class Field:
    """A tensor whose ``shape`` may have ANY in it, or, without a dtype, any other value."""

    path: Path
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    usual: int | None = dataclasses.field(default=None, compare=False)
    """The length that it probably always has, although another is allowed."""

    @property
    def name(self) -> str:
        return name_of(self.path)

    @cached_property
    def fixed(self) -> bool:
        return self.dtype is not None and ANY not in self.shape

    @cached_property
    def ragged(self) -> bool:
        """Whether it is a tensor that varies in its first dimension alone."""
        return self.dtype is not None and self.shape[:1] == (ANY,) and all(n > 0 for n in self.shape[1:])

    @cached_property
    def nbytes(self) -> int:
        """Of a fixed value, or of one step along a ragged one."""
        assert self.dtype is not None
        return abs(math.prod(self.shape)) * self.dtype.itemsize

    @cached_property
    def score(self) -> bool:
        """Whether it is the kind of number that people give now as an integer, and now as a float."""
        single = math.prod((self.usual or 0) if n == ANY else n for n in self.shape) == 1
        return (
            self.dtype is not None and self.path[-1] not in _FLAGS and (single or "reward" in self.path[-1])
        )

    def check_shape(self, shape: Sequence[int]) -> None:
        if shape != self.shape and (
            len(shape) != len(self.shape)
            or any(a not in (ANY, b) for a, b in zip(self.shape, shape, strict=True))
        ):
            raise ValueError(
                f"{self.name} has rows of shape {tuple(shape)}, but {self.shape} in this buffer. If its length "
                f"varies, make the node with ragged=[{self.name}]."
            )


def _tensors(column: Column) -> list[torch.Tensor]:
    values = column.values
    return [v for v in values if isinstance(v, torch.Tensor)] if isinstance(values, list) else [values]


def _infer(path: Path, batch: Batch, varies: bool) -> Field:
    column = batch.columns[path]
    values, usual = column.values, None
    if isinstance(values, list):
        if not isinstance(values[0], torch.Tensor):
            return Field(path, None, () if isinstance(values[0], (str, *NON_TENSORS)) else (ANY,))
        shapes = {item.shape for item in _tensors(column)}
        shape = [sizes[0] if len(set(sizes)) == 1 else ANY for sizes in zip(*shapes, strict=False)]
        usual = 1 if shape[:1] == [1] else None
    elif column.lengths is None:
        shape = list(values.shape[1:])
        usual = shape[0] if shape and batch.ragged else None
    else:
        shape = [ANY, *values.shape[1:]]
    dims = len(batch.groups[path[:-1]].dims)
    if varies and len(shape) > dims:
        shape[dims] = ANY
    return Field(path, common_dtype(_tensors(column)), tuple(shape), usual)


def _varies(path: Path, ragged: Collection[Path] | None, by_default: bool) -> bool:
    return path in ragged if ragged is not None else by_default and not _FLAGS.intersection(path[-1:])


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
    """Fixed-shape tensors get a column each; every other value gets a span of the heap.

    A key has a second field if floats came after integers. In an ``open`` schema a row need not have every key.
    """

    fields: tuple[Field, ...]
    groups: tuple[tuple[Path, Nested], ...]
    outline: frozenset[Path] = frozenset()
    open: bool = False

    @classmethod
    def infer(cls, batch: Batch, ragged: Collection[Path] | None) -> Schema:
        """Without a list of ``ragged`` keys, every tensor of a ragged batch may vary in its first dimension."""
        if unknown := set(ragged or ()) - batch.columns.keys():
            raise ValueError(f"ragged names {sorted(unknown)[0]}, which is not in the data.")
        if not batch.columns:
            raise ValueError("The data has no entries.")
        fields = tuple(_infer(path, batch, _varies(path, ragged, batch.ragged)) for path in batch.columns)
        whole = batch.columns.get(())
        outline = _outline(whole.values[0]) if whole else ()
        is_open = (batch.ragged or ragged is not None) and not whole and len(fields) <= MAX_OPEN_FIELDS
        return cls(fields, tuple(batch.groups.items()), frozenset(outline), is_open).checked()

    @classmethod
    def fitting(cls, current: Schema | None, batch: Batch, ragged: Collection[Path] | None) -> Schema:
        """``current`` itself, if the batch needs no other."""
        return cls.infer(batch, ragged) if current is None else current.widened(batch, ragged)

    def checked(self) -> Schema:
        if both := self.by_path.keys() & dict(self.groups).keys():
            if () in both:
                raise ValueError("These rows and others differ in their batch dimensions. Use reshape(-1).")
            raise ValueError(f"{name_of(min(both))} is a value in some rows, and a TensorDict in others.")
        return self

    def widened(self, batch: Batch, ragged: Collection[Path] | None, whole: bool = True) -> Schema:
        """This schema, or a longer one if the batch needs it. A batch that is not ``whole`` is a patch."""
        added = []
        for path, column in batch.columns.items():
            if (field := self.by_path.get(path)) is None:
                if not whole:
                    raise KeyError(f"{name_of(path)} is not in this buffer. Put a placeholder in a write.")
                added.append(_infer(path, batch, _varies(path, ragged, True)))
            elif field.score and field.dtype and not field.dtype.is_floating_point:
                tensors = _tensors(column)
                if tensors and (dtype := common_dtype(tensors)).is_floating_point:
                    added.append(dataclasses.replace(field, dtype=dtype))
        schema = self
        if added:
            groups = tuple((batch.groups | dict(self.groups)).items())
            groups = tuple(sorted(groups, key=lambda entry: len(entry[0])))
            schema = dataclasses.replace(self, fields=(*self.fields, *added), groups=groups).checked()
        if whole and not self.open:
            self._check_keys(batch)
        if added and len(schema.fields) > MAX_OPEN_FIELDS:
            raise ValueError(
                f"There is no room for {added[-1].name}: a schema grows to {MAX_OPEN_FIELDS} fields."
            )
        return schema

    def _check_keys(self, batch: Batch) -> None:
        _same_keys(
            {path for path, column in batch.columns.items() if column.has is None}, self.by_path.keys()
        )
        _same_keys(batch.columns.keys(), self.by_path.keys())
        for trajectory in batch.columns[()].values if () in batch.columns else ():
            _same_keys(_outline(trajectory), self.outline)

    def select(self, numbers: Iterable[int]) -> Schema:
        return dataclasses.replace(self, fields=tuple(self.fields[number] for number in numbers))

    def begins_with(self, other: Schema) -> bool:
        return self.fields[: len(other.fields)] == other.fields and set(other.groups) <= set(self.groups)

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Schema:
        return cls(
            tuple(
                Field(tuple(p), d and parse_dtype(d), tuple(s), *more) for p, d, s, *more in value["fields"]
            ),
            tuple((tuple(path), Nested(kind, tuple(dims))) for path, kind, dims in value["groups"]),
            frozenset(map(tuple, value["outline"])),
            value.get("open", False),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "fields": [[f.path, f.dtype and str(f.dtype), f.shape, f.usual] for f in self.fields],
            "groups": [[path, *group] for path, group in self.groups],
            "outline": sorted(self.outline),
            "open": self.open,
        }

    @cached_property
    def by_path(self) -> dict[Path, Field]:
        """The field that each key is written to."""
        return {field.path: field for field in self.fields}

    def numbers_of(self, paths: Collection[Path]) -> list[int]:
        return [number for number, field in enumerate(self.fields) if field.path in paths]

    @cached_property
    def in_heap(self) -> list[int]:
        return [number for number, field in enumerate(self.fields) if not field.fixed]

    @cached_property
    def column_bytes(self) -> int:
        """What a row takes, apart from its spans."""
        return sum(field.nbytes for field in self.fields if field.fixed)

    @cached_property
    def regular(self) -> bool:
        """Whether every row has every field."""
        return not self.open and len(self.by_path) == len(self.fields)

    @cached_property
    def ragged(self) -> bool:
        """Whether rows come back as a lazy stack."""
        return any(ANY in field.shape for field in self.fields)


def _same_keys(given: Collection[Path], expected: Collection[Path]) -> None:
    if given != expected:
        extra, missing = sorted({*given} - {*expected}), sorted({*expected} - {*given})
        raise ValueError(
            f"{name_of((extra or missing)[0])} is {'not in' if extra else 'missing, but is in'} {_CLOSED}."
        )
