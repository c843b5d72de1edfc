"""The trainer's end of the replay node: takes each group as it comes, and gives each step those that are its turn."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from .. import EngineError, RemoteReplayBuffer
from . import stored_groups
from .keys import Config
from .position import Position
from .schedule import HELD_STEPS, Schedule
from .stored_groups import StoredGroup

PATIENCE_SECONDS = 3600.0
"""For rollouts, beyond their own timeouts. A restart of the engines is included."""
_POLL_SECONDS = 0.1


class Arrival(NamedTuple):
    """``born`` is the number of steps behind the weights that it came from."""

    group: StoredGroup
    born: int
    from_earlier_start: bool


class Feed:
    """The node keeps what was taken until a checkpoint has it, so that a resumed run finds the same rollouts."""

    def __init__(self, config: Config, position: Position, buffer: RemoteReplayBuffer, done: int) -> None:
        self._config, self._buffer, self._saved = config, buffer, done
        is_async, rollout = config.mode == "async", config.rollout
        self._max_staleness = rollout.max_staleness if is_async else 0
        self.schedule = Schedule[Arrival](
            position,
            range(done, config.steps),
            rollout.prompts_per_step,
            self._max_staleness,
            is_async,
            most_replaced=config.replacements_per_prompt * rollout.prompts_per_step,
        )
        # From an earlier checkpoint, the schedule asks for those prompts again.
        buffer.rewind(done, force=True)
        while len(buffer):
            for group in self._take(done + 1):
                self._pass_on(Arrival(group, group.note.ticket.born, True))

    def batch(
        self, step: int, version: int, check: Callable[[], object]
    ) -> tuple[list[Arrival], list[Arrival]]:
        """Wait for a step's groups. Those that it replaced come second.

        Args:
            version: That of the trainer's weights.
            check: Raises if generation has failed.
        """
        config = self._config
        patience = PATIENCE_SECONDS + config.rollout.episode_timeout + config.scoring.timeout
        deadline, must_wait = time.monotonic() + patience, False
        while True:
            for group in self._take(step) if must_wait or len(self._buffer) else ():
                oldest = version if group.note.weight_version is None else group.note.weight_version
                self._pass_on(Arrival(group, step - 1 - max(0, version - oldest), False))
                deadline = time.monotonic() + patience
            if picked := self.schedule.pick():
                return picked
            check()
            if time.monotonic() > deadline:
                raise EngineError(f"No rollouts have come for {patience:g} s.")
            must_wait = True

    def _pass_on(self, arrival: Arrival) -> None:
        note = arrival.group.note
        self.schedule.arrive(
            note.ticket, arrival.born, note.ended - note.began, arrival, arrival.group.has_advantage
        )

    def _take(self, step: int) -> list[StoredGroup]:
        """All groups that are there, or else the next if it comes soon."""
        count = max(1, len(self._buffer) // self._config.rollout.samples_per_prompt)
        last_use = step + self._max_staleness if step <= self._saved + HELD_STEPS else None
        taking = self._buffer.take(groups=count, order="oldest", step=last_use, timeout=_POLL_SECONDS)
        with contextlib.suppress(TimeoutError), taking as batch:
            return stored_groups.unpack(batch)
        return []

    def saved(self, step: int) -> None:
        """There is a checkpoint of this step."""
        self._saved = step
        self._buffer.acknowledge(step)
