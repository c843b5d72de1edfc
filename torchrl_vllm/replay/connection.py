"""A client's conversation with the core: retries that never duplicate, and direct access to the files."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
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
from .service import CHANGED
from .transports import Transport

_GRACE_SECONDS = 1.5  # For which the node may be silent once the caller's own timeout has passed.


class NoAnswerError(ReplayError, TimeoutError):
    """The node did not answer within the time that the caller gave."""


class _SettingsChanged(Exception):
    """The call was made for settings that the node no longer has, and was not carried out."""


class _Deadline(threading.local):
    at: float | None = None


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
        self._deadline = _Deadline()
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

    @contextlib.contextmanager
    def within(self, timeout: float | None) -> Iterator[None]:
        """A timeout that the caller names also bounds the wait for a node that is frozen or gone."""
        outer = self._deadline.at
        if timeout is not None:
            self._deadline.at = time.monotonic() + timeout + _GRACE_SECONDS
        try:
            yield
        finally:
            self._deadline.at = outer

    def call(self, method: str, **arguments: Any) -> Any:
        """For calls whose arguments do not depend on the node's settings."""
        while True:
            with contextlib.suppress(_SettingsChanged):
                return self._call(method, **arguments)

    def _call(self, method: str, **arguments: Any) -> Any:
        if method != "hello" and "settings" in self.node:
            arguments["known"] = self.node["settings"]
        reply = self._send(method, arguments)
        if reply == CHANGED:
            self.greet()
            raise _SettingsChanged
        return reply

    def _send(self, method: str, arguments: dict[str, Any]) -> Any:
        """Try until the node answers: it may be restarting. Every method is safe to repeat."""
        began, pause, bound = time.monotonic(), 0.005, self._deadline.at
        deadline = began + self.timeout
        if bound is not None:
            deadline = min(deadline, max(bound, began + _GRACE_SECONDS))
        while True:
            silence = self.timeout + arguments.get("wait", 0)
            try:
                if bound is not None and self.transport.can_wait:
                    silence = min(silence, max(bound - time.monotonic(), _GRACE_SECONDS))
                elif bound is not None:  # Its timeout covers the transfer too, so ask for a sign of life.
                    self.transport.call("stats", max(deadline - time.monotonic(), _GRACE_SECONDS))
                return self.transport.call(method, silence, **arguments)
            except PermissionError as error:
                raise ReplayError(str(error)) from None
            except ConnectionError as error:
                if time.monotonic() + pause > deadline:
                    raise (ReplayError if bound is None else NoAnswerError)(
                        f"The replay node at {self.transport.where} did not answer within "
                        f"{deadline - began:.3g} s: {error}"
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 0.2)

    def greet(self, method: str = "hello", **arguments: Any) -> Reply:
        node = self._call(method, **arguments)
        if self.node and node["id"] != self.node["id"]:
            raise ReplayError(f"{self.transport.where} now serves another buffer. Make a new client.")
        if self.node and node["folder"] != self.node["folder"]:
            self._lanes, self._files, self._probed = [], None, False
        if node["schema"]:  # An earlier reply without one may arrive later, on another thread.
            self.schema = Schema.from_json(node["schema"])
        self.node = node
        return node

    def greeting(self) -> Reply:
        """What the node said of itself, asked for only the first time."""
        return self.node or self.greet()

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

    def _patiently(
        self, attempt: Callable[[float], Reply | None], timeout: float | None, doing: str
    ) -> Reply:
        """Repeat ``attempt`` while the node says that it is not yet time."""
        timeout = self.timeout if timeout is None else timeout
        deadline, pause = time.monotonic() + timeout, 0.0005
        while True:
            left = max(0.0, deadline - time.monotonic())
            try:
                reply = attempt(min(left, 1.0) * self.transport.can_wait)
            except _SettingsChanged:
                reply = None
            if reply is None and time.monotonic() > deadline + self.timeout:
                raise ReplayError(f"Could not {doing}: the node keeps ending this client's leases.")
            if reply is not None and "retry" not in reply:
                return reply
            if reply is not None and not left:
                raise TimeoutError(f"Could not {doing} within {timeout:g} s: {reply['retry']}.")
            if reply is not None and not self.transport.can_wait:
                time.sleep(min(pause, left))
                pause = min(2 * pause, 0.05)

    def _pack(self, leaves: Leaves) -> tuple[Packed, Reply]:
        """The rows as the node wants them, and what else it must be told."""
        if self.greeting().get("transforms"):
            schema = Schema.infer(leaves, None)
            return packing.pack(leaves, schema), {"schema": schema.to_json()}
        if self.schema is None:
            ragged = self.node["ragged"] and [tuple(path) for path in self.node["ragged"]]
            proposed = Schema.infer(leaves, ragged)
            packing.pack(leaves, proposed)  # A write that is refused must not set the schema.
            try:
                self.greet("declare", schema=proposed.to_json())
            except _SettingsChanged:
                return self._pack(leaves)
        assert self.schema is not None
        return packing.pack(leaves, self.schema), {}

    def write(self, leaves: Leaves, priority_of: Callable[[], Any], timeout: float | None) -> Reply:
        """Insert rows once, however often the message has to be sent."""
        with self.within(timeout), self._lane() as fresh:
            try:
                packed, extra = self._pack(leaves)
            except ValueError:  # They may be refused only for what we believe of the node.
                self.greet()
                packed, extra = self._pack(leaves)
            known, priority = self.node, priority_of()
            # The same rows again, after an error that left their fate unknown, are the same write.
            lane = self._in_doubt.pop(packing.digest(packed), fresh) if self._in_doubt else fresh
            lane.sequence += lane is fresh
            if lane.reserved is not None:
                lane.reserved.pop("filled", None)  # With the rows of a write that timed out.

            def attempt(wait: float) -> Reply | None:
                nonlocal packed, extra, known, priority
                if known is not self.node:
                    (packed, extra), known, priority = self._pack(leaves), self.node, priority_of()
                common = {"ticket": [lane.writer, lane.sequence], "priority": priority}
                if extra or self._token(lane) is None:
                    return self._call("write", packed=list(packed), wait=wait, **common, **extra)
                return self._write_directly(lane, packed, wait, common)

            try:
                return self._patiently(attempt, timeout, "extend")
            except ReplayError:
                lane.lease = None
                self._in_doubt[packing.digest(packed)] = lane
                raise

    def _write_directly(self, lane: _Lane, packed: Packed, wait: float, common: Reply) -> Reply | None:
        assert lane.lease is not None
        token, place, lane.reserved = lane.lease[1], lane.reserved, None
        if (
            place is None
            or len(packing.indices(place["cells"])) != packed.rows
            or (len(packed.records) and not place.get("filled"))
        ):
            place = self._call("reserve", token=token, rows=packed.rows, size=len(packed.records))
        if "expired" in place or not (place.get("filled") or self._fill(lane, place, packed)):
            lane.lease = None
            return None
        reply = self._call("commit", token=token, sizes=packed.sizes, wait=wait, **common)
        if "expired" in reply:
            lane.lease = None
            return None
        lane.reserved = {**place, "filled": True} if "retry" in reply else reply.get("next")
        return reply

    def _fill(self, lane: _Lane, place: Reply, packed: Packed) -> bool:
        if (opened := self._files) is None or lane.lease is None:
            return False
        files, leases = opened
        try:
            with leases.locked(lane.lease[0]) as free:
                if free and self._holds(lane):
                    files.write(packing.indices(place["cells"]), place["start"], packed, place["crowded"])
                    return True
        except (OSError, ReplayError):
            self._files = None  # This process cannot use them. The node may do better, or say why not.
        return False

    def fetch(
        self, method: str, timeout: float | None, **arguments: Any
    ) -> tuple[Packed, Schema | None, Reply]:
        """Sample or read. The rows are the caller's own copy."""
        with self.within(timeout), self._lane() as lane:
            if self.schema is None:
                self.greet()

            def attempt(wait: float) -> Reply | None:
                impatient = method == "sample" and not arguments["patient"]
                waiting = {"wait": wait * (not impatient)} if method == "sample" else {}
                token = None if self.node.get("transforms") else self._token(lane)
                reply = self._call(method, token=token, **arguments, **waiting)
                if "retry" in reply and impatient:
                    if not reply["limited"]:
                        raise RuntimeError(
                            "Cannot sample: the buffer has no rows that qualify. Pass wait=True to wait."
                        )
                    time.sleep(0.002)
                if "cells" in reply and self._copy_out(lane, reply):
                    return reply
                if "cells" in reply and method == "sample":
                    self.give_back(reply["slots"], reply["serials"])
                if "cells" in reply or "expired" in reply:
                    lane.lease = None
                    return None
                return reply

            reply = self._patiently(attempt, timeout, method)
        if self.schema is None:
            self.greet()
        schema = Schema.from_json(reply["schema"]) if "schema" in reply else self.schema
        return Packed(*reply.get("packed", (0, [], None, []))), schema, reply

    def _copy_out(self, lane: _Lane, reply: Reply) -> bool:
        if (opened := self._files) is None:
            return False
        try:
            reply["packed"] = opened[0].read(packing.indices(reply["cells"]))
        except (IndexError, ValueError):  # Only if the lease has ended.
            return False
        except ReplayError:
            self._files = None
            return False
        return self._holds(lane)

    def give_back(self, slots: str, serials: str) -> None:
        """Sent once only: a repeat could undo another client's draw."""
        with contextlib.suppress(ConnectionError, ReplayError):
            self.transport.call("give_back", _GRACE_SECONDS, slots=slots, serials=serials)

    def wait_for_rows(self, count: int, timeout: float | None) -> bool:
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout)
        with self.within(timeout):
            while not (enough := self.call("stats")["length"] >= count) and time.monotonic() < deadline:
                time.sleep(0.01)
        return enough

    def close(self) -> None:
        self.transport.close()
        self._reset()
