"""The calls that hand out rows."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import torch

from ...net.channel import check_size
from ...net.rpc import Caller
from ..protocol import (
    DrawRows,
    Expired,
    FoundRows,
    MakeOffer,
    Offer,
    Query,
    ReadRows,
    Retry,
    as_text,
    indices,
)
from ..rows.batch import as_path
from ..storage.contents import SAMPLES
from . import picker
from .core import Core, copying

_INDEX_BYTES = 22  # A row's slot and serial, as text in a reply.
_Chosen = tuple[np.ndarray, dict[str, Any]]


class Reading:
    """With the ``token`` of a lease, the client copies the rows. ``limit`` is the size of the largest reply."""

    def __init__(self, core: Core) -> None:
        self._core, self._table, self._leases = core, core.table, core.leases

    def _picks(self, query: Query) -> bool:
        """Whether the picker chooses, and not the sampler."""
        table = self._table
        if query.max_tokens is not None and not query.oldest and not table.selector.uniform:
            raise ValueError('max_tokens does not combine with a sampler or alpha=, unless order="oldest".')
        size = self._core.settings.group_size
        if query.groups is not None and size is None:
            raise ValueError("groups= needs a node with group_key= and group_size=.")
        if isinstance(size, int) and (query.rows or 0) % size:
            raise ValueError(
                f"Groups have {size} rows, so a batch cannot have {query.rows}. Ask for a multiple."
            )
        return table.claims is not None or size is not None or query.oldest or query.max_tokens is not None

    def _limited(self) -> bool:
        return not self._core.settings.limit.may_sample(*self._core.flow())

    def _starve(self) -> None:
        if time.monotonic() > self._core.starved:
            self._core.changed.notify_all()
        self._core.starved = time.monotonic() + 1.5

    def offer(self, request: MakeOffer) -> Offer:
        """What this node could add to a batch that several nodes make up."""
        query, table = request.query, self._table
        with self._core.locked():
            picks = self._picks(query)
            if self._limited() or not table.length:
                return Offer(0, self._limited())
            if request.starving:
                self._starve()
            if not picks:
                waiting, mass, least = table.selector.weigh(table.allowed(query))
                return Offer(waiting, mass=mass, least=least)
            queue = picker.line_up(table, query)
            return Offer(queue.waiting, groups=as_text(np.stack([queue.rows, queue.tokens, queue.written])))

    def _draw(self, query: Query, token: int | None, limit: int | None) -> _Chosen | None:
        table, picks = self._table, self._picks(query)
        if self._limited():
            return None
        drawn: _Chosen | None = None
        if table.length and picks:
            queue = picker.line_up(table, query)
            try:
                count, full = query.fit(queue.rows, queue.tokens)
            except ValueError:
                if query.seed is None:
                    raise
                return None  # This node's share of a batch was cut for rows that have gone since.
            if count and (full or not query.patient):
                drawn = queue.slots[: queue.rows[:count].sum()], {}
        elif table.length:
            assert query.rows is not None
            self._check_fits(table.selector.most_rows(query.rows), None, token, limit)
            drawn = table.selector.draw(query.rows, table.allowed(query), query.shard, query.patient)
        if drawn is None and query.patient:
            self._starve()
        return drawn

    def sample(
        self, request: DrawRows, caller: Caller, limit: int | None = None
    ) -> FoundRows | Retry | Expired:
        core, table, terms, token = self._core, self._table, request.claim, request.token

        def draw() -> _Chosen | None:
            if (
                terms is not None
                and (slots := core.claims.renew(terms.id, None, caller.presence())) is not None
            ):
                return slots, {}
            if drawn := self._draw(request.query, token, limit):
                self._count(drawn[0], request, caller, limit)
            return drawn

        with core.locked():
            if token is not None and self._leases.use(token, table.space) is None:
                return Expired()
            if not (drawn := core.until(draw, request.wait)):
                if self._limited():
                    return Retry("the collectors have not inserted enough", limited=True)
                return Retry("too few rows qualify")
            slots, info = drawn
            found, cells = self._hold(slots, token)
            found.notes = [
                (as_path(key), value) for key, value in info.items() if isinstance(value, torch.Tensor)
            ]
            found.ran_out = bool(
                table.selector.sampler.ran_out if table.claims is None else not len(table.catalog.drawable)
            )
        try:
            return self._fetch(found, cells, caller)
        except BaseException:
            if terms is None:
                self.give_back(found.slots, found.serials)
            raise

    def _count(self, slots: np.ndarray, request: DrawRows, caller: Caller, limit: int | None) -> None:
        """The draw stands, unless its batch cannot be delivered."""
        claims, terms, token = self._table.claims, request.claim, request.token
        try:
            self._check_fits(len(slots), slots, token, limit)
            if claims is not None and caller.has_left():
                raise ConnectionError("the client has left")
        except BaseException:
            self._table.selector.give_back(slots)
            raise
        if claims is None:
            self._core.ledger.state[SAMPLES] += len(slots)
        elif terms is None:
            claims.draw(slots)
        else:
            claims.claim(slots, terms, caller.presence())
        if claims is not None or self._core.settings.limit.samples_per_insert:
            self._core.changed.notify_all()

    def give_back(self, slots: str, serials: str) -> None:
        table, state, index = self._table, self._core.ledger.state, indices(slots)
        with self._core.locked():
            present = index[table.present(index, serials)]
            if table.claims is None:
                state[SAMPLES] = max(0, state[SAMPLES] - len(index))
                table.selector.give_back(present)
            else:
                table.claims.draw(present, -1)
            self._core.changed.notify_all()

    def read(self, request: ReadRows, caller: Caller, limit: int | None = None) -> FoundRows | Expired:
        token = request.token
        with self._core.locked():
            if not len(slots := self._table.resolve(request.index)):
                return FoundRows("", "")
            if token is not None and self._leases.use(token, self._table.space) is None:
                return Expired()
            self._check_fits(len(slots), slots, token, limit)
            found, cells = self._hold(slots, token)
        return self._fetch(found, cells, caller)

    def _check_fits(self, rows: int, slots: np.ndarray | None, token: int | None, limit: int | None) -> None:
        """Refuse a batch before it is built. With a lease, only its indices travel."""
        if limit is not None:
            files = self._table.files
            if token is not None:
                size = 0
            elif slots is None:
                size = rows * files.schema.column_bytes
            else:
                size = files.size_of(self._table.cells(slots))
            check_size(size + rows * _INDEX_BYTES, limit)

    def _hold(self, slots: np.ndarray, token: int | None) -> tuple[FoundRows, np.ndarray | None]:
        """Pin the rows. Also returns their cells if it is for us to copy them."""
        table = self._table
        cells = table.cells(slots)
        found = FoundRows(as_text(slots), as_text(table.serials(cells)))
        table.space.pin(cells)
        lease = None if token is None else self._leases.use(token, table.space)
        if lease is None:
            return found, cells
        lease.pinned = cells
        found.cells, found.fields = as_text(cells), len(table.files.schema.fields)
        return found, None

    def _fetch(self, found: FoundRows, cells: np.ndarray | None, caller: Caller) -> FoundRows:
        if cells is not None:
            files = self._table.files
            try:
                found.packed = copying(caller, files.size_of(cells), files.read, cells).to_message()
            finally:
                with self._core.changed:
                    self._table.space.unpin(cells)
        return found
