"""The ``TensorDictReplayBuffer`` that users hold, and its conversation with one node or several."""

# Pickled clients name these.
from .remote import RemoteReplayBuffer, rebuild

_rebuild = rebuild

__all__ = ["RemoteReplayBuffer", "rebuild"]
