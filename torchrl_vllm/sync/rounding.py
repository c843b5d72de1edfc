"""Notices a trainer whose steps are too small for the engines' dtype."""

from __future__ import annotations

import logging

from ..wire.layout import Layout

logger = logging.getLogger("torchrl_vllm")

# Sound runs in bfloat16 change 1% to 3% of the values with each step.
_FEWEST, _SYNCS = 0.001, 5


class RoundingWatch:
    """It counts within the tensors that changed at all, so frozen ones make no difference. It warns once."""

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
