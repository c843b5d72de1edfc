"""GPUs for machines that have none: real values, computed on the CPU, that claim to be on ``cuda:N``.

- ``memory``: which storages are on a device, which host memory is pinned, and the bytes that have crossed.
- ``streams``: the order of work. An asynchronous copy lands only when it is waited for.
- ``operations``: what torch's functions do with such tensors. Mixing devices raises, as it does on a GPU.
- ``runtime``: ``torch.cuda``, and :func:`simulating`. ``nccl`` has the collectives, over gloo.
- ``worker``: puts a real vLLM worker's model on one, for the time of each sync.
- ``plugin``: pytest's ``gpu`` mark, and the fixture ``cuda``.

It knows nothing of time, of a GPU's kernels and their rounding, or of its allocator.
"""
