"""A node's state and its lock, and the calls that move no rows. ``writing`` and ``reading`` have the others."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ...errors import ReplayError
from ...net.rpc import Caller
from ...net.threads import spawn
from ..protocol import Greeting, indices
from ..rows.schema import Schema
from ..storage.contents import DROPPED, LOST, OVERWRITTEN, SAMPLES, STEPS, WRITES
from ..storage.lease_file import boot_id
from ..storage.ledger import Ledger
from .claim_table import ClaimTable
from .leases import Leases
from .sealer import Sealer
from .settings import Settings
from .table import Table

logger = logging.getLogger("torchrl_vllm")
T = TypeVar("T")
_TICK_SECONDS = 0.25
_REST = 40  # While rows come in, sealing rests for so many times as long as it has worked.
_SLOW_BYTES = 32 << 20  # Copying more may take long enough for a client to wonder.


class Core:
    """A call that cannot go ahead yet waits for at most ``wait`` seconds, and then answers ``Retry``.

    Rows are copied outside the lock: reserved cells are the writer's alone, and pinned ones do not change.

    Attributes:
        starved: Until when a trainer counts as waiting for rows.
    """

    def __init__(self, folder: Path, capacity: int, options: dict[str, Any], temporary: bool) -> None:
        self.ledger = Ledger(folder, capacity)
        self.changed = threading.Condition(threading.Lock())
        self.starved = 0.0
        self._closed = threading.Event()
        try:
            self.settings = Settings.of(capacity, options, self.ledger.meta.get("options", {}))
            self._boot = boot_id()
            self.leases, self._sealer = Leases(folder), Sealer(self.ledger, eager=not temporary)
            self.table = Table(self.ledger, self.settings, self._sealer, self.leases.revoke_inherited())
            self.ledger.save(options=self.settings.stored)
            self.keeper = spawn(self._keep_house, name="replay")
        except BaseException:
            self.ledger.close()
            raise

    def _keep_house(self) -> None:
        """Ages the claims, but not by the time for which this node itself stood still. Seals rows."""
        pause, last, writes = 0.0, time.monotonic(), 0
        while not self._closed.wait(pause):
            pause = _TICK_SECONDS
            try:
                with self.locked():
                    now = time.monotonic()
                    if self.table.claims is not None and self.table.claims.expire(
                        min(now - last, 4 * _TICK_SECONDS)
                    ):
                        self.changed.notify_all()
                    last, quiet, writes = now, writes == self.ledger.next_serial, self.ledger.next_serial
                    if self._sealer.eager and self._sealer.behind:
                        self._sealer.step()
                        pause = min(pause, (time.monotonic() - now) * (1 if quiet else _REST))
            except (ConnectionError, ReplayError, MemoryError) as error:
                logger.debug("The replay node will try its housekeeping again: %s", error)

    def flush(self) -> None:
        with self.locked():
            while self._sealer.behind:
                self._sealer.step()
            self.ledger.flush()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self.changed:
            self._check_open()
            yield

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ConnectionError("the node was closed")
        if self.table.claims is not None and self.table.claims.expire():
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

    def hello(self) -> Greeting:
        settings, selector, schema = self.settings, self.table.selector, self.table.schema
        return Greeting(
            id=self.ledger.meta["id"],
            capacity=settings.capacity,
            schema=None if schema is None else schema.to_json(),
            ragged=settings.ragged,
            priority_key=settings.priority_key,
            length_key=settings.length_key,
            group_key=settings.group_key or selector.group_key,
            group_size=settings.group_size,
            version_key=settings.version_key,
            most_draws=selector.most_draws if selector.consuming else None,
            drop_oldest=bool(settings.drop_oldest),
            prioritized=selector.prioritized,
            beta=float(selector.sampler.beta) if selector.prioritized else None,
            splits=selector.splits,
            folder=str(self.ledger.folder),
            boot=self._boot,
        )

    def declare(self, schema: dict[str, Any]) -> Greeting:
        proposed = Schema.from_json(schema)
        with self.locked():
            current = self.table.schema
            if current is None or (
                len(proposed.fields) > len(current.fields) and proposed.begins_with(current)
            ):
                self.table.declare(proposed)
        return self.hello()

    def stats(self) -> dict[str, int]:
        with self.locked():
            table, state = self.table, self.ledger.state[:STEPS].tolist()
            return {
                "length": table.length,
                "stored": table.length,
                "capacity": table.capacity,
                "write_count": state[WRITES],
                "sample_count": state[SAMPLES],
                "dropped_count": state[DROPPED],
                "overwritten_count": state[OVERWRITTEN],
                "lost_count": state[LOST],
                **({"claimed": 0, "held": 0} if table.claims is None else table.claims.counts()),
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
    def claims(self) -> ClaimTable:
        if self.table.claims is None:
            raise ValueError("This node does not consume its rows. Make it with consume_after_n_samples=1.")
        return self.table.claims

    def renew(self, claim: int, expiry: float | None, caller: Caller) -> None:
        with self.locked():
            self.claims.renew(claim, expiry, caller.presence())

    def end_claim(self, claim: int, used: bool) -> bool:
        with self.locked():
            self.changed.notify_all()
            return self.claims.end_claim(claim, used)

    def acknowledge(self, trainer: int, step: int) -> None:
        with self.locked():
            self.claims.acknowledge(trainer, step)
            self.changed.notify_all()

    def check_rewind(self, trainer: int, step: int) -> None:
        with self.locked():
            self.claims.check_rewind(trainer, step)

    def rewind(self, trainer: int, step: int) -> None:
        with self.locked():
            self.claims.acknowledge(trainer, step)
            self.claims.rewind(trainer, step)
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self._closed.set()
            self.changed.notify_all()
            self.ledger.close()
        self.keeper.join(5)


def copying(caller: Caller, size: int, function: Callable[..., T], *arguments: object) -> T:
    return caller.run(function, *arguments) if size > _SLOW_BYTES else function(*arguments)
