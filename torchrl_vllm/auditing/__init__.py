"""Why do the trainer's log-probabilities differ from the engine's? ``docs/audit.md`` has the method.

``run`` takes a sample of ``rollouts``, and ``rescoring`` scores it with the store's versions. ``causes`` divides the
gap, with the help of ``sampler``, which finds the settings that an engine has sampled with. The user gets a ``report``.
"""
