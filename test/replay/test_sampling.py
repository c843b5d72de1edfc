"""TorchRL's samplers and writers through the service, and flow control."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import wait_until
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import PrioritizedSampler, SamplerWithoutReplacement, SliceSampler, TensorDictMaxValueWriter
from torchrl.data.replay_buffers.samplers import PromptGroupSampler
from torchrl.envs import PendulumEnv

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode
from torchrl_vllm.replay.trees import MinTree, SumTree


def rows(count, start=0, **more):
    ids = torch.arange(start, start + count)
    return TensorDict(id=ids, weight_version=ids // 4, **more, batch_size=[count])


def test_without_replacement_iterates_one_epoch(connect):
    buffer = connect(20, 4, sampler=SamplerWithoutReplacement())
    buffer.extend(rows(10))
    for _ in range(2):
        assert sorted(torch.cat([batch["id"] for batch in buffer]).tolist()) == list(range(10))


def test_slices_stay_within_a_trajectory(connect):
    buffer = connect(40, sampler=SliceSampler(slice_len=3, traj_key="episode"))
    buffer.extend(rows(30, episode=torch.arange(30) // 5))
    batch = buffer.sample(12).reshape(4, 3)
    assert (batch["id"].diff() == 1).all() and (batch["episode"].diff() == 0).all()


def test_prompt_groups(connect):
    buffer = connect(12, sampler=PromptGroupSampler(samples_per_group=4))
    for version in range(5):
        group = [
            TensorDict(query=f"q{version}", tokens=torch.arange(n), weight_version=version)
            for n in range(1, 5)
        ]
        buffer.extend(lazy_stack(group))
        batch = buffer.sample(4)
        assert len(set(batch["query"])) == 1
    assert {buffer.sample(4, min_version=3)[0]["query"] for _ in range(30)} == {"q3", "q4"}


def test_consume_once(connect):
    buffer = connect(12, consume_after_n_samples=1)
    buffer.extend(rows(12))
    assert sorted(buffer.sample(4, min_version=2)["id"].tolist()) == [8, 9, 10, 11]
    assert len(buffer) == 0
    buffer.extend(rows(6, 20))
    assert sorted(torch.cat([buffer.sample(3)["id"] for _ in range(2)]).tolist()) == list(range(20, 26))


def test_the_max_value_writer_keeps_the_best(connect):
    buffer = connect(3, writer=TensorDictMaxValueWriter(rank_key="id"))
    for ids in ([5, 1, 9, 7], [2], [8, 0]):
        buffer.extend(TensorDict(id=torch.tensor(ids), batch_size=[len(ids)]))
    assert sorted(buffer["id"].tolist()) == [7, 8, 9]


def test_priorities(connect):
    np.random.seed(0)
    buffer = connect(4, sampler=PrioritizedSampler(4, alpha=1.0, beta=1.0))
    index = buffer.extend(rows(4, td_error=torch.tensor([1.0, 1, 2, 4])))
    batch = buffer.sample(8000)
    assert (batch["id"].bincount() / 8000).tolist() == pytest.approx([1 / 8, 1 / 8, 1 / 4, 1 / 2], abs=0.02)
    assert torch.allclose(batch["priority_weight"], 1 / batch["td_error"])
    buffer.update_priority(index, torch.tensor([0.0, 0, 1, 0]))
    assert set(buffer.sample(50)["id"].tolist()) == {2}
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priority(index, torch.nan)


@pytest.mark.parametrize("by", ["index", "tensordict"])
def test_a_late_priority_skips_a_replaced_row(connect, by):
    buffer = connect(2, alpha=1.0)
    buffer.extend(rows(2))
    old = buffer.sample(50)
    buffer.extend(rows(1, 7))
    if by == "index":
        buffer.update_priority(old["index"], torch.zeros(50))
    else:
        buffer.update_tensordict_priority(old.set("td_error", torch.zeros(50)))
    assert set(buffer.sample(50)["id"].tolist()) == {7}


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.data())
def test_trees_agree_with_plain_arithmetic(values, data):
    sums, least = SumTree(len(values)), MinTree(len(values))
    sums[np.arange(len(values))] = least[np.arange(len(values))] = values
    start = data.draw(st.integers(0, len(values) - 1))
    stop = data.draw(st.integers(start + 1, len(values)))
    assert (sums.query(start, stop), least.query(start, stop)) == (
        sum(values[start:stop]),
        min(values[start:stop]),
    )
    masses = np.arange(sum(values)) + 0.5
    assert sums.scan_lower_bound(masses).tolist() == np.searchsorted(np.cumsum(values), masses).tolist()


@pytest.mark.parametrize("options", [{}, {"alpha": 0.6}], ids=str)
def test_staleness_bounds_and_disjoint_shards(options):
    with ReplayBufferNode(16, **options) as node:
        node.extend(rows(16))
        assert set(node.sample(200, min_version=3)["id"].tolist()) == {12, 13, 14, 15}
        with pytest.raises(TimeoutError, match="too few rows"):
            node.sample(1, min_version=4, timeout=0.05)
        shards = [
            set(RemoteReplayBuffer(node.serve(), shard=(r, 2)).sample(300)["id"].tolist()) for r in (0, 1)
        ]
        assert not shards[0] & shards[1] and len(shards[0] | shards[1]) == 16


def test_prefetch_draws_ahead():
    with ReplayBufferNode(8) as node, RemoteReplayBuffer(node.serve(), 2, prefetch=3) as buffer:
        node.extend(rows(8))
        assert len(buffer.sample()) == 2
        wait_until(lambda: node.stats()["sample_count"] == 8)
        assert len(buffer.sample()) == 2


def test_forty_waiting_samplers_starve_nobody(connect):
    buffer = connect(8)
    with ThreadPoolExecutor(40) as pool:
        waiting = [pool.submit(buffer.sample, 4, timeout=60) for _ in range(40)]
        buffer.extend(rows(3))
        assert len(buffer) == 3 and not any(future.done() for future in waiting)
        buffer.extend(rows(1))
        assert all(len(future.result()) == 4 for future in waiting)


def test_samples_per_insert_holds_back_either_side(connect):
    buffer = connect(100, samples_per_insert=2, min_size=4)
    buffer.extend(rows(2))
    with pytest.raises(TimeoutError, match="collectors"):
        buffer.sample(1, timeout=0.05)
    buffer.extend(rows(6))
    with pytest.raises(TimeoutError, match="trainers"):
        buffer.extend(rows(1), timeout=0.05)
    counts = collections.Counter()
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(lambda: [buffer.extend(rows(5)) for _ in range(20)])
        while counts["sampled"] < 200:
            counts["sampled"] += len(buffer.sample(8, timeout=30))
            assert abs(2 * (buffer.write_count - 4) - counts["sampled"]) <= 10
        writer.result()


@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector])
def test_a_client_is_a_collectors_replay_buffer(kind):
    with ReplayBufferNode(100) as node:
        envs = PendulumEnv if kind is Collector else [PendulumEnv] * 2
        collector = kind(
            envs, None, frames_per_batch=10, total_frames=20, replay_buffer=RemoteReplayBuffer(node.serve())
        )
        list(collector)
        collector.shutdown()
        assert len(node) == 20
        assert (node.sample(5)["next", "reward"] < 0).all()
