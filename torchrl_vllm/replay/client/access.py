"""What the buffer's interface needs of one node, or of several."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch

from ..protocol import Greeting, Query
from ..rows.batch import Batch, Path

if TYPE_CHECKING:
    from .claims import Claim

PriorityOf = Callable[[Batch], torch.Tensor | None]


class Drawn(NamedTuple):
    batch: Batch
    slots: np.ndarray
    serials: np.ndarray
    notes: dict[Path, torch.Tensor]
    """The sampler's."""
    ran_out: bool


class NodeAccess(Protocol):
    """A ``timeout`` of None is the buffer's own. With ``serials``, rows that were replaced since are skipped."""

    timeout: float

    @property
    def where(self) -> str: ...

    def greeting(self, timeout: float | None = None) -> Greeting:
        """The node's settings, as last heard."""

    def greet(self) -> Greeting: ...

    def stats(self, timeout: float | None = None) -> dict[str, int]: ...

    def write(
        self,
        batch: Batch,
        priority_of: PriorityOf,
        timeout: float | None,
        unfinished: dict[str, Any] | None = None,
    ) -> np.ndarray: ...

    def draw(self, query: Query, timeout: float | None, claim: Claim | None = None) -> Drawn: ...

    def give_back(self, index: np.ndarray, serials: np.ndarray) -> None: ...

    def every_index(self) -> np.ndarray: ...

    def read(self, index: np.ndarray | slice) -> tuple[Batch, np.ndarray] | None: ...

    def patch(self, index: np.ndarray, serials: np.ndarray | None, values: Batch) -> np.ndarray: ...

    def update_priority(
        self, index: np.ndarray, serials: np.ndarray | None, priority: torch.Tensor
    ) -> None: ...

    def generations(self, index: np.ndarray) -> np.ndarray: ...

    def acknowledge(self, trainer: int, step: int) -> None: ...

    def rewind(self, trainer: int, step: int, force: bool) -> None: ...

    def empty(self, keep_write_count: bool) -> None: ...

    def close(self) -> None: ...


class NoRowsError(RuntimeError):
    def __str__(self) -> str:
        return "Cannot sample: the buffer has no rows that qualify. Pass wait=True to wait."
