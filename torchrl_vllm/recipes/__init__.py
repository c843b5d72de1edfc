"""GRPO, end to end: what ``torchrl-vllm train`` runs.

Written against the public API. Beyond that it uses only ``net`` for its processes, ``weights.export`` and
``sweep.report``.
"""
