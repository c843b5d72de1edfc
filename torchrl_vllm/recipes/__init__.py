"""GRPO, end to end: what ``torchrl-vllm train`` runs. ``grpo`` has the loop, and ``leader`` the first rank's part.

``config`` reads the ``keys``, and ``user_code`` the functions that they name. The ``supervisor`` starts the
processes, with ``sharing`` of GPUs, and the ``ranks`` begin by ``loading`` the model.

A ``task`` reads the ``prompts``, also from ``data_sets``, as ``conversations``. Their ``position`` says which are
still to come; ``format1`` reads an older one. The ``schedule`` starts them, and ``rollouts`` plays them on an
``EpisodeCollector``. They are scored by ``answers``, or by the user's ``rewards``, for which ``reward_workers`` each
have a ``reward_process``, and wait in the replay node as ``stored_groups``. The ``feed`` takes each step's, and the
``learner`` applies one of the ``losses`` within its ``memory``.

``metrics`` and ``evaluation`` go to ``progress``, ``plots`` and the other ``outputs``, which the ``inventory``
lists. ``export`` makes a model of a checkpoint. With a store, some rows are kept to be ``audited``.
"""
