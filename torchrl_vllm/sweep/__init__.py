"""Hyperparameter sweeps on Ray Tune, from trlx's files and flags. It knows nothing of engines or replay.

The ``command`` reads a ``space`` and opens the ``store``. The ``tuner`` has ``search`` choose each trial's
parameters, and Ray gives it a ``placement``. ``launch`` starts its ranks, in each of which ``trial`` runs the
script. At the end come the ``results`` and their ``page``.
"""

from .trial import report

__all__ = ["report"]
