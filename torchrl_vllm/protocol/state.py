"""Names that trainers and workers share, and the label that an engine keeps as its ``weight_version``."""

from __future__ import annotations

import re
from typing import NamedTuple

WORKER_METHOD = "torchrl_vllm_call"
PARAMETER_SERVER_ACTOR = "torchrl_vllm_parameter_server"
ADAPTER_PATH = "torchrl-vllm:memory"

UNSETTLED = "~"
"""Ends a server's label while other engines are still being given its version."""

SERVING, UPDATING, BROKEN, ASLEEP, STALE = "", "updating", "broken", "asleep", "stale"


class ServingState(NamedTuple):
    """A version, whether it includes an adapter, and why the engine is out of service if it is."""

    version: int = 0
    adapter: bool = False
    state: str = SERVING

    @classmethod
    def parse(cls, text: str | None) -> ServingState:
        """Text that is not ours, such as vLLM's initial ``default``, is version 0."""
        match = re.fullmatch(r"(\d+)(\+adapter)?(?:!(\w+))?~?", text or "")
        return cls(int(match[1]), bool(match[2]), match[3] or SERVING) if match else cls()

    def __str__(self) -> str:
        return f"{self.version}{'+adapter' * self.adapter}{'!' * bool(self.state)}{self.state}"

    @property
    def adapter_name(self) -> str:
        return f"torchrl-vllm-v{self.version}"

    def adapter_to_load(self) -> dict[str, object]:
        """For a server's ``/v1/load_lora_adapter``."""
        return {"lora_name": self.adapter_name, "lora_path": ADAPTER_PATH, "load_inplace": True}


def agreed(before: ServingState, reports: list[str | None]) -> ServingState:
    """An engine's label, given what each worker says that it holds. Workers that differ serve nothing.

    A worker that no sync has touched reports None: it holds whatever the engine did before.
    """
    labels = {before if report is None else ServingState.parse(report) for report in reports}
    return labels.pop() if len(labels) == 1 else before._replace(state=BROKEN)
