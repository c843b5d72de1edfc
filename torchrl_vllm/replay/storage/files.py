"""The files that hold the rows, as the node and the clients on its host map them.

A *slot* is a row's index; a *cell* is where a row's bytes lie. A write fills free cells and then points slots at
them, so no reader ever sees a row half-written.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ..rows.packing import Packed
from ..rows.schema import MAX_OPEN_FIELDS, Field, Schema
from .mapped import MappedFile, Mode

# The words that the ``cells`` file has for each cell. PRIORITY is a float64, and WRITTEN the time in nanoseconds.
# From MARKS on, there is a bit for each field that the row has.
SERIAL, PRIORITY, WRITTEN, MARKS = range(4)
CELL_WORDS = MARKS + MAX_OPEN_FIELDS // 64
SPAN_BYTES = 16  # The column of a field in the heap has a start and a size for each cell.


def width_of(field: Field) -> int:
    return field.nbytes if field.fixed else SPAN_BYTES


def as_marks(has: np.ndarray | None, fields: int) -> np.ndarray:
    """The words for each row, or without ``has`` for any row with all of the first ``fields``."""
    if has is None:
        return np.frombuffer(((1 << fields) - 1).to_bytes(MAX_OPEN_FIELDS // 8, "little"), np.int64)[None]
    bits = np.zeros((has.shape[1], MAX_OPEN_FIELDS), bool)
    bits[:, :fields] = has.T
    return np.packbits(bits, 1, bitorder="little").view(np.int64)


def from_marks(marks: np.ndarray) -> np.ndarray:
    return np.unpackbits(np.ascontiguousarray(marks).view(np.uint8), 1, bitorder="little").view(bool).T


class RowFiles:
    def __init__(self, path_of: Callable[[str], Path], schema: Schema, capacity: int, mode: Mode) -> None:
        self._path_of, self._capacity, self._mode = path_of, capacity, mode
        self.cells = MappedFile(path_of("cells"), 8 * CELL_WORDS, mode)
        self.heap = MappedFile(path_of("heap"), 1, mode)
        self.columns: list[MappedFile] = []
        self._widening = threading.Lock()
        self.widen(schema)

    def open_columns(self, schema: Schema) -> list[MappedFile]:
        """The files for the fields that a longer schema adds."""
        return [
            MappedFile(
                self._path_of(f"column-{number}"), width_of(schema.fields[number]), self._mode, self._capacity
            )
            for number in range(len(self.columns), len(schema.fields))
        ]

    def widen(self, schema: Schema, opened: list[MappedFile] | None = None) -> None:
        with self._widening:
            if len(schema.fields) > len(self.columns):
                self.columns = self.columns + (opened or self.open_columns(schema))
                self.small = not any(column.large for column in self.columns)
                self.schema = schema  # Last: other threads go by it.

    def write(
        self,
        cells: np.ndarray,
        starts: np.ndarray,
        packed: Packed,
        crowded: bool = False,
        numbers: Sequence[int] | None = None,
    ) -> None:
        """Fill ``cells``, which are in rising order, and the heap from ``starts``: the fields with these numbers."""
        spans = zip(starts, packed.sizes, strict=True)
        for number, part in zip(numbers or range(len(packed.parts)), packed.parts, strict=True):
            if self.schema.fields[number].fixed:
                self.columns[number].write(cells, part, crowded)
            else:
                self.heap.write_spans(*next(spans), part, crowded)

    def spans(self, cells: np.ndarray, numbers: Sequence[int] | None = None) -> np.ndarray:
        """For each field in the heap, or each of these, every cell's start and size."""
        numbers = self.schema.in_heap if numbers is None else numbers
        found = [self.columns[number].words.take(cells, 0) for number in numbers]
        return np.array(found, np.int64).reshape(len(numbers), len(cells), 2)

    def row_bytes(self, cells: np.ndarray) -> np.ndarray:
        return self.spans(cells)[..., 1].sum(0) + self.schema.column_bytes

    def size_of(self, cells: np.ndarray) -> int:
        in_heap = int(self.spans(cells)[..., 1].sum()) if self.schema.in_heap else 0
        return len(cells) * self.schema.column_bytes + in_heap

    def has(self, cells: np.ndarray) -> np.ndarray:
        """For each field that there can be, which of these rows have it."""
        return from_marks(self.cells.words[cells, MARKS:])

    def read(self, cells: np.ndarray, numbers: Sequence[int] | None = None) -> Packed:
        """A copy of these rows, or of the fields with these numbers."""
        schema, stop = self.schema, int(cells.max(initial=-1)) + 1
        numbers = range(len(schema.fields)) if numbers is None else numbers
        parts, sizes, has = [], [], None
        for number in numbers:
            column = self.columns[number]
            if schema.fields[number].fixed:
                parts.append(column.read(cells, stop))
            else:
                column.reach(stop)
                part, each = column.read_spans(self.heap, cells)
                parts.append(part)
                sizes.append(each)
        if not schema.regular:
            self.cells.reach(stop)
            has = self.has(cells)[list(numbers)]
            has = None if has.all() else has
        return Packed(len(cells), parts, np.array(sizes, np.int64).reshape(len(sizes), len(cells)), has)
