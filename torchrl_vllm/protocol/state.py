"""What an engine serves, and the names by which trainers and workers find each other."""

from __future__ import annotations

import re
from enum import Enum

from msgspec import Struct

from ..errors import EngineError

WORKER_METHOD = "torchrl_vllm_call"
PARAMETER_SERVER_ACTOR = "torchrl_vllm_parameter_server"
ADAPTER_PATH = "torchrl-vllm:memory"

SALT = "torchrl-vllm-context-"
"""With a version after it, the ``cache_salt`` of a request whose context began under that version."""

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
    """A version, whether it includes an adapter, and whether the engine serves it.

    Attributes:
        max_age: By how many versions the cache that a request goes on from may be older. With 0 it was dropped.
    """

    version: int = 0
    adapter: bool = False
    condition: Condition = Condition.SERVING
    max_age: int = 0

    @property
    def serving(self) -> bool:
        return self.condition is Condition.SERVING

    def but(self, condition: Condition) -> ServingState:
        return ServingState(self.version, self.adapter, condition, self.max_age)

    def keeps_cache_of(self, before: ServingState) -> bool:
        """Whether a commit from ``before`` to this state leaves the cache alone."""
        return self.max_age > 0 and before.serving and before.version < self.version

    def context_for(self, began: int | None) -> int:
        """The version whose blocks a request may use, if it continues a context that ``began`` under that one."""
        return began if began is not None and 0 <= self.version - began <= self.max_age else self.version

    def age_of(self, context: int) -> int:
        """At most: for a token of this state, in a request that was given that ``context``."""
        return max(0, min(self.version - context, self.max_age))

    def check_serving(self) -> None:
        if not self.serving:
            raise EngineError(f"it is out of service ({self.condition.value}) until a sync gives it weights")

    @property
    def label(self) -> str:
        """As vLLM keeps it: its ``weight_version`` is text."""
        adapter, keep = "+adapter" * self.adapter, f"+keep{self.max_age}" * (self.max_age > 0)
        return f"{self.version}{adapter}{keep}" + ("" if self.serving else f"!{self.condition.value}")

    @classmethod
    def from_label(cls, label: str | None) -> ServingState:
        """Text that is not ours, such as vLLM's initial ``default``, is version 0."""
        match = re.fullmatch(
            r"(\d+)(\+adapter)?(?:\+keep(\d+))?(?:!(updating|broken|asleep|stale))?~?", label or ""
        )
        if not match:
            return cls()
        return cls(int(match[1]), bool(match[2]), Condition(match[4] or "serving"), int(match[3] or 0))

    @property
    def adapter_name(self) -> str:
        return f"torchrl-vllm-v{self.version}"
