"""What a sync tells its caller: the report, a line in the log, and a warning if steps are being rounded away."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass, field
from typing import Any

from ..wire.layout import Layout

logger = logging.getLogger("torchrl_vllm")

PHASES = ("agree", "capture", "stage", "seal", "commit")


@dataclass(frozen=True)
class SyncReport:
    """The outcome of one sync.

    Attributes:
        version: The version that the engines now serve: 1, 2, and so on.
        seconds: From the call until the last engine resumed.
        stall_seconds: The longest time for which an engine took up no new request.
        bytes_sent: Payload bytes that left the trainer's ranks, resends included. A broadcast counts once, and
            a snapshot that engines map counts with the tensors that changed.
        failed: The error of each engine that did not take this version. On trainer ranks other than the
            first, the keys are the engines' names.
        bytes_relayed: Payload bytes that engine hosts passed on to each other.
        phases: The seconds of ``agree``, ``capture``, ``stage``, ``seal`` and ``commit``, each for the slowest
            who took part. They overlap, so their sum may exceed ``seconds``.
        changed_share: The share of values that differ from the last version's, in the engines' dtype; of the
            adapter's values, if only that was sent. It is estimated from 65,536 on each rank. None for a first sync.
    """

    version: int
    seconds: float
    stall_seconds: float
    bytes_sent: int
    failed: dict[Any, Exception] = field(default_factory=dict)
    bytes_relayed: int = 0
    phases: dict[str, float] = field(default_factory=dict)
    changed_share: float | None = None


def with_names(report: SyncReport) -> SyncReport:
    """For another process, which has no handles to the engines."""
    return dataclasses.replace(report, failed={str(engine): error for engine, error in report.failed.items()})


def summary(report: SyncReport) -> str:
    phases = ", ".join(f"{name} {seconds:.3f}" for name, seconds in report.phases.items())
    changed = (
        "" if report.changed_share is None else f" {100 * report.changed_share:.3g}% of the values changed."
    )
    return (
        f"Version {report.version} took {report.seconds:.3f} s ({phases}) and paused an engine for "
        f"{report.stall_seconds:.3f} s; {report.bytes_sent:,} bytes sent, {report.bytes_relayed:,} relayed.{changed}"
    )


# Sound runs in bfloat16 change 1% to 3% of the values with each step.
_FEWEST, _SYNCS = 0.001, 5


class RoundingWatch:
    """Notices a trainer whose steps are too small for the engines' dtype, and warns once.

    It counts within the tensors that changed at all, so frozen ones make no difference.
    """

    def __init__(self) -> None:
        self._faint = 0

    def note(self, layout: Layout, changed: list[str], share: float) -> None:
        specs = [layout.spans[name].spec for name in changed]
        if self._faint == _SYNCS or not any(
            s.dtype.is_floating_point and s.dtype.itemsize < 4 for s in specs
        ):
            return
        share *= sum(spec.numel for spec in layout.specs) / sum(spec.numel for spec in specs)
        self._faint = self._faint + 1 if share < _FEWEST else 0
        if self._faint == _SYNCS:
            logger.warning(
                "The trainer's steps are being rounded away: each of the last %d syncs changed under %.1f%% of the "
                "trained values in the engines' dtype. Raise the learning rate. If the trainer's own weights have "
                "16 bits too, keep them in float32, where small steps add up.",
                *(_SYNCS, 100 * _FEWEST),
            )
