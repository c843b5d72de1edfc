"""What the tests of a trainer on a GPU share."""

import copy

import torch
from helpers import PROBES
from objective_parts import make_row

from torchrl_vllm.protocol.parameter_server import CloseVersion, OpenVersion, ReadTensor
from torchrl_vllm.recipes.losses import weighed

ROWS = [
    (PROBES[0], range(4, 12), 1.0),
    (PROBES[0][:6] + PROBES[1], range(4, 11), -0.5),
    (PROBES[1], [3, 4], 2.0),
]


def step(learner, rows=ROWS):
    episodes = [[make_row(*row)] for row in rows]
    return learner.step([weighed(learner._config, episodes)], 1, 0)


def published(server):
    """The tensors that a ``ParameterServer`` holds."""
    opened = server._client.ask(OpenVersion(), 60)
    names = [spec.name for spec in opened.manifest.specs]
    tensors = {name: server._client.ask(ReadTensor(opened.reader, name), 60).clone() for name in names}
    server._client.ask(CloseVersion(opened.reader), 60)
    return tensors


def check_published(server, plain):
    """``plain`` is a model on the host, whose LoRA PEFT itself merges."""
    merged = copy.deepcopy(plain).merge_and_unload() if hasattr(plain, "peft_config") else plain
    torch.testing.assert_close(published(server), merged.state_dict(), rtol=1e-5, atol=1e-6)
