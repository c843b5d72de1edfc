"""The processes in which rewards run, as the caller sees them. Any thread may call."""

from __future__ import annotations

import contextlib
import itertools
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError

import psutil

from ..errors import ConfigError, EpisodeError
from ..net.messages import Json
from ..net.process import Child, ChildError
from ..net.threads import spawn
from .reward_process import INTERRUPT, Result, RewardCall, as_connection

_IMPORT_SECONDS = 1800.0  # A file may download a model.
_CONNECT_SECONDS = 60.0
_GRACE_SECONDS = 1.0


class Importer:
    """A process that has imported the rewards.

    Attributes:
        functions: What it says of each.
        can_fork: Whether its forks can run them.
    """

    def __init__(self, paths: list[str]) -> None:
        self.child = Child(f"{__package__}.reward_process:run_rewards", {"paths": paths}, quiet=False)
        try:
            found = self.child.ready(_IMPORT_SECONDS)
        except ChildError as error:
            raise ConfigError(f"Cannot import the reward {', '.join(paths)}: {error}") from None
        if "refusal" in found:
            self.child.close()
            raise ConfigError(found["refusal"])
        self.address: str = found["address"]
        self.functions: list[Json] = found["functions"]
        self.can_fork: bool = found["can_fork"]


class Worker:
    """Makes one call at a time, or any number if the functions are ``async``.

    Args:
        fork: Whether it is a fork of the ``importer``. If not, it is that process, and ends it when it is closed.
    """

    def __init__(self, importer: Importer, is_async: bool, fork: bool) -> None:
        self._own, self._is_async = None if fork else importer.child, is_async
        try:
            with socket.socket(socket.AF_UNIX) as connecting:
                connecting.settimeout(_CONNECT_SECONDS)
                connecting.connect(importer.address)
                self._socket = connecting.dup()
                self._connection = as_connection(connecting)
            self._connection.send((is_async, fork))
            if not self._connection.poll(_CONNECT_SECONDS):
                raise TimeoutError(f"It was silent for {_CONNECT_SECONDS:g} s.")
            self._process = psutil.Process(self._connection.recv())
        except (OSError, EOFError, psutil.Error) as error:
            raise EpisodeError(f"Cannot start a process for the rewards: {error!r}") from None
        self.alive = True
        self._ids, self._calls = itertools.count(), dict[int, Future[Result]]()
        self._sending = threading.Lock()
        self._reader = spawn(self._read, name="reward")

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                id, result = self._connection.recv()
                if future := self._calls.get(id):
                    future.set_result(result)
        self.alive = False
        for future in list(self._calls.values()):
            with contextlib.suppress(InvalidStateError):
                future.set_result(Result("exited", detail="ended its process"))

    def call(self, function: int, arguments: Json, length: int | None, seconds: float) -> Result:
        """A call that is overdue is interrupted, which keeps the function's state; and killed if it goes on."""
        call = RewardCall(next(self._ids), function, arguments, length, time.monotonic() + seconds)
        future = self._calls[call.id] = Future()
        try:
            with self._sending:
                self._connection.send(call)
            with contextlib.suppress(TimeoutError):
                return future.result(seconds)
            if not self._is_async:
                self._process.send_signal(INTERRUPT)
            try:
                future.result(_GRACE_SECONDS)
            except TimeoutError:
                self.close()
            return Result("timed out")
        except (OSError, psutil.Error):
            self.close()
            return Result("exited", detail="ended its process")
        finally:
            del self._calls[call.id]

    def close(self) -> None:
        """One that is idle gets a moment to end by itself."""
        self.alive = False
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._reader.join(0 if self._calls else _GRACE_SECONDS)
        with contextlib.suppress(psutil.Error):
            self._process.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)  # What it started may still have the other end.
        self._reader.join(_GRACE_SECONDS)
        with self._sending:
            self._socket.close()
            self._connection.close()
        if self._own is not None:
            self._own.close()


class RewardWorkers:
    """Starts them as they are needed: as forks of one importer if ``fork``, and else each with its own imports."""

    def __init__(self, paths: list[str], importer: Importer, fork: bool) -> None:
        self._paths, self._fork = paths, fork
        self._importer: Importer | None = importer
        self._kept: dict[bool, Worker] = {}
        self._idle: list[Worker] = []
        self._all: set[Worker] = set()
        self._lock = threading.RLock()
        self.closed = False

    def kept(self, is_async: bool) -> Worker:
        """The same one each time, for as long as it lives, so that functions keep their state."""
        with self._lock:
            if is_async not in self._kept or not self._kept[is_async].alive:
                self._kept[is_async] = self._start(is_async)
            return self._kept[is_async]

    @contextlib.contextmanager
    def any_idle(self) -> Iterator[Worker]:
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.alive]
            worker = self._idle.pop() if self._idle else self._start(is_async=False)
        yield worker
        with self._lock:
            self._idle.append(worker)

    def _start(self, is_async: bool) -> Worker:
        if self.closed:
            raise EpisodeError("The rewards were closed.")
        for worker in [worker for worker in self._all if not worker.alive]:
            worker.close()
            self._all.remove(worker)
        importer = self._importer if self._importer and self._importer.child.alive else Importer(self._paths)
        self._importer = importer if self._fork else None
        self._all.add(worker := Worker(importer, is_async, self._fork))
        return worker

    def close(self) -> None:
        self.closed = True
        with self._lock:
            while self._all:
                self._all.pop().close()
            if self._importer is not None:
                self._importer.child.close()
