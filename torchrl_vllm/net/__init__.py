"""Authenticated sockets without pickle, threads, child processes and a private Ray.

Knows nothing of weights, engines or replay. May import only ``errors``.
"""
