"""The ``TensorDictReplayBuffer`` that users hold, and its conversation with one node or several.

A ``remote`` buffer is an ``interface``, which holds rows back for an ``advantage`` and keeps ``claims`` on those
that it takes. It has ``access`` to one node through a ``node_client``, whose ``calls`` go by one of the
``transports``. For several it is ``sharded``: the ``roster`` knows which are up, ``routes`` divides a write among
them, and ``shares`` a batch.
"""

from .remote import RemoteReplayBuffer

__all__ = ["RemoteReplayBuffer"]
