"""A sweep's state in its output directory: ``sweep.json``, and a file for each trial."""

from __future__ import annotations

import dataclasses
import fcntl
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..disk import replace_text
from ..errors import ConfigError
from ..textfiles import read_record
from .space import SearchSpace

FORMAT = 1
_OUTPUTS = ("results.csv", "best.yaml", "report.html", "trial-[0-9][0-9][0-9][0-9]")
RUNNING, DONE, STOPPED, FAILED = "running", "done", "stopped", "failed"


@dataclass
class TrialRecord:
    """One trial. ``stopped`` means stopped early by the scheduler."""

    number: int
    quantiles: dict[str, float]
    parameters: dict[str, Any]
    status: str = RUNNING
    curve: list[float] = field(default_factory=list)
    error: str = ""

    @property
    def score(self) -> float | None:
        """The last value of the metric, if the trial has finished with a finite one."""
        usable = self.status in (DONE, STOPPED) and self.curve and math.isfinite(self.curve[-1])
        return self.curve[-1] if usable else None


class Store:
    """Opening a directory that holds the same sweep resumes it, also with a larger ``num_samples``."""

    def __init__(self, folder: Path, space: SearchSpace, script: str) -> None:
        self.folder, self.space = folder, space
        identity = {"format": FORMAT, "script": Path(script).name, **dataclasses.asdict(space)}
        for key in ("num_samples", "max_concurrent_trials", "time_budget_s"):
            del identity[key]
        self._identity = identity
        if (folder / "sweep.json").exists():
            stored = read_record(folder / "sweep.json", FORMAT, "script")
            if other := next((key for key in identity if stored.get(key) != identity[key]), None):
                raise ConfigError(f"{folder} holds a sweep whose {other} differs. Name another --output_dir.")
        elif taken := [path for name in _OUTPUTS for path in folder.glob(name)]:
            raise ConfigError(
                f"{taken[0]} is not a sweep's, and would be overwritten. Name another --output_dir."
            )
        self.records: dict[int, TrialRecord] = {}
        for path in sorted(folder.glob("trial-*/trial.json")):
            try:
                record = TrialRecord(**json.loads(path.read_bytes()))
            except (ValueError, TypeError):
                raise ConfigError(f"{path} is damaged. Remove it to run that trial again.") from None
            self.records[record.number] = record

    def open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = open(self.folder / ".lock", "a")  # noqa: SIM115 - held for as long as the sweep runs
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._lock.close()
            held = isinstance(error, BlockingIOError | PermissionError)
            cause = "A sweep is running in" if held else f"Files cannot be locked ({error.strerror}) in"
            raise ConfigError(f"{cause} {self.folder}. Name another --output_dir.") from None
        replace_text(self.folder / "sweep.json", json.dumps(self._identity, indent=1))

    def close(self) -> None:
        self._lock.close()

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number:04d}"

    def save(self, record: TrialRecord) -> None:
        self.records[record.number] = record
        self.trial_folder(record.number).mkdir(exist_ok=True)
        replace_text(self.trial_folder(record.number) / "trial.json", json.dumps(dataclasses.asdict(record)))

    def ranked(self) -> list[TrialRecord]:
        """Trials with a score, best first. One that ran to its end outranks one that was stopped early."""
        sign = -1 if self.space.mode == "max" else 1
        scored = [record for record in self.records.values() if record.score is not None]
        return sorted(scored, key=lambda record: (record.status != DONE, sign * record.curve[-1]))
