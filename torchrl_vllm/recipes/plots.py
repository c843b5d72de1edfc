"""The recipe's two plots."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

_COLOURS = {
    "generate": "#2a78b5",
    "train": "#2e9c6a",
    "sync": "#e08a1e",
    "paused": "#c8403c",
    "wait": "#d4d4d4",
    "checkpoint": "#8566b0",
}


def reward(lines: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([line["step"] for line in lines], [line["reward"] for line in lines], marker="o")
    axes.set(xlabel="step", ylabel="mean reward", title="Reward of the engines' rollouts")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def timeline(spans: list[tuple[str, str, float, float]], path: Path) -> None:
    processes = sorted({process for process, *_ in spans})
    # From the first step on: what comes before is mostly the processes' start-up.
    origin = min(start for process, _, start, _ in spans if process == "trainer")
    figure = Figure(figsize=(9, 1.6 + 0.45 * len(processes)), layout="constrained")
    axes = figure.subplots()
    for process, activity, start, stop in spans:
        row = processes.index(process)
        axes.broken_barh(
            [(start - origin, stop - start)], (row - 0.35, 0.7), color=_COLOURS[activity], linewidth=0
        )
    axes.set_yticks(range(len(processes)), processes)
    axes.set(xlim=(0, None), xlabel="seconds", title="Where each process spent its time")
    used = [name for name in _COLOURS if any(span[1] == name for span in spans)]
    figure.legend(
        handles=[Patch(color=_COLOURS[n], label=n) for n in used], loc="outside lower center", ncols=6
    )
    figure.savefig(path, dpi=120)
