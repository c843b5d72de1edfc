"""Weight sync and replay between TorchRL trainers and vLLM engines.

Names are imported on first use, so importing the package loads none of torch, vllm, ray and transformers.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .collectors.episodes import EpisodeCollector
    from .collectors.policy import vLLMPolicy
    from .engines.base import Engine
    from .engines.completion import Completion
    from .engines.http import HTTPEngine
    from .engines.local import LocalEngine
    from .engines.ray import RayEngine
    from .errors import ConfigError, EngineError, EpisodeError, ReplayError, SyncError, WeightsError
    from .objectives.actor import TokenActor
    from .objectives.batches import micro_batches
    from .parameter_server import ParameterServer
    from .replay.client import RemoteReplayBuffer
    from .replay.node import ReplayBufferNode
    from .rollouts.episode import Episode
    from .rollouts.groups import Group, Outcome
    from .rollouts.pool import EnginePool
    from .sync.report import SyncReport
    from .updater import vLLMRemoteWeightUpdater

__version__ = "0.2.0"

__all__ = [
    "Completion",
    "ConfigError",
    "Engine",
    "EngineError",
    "EnginePool",
    "Episode",
    "EpisodeCollector",
    "EpisodeError",
    "Group",
    "HTTPEngine",
    "LocalEngine",
    "Outcome",
    "ParameterServer",
    "RayEngine",
    "RemoteReplayBuffer",
    "ReplayBufferNode",
    "ReplayError",
    "SyncError",
    "SyncReport",
    "TokenActor",
    "WeightsError",
    "micro_batches",
    "vLLMPolicy",
    "vLLMRemoteWeightUpdater",
]

_MODULES = {
    "Completion": "engines.completion",
    "ConfigError": "errors",
    "Engine": "engines.base",
    "EngineError": "errors",
    "EnginePool": "rollouts.pool",
    "Episode": "rollouts.episode",
    "EpisodeCollector": "collectors.episodes",
    "EpisodeError": "errors",
    "Group": "rollouts.groups",
    "HTTPEngine": "engines.http",
    "LocalEngine": "engines.local",
    "Outcome": "rollouts.groups",
    "ParameterServer": "parameter_server",
    "RayEngine": "engines.ray",
    "RemoteReplayBuffer": "replay.client",
    "ReplayBufferNode": "replay.node",
    "ReplayError": "errors",
    "SyncError": "errors",
    "SyncReport": "sync.report",
    "TokenActor": "objectives.actor",
    "WeightsError": "errors",
    "micro_batches": "objectives.batches",
    "vLLMPolicy": "collectors.policy",
    "vLLMRemoteWeightUpdater": "updater",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
