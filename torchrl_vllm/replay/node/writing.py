"""The calls that add rows and change them."""

from __future__ import annotations

import contextlib
import time

import numpy as np

from ...errors import ReplayError
from ...net.rpc import Caller
from ..protocol import (
    CommitRows,
    Expired,
    PatchRows,
    Reserve,
    Reserved,
    Retry,
    WriteRows,
    WriteTicket,
    Written,
    as_text,
    indices,
)
from ..rows import packing
from ..rows.packing import Packed
from ..storage.files import as_marks
from ..storage.space import Reservation
from .core import Core, copying
from .leases import Lease


class Writing:
    def __init__(self, core: Core) -> None:
        self._core, self._table, self._leases = core, core.table, core.leases

    def reserve(self, request: Reserve) -> Reserved | Expired:
        with self._core.locked():
            lease = self._leases.use(request.token, self._table.space)
            sizes = indices(request.sizes).reshape(-1, request.rows)
            if sizes.min(initial=0) < 0:
                raise ValueError("A size cannot be negative.")
            return Expired() if lease is None else self._reserve_for(lease, sizes)

    def _reserve_for(self, lease: Lease, sizes: np.ndarray) -> Reserved:
        lease.cancel(self._table.space)
        # Only where having its own cells back would spare the client a pwrite: see MappedFile.
        helps = self._leases.crowded and not len(sizes) and self._table.files.small
        place = lease.reservation = self._table.reserve(sizes, lease.token if helps else 0)
        return Reserved(as_text(place.cells), as_text(place.starts), self._leases.crowded and not place.warm)

    def commit(self, request: CommitRows) -> Written | Retry | Expired:
        rows, fields = request.rows, request.fields
        with self._core.locked():
            refusal = self._gate(request.ticket, rows, request.wait)
            lease = self._leases.use(request.token, self._table.space)
            if refusal or lease is None or (place := lease.reservation) is None or len(place.cells) != rows:
                return refusal or Expired()
            packing.check_sizes(place.sizes, fields, self._table.files.schema)
            marks = as_marks(packing.marks_from_message(request.has, fields, rows), fields)
            lease.reservation = None
            written = self._insert(place, marks, request)
            if not len(place.sizes):
                with contextlib.suppress(ReplayError):  # The next write will hear that the disk is full.
                    written.next = self._reserve_for(lease, place.sizes)
            return written

    def write(self, request: WriteRows, caller: Caller) -> Written | Retry:
        files = self._table.files
        batch = Packed.from_message(request.packed).check(files.schema)
        with self._core.locked():
            if refusal := self._gate(request.ticket, batch.rows, request.wait):
                return refusal
            place = self._table.reserve(batch.sizes)
        try:
            copying(caller, batch.nbytes, files.write, place.cells, place.starts, batch)
        except BaseException:
            with self._core.locked():
                self._table.space.cancel(place)
            raise
        with self._core.locked():
            # A retry, or another writer, may have got in between.
            if refusal := self._gate(request.ticket, batch.rows, 0):
                self._table.space.cancel(place)
                return refusal
            return self._insert(place, as_marks(batch.has, len(batch.parts)), request)

    def _gate(self, ticket: WriteTicket, rows: int, wait: float) -> Written | Retry | None:
        """The reply to a write that must not be inserted now: a repeat, or one that has to wait."""
        core, claims, drop_oldest = self._core, self._table.claims, self._core.settings.drop_oldest
        if claims is not None and not drop_oldest and rows > self._table.capacity:
            raise ValueError(
                f"{rows} rows do not fit a consuming node with a capacity of {self._table.capacity}. Write fewer."
            )

        def obstacle() -> str | None:
            if core.ledger.already_written(*ticket):
                return None
            if claims is not None and not drop_oldest and rows > claims.room(False):
                claims.unblock(rows, time.monotonic() < core.starved)
            if claims is not None and min(rows, self._table.capacity) > claims.room(drop_oldest):
                return (
                    "the node is full, with {length} rows that nobody has read, {claimed} that are claimed and {held} "
                    "that await acknowledge(). Raise the capacity".format(**claims.counts())
                    + ("" if drop_oldest else ", or make the node with drop_oldest=True")
                )
            # A trainer that waits for rows lifts the limit, or neither side could ever go on.
            if core.settings.limit.may_insert(*core.flow()) or time.monotonic() < core.starved:
                return None
            return "the trainers have not sampled enough (samples_per_insert)"

        if not core.until(lambda: obstacle() is None, wait) and (why := obstacle()):
            return Retry(why)
        if (written := core.ledger.already_written(*ticket)) is None:
            return None
        return Written(as_text(self._table.slots_of(*written)))

    def _insert(self, place: Reservation, marks: np.ndarray, request: CommitRows | WriteRows) -> Written:
        slots = self._table.insert(place, marks, request.ticket, request.priority)
        self._core.starved = 0.0
        self._core.changed.notify_all()
        return Written(as_text(slots))

    def patch(self, request: PatchRows) -> list[bool] | None:
        table, slots, serials, numbers = self._table, request.slots, request.serials, request.numbers
        with self._core.locked():
            schema = table.files.schema.select(numbers)
            if table.files.schema.numbers_of(schema.by_path) != numbers:
                return None
            values = Packed.from_message(request.packed).check(schema)
            index = table.resolve(slots) if serials is None else indices(slots)
            present = table.present(index, serials)
            targets, last = np.unique(index[present][::-1], return_index=True)
            if len(targets):
                table.patch(targets, numbers, values.take(np.flatnonzero(present)[::-1][last], schema))
                self._core.changed.notify_all()
            return present.tolist()
