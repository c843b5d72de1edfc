"""A row's seal: a checksum by which it can be proved whole after a power loss. 0 stands for none yet."""

from __future__ import annotations

import numpy as np

from ..rows import spans
from ..rows.packing import Packed
from ..rows.schema import Schema
from .files import MARKS, SERIAL, from_marks

_ODD = np.uint64(0x9E3779B97F4A7C15)


def seals_of(rows: Packed, schema: Schema, words: np.ndarray) -> np.ndarray:
    """``words`` is what the ``cells`` file says of each row. Fields that it lacks, such as later ones, do not count."""
    seals, has = words[:, SERIAL].astype(np.uint64), from_marks(words[:, MARKS:])
    sizes = iter(rows.sizes)
    for number, (field, part) in enumerate(zip(schema.fields, rows.parts, strict=True)):
        each = np.full(rows.rows, field.nbytes) if field.fixed else next(sizes)
        sealed = seals * _ODD + spans.hashes(part.numpy(), each)
        seals = np.where(has[number], sealed, seals) if number < len(has) else sealed
    return np.where(seals == 0, 1, seals.view(np.int64))
