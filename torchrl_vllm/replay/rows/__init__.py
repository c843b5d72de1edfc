"""Rows in their three forms: TensorDicts, columns, and bytes. Touches no file and no socket.

A TensorDict becomes a ``batch`` of columns, with ``texts`` and other ``values`` among them. Under a ``schema``,
``packing`` makes bytes of those, which are copied in ``spans``. On the way back, ``grouping`` divides a batch, and
``layouts`` makes the TensorDict that was asked for.
"""
