"""What a sync returns."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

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
