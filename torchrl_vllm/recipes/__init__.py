"""GRPO, end to end: what ``torchrl-vllm train`` runs. ``grpo`` has the loop, and ``leader`` the first rank's part.

A ``task`` reads the ``prompts``, and their ``position`` says which are still to come. The ``schedule`` starts them,
``rollouts`` plays them on an ``EpisodeCollector`` with the user's ``rewards``, and they wait in the replay node as
``stored_groups``. The ``feed`` takes each step's, the ``learner`` applies one of the ``losses`` within its
``memory``, and ``outputs`` keeps the results, with those of ``evaluation``. The ``supervisor`` has the processes.
"""
