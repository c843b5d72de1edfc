"""Runs inside vLLM's processes, and is the only code that touches vLLM's internals.

``compat`` holds every such name. May import ``wire``, ``net`` and ``errors``.
"""

from __future__ import annotations

from .extension import WorkerExtension

__all__ = ["WorkerExtension"]
