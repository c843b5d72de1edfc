"""Keeps the blocks of different versions apart in an engine whose cache outlasts its syncs.

This runs in vLLM's engine core, which every client's requests pass. It does nothing unless the engine's label says
that the cache was kept. Each request then gets a salt that names the version under which its context began: the
present one, unless it brings an earlier one of ours that is young enough.
"""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING

from ..errors import EngineError
from ..protocol.state import ADAPTER_PATH, SALT, ServingState

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore

OF_THE_CORE = (
    "get_weight_version",
    "preprocess_add_request",
    "reset_encoder_cache",
    "reset_prefix_cache",
    "set_weight_version",
)
ADAPTER_IDS = 1 << 20  # Ours start here, clear of those that a user gives to adapters on disk.


def install() -> None:
    """A vLLM that lacks one of the methods is refused at the engine's start."""
    from vllm.v1.engine.core import EngineCore

    if hasattr(EngineCore, "_torchrl_vllm_emptied") or not all(
        hasattr(EngineCore, name) for name in OF_THE_CORE
    ):
        return
    EngineCore._torchrl_vllm_emptied = 0  # No block is older than this version.
    preprocess, relabel = EngineCore.preprocess_add_request, EngineCore.set_weight_version

    @functools.wraps(preprocess)
    def preprocess_salted(core: EngineCore, request: EngineCoreRequest) -> object:
        if (state := ServingState.from_label(core.get_weight_version())).max_age:
            salt(request, state)
        return preprocess(core, request)

    @functools.wraps(relabel)
    def relabel_within_bound(core: EngineCore, weight_version: str) -> None:
        _bound_age(core, ServingState.from_label(weight_version))
        relabel(core, weight_version)

    EngineCore.preprocess_add_request, EngineCore.set_weight_version = preprocess_salted, relabel_within_bound


def _context_of(cache_salt: str | None) -> int | None:
    match = re.match(rf"{SALT}(\d+)", cache_salt or "")
    return int(match[1]) if match else None


def salt(request: EngineCoreRequest, state: ServingState) -> None:
    """A client's own salt goes on keeping it apart from other clients."""
    is_ours = re.fullmatch(rf"{SALT}\d+", request.cache_salt or "")
    ours = f"{SALT}{state.context_for(_context_of(request.cache_salt) if is_ours else None)}"
    request.cache_salt = ours if is_ours or not request.cache_salt else f"{ours}:{request.cache_salt}"
    for image in request.mm_features or ():  # The encoder's outputs have a cache of their own.
        image.mm_hash, image.identifier = image.mm_hash or image.identifier, f"{ours}:{image.identifier}"
    if (adapter := request.lora_request) is not None and adapter.lora_path == ADAPTER_PATH:
        # One adapter for all versions: its name is part of each block's hash, and a step has room for few ids.
        request.lora_request = type(adapter)("torchrl-vllm", ADAPTER_IDS, ADAPTER_PATH)


def _bound_age(core: EngineCore, state: ServingState) -> None:
    """If a running request's context would get too old, all compute theirs again. vLLM cannot do so for one."""
    emptied = core._torchrl_vllm_emptied
    if not state.max_age:
        emptied = state.version
    elif state.serving:
        unfinished = (request for request in core.scheduler.requests.values() if not request.is_finished())
        contexts = [max(emptied, _context_of(request.cache_salt) or 0) for request in unfinished]
        if state.version - min(contexts, default=state.version) > state.max_age:
            if not core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
                raise EngineError("it could not drop its prefix cache")
            core.reset_encoder_cache()
            emptied = state.version
    core._torchrl_vllm_emptied = emptied
