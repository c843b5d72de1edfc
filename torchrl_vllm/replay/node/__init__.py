"""The process that owns the rows: it decides where they go and who gets which."""

from .buffer import ReplayBufferNode, run_node

__all__ = ["ReplayBufferNode", "run_node"]
