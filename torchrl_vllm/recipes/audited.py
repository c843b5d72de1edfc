"""The rows that a run keeps of each step, and ``torchrl-vllm audit``, which reads them."""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from msgspec import Struct
from tensordict import TensorDictBase

from ..auditing.rollouts import Rollout, rollouts_in
from ..auditing.run import audit
from ..errors import ConfigError
from ..net.messages import Json
from ..objectives.rows import TRAINED
from ..rollouts.rows import NOT_SAMPLED
from ..store.objects import location
from ..store.reader import StoreReader
from .inventory import Inventory
from .keys import Config
from .outputs import AUDITED

T = TypeVar("T")

FORMAT = 1
_ROWS_OF_A_STEP, _STEPS = 16, 4


class _Format(Struct):
    format: int


class _Heading(_Format):
    """A ``store`` inside the run's folder is relative to that."""

    step: int
    store: str
    trainer_version: int


class _KeptRow(_Heading):
    tokens: list[int]
    log_probs: list[float]
    token_versions: list[int]
    temperature: float
    context_age: int
    engine: str
    trainer_log_probs: list[float]

    def rollout(self) -> Rollout:
        columns = self.tokens, self.log_probs, self.token_versions
        trainer = self.trainer_version, self.trainer_log_probs
        return Rollout(*columns, self.temperature, self.context_age, self.engine, *trainer)


def sample_of(rows: list[TensorDictBase], step: int) -> list[TensorDictBase]:
    """Without regard to their rewards, or to what the loss leaves out. Each has its ``number`` among them."""
    rows = [row for row in rows if (row["token_versions"] != NOT_SAMPLED).any()]
    rows = [row.clone() for row in random.Random(step).sample(rows, min(len(rows), _ROWS_OF_A_STEP))]
    for number, row in enumerate(rows):
        row.update({TRAINED: row["token_versions"] != NOT_SAMPLED, "number": torch.tensor(number)})
    return rows


def lines_for(
    config: Config, rows: list[TensorDictBase], scores: list[list[float]], step: int, version: int
) -> list[Json]:
    """The ``scores`` and the ``version`` are the trainer's."""
    store, folder = location(config.store or ""), os.path.abspath(config.output_dir)
    if Path(store).is_relative_to(folder):
        store = os.path.relpath(store, folder)
    kept = (
        _KeptRow(FORMAT, step, store, version, *rollout[:6], own)
        for rollout, own in zip(rollouts_in(rows, 1.0), scores, strict=True)
    )
    return list(map(msgspec.structs.asdict, kept))


def _read(path: Path, kind: type[T]) -> Iterator[T]:
    """The last line may still be in the writing."""
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            try:
                found = msgspec.json.decode(line, type=_Format).format
                row = msgspec.json.decode(line, type=kind) if found == FORMAT else None
            except ValueError as error:
                raise ConfigError(f"{path}, line {number} is damaged: {error}. Remove that line.") from None
            if row is None:
                raise ConfigError(f"{path} has format {found}; this release reads {FORMAT}.")
            yield row


def _file_of(run: Path) -> Path:
    if not run.is_dir():
        raise ConfigError(f"There is no run at {run}. Name the output_dir of torchrl-vllm train.")
    for name in (Inventory(run).free_name(AUDITED), AUDITED):
        if (run / name).is_file():
            return run / name
    raise ConfigError(
        f"{run} has no {AUDITED}: it was trained without a store. Train on for a few steps with --store FOLDER."
    )


def _choose(run: Path, store: str | None, steps: list[int] | None) -> tuple[str, list[int]]:
    """The store and the steps. By default, a few of those whose versions it still has."""
    headings = {heading.step: heading for heading in _read(_file_of(run), _Heading)}
    if not headings:
        raise ConfigError(f"{run} has not finished a step yet.")
    if lacking := sorted(set(steps or ()) - headings.keys()):
        raise ConfigError(
            f"{run} has rows of steps {min(headings)} to {max(headings)}, and none of step {lacking[0]}."
        )
    recorded = headings[max(steps or headings)].store
    store = store or (recorded if "://" in recorded else str(run / recorded))
    if steps:
        return store, steps
    kept = set(StoreReader(store).newest_first())
    known = [
        each.step for each in headings.values() if each.store == recorded and each.trainer_version in kept
    ]
    known = known or list(headings)
    return store, sorted({known[round(n * (len(known) - 1) / (_STEPS - 1))] for n in range(_STEPS)})


def run(
    run: Path,
    store: str | None,
    steps: list[int] | None,
    precision: str | None,
    model: str | None,
    device: str | None,
    plot: Path | None,
) -> int:
    if plot is not None and (plot.exists() or not plot.parent.is_dir()):
        raise ConfigError(f"--plot must be a new file in a folder that exists, and {plot} is not.")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError):
        raise ConfigError(f"This host has no device {device!r}. Name one such as cpu or cuda:0.") from None
    store, steps = _choose(run, store, steps)
    rollouts = [row.rollout() for row in _read(_file_of(run), _KeptRow) if row.step in steps]
    print(f"Auditing step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))} of {run} ...", flush=True)
    report = audit(rollouts, store, precision=precision, sample=len(rollouts), model=model, device=device)
    print(report)
    names = itertools.chain(["audit.png"], (f"audit_{number}.png" for number in itertools.count(2)))
    plot = plot or next(run / name for name in names if not (run / name).exists())
    try:
        report.plot(plot)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {plot}: {error}. Name another file with --plot.") from None
    print(f"\nWrote {plot}")
    return 0
