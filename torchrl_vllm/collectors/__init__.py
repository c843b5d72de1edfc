"""The TorchRL side of rollouts and syncs.

The ``policy`` generates for TorchRL's own collectors, with ``padding``; in history mode, ``history``,
``history_text`` and ``masks`` keep the sampled tokens. ``episodes`` is our own collector, and ``env_agent`` plays a
TorchRL environment in it. An updater meets a collector through ``updater_base`` or as a ``scheme``, and finds its
engines by ``discovery``.
"""
