"""A trainer gives the replay buffer what it has, which is on its GPU."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import PrioritizedSampler

from torchrl_vllm import ReplayBufferNode
from torchrl_vllm.net import frames
from torchrl_vllm.replay.node.table import Table

pytestmark = pytest.mark.gpu(1)


def test_a_message_may_hold_a_tensor_of_the_gpu(cuda):
    sent = bytearray().join(frames.encode({"values": torch.arange(5, device=cuda)}))
    assert frames.read(memoryview(sent))["values"].tolist() == [0, 1, 2, 3, 4]


def test_rows_indices_and_priorities(cuda, monkeypatch):
    def on_the_host(self, slots, cells, priority, prioritize=Table.prioritize):
        assert priority is None or priority.is_cpu  # TorchRL's trees are there.
        prioritize(self, slots, cells, priority)

    monkeypatch.setattr(Table, "prioritize", on_the_host)
    tokens, ends = torch.arange(6, device=cuda), torch.tensor([0, 1, 3, 6], device=cuda)
    rows = {"tokens": torch.nested.nested_tensor_from_jagged(tokens, ends), "n": torch.arange(3, device=cuda)}
    with ReplayBufferNode(3, batch_size=8, sampler=PrioritizedSampler(3, 1.0, 1.0)) as node:
        node.extend(TensorDict(rows, [3]))
        assert [node[n]["tokens"].tolist() for n in range(3)] == [[0], [1, 2], [3, 4, 5]]
        node.update_priority(torch.arange(3, device=cuda), torch.tensor([0.0, 1, 0], device=cuda))
        batch = node.sample()
        assert batch["n"].tolist() == [1] * 8
        node.update_priority([2], 1.0)
        scored = batch.select("index", "index_generation").set("td_error", torch.zeros(8))
        node.update_tensordict_priority(scored.to(cuda))
        assert node.sample()["n"].tolist() == [2] * 8
