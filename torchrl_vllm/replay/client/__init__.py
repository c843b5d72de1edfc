"""The ``TensorDictReplayBuffer`` that users hold, and its conversation with one node or several."""

from .remote import RemoteReplayBuffer

__all__ = ["RemoteReplayBuffer"]
