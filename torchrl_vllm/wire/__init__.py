"""The weights as bytes, and the ways in which those travel. It decides nothing.

A ``layout`` puts tensors end to end, and ``chunks`` cuts that among its owners. An owner's ``snapshot`` lies in a
``segment`` or a ``device_segment``, within the host's ``memory``, with ``pinning`` for a GPU. Its ``chunk_server``
answers ``messages`` through the ``transports``, with each chunk whole or as a ``delta``, and with its ``checksum``.
The chunks fill an engine host's ``shadow``, of which a worker's ``plan`` reads certain ``boxes``. Changes are
found and applied by ``kernels`` that are ``compiled`` at first use. Tests inject faults at the ``fault_points``.
"""
