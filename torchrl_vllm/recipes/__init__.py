"""GRPO, end to end: what ``torchrl-vllm train`` runs.

Generation, replay and sync go through the public API. It also uses ``net`` for its processes, and ``trainer`` for
the names of tensors in a checkpoint.
"""
