"""A worker's extension under which a CPU engine may speculate. It is sound only at a temperature of 0."""

import gpu_layout
from spies import Spies

from torchrl_vllm.worker import compat, draft

gpu_layout.install()
compat.samples_wrongly = lambda worker: None


class Extension(Spies):
    def steps(self):
        """Since the last call."""
        if not hasattr(self, "stepped"):
            self.stepped, propose = [], self.model_runner.drafter.propose
            self.model_runner.drafter.propose = lambda *a, **k: self.stepped.append(1) or propose(*a, **k)
        count, self.stepped[:] = len(self.stepped), []
        return count

    def lose_the_draft(self):
        """As a GPU's engine does when it sleeps at level 2."""
        for layer in draft.draft_layers(self).values():
            for parameter in layer.parameters(recurse=False):
                parameter.data.zero_()
