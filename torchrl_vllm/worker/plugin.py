"""The ``vllm.general_plugins`` entry point: it gives every worker one method, for ``collective_rpc``."""

from __future__ import annotations

import json

from ..net import process
from ..net.messages import Json
from ..protocol.state import WORKER_METHOD
from . import compat, internals


def _call(worker: object, message: str) -> Json:
    from ..protocol import VERSION
    from ..protocol.engine import WorkerState
    from .worker_sync import has_sync, sync_of

    if not has_sync(worker) and (refusal := internals.refusal(worker)):
        return WorkerState(None, protocol=VERSION, unfit=refusal)._asdict()
    return sync_of(worker).call(json.loads(message))


def register() -> None:
    """Safe to run twice. An engine is unaffected until an updater calls the method."""
    setattr(compat.worker_base(), WORKER_METHOD, _call)
    if process.is_in_child():
        compat.announce_shared_files(process.remove_with_child)
