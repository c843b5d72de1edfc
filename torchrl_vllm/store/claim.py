"""One writer at a time. Object stores have no locks, so a writer shows that it lives by rewriting its claim."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import socket
import threading
import time

import msgspec
import psutil
from msgspec import Struct

from ..errors import StoreError
from ..net.threads import spawn
from ..wire.segment import host_id
from .objects import Objects
from .records import FORMAT

_FOLDER, _NAME = "writers", r"\d{12}\.json"
_BEAT_SECONDS, _LEASE_SECONDS = 2.0, 12.0


class _Holder(Struct):
    """Processes with the same ``host_id`` can see each other."""

    format: int
    host: str
    host_id: str
    pid: int
    started: float
    beat: str
    released: bool

    def lives(self) -> bool | None:
        """None if only time can tell."""
        if self.released:
            return False
        if self.host_id != host_id():
            return None
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class WritersClaim:
    """Claims are numbered, and only the highest counts. No two clocks are compared."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._ending = objects, threading.Event()
        objects.make_root()
        earlier = self._numbers()
        if earlier:
            self._outwait(earlier[-1])
        self._number = max(earlier, default=0) + 1
        if not objects.create(_name_of(self._number), _own(released=False)):
            raise self._refusal(None)
        self.check()
        for number in earlier:
            objects.remove(_name_of(number))
        objects.remove_drafts(_FOLDER, _NAME)
        self._beating = spawn(self._beat, name="claim")

    def _numbers(self) -> list[int]:
        return sorted(int(name[:12]) for name in self._objects.names(_FOLDER) if re.fullmatch(_NAME, name))

    def _holder(self, number: int) -> _Holder | None:
        try:
            return msgspec.json.decode(self._objects.read(_name_of(number), 4096) or b"", type=_Holder)
        except ValueError:
            return None

    def _outwait(self, number: int) -> None:
        first = holder = self._holder(number)
        if holder and holder.format > FORMAT:
            raise StoreError(
                f"{self._objects.url} has format {holder.format}; this release writes {FORMAT}. Upgrade torchrl-vllm."
            )
        deadline = time.monotonic() + _LEASE_SECONDS
        while (lives := holder and holder.lives()) is not False:
            if holder != first or (lives and time.monotonic() > deadline):
                raise self._refusal(holder)
            if time.monotonic() > deadline:
                return
            time.sleep(0.5)
            holder = self._holder(number)

    def _refusal(self, holder: _Holder | None) -> StoreError:
        who = f", process {holder.pid} on {holder.host!r}" if holder else ""
        return StoreError(
            f"{self._objects.url} has another writer{who}. Close that one, name another store, or read this one "
            "with follow=."
        )

    def check(self) -> None:
        """A writer that was cut off for longer than its lease may have a successor."""
        if (highest := max(self._numbers(), default=0)) > self._number:
            raise self._refusal(self._holder(highest))

    def _beat(self) -> None:
        while not self._ending.wait(_BEAT_SECONDS):
            with contextlib.suppress(StoreError):
                self._objects.write(_name_of(self._number), _own(released=False))

    def fall_silent(self) -> None:
        """From now on, a new writer waits for this one to end, and is not refused."""
        self._ending.set()
        self._beating.join()  # A beat that landed later would show a writer at work.

    def release(self) -> None:
        self.fall_silent()
        with contextlib.suppress(StoreError):  # Then the lease runs out.
            self._objects.write(_name_of(self._number), _own(released=True))


def _name_of(number: int) -> str:
    return f"{_FOLDER}/{number:012d}.json"


def _own(released: bool) -> bytes:
    process = socket.gethostname(), host_id(), os.getpid(), psutil.Process().create_time()
    return msgspec.json.encode(_Holder(FORMAT, *process, secrets.token_hex(8), released))
