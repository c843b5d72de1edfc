"""Several nodes as one buffer."""

import contextlib
import pickle
import threading
import time

import pytest
import torch
from helpers import wait_until
from tensordict import TensorDict, lazy_stack

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError
from torchrl_vllm.net.channel import reserved_port
from torchrl_vllm.replay.client import routes, sharded
from torchrl_vllm.replay.protocol import CommitRows, WriteRows

ONCE = {"consume_after_n_samples": 1}


def rows(ids, **shared):
    return lazy_stack(
        [TensorDict(id=i, tokens=torch.full((1 + i % 5,), i), note=str(i), **shared) for i in ids]
    )


def ids(batch):
    assert all(
        row["tokens"].eq(row["id"]).all() and row["note"] == str(int(row["id"])) for row in batch.unbind(0)
    )
    return batch["id"].tolist()


@pytest.fixture
def cluster(tmp_path):
    """Starts three nodes. Returns them, a client, and a function that starts one again."""
    with contextlib.ExitStack() as stack:

        def make(**options):
            ports, nodes = [stack.enter_context(reserved_port()) for _ in range(3)], [None] * 3

            def start(number):
                nodes[number] = stack.enter_context(
                    ReplayBufferNode(64, scratch_dir=tmp_path / str(number), **options)
                )
                return nodes[number].serve(port=ports[number])

            client = RemoteReplayBuffer([start(number) for number in range(3)], timeout=3)
            return nodes, stack.enter_context(pickle.loads(pickle.dumps(client))), start

        yield make


def test_writes_are_spread_and_an_index_names_its_node(cluster, monkeypatch):
    nodes, buffer, _ = cluster()
    index = torch.cat([buffer.extend(rows([i, i + 1], reward=0)) for i in (0, 2, 4)])
    monkeypatch.setattr(routes, "_PIECE_BYTES", 1)
    with pytest.raises(ValueError, match="'id'"):
        buffer.extend(lazy_stack([*rows(range(5)).unbind(0), rows([9])[0].set("id", torch.zeros(2))]))
    assert [len(node) for node in nodes] == [2, 2, 2]
    index = torch.cat([index, buffer.extend(rows(range(6, 21), reward=0))])
    assert [len(node) for node in nodes] == [7, 7, 7] and (len(buffer), buffer.storage.max_size) == (21, 192)
    assert ids(buffer[index.flip(0)]) == list(range(20, -1, -1)) and sorted(ids(buffer[:])) == list(range(21))
    batch = buffer.sample(30, layout="jagged")
    assert batch["tokens"].offsets().diff().equal(1 + batch["id"] % 5)
    late = {"reward": batch["id"] / 2}
    assert buffer.update_if_present(
        index=batch["index"], generation=batch["index_generation"], patch=late
    ).updated.all()
    assert buffer[batch["index"]]["reward"].equal(late["reward"])
    with pytest.raises(ValueError, match="only once"):
        RemoteReplayBuffer([buffer.address[0]] * 2)


@pytest.mark.parametrize("options", [{}, {"alpha": 1.0, "beta": 1.0}], ids=str)
def test_sampling_is_over_rows_and_not_over_nodes(cluster, options):
    torch.manual_seed(0)
    nodes, buffer, _ = cluster(**options)
    for node, own in zip(nodes, ([1], [2, 3, 4]), strict=False):
        node.extend(
            TensorDict(id=torch.tensor(own), td_error=torch.tensor(own).float(), batch_size=[len(own)])
        )
    batch = buffer.sample(8000)
    shares = [0.1, 0.2, 0.3, 0.4] if options else [0.25] * 4
    assert (batch["id"].bincount()[1:] / 8000).tolist() == pytest.approx(shares, abs=0.03)
    if options:
        assert torch.allclose(batch["priority_weight"], 1 / batch["td_error"])
        buffer.update_priority(batch["index"], (batch["id"] == 3).float())
        assert set(buffer.sample(50)["id"].tolist()) == {3}


def test_groups_stay_on_one_node_and_come_oldest_first(cluster):
    _, buffer, _ = cluster(group_key="query", group_size=2, **ONCE)
    for half in (0, 1):
        with RemoteReplayBuffer(buffer.address) as writer:
            for query in range(12):
                writer.extend(rows([2 * query + half], query=f"q{query}"))
    with buffer.take(8, order="oldest") as batch:
        assert ids(batch) == list(range(8))
    with pytest.raises(ZeroDivisionError), buffer.take(16):
        raise ZeroDivisionError
    with buffer.take(max_tokens=20) as batch:
        assert 11 < sum(1 + i % 5 for i in ids(batch)) <= 20
    assert sorted(ids(batch) + ids(buffer.sample(24))) == list(range(8, 24))


def test_a_budget_of_tokens_over_nodes_is_drawn_as_offered_also_after_a_race(cluster, monkeypatch):
    nodes, buffer, _ = cluster(**ONCE)
    for first in range(0, 150, 10):
        buffer.extend(rows(range(first, first + 10)))
    collect, outcomes, rival = sharded.ShardedClient._collect, [], []

    def watched(*arguments):
        for node in nodes if rival and rival.pop() else ():
            node.sample(1)
        outcomes.append(collect(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(sharded.ShardedClient, "_collect", watched)
    for turn in range(40):
        rival += [True] * (turn >= 20)
        with pytest.raises(ZeroDivisionError), buffer.take(max_tokens=7) as batch:
            raise ZeroDivisionError
        assert (turn < 20) * 2 < sum(1 + i % 5 for i in ids(batch)) <= 7
    assert all(outcomes[:20])


def test_the_rest_serve_while_a_node_is_down_and_its_rows_return(cluster):
    nodes, buffer, start = cluster(**ONCE)
    for first in range(0, 12, 2):
        buffer.extend(rows([first, first + 1]))
    with buffer.take(9) as taken:
        nodes[0].close()
    for first in range(12, 18, 2):
        buffer.extend(rows([first, first + 1]))
    assert buffer.stats()["nodes_up"] == 2
    others = ids(buffer.sample(64))
    start(0)
    wait_until(lambda: not buffer.stats()["claimed"])
    rest = ids(buffer.sample(64)) if len(buffer) else []
    assert sorted(ids(taken) + others + rest) == list(range(18))
    for node in nodes:
        node.close()
    with pytest.raises(TimeoutError, match="None of the replay nodes"):
        buffer.sample(1, timeout=0)


def test_a_frozen_node_costs_one_wait(cluster):
    nodes, buffer, _ = cluster()
    for first in range(3):
        buffer.extend(rows([first]))
    with nodes[1]._core.locked():
        assert len(buffer) == 2
        threads, began = threading.active_count(), time.monotonic()
        for first in range(3, 23):
            buffer.extend(rows([first]))
        assert time.monotonic() - began < 20 and threading.active_count() < threads + 10
    wait_until(lambda: len(buffer) == 23)


def test_a_write_in_doubt_goes_only_to_the_same_node(cluster, monkeypatch):
    _, buffer, _ = cluster()
    with monkeypatch.context() as patch, pytest.raises(ReplayError):
        for connection in buffer._connection.nodes:

            def lossy(request, timeout, call=connection.transport.ask):
                reply = call(request, timeout)
                if isinstance(request, WriteRows | CommitRows):
                    raise ConnectionError("lost")
                return reply

            patch.setattr(connection.transport, "ask", lossy)
            patch.setattr(connection, "timeout", 0.2)
        buffer.extend(rows([0, 1]))
    assert ids(buffer[buffer.extend(rows([0, 1]))]) == [0, 1] and len(buffer) == 2


@pytest.mark.parametrize("first", [True, torch.tensor(1, dtype=torch.int32)], ids=str)
def test_a_key_has_one_dtype_on_all_nodes_also_on_one_that_was_down(cluster, first):
    nodes, buffer, start = cluster()
    buffer.extend(rows([0]))
    nodes[2].close()
    buffer.extend(rows([1], flag=first))
    start(2)
    with RemoteReplayBuffer(buffer.address) as newcomer:
        for _ in nodes:
            with pytest.raises(ValueError, match=r"'flag' has dtype torch\.int64"):
                newcomer.extend(rows([2], flag=2**40 + 5))


def test_whole_groups_pass_over_a_node_that_is_down_or_full(cluster):
    nodes, buffer, start = cluster(group_key="query", group_size=2, **ONCE)
    nodes[1].close()
    for first in range(0, 192, 32):
        if first == 128:
            start(1)
        buffer.extend(lazy_stack([rows([i], query=i // 2)[0] for i in range(first, first + 32)]), timeout=0)
    assert sorted(ids(buffer.sample(192))) == list(range(192))
