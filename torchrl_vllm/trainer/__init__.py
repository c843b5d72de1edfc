"""Turns whatever a trainer holds (wrappers, shards, LoRA) into tensors under their checkpoint names.

Knows nothing of engines. May import ``wire``, ``net`` and ``errors``.
"""
