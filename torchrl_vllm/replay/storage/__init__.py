"""The files of a replay directory, and the room in them. ``docs/replay-internals.md`` describes the format.

A ``directory`` is opened by ``recovery``, which reads its ``contents``, also those of ``format1`` and ``format2``. A
write gets cells from ``space`` or ``warm_cells``, and heap bytes from ``gaps``. It fills the ``mapped`` ``files``,
under the ``lease_file`` if a client does so, and is committed in the ``ledger``. Its ``seals`` follow.
"""
