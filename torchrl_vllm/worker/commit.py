"""Step five, for any engine: the order in which it is paused, loaded and resumed.

An engine's own service goes through it, as does the trainer for a ``vllm serve``, and that server's worker if the
trainer has died.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ..protocol.engine import CommitTurn, InFlight
from ..protocol.state import Condition, ServingState


class Controls(Protocol):
    """What a commit does to an engine as a whole."""

    def pause(self, in_flight: InFlight, before: ServingState, keep_cache: bool) -> None:
        """Stop generating, and drop what was cached under the old weights unless that is to be kept."""

    def switch(self, before: ServingState, after: ServingState, shared: bool) -> None:
        """Take on the state that the workers now have."""

    def resume(self) -> None: ...

    def abort_requests(self) -> None: ...


def in_flight_for(request: CommitTurn, before: ServingState) -> InFlight:
    """A running request cannot gain or lose an adapter."""
    if request.state.adapter != before.adapter and request.in_flight != "abort":
        return "wait"
    return request.in_flight


def commit(
    engine: Controls,
    before: ServingState,
    in_flight: InFlight,
    load: Callable[[], list[ServingState | None]],
    shared: bool = False,
    keep_cache: bool = False,
) -> ServingState:
    """Returns the engine's new state. It serves only if all of its workers hold the same.

    Args:
        load: Gives the workers their turn, and returns what each then holds: None if no sync has touched it.
        shared: Whether other engines are being given the same version.
    """
    engine.pause(in_flight, before, keep_cache)
    held = {state or before for state in load()}
    after = held.pop() if len(held) == 1 else before.but(Condition.BROKEN)
    engine.switch(before, after, shared)
    if after.serving:
        engine.resume()
    else:
        engine.abort_requests()
    return after
