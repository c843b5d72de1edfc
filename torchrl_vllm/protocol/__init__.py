"""Every request of a sync and of generation, with the type of its answer. ``docs/protocol.md`` has their order.

The first rank speaks to the other ``ranks``, to an ``engine`` through its handle, and to that engine's ``workers``
on their links. A commit changes the engine's ``state``, which each ``generation`` reports. The ``parameter_server``
has a few requests of its own.
"""

from __future__ import annotations

import re
from typing import Literal

VERSION = 7
"""Both ends must have the same."""


Slot = Literal["weights", "adapter"]
"""The two things that a version can have, each with snapshots and shadows of its own."""


TensorSums = list[tuple[str, int, int, str]]
"""For each tensor in a snapshot: its name, the first byte and the number of bytes held, and their checksum."""


def upgrade_advice(trainer: int, engine: int) -> str:
    older = "trainer" if trainer < engine else "engine"
    return f"the trainer speaks protocol {trainer} and the engine {engine}. Upgrade torchrl-vllm where the {older} runs"


def release_of(version: str) -> tuple[int, ...]:
    """The first two numbers of a version of vLLM or torch."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
