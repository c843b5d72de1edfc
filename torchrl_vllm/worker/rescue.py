"""What a worker does for its ``vllm serve`` when no trainer is there to do it."""

from __future__ import annotations

import logging
import time

from ..net.http import HTTPClient
from ..net.messages import decode, to_text
from ..protocol.engine import Describe, Restore, WorkerCall, WorkerState
from ..protocol.state import ADAPTER_PATH, WORKER_METHOD, Condition, ServingState, agreed
from ..protocol.workers import ServerAccess

logger = logging.getLogger("torchrl_vllm")


def _label_after(call: WorkerCall, client: HTTPClient, server: ServerAccess) -> ServingState:
    """Make this call to every worker, and say what they then hold."""
    body = {"method": WORKER_METHOD, "args": [to_text(call)]}
    states = client.post("/collective_rpc", server.timeout, body)["results"]
    return agreed(server.before, [worker.state for worker in decode(states, list[WorkerState])])


def rescue(server: ServerAccess) -> None:
    """The trainer died with the server paused. Label it with what it holds, and resume it if that is whole."""
    client = HTTPClient(server.url, server.api_key)
    timeout = server.timeout
    time.sleep(0.5)  # A call that the trainer sent as it died may still be on its way.
    try:
        client.post("/pause?mode=keep", timeout)
        state = _label_after(Describe(), client, server)
        if server.replicas > 1 and server.streaming:
            state = state.but(Condition.BROKEN)  # Only the first replica answers, and the others may differ.
        client.post("/update_weight_version", timeout, {"new_version": state.label})
        if server.woken and state.serving:
            client.post("/wake_up?tags=kv_cache", timeout)
        client.post("/abort_requests" if not state.serving else "/resume", timeout, {})
    except OSError as error:
        logger.warning("The trainer died during a sync, and the server could not be resumed: %s", error)


def restore(server: ServerAccess) -> None:
    """``check`` died with its own weights in the server. Give it those from the stash, under their old state."""
    client, timeout = HTTPClient(server.url, server.api_key), server.timeout
    time.sleep(0.5)
    try:
        client.post("/pause?mode=abort&clear_cache=true", timeout)
        state = _label_after(Restore(server.before), client, server)
        if state.adapter and state.serving:
            client.post(
                "/v1/load_lora_adapter",
                timeout,
                {"lora_name": state.adapter_name, "lora_path": ADAPTER_PATH, "load_inplace": True},
            )
        client.post("/update_weight_version", timeout, {"new_version": state.label})
        if state.serving:
            client.post("/resume", timeout, {})
    except OSError as error:
        logger.warning("torchrl-vllm check died, and the server did not get its own weights back: %s", error)


def announce(server: ServerAccess, state: ServingState) -> None:
    """Tell the server what its workers hold, after somebody put it to sleep without a handle of ours."""
    try:
        client = HTTPClient(server.url, server.api_key)
        client.post("/update_weight_version", server.timeout, {"new_version": state.label})
    except OSError as error:
        logger.warning("The server went to sleep, and could not be marked as lacking weights: %s", error)
