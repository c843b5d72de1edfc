"""A client's conversation with the core: retries that never duplicate, and direct access to the files."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import ReplayError
from . import packing
from .core import Reply
from .files import LeaseFile, RowFiles, boot_id
from .packing import Packed
from .schema import Leaves, Schema
from .transports import Transport


@dataclass
class _Lane:
    """The state of one call at a time. ``writer`` and ``sequence`` name a write, so a repeat is known."""

    writer: int = field(default_factory=lambda: secrets.randbits(62) + 1)
    sequence: int = 0
    lease: tuple[int, int] | None = None
    reserved: Reply | None = None


class Connection:
    """Safe to use from several threads, and after a fork."""

    def __init__(self, transport: Transport, timeout: float, direct: bool) -> None:
        self.transport, self.timeout = transport, timeout
        self.node: Reply = {}
        self.schema: Schema | None = None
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

    def call(self, method: str, **arguments: Any) -> Any:
        """Try until the node answers: it may be restarting. Every method is safe to repeat."""
        deadline, pause = time.monotonic() + self.timeout, 0.005
        while True:
            try:
                return self.transport.call(method, self.timeout + arguments.get("wait", 0), **arguments)
            except PermissionError as error:
                raise ReplayError(str(error)) from None
            except ConnectionError as error:
                if time.monotonic() + pause > deadline:
                    raise ReplayError(
                        f"The replay node at {self.transport.where} did not answer within {self.timeout:g} s: {error}"
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 0.2)

    def greet(self, method: str = "hello", **arguments: Any) -> Reply:
        node = self.call(method, **arguments)
        if self.node and node["id"] != self.node["id"]:
            raise ReplayError(f"{self.transport.where} now serves another buffer. Make a new client.")
        self.schema = node["schema"] and Schema.from_json(node["schema"])
        self.node = node
        return node

    def greeting(self) -> Reply:
        """What the node said of itself, asked for only the first time."""
        return self.node or self.greet()

    @contextlib.contextmanager
    def _lane(self) -> Iterator[_Lane]:
        """A lane on which a call failed is not used again: its last message may still arrive."""
        if self._pid != os.getpid():
            self._reset()
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = _Lane()
        yield lane
        self._lanes.append(lane)

    def _token(self, lane: _Lane) -> int | None:
        """The lane's lease, or None if rows must travel in messages."""
        if lane.lease is None and self.schema is not None and self._wants_direct:
            if self._probed and self._files is None:
                return None
            index, token = self.call("lease")
            if not self._probed:
                self._files, self._probed = self._open_files(index, token), True
            lane.lease, lane.reserved = (index, token) if self._files else None, None
        return lane.lease and lane.lease[1]

    def _open_files(self, index: int, token: int) -> tuple[RowFiles, LeaseFile] | None:
        """Finding the token that the node wrote a moment ago proves that these are its files, not a copy."""
        assert self.schema is not None
        folder = Path(self.node["folder"])
        with contextlib.suppress(OSError, IndexError):
            leases = LeaseFile(folder, create=False)
            if self.node["boot"] == boot_id() and leases.tokens[index] == token:
                return RowFiles(folder, self.schema, self.node["capacity"], create=False), leases
        return None

    def _holds(self, lane: _Lane) -> bool:
        return bool(self._files and lane.lease and self._files[1].tokens[lane.lease[0]] == lane.lease[1])

    def _patiently(
        self, attempt: Callable[[float], Reply | None], timeout: float | None, doing: str
    ) -> Reply:
        """Repeat ``attempt`` while the node says that it is not yet time."""
        timeout = self.timeout if timeout is None else timeout
        deadline, pause = time.monotonic() + timeout, 0.0005
        while True:
            left = max(0.0, deadline - time.monotonic())
            reply = attempt(min(left, 1.0) * self.transport.can_wait)
            if reply is not None and "retry" not in reply:
                return reply
            if reply is not None and not left:
                raise TimeoutError(f"Could not {doing} within {timeout:g} s: {reply['retry']}.")
            if reply is not None and not self.transport.can_wait:
                time.sleep(min(pause, left))
                pause = min(2 * pause, 0.05)

    def write(self, leaves: Leaves, priority: Any, timeout: float | None) -> Reply:
        """Insert rows once, however often the message has to be sent."""
        if self.greeting().get("transforms"):
            schema = Schema.infer(leaves, None)
            packed = packing.pack(leaves, schema)
            extra = {"schema": schema.to_json()}
        else:
            if self.schema is None:
                ragged = self.node["ragged"] and [tuple(path) for path in self.node["ragged"]]
                proposed = Schema.infer(leaves, ragged)
                packing.pack(leaves, proposed)  # A write that is refused must not set the schema.
                self.greet("declare", schema=proposed.to_json())
            assert self.schema is not None
            packed, extra = packing.pack(leaves, self.schema), {}
        with self._lane() as fresh:
            # The same rows again, after an error that left their fate unknown, are the same write.
            lane = self._in_doubt.pop(packing.digest(packed), fresh) if self._in_doubt else fresh
            lane.sequence += lane is fresh
            common = {"ticket": [lane.writer, lane.sequence], "priority": priority}

            def attempt(wait: float) -> Reply | None:
                if extra or self._token(lane) is None:
                    return self.call("write", packed=list(packed), wait=wait, **common, **extra)
                return self._write_directly(lane, packed, wait, common)

            try:
                return self._patiently(attempt, timeout, "extend")
            except ReplayError:
                lane.lease = None
                self._in_doubt[packing.digest(packed)] = lane
                raise

    def _write_directly(self, lane: _Lane, packed: Packed, wait: float, common: Reply) -> Reply | None:
        assert self._files is not None and lane.lease is not None
        (files, leases), (index, token) = self._files, lane.lease
        place, lane.reserved = lane.reserved, None
        if place is None or len(packing.indices(place["cells"])) != packed.rows:
            place = self.call("reserve", token=token, rows=packed.rows, size=len(packed.records))
        if "expired" not in place and not place.get("filled"):
            with leases.locked(index) as free:
                if free and self._holds(lane):
                    files.write(packing.indices(place["cells"]), place["start"], packed, place["crowded"])
                else:
                    place = {"expired": True}
        reply = (
            place
            if "expired" in place
            else self.call("commit", token=token, sizes=packed.sizes, wait=wait, **common)
        )
        if "expired" in reply:
            lane.lease = None
            return None
        lane.reserved = {**place, "filled": True} if "retry" in reply else reply.get("next")
        return reply

    def fetch(
        self, method: str, timeout: float | None, **arguments: Any
    ) -> tuple[Packed, Schema | None, Reply]:
        """Sample or read. The rows are the caller's own copy."""
        if self.schema is None:
            self.greet()
        with self._lane() as lane:

            def attempt(wait: float) -> Reply | None:
                impatient = method == "sample" and not arguments["patient"]
                waiting = {"wait": wait * (not impatient)} if method == "sample" else {}
                token = None if self.node.get("transforms") else self._token(lane)
                reply = self.call(method, token=token, **arguments, **waiting)
                if "retry" in reply and impatient:
                    if not reply["limited"]:
                        raise RuntimeError(
                            "Cannot sample: the buffer has no rows that qualify. Pass wait=True to wait."
                        )
                    time.sleep(0.002)
                if "cells" in reply:
                    assert self._files is not None
                    with contextlib.suppress(IndexError, ValueError):  # Only if the lease has ended.
                        reply["packed"] = self._files[0].read(packing.indices(reply["cells"]))
                    if self._holds(lane):
                        return reply
                if "cells" in reply or "expired" in reply:
                    lane.lease = None
                    return None
                return reply

            reply = self._patiently(attempt, timeout, method)
        if self.schema is None:
            self.greet()
        schema = Schema.from_json(reply["schema"]) if "schema" in reply else self.schema
        return Packed(*reply.get("packed", (0, [], None, []))), schema, reply

    def wait_for_rows(self, count: int, timeout: float | None) -> bool:
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout)
        while not (enough := self.call("stats")["length"] >= count) and time.monotonic() < deadline:
            time.sleep(0.01)
        return enough

    def close(self) -> None:
        self.transport.close()
        self._reset()
