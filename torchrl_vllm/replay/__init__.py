"""A replay buffer as a service: one core over mapped files, and thin transports around it.

Knows nothing of vLLM. May import ``net`` and ``errors``.
"""
