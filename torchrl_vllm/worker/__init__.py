"""All that runs inside vLLM's processes. Only ``compat`` uses its workers' ``internals``, which are looked for at the
start.

In each worker, the ``plugin`` passes a call to the ``endpoint``, which is a ``worker_sync``. A ``dry_run`` of vLLM's
loaders agrees on the weights, and finds the plain ``copies``. While the engine generates, the ``receiver`` has
``fetch`` fill a shadow, and prepares the ``upload``; without a shadow it gets a ``stream``. If few values changed, the
``patcher`` makes a ``patch`` of their ``differences``. The ``loader`` applies that, and takes each other ``boxed``
tensor through a ``reload``, in step with the other workers by a ``ballot``. It leaves an ``imprint``. A ``draft`` has
a loader of its own. ``adapters`` has LoRA, and ``extension`` is Trinity's way to the same loader.

For the engine as a whole, ``commit`` has the order of pause, load and resume. It works the ``llm_controls`` in our
``service``, which also runs ``generation`` and tells its ``subscribers``; or the ``server_controls`` of a ``vllm
serve``, from the trainer or in a ``rescue``. ``kept_cache`` keeps versions apart in the engine's core.
"""

from __future__ import annotations

from .extension import WorkerExtension

__all__ = ["WorkerExtension"]
