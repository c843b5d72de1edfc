"""Several nodes as one buffer. They know nothing of each other: this client does the spreading."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import torch

from ...errors import ReplayError
from ...net.threads import background
from ..protocol import Query, Reply
from ..rows import grouping, packing
from ..rows.batch import Batch, as_path, concatenate
from ..rows.schema import Schema
from . import shares
from .backend import Drawn, NoRowsError, PriorityOf
from .caller import GRACE_SECONDS, NoAnswerError
from .claims import Claim
from .connection import Connection

logger = logging.getLogger("torchrl_vllm")
T = TypeVar("T")
NODE_SHIFT = 40
"""An index is its node's position in the list, shifted left by so many bits, plus its slot there."""
_PIECE_BYTES = 1 << 20  # A smaller write is not split, and so stays whole or absent.
_WEIGHTS = {("priority_weight",), ("_weight",)}
_SHARED_SETTINGS = ("prioritized", "priority_key", "group_key", "length_key", "splits")


class Spread:
    """A ``Backend``. A node is down while it refuses connections, or has left a question unanswered."""

    def __init__(self, nodes: list[Connection], timeout: float) -> None:
        self.nodes, self.timeout = nodes, timeout
        self._turns = itertools.count(secrets.randbelow(len(nodes)))
        self._silent: dict[int, Future[Any]] = {}
        self._down: set[int] = set()
        self._in_doubt: dict[bytes, tuple[dict[int, np.ndarray], np.ndarray]] = {}

    @property
    def where(self) -> str:
        return ", ".join(node.where for node in self.nodes)

    # Who is there

    def _poll(self, method: str, **arguments: Any) -> dict[int, Any]:
        """The answers of the nodes that are up. One that is frozen costs a short wait, once."""

        def ask(node: Connection) -> Any:
            try:
                answer = node.transport.call(method, self.timeout, **arguments)
            except ConnectionError:  # Perhaps only a connection to its last run.
                answer = node.transport.call(method, self.timeout, **arguments)
            with node.within(0):
                node.greeting()
            return answer

        asked = {
            number: background(ask, node)
            for number, node in enumerate(self.nodes)
            if number not in self._silent or self._silent[number].done()
        }
        concurrent.futures.wait(asked.values(), GRACE_SECONDS)
        answers = {}
        for number, future in asked.items():
            if not future.done():
                self._silent[number] = future
            elif isinstance(error := future.exception(), PermissionError):
                raise ReplayError(str(error))
            elif not isinstance(error, ConnectionError | NoAnswerError):
                answers[number] = future.result()
        down = set(range(len(self.nodes))) - answers.keys()
        for number in down - self._down:
            logger.warning("The replay node at %s is down. The others go on.", self.nodes[number].where)
        self._down = down
        self._check_alike([self.nodes[number] for number in answers])
        return answers

    def _check_alike(self, nodes: list[Connection]) -> None:
        for one, other in itertools.pairwise(nodes):
            for name in _SHARED_SETTINGS:
                if one.node[name] != other.node[name]:
                    raise ReplayError(
                        f"The nodes at {one.where} and {other.where} differ in {name}. Start all with the same options."
                    )

    def _ask_all(self, method: str, timeout: float | None = None, **arguments: Any) -> dict[int, Any]:
        """Waits until at least one node is up."""
        seconds = self.timeout if timeout is None else timeout
        deadline = time.monotonic() + seconds
        while not (answers := self._poll(method, **arguments)):
            if time.monotonic() > deadline:
                kind = ReplayError if timeout is None else NoAnswerError
                raise kind(f"None of the replay nodes at {self.where} answered within {seconds:g} s.")
            time.sleep(0.05)
        return answers

    def _up(self, timeout: float | None = None) -> list[int]:
        return list(self._ask_all("stats", timeout))

    def greeting(self) -> Reply:
        known = [node.node for node in self.nodes if node.node] or [self.greet()]
        return {**known[0], "capacity": sum(node["capacity"] for node in known)}

    def greet(self) -> Reply:
        self.nodes[self._up()[0]].greet()
        return self.greeting()

    def stats(self, timeout: float | None = None) -> dict[str, int]:
        answers = list(self._ask_all("stats", timeout).values())
        totals = {key: sum(answer[key] for answer in answers) for key in answers[0]}
        return {**totals, "nodes": len(self.nodes), "nodes_up": len(answers)}

    # Writing

    def write(
        self,
        batch: Batch,
        priority_of: PriorityOf,
        timeout: float | None,
        unfinished: dict[str, Any] | None = None,
    ) -> np.ndarray:
        """A piece that may have reached a node is only ever sent to that node again."""
        pending = self._in_doubt.pop(_digest(batch), None) if self._in_doubt else None
        pieces, index = pending or (self._route(batch, timeout, unfinished), np.full(batch.rows, -1))

        def send(number: int) -> np.ndarray:
            rows = pieces[number]
            piece = batch if len(rows) == batch.rows else batch.take(rows)
            return _named(number, self.nodes[number].write(piece, priority_of, timeout, unfinished))

        sent, others = _together({number: functools.partial(send, number) for number in pieces}), []
        for number, future in sent.items():
            if future.exception() is None:
                rows, slots = pieces.pop(number), future.result()
                if len(slots) == len(rows):
                    index[rows] = slots
                else:  # A transform held rows back, or let earlier ones go.
                    index[rows] = -2
                    others.append(slots)
        if pieces:
            self._in_doubt[_digest(batch)] = pieces, index
            sent[next(iter(pieces))].result()
        return np.concatenate([index[index != -2], *others])

    def _route(
        self, batch: Batch, timeout: float | None, unfinished: dict[str, Any] | None
    ) -> dict[int, np.ndarray]:
        up = self._up(timeout)
        key = self.nodes[up[0]].node["group_key"] or (unfinished and unfinished["prompt_key"])
        if key:
            ids = grouping.group_ids(grouping.required(batch.columns.get(as_path(key)), as_path(key)))
            homes = ids % len(self.nodes)
            homes = np.where(np.isin(homes, up), homes, np.array(up)[ids // len(self.nodes) % len(up)])
            pieces = {number: np.flatnonzero(homes == number) for number in np.unique(homes).tolist()}
        else:
            sizes, first = _row_bytes(batch).cumsum(), next(self._turns)
            count = (
                max(1, min(len(up), int(sizes[-1]) // _PIECE_BYTES))
                if self.nodes[up[0]].node["splits"]
                else 1
            )
            edges = sizes.searchsorted(sizes[-1] * np.arange(1, count) / count, "right")
            parts = [rows for rows in np.split(np.arange(batch.rows), edges) if len(rows)]
            pieces = {up[(first + turn) % len(up)]: rows for turn, rows in enumerate(parts)}
        # No node gets a piece of a batch that is refused, and a node that is still empty gets the others' schema.
        founded = next((number for number in up if self.nodes[number].schema), None)
        if unfinished is None and (
            len(pieces) > 1 or not all(self.nodes[number].schema for number in pieces)
        ):
            first = next(iter(pieces)) if founded is None else founded
            self.nodes[first].prepare(batch)
            for number in up:
                if self.nodes[number].schema is None and (schema := self.nodes[first].schema):
                    self.nodes[number].declare(schema)
        return pieces

    def _by_node(self, index: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each node's number, the positions of its rows, and their slots."""
        numbers = index >> NODE_SHIFT
        if numbers.max(initial=0) >= len(self.nodes):
            raise IndexError(f"Index {index.max()} names none of these {len(self.nodes)} nodes.")
        for number in np.unique(numbers[numbers >= 0]).tolist():
            rows = np.flatnonzero(numbers == number)
            yield number, rows, index[rows] - (number << NODE_SHIFT)

    def patch(self, index: np.ndarray, serials: np.ndarray | None, values: Batch) -> np.ndarray:
        """Waits for a node that is down, since a late reward is not to be lost."""
        updated = np.zeros(len(index), bool)

        def send(number: int, rows: np.ndarray, slots: np.ndarray) -> None:
            updated[rows] = self.nodes[number].patch(
                slots, None if serials is None else serials[rows], values.take(rows)
            )

        _results({part[0]: functools.partial(send, *part) for part in self._by_node(index)})
        return updated

    def update_priority(self, index: np.ndarray, serials: np.ndarray | None, priority: torch.Tensor) -> None:
        up = self._up()
        for number, rows, slots in self._by_node(index):
            with contextlib.suppress(NoAnswerError), self.nodes[number].within(0):
                if number in up:
                    self.nodes[number].update_priority(
                        slots, None if serials is None else serials[rows], priority[rows]
                    )

    def generations(self, index: np.ndarray) -> np.ndarray:
        serials = np.full(len(index), -1)
        for number, rows, slots in self._by_node(index):
            serials[rows] = self.nodes[number].generations(slots)
        return serials

    def acknowledge(self, trainer: int, step: int, rewind: bool) -> None:
        """A later acknowledgement covers what a node has missed, but a rewind needs every node."""
        if not rewind:
            self._ask_all("acknowledge", trainer=trainer, step=step, rewind=False)
            return
        _results(
            {n: functools.partial(node.acknowledge, trainer, step, True) for n, node in enumerate(self.nodes)}
        )

    def empty(self, keep_write_count: bool) -> None:
        _results({n: functools.partial(node.empty, keep_write_count) for n, node in enumerate(self.nodes)})

    # Reading

    def draw(self, query: Query, timeout: float | None, claim: Claim | None = None) -> Drawn:
        seconds, pause, starving = self.timeout if timeout is None else timeout, 0.002, False
        deadline = time.monotonic() + seconds
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        while True:
            query = query._replace(seed=secrets.randbits(62))  # So that a node draws what it has offered.
            left = None if timeout is None else max(0.0, deadline - time.monotonic())
            offers = self._ask_all("offer", left, query=list(query), starving=starving)
            divided = shares.divide(query, offers, self.greeting()["splits"], rng)
            if divided is not None and (drawn := self._collect(divided, offers, claim)):
                return drawn
            if (
                divided is None
                and not query.patient
                and not any(offer.get("limited") for offer in offers.values())
            ):
                raise NoRowsError
            if time.monotonic() > deadline + (divided is not None) * self.timeout:
                raise TimeoutError(f"Could not sample within {seconds:g} s: too few rows qualify.")
            time.sleep(pause * rng.random())
            pause, starving = min(2 * pause, 0.1), query.patient

    def _collect(self, divided: shares.Shares, offers: dict[int, Reply], claim: Claim | None) -> Drawn | None:
        """None, with nothing taken, if a node has gone or another client was quicker."""
        calls = {
            n: functools.partial(self.nodes[n].draw, query, 0.0, claim)
            for n, query in divided.queries.items()
        }
        futures = _together(calls)
        parts = {number: future.result() for number, future in futures.items() if future.exception() is None}
        if len(parts) < len(futures):
            if claim is not None:
                claim.give_back()
            for number, part in parts.items() if claim is None else ():
                self.nodes[number].give_back(part.slots, part.serials)
            for future in futures.values():
                with contextlib.suppress(TimeoutError, NoRowsError):
                    future.result()
            return None
        for number, part in parts.items():
            for key in part.notes.keys() & _WEIGHTS:  # Each node has weighed against its own least priority.
                least = min(offer["least"] for offer in offers.values() if offer["waiting"])
                part.notes[key] = (
                    part.notes[key] * (least / offers[number]["least"]) ** self.greeting()["beta"]
                )
        batch = concatenate([part.batch for part in parts.values()])
        index = np.concatenate([_named(number, part.slots) for number, part in parts.items()])
        serials = np.concatenate([part.serials for part in parts.values()])
        if divided.order is not None and len(parts) > 1 and len(divided.order) == batch.rows:
            batch, index, serials = batch.take(divided.order), index[divided.order], serials[divided.order]
        notes = {
            key: torch.cat([part.notes[key] for part in parts.values()])
            for key in next(iter(parts.values())).notes
        }
        ran_out = all(parts[n].ran_out if n in parts else not offer["waiting"] for n, offer in offers.items())
        return Drawn(batch, index, serials, notes, ran_out)

    def give_back(self, index: np.ndarray, serials: np.ndarray) -> None:
        for number, rows, slots in self._by_node(index):
            self.nodes[number].give_back(slots, serials[rows])

    def every_index(self) -> np.ndarray:
        return np.concatenate(
            [_named(n, np.arange(stats["stored"])) for n, stats in self._ask_all("stats").items()]
        )

    def read(self, index: np.ndarray | slice) -> tuple[Batch, np.ndarray] | None:
        """A slice, or a negative index, counts through the rows of the nodes that are up."""
        if isinstance(index, slice):
            index = self.every_index()[index]
        elif (index < 0).any():
            index = index.copy()
            index[index < 0] = self.every_index()[index[index < 0]]
        if not (parts := list(self._by_node(index))):
            return None
        found = _results(
            {number: functools.partial(self.nodes[number].read, slots) for number, _, slots in parts}
        )
        batch = concatenate([rows[0] for rows in found.values() if rows])
        return batch.take(np.concatenate([rows for _, rows, _ in parts]).argsort()), index

    def close(self) -> None:
        for node in self.nodes:
            node.close()


def _named(number: int, slots: np.ndarray) -> np.ndarray:
    return np.where(slots < 0, -1, slots + (number << NODE_SHIFT))


def _together(calls: Mapping[int, Callable[[], T]]) -> dict[int, Future[T]]:
    """All have ended when this returns. Each has a deadline of its own."""
    futures = {number: background(call) for number, call in calls.items()}
    concurrent.futures.wait(futures.values())
    return futures


def _results(calls: Mapping[int, Callable[[], T]]) -> dict[int, T]:
    return {number: future.result() for number, future in _together(calls).items()}


def _digest(batch: Batch) -> bytes:
    return packing.pack(batch, Schema.infer(batch, None)).digest()


def _row_bytes(batch: Batch) -> np.ndarray:
    """Near enough: of the tensors that every row has."""
    sizes = np.ones(batch.rows, np.int64)
    for column in batch.columns.values():
        values = column.values
        if column.has is not None:
            continue
        if isinstance(values, list):
            sizes += [getattr(item, "nbytes", 0) for item in values] if torch.is_tensor(values[0]) else 0
        elif len(values):
            sizes += values[0].nbytes * (1 if column.lengths is None else column.lengths)
    return sizes
