"""Reads a directory of format 1 as today's. There, all of a row's values in the heap were one record."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np
import torch

from ...net import frames
from ..rows import texts
from ..rows.batch import bytes_of
from ..rows.packing import Packed
from ..rows.schema import MAX_OPEN_FIELDS, Schema
from . import contents, directory, files
from .contents import WRITER_WORDS, WRITERS, Contents
from .directory import Meta
from .mapped import MappedFile, failing_as

_SERIAL, _PRIORITY, _DRAWS, _START, _SIZE = range(5)
_CELL_WORDS = 5
_COUNTERS, _JOURNALED = 4, 5
_JOURNAL_HEAD = 10


def inspect(folder: Path, meta: Meta) -> Contents:
    """Raises ReplayError, naming the file, unless every row is there. Writes nothing."""
    with failing_as(f"Cannot read {folder}"):
        old_state, old_slots, writers = _ledger(folder, meta["capacity"])
        cells = directory.check_cells(folder, meta, int(old_state[contents.LENGTH]), old_slots)
        state = np.zeros(contents.STATE_WORDS, np.int64)
        state[:_JOURNALED] = old_state[:_JOURNALED]
        slots = np.zeros((len(cells), contents.SLOT_WORDS), np.int64)
        words = np.zeros((len(cells), files.CELL_WORDS), np.int64)
        meta = {**meta, "format": directory.FORMAT}
        if not len(cells):
            rows, sizes = contents.no_rows, cells
        else:
            used = int(cells.max()) + 1
            old = directory.read_words(folder, "cells", used * _CELL_WORDS).reshape(used, -1)[cells]
            schema = Schema.from_json(meta["schema"])
            rows, sizes = _Format1Rows(folder, schema, cells, old).read, old[:, _SIZE] + schema.column_bytes
            slots[:, contents.DRAWS] = old[:, _DRAWS]
            words[:, files.SERIAL] = words[:, files.WRITTEN] = old[:, _SERIAL]
            words[:, files.PRIORITY] = old[:, _PRIORITY]
            words[:, files.MARKS :] = files.as_marks(None, len(schema.fields))
    found = Contents(meta, state, slots, words, sizes, rows, writers)
    if "schema" in meta:
        meta["schema"] = _schema_of(Schema.from_json(meta["schema"]), found).to_json()
    return found


def _schema_of(old: Schema, found: Contents) -> Schema:
    """As a first write of these rows would found it today."""
    ones = np.ones(len(old.in_heap), bool)
    for _, sample in found.in_steps(np.arange(min(len(found.slots), 16))):
        steps = [old.fields[n].nbytes if old.fields[n].ragged else -1 for n in old.in_heap]
        ones &= (sample.sizes == np.array(steps)[:, None]).all(1)
    single = {number for number, one in zip(old.in_heap, ones, strict=True) if one and len(found.slots)}
    fields = tuple(dataclasses.replace(f, usual=1) if n in single else f for n, f in enumerate(old.fields))
    is_open = old.ragged and () not in old.by_path and len(fields) <= MAX_OPEN_FIELDS
    return dataclasses.replace(old, fields=fields, open=is_open)


def _ledger(folder: Path, capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    state, slots = directory.read_words(folder, "state", 8), directory.read_words(folder, "slots", capacity)
    writers = directory.read_words(folder, "writers", WRITERS * WRITER_WORDS)
    head = directory.read_words(folder, "journal", 1024)[:_JOURNAL_HEAD]
    if state[_JOURNALED]:
        rows, place = int(head[0]), int(head[1 + _COUNTERS])
        changes = directory.read_words(folder, "journal", _JOURNAL_HEAD + 2 * rows)[_JOURNAL_HEAD:]
        slots[changes[:rows]] = changes[rows:]
        state[:_COUNTERS] = head[1 : 1 + _COUNTERS]
        if place >= 0:
            writers.reshape(WRITERS, -1)[place] = head[2 + _COUNTERS :]
    return state, slots, writers.reshape(WRITERS, -1)


class _Format1Rows:
    def __init__(self, folder: Path, schema: Schema, cells: np.ndarray, words: np.ndarray) -> None:
        self._schema, self._cells, self._spans = schema, cells, words[:, [_START, _SIZE]]
        self._stop = int(cells.max()) + 1
        self._heap = MappedFile(directory.require(folder, "heap", int(self._spans.sum(1).max())), 1, "r")
        self._columns = [
            MappedFile(
                directory.require(folder, f"column-{number}", self._stop * field.nbytes), field.nbytes, "r"
            )
            for number, field in enumerate(field for field in schema.fields if field.fixed)
        ]

    def read(self, slots: np.ndarray) -> Packed:
        heap, columns = self._heap.array.reshape(-1).data, iter(self._columns)
        spans = self._spans[slots].tolist() if self._schema.in_heap else []
        by_field = zip(*(frames.read(heap[start : start + size]) for start, size in spans), strict=True)
        parts, sizes = list[torch.Tensor](), []
        for field in self._schema.fields:
            if field.fixed:
                parts.append(next(columns).read(self._cells[slots], self._stop))
                continue
            items = next(by_field)
            part, each = texts.join(
                [frames.memory_of(bytes_of(i)) if field.ragged else texts.encoded_bytes(i) for i in items]
            )
            parts.append(part)
            sizes.append(each)
        return Packed(len(slots), parts, np.array(sizes, np.int64).reshape(len(sizes), len(slots)))
