"""What an audit has found, as text and as a plot."""

from __future__ import annotations

import os
import textwrap
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .causes import CAUSES, KEPT_CACHE, NUMERICS, SAMPLING, SOMETHING_ELSE, STALENESS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = {
    STALENESS: "#2a78b5",
    KEPT_CACHE: "#2e9c6a",
    NUMERICS: "#9a9a9a",
    SAMPLING: "#e08a1e",
    SOMETHING_ELSE: "#c8403c",
}
_BARS = 16


class WorstToken(NamedTuple):
    """``trainer`` and ``engine`` are its two log-probabilities. ``context`` and ``token`` are text, or else ids."""

    row: int
    position: int
    version: int
    trainer: float
    engine: float
    cause: str
    context: str
    token: str


@dataclass(frozen=True)
class AuditReport:
    """Printed, it is a table, the verdict and the worst tokens.

    Attributes:
        gap: The mean absolute difference between trainer and engine, in nats a token.
        gaps: The same for each cause: ``"staleness"``, ``"kept cache"``, ``"numerics"``, ``"sampling settings"``
            and ``"something else served"``. Causes may cancel in a token, so these can add up to more.
        causes: Those that were found, the largest first. Empty if trainer and engines agree.
        verdict: What that means, and what to do.
        worst: The tokens with the largest gaps.
        tokens: How many were audited.
        rows: In how many rows.
    """

    gap: float
    gaps: dict[str, float]
    causes: list[str]
    verdict: str
    worst: list[WorstToken]
    tokens: int
    rows: int
    _parts: dict[str, Tensor] = field(repr=False, compare=False)
    _positions: Tensor = field(repr=False, compare=False)
    _versions: Tensor = field(repr=False, compare=False)

    def __str__(self) -> str:
        lines = [
            f"Trainer and engines differ by {self.gap:.2g} nats a token ({self.tokens} tokens, {self.rows} rows).",
            "",
        ]
        lines.append(f"  {'cause':<22} {'nats':>8} {'share':>6}")
        total = sum(self.gaps.values()) or 1
        for cause, gap in self.gaps.items():
            lines.append(
                f"  {cause:<22} {gap:8.4f} {f'{gap / total:.0%}' if cause in self.causes else '-':>6}"
            )
        lines.append("")
        for line in self.verdict.splitlines():
            lines += textwrap.wrap(line, 100, subsequent_indent="  ", break_on_hyphens=False)
        if self.worst:
            lines += [
                "",
                "The worst tokens:",
                f"  {'row':>4} {'place':>6} {'version':>7} {'trainer':>8} {'engine':>8}  cause",
            ]
        for token in self.worst:
            lines.append(
                f"  {token.row:4d} {token.position:6d} {token.version:7d} {token.trainer:8.3f} {token.engine:8.3f}  "
                f"{token.cause}: {token.context!r} -> {token.token!r}"
            )
        return "\n".join(lines)

    def plot(
        self, path: str | os.PathLike[str] | IO[bytes] | None = None, figure: Figure | None = None
    ) -> Figure:
        """Each cause's gap by position and by version, drawn on a new figure or on yours, and saved to ``path``."""
        from matplotlib.figure import Figure

        figure = figure or Figure(figsize=(9, 3.6), layout="constrained")
        by_position, by_version = figure.subplots(1, 2, sharey=True)
        self._draw(by_position, self._positions, "position in the row")
        self._draw(by_version, self._versions, "version that generated the token")
        by_position.set(ylabel="mean gap, nats a token", ylim=(0, 1.05 * by_position.get_ylim()[1]))
        figure.legend(*by_position.get_legend_handles_labels(), loc="outside lower center", ncols=len(CAUSES))
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def _draw(self, axes: Axes, keys: Tensor, label: str) -> None:
        """Each bar is for a run of the values that occur, and is named after the first."""
        values = keys.unique()
        firsts = values[:: -(-len(values) // _BARS)].contiguous()
        bars = torch.bucketize(keys, firsts, right=True) - 1
        names, below = list(map(str, firsts.tolist())), torch.zeros(len(firsts))
        for cause, part in self._parts.items():
            heights = bars.bincount(part.abs()) / bars.bincount()
            axes.bar(names, heights.tolist(), bottom=below.tolist(), color=_COLOURS[cause], label=cause)
            below += heights
        axes.set_xlabel(label)
        axes.tick_params("x", labelsize=8, labelrotation=90 * (len("".join(names)) > 36))
