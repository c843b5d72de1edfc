"""The ``TensorDictReplayBuffer`` interface over a connection, shared by the node and its clients."""

from __future__ import annotations

import collections
import concurrent.futures
import time
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer, TensorDictRoundRobinWriter
from torchrl.data.replay_buffers.replay_buffers.base import ConditionalUpdateResult

from ..errors import ReplayError
from . import packing, trees
from .connection import Connection
from .schema import Leaves
from .values import NON_TENSORS
from .view import UNSHARED, as_path

trees.install()

Drawn = tuple[TensorDictBase, dict[Any, torch.Tensor], bool]
"""A batch, the sampler's notes, and whether the sampler has run out."""


class _Rows(LazyMemmapStorage):
    """The buffer's mapped files as a TorchRL storage. Reading copies, so a row never changes afterwards."""

    def __init__(self, front: Front) -> None:
        self._front = weakref.proxy(front)
        super().__init__(1, auto_cleanup=False, **UNSHARED)
        self.initialized = True

    @property
    def max_size(self) -> int:
        return self._front._connection.greeting()["capacity"] if self.initialized else 1

    @max_size.setter
    def max_size(self, _: int) -> None:
        pass

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    def __len__(self) -> int:
        return self._front.stats()["stored"] if self.initialized else 0

    def get(self, index: Any) -> Any:
        return self._front._read(index)

    def set(self, cursor: Any, data: Any, **_: Any) -> None:
        self._front._overwrite(cursor, data)


class Front(TensorDictReplayBuffer):
    """Transforms given here run in this process."""

    def __init__(
        self, connection: Connection, batch_size: int | None, prefetch: int, shard: Any, **options: Any
    ) -> None:
        if prefetch and batch_size is None:
            raise ValueError("prefetch needs a batch_size.")
        if shard is not None and not 0 <= shard[0] < shard[1]:
            raise ValueError(f"shard is (rank, number of ranks), not {shard}.")
        self._connection, self._shard, self._depth = connection, shard, prefetch
        self._ahead: collections.deque[Future[Drawn]] = collections.deque()
        self._prefetcher: ThreadPoolExecutor | None = None
        self._recent: collections.deque[tuple[torch.Tensor, str]] = collections.deque(maxlen=64)
        self._ran_out = False
        self._collate = options.pop("collate_fn", None)
        writer = TensorDictRoundRobinWriter(**UNSHARED)
        super().__init__(storage=_Rows(self), writer=writer, batch_size=batch_size, **options)
        self.shared = True  # Other processes reach the same rows; collectors need not move anything.

    def share(self, shared: bool = True) -> Self:
        return super().share(False) if not hasattr(self, "_write_lock") else self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._connection.transport.where}, batch_size={self._batch_size})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the connections. The node and its rows stay."""
        if self._prefetcher is not None:
            self._prefetcher.shutdown(cancel_futures=True)
            self._prefetcher = None
        while self._ahead:
            draw = self._ahead.pop()
            if not draw.cancelled() and draw.exception() is None:
                info = draw.result()[1]
                self._connection.give_back(
                    *(packing.as_text(info[key].numpy()) for key in ("index", "index_generation"))
                )
        self._connection.close()

    def _drop_prefetched(self) -> None:
        """Before the rows are replaced."""
        concurrent.futures.wait(self._ahead)  # Each has the connection's deadline.
        self._ahead.clear()

    def stats(self) -> dict[str, int]:
        """``length``, ``stored`` (consumed rows included), ``capacity``, ``write_count``, ``sample_count``."""
        return self._connection.call("stats")

    def __len__(self) -> int:
        return self.stats()["length"]

    @property
    def write_count(self) -> int:
        return self.stats()["write_count"]

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop all rows. The schema stays."""
        self._drop_prefetched()
        self._connection.call("empty", keep_write_count=not empty_write_count)

    # Writing

    def extend(
        self,
        tensordicts: TensorDictBase,
        *,
        update_priority: bool | None = None,
        timeout: float | None = None,
    ) -> torch.Tensor:
        """Insert a batch, whole or not at all, and return its indices.

        After a ``ReplayError``, extending with the same rows again inserts them at most once.

        Args:
            tensordicts: The rows, along the first dimension.
            update_priority: Whether to take priorities from the rows' ``priority_key``.
            timeout: Seconds to wait while ``samples_per_insert`` holds writers back.
        """
        if not isinstance(tensordicts, TensorDictBase) or not tensordicts.batch_size:
            raise ValueError("extend takes a TensorDict with a batch dimension; add takes a single row.")
        data = self._transform.inv(tensordicts) if len(self._transform) else tensordicts
        if data is None or not data.batch_size[0]:
            return torch.zeros(0, dtype=torch.long)

        def priority() -> torch.Tensor | None:
            wanted = self._connection.node["prioritized"] and update_priority is not False
            return self._priority_of(data) if wanted else None

        reply = self._connection.write(Leaves(data), priority, timeout)
        return torch.from_numpy(packing.indices(reply["slots"]))

    def add(self, data: TensorDictBase) -> int:
        """Insert one row. A row with text in it counts as a lazy stack of one, so its lengths may vary."""
        has_text = any(isinstance(value, NON_TENSORS) for value in data.values(True))
        index = self.extend(LazyStackedTensorDict(data) if has_text else data.unsqueeze(0))
        return int(index[0]) if len(index) else -1

    def _priority_of(self, data: TensorDictBase) -> torch.Tensor | None:
        key = tuple(self._connection.node["priority_key"])
        if isinstance(data, LazyStackedTensorDict):
            rows = [row.get(key, None) for row in data.unbind(0)]
            return None if rows[0] is None else _checked(torch.stack([row.max() for row in rows]))
        value = data.get(key, None)
        return None if value is None else _checked(value.reshape(len(data), -1).amax(1))

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set priorities. For the indices of a recent sample, rows that were replaced since are skipped."""
        slots = torch.as_tensor(index).reshape(-1).cpu()
        recent = (
            serials for drawn, serials in reversed(self._recent) if drawn.data_ptr() == slots.data_ptr()
        )
        serials = next((serials for serials in recent if len(packing.indices(serials)) == len(slots)), None)
        values = _checked(torch.as_tensor(priority))
        if values.numel() not in (1, len(slots)):
            raise ValueError(f"There are {values.numel()} priorities for {len(slots)} indices.")
        self._connection.call(
            "update_priority",
            slots=slots.tolist(),
            serials=serials,
            priority=values.reshape(-1).expand(len(slots)),
        )

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set priorities from a sample's ``priority_key``. Rows that were replaced since are skipped."""
        data = data if data.batch_size else data.unsqueeze(0)
        connection = self._connection
        if connection.greet()["prioritized"] and (priority := self._priority_of(data)) is not None:
            slots, serials = (data.get(key, None) for key in ("index", "index_generation"))
            connection.call(
                "update_priority",
                slots=slots.reshape(len(data), -1)[:, 0].tolist(),
                serials=None if serials is None else serials.reshape(len(data), -1)[:, 0].tolist(),
                priority=priority,
            )

    def generations_of(self, index: Any) -> torch.Tensor:
        """What a sample's ``index_generation`` would be for these indices now; -1 for an empty slot."""
        return torch.tensor(self._connection.call("generations", slots=packing.indices(index).tolist()))

    def update_if_present(
        self, *, index: torch.Tensor, generation: torch.Tensor, patch: Mapping[Any, Any] | TensorDictBase
    ) -> ConditionalUpdateResult:
        """Write fields that came late, a reward for instance, to the rows that have not been replaced.

        Args:
            index: A sample's ``index``.
            generation: Its ``index_generation``.
            patch: For each key, a value for each row. The key must be in the buffer: write a placeholder first.
        """
        updated = self._patch(packing.indices(index).tolist(), packing.indices(generation).tolist(), patch)
        return ConditionalUpdateResult(
            updated=torch.tensor(updated, dtype=torch.bool), batch_size=[len(updated)]
        )

    def _patch(self, slots: list[int], serials: list[int] | None, patch: Any) -> list[bool]:
        connection = self._connection
        if connection.schema is None:
            connection.greet()
        if isinstance(patch, TensorDictBase):
            leaves = Leaves(patch)
            given = {path: leaves.rows(path) for path in leaves.values}
        else:
            given = {as_path(key): list(value) for key, value in patch.items()}
        fields = packing.encode_patch(connection.schema, given, len(slots))
        return connection.call("patch", slots=slots, serials=serials, fields=fields)

    def _overwrite(self, index: Any, data: TensorDictBase) -> None:
        slots = np.arange(len(self._storage))[index if isinstance(index, slice) else np.asarray(index)]
        self._patch(
            packing.indices(slots).tolist(), None, data if np.ndim(slots) else LazyStackedTensorDict(data)
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        if _is_key(index):
            self._patch(list(range(len(self._storage))), None, {index: value})
        else:
            self._overwrite(index, self._transform.inv(value) if len(self._transform) else value)

    # Reading

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        min_version: int | None = None,
    ) -> Any:
        """Draw a batch, with ``index`` and ``index_generation``. It is a copy, and never changes afterwards.

        Args:
            batch_size: By default, the buffer's.
            return_info: Also return the sampler's notes as a dict.
            include_info: With False, leave those notes out of the batch.
            wait: Wait until there are ``batch_size`` rows to draw from. A ``timeout`` implies it.
            timeout: Seconds to wait for rows, or for the node, before a TimeoutError. By default, the buffer's.
            min_version: Draw only rows whose weight version is at least this.
        """
        count = self._batch_size if batch_size is None else batch_size
        if count is None or count < 1:
            raise RuntimeError("batch_size must be a positive number, given here or to the constructor.")
        notes, patient = include_info is not False, wait or timeout is not None
        # Batches drawn ahead know nothing of a later call's size or bound.
        ahead = self._depth and count == self._batch_size and min_version is None
        drawn = None
        if ahead:
            began = time.monotonic()
            drawn = self._prefetched()
            timeout = timeout and max(0.0, timeout - (time.monotonic() - began))
        data, info, self._ran_out = drawn or self._draw(int(count), patient, timeout, min_version, notes)
        if ahead:
            self._prefetcher = self._prefetcher or ThreadPoolExecutor(1, "torchrl-vllm-prefetch")
            while len(self._ahead) < self._depth:
                # They take a whole batch or none, and never wait: how long to wait is for each call to say.
                self._ahead.append(self._prefetcher.submit(self._draw, int(count), True, 0.0, None, notes))
        return (data, info) if return_info else data

    def _prefetched(self) -> Drawn | None:
        """That there were no rows, or no node, a while ago says nothing about now."""
        while self._ahead:
            try:
                return self._ahead.popleft().result()
            except (TimeoutError, ReplayError):
                self._ahead = collections.deque(draw for draw in self._ahead if not draw.cancel())
        return None

    def _draw(
        self, count: int, patient: bool, timeout: float | None, min_version: int | None, include_info: bool
    ) -> Drawn:
        packed, schema, reply = self._connection.fetch(
            "sample", timeout, count=count, patient=patient, min_version=min_version, shard=self._shard
        )
        assert schema is not None
        info: dict[Any, torch.Tensor] = {
            "index": torch.from_numpy(packing.indices(reply["slots"])),
            "index_generation": torch.from_numpy(packing.indices(reply["serials"])),
        }
        self._recent.append((info["index"], reply["serials"]))
        data = packing.unpack(
            packed, schema, info if include_info and packed.rows == len(info["index"]) else {}
        )
        for key, value in reply["info"]:
            info[key if isinstance(key, str) else tuple(key)] = value
            if include_info and len(value) == len(data):
                missing = max(0, data.ndim - value.ndim)
                data.set(
                    as_path(key), value[(..., *[None] * missing)].expand(data.shape) if missing else value
                )
        return self._finish(data), info, reply["ran_out"]

    def _finish(self, data: TensorDictBase) -> Any:
        data = self._collate(data) if self._collate else data
        data = self._transform(data) if len(self._transform) else data
        return data.pin_memory() if self._pin_memory else data

    def _read(self, index: Any) -> TensorDictBase:
        if isinstance(index, slice):
            wanted: Any = {
                "slice": [None if n is None else int(n) for n in (index.start, index.stop, index.step)]
            }
        else:
            index = np.asarray(index)
            wanted = (np.flatnonzero(index) if index.dtype == bool else index.reshape(-1)).tolist()
        packed, schema, reply = self._connection.fetch("read", None, index=wanted)
        if schema is None or not reply["slots"]:
            return TensorDict(batch_size=[0])
        data = packing.unpack(packed, schema, {"index": torch.from_numpy(packing.indices(reply["slots"]))})
        if isinstance(index, slice) or index.ndim == 1:
            return data
        return data.reshape(*index.shape, *data.shape[1:]) if index.ndim else data[0]

    def __getitem__(self, index: Any) -> Any:
        if _is_key(index):
            return self[:][index]
        if isinstance(index, tuple):
            return self[index[0]] if len(index) == 1 else self[:][index]
        return self._finish(self._read(index))

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Batches until the sampler runs out, which a sampler with replacement never does."""
        if self._batch_size is None:
            raise RuntimeError("Iterating needs a batch_size, given to the constructor.")
        self._ran_out = False
        while not self._ran_out:
            yield self.sample()

    def can_sample(self, batch_size: int | None = None) -> bool:
        return len(self) > 0

    def wait_until_sampleable(self, min_items: int | None = None, timeout: float | None = None) -> bool:
        """Wait for ``min_items`` rows. Returns False if ``timeout`` passes first."""
        return self._connection.wait_for_rows(min_items or self._batch_size or 1, timeout)


def _is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(index) and isinstance(index[0], str))


def _checked(priority: torch.Tensor) -> torch.Tensor:
    priority = priority.detach().float().cpu()
    if not (priority.isfinite() & (priority >= 0)).all():
        raise ValueError("Priorities must be finite and not negative.")
    return priority
