"""The TorchRL side: the policy, the updater's hooks for collectors, and the sync scheme.

May import ``sync``, ``weights``, ``engines``, ``wire``, ``net`` and ``errors``.
"""
