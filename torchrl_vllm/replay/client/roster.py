"""Which of several nodes are up, and what keeps them alike: their settings, their schema, and acknowledged steps."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from ...errors import ReplayError
from ...net.messages import T
from ...net.threads import background
from ..protocol import Acknowledge, CountRows, NodeRequest
from ..rows.batch import Batch
from .calls import GRACE_SECONDS, NoAnswerError
from .node_client import NodeClient

logger = logging.getLogger("torchrl_vllm")
_SHARED_SETTINGS = (
    *("prioritized", "priority_key", "splits", "most_draws", "drop_oldest"),
    *("group_key", "group_size", "length_key", "version_key", "ragged"),
)


class Roster:
    """A node is down while it refuses connections, or has left a question unanswered.

    Attributes:
        unheard: For each node, the step of each trainer that it has yet to hear acknowledged.
    """

    def __init__(self, nodes: list[NodeClient], timeout: float) -> None:
        self.nodes, self._timeout = nodes, timeout
        self.unheard: list[dict[int, int]] = [{} for _ in nodes]
        self._silent: dict[int, Future[Any]] = {}
        self._down: set[int] = set()

    def where(self, but: Collection[int] = ()) -> str:
        return ", ".join(node.where for number, node in enumerate(self.nodes) if number not in but)

    def _ask(self, number: int, request: NodeRequest[T]) -> T:
        node = self.nodes[number]
        for trainer, step in list(self.unheard[number].items()):
            self._call(node, Acknowledge(trainer, step))
            if self.unheard[number].get(trainer) == step:
                self.unheard[number].pop(trainer, None)
        with node.within(0):
            if number in self._down:
                self._call(node, CountRows())
                node.greet()
                self.share_schema([number])
            answer = self._call(node, request)
            node.greeting()
        return answer

    def _call(self, node: NodeClient, request: NodeRequest[T]) -> T:
        try:
            return node.transport.ask(request, self._timeout)
        except ConnectionError:  # Perhaps only a connection to its last run.
            return node.transport.ask(request, self._timeout)

    def poll(self, request: NodeRequest[T]) -> dict[int, T]:
        """The answers of the nodes that are up. One that is frozen costs a short wait, once."""
        asked = {
            number: background(self._ask, number, request)
            for number in range(len(self.nodes))
            if number not in self._silent or self._silent[number].done()
        }
        for _ in range(3):  # In parts, or a pause of this process would make every node look late.
            concurrent.futures.wait(asked.values(), GRACE_SECONDS / 3)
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

    def _check_alike(self, nodes: list[NodeClient]) -> None:
        for one, other in itertools.pairwise(nodes):
            for name in _SHARED_SETTINGS:
                if getattr(one.greeted, name) != getattr(other.greeted, name):
                    raise ReplayError(
                        f"The nodes at {one.where} and {other.where} differ in {name}. Start all with the same options."
                    )

    def ask(
        self,
        request: NodeRequest[T],
        timeout: float | None = None,
        enough: Callable[[Collection[int]], bool] = bool,
    ) -> dict[int, T]:
        """Waits until ``enough`` nodes are up: by default, one."""
        seconds = self._timeout if timeout is None else timeout
        deadline = time.monotonic() + seconds
        while not enough(answers := self.poll(request)):
            if time.monotonic() > deadline:
                raise (ReplayError if timeout is None else NoAnswerError)(
                    f"None of the replay nodes at {self.where(answers)} answered within {seconds:g} s."
                )
            time.sleep(0.05)
        return answers

    def everyone(self, answers: Collection[int]) -> bool:
        return len(answers) == len(self.nodes)

    def _quorum(self, answers: Collection[int]) -> bool:
        """Any two of these have a node in common."""
        return 2 * len(answers) + (0 in answers) > len(self.nodes)

    def agree(self, batch: Batch, targets: list[int], timeout: float | None, whole: bool = True) -> None:
        """Raise what one node with everything would. A new key or dtype is declared to all, in the same order."""
        with contextlib.suppress(ValueError, KeyError):
            if all(self.nodes[number].knows(batch, whole) for number in targets):
                return
        up = sorted(self.ask(CountRows(), timeout, self._quorum))
        for number in up:
            with self.nodes[number].within(timeout):
                self.nodes[number].greet()
        self.share_schema(up)
        for number in up:
            with self.nodes[number].within(timeout):
                self.nodes[number].pack(batch, whole)

    def share_schema(self, numbers: list[int]) -> None:
        """Tell these nodes the longest schema that this client knows, where they have only its beginning."""
        known = [node.schema for node in self.nodes if node.schema]
        longest = max(known, key=lambda schema: len(schema.fields), default=None)
        for node in (self.nodes[number] for number in numbers):
            if longest and (not node.schema or (node.schema != longest and longest.begins_with(node.schema))):
                node.declare(longest)
