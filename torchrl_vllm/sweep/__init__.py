"""Hyperparameter sweeps on Ray Tune, from trlx's files and flags.

Knows nothing of engines or replay. May import ``net``, ``textfiles`` and ``errors``.
"""

from .trial import report

__all__ = ["report"]
