"""From rows to a loss, at the cost of their distinct tokens.

``batches`` cuts ``rows`` into micro-batches. The ``actor`` lays each out as a ``forest``, in which a shared prefix
stands once, and runs the model on it with the ``attention`` that this needs. ``taps`` stops the model before its
logits, and the ``head`` makes log-probabilities of what it has by then. The ``probe`` finds out what a model can
take.
"""
