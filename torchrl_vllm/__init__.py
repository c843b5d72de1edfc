"""Weight sync and replay between TorchRL trainers and vLLM engines.

Names are imported on first use, so importing the package loads none of torch, vllm, ray and transformers.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .auditing.report import AuditReport as AuditReport
    from .auditing.run import audit as audit
    from .collectors.episodes import EpisodeCollector as EpisodeCollector
    from .collectors.policy import vLLMPolicy as vLLMPolicy
    from .engines.base import Engine as Engine
    from .engines.completion import Completion as Completion
    from .engines.http import HTTPEngine as HTTPEngine
    from .engines.local import LocalEngine as LocalEngine
    from .engines.ray import RayEngine as RayEngine
    from .errors import ConfigError as ConfigError
    from .errors import EngineError as EngineError
    from .errors import EpisodeError as EpisodeError
    from .errors import ReplayError as ReplayError
    from .errors import StoreError as StoreError
    from .errors import SyncError as SyncError
    from .errors import WeightsError as WeightsError
    from .objectives.actor import TokenActor as TokenActor
    from .objectives.batches import micro_batches as micro_batches
    from .parameter_server import ParameterServer as ParameterServer
    from .replay.client import RemoteReplayBuffer as RemoteReplayBuffer
    from .replay.node import ReplayBufferNode as ReplayBufferNode
    from .rollouts.episode import Episode as Episode
    from .rollouts.groups import Group as Group
    from .rollouts.groups import Outcome as Outcome
    from .rollouts.pool import EnginePool as EnginePool
    from .sync.report import SyncReport as SyncReport
    from .updater import vLLMRemoteWeightUpdater as vLLMRemoteWeightUpdater

__version__ = "0.2.0"


_MODULES = {
    "AuditReport": "auditing.report",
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
    "StoreError": "errors",
    "SyncError": "errors",
    "SyncReport": "sync.report",
    "TokenActor": "objectives.actor",
    "WeightsError": "errors",
    "audit": "auditing.run",
    "micro_batches": "objectives.batches",
    "vLLMPolicy": "collectors.policy",
    "vLLMRemoteWeightUpdater": "updater",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
