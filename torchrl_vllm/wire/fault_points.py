"""Named places in a sync at which tests and the chaos campaign inject faults. Nothing is planted otherwise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

Point = Literal["agree", "capture", "serve", "receive", "load", "finish"]

planted: dict[Point, Callable[[memoryview | None], None]] = {}


def passing(point: Point, data: memoryview | None = None) -> None:
    """``data`` is what has just arrived, and is yet to be checked."""
    if planted and point in planted:
        planted[point](data)
