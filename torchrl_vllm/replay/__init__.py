"""A replay buffer as a service. It knows nothing of vLLM.

A ``client`` takes a batch apart into ``rows``, and speaks the ``protocol`` to a ``node``, which keeps them in its
``storage``. ``trees`` stands in for TorchRL's C++ segment trees.
"""
