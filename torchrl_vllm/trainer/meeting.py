"""What goes through torch's own store: how a rank finds the first, and outcomes for bystanders."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch.distributed as dist

from .. import errors
from ..errors import SyncError
from ..net.channel import LOOPBACK, is_loopback, local_address_toward
from ..net.messages import Json
from ..net.threads import spawn
from ..wire.segment import host_id

PATIENCE_SECONDS = 1.0
"""After this a rank knocks although it has a link: the first rank may be in another updater."""
_KEPT = 256
_posted, _read = itertools.count(), itertools.count()


@contextlib.contextmanager
def _store() -> Iterator[dist.Store]:
    try:
        yield dist.PrefixStore("torchrl_vllm", dist.distributed_c10d._get_default_store())
    except dist.DistError as error:
        raise SyncError(f"The trainer's first rank is gone: {str(error).splitlines()[0]}") from None


def _own_address() -> str:
    """On the network over which the ranks found each other."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = (
        store.host
        if isinstance(store, dist.TCPStore)
        else os.environ.get("MASTER_ADDR", socket.gethostname())
    )
    try:
        return local_address_toward(host)
    except OSError:
        return LOOPBACK


def knock() -> str | None:
    """Ask for the first rank's address. Returns it once that rank has answered."""
    key = f"door/{dist.get_rank()}"
    with _store() as store:
        value = store.compare_set(key, "", json.dumps([host_id(), _own_address()])).decode()
        if not value.startswith("tcp://"):
            return None
        store.delete_key(key)
        return value


def stop_knocking() -> None:
    with contextlib.suppress(SyncError), _store() as store:
        store.delete_key(f"door/{dist.get_rank()}")


def answer_knock(rank: int, master_address: str | None, listen_on: Callable[[str], str]) -> None:
    """If that rank knocks, listen where it can reach this one, and tell it."""
    key = f"door/{rank}"
    with _store() as store:
        # Unlike get, this never waits for a key that was deleted a moment ago.
        if not store.check([key]) or not (value := store.compare_set(key, "?", "?").decode()).startswith("["):
            return
        host, address = json.loads(value)
        if host == host_id():
            own = LOOPBACK
        else:
            own = _own_address() if is_loopback(address) else local_address_toward(address)
        store.compare_set(key, value, listen_on(master_address or own))


def post(outcome: Future[Json], timeout: float) -> None:
    """On rank 0, for a sync that needs no other rank: leave its outcome for those that ask all the same."""
    if not (
        dist.is_available() and dist.is_initialized() and not dist.get_rank() and dist.get_world_size() > 1
    ):
        return
    index = next(_posted)
    with _store() as store:
        store.delete_key(f"outcome/{index - _KEPT}")

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            while not concurrent.futures.wait([outcome], min(1.0, timeout / 8)).done:
                store.add("heartbeat", 1)

    def write(done: Future[Json]) -> None:
        error = done.exception()
        with contextlib.suppress(RuntimeError):
            value = {"error": errors.to_message(error)} if error else {"result": done.result()}
            store.set(f"outcome/{index}", json.dumps(value))

    outcome.add_done_callback(write)
    spawn(beat, name="rank-heartbeat")


def next_outcome(timeout: float) -> Callable[[], Json]:
    """On another rank. Returns a function that waits for what rank 0 posts for this rank's next sync."""
    key = f"outcome/{next(_read)}"

    def wait() -> Json:
        with _store() as store:
            heard, beats = time.monotonic(), None
            while not store.check([key]):
                if beats != (beats := store.add("heartbeat", 0)):
                    heard = time.monotonic()
                elif time.monotonic() - heard > timeout:
                    raise first_rank_is_absent(timeout)
                time.sleep(0.002)
            value = json.loads(store.get(key))
        if "error" in value:
            raise errors.from_message(value["error"])
        return value["result"]

    return wait


def first_rank_is_absent(timeout: float) -> SyncError:
    return SyncError(
        f"The trainer's first rank did not call, or froze, for {timeout:g} s. "
        "Every rank must run the same updater call."
    )
