"""How weights travel: layouts, snapshots, checksums, deltas, transports and the worker's link.

Needs only torch. May import ``net`` and ``errors``.
"""
