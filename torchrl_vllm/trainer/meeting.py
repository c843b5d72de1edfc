"""How a rank finds the first, through torch's own store."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator

import torch.distributed as dist

from ..errors import SyncError
from ..net.channel import LOOPBACK, is_loopback, local_address_toward
from ..wire.segment import host_id

PATIENCE_SECONDS = 1.0
"""After this a rank knocks although it has a link: the first rank may be in another updater."""


@contextlib.contextmanager
def store() -> Iterator[dist.Store]:
    try:
        yield dist.PrefixStore("torchrl_vllm", dist.distributed_c10d._get_default_store())
    except dist.DistError as error:
        raise SyncError(f"The trainer's first rank is gone: {str(error).splitlines()[0]}") from None


def _own_address() -> str:
    """On the network over which the ranks found each other."""
    inner = dist.distributed_c10d._get_default_store()
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    host = (
        inner.host
        if isinstance(inner, dist.TCPStore)
        else os.environ.get("MASTER_ADDR", socket.gethostname())
    )
    try:
        return local_address_toward(host)
    except OSError:
        return LOOPBACK


def knock() -> str | None:
    """Ask for the first rank's address. Returns it once that rank has answered."""
    key = f"door/{dist.get_rank()}"
    with store() as shared:
        value = shared.compare_set(key, "", json.dumps([host_id(), _own_address()])).decode()
        if not value.startswith("tcp://"):
            return None
        shared.delete_key(key)
        return value


def stop_knocking() -> None:
    with contextlib.suppress(SyncError), store() as shared:
        shared.delete_key(f"door/{dist.get_rank()}")


def answer_knock(rank: int, master_address: str | None, listen_on: Callable[[str], str]) -> None:
    """If that rank knocks, listen where it can reach this one, and tell it."""
    key = f"door/{rank}"
    with store() as shared:
        # Unlike get, this never waits for a key that was deleted a moment ago.
        if not shared.check([key]) or not (value := shared.compare_set(key, "?", "?").decode()).startswith(
            "["
        ):
            return
        host, address = json.loads(value)
        if host == host_id():
            own = LOOPBACK
        else:
            own = _own_address() if is_loopback(address) else local_address_toward(address)
        shared.compare_set(key, value, listen_on(master_address or own))


def first_rank_is_absent(timeout: float) -> SyncError:
    return SyncError(
        f"The trainer's first rank did not call, or froze, for {timeout:g} s. "
        "Every rank must run the same updater call."
    )
