"""The requests of a client to a node, and their answers. Each request is safe to repeat, but for ``GiveBack``."""

from __future__ import annotations

import binascii
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Struct

from ..net.messages import Json, Message, Request, T

VERSION = 4
CLAIM_SECONDS = 27.0
"""A claim ends once it was not renewed for so long, and there is no sign that its holder lives."""


Indices = str
"""Whole numbers, from :func:`as_text`."""
PackedRows = tuple[int, list[torch.Tensor], Indices, torch.Tensor | None]
"""From ``Packed.to_message``."""
WriteTicket = tuple[int, int]
"""Names a write by its writer and its number, so that a repeat is known."""
Key = tuple[str, ...]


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


class NodeRequest(Request[T], kw_only=True):
    """``settings`` is from the greeting that the client has. If the node's differ, it raises SettingsChangedError."""

    settings: str | None = None


class Retry(Message):
    """The request has waited for its ``wait`` seconds in vain. With ``limited``, the rate limit is in the way."""

    why: str
    limited: bool = False


class Expired(Message):
    """The lease whose ``token`` the request named has ended."""


# The node as a whole


class Greeting(Struct):
    """What a node says of itself. ``ReplayBufferNode`` documents the options.

    Attributes:
        most_draws: None unless it consumes its rows.
        splits: Whether several such nodes can each draw a part of one batch.
        transforms: Whether it has transforms of its own, through which all rows must pass.
        settings: Changes whenever anything here does, but for ``schema`` and ``beta``.
    """

    id: str
    capacity: int
    schema: Json | None
    ragged: list[Key] | None
    priority_key: Key
    length_key: Key | None
    group_key: Key | None
    group_size: int | Key | None
    version_key: Key
    most_draws: float | None
    drop_oldest: bool
    prioritized: bool
    beta: float | None
    splits: bool
    folder: str
    boot: str
    transforms: bool = False
    settings: str | None = None


class Hello(NodeRequest[Greeting]):
    protocol: int


class Declare(NodeRequest[Greeting]):
    """Found or lengthen the schema, unless another writer was first."""

    schema: Json


class CountRows(NodeRequest[dict[str, int]]):
    pass


class OpenLease(NodeRequest[tuple[int, int] | None]):
    """For a client that works on the files. The answer is the lease's place in the lease file, and its token."""


class Empty(NodeRequest[None]):
    keep_write_count: bool


# Writing


class Reserved(Message):
    """Where a client with a lease is to put its rows. With ``crowded``, it should not write through mapped pages."""

    cells: Indices
    starts: Indices
    crowded: bool


class Written(Message):
    """``next`` is room for as many rows again."""

    slots: Indices
    next: Reserved | None = None


class Reserve(NodeRequest[Reserved | Expired]):
    token: int
    rows: int
    sizes: Indices


class CommitRows(NodeRequest[Written | Retry | Expired]):
    """Publish the rows that the client has put in its reservation."""

    token: int
    rows: int
    fields: int
    has: torch.Tensor | None
    ticket: WriteTicket
    priority: torch.Tensor | None
    wait: float


class WriteRows(NodeRequest[Written | Retry]):
    """Reserve, write and commit at once, for a client without the files.

    Rows that are to pass through a transform have a ``schema`` of their own. With ``unfinished`` they are parts of
    groups, and it describes the ``MCAdvantage`` that they await.
    """

    packed: PackedRows
    ticket: WriteTicket
    priority: torch.Tensor | None
    wait: float
    schema: Json | None = None
    unfinished: Json | None = None


class PatchRows(NodeRequest[list[bool] | None]):
    """New values for the fields with these ``numbers``. The answer is None if one of their keys has gained a field."""

    slots: Indices
    serials: Indices | None
    numbers: list[int]
    packed: PackedRows


class UpdatePriority(NodeRequest[None]):
    slots: Indices
    serials: Indices | None
    priority: torch.Tensor


# Reading


class FoundRows(Message):
    """They are ``packed``; or, for a client with a lease, they lie in ``cells`` and have so many ``fields``.

    Rows that have passed through a transform have a ``schema`` of their own. ``notes`` are the sampler's.
    """

    slots: Indices
    serials: Indices
    packed: PackedRows | None = None
    schema: Json | None = None
    cells: Indices | None = None
    fields: int = 0
    notes: list[tuple[Key, torch.Tensor]] = msgspec.field(default_factory=list)
    ran_out: bool = False


class DrawRows(NodeRequest[FoundRows | Retry | Expired]):
    """Draw a batch, or with a ``claim`` take it. A claim that is repeated gets the same rows."""

    query: Query
    claim: ClaimTerms | None
    token: int | None
    wait: float


class ReadRows(NodeRequest[FoundRows | Expired]):
    """By their slots, or by the start, stop and step of a slice."""

    index: Indices | tuple[int | None, int | None, int | None]
    token: int | None


class GiveBack(NodeRequest[None]):
    """Undo the draw of a batch that reached nobody, for those of its rows that are still there."""

    slots: Indices
    serials: Indices


class ReadSerials(NodeRequest[list[int]]):
    slots: Indices


class Offer(Struct):
    """How many rows or groups qualify, and what a client needs to divide a batch among nodes.

    Attributes:
        mass: Where a sampler draws, their priorities together.
        least: The least priority of any row.
        groups: Where none does, the rows, tokens and time of writing of the next groups.
    """

    waiting: int
    limited: bool = False
    mass: float | None = None
    least: float = 1.0
    groups: Indices | None = None


class MakeOffer(NodeRequest[Offer]):
    query: Query
    starving: bool


# Claims and steps


class RenewClaim(NodeRequest[None]):
    claim: int
    expiry: float | None


class EndClaim(NodeRequest[bool]):
    """The answer is False if it had expired."""

    claim: int
    used: bool


class Acknowledge(NodeRequest[None]):
    trainer: int
    step: int


class CheckRewind(NodeRequest[None]):
    trainer: int
    step: int


class Rewind(NodeRequest[None]):
    trainer: int
    step: int
