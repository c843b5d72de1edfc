"""What a worker does for its ``vllm serve`` when no trainer is there to do it."""

from __future__ import annotations

import logging
import time

from ..net.http import HTTPClient
from ..protocol.engine import Describe, Restore
from ..protocol.state import Condition, ServingState
from ..protocol.workers import ServerAccess
from .commit import commit
from .server_controls import ServerControls

logger = logging.getLogger("torchrl_vllm")

_LAST_CALL_SECONDS = 0.5  # A call that the trainer sent as it died may still be on its way.


def _controls_of(server: ServerAccess) -> ServerControls:
    return ServerControls(HTTPClient(server.url, server.api_key), server.timeout, server.resting)


def rescue(server: ServerAccess) -> None:
    """The trainer died with the server paused. End its commit with whatever the workers hold."""
    controls = _controls_of(server)

    def held() -> list[ServingState | None]:
        states = [worker.state for worker in controls.call_workers(Describe(), server.timeout)]
        if server.replicas_may_differ:
            return [(state or server.before).but(Condition.BROKEN) for state in states]
        return states

    time.sleep(_LAST_CALL_SECONDS)
    try:
        commit(controls, server.before, "keep", held)
    except OSError as error:
        logger.warning("The trainer died during a sync, and the server could not be resumed: %s", error)


def restore(server: ServerAccess) -> None:
    """``check`` died with its own weights in the server. Commit those from the stash, under their old version."""
    controls = _controls_of(server)

    def load_stash() -> list[ServingState | None]:
        return [worker.state for worker in controls.call_workers(Restore(server.before), server.timeout)]

    time.sleep(_LAST_CALL_SECONDS)
    try:
        commit(controls, controls.state(), "abort", load_stash)
    except OSError as error:
        logger.warning("torchrl-vllm check died, and the server did not get its own weights back: %s", error)


def announce(server: ServerAccess, state: ServingState) -> None:
    """Tell the server what its workers hold, after somebody put it to sleep without a handle of ours."""
    try:
        _controls_of(server).relabel(state)
    except OSError as error:
        logger.warning("The server went to sleep, and could not be marked as lacking weights: %s", error)
