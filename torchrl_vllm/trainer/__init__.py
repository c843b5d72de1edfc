"""What every rank of a trainer runs, from whatever it holds to its snapshot. It knows nothing of engines.

``ranks`` says who takes part in a call. Each but the first is a ``follower``, and finds that one by ``meeting``; one
that is not needed only hears the ``outcomes``. A ``source`` reads the model: its ``shards``, under their checkpoint
``names``, with ``lora`` merged, and through ``quantize`` if the engines need that. ``ownership`` divides it,
``capture`` copies this rank's part, and its ``owner`` serves that between calls. A ``fingerprint`` shows that an
adapter's base is unchanged.

``probe`` scores tokens for a verification, and ``export`` saves the same tensors as a checkpoint. ``about`` tells a
store what else a checkpoint needs.
"""
