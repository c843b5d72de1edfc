"""What an engine serves, and the names by which trainers and workers find each other."""

from __future__ import annotations

import re
from enum import Enum

from msgspec import Struct

from ..errors import EngineError

WORKER_METHOD = "torchrl_vllm_call"
PARAMETER_SERVER_ACTOR = "torchrl_vllm_parameter_server"
ADAPTER_PATH = "torchrl-vllm:memory"

UNSETTLED = "~"
"""Ends a server's label while other engines are still being given its version."""


class Condition(Enum):
    """Under all but the first, an engine is out of service."""

    SERVING = "serving"
    UPDATING = "updating"
    BROKEN = "broken"
    ASLEEP = "asleep"
    STALE = "stale"


class ServingState(Struct, frozen=True):
    """A version, whether it includes an adapter, and whether the engine serves it."""

    version: int = 0
    adapter: bool = False
    condition: Condition = Condition.SERVING

    @property
    def serving(self) -> bool:
        return self.condition is Condition.SERVING

    def but(self, condition: Condition) -> ServingState:
        return ServingState(self.version, self.adapter, condition)

    def check_serving(self) -> None:
        if not self.serving:
            raise EngineError(f"it is out of service ({self.condition.value}) until a sync gives it weights")

    @property
    def label(self) -> str:
        """As vLLM keeps it: its ``weight_version`` is text."""
        adapter = "+adapter" if self.adapter else ""
        return (
            f"{self.version}{adapter}" if self.serving else f"{self.version}{adapter}!{self.condition.value}"
        )

    @classmethod
    def from_label(cls, label: str | None) -> ServingState:
        """Text that is not ours, such as vLLM's initial ``default``, is version 0."""
        match = re.fullmatch(r"(\d+)(\+adapter)?(?:!(updating|broken|asleep|stale))?~?", label or "")
        return cls(int(match[1]), bool(match[2]), Condition(match[3] or "serving")) if match else cls()

    @property
    def adapter_name(self) -> str:
        return f"torchrl-vllm-v{self.version}"
