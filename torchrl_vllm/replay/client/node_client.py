"""Rows to and from one node: writes that never land twice, and direct access to the files on its host."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...errors import ReplayError
from ..protocol import Query, Reply, as_text, indices
from ..rows import packing
from ..rows.batch import Batch, as_path, name_of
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
    reserved: Reply | None = None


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

    def _learn(self, node: Reply) -> Reply:
        if self.node and node["folder"] != self.node["folder"]:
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
            if (lease := self._call("lease")) is None:
                return None
            index, token = lease
            if not self._probed:
                self._files, self._probed = self._open_files(index, token), True
            lane.lease, lane.reserved = (index, token) if self._files else None, None
        return lane.lease and lane.lease[1]

    def _open_files(self, index: int, token: int) -> tuple[RowFiles, LeaseFile] | None:
        """Finding the token that the node wrote a moment ago proves that these are its files, not a copy."""
        assert self.schema is not None
        folder = Path(self.node["folder"])
        with contextlib.suppress(OSError, ReplayError, IndexError):
            leases = LeaseFile(folder, create=False)
            if self.node["boot"] == boot_id() and leases.tokens[index] == token:
                return RowFiles(folder.joinpath, self.schema, self.node["capacity"], "r+"), leases
        return None

    def _holds(self, lane: _Lane) -> bool:
        return bool(self._files and lane.lease and self._files[1].tokens[lane.lease[0]] == lane.lease[1])

    # Writing

    def _schema_for(self, batch: Batch, current: Schema | None, whole: bool) -> Schema:
        ragged = self.greeting()["ragged"]
        ragged = ragged and [tuple(path) for path in ragged]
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

    def prepare(self, batch: Batch, unfinished: dict[str, Any] | None = None) -> tuple[Packed, Reply]:
        """The rows as the node wants them, and what else it must be told. Raises if it would refuse them."""
        try:
            return self._prepare(batch, unfinished)
        except ValueError:  # They may be refused only for what we believe of the node.
            self.greet()
            return self._prepare(batch, unfinished)

    def _prepare(self, batch: Batch, unfinished: dict[str, Any] | None) -> tuple[Packed, Reply]:
        if not self.greeting().get("transforms") and unfinished is None:
            return self.pack(batch), {}
        schema = Schema.infer(batch, None)
        return packing.pack(batch, schema), {"schema": schema.to_json(), "unfinished": unfinished}

    def write(
        self,
        batch: Batch,
        priority_of: PriorityOf,
        timeout: float | None,
        unfinished: dict[str, Any] | None = None,
    ) -> np.ndarray:
        """Insert rows once, however often the message has to be sent."""
        with self.within(timeout), self._lane() as fresh:
            packed, extra = self.prepare(batch, unfinished)
            known, priority = self.node, priority_of(batch)
            # The same rows again, after an error that left their fate unknown, are the same write.
            lane = self._in_doubt.pop(packed.digest(), fresh) if self._in_doubt else fresh
            lane.sequence += lane is fresh
            if lane.reserved is not None and lane.reserved.pop("filled", None):  # By a write that timed out.
                lane.reserved = None

            def attempt(wait: float) -> Reply | None:
                nonlocal packed, extra, known, priority
                if known.get("settings") != self.node.get("settings"):
                    (packed, extra), known, priority = (
                        self.prepare(batch, unfinished),
                        self.node,
                        priority_of(batch),
                    )
                    lane.reserved = None
                common = {"ticket": [lane.writer, lane.sequence], "priority": priority, "wait": wait}
                if extra or self._token(lane) is None:
                    return self._call("write", packed=packed.to_message(), **common, **extra)
                return self._write_directly(lane, packed, common)

            try:
                return indices(self._patiently(attempt, timeout, "extend")["slots"])
            except ReplayError:
                lane.lease = None
                self._in_doubt[packed.digest()] = lane
                raise

    def _write_directly(self, lane: _Lane, packed: Packed, common: Reply) -> Reply | None:
        assert lane.lease is not None
        token, place, lane.reserved = lane.lease[1], lane.reserved, None
        if (
            place is None
            or len(indices(place["cells"])) != packed.rows
            or (len(packed.sizes) and not place.get("filled"))
        ):
            place = self._call("reserve", token=token, rows=packed.rows, sizes=as_text(packed.sizes))
        if "expired" in place or not (place.get("filled") or self._fill(lane, place, packed)):
            lane.lease = None
            return None
        has = packing.marks_to_message(packed.has)
        reply = self._call(
            "commit", token=token, rows=packed.rows, fields=len(packed.parts), has=has, **common
        )
        if "expired" in reply:
            lane.lease = None
            return None
        lane.reserved = {**place, "filled": True} if "retry" in reply else reply.get("next")
        return reply

    def _fill(self, lane: _Lane, place: Reply, packed: Packed) -> bool:
        if (opened := self._files) is None or lane.lease is None or self.schema is None:
            return False
        files, leases = opened
        try:
            files.widen(self.schema)
            with leases.locked(lane.lease[0]) as free:
                if free and self._holds(lane):
                    starts = indices(place["starts"]).reshape(packed.sizes.shape)
                    files.write(indices(place["cells"]), starts, packed, place["crowded"])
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
                updated = self.call("patch", **_rows(index, serials), numbers=numbers, packed=message)
                if updated is not None:
                    return np.array(updated, bool)
                self.greet()

    # Reading

    def draw(self, query: Query, timeout: float | None, claim: Claim | None = None) -> Drawn:
        terms = None if claim is None else list(claim.terms_for(self))
        batch, reply = self._fetch("sample", timeout, query.patient, query=list(query), claim=terms)
        assert batch is not None
        notes = {as_path(key): value for key, value in reply["info"]}
        return Drawn(batch, indices(reply["slots"]), indices(reply["serials"]), notes, reply["ran_out"])

    def read(self, index: np.ndarray | slice) -> tuple[Batch, np.ndarray] | None:
        wanted: object = (
            as_text(index)
            if isinstance(index, np.ndarray)
            else {"slice": [None if n is None else int(n) for n in (index.start, index.stop, index.step)]}
        )
        batch, reply = self._fetch("read", None, False, index=wanted)
        return None if batch is None else (batch, indices(reply["slots"]))

    def _fetch(
        self, method: str, timeout: float | None, patient: bool, **arguments: Any
    ) -> tuple[Batch | None, Reply]:
        """The rows are the caller's own copy."""
        with self.within(timeout), self._lane() as lane:
            if self.schema is None:
                self.greet()

            def attempt(wait: float) -> Reply | None:
                waiting = {"wait": wait * patient} if method == "sample" else {}
                token = None if self.node.get("transforms") else self._token(lane)
                reply = self._call(method, token=token, **arguments, **waiting)
                if "retry" in reply and not patient:
                    if not reply["limited"]:
                        raise NoRowsError
                    time.sleep(0.002)
                if "cells" in reply and self._copy_out(lane, reply):
                    return reply
                if "cells" in reply and method == "sample" and arguments["claim"] is None:
                    self.give_back(indices(reply["slots"]), indices(reply["serials"]))
                if "cells" in reply or "expired" in reply:
                    lane.lease = None
                    return None
                return reply

            reply = self._patiently(attempt, timeout, method)
        if "packed" not in reply:
            return None, reply
        packed = reply["packed"] if "cells" in reply else Packed.from_message(reply["packed"])
        schema = (
            Schema.from_json(reply["schema"]) if "schema" in reply else self._schema_with(len(packed.parts))
        )
        return packing.unpack(packed, schema), reply

    def _schema_with(self, fields: int) -> Schema:
        if self.schema is None or len(self.schema.fields) < fields:
            self.greet()
        assert self.schema is not None
        return self.schema

    def _copy_out(self, lane: _Lane, reply: Reply) -> bool:
        if (opened := self._files) is None:
            return False
        schema = self._schema_with(reply["fields"])
        try:
            opened[0].widen(schema)
            reply["packed"] = opened[0].read(indices(reply["cells"]))
        except (IndexError, ValueError):  # Only if the lease has ended.
            return False
        except ReplayError:
            self._files = None
            return False
        return self._holds(lane)

    def give_back(self, index: np.ndarray, serials: np.ndarray) -> None:
        """Sent once only: a repeat could undo another client's draw."""
        with contextlib.suppress(ConnectionError, ReplayError):
            self.transport.call("give_back", GRACE_SECONDS, **_rows(index, serials))

    # The rest

    def stats(self, timeout: float | None = None) -> dict[str, int]:
        with self.within(timeout):
            return self.call("stats")

    def every_index(self) -> np.ndarray:
        return np.arange(self.stats()["stored"])

    def update_priority(self, index: np.ndarray, serials: np.ndarray | None, priority: torch.Tensor) -> None:
        self.greeting()
        self.call("update_priority", **_rows(index, serials), priority=priority)

    def generations(self, index: np.ndarray) -> np.ndarray:
        return indices(self.call("generations", slots=as_text(index)))

    def acknowledge(self, trainer: int, step: int) -> None:
        self.greeting()
        self.call("acknowledge", trainer=trainer, step=step)

    def rewind(self, trainer: int, step: int, force: bool) -> None:
        self.greeting()
        for method in ("rewind",) if force else ("check_rewind", "rewind"):
            self.call(method, trainer=trainer, step=step)

    def empty(self, keep_write_count: bool) -> None:
        self.call("empty", keep_write_count=keep_write_count)

    def close(self) -> None:
        self.transport.close()
        self._reset()


def _rows(index: np.ndarray, serials: np.ndarray | None) -> dict[str, str | None]:
    return {"slots": as_text(index), "serials": None if serials is None else as_text(serials)}
