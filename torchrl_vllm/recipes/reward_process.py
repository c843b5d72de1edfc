"""The process that imports the user's rewards, and calls them on its main thread.

Each connection is one worker: this process itself, or a fork of it, which shares whatever the files have loaded.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import inspect
import io
import math
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple, cast

from ..errors import ConfigError
from ..net import process
from ..net.messages import Json
from ..rollouts.scores import Scores, as_scores
from .user_code import import_function, sources_of

INTERRUPT = signal.SIGUSR1  # Not SIGALRM, which is the reward's to use.
Functions = Sequence[Callable[..., object]]


class RewardCall(NamedTuple):
    """With a ``length``, the function returns a list of so many. ``deadline`` is on the monotonic clock."""

    id: int
    function: int
    arguments: Json
    length: int | None
    deadline: float


class Result(NamedTuple):
    ending: Literal["returned", "unusable", "raised", "exited", "timed out"]
    scores: Sequence[Scores] = ()
    detail: str = ""


class _Overdue(BaseException):
    """Passes through a reward's ``except Exception``."""


def ignore(*_: object, **__: object) -> None:
    """Stands for the callbacks that TRL gives a reward."""


def as_connection(connected: socket.socket) -> Connection:
    """Calls and results are pickled, so the other end must be this user's."""
    _, user, _ = struct.unpack("3i", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.getuid():
        connected.close()
        raise PermissionError("The other end belongs to another user.")
    connected.setblocking(True)
    return Connection(connected.detach())


@contextlib.contextmanager
def run_rewards(paths: list[str]) -> Iterator[Json]:
    """The body of the process."""
    del sys.argv[1:]
    before = _unshareable()
    try:
        functions = [import_function(path, "reward") for path in paths]
        described = list(map(_describe, functions))
    except ConfigError as error:
        yield {"refusal": str(error)}
        return
    can_fork = _unshareable() <= before
    _flush_files()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")  # A name that is no file.
        listener.listen(socket.SOMAXCONN)
        process.run_once_ready(lambda stop: _serve(listener, functions, stop))
        yield {"address": listener.getsockname().decode(), "can_fork": can_fork, "functions": described}


def _describe(function: Callable[..., object]) -> Json:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise ConfigError(f"The reward {function!r} has no signature. Wrap it in a function.") from None
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return {
        "names": [p.name for p in named],
        "required": [p.name for p in named if p.default is p.empty],
        "takes_any": any(p.kind is p.VAR_KEYWORD for p in parameters),
        "is_async": any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        "sources": sources_of(function),
    }


def _descriptors() -> dict[str, int]:
    """The mode of each that is open, as the permissions of its link."""
    with os.scandir("/proc/self/fd") as entries:
        return {
            entry.name: entry.stat(follow_symlinks=False).st_mode
            for entry in entries
            if not os.readlink(entry).startswith("/proc/")
        }


def _unshareable() -> set[object]:
    """A fork would lose these threads, and read from these files, sockets and GPUs along with all the others."""
    return {*threading.enumerate(), *(fd for fd, mode in _descriptors().items() if mode & 0o400)}


def _flush_files() -> None:
    """A worker ends without Python's clean-up, and a fork would write again what is still buffered."""
    if any(int(fd) > 2 and os.path.isfile(f"/proc/self/fd/{fd}") for fd in _descriptors()):
        gc.unfreeze()
        for file in gc.get_objects():
            if type(file) in (io.TextIOWrapper, io.BufferedWriter):
                with contextlib.suppress(OSError, ValueError):
                    file.flush()


def _serve(listener: socket.socket, functions: Functions, stop: threading.Event) -> None:
    while not stop.is_set():
        if not select.select([listener], [], [], 0.05)[0]:
            continue
        with contextlib.suppress(OSError, EOFError), as_connection(listener.accept()[0]) as connection:
            is_async, fork = connection.recv()
            if not fork:
                _work(connection, functions, is_async)
                return
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the forks.
            if not os.fork():
                try:
                    listener.close()
                    _after_fork()
                    _work(connection, functions, is_async)
                finally:
                    os._exit(0)


def _after_fork() -> None:
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP would wait for the threads that the parent had.
    if generator := sys.modules.get("numpy.random"):
        generator.seed()  # As Python does for its own.


def _work(connection: Connection, functions: Functions, is_async: bool) -> None:
    """Until the connection ends."""
    connection.send(os.getpid())
    with contextlib.suppress(EOFError, OSError):
        if is_async:
            asyncio.run(_await_calls(connection, functions))
        else:
            _make_calls(connection, functions)
    _flush_files()


def _make_calls(connection: Connection, functions: Functions) -> None:
    deadline = math.inf

    def interrupt(*_: object) -> None:
        if time.monotonic() >= deadline:
            raise _Overdue

    signal.signal(INTERRUPT, interrupt)
    while True:
        call: RewardCall = connection.recv()
        try:
            try:
                deadline = call.deadline
                returned = functions[call.function](**call.arguments)
            finally:
                deadline = math.inf
        except BaseException as error:
            connection.send((call.id, _failed(error)))
        else:
            connection.send((call.id, _returned(returned, call.length)))


async def _await_calls(connection: Connection, functions: Functions) -> None:
    async def answer(call: RewardCall) -> None:
        try:
            async with asyncio.timeout_at(call.deadline) as limit:
                returned = await cast(Awaitable[object], functions[call.function](**call.arguments))
        except BaseException as error:
            connection.send((call.id, Result("timed out") if limit.expired() else _failed(error)))
        else:
            connection.send((call.id, _returned(returned, call.length)))

    readable, running = asyncio.Event(), set[asyncio.Task[None]]()
    asyncio.get_running_loop().add_reader(connection.fileno(), readable.set)
    while await readable.wait():
        readable.clear()
        if connection.poll():
            running.add(task := asyncio.create_task(answer(connection.recv())))
            task.add_done_callback(running.discard)


def _failed(error: BaseException) -> Result:
    if isinstance(error, _Overdue):
        return Result("timed out")
    if isinstance(error, SystemExit):
        return Result("exited", detail=f"called sys.exit({error.code!r})")
    ours = error.__traceback__
    return Result(
        "raised", detail="".join(traceback.format_exception(type(error), error, ours and ours.tb_next))
    )


def _returned(returned: object, count: int | None) -> Result:
    try:
        if count is None:
            return Result("returned", [as_scores(returned)])
        if not isinstance(returned, str | Mapping) and len(each := cast(Sequence[object], returned)) == count:
            # NaN is TRL's other word for None.
            return Result("returned", [as_scores(value if value == value else None) for value in each])
    except (TypeError, ValueError, RuntimeError):
        pass
    return Result("unusable", detail=f"{returned!r:.200}")
