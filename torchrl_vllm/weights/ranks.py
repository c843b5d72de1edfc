"""Keeps the ranks of a trainer in step during a sync: the first leads, the others follow its commands.

They talk through the key-value store that ``torch.distributed`` already has, where every wait can have a
deadline, and never through the trainer's process group, where none can.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import errors
from ..errors import SyncError
from ..net.threads import background, spawn
from . import shards

_POLL_SECONDS = 0.002


def ranks_of(weights: nn.Module | dict[str, torch.Tensor]) -> list[int]:
    """The ranks that hold these weights together, or none if they are this process's own affair."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    modules: list[Any] = list(weights.modules()) if isinstance(weights, nn.Module) else []
    for module in modules:
        if shards.is_a(module, "DistributedDataParallel"):
            return dist.get_process_group_ranks(module.process_group)
    tensors: Iterable[torch.Tensor] = (
        weights.parameters() if isinstance(weights, nn.Module) else weights.values()
    )
    wrapped = any(shards.is_a(module, "DeepSpeedEngine", "FSDPModule") for module in modules)
    return list(range(dist.get_world_size())) if wrapped or any(map(shards.is_sharded, tensors)) else []


def is_follower(ranks: list[int]) -> bool:
    return bool(ranks) and dist.get_rank() != ranks[0]


def is_later_rank() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_rank() > 0


def _store() -> dist.Store:
    return dist.PrefixStore("torchrl_vllm", dist.distributed_c10d._get_default_store())


def _take(store: dist.Store, key: str) -> Any:
    """Remove and return a message, or None if it is not there yet."""
    if not store.check([key]):
        return None
    message = json.loads(store.get(key))
    store.delete_key(key)
    return message


def supervise(work: Callable[[Callable[[], None]], Any], check: Callable[[], None], timeout: float) -> Any:
    """Run collectives on a thread, so that a rank which never joins them cannot hold this one for ever.

    ``work`` gets a function to call whenever it progresses; ``check`` raises if another rank has failed.
    """
    progressed = time.monotonic()
    abandoned = False
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def tick() -> None:
        nonlocal progressed
        if abandoned:
            raise SyncError("The sync was given up.")
        progressed = time.monotonic()

    def run() -> Any:
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        with torch.no_grad():
            return work(tick)

    future = background(run)
    try:
        while not concurrent.futures.wait([future], 0.05).done:
            check()
            if time.monotonic() - progressed > timeout:
                raise SyncError(f"Gathering the weights made no progress for {timeout:g} s: a rank is stuck.")
        return future.result()
    finally:
        abandoned = True


class Bulletin:
    """Where rank 0 posts the outcome of syncs that need no other rank, for those that ask all the same."""

    _posted, _read = itertools.count(), itertools.count()
    _KEPT = 256

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    @property
    def open(self) -> bool:
        return (
            dist.is_available()
            and dist.is_initialized()
            and not dist.get_rank()
            and dist.get_world_size() > 1
        )

    def reserve(self) -> str:
        index = next(self._posted)
        _store().delete_key(f"bulletin/{index - self._KEPT}")
        return f"bulletin/{index}"

    def subscribe(self) -> Callable[[], Any]:
        """Returns a function that waits for the outcome of this rank's next sync."""
        return Follower(self._timeout, posted=f"bulletin/{next(self._read)}").outcome


class Leader:
    """The first rank's side of one sync. Without followers, every method is trivial."""

    def __init__(self, ranks: list[int], timeout: float, bulletin: Bulletin | None = None) -> None:
        self.timeout = timeout
        self._expected = ranks[1:]
        self._followers: dict[int, str] = {}
        self._replies: dict[int, Any] = {}
        self._commands = itertools.count()
        self._command = -1
        self._done = threading.Event()
        self._posts = [bulletin.reserve()] if bulletin and bulletin.open else []
        self.has_audience = bool(self._expected or self._posts)
        if self.has_audience:
            self._store = _store()

    @property
    def alone(self) -> bool:
        return not self._expected

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """Wait for the followers. An exception inside reaches them all."""
        try:
            if self.has_audience:
                spawn(self._beat, name="rank-heartbeat")
                self._meet()
            yield
        except BaseException as error:
            self.finish(error=error)
            raise

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):
            while not self._done.wait(min(1.0, self.timeout / 8)):
                self._store.add("heartbeat", 1)

    def _meet(self) -> None:
        deadline = time.monotonic() + self.timeout
        while absent := [rank for rank in self._expected if rank not in self._followers]:
            for rank in absent:
                key = f"arrived/{rank}"
                # Swapped, not read: the follower may be withdrawing at this moment.
                if self._store.check([key]) and (ticket := self._store.get(key).decode()).startswith("+"):
                    taken = f"-{ticket}"
                    if self._store.compare_set(key, ticket, taken).decode() == taken:
                        self._followers[rank] = ticket
            if time.monotonic() > deadline:
                raise SyncError(
                    f"Rank {', '.join(map(str, absent))} of the trainer did not call within {self.timeout:g} s. "
                    "Every rank must run the same updater call; ranks other than 0 may pass no engines."
                )
            time.sleep(_POLL_SECONDS)

    def tell(self, command: str, **arguments: Any) -> None:
        self._command, self._replies = next(self._commands), {}
        for ticket in self._followers.values():
            self._store.set(f"{ticket}/{self._command}", json.dumps([command, arguments]))

    def check(self) -> None:
        """Collect the replies that have come; raise if one is an error."""
        for rank, ticket in self._followers.items():
            if rank not in self._replies and (reply := _take(self._store, f"{ticket}/{self._command}/reply")):
                if "error" in reply:
                    raise SyncError(f"Rank {rank} of the trainer failed: {reply['error'][1]}")
                self._replies[rank] = reply["result"]

    def replies(self) -> list[Any]:
        deadline = time.monotonic() + self.timeout
        while True:
            self.check()
            if not (silent := [rank for rank in self._followers if rank not in self._replies]):
                return [self._replies[rank] for rank in sorted(self._replies)]
            if time.monotonic() > deadline:
                raise SyncError(f"Rank {silent[0]} of the trainer did not answer within {self.timeout:g} s.")
            time.sleep(_POLL_SECONDS)

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        """Give every follower the outcome."""
        if self.has_audience and not self._done.is_set():
            outcome = {"result": result} if error is None else {"error": errors.to_message(error)}
            with contextlib.suppress(RuntimeError):  # The store is gone, and the followers will notice.
                keys = [f"{ticket}/outcome" for ticket in self._followers.values()]
                for key in (*keys, *self._posts):
                    self._store.set(key, json.dumps(outcome))
                # The store may live in this process, which may be about to exit.
                deadline = time.monotonic() + 1
                while any(self._store.check([key]) for key in keys) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
        self._done.set()


class Follower:
    """Another rank's side of one sync."""

    def __init__(self, timeout: float, posted: str | None = None) -> None:
        self.timeout, self._posted = timeout, posted
        self._store = _store()
        self._ticket = f"+{secrets.token_hex(8)}"
        self._key = f"arrived/{dist.get_rank()}"
        self._outcome: dict[str, Any] | None = None
        self._heard, self._beats = time.monotonic(), self._store.add("heartbeat", 0)
        if posted is None:
            self._store.set(self._key, self._ticket)

    def check(self) -> None:
        """Raise if the leader has failed or fallen silent."""
        try:
            self._outcome = self._outcome or _take(self._store, f"{self._ticket}/outcome")
            if self._posted and self._store.check([self._posted]):
                self._outcome = json.loads(self._store.get(self._posted))
            beats = self._store.add("heartbeat", 0)
        except RuntimeError as error:
            if self._outcome is None:
                raise SyncError(f"The trainer's first rank is gone: {str(error).splitlines()[0]}") from None
            beats = self._beats
        if self._outcome and "error" in self._outcome:
            raise errors.from_message(self._outcome["error"])
        if beats != self._beats:
            self._heard, self._beats = time.monotonic(), beats
        elif not self._outcome and time.monotonic() - self._heard > self.timeout:
            self._store.compare_set(self._key, self._ticket, "withdrawn")
            raise SyncError(
                f"The trainer's first rank did not call, or froze, for {self.timeout:g} s. "
                "Every rank must run the same updater call."
            )

    def follow(self, commands: dict[str, Callable[..., Any]]) -> None:
        """Carry out commands until the leader releases this rank or finishes."""
        for index in itertools.count():
            key = f"{self._ticket}/{index}"
            while True:
                self.check()
                if self._outcome:
                    return
                if command := _take(self._store, key):
                    break
                time.sleep(_POLL_SECONDS)
            if command[0] == "release":
                return
            try:
                self._store.set(f"{key}/reply", json.dumps({"result": commands[command[0]](**command[1])}))
            except BaseException as error:
                with contextlib.suppress(RuntimeError):
                    self._store.set(f"{key}/reply", json.dumps({"error": errors.to_message(error)}))
                raise

    def outcome(self) -> Any:
        while not self._outcome:
            self.check()
            time.sleep(_POLL_SECONDS)
        return self._outcome["result"]
