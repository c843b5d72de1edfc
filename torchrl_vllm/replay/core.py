"""The replay service's calls: who may write or sample now, and what each is told. Transports carry them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ..errors import ReplayError
from ..net import rpc
from ..net.channel import check_size
from . import packing
from .directory import SAMPLES, WRITES, Contents, Meta
from .files import RowFiles, boot_id
from .flow import RateLimit
from .leases import Lease, Leases
from .ledger import Ledger
from .packing import Packed
from .schema import Path as KeyPath
from .schema import Schema
from .space import Reservation
from .table import Table

T = TypeVar("T")
Reply = dict[str, Any]
EXPIRED: Reply = {"expired": True}
_INDEX_BYTES = 22  # A row's slot and serial, as text in a reply.
_SLOW_BYTES = 32 << 20  # Copying more may take long enough for a client to wonder.


class Core:
    """Arguments and replies are JSON values and tensors.

    A call that cannot go ahead yet waits for at most ``wait`` seconds, and then replies ``{"retry": why}``.
    Rows are copied outside the lock: reserved cells are the writer's alone, and pinned ones do not change.
    """

    def __init__(
        self,
        folder: Path,
        capacity: int,
        ragged: list[KeyPath] | None,
        version_key: KeyPath,
        priority_key: KeyPath,
        limit: RateLimit,
        options: dict[str, Any],
    ) -> None:
        self.ledger = Ledger(folder, capacity)
        self._state = self.ledger.state
        self._ragged, self._version_key, self._priority_key = ragged, version_key, priority_key
        self._limit = limit
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._starved = 0.0
        try:
            self._boot = boot_id()
            self._leases = Leases(folder)
            self._table = Table(self.ledger, options, clean_start=self._leases.revoke_inherited())
        except BaseException:
            self.ledger.close()
            raise
        self.selector, self.capacity = self._table.selector, capacity

    @property
    def schema(self) -> Schema | None:
        return self._table.schema

    @property
    def files(self) -> RowFiles:
        return self._table.files

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise ConnectionError("the node was closed")
            yield

    def _until(self, attempt: Callable[[], Any], wait: float) -> Any:
        deadline = time.monotonic() + min(wait, 1.0)
        while not (result := attempt()) and not self._closed and (left := deadline - time.monotonic()) > 0:
            self._changed.wait(left)
        return result

    def hello(self) -> Reply:
        return {
            "id": self.ledger.meta["id"],
            "capacity": self._table.capacity,
            "schema": self.schema and self.schema.to_json(),
            "ragged": self._ragged,
            "priority_key": self._priority_key,
            "prioritized": self.selector.prioritized,
            "folder": str(self.ledger.folder),
            "boot": self._boot,
        }

    def declare(self, schema: dict[str, Any]) -> Reply:
        """Set the schema, unless another writer was first."""
        with self.locked():
            if self.schema is None:
                self._table.declare(Schema.from_json(schema))
        return self.hello()

    def stats(self) -> Reply:
        with self.locked():
            return {
                "length": self.selector.available(),
                "stored": self._table.length,
                "capacity": self._table.capacity,
                "write_count": int(self._state[WRITES]),
                "sample_count": int(self._state[SAMPLES]),
            }

    def lease(self) -> tuple[int, int] | None:
        with self.locked():
            return self._leases.open(self._table.space)

    # Writing

    def reserve(self, token: int, rows: int, size: int) -> Reply:
        with self.locked():
            lease = self._leases.use(token, self._table.space)
            return EXPIRED if lease is None else self._reserve_for(lease, rows, size)

    def _reserve_for(self, lease: Lease, rows: int, size: int) -> Reply:
        lease.cancel(self._table.space)
        # Only where having its own cells back would spare the client a pwrite: see Mapped.write.
        helps = self._leases.crowded and not size and self._table.files.small
        place = lease.reservation = self._table.reserve(rows, size, lease.token if helps else 0)
        crowded = self._leases.crowded and not place.warm
        return {"cells": packing.as_text(place.cells), "start": place.start, "crowded": crowded}

    def commit(self, token: int, sizes: list[int], ticket: list[int], priority: Any, wait: float) -> Reply:
        """Publish the rows that a client wrote into its reservation, and give it the next one."""
        with self.locked():
            if refusal := self._gate(ticket, wait):
                self._leases.use(token, self._table.space)
                return refusal
            lease = self._leases.use(token, self._table.space)
            if lease is None or lease.reservation is None:
                return EXPIRED
            reservation = lease.reservation
            assert self.schema is not None
            packing.check_sizes(sizes, len(reservation.cells), self.schema, reservation.size)
            lease.reservation = None
            reply = self._insert(reservation, sizes, ticket, priority)
            if not sizes:
                with contextlib.suppress(ReplayError):  # The next write will hear that the disk is full.
                    reply["next"] = self._reserve_for(lease, len(reservation.cells), 0)
            return reply

    def write(self, packed: list[Any], ticket: list[int], priority: Any, wait: float) -> Reply:
        """Reserve, write and commit, for a client without the files."""
        batch = Packed(*packed)
        assert self.schema is not None
        batch.check(self.schema)
        with self.locked():
            if refusal := self._gate(ticket, wait):
                return refusal
            reservation = self._table.reserve(batch.rows, len(batch.records))
        try:
            size = batch.rows * self.schema.column_bytes + len(batch.records)
            _copy(size, self.files.write, reservation.cells, reservation.start, batch)
        except BaseException:
            with self.locked():
                self._table.space.cancel(reservation)
            raise
        with self.locked():
            if refusal := self._gate(ticket, 0):  # A retry, or another writer, may have got in between.
                self._table.space.cancel(reservation)
                return refusal
            return self._insert(reservation, batch.sizes, ticket, priority)

    def _gate(self, ticket: list[int], wait: float) -> Reply | None:
        """The reply to a write that must not be inserted now: a repeat, or one that runs too far ahead."""

        def open_or_repeat() -> bool:
            # A trainer that waits for rows lifts the limit, or neither side could ever go on.
            starved = time.monotonic() < self._starved
            allowed = self._limit.may_insert(self._state[WRITES], self._state[SAMPLES])
            return allowed or starved or bool(self.ledger.already_written(*ticket))

        if not self._until(open_or_repeat, wait):
            return {"retry": "the trainers have not sampled enough (samples_per_insert)"}
        if (written := self.ledger.already_written(*ticket)) is None:
            return None
        return {"slots": packing.as_text(self._table.slots_of(*written)), "serial": written[0]}

    def _insert(self, reservation: Reservation, sizes: list[int], ticket: list[int], priority: Any) -> Reply:
        slots, serial = self._table.insert(reservation, sizes, ticket, priority)
        self._starved = 0.0
        self._changed.notify_all()
        return {"slots": packing.as_text(slots), "serial": serial}

    # Reading

    def sample(
        self,
        count: int,
        token: int | None,
        min_version: int | None,
        shard: Any,
        patient: bool,
        wait: float,
        limit: int | None = None,
    ) -> Reply:
        """Draw a batch. A ``patient`` caller wants ``count`` rows to draw from; another takes what there is.

        ``limit`` is the size of the largest reply that can be sent.
        """

        def draw() -> Any:
            if not self._limit.may_sample(self._state[WRITES], self._state[SAMPLES]) or self.schema is None:
                return None
            fresh = None
            if min_version is not None and self._table.length:
                fresh = self._table.fresh(self._version_key, min_version)
            if self.selector.consuming and fresh is not None:
                # Rows too old to train on count as sampled, or they would hold the collectors back for ever.
                stale = self.selector.mark_consumed(np.flatnonzero(~fresh))
                self._state[SAMPLES] += len(stale)
                self._table.note_draws(stale)
            self._check_fits(self.selector.most_rows(count), None, token, limit)
            drawn = self.selector.draw(count, fresh, shard, patient)
            if drawn is None and patient:
                if self._limit.samples_per_insert and time.monotonic() > self._starved:
                    self._changed.notify_all()
                self._starved = time.monotonic() + 1.5
            return drawn

        with self.locked():
            if token is not None and self._leases.use(token, self._table.space) is None:
                return EXPIRED
            if not (drawn := self._until(draw, wait)):
                limited = not self._limit.may_sample(self._state[WRITES], self._state[SAMPLES])
                return {
                    "retry": "the collectors have not inserted enough" if limited else "too few rows qualify",
                    "limited": limited,
                }
            slots, info = drawn
            try:
                self._check_fits(len(slots), slots, token, limit)
                if self.selector.consuming and rpc.caller_left():
                    raise ConnectionError("the client has left")
            except BaseException:
                self.selector.give_back(slots)
                raise
            self._state[SAMPLES] += len(slots)
            if self.selector.consuming:
                self._table.note_draws(slots)
            if self._limit.samples_per_insert:
                self._changed.notify_all()
            notes = [[key, value] for key, value in info.items() if isinstance(value, torch.Tensor)]
            reply = {"info": notes, "ran_out": bool(self.selector.sampler.ran_out)}
            cells = self._hold(slots, token, reply)
        try:
            return self._fetch(cells, reply)
        except BaseException:
            self.give_back(reply["slots"], reply["serials"])
            raise

    def give_back(self, slots: Any, serials: Any) -> None:
        """Undo the draw of a batch that reached nobody, for those of its rows that are still there."""
        with self.locked():
            index = packing.indices(slots)
            self._state[SAMPLES] = max(0, self._state[SAMPLES] - len(index))
            index = index[self._table.present(index, serials)]
            self.selector.give_back(index)
            if self.selector.consuming:
                self._table.note_draws(index)
            self._changed.notify_all()

    def read(self, index: Any, token: int | None, limit: int | None = None) -> Reply:
        """Rows by a list of slots, or by ``{"slice": [start, stop, step]}``."""
        with self.locked():
            slots = self._table.resolve(index)
            if self.schema is None:
                return {"slots": []}
            if token is not None and self._leases.use(token, self._table.space) is None:
                return EXPIRED
            self._check_fits(len(slots), slots, token, limit)
            reply: Reply = {}
            cells = self._hold(slots, token, reply)
        return self._fetch(cells, reply)

    def _check_fits(self, rows: int, slots: np.ndarray | None, token: int | None, limit: int | None) -> None:
        """Refuse a batch before it is built. With a lease, only its indices travel."""
        assert self.schema is not None
        if limit is not None:
            if token is not None:
                size = 0
            elif slots is None:
                size = rows * self.schema.column_bytes
            else:
                size = self.files.size_of(self._table.cells(slots))
            check_size(size + rows * _INDEX_BYTES, limit)

    def _hold(self, slots: np.ndarray, token: int | None, reply: Reply) -> np.ndarray | None:
        """Pin the rows. Returns their cells if it is for us to copy them."""
        cells = self._table.cells(slots)
        reply |= {"slots": packing.as_text(slots), "serials": packing.as_text(self._table.serials(cells))}
        self._table.space.pin(cells)
        lease = None if token is None else self._leases.use(token, self._table.space)
        if lease is None:
            return cells
        lease.pinned, reply["cells"] = cells, packing.as_text(cells)
        return None

    def _fetch(self, cells: np.ndarray | None, reply: Reply) -> Reply:
        if cells is not None:
            try:
                reply["packed"] = list(_copy(self.files.size_of(cells), self.files.read, cells))
            finally:
                with self._changed:
                    self._table.space.unpin(cells)
        return reply

    @contextlib.contextmanager
    def pinning_all(self) -> Iterator[tuple[Meta, Contents]]:
        """The buffer as it is now. Its rows stay readable inside the block, whatever is written meanwhile."""
        with self.locked():
            meta, contents = dict(self.ledger.meta), self._table.contents()
            if len(contents.cells):
                self._table.space.pin(contents.cells)
        try:
            yield meta, contents
        finally:
            with self._changed:
                if len(contents.cells):
                    self._table.space.unpin(contents.cells)

    # Changing rows

    def update_priority(self, slots: list[int], serials: list[int] | None, priority: torch.Tensor) -> None:
        if not self.selector.prioritized:
            raise ValueError("This node does not sample by priority. Make it with alpha= and beta=.")
        with self.locked():
            index = packing.indices(slots)
            if serials is None and index.max(initial=-1) >= self._table.length:
                raise IndexError(f"Index {index.max()} is outside a buffer of {self._table.length} rows.")
            if (present := self._table.present(index, serials)).any():
                self._table.prioritize(index[present], self._table.cells(index[present]), priority[present])

    def patch(self, slots: list[int], serials: list[int] | None, fields: list[Any]) -> list[bool]:
        """Replace fields of rows, given as (path, encoded value for each row). Each row is written anew."""
        with self.locked():
            index = self._table.resolve(slots) if serials is None else packing.indices(slots)
            present = self._table.present(index, serials)
            targets, last = np.unique(index[present][::-1], return_index=True)
            if len(targets):
                self._table.patch(targets, fields, np.flatnonzero(present)[::-1][last].tolist())
                self._changed.notify_all()
            return present.tolist()

    def generations(self, slots: list[int]) -> list[int]:
        with self.locked():
            index = packing.indices(slots)
            present, serials = self._table.present(index, None), np.full(len(index), -1)
            if present.any():
                serials[present] = self._table.serials(self._table.cells(index[present]))
            return serials.tolist()

    @contextlib.contextmanager
    def replacing_rows(self, sizes: np.ndarray, draws: np.ndarray) -> Iterator[Reservation]:
        """Yields cells to fill, for rows with records of these sizes. They then replace all other rows."""
        with self.locked():
            reservation = self._table.reserve(len(sizes), int(sizes.sum()))
        try:
            yield reservation
        except BaseException:
            with self._changed:
                self._table.space.cancel(reservation)
            raise
        with self.locked():
            self._table.replace(reservation, sizes.tolist() if sizes.any() else [], draws)
            self._changed.notify_all()

    def empty(self, keep_write_count: bool) -> None:
        with self.locked():
            self._table.empty(keep_write_count)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self.ledger.close()


def _copy(size: int, function: Callable[..., T], *arguments: object) -> T:
    return rpc.pulsing(function, *arguments) if size > _SLOW_BYTES else function(*arguments)
