"""Many writers on a small buffer get their own cells back, and no row suffers for it."""

import contextlib
import random

import pytest
import torch
from tensordict import TensorDict

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError
from torchrl_vllm.replay.node import leases
from torchrl_vllm.replay.storage import mapped, warm_cells

WRITERS, ROWS = 10, 4


def batch(first, count=ROWS):
    ids = torch.arange(first, first + count)
    return TensorDict(id=ids, x=ids[:, None].expand(count, 600), batch_size=[count])


@pytest.fixture
def crowd(monkeypatch):
    """Starts a node and its writers. However slow the machine, no cell cools and no lease ends."""
    monkeypatch.setattr(warm_cells, "WARM_SECONDS", 1000)
    monkeypatch.setattr(leases, "IDLE_SECONDS", 1000)
    with contextlib.ExitStack() as stack:

        def start(capacity):
            node = stack.enter_context(ReplayBufferNode(capacity))
            return node, [stack.enter_context(RemoteReplayBuffer(node.serve())) for _ in range(WRITERS)]

        yield start


def rounds(clients, count):
    for client in clients * count:
        client.extend(batch(0))


@pytest.mark.parametrize("capacity", [3, 16, 18])
def test_rows_stay_whole_and_the_files_stay_small(crowd, capacity):
    (node, clients), rng, written = crowd(capacity), random.Random(capacity), 0
    for _ in range(400):
        count = rng.choice([ROWS, ROWS, ROWS, 1, 3])
        rng.choice(clients).extend(batch(written, count))
        written += count
        stored = rng.choice(clients)[:]
        assert sorted(stored["id"].tolist()) == list(range(max(0, written - capacity), written))
        assert (stored["x"] == stored["id"][:, None]).all()
    # Each client also holds the rows that it last read.
    assert node._core.table.space._cells <= capacity + WRITERS * (3 * ROWS + capacity)


@pytest.mark.parametrize(("warm_seconds", "pwrites", "batches_each"), [(1000, 0, 3), (-1, WRITERS, 1)])
def test_only_writers_that_come_back_soon_avoid_pwrite(
    crowd, monkeypatch, warm_seconds, pwrites, batches_each
):
    (node, clients), calls, pwrite = crowd(18), [], mapped.os.pwrite
    monkeypatch.setattr(warm_cells, "WARM_SECONDS", warm_seconds)
    rounds(clients, 6)
    monkeypatch.setattr(mapped, "_SMALLEST_RUN_BYTES", 0)
    monkeypatch.setattr(mapped.os, "pwrite", lambda *arguments: calls.append(1) or pwrite(*arguments))
    rounds(clients, 1)
    assert len(calls) >= pwrites and bool(calls) == bool(pwrites)
    assert node._core.table.space._cells <= 18 + WRITERS * batches_each * ROWS


@pytest.mark.parametrize("cause", ["the disk is full", "their writers are gone"])
def test_kept_cells_go_to_others_when(crowd, monkeypatch, cause):
    node, clients = crowd(16)
    rounds(clients, 6)
    space = node._core.table.space
    before = space._cells

    def full(*_):
        raise ReplayError("No space left")

    if cause == "the disk is full":
        monkeypatch.setattr(node._core.table.files.cells, "allocate", full)
        count = 16
    else:
        node._core.leases._sweep(float("inf"), space)
        count = before - 16
    node.extend(batch(100, count))
    assert space._cells == before and node["id"].min() >= 100
