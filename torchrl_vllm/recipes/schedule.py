"""When each prompt's group starts, and which groups make the next step.

Time is counted in steps done. A group is *born* at the step whose weights the engines had, and is *due*
``max_staleness`` steps later. No more start than can be trained on by then, so nothing need be thrown away. A step
takes the groups that are ready, and waits only if going on would make a running one late. It does not wait for a
straggler: that prompt starts again, and its last attempt is trained on whenever it arrives.
Under dynamic sampling, a group that teaches nothing is done with, and one more prompt is lined up in its place.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ..rollouts.pace import MOST_RERUNS, allowance
from .position import Position, Visit

T = TypeVar("T")
HELD_STEPS = 32
"""The rollouts of so many steps after a checkpoint are kept, for a run that resumes from it."""
# A straggler has taken this many times as long as three quarters of the recent groups, and at least so long.
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 3.0, 1.0


class Ticket(NamedTuple):
    """One attempt at a :class:`Visit`."""

    name: str
    epoch: int
    attempt: int
    born: int


@dataclass
class _Entry(Generic[T]):
    visit: Visit
    order: int
    attempt: int = 0
    due: float = math.inf
    started: float = 0.0
    collector: int = -1
    group: T | None = None
    teaches: bool = True


def _groups_of(entries: list[_Entry[T]]) -> list[T]:
    return [e.group for e in sorted(entries, key=lambda entry: entry.order) if e.group is not None]


class Schedule(Generic[T]):
    """Each of the run's prompts is trained on once in each epoch, although some are generated more often.

    Args:
        steps: The steps done, up to those of the whole run.
        reruns_stragglers: If not, a step waits for as long as it takes.
        most_replaced: How many groups that teach nothing a step may replace.

    Attributes:
        reruns: How many groups have started again for being late.
    """

    def __init__(
        self,
        position: Position,
        steps: range,
        per_step: int,
        max_staleness: int,
        reruns_stragglers: bool,
        clock: Callable[[], float] = time.monotonic,
        most_replaced: int = 0,
    ) -> None:
        self._position, self._per_step, self._max_staleness = position, per_step, max_staleness
        self._reruns_stragglers, self._clock = reruns_stragglers, clock
        self._step, self._engines_step = steps.start, -math.inf
        self._upcoming, self._last_step = enumerate(position.upcoming()), steps.stop
        self._most_replaced = most_replaced
        self._replaced: list[_Entry[T]] = []
        self._waiting: collections.OrderedDict[Visit, _Entry[T]] = collections.OrderedDict()
        self._running: dict[Visit, _Entry[T]] = {}
        self._ready: dict[Visit, _Entry[T]] = {}
        self._unawaited: set[Visit] = set()  # Stragglers in their last attempt.
        self._seconds: collections.deque[float] = collections.deque(maxlen=max(64, 2 * per_step))
        self._changed = threading.Condition()
        self.reruns = 0
        # All whose groups an earlier start can have left.
        self._line_up((HELD_STEPS + max_staleness + 2) * (per_step + most_replaced))

    def _line_up(self, count: int) -> None:
        for order, visit in itertools.islice(self._upcoming, count):
            self._waiting[visit] = _Entry(visit, order)

    def engines_have(self, step: int) -> None:
        """They serve the weights after so many steps. Nothing starts before the first call."""
        with self._changed:
            self._engines_step = max(step, self._engines_step)
            self._changed.notify_all()

    def assign(self, collector: int, seconds: float = 1.0) -> Ticket | None:
        """The next group for a collector to start. None if there is none within so many seconds."""
        with self._changed:
            if not self._changed.wait_for(self._may_start, seconds):
                return None
            visit, entry = self._waiting.popitem(last=False)
            born = int(self._engines_step)
            entry.due, entry.started, entry.collector = born + self._max_staleness, self._clock(), collector
            self._running[visit] = entry
            return Ticket(*visit, entry.attempt, born)

    def _may_start(self) -> bool:
        under_way = len(self._running) - len(self._unawaited) + len(self._ready)
        used = (self._step - self._engines_step) * self._per_step
        is_needed = len(self._running) + len(self._ready) < (self._last_step - self._step) * self._per_step
        return (
            is_needed
            and bool(self._waiting)
            and under_way < allowance(self._per_step, self._max_staleness, used)
        )

    def abandon(self, collector: int) -> None:
        """It has ended, perhaps before it wrote its groups."""
        with self._changed:
            for entry in reversed(
                [entry for entry in self._running.values() if entry.collector == collector]
            ):
                self._start_again(entry)

    def _start_again(self, entry: _Entry[T]) -> None:
        self._remove(entry.visit)
        self._waiting[entry.visit] = entry
        self._waiting.move_to_end(entry.visit, last=False)
        self._changed.notify_all()

    def _remove(self, visit: Visit) -> None:
        self._unawaited.discard(visit)
        for entries in (self._waiting, self._running, self._ready):
            entries.pop(visit, None)

    def arrive(self, ticket: Ticket, born: int, seconds: float, group: T, teaches: bool = True) -> None:
        """A group is whole. ``born`` is by its tokens' versions, and may be later than its ticket's."""
        with self._changed:
            if not ticket.attempt:
                self._seconds.append(seconds)
            visit, due = Visit(ticket.name, ticket.epoch), born + self._max_staleness
            entry = self._running.get(visit) or self._waiting.get(visit)
            if entry is None or (due < self._step and ticket.attempt < entry.attempt):
                return  # Another attempt has arrived, or is on its way.
            self._remove(visit)
            entry.due, entry.group, entry.teaches = due, group, teaches
            self._ready[visit] = entry

    def pick(self) -> tuple[list[T], list[T]] | None:
        """The next step's groups and those that it replaced, in the order of their prompts. None if it has to wait."""
        with self._changed:
            self._replace()
            for entry in [entry for entry in self._ready.values() if entry.due < self._step]:
                self._give_up_on(entry)
            ready = self._ready_in_turn()
            chosen, left = ready[: self._per_step], ready[self._per_step :]
            awaited = [entry for visit, entry in self._running.items() if visit not in self._unawaited]
            if len(chosen) == self._per_step:
                awaited = self._would_be_late(awaited, left)
            if awaited or len(chosen) < self._per_step:
                for entry in self._stragglers(awaited):
                    self._give_up_on(entry)
                return None
            for entry in chosen:
                self._remove(entry.visit)
                self._position.finish(entry.visit)
            self._step += 1
            self._line_up(self._per_step)
            replaced, self._replaced = self._replaced, []
            return _groups_of(chosen), _groups_of(replaced)

    def _ready_in_turn(self) -> list[_Entry[T]]:
        return sorted(self._ready.values(), key=lambda entry: (entry.due, entry.order))

    def _replace(self) -> None:
        """Only among the groups that this step would take: the others count against their own step's limit."""
        kept = 0
        for entry in self._ready_in_turn():
            if kept == self._per_step or len(self._replaced) == self._most_replaced:
                return
            if entry.teaches:
                kept += 1
                continue
            self._remove(entry.visit)
            self._position.finish(entry.visit)
            self._replaced.append(entry)
            self._line_up(1)
            self._changed.notify_all()

    def _would_be_late(self, running: list[_Entry[T]], ready: list[_Entry[T]]) -> list[_Entry[T]]:
        """The running groups that are due at a step up to which more are left than the later steps can take."""
        dues = sorted(entry.due for entry in running + ready)
        crowded = [
            d for d in set(dues) if bisect.bisect_right(dues, d) > self._per_step * max(0, d - self._step)
        ]
        last = max(crowded, default=-math.inf)
        return [entry for entry in running if entry.due <= last]

    def _stragglers(self, awaited: list[_Entry[T]]) -> list[_Entry[T]]:
        """If most groups are still running, then all is slow, and starting any again would not help."""
        few = max(1, allowance(self._per_step, self._max_staleness, 0) // 2)
        if not self._reruns_stragglers or not self._seconds or len(self._running) > few:
            return []
        usual = sorted(self._seconds)[3 * (len(self._seconds) - 1) // 4]
        patience = max(_PATIENCE_SECONDS, _PATIENCE_FACTOR * usual)
        return [entry for entry in awaited if self._clock() - entry.started > patience]

    def _give_up_on(self, entry: _Entry[T]) -> None:
        """It will not be in time."""
        if entry.attempt < MOST_RERUNS:
            entry.attempt += 1
            self.reruns += 1
            self._start_again(entry)
        elif entry.visit in self._running:
            self._unawaited.add(entry.visit)
            self._changed.notify_all()
        else:  # After all that are under way, so that it makes none of them late.
            entry.due = self._step + self._max_staleness + 1
