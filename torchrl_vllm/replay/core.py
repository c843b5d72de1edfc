"""The replay service itself: schema, reserve, write, commit, sample. Transports only carry its calls."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import ReplayError
from . import packing
from .files import DRAWS, PRIORITY, SERIAL, SIZE, START, RowFiles, boot_id
from .flow import RateLimit
from .leases import Lease, Leases
from .ledger import COUNTERS, CURSOR, LENGTH, NEXT_SERIAL, SAMPLES, WRITES, Ledger
from .packing import Packed
from .schema import Path as KeyPath
from .schema import Schema
from .selector import Selector
from .space import Reservation, Space
from .view import View

Reply = dict[str, Any]
EXPIRED: Reply = {"expired": True}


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
        self._state, self._slots = self.ledger.state, self.ledger.slots
        self._ragged, self._version_key, self._priority_key = ragged, version_key, priority_key
        self._limit = limit
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._starved = 0.0
        self.schema: Schema | None = None
        try:
            self._leases = Leases(folder)
            self._clean_start = self._leases.revoke_inherited()
            self.selector = Selector(View(self._slots), options)
            if "schema" in self.ledger.meta:
                self._open_rows(Schema.from_json(self.ledger.meta["schema"]))
            else:
                self.ledger.save(id=self.ledger.meta.get("id") or secrets.token_hex(8))
        except BaseException:
            self.ledger.close()
            raise

    def _open_rows(self, schema: Schema) -> None:
        self._files = RowFiles(self.ledger.folder, schema, len(self._slots), create=True)
        live = self._slots[: self._state[LENGTH]]
        self._space = Space(self._files, len(self._slots), live, reuse=self._clean_start)
        self.selector.view.attach_files(self._files, schema)
        cells = self._files.cells.words[live]
        priorities = cells[:, PRIORITY].copy().view(np.float64)
        self.selector.restore(
            int(self._state[CURSOR]), int(self._state[WRITES]), priorities, cells[:, DRAWS].copy()
        )
        self.schema = schema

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
            "capacity": len(self._slots),
            "schema": self.schema and self.schema.to_json(),
            "ragged": self._ragged,
            "priority_key": self._priority_key,
            "prioritized": self.selector.prioritized,
            "folder": str(self.ledger.folder),
            "boot": boot_id(),
        }

    def declare(self, schema: dict[str, Any]) -> Reply:
        """Set the schema, unless another writer was first."""
        with self.locked():
            if self.schema is None:
                parsed = Schema.from_json(schema)
                self.ledger.save(schema=parsed.to_json())
                self._open_rows(parsed)
        return self.hello()

    def stats(self) -> Reply:
        with self.locked():
            return {
                "length": self.selector.available(),
                "stored": int(self._state[LENGTH]),
                "capacity": len(self._slots),
                "write_count": int(self._state[WRITES]),
                "sample_count": int(self._state[SAMPLES]),
            }

    def lease(self) -> tuple[int, int]:
        with self.locked():
            return self._leases.open()

    # Writing

    def reserve(self, token: int, rows: int, size: int) -> Reply:
        with self.locked():
            lease = self._leases.use(token, self._space)
            return EXPIRED if lease is None else self._reserve_for(lease, rows, size)

    def _reserve_for(self, lease: Lease, rows: int, size: int) -> Reply:
        lease.cancel(self._space)
        lease.reservation = self._reserve(rows, size)
        return {"cells": packing.as_text(lease.reservation.cells), "start": lease.reservation.start}

    def _reserve(self, rows: int, size: int) -> Reservation:
        if rows < 1 or size < 0:
            raise ValueError("A write needs at least one row.")
        self.ledger.make_room(rows)
        return self._space.reserve(rows, size)

    def commit(self, token: int, sizes: list[int], ticket: list[int], priority: Any, wait: float) -> Reply:
        """Publish the rows that a client wrote into its reservation, and give it the next one."""
        with self.locked():
            if refusal := self._gate(ticket, wait):
                self._leases.use(token, self._space)
                return refusal
            lease = self._leases.use(token, self._space)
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
            reservation = self._reserve(batch.rows, len(batch.records))
        try:
            self._files.write(reservation.cells, reservation.start, batch)
        except ReplayError:
            with self.locked():
                self._space.cancel(reservation)
            raise
        with self.locked():
            if refusal := self._gate(ticket, 0):  # A retry, or another writer, may have got in between.
                self._space.cancel(reservation)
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
        first, rows = written
        offsets = self._serials(self._slots[: self._state[LENGTH]]) - first
        present = np.flatnonzero((offsets >= 0) & (offsets < rows))
        slots = np.full(rows, -1)
        slots[offsets[present]] = present
        return {"slots": packing.as_text(slots), "serial": first}

    def _serials(self, cells: np.ndarray) -> np.ndarray:
        return self._files.cells.words[cells, SERIAL]

    def _describe_cells(self, reservation: Reservation, sizes: list[int], serials: np.ndarray) -> None:
        words = np.zeros((len(serials), self._files.cells.words.shape[1]), np.int64)
        words[:, SERIAL] = serials
        if sizes:
            words[:, SIZE] = sizes
            words[:, START] = reservation.start + words[:, SIZE].cumsum() - words[:, SIZE]
        self._files.cells.words[reservation.cells] = words

    def _insert(self, reservation: Reservation, sizes: list[int], ticket: list[int], priority: Any) -> Reply:
        length, cursor, writes, serial = self._state[:COUNTERS].tolist()
        cells, rows = reservation.cells, len(reservation.cells)
        self._describe_cells(reservation, sizes, np.arange(serial, serial + rows))
        try:
            slots, cursor = self.selector.place(cells, cursor)
        except Exception:
            self._release(cells)
            raise
        targets, sources = slots, cells
        if rows > len(self._slots) or slots.min() < 0:
            targets, last = np.unique(slots[::-1], return_index=True)  # The last row for a slot wins.
            targets, sources = targets[targets >= 0], cells[::-1][last][targets >= 0]
        if self.selector.prioritized:
            self._prioritize(
                targets, sources, None if priority is None else priority[np.searchsorted(cells, sources)]
            )
        replaced = self._slots[targets[targets < length]]
        counters = [len(self.selector.view), cursor, writes + rows, serial + rows]
        self.ledger.commit(targets, sources, counters, [*ticket, serial, rows])
        self._release(
            replaced if sources is cells else np.concatenate([replaced, np.setdiff1d(cells, sources)])
        )
        self._starved = 0.0
        self._changed.notify_all()
        return {"slots": packing.as_text(slots), "serial": serial}

    def _release(self, cells: np.ndarray) -> None:
        self.selector.view.forget(cells)
        self._space.release(cells)

    def _prioritize(self, slots: np.ndarray, cells: np.ndarray, priority: torch.Tensor | None) -> None:
        if priority is not None and len(slots):
            self.selector.sampler.update_priority(
                torch.from_numpy(slots), priority, storage=self.selector.view
            )
        self._files.cells.words[cells, PRIORITY] = self.selector.priorities(slots).view(np.int64)

    # Reading

    def sample(
        self, count: int, token: int | None, min_version: int | None, shard: Any, patient: bool, wait: float
    ) -> Reply:
        """Draw a batch. A ``patient`` caller wants ``count`` rows to draw from; another takes what there is."""

        def draw() -> Any:
            if not self._limit.may_sample(self._state[WRITES], self._state[SAMPLES]) or self.schema is None:
                return None
            fresh = self._fresh(min_version)
            if self.selector.consuming and fresh is not None:
                # Rows too old to train on count as sampled, or they would hold the collectors back for ever.
                self._state[SAMPLES] += self.selector.mark_consumed(np.flatnonzero(~fresh))
            drawn = self.selector.draw(count, fresh, shard, patient)
            if drawn is None and patient:
                if self._limit.samples_per_insert and time.monotonic() > self._starved:
                    self._changed.notify_all()
                self._starved = time.monotonic() + 1.5
            return drawn

        with self.locked():
            if token is not None and self._leases.use(token, self._space) is None:
                return EXPIRED
            if not (drawn := self._until(draw, wait)):
                limited = not self._limit.may_sample(self._state[WRITES], self._state[SAMPLES])
                return {
                    "retry": "the collectors have not inserted enough" if limited else "too few rows qualify",
                    "limited": limited,
                }
            slots, info = drawn
            self._state[SAMPLES] += len(slots)
            if self.selector.consuming:
                self._files.cells.words[self._slots[slots], DRAWS] = self.selector.draws(slots)
            if self._limit.samples_per_insert:
                self._changed.notify_all()
            notes = [[key, value] for key, value in info.items() if isinstance(value, torch.Tensor)]
            reply = {"info": notes, "ran_out": bool(self.selector.sampler.ran_out)}
            cells = self._hold(slots, token, reply)
        return self._fetch(cells, reply)

    def _fresh(self, min_version: int | None) -> np.ndarray | None:
        if min_version is None or not self._state[LENGTH]:
            return None
        versions = self.selector.view.field(self._version_key, self._slots[: self._state[LENGTH]])
        if versions is None:
            raise KeyError(f"min_version needs {self._version_key} in the rows. Set the node's version_key.")
        return (versions.reshape(len(versions), -1).amin(1) >= min_version).numpy()

    def read(self, index: Any, token: int | None) -> Reply:
        """Rows by a list of slots, or by ``{"slice": [start, stop, step]}``."""
        with self.locked():
            slots = self._resolve(index)
            if self.schema is None:
                return {"slots": []}
            if token is not None and self._leases.use(token, self._space) is None:
                return EXPIRED
            reply: Reply = {}
            cells = self._hold(slots, token, reply)
        return self._fetch(cells, reply)

    def _resolve(self, index: Any) -> np.ndarray:
        length = int(self._state[LENGTH])
        if isinstance(index, dict):
            return np.arange(*slice(*index["slice"]).indices(length))
        slots = packing.indices(index)
        if len(outside := slots[(slots < -length) | (slots >= length)]):
            raise IndexError(f"Index {outside[0]} is outside a buffer of {length} rows.")
        return slots % max(length, 1)

    def _hold(self, slots: np.ndarray, token: int | None, reply: Reply) -> np.ndarray | None:
        """Pin the rows. Returns their cells if it is for us to copy them."""
        cells = self._slots[slots]
        reply |= {"slots": packing.as_text(slots), "serials": packing.as_text(self._serials(cells))}
        self._space.pin(cells)
        lease = None if token is None else self._leases.use(token, self._space)
        if lease is None:
            return cells
        lease.pinned, reply["cells"] = cells, packing.as_text(cells)
        return None

    def _fetch(self, cells: np.ndarray | None, reply: Reply) -> Reply:
        if cells is not None:
            try:
                reply["packed"] = list(self._files.read(cells))
            finally:
                with self._changed:
                    self._space.unpin(cells)
        return reply

    # Changing rows

    def _present(self, slots: np.ndarray, serials: list[int] | None) -> np.ndarray:
        """Which of these slots still hold the rows that the caller means."""
        present = (slots >= 0) & (slots < self._state[LENGTH])
        if serials is not None and present.any():
            present[present] = self._serials(self._slots[slots[present]]) == packing.indices(serials)[present]
        return present

    def update_priority(self, slots: list[int], serials: list[int] | None, priority: torch.Tensor) -> None:
        if not self.selector.prioritized:
            raise ValueError("This node does not sample by priority. Make it with alpha= and beta=.")
        with self.locked():
            index = packing.indices(slots)
            if serials is None and index.max(initial=-1) >= self._state[LENGTH]:
                raise IndexError(f"Index {index.max()} is outside a buffer of {self._state[LENGTH]} rows.")
            if (present := self._present(index, serials)).any():
                self._prioritize(index[present], self._slots[index[present]], priority[present])

    def patch(self, slots: list[int], serials: list[int] | None, fields: list[Any]) -> list[bool]:
        """Replace fields of rows, given as (path, encoded value for each row). Each row is written anew."""
        with self.locked():
            index = self._resolve(slots) if serials is None else packing.indices(slots)
            present = self._present(index, serials)
            targets, last = np.unique(index[present][::-1], return_index=True)
            if not len(targets):
                return present.tolist()
            assert self.schema is not None
            old = self._slots[targets]
            chosen = np.flatnonzero(present)[::-1][last].tolist()
            batch = packing.patched(self._files.read(old), self.schema, fields, chosen)
            reservation = self._reserve(batch.rows, len(batch.records))
            try:
                self._files.write(reservation.cells, reservation.start, batch)
            except ReplayError:
                self._space.cancel(reservation)
                raise
            self._describe_cells(reservation, batch.sizes, self._serials(old))
            words = self._files.cells.words
            words[reservation.cells, PRIORITY], words[reservation.cells, DRAWS] = (
                words[old, PRIORITY],
                words[old, DRAWS],
            )
            self.ledger.commit(targets, reservation.cells, self._state[:COUNTERS].tolist())
            self._release(old)
            self.selector.rows_changed(targets)
            self._changed.notify_all()
            return present.tolist()

    def generations(self, slots: list[int]) -> list[int]:
        with self.locked():
            index = packing.indices(slots)
            present, serials = self._present(index, None), np.full(len(index), -1)
            if present.any():
                serials[present] = self._serials(self._slots[index[present]])
            return serials.tolist()

    def empty(self, keep_write_count: bool) -> None:
        with self.locked():
            old = self._slots[: self._state[LENGTH]].copy()
            writes = int(self._state[WRITES]) * keep_write_count
            self.ledger.commit(old[:0], old[:0], [0, 0, writes, int(self._state[NEXT_SERIAL])])
            self._state[SAMPLES] *= keep_write_count
            self.selector.empty()
            if self.schema is not None:
                self._release(old)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self.ledger.close()
