"""Rows to and from one node: writes that never land twice, and direct access to the files on its host."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...errors import ReplayError
from ...net.messages import Json
from ..protocol import (
    Acknowledge,
    CheckRewind,
    CommitRows,
    CountRows,
    DrawRows,
    Empty,
    Expired,
    FoundRows,
    GiveBack,
    Greeting,
    Indices,
    OpenLease,
    PatchRows,
    Query,
    ReadRows,
    ReadSerials,
    Reserve,
    Reserved,
    Retry,
    Rewind,
    UpdatePriority,
    WriteRows,
    Written,
    as_text,
    indices,
)
from ..rows import packing
from ..rows.batch import Batch, name_of
from ..rows.packing import Packed
from ..rows.schema import Schema
from ..storage.files import RowFiles
from ..storage.lease_file import LeaseFile, boot_id
from .access import Drawn, NoRowsError, PriorityOf
from .calls import GRACE_SECONDS, NodeCalls
from .transports import NodeTransport

if TYPE_CHECKING:
    from .claims import Claim


@dataclass
class _Lane:
    """The state of one call at a time. ``writer`` and ``sequence`` name a write, so a repeat is known."""

    writer: int = field(default_factory=lambda: secrets.randbits(62) + 1)
    sequence: int = 0
    lease: tuple[int, int] | None = None
    reserved: Reserved | None = None
    filled: bool = False
    """Whether the reservation holds the rows of a write that has to wait."""


class NodeClient(NodeCalls):
    """A ``NodeAccess``. Safe to use from several threads, and after a fork."""

    def __init__(self, transport: NodeTransport, timeout: float, direct: bool) -> None:
        super().__init__(transport, timeout)
        self._wants_direct = direct
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lanes: list[_Lane] = []
        self._in_doubt: dict[bytes, _Lane] = {}
        self._files: tuple[RowFiles, LeaseFile] | None = None
        self._probed = False

    @property
    def direct(self) -> bool:
        return self._files is not None

    def _learn(self, node: Greeting) -> Greeting:
        if self.greeted and node.folder != self.greeted.folder:
            self._lanes, self._files, self._probed = [], None, False
        return super()._learn(node)

    @contextlib.contextmanager
    def _lane(self) -> Iterator[_Lane]:
        """A lane on which a call went unanswered is not used again: its last message may still arrive."""
        if self._pid != os.getpid():
            self._reset()
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = _Lane()
        try:
            yield lane
        except Exception as error:
            if not isinstance(error, ReplayError):
                self._lanes.append(lane)
            raise
        self._lanes.append(lane)

    def _token(self, lane: _Lane) -> int | None:
        """The lane's lease, or None if rows must travel in messages."""
        if self._probed and self._files is None:
            return None
        if lane.lease is None and self.schema is not None and self._wants_direct:
            if (lease := self._ask(OpenLease())) is None:
                return None
            index, token = lease
            if not self._probed:
                self._files, self._probed = self._open_files(index, token), True
            lane.lease, lane.reserved = (index, token) if self._files else None, None
        return lane.lease and lane.lease[1]

    def _open_files(self, index: int, token: int) -> tuple[RowFiles, LeaseFile] | None:
        """Finding the token that the node wrote a moment ago proves that these are its files, not a copy."""
        assert self.schema is not None
        folder = Path(self.greeting().folder)
        with contextlib.suppress(OSError, ReplayError, IndexError):
            leases = LeaseFile(folder, create=False)
            if self.greeting().boot == boot_id() and leases.tokens[index] == token:
                return RowFiles(folder.joinpath, self.schema, self.greeting().capacity, "r+"), leases
        return None

    def _holds(self, lane: _Lane) -> bool:
        return bool(self._files and lane.lease and self._files[1].tokens[lane.lease[0]] == lane.lease[1])

    # Writing

    def _schema_for(self, batch: Batch, current: Schema | None, whole: bool) -> Schema:
        ragged = self.greeting().ragged
        if whole:
            return Schema.fitting(current, batch, ragged)
        if current is None:
            raise KeyError(f"{name_of(next(iter(batch.columns)))} is not in this buffer, which is empty.")
        return current.widened(batch, ragged, whole=False)

    def knows(self, batch: Batch, whole: bool) -> bool:
        """Whether the node's schema, as last heard, has a field for each key."""
        return (current := self.schema) is not None and self._schema_for(batch, current, whole) is current

    def pack(self, batch: Batch, whole: bool = True) -> Packed:
        """The rows, or a patch, under the node's schema, which is founded or lengthened as they need."""
        self.greeting()
        while True:
            current = self.schema
            wanted = self._schema_for(batch, current, whole)
            # First: a write that is refused must not change the schema.
            packed = packing.pack(batch, wanted if whole else wanted.select(wanted.numbers_of(batch.columns)))
            if wanted is current:
                return packed
            self.declare(wanted)

    def prepare(self, batch: Batch, unfinished: Json | None = None) -> tuple[Packed, Json | None]:
        """The rows as the node wants them, and their schema if it is not the node's. Raises if it would refuse them."""
        try:
            return self._prepare(batch, unfinished)
        except ValueError:  # They may be refused only for what we believe of the node.
            self.greet()
            return self._prepare(batch, unfinished)

    def _prepare(self, batch: Batch, unfinished: Json | None) -> tuple[Packed, Json | None]:
        if not self.greeting().transforms and unfinished is None:
            return self.pack(batch), None
        schema = Schema.infer(batch, None)
        return packing.pack(batch, schema), schema.to_json()

    def write(
        self, batch: Batch, priority_of: PriorityOf, timeout: float | None, unfinished: Json | None = None
    ) -> np.ndarray:
        """Insert rows once, however often the message has to be sent."""
        with self.within(timeout), self._lane() as fresh:
            packed, schema = self.prepare(batch, unfinished)
            settings, priority = self.greeting().settings, priority_of(batch)
            # The same rows again, after an error that left their fate unknown, are the same write.
            lane = self._in_doubt.pop(packed.digest(), fresh) if self._in_doubt else fresh
            if lane is fresh:
                lane.sequence += 1
            if lane.filled:  # By a write that timed out.
                lane.reserved = None

            def attempt(wait: float) -> Written | Retry | Expired:
                nonlocal packed, schema, settings, priority
                if settings != self.greeting().settings:
                    packed, schema = self.prepare(batch, unfinished)
                    settings, priority, lane.reserved = self.greeting().settings, priority_of(batch), None
                ticket = lane.writer, lane.sequence
                if schema is not None or (token := self._token(lane)) is None:
                    return self._ask(
                        WriteRows(packed.to_message(), ticket, priority, wait, schema, unfinished), wait
                    )
                has = packing.marks_to_message(packed.has)
                commit = CommitRows(token, packed.rows, len(packed.parts), has, ticket, priority, wait)
                if isinstance(answer := self._write_directly(lane, packed, commit), Expired):
                    lane.lease = None
                return answer

            try:
                written: Written = self._patiently(attempt, timeout, "extend")
            except ReplayError:
                lane.lease = None
                self._in_doubt[packed.digest()] = lane
                raise
            return indices(written.slots)

    def _write_directly(self, lane: _Lane, packed: Packed, commit: CommitRows) -> Written | Retry | Expired:
        place, filled = lane.reserved, lane.filled
        lane.reserved, lane.filled = None, False
        if place is None or len(indices(place.cells)) != packed.rows or (len(packed.sizes) and not filled):
            reserved = self._ask(Reserve(commit.token, packed.rows, as_text(packed.sizes)))
            if isinstance(reserved, Expired):
                return reserved
            place, filled = reserved, False
        if not filled and not self._fill(lane, place, packed):
            return Expired()
        answer = self._ask(commit, commit.wait)
        if isinstance(answer, Retry):
            lane.reserved, lane.filled = place, True
        elif isinstance(answer, Written):
            lane.reserved = answer.next
        return answer

    def _fill(self, lane: _Lane, place: Reserved, packed: Packed) -> bool:
        if (opened := self._files) is None or lane.lease is None or self.schema is None:
            return False
        files, leases = opened
        try:
            files.widen(self.schema)
            with leases.locked(lane.lease[0]) as free:
                if free and self._holds(lane):
                    starts = indices(place.starts).reshape(packed.sizes.shape)
                    files.write(indices(place.cells), starts, packed, place.crowded)
                    return True
        except (OSError, ReplayError):
            self._files = None  # This process cannot use them. The node may do better, or say why not.
        return False

    def patch(self, index: np.ndarray, serials: np.ndarray | None, values: Batch) -> np.ndarray:
        if self.schema is None or not self.schema.by_path.keys() >= values.columns.keys():
            self.greet()
        while True:
            schema, packed = self.schema, self.pack(values, whole=False)
            if schema is not None and schema is self.schema:
                numbers, message = schema.numbers_of(values.columns), packed.to_message()
                updated = self.ask(PatchRows(*_rows(index, serials), numbers, message))
                if updated is not None:
                    return np.array(updated, bool)
                self.greet()

    # Reading

    def draw(self, query: Query, timeout: float | None, claim: Claim | None = None) -> Drawn:
        terms = None if claim is None else claim.terms_for(self)

        def ask(token: int | None, wait: float) -> FoundRows | Retry | Expired:
            wait = wait if query.patient else 0.0
            answer = self._ask(DrawRows(query, terms, token, wait), wait)
            if isinstance(answer, Retry) and not query.patient:
                if not answer.limited:
                    raise NoRowsError
                time.sleep(0.002)
            return answer

        batch, found = self._fetch(ask, timeout, "sample", give_back=claim is None)
        assert batch is not None
        return Drawn(batch, indices(found.slots), indices(found.serials), dict(found.notes), found.ran_out)

    def read(self, index: np.ndarray | slice) -> tuple[Batch, np.ndarray] | None:
        wanted: Indices | tuple[int | None, int | None, int | None]
        if isinstance(index, slice):
            start, stop, step = (None if n is None else int(n) for n in (index.start, index.stop, index.step))
            wanted = start, stop, step
        else:
            wanted = as_text(index)
        batch, found = self._fetch(lambda token, _: self._ask(ReadRows(wanted, token)), None, "read")
        return None if batch is None else (batch, indices(found.slots))

    def _fetch(
        self,
        ask: Callable[[int | None, float], FoundRows | Retry | Expired],
        timeout: float | None,
        doing: str,
        give_back: bool = False,
    ) -> tuple[Batch | None, FoundRows]:
        """The rows are the caller's own copy. With ``give_back``, a batch that cannot be copied goes back."""
        packed: Packed | None = None
        with self.within(timeout), self._lane() as lane:
            if self.schema is None:
                self.greet()

            def attempt(wait: float) -> FoundRows | Retry | Expired:
                nonlocal packed
                answer = ask(None if self.greeting().transforms else self._token(lane), wait)
                if isinstance(answer, FoundRows) and answer.cells is not None:
                    if (packed := self._copy_out(lane, answer)) is not None:
                        return answer
                    if give_back:
                        self.give_back(indices(answer.slots), indices(answer.serials))
                    answer = Expired()
                if isinstance(answer, Expired):
                    lane.lease = None
                return answer

            found: FoundRows = self._patiently(attempt, timeout, doing)
        if found.packed is not None:
            packed = Packed.from_message(found.packed)
        if packed is None:
            return None, found
        schema = Schema.from_json(found.schema) if found.schema else self._schema_with(len(packed.parts))
        return packing.unpack(packed, schema), found

    def _schema_with(self, fields: int) -> Schema:
        if self.schema is None or len(self.schema.fields) < fields:
            self.greet()
        assert self.schema is not None
        return self.schema

    def _copy_out(self, lane: _Lane, found: FoundRows) -> Packed | None:
        if (opened := self._files) is None:
            return None
        schema = self._schema_with(found.fields)
        try:
            opened[0].widen(schema)
            packed = opened[0].read(indices(found.cells))
        except (IndexError, ValueError):  # Only if the lease has ended.
            return None
        except ReplayError:
            self._files = None
            return None
        return packed if self._holds(lane) else None

    def give_back(self, index: np.ndarray, serials: np.ndarray) -> None:
        """Sent once only: a repeat could undo another client's draw."""
        with contextlib.suppress(ConnectionError, ReplayError):
            self.transport.ask(GiveBack(as_text(index), as_text(serials)), GRACE_SECONDS)

    # The rest

    def stats(self, timeout: float | None = None) -> dict[str, int]:
        with self.within(timeout):
            return self.ask(CountRows())

    def every_index(self) -> np.ndarray:
        return np.arange(self.stats()["stored"])

    def update_priority(self, index: np.ndarray, serials: np.ndarray | None, priority: torch.Tensor) -> None:
        self.greeting()
        self.ask(UpdatePriority(*_rows(index, serials), priority))

    def generations(self, index: np.ndarray) -> np.ndarray:
        return indices(self.ask(ReadSerials(as_text(index))))

    def acknowledge(self, trainer: int, step: int) -> None:
        self.greeting()
        self.ask(Acknowledge(trainer, step))

    def rewind(self, trainer: int, step: int, force: bool) -> None:
        self.greeting()
        if not force:
            self.ask(CheckRewind(trainer, step))
        self.ask(Rewind(trainer, step))

    def empty(self, keep_write_count: bool) -> None:
        self.ask(Empty(keep_write_count))

    def close(self) -> None:
        self.transport.close()
        self._reset()


def _rows(index: np.ndarray, serials: np.ndarray | None) -> tuple[Indices, Indices | None]:
    return as_text(index), None if serials is None else as_text(serials)
