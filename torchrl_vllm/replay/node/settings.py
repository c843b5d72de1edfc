"""What a node was made with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..rows.batch import Path
from .rate_limit import RateLimit


@dataclass(frozen=True)
class Settings:
    """``ReplayBufferNode`` documents them. ``selector`` has TorchRL's own options."""

    capacity: int
    ragged: list[Path] | None
    version_key: Path
    priority_key: Path
    length_key: Path | None
    group_key: Path | None
    group_size: int | Path | None
    limit: RateLimit
    selector: dict[str, Any]

    def __post_init__(self) -> None:
        if (self.group_key is None) != (self.group_size is None):
            raise TypeError("Pass group_key= and group_size= together.")
        if isinstance(self.group_size, int) and not 1 <= self.group_size <= self.capacity:
            raise ValueError(f"group_size is from 1 to the capacity, {self.capacity}, not {self.group_size}.")
