"""Groups that lose rows, and the index that finds rows without a scan."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from torchrl_vllm import ReplayBufferNode
from torchrl_vllm.net.threads import background
from torchrl_vllm.replay.node import claim_table
from torchrl_vllm.replay.node.index import Index

GROUPS = {"group_key": "query", "group_size": 4}
ONCE = {"consume_after_n_samples": 1}
either_kind = pytest.mark.parametrize("options", [ONCE, {}], ids=str)


def part(write, count, query=0, **shared):
    values = {"write": write, "query": query, **shared}
    return TensorDict({key: torch.full((count,), value) for key, value in values.items()}, [count])


def groups(node, **options):
    return node.sample(groups=99, order="oldest", **options)["write"].view(-1, 4).tolist()


@either_kind
@pytest.mark.parametrize("sizes", [[4], [2, 2], [3, 1]], ids=str)
@pytest.mark.parametrize("restarts", [False, True])
def test_a_failed_episode_shifts_no_later_group(tmp_path, options, sizes, restarts):
    node = ReplayBufferNode(32, scratch_dir=tmp_path, **GROUPS, **options)
    for write, count in [(0, 3), *((write, count) for write in (1, 2) for count in sizes), *[(3, 1)] * 4]:
        node.extend(part(write, count))
        if restarts:
            node.close()
            node = ReplayBufferNode(32, scratch_dir=tmp_path)
    with node:
        assert node.stats()["dropped_count"] == (3 if options else 0)
        assert groups(node) == [[1] * 4, [2] * 4, [3] * 4]


@pytest.mark.parametrize("options", [{**ONCE, "drop_oldest": True}, {}], ids=str)
def test_a_ring_that_wraps_shifts_no_later_group(tmp_path, options):
    with ReplayBufferNode(11, scratch_dir=tmp_path, **GROUPS, **options) as node:
        for write in range(3):
            node.extend(part(write, 4))
    with ReplayBufferNode(11, scratch_dir=tmp_path) as node:
        node.extend(part(3, 1))
        assert groups(node) == [[1] * 4, [2] * 4]
        node.extend(torch.cat([part(3, 3), *(part(write, 4) for write in (4, 5, 6))]))
        assert groups(node) == [[5] * 4, [6] * 4]


@either_kind
def test_a_patched_key_or_size_moves_rows_to_another_group(options):
    with ReplayBufferNode(16, group_key="query", group_size="size", **options) as node:
        short = node.extend(part(0, 4, size=5))
        node.extend(part(1, 4, query=1, size=4))
        node.update_if_present(
            index=short, generation=node.generations_of(short), patch={"size": torch.full((4,), 4)}
        )
        assert groups(node) == [[0] * 4, [1] * 4]


def test_unfinished_groups_make_way_only_when_no_waiting_can_help(monkeypatch):
    with ReplayBufferNode(10, **GROUPS, **ONCE) as node:
        node.extend(torch.cat([part(0, 3, query=0), part(1, 3, query=1), part(2, 4, query=2)]))
        for seconds in (30.0, 0.0):
            monkeypatch.setattr(claim_table, "STUCK_SECONDS", seconds)
            with pytest.raises(TimeoutError, match="full"):
                node.extend(part(3, 4, query=3), timeout=0)
        writing = background(node.extend, part(3, 4, query=3))
        assert node.sample(8, timeout=30)["write"].sum() == 20
        assert len(writing.result(30)) == 4 and node.stats()["dropped_count"] == 6


def test_a_group_is_as_old_as_its_oldest_row_also_after_a_patch():
    with ReplayBufferNode(16, **GROUPS) as node:
        node.extend(part(0, 4, weight_version=5))
        old = node.extend(part(1, 2, weight_version=1))
        assert groups(node, min_version=5) == [[0] * 4]
        node.extend(part(1, 2, weight_version=6))
        assert groups(node, min_version=5) == [[0] * 4]
        node.update_if_present(
            index=old, generation=node.generations_of(old), patch={"weight_version": torch.tensor([7, 7])}
        )
        assert groups(node, min_version=6) == [[1] * 4]


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("capacity", [5, 700, 20_000])
def test_the_index_answers_as_a_scan_would(capacity, keyed):
    rng, index = np.random.default_rng(capacity), Index(capacity, keyed)
    member, (serials, versions, weights) = np.zeros(capacity, bool), np.zeros((3, capacity), np.int64)
    keys = rng.integers(99, size=capacity) if keyed else np.arange(capacity)
    if keyed:
        index.keys.reshape(-1)[:capacity] = keys
    for turn in range(150):
        count = int(rng.integers(1, capacity // 3 + 1))
        slots = (
            rng.choice(capacity, count, False) if turn % 3 == 0 else (np.arange(count) + turn * 97) % capacity
        )
        member[slots], serials[slots] = (
            rng.random(count) < rng.random() * 2,
            turn * capacity + np.arange(count),
        )
        versions[slots], weights[slots] = (
            turn // 10 + rng.integers(2, size=count),
            rng.integers(9, size=count),
        )
        index.update(slots, serials[slots], member[slots])
        index.set_versions(slots, versions[slots])
        index.set_weights(slots, weights[slots])

        version, shard = [None, turn // 10, 3][rng.integers(3)], [None, (1, 3), (0, 2)][rng.integers(3)]
        chosen = member & (versions >= (version or 0)) & (keys % shard[1] == shard[0] if shard else True)
        expected, selection, wanted = np.flatnonzero(chosen), index.select(version, shard), 1 + turn % 40
        assert (len(index), selection.count) == (member.sum(), len(expected))
        assert selection.mass == weights[chosen].sum() and np.array_equal(selection.slots(), expected)
        assert np.array_equal(selection.oldest(wanted), expected[serials[expected].argsort()][:wanted])
        order = selection.shuffled(capacity, turn)
        assert np.array_equal(np.sort(order), expected)
        assert np.array_equal(selection.shuffled(wanted, turn), order[:wanted])
        assert np.array_equal(
            index.select().below(turn // 10), np.flatnonzero(member & (versions < turn // 10))
        )


def test_a_shuffle_favours_no_slot():
    index = Index(600)
    index.update(np.arange(0, 600, 20), np.arange(30), True)
    firsts = np.concatenate([index.select().shuffled(10, seed) for seed in range(900)])
    assert np.bincount(firsts // 20) == pytest.approx(300, abs=60)
