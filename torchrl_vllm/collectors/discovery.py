"""Finds the engines that a collector's policies use, in whichever processes those live."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn

from ..engines.attached import as_engine, is_llm
from ..engines.base import Engine
from ..errors import SyncError
from ..trainer.shards import is_a

STARTUP_SECONDS = 1800.0  # A worker answers only once it has built its engine.


def engines_of_policy(policy: Any) -> list[Engine]:
    """Those of any ``vLLMPolicy`` in it, and any ``vllm.LLM`` that it holds, as ``vLLMWrapper`` does."""
    found: list[Engine] = []
    for part in policy.modules() if isinstance(policy, nn.Module) else [policy]:
        for value in getattr(part, "__dict__", {}).values():
            items = value if isinstance(value, list | tuple) else [value]
            found += [as_engine(item) for item in items if isinstance(item, Engine) or is_llm(item)]
    return list(dict.fromkeys(found))


def engines_of(collector: Any) -> list[Engine]:
    own = engines_of_policy(getattr(collector, "policy", None))
    if own or is_a(collector, "Collector"):
        return own
    if is_a(collector, "RayCollector"):
        import ray

        asked = [actor.__ray_call__.remote(engines_of) for actor in collector.remote_collectors]
        return [engine for engines in ray.get(asked, timeout=STARTUP_SECONDS) for engine in engines]
    if is_a(collector, "RPCCollector"):
        from torch.distributed import rpc

        asked = [
            rpc.rpc_async(ref.owner(), _engines_behind, (ref,), timeout=STARTUP_SECONDS)
            for ref in collector.collector_rrefs
        ]
        return [engine for future in asked for engine in future.wait()]
    if is_a(collector, "MultiCollector"):
        with contextlib.suppress(AttributeError):
            return [engine for engines in collector.get_distant_attr("policy.engines") for engine in engines]
    raise SyncError(
        f"The engines inside this {type(collector).__name__} cannot be asked for from outside. Pass "
        'weight_sync_schemes={"policy": updater.as_scheme()} instead, and its workers report them.'
    )


def _engines_behind(reference: Any) -> list[Engine]:
    return engines_of(reference.local_value())
