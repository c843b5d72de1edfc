"""The trainer's side of a sync: the fleet of engines, the agreement, and delivery with its retries.

May import ``weights``, ``engines``, ``wire``, ``net`` and ``errors``.
"""
