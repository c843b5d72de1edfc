"""A node's state and its lock, and the calls that move no rows. ``writing`` and ``reading`` have the others."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ...errors import ReplayError
from ...net import rpc
from ..protocol import VERSION, Reply, indices
from ..rows.schema import Schema
from ..storage.contents import DROPPED, OVERWRITTEN, SAMPLES, WRITES
from ..storage.lease_file import boot_id
from ..storage.ledger import Ledger
from .leases import Leases
from .settings import Settings
from .stock import Stock
from .table import Table

T = TypeVar("T")
_SLOW_BYTES = 32 << 20  # Copying more may take long enough for a client to wonder.


class Core:
    """A call that cannot go ahead yet waits for at most ``wait`` seconds, and then replies ``{"retry": why}``.

    Rows are copied outside the lock: reserved cells are the writer's alone, and pinned ones do not change.

    Attributes:
        starved: Until when a trainer counts as waiting for rows.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.settings, self.ledger = settings, Ledger(folder, settings.capacity)
        self.changed = threading.Condition(threading.Lock())
        self.starved = 0.0
        self._closed = False
        try:
            self._boot = boot_id()
            self.leases = Leases(folder)
            self.table = Table(self.ledger, settings, clean_start=self.leases.revoke_inherited())
        except BaseException:
            self.ledger.close()
            raise

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self.changed:
            self._check_open()
            yield

    def _check_open(self) -> None:
        """Claims expire here, whenever someone looks."""
        if self._closed:
            raise ConnectionError("the node was closed")
        if self.table.stock is not None and self.table.stock.expire():
            self.changed.notify_all()

    def until(self, attempt: Callable[[], T], wait: float) -> T:
        deadline = time.monotonic() + min(wait, 1.0)
        while not (result := attempt()) and (left := deadline - time.monotonic()) > 0:
            self.changed.wait(left)
            self._check_open()
        return result

    def flow(self) -> tuple[int, int]:
        """Rows in, and rows out. Those dropped as stale count, or they would hold the collectors back for ever."""
        state = self.ledger.state
        return state[WRITES], state[SAMPLES] + state[DROPPED]

    def hello(self, protocol: int = VERSION) -> Reply:
        if protocol < VERSION:
            raise ReplayError(
                "This client is older than its replay node. Upgrade torchrl-vllm for the client."
            )
        settings, selector, schema = self.settings, self.table.selector, self.table.schema
        return {
            "protocol": VERSION,
            "id": self.ledger.meta["id"],
            "capacity": settings.capacity,
            "schema": schema and schema.to_json(),
            "ragged": settings.ragged,
            "priority_key": settings.priority_key,
            "length_key": settings.length_key,
            "group_key": settings.group_key or selector.group_key,
            "prioritized": selector.prioritized,
            "beta": float(selector.sampler.beta) if selector.prioritized else None,
            "splits": selector.splits,
            "folder": str(self.ledger.folder),
            "boot": self._boot,
        }

    def declare(self, schema: dict[str, Any]) -> Reply:
        """Found or lengthen the schema, unless another writer was first."""
        proposed = Schema.from_json(schema)
        with self.locked():
            current = self.table.schema
            if current is None or (
                len(proposed.fields) > len(current.fields) and proposed.begins_with(current)
            ):
                self.table.declare(proposed)
        return self.hello()

    def stats(self) -> Reply:
        with self.locked():
            table, state = self.table, self.ledger.state.tolist()
            return {
                "length": table.length,
                "stored": table.length,
                "capacity": table.capacity,
                "write_count": state[WRITES],
                "sample_count": state[SAMPLES],
                "dropped_count": state[DROPPED],
                "overwritten_count": state[OVERWRITTEN],
                **({"claimed": 0, "held": 0} if table.stock is None else table.stock.counts()),
            }

    def lease(self) -> tuple[int, int] | None:
        with self.locked():
            return self.leases.open(self.table.space)

    def update_priority(self, slots: str, serials: str | None, priority: torch.Tensor) -> None:
        table, index = self.table, indices(slots)
        if not table.selector.prioritized:
            raise ValueError("This node does not sample by priority. Make it with alpha= and beta=.")
        with self.locked():
            if serials is None and index.max(initial=-1) >= table.length:
                raise IndexError(f"Index {index.max()} is outside a buffer of {table.length} rows.")
            if (present := table.present(index, serials)).any():
                table.prioritize(index[present], table.cells(index[present]), priority[present])

    def generations(self, slots: str) -> list[int]:
        with self.locked():
            index = indices(slots)
            present, serials = self.table.present(index, None), np.full(len(index), -1)
            if present.any():
                serials[present] = self.table.serials(self.table.cells(index[present]))
            return serials.tolist()

    def empty(self, keep_write_count: bool) -> None:
        with self.locked():
            self.table.empty(keep_write_count)
            self.changed.notify_all()

    # Claims

    @property
    def stock(self) -> Stock:
        if self.table.stock is None:
            raise ValueError("This node does not consume its rows. Make it with consume_after_n_samples=1.")
        return self.table.stock

    def renew(self, claim: int, expiry: float | None) -> None:
        with self.locked():
            self.stock.renew(claim, expiry)

    def settle(self, claim: int, used: bool) -> bool:
        with self.locked():
            self.changed.notify_all()
            return self.stock.settle(claim, used)

    def acknowledge(self, trainer: int, step: int, rewind: bool) -> None:
        with self.locked():
            self.stock.acknowledge(trainer, step)
            if rewind:
                self.stock.rewind(trainer)
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()
            self.ledger.close()


def copying(size: int, function: Callable[..., T], *arguments: object) -> T:
    return rpc.pulsing(function, *arguments) if size > _SLOW_BYTES else function(*arguments)
