"""The ``vllm.general_plugins`` entry point: it gives every worker one method, for ``collective_rpc``."""

from __future__ import annotations

import json

from ..net import process
from ..net.messages import Json, decode, encode
from ..protocol.engine import WorkerCall, WorkerState
from ..protocol.state import WORKER_METHOD
from . import compat, internals, kept_cache, worker_sync


def _call(worker: object, text: str) -> Json:
    """Never raises: vLLM would leave the other workers' replies unread."""
    if not worker_sync.has_sync(worker) and (refusal := internals.refusal(worker)):
        return encode(WorkerState(unfit=refusal))
    try:
        message = decode(json.loads(text), WorkerCall)
    except ValueError as error:  # From another release, which finds our protocol's number in the answer.
        return encode(WorkerState(error=error))
    return encode(worker_sync.sync_of(worker).call(message))


def register() -> None:
    """Safe to run twice. An engine is unaffected until an updater calls the method."""
    setattr(compat.worker_base(), WORKER_METHOD, _call)
    kept_cache.install()
    if process.is_in_child():
        compat.announce_shared_files(process.remove_with_child)
