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
from ..store.objects import location
from ..store.reader import StoreReader
from .inventory import Inventory
from .keys import Config
from .outputs import AUDITED

T = TypeVar("T")

FORMAT = 1
_ROWS_OF_A_STEP, _STEPS = 16, 4


class _Heading(Struct):
    format: int
    step: int


class _KeptRow(_Heading):
    """A ``store`` inside the run's folder is relative to that."""

    store: str
    tokens: list[int]
    log_probs: list[float]
    token_versions: list[int]
    temperature: float
    context_age: int
    engine: str
    trainer_version: int


def lines_for(config: Config, rows: list[TensorDictBase], step: int, version: int) -> list[Json]:
    """They are chosen without regard to their rewards. ``version`` is the trainer's."""
    store, folder = location(config.store or ""), os.path.abspath(config.output_dir)
    if Path(store).is_relative_to(folder):
        store = os.path.relpath(store, folder)
    rows = random.Random(step).sample(rows, min(len(rows), _ROWS_OF_A_STEP))
    own = (_KeptRow(FORMAT, step, store, *rollout[:-1], version) for rollout in rollouts_in(rows, 1.0))
    return list(map(msgspec.structs.asdict, own))


def _lines(path: Path) -> Iterator[tuple[int, str, bytes]]:
    """Each with its step, and where it is. The last may still be in the writing."""
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n") and line.strip():
                heading = _decode(line, _Heading, where := f"{path}, line {number}")
                if heading.format != FORMAT:
                    raise ConfigError(f"{where} has format {heading.format}; this release reads {FORMAT}.")
                yield heading.step, where, line


def _decode(line: bytes, kind: type[T], where: str) -> T:
    try:
        return msgspec.json.decode(line, type=kind)
    except ValueError as error:
        raise ConfigError(f"{where} is damaged: {error}. Remove that line.") from None


def run(
    run: Path,
    store: str | None,
    steps: list[int] | None,
    precision: str | None,
    model: str | None,
    device: str | None,
    plot: Path | None,
) -> int:
    if not run.is_dir():
        raise ConfigError(f"There is no run at {run}. Name the output_dir of torchrl-vllm train.")
    if (
        not (path := run / Inventory(run).free_name(AUDITED)).is_file()
        and not (path := run / AUDITED).is_file()
    ):
        raise ConfigError(
            f"{run} has no {AUDITED}: it was trained without a store. Train on for a few steps with --store FOLDER."
        )
    if plot is not None and (plot.exists() or not plot.parent.is_dir()):
        raise ConfigError(f"--plot must be a new file in a folder that exists, and {plot} is not.")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError):
        raise ConfigError(f"This host has no device {device!r}. Name one such as cpu or cuda:0.") from None
    # A sample of the steps is enough, and each costs a few versions.
    firsts: dict[int, _KeptRow] = {}
    for step, where, line in _lines(path):
        if step not in firsts:
            firsts[step] = _decode(line, _KeptRow, where)
    if not firsts:
        raise ConfigError(f"{run} has not finished a step yet.")
    if lacking := sorted(set(steps or ()) - firsts.keys()):
        raise ConfigError(
            f"{run} has rows of steps {min(firsts)} to {max(firsts)}, and none of step {lacking[0]}."
        )
    recorded = firsts[max(steps or firsts)].store
    url = store or (recorded if "://" in recorded else str(run / recorded))
    if not steps:
        kept = set(StoreReader(url).newest_first())
        known = [
            n for n, row in firsts.items() if row.store == recorded and row.trainer_version in kept
        ] or list(firsts)
        steps = sorted({known[round(n * (len(known) - 1) / (_STEPS - 1))] for n in range(_STEPS)})
    rows = [_decode(line, _KeptRow, where) for step, where, line in _lines(path) if step in steps]
    print(f"Auditing step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))} of {run} ...", flush=True)
    rollouts = [Rollout(*msgspec.structs.astuple(row)[3:]) for row in rows]
    report = audit(rollouts, url, precision=precision, sample=len(rows), model=model, device=device)
    print(report)
    names = itertools.chain(["audit.png"], (f"audit_{number}.png" for number in itertools.count(2)))
    plot = plot or next(run / name for name in names if not (run / name).exists())
    try:
        report.plot(plot)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {plot}: {error}. Name another file with --plot.") from None
    print(f"\nWrote {plot}")
    return 0
