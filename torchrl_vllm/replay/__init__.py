"""A replay buffer as a service: clients talk to nodes, and a node keeps its rows in mapped files.

Knows nothing of vLLM. May import ``net``, ``disk`` and ``errors``.
"""
