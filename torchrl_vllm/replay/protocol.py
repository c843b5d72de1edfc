"""What clients and nodes agree on. Messages are JSON values and tensors."""

from __future__ import annotations

import binascii
from typing import Any, NamedTuple

import numpy as np

VERSION = 3
CLAIM_SECONDS = 27.0
"""A claim ends once it was not renewed for so long, and there is no sign that its holder lives."""

Reply = dict[str, Any]
CHANGED: Reply = {"changed": True}
"""The call was made for settings that the node no longer has, and was not carried out."""
EXPIRED: Reply = {"expired": True}
"""The lease that the call named has ended."""


class Query(NamedTuple):
    """Which rows a batch is to have. A ``patient`` caller wants a full batch; another takes what there is."""

    rows: int | None
    patient: bool
    min_version: int | None = None
    shard: tuple[int, int] | None = None
    oldest: bool = False
    max_tokens: int | None = None
    groups: int | None = None
    seed: int | None = None

    def fit(self, rows: np.ndarray, tokens: np.ndarray) -> tuple[int, bool]:
        """How many groups of these sizes go into the batch, from the first on, and whether it is then full."""
        count, full = len(rows), False
        limits = (
            (rows, self.rows, "rows"),
            (tokens, self.max_tokens, "tokens"),
            (np.ones_like(rows), self.groups, "groups"),
        )
        for sizes, limit, unit in limits:
            if limit is None or not len(sizes):
                continue
            if sizes[0] > limit:
                raise ValueError(
                    f"The next {'group' if rows[0] > 1 else 'row'} has {sizes[0]} {unit}, and a batch only "
                    f"{limit}. Ask for more {unit}."
                )
            totals = sizes.cumsum()
            count, full = min(count, int(totals.searchsorted(limit, "right"))), full or totals[-1] >= limit
        return count, bool(full)


class ClaimTerms(NamedTuple):
    """With a ``trainer``, used rows are kept until it acknowledges their ``step``."""

    id: int
    trainer: int
    step: int
    expiry: float | None


def as_text(numbers: np.ndarray) -> str:
    """For a message: far quicker than a JSON list. :func:`indices` reads it."""
    return binascii.b2a_base64(np.ascontiguousarray(numbers, np.int64).tobytes(), newline=False).decode()


def indices(values: object) -> np.ndarray:
    if isinstance(values, str):
        return np.frombuffer(bytearray(binascii.a2b_base64(values)), np.int64)
    return np.asarray(values, dtype=np.int64).reshape(-1)
