"""From a prompt to rows, over any number of engines.

A ``runner`` starts each prompt's episodes at the right ``pace``, and ``play`` runs them. An agent's ``ask`` comes
through the ``server`` to its ``episode``, one of the open ``episodes``, whose ``dialogue`` takes it from there.
``conversations`` finds our own replies in its messages, and ``planning`` makes the prompt with ``chat``.
``sampling`` settles the options. The ``dispatcher`` of the ``pool`` runs the request as a ``job`` on the engine that
its ``router`` chooses, and ``rescoring`` corrects its log-probabilities if need be. ``decoding`` gives the agent its
reply, which goes into the episode's ``record``. ``groups`` compares the episodes' ``scores``, and ``rows`` are what
a trainer gets.
"""
