"""The process that owns the rows: it decides where they go and who gets which.

The ``buffer`` is made with its ``settings``, perhaps ``on_ray``. Its ``service`` answers each request under the lock
of the ``core``. ``writing`` passes the ``rate_limit``, leaves parts of groups ``waiting``, and gives ``leases`` to
clients on its host. A row enters the ``table``, its ``groups`` and the ``catalog`` with its ``index``, and the
``sealer`` follows. ``reading`` has the ``picker`` choose, or the ``selector`` through TorchRL's ``view`` of the
rows; the ``claim_table`` records who has them. ``dumps`` makes copies.
"""

from .buffer import ReplayBufferNode, run_node

__all__ = ["ReplayBufferNode", "run_node"]
