"""The ``TensorDictReplayBuffer`` interface over a connection, shared by the node and its clients."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import time
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, Self

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer, TensorDictRoundRobinWriter
from torchrl.data.replay_buffers.replay_buffers.base import ConditionalUpdateResult

from ...errors import ReplayError
from .. import trees
from ..protocol import Query, indices
from ..rows import grouping, layouts, packing
from ..rows.batch import Batch, Path, from_mapping, name_of, take_apart
from ..rows.layouts import Layout
from ..rows.values import NON_TENSORS
from . import advantage
from .access import Drawn, NodeAccess
from .claims import Claim, trainer_id
from .node_client import NodeClient

trees.install()

# For TorchRL's storages and writers. Otherwise each counter has a named semaphore, which outlives a killed actor.
UNSHARED = {"compilable": True}
Order = Literal["random", "oldest"]
_Shape = tuple[Layout, bool, int | None]  # The layout, include_info and balance.
_Built = tuple[Any, dict[Any, torch.Tensor]]  # What the user gets, and the sampler's notes.
_Prepared = tuple[Drawn, _Shape, _Built, Claim | None]


class _RemoteStorage(LazyMemmapStorage):
    """The buffer's mapped files as a TorchRL storage. Reading copies, so a row never changes afterwards."""

    def __init__(self, node: NodeAccess) -> None:
        self._node = node
        super().__init__(1, auto_cleanup=False, **UNSHARED)
        self.initialized = True

    @property
    def max_size(self) -> int:
        return self._node.greeting().capacity if self.initialized else 1

    @max_size.setter
    def max_size(self, _: int) -> None:
        pass

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    def __len__(self) -> int:
        return self._node.stats()["stored"] if self.initialized else 0

    def get(self, index: Any) -> TensorDictBase:
        index = index if isinstance(index, slice) else _positions(index)
        found = self._node.read(index if isinstance(index, slice) else index.reshape(-1))
        if found is None:
            return TensorDict(batch_size=[0])
        data = layouts.assemble(found[0], None, {("index",): torch.from_numpy(found[1])})
        if isinstance(index, slice) or index.ndim == 1:
            return data
        return data.reshape(*index.shape, *data.shape[1:]) if index.ndim else data[0]

    def set(self, cursor: Any, data: Any, **_: Any) -> None:
        slots = self._node.every_index()[cursor] if isinstance(cursor, slice) else _positions(cursor)
        self.patch(slots.reshape(-1), None, data if slots.ndim else LazyStackedTensorDict(data))

    def patch(self, index: np.ndarray, serials: np.ndarray | None, patch: Any) -> np.ndarray:
        """Returns which rows were still there."""
        values = take_apart(patch) if isinstance(patch, TensorDictBase) else from_mapping(patch, len(index))
        if values.rows != len(index):
            raise ValueError(f"There are {values.rows} values for {len(index)} rows.")
        for path, column in values.columns.items():
            if column.has is not None:
                raise ValueError(f"{name_of(path)} is missing in some rows of the patch. Patch those apart.")
        if not len(index) or not values.columns:
            return self._node.generations(index) == serials
        return self._node.patch(index, serials, values)


class BufferInterface(TensorDictReplayBuffer):
    """Transforms given here run in this process."""

    _is_node = False

    def __init__(
        self, connection: NodeAccess, batch_size: int | None, prefetch: int, shard: Any, **options: Any
    ) -> None:
        if prefetch and batch_size is None:
            raise ValueError("prefetch needs a batch_size.")
        if shard is not None and not 0 <= shard[0] < shard[1]:
            raise ValueError(f"shard is (rank, number of ranks), not {shard}.")
        self._connection = connection
        self._shard = shard and (int(shard[0]), int(shard[1]))
        self._depth = prefetch
        self._ahead: collections.deque[Future[_Prepared]] = collections.deque()
        self._prefetcher: ThreadPoolExecutor | None = None
        self._recent: collections.deque[tuple[torch.Tensor, np.ndarray]] = collections.deque(maxlen=64)
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        weakref.finalize(self, _let_go, self._claims)
        self._ran_out = False
        self._half_written: dict[bytes, np.ndarray] = {}
        self._collate = options.pop("collate_fn", None)
        writer = TensorDictRoundRobinWriter(**UNSHARED)
        super().__init__(storage=_RemoteStorage(connection), writer=writer, batch_size=batch_size, **options)
        self.shared = True  # Other processes reach the same rows; collectors need not move anything.

    def share(self, shared: bool = True) -> Self:
        return super().share(False) if not hasattr(self, "_write_lock") else self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._connection.where}, batch_size={self._batch_size})"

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
                self._give_back(draw.result()[0], draw.result()[3])
        for claim in list(self._claims):
            claim.abandon()
        self._connection.close()

    def _drop_prefetched(self) -> None:
        """Before the rows are replaced."""
        concurrent.futures.wait(self._ahead)  # Each has the connection's deadline.
        while self._ahead:
            draw = self._ahead.pop()
            if not draw.cancelled() and draw.exception() is None and (claim := draw.result()[3]):
                claim.close()

    def _give_back(self, drawn: Drawn, claim: Claim | None) -> None:
        if claim is None:
            self._connection.give_back(drawn.slots, drawn.serials)
        else:
            claim.close()

    def stats(self) -> dict[str, int]:
        """Counts of rows, over the nodes that are up. ``docs/replay.md`` lists them."""
        return self._connection.stats()

    def __len__(self) -> int:
        return self.stats()["length"]

    @property
    def write_count(self) -> int:
        return self.stats()["write_count"]

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop all rows. The schema stays."""
        self._drop_prefetched()
        self._connection.empty(keep_write_count=not empty_write_count)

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
            timeout: Seconds to wait while a consuming node is full, or ``samples_per_insert`` holds writers back.
        """
        if not isinstance(tensordicts, TensorDictBase) or not tensordicts.batch_size:
            raise ValueError("extend takes a TensorDict with a batch dimension; add takes a single row.")
        backend, transforms = self._connection, len(self._transform) > 0

        def priority_of(batch: Batch) -> torch.Tensor | None:
            wanted = backend.greeting().prioritized and update_priority is not False
            return self._priority_of(batch) if wanted else None

        # What the node's own transform holds back is to be stored.
        if transforms and self._is_node and advantage.find(self._transform):
            return torch.from_numpy(backend.write(take_apart(tensordicts), priority_of, timeout, {}))
        data = advantage.inverse(self._transform, tensordicts) if transforms else tensordicts
        parts = advantage.unfinished(self._transform) if transforms else None
        batch = take_apart(data) if data is not None and data.batch_size[0] else None
        # Whole groups and parts are two writes. If the second fails, a new try must not repeat the first.
        digest = packing.digest(batch) if batch and parts else b""
        index = self._half_written.pop(digest, np.zeros(0, np.int64))
        if batch and not len(index):
            index = backend.write(batch, priority_of, timeout)
        if parts:
            self._half_written[digest] = index
            more = backend.write(take_apart(parts[0]), priority_of, timeout, parts[1])
            index = np.concatenate([self._half_written.pop(digest, index), more])
        return torch.from_numpy(index)

    def add(self, data: TensorDictBase) -> int:
        """Insert one row. A row with text in it counts as a lazy stack of one, so its lengths may vary."""
        has_text = any(isinstance(value, NON_TENSORS) for value in data.values(True))
        index = self.extend(LazyStackedTensorDict(data) if has_text else data.unsqueeze(0))
        return int(index[0]) if len(index) else -1

    def _priority_of(self, batch: Batch) -> torch.Tensor | None:
        """A row without one gets the highest of its batch."""
        key = self._connection.greeting().priority_key
        column = batch.columns.get(key)
        if (whole := batch.columns.get(())) and whole.items()[0].get(key, None) is not None:
            column = whole._replace(values=[trajectory.get(key) for trajectory in whole.items()])
        if column is None:
            return None
        given = column.reduce(np.maximum)
        priority = np.full(batch.rows, given.max())
        priority[slice(None) if column.has is None else column.has] = given
        return _checked(torch.from_numpy(priority))

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set priorities. For the indices of a recent sample, rows that were replaced since are skipped."""
        slots = torch.as_tensor(index).reshape(-1).cpu()
        recent = (
            serials for drawn, serials in reversed(self._recent) if drawn.data_ptr() == slots.data_ptr()
        )
        serials = next((serials for serials in recent if len(serials) == len(slots)), None)
        values = _checked(torch.as_tensor(priority))
        if values.numel() not in (1, len(slots)):
            raise ValueError(f"There are {values.numel()} priorities for {len(slots)} indices.")
        self._connection.update_priority(indices(slots), serials, values.reshape(-1).expand(len(slots)))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set priorities from a sample's ``priority_key``. Rows that were replaced since are skipped."""
        data = data if data.batch_size else data.unsqueeze(0)
        if (
            self._connection.greet().prioritized
            and (priority := self._priority_of(take_apart(data))) is not None
        ):
            slots, serials = (data.get(key, None) for key in ("index", "index_generation"))
            self._connection.update_priority(
                indices(slots.cpu().reshape(len(data), -1)[:, 0]),
                None if serials is None else indices(serials.cpu().reshape(len(data), -1)[:, 0]),
                priority,
            )

    def generations_of(self, index: Any) -> torch.Tensor:
        """What a sample's ``index_generation`` would be for these indices now; -1 for an empty slot."""
        return torch.from_numpy(self._connection.generations(indices(index)))

    def update_if_present(
        self, *, index: torch.Tensor, generation: torch.Tensor, patch: Mapping[Any, Any] | TensorDictBase
    ) -> ConditionalUpdateResult:
        """Write fields that came late, a reward for instance, to the rows that have not been replaced.

        Args:
            index: A sample's ``index``.
            generation: Its ``index_generation``.
            patch: For each key, a value for each row. Some write must have had the key, if only as a placeholder.
        """
        updated = self._storage.patch(indices(index), indices(generation), patch)
        return ConditionalUpdateResult(updated=torch.from_numpy(updated), batch_size=[len(updated)])

    def __setitem__(self, index: Any, value: Any) -> None:
        if _is_key(index):
            self._storage.patch(self._connection.every_index(), None, {index: value})
        else:
            self._storage.set(index, self._transform.inv(value) if len(self._transform) else value)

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
        layout: Layout = None,
        order: Order = "random",
        max_tokens: int | None = None,
        groups: int | None = None,
        balance: int | None = None,
    ) -> Any:
        """Draw a batch, with ``index`` and ``index_generation``. It is a copy, and never changes afterwards.

        Args:
            batch_size: By default, the buffer's.
            return_info: Also return the sampler's notes as a dict.
            include_info: With False, leave those notes out of the batch.
            wait: Wait until there is a full batch to draw from. A ``timeout`` implies it.
            timeout: Seconds to wait for rows, or for the node, before a TimeoutError. By default, the buffer's.
            min_version: Draw only rows whose weight version is at least this.
            layout: Ragged keys as ``"jagged"`` nested tensors, or ``"padded"`` with zeros and with their lengths
                under ``"lengths"``. By default, ragged rows make a lazy stack.
            order: With ``"oldest"``, the rows that were written first.
            max_tokens: Draw rows only while their lengths add up to at most this. ``batch_size`` is then optional.
            groups: Draw so many groups, on a node with a ``group_key``. ``batch_size`` is then optional.
            balance: Return a list of so many batches, of nearly equal numbers of rows and of tokens.
        """
        query = self._query(
            batch_size, bool(wait) or timeout is not None, min_version, layout, order, max_tokens, groups
        )
        shape = layout, include_info is not False, balance
        # Batches drawn ahead know nothing of a later call's size or bound.
        ahead = self._depth and query._replace(patient=True) == Query(
            self._batch_size, True, shard=self._shard
        )
        result = None
        if ahead:
            began = time.monotonic()
            result = self._prefetched()
            timeout = timeout and max(0.0, timeout - (time.monotonic() - began))
        drawn, built_as, batch, claim = result or self._draw(query, timeout, shape)
        try:
            data, info = batch if built_as == shape else self._build(drawn, *shape)
        except Exception:
            self._give_back(drawn, claim)
            raise
        if claim is not None:
            with contextlib.closing(claim):
                claim.acknowledge()
        self._ran_out = drawn.ran_out
        if ahead:
            self._prefetcher = self._prefetcher or ThreadPoolExecutor(1, "torchrl-vllm-prefetch")
            while len(self._ahead) < self._depth:
                # They take a whole batch or none, and never wait: how long to wait is for each call to say.
                self._ahead.append(
                    self._prefetcher.submit(self._draw, query._replace(patient=True), 0.0, shape, True)
                )
        return (data, info) if return_info else data

    @contextlib.contextmanager
    def take(
        self,
        batch_size: int | None = None,
        *,
        timeout: float | None = None,
        min_version: int | None = None,
        layout: Layout = None,
        order: Order = "random",
        max_tokens: int | None = None,
        groups: int | None = None,
        balance: int | None = None,
        expiry: float | None = None,
        step: int | None = None,
        trainer: str = "trainer",
    ) -> Iterator[Any]:
        """Wait for a batch on a consuming node, and hold it for a ``with`` block. Leaving the block consumes it.

        The rows come back at once after an exception, and within 30 s if this process dies. Other arguments are
        those of :meth:`sample`.

        Args:
            expiry: Seconds after which the rows come back although the block still runs. Leaving it then raises.
            step: Keep the rows on the node until :meth:`acknowledge` or :meth:`rewind` names this step or a later one.
            trainer: Tells apart the steps of trainers that checkpoint on their own.

        Example:
            >>> with buffer.take(64, timeout=60, layout="jagged") as batch:
            ...     learn(batch)
        """
        query = self._query(batch_size, True, min_version, layout, order, max_tokens, groups)
        if expiry is not None and expiry <= 0:
            raise ValueError(f"expiry is a positive number of seconds, not {expiry!r}.")
        claim = self._new_claim(0 if step is None else trainer_id(trainer), int(step or 0), expiry)
        try:
            drawn = self._connection.draw(query, timeout, claim)
            claim.begin()
            yield self._build(drawn, layout, True, balance)[0]
            claim.acknowledge()
        finally:
            claim.close()

    def _new_claim(self, trainer: int = 0, step: int = 0, expiry: float | None = None) -> Claim:
        claim = Claim(
            trainer, step, expiry, may_owe=not trainer and not isinstance(self._connection, NodeClient)
        )
        self._claims.add(claim)
        return claim

    def acknowledge(self, step: int, *, trainer: str = "trainer") -> None:
        """Consume the rows that were taken for steps up to this one. Call it once that step's checkpoint is saved."""
        self._connection.acknowledge(trainer_id(trainer), int(step))

    def rewind(self, step: int, *, trainer: str = "trainer", force: bool = False) -> None:
        """Acknowledge ``step``, and give back all rows taken for later ones. Call it on resuming from a checkpoint.

        Args:
            force: Go on although the rows of a later step were acknowledged, and so cannot come again.
        """
        self._connection.rewind(trainer_id(trainer), int(step), force)

    def _query(
        self,
        batch_size: int | None,
        patient: bool,
        min_version: int | None,
        layout: Layout,
        order: Order,
        max_tokens: int | None,
        groups: int | None,
    ) -> Query:
        other_limit = max_tokens is not None or groups is not None
        count = self._batch_size if batch_size is None and not other_limit else batch_size
        if (count is None and not other_limit) or (count is not None and count < 1):
            raise RuntimeError("batch_size must be a positive number, given here or to the constructor.")
        if layout not in (None, "jagged", "padded"):
            raise ValueError(f'layout is "jagged" or "padded", not {layout!r}.')
        if order not in ("random", "oldest"):
            raise ValueError(f'order is "random" or "oldest", not {order!r}.')
        if any(limit is not None and limit < 1 for limit in (max_tokens, groups)):
            raise ValueError("max_tokens and groups must be positive.")
        rows, version, *limits = (
            None if n is None else int(n) for n in (count, min_version, max_tokens, groups)
        )
        return Query(rows, patient, version, self._shard, order == "oldest", *limits)

    def _prefetched(self) -> _Prepared | None:
        """That there were no rows, or no node, a while ago says nothing about now."""
        while self._ahead:
            try:
                return self._ahead.popleft().result()
            except (TimeoutError, ReplayError):
                self._ahead = collections.deque(draw for draw in self._ahead if not draw.cancel())
        return None

    def _draw(self, query: Query, timeout: float | None, shape: _Shape, ahead: bool = False) -> _Prepared:
        """Rows that may have to go back are only claimed: a consuming node gives a drawn row's place to the next."""
        backend, claim, drawn = self._connection, None, None
        if (ahead or not isinstance(backend, NodeClient)) and backend.greeting(timeout).most_draws:
            claim = self._new_claim()
        try:
            drawn = backend.draw(query, timeout, claim)
            return drawn, shape, self._build(drawn, *shape), claim
        except BaseException:
            if claim is not None:
                claim.close()
            elif drawn is not None:
                backend.give_back(drawn.slots, drawn.serials)
            raise

    def _build(self, drawn: Drawn, layout: Layout, include_info: bool, balance: int | None) -> _Built:
        batch = drawn.batch
        notes: dict[Path, torch.Tensor] = {
            ("index",): torch.from_numpy(drawn.slots),
            ("index_generation",): torch.from_numpy(drawn.serials),
        }
        self._recent.append((notes["index",], drawn.serials))
        notes |= drawn.notes
        info = {path[0] if len(path) == 1 else path: value for path, value in notes.items()}
        extras = {path: value for path, value in notes.items() if include_info and len(value) == batch.rows}
        if balance is None:
            return self._finish(layouts.assemble(batch, layout, extras)), info
        key = self._connection.greeting().length_key
        parts = [
            layouts.assemble(batch.take(rows), layout, {path: value[rows] for path, value in extras.items()})
            for rows in grouping.balanced(batch.tokens(key), balance)
        ]
        return [self._finish(part) for part in parts], info

    def _finish(self, data: TensorDictBase) -> Any:
        data = self._collate(data) if self._collate else data
        data = self._transform(data) if len(self._transform) else data
        return data.pin_memory() if self._pin_memory else data

    def __getitem__(self, index: Any) -> Any:
        if _is_key(index):
            return self[:][index]
        if isinstance(index, tuple):
            return self[index[0]] if len(index) == 1 else self[:][index]
        return self._finish(self._storage.get(index))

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
        deadline = time.monotonic() + (self._connection.timeout if timeout is None else timeout)
        while self._connection.stats(timeout)["length"] < (min_items or self._batch_size or 1):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True


def _let_go(claims: weakref.WeakSet[Claim]) -> None:
    """Of what a buffer that was never closed has prefetched."""
    for claim in list(claims):
        claim.let_go()


def _positions(index: Any) -> np.ndarray:
    given = np.asarray(index)
    return np.flatnonzero(given) if given.dtype == bool else given.astype(np.int64)


def _is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(index) and isinstance(index[0], str))


def _checked(priority: torch.Tensor) -> torch.Tensor:
    priority = priority.detach().float().cpu()
    if not (priority.isfinite() & (priority >= 0)).all():
        raise ValueError("Priorities must be finite and not negative.")
    return priority
