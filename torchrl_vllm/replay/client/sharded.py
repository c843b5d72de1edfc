"""Several nodes as one buffer. They know nothing of each other: this client does the spreading."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
import torch

from ...errors import ReplayError
from ...net.messages import T
from ...net.threads import K, at_once
from ..protocol import CheckRewind, CountRows, Empty, Greeting, MakeOffer, NodeRequest, Offer, Query, Rewind
from ..rows import packing
from ..rows.batch import Batch, concatenate
from . import routes, shares
from .access import Drawn, NoRowsError, PriorityOf
from .calls import NoAnswerError
from .claims import Claim
from .node_client import NodeClient
from .roster import Roster

NODE_SHIFT = 40
"""An index is its node's position in the list, shifted left by so many bits, plus its slot there."""
_WEIGHTS = {("priority_weight",), ("_weight",)}


class ShardedClient:
    """A ``NodeAccess``. A call that needs a certain node waits for it, and any other goes on with those that are up."""

    def __init__(self, nodes: list[NodeClient], timeout: float) -> None:
        self.nodes, self.timeout, self._roster = nodes, timeout, Roster(nodes, timeout)
        self._turns = itertools.count(secrets.randbelow(len(nodes)))
        self._in_doubt: dict[bytes, tuple[dict[int, np.ndarray], np.ndarray]] = {}

    @property
    def where(self) -> str:
        return self._roster.where()

    def greeting(self, timeout: float | None = None) -> Greeting:
        if not any(node.greeted for node in self.nodes):
            self._roster.ask(CountRows(), timeout)
        known = [node.greeted for node in self.nodes if node.greeted]
        return msgspec.structs.replace(known[0], capacity=sum(node.capacity for node in known))

    def greet(self) -> Greeting:
        self.nodes[min(self._roster.ask(CountRows()))].greet()
        return self.greeting()

    def stats(self, timeout: float | None = None) -> dict[str, int]:
        answers = list(self._roster.ask(CountRows(), timeout).values())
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
        pending = self._in_doubt.pop(packing.digest(batch), None) if self._in_doubt else None
        pieces, index = pending or (self._route(batch, timeout, unfinished), np.full(batch.rows, -1))

        def send(number: int) -> np.ndarray:
            rows = pieces[number]
            piece = batch if len(rows) == batch.rows else batch.take(rows)
            return _named(number, self.nodes[number].write(piece, priority_of, timeout, unfinished))

        sent, others = at_once(send, pieces), []
        for number, future in sent.items():
            if future.exception() is None:
                rows, slots = pieces.pop(number), future.result()
                if len(slots) == len(rows):
                    index[rows] = slots
                else:  # A transform held rows back, or let earlier ones go.
                    index[rows] = -2
                    others.append(slots)
        if pieces:
            error = sent[next(iter(pieces))].exception()
            if len(pieces) < len(sent) or any(isinstance(f.exception(), ReplayError) for f in sent.values()):
                self._in_doubt[packing.digest(batch)] = pieces, index
            assert error is not None
            raise error
        if unfinished is not None or self.greeting().transforms:  # Then the nodes choose the schema.
            with contextlib.suppress(ReplayError):
                for number in sent:
                    self.nodes[number].greet()
                self._roster.share_schema(list(self._roster.poll(CountRows())))
        return np.concatenate([index[index != -2], *others])

    def _route(
        self, batch: Batch, timeout: float | None, unfinished: dict[str, Any] | None
    ) -> dict[int, np.ndarray]:
        stats = self._roster.ask(CountRows(), timeout)
        settings = self.nodes[min(stats)].greeting()
        key = settings.group_key or (unfinished and unfinished["prompt_key"])
        stored_as_given = unfinished is None and not settings.transforms
        if not stored_as_given:  # Then nothing shows which groups are whole.
            settings = msgspec.structs.replace(settings, group_size=None)
        pieces = routes.route(batch, settings, key, len(self.nodes), stats, next(self._turns))
        if stored_as_given:
            self._roster.agree(
                batch, [number for number in pieces if number in stats] or [min(stats)], timeout
            )
            # No node gets a piece of a batch that is refused, nor one that has missed why it would be.
            if len(pieces) > 1 or not pieces.keys() <= stats.keys():
                self.nodes[min(stats)].prepare(batch)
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
        updated, parts = np.zeros(len(index), bool), list(self._by_node(index))
        self._roster.agree(values, [number for number, _, _ in parts], None, whole=False)

        def send(number: int, rows: np.ndarray, slots: np.ndarray) -> None:
            updated[rows] = self.nodes[number].patch(
                slots, None if serials is None else serials[rows], values.take(rows)
            )

        _on_each(lambda part: send(*part), parts)
        return updated

    def update_priority(self, index: np.ndarray, serials: np.ndarray | None, priority: torch.Tensor) -> None:
        def send(number: int, rows: np.ndarray, slots: np.ndarray) -> None:
            self.nodes[number].update_priority(
                slots, None if serials is None else serials[rows], priority[rows]
            )

        _on_each(lambda part: send(*part), list(self._by_node(index)))

    def generations(self, index: np.ndarray) -> np.ndarray:
        serials = np.full(len(index), -1)
        for number, rows, slots in self._by_node(index):
            serials[rows] = self.nodes[number].generations(slots)
        return serials

    def acknowledge(self, trainer: int, step: int) -> None:
        """A node that is down is told before this client asks it anything else. A rewind covers it too."""
        for unheard in self._roster.unheard:
            unheard[trainer] = max(step, unheard.get(trainer, step))
        try:
            self._roster.ask(CountRows())
        except ValueError:
            self._forget_unheard()
            raise

    def _forget_unheard(self) -> None:
        for unheard in self._roster.unheard:
            unheard.clear()

    def rewind(self, trainer: int, step: int, force: bool) -> None:
        self._roster.ask(CountRows(), None, self._roster.everyone)
        if not force:
            self._ask_all(CheckRewind(trainer, step))
        self._ask_all(Rewind(trainer, step))

    def empty(self, keep_write_count: bool) -> None:
        self._roster.ask(CountRows(), None, self._roster.everyone)
        self._ask_all(Empty(keep_write_count))

    def _ask_all(self, request: NodeRequest[None]) -> None:
        _on_each(lambda node: node.ask(request), self.nodes)

    # Reading

    def draw(self, query: Query, timeout: float | None, claim: Claim | None = None) -> Drawn:
        seconds, pause, starving = self.timeout if timeout is None else timeout, 0.002, False
        deadline = time.monotonic() + seconds
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        while True:
            query = query._replace(seed=secrets.randbits(62))  # So that a node draws what it has offered.
            left = None if timeout is None else max(0.0, deadline - time.monotonic())
            offers = self._roster.ask(MakeOffer(query, starving), left)
            divided = shares.divide(query, offers, self.greeting().splits, rng)
            if divided is not None and (drawn := self._collect(divided, offers, claim)):
                return drawn
            everyone = self._roster.everyone(offers)
            limited = any(offer.limited for offer in offers.values())
            if divided is None and everyone and not (query.patient or limited):
                raise NoRowsError
            if time.monotonic() > (deadline if divided is None else deadline + self.timeout):
                why = f"Could not sample within {seconds:g} s: too few rows qualify"
                if everyone:
                    raise TimeoutError(f"{why}.")
                raise NoAnswerError(f"{why}, and there is no answer from {self._roster.where(offers)}.")
            time.sleep(pause * rng.random())
            pause, starving = min(2 * pause, 0.1), query.patient

    def _collect(self, divided: shares.Shares, offers: dict[int, Offer], claim: Claim | None) -> Drawn | None:
        """None, with nothing taken, if a node has gone or another client was quicker."""
        futures = at_once(lambda n: self.nodes[n].draw(divided.queries[n], 0.0, claim), divided.queries)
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
                least = min(offer.least for offer in offers.values() if offer.waiting)
                part.notes[key] = part.notes[key] * (least / offers[number].least) ** (
                    self.greeting().beta or 0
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
        ran_out = all(parts[n].ran_out if n in parts else not offer.waiting for n, offer in offers.items())
        return Drawn(batch, index, serials, notes, ran_out)

    def give_back(self, index: np.ndarray, serials: np.ndarray) -> None:
        for number, rows, slots in self._by_node(index):
            self.nodes[number].give_back(slots, serials[rows])

    def every_index(self) -> np.ndarray:
        answers = self._roster.ask(CountRows(), None, self._roster.everyone)
        return np.concatenate([_named(n, np.arange(stats["stored"])) for n, stats in answers.items()])

    def read(self, index: np.ndarray | slice) -> tuple[Batch, np.ndarray] | None:
        """A slice, or a negative index, counts through the rows of all nodes."""
        if isinstance(index, slice):
            index = self.every_index()[index]
        elif (index < 0).any():
            index = index.copy()
            index[index < 0] = self.every_index()[index[index < 0]]
        if not (parts := list(self._by_node(index))):
            return None
        found = _on_each(lambda part: self.nodes[part[0]].read(part[2]), parts)
        batch = concatenate([rows[0] for rows in found if rows])
        return batch.take(np.concatenate([rows for _, rows, _ in parts]).argsort()), index

    def close(self) -> None:
        if any(self._roster.unheard):
            with contextlib.suppress(ReplayError):
                self._roster.ask(CountRows(), None, lambda _: not any(self._roster.unheard))
            self._forget_unheard()
        for node in self.nodes:
            node.close()


def _named(number: int, slots: np.ndarray) -> np.ndarray:
    return np.where(slots < 0, -1, slots + (number << NODE_SHIFT))


def _on_each(function: Callable[[K], T], items: list[K]) -> list[T]:
    """Each call has a deadline of its own."""
    return [done.result() for done in at_once(lambda i: function(items[i]), range(len(items))).values()]
