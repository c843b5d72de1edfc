"""Batches as GRPO wants them, and rows that are consumed only when the trainer says so."""

import gc

import pytest
import torch
from helpers import wait_until
from tensordict import TensorDict, lazy_stack
from torchrl.objectives.llm import MCAdvantage

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError
from torchrl_vllm.net.threads import background
from torchrl_vllm.replay.protocol import DrawRows, EndClaim

ONCE = {"consume_after_n_samples": 1}


def rows(*ids, **shared):
    return lazy_stack(
        [TensorDict(id=i, tokens=torch.arange(1 + i), **{"weight_version": 0, **shared}) for i in ids]
    )


def ids(batch):
    return sorted(batch["id"].tolist())


@pytest.mark.parametrize("options", [ONCE, {}], ids=str)
def test_only_whole_groups_are_handed_out(connect, options):
    buffer = connect(20, group_key="query", group_size=3, **options)
    buffer.extend(rows(0, 1, query="a"))
    buffer.extend(rows(2, query="b"))
    with pytest.raises(TimeoutError):
        buffer.sample(3, timeout=0)
    buffer.extend(rows(3, 4, query="b"))
    assert buffer.sample(6)["id"].tolist() == [2, 3, 4]
    buffer.extend(rows(6, query="a"))
    assert buffer.sample(3, order="oldest")["id"].tolist() == [0, 1, 6]
    with pytest.raises(ValueError, match="multiple"):
        buffer.sample(4)
    with pytest.raises(ValueError, match="lacks 'query'"):
        buffer.extend(rows(7))
    assert buffer.write_count == 6


def test_a_stale_row_takes_its_group_with_it_and_is_counted_apart(tmp_path):
    options = {"scratch_dir": tmp_path, "group_key": "group", "group_size": "size", **ONCE}
    with ReplayBufferNode(20, **options) as node:
        node.extend(rows(0, group=1, size=2))
        node.extend(rows(1, group=1, size=2, weight_version=5))
        node.extend(rows(2, 3, 4, group=2, size=3, weight_version=5))
    with ReplayBufferNode(20, **options) as node:
        assert ids(node.sample(groups=1, min_version=5)) == [2, 3, 4]
        assert [node.stats()[key] for key in ("length", "sample_count", "dropped_count")] == [0, 3, 2]


def test_oldest_first_by_a_budget_of_tokens(connect):
    buffer = connect(4, drop_oldest=True, **ONCE)
    buffer.extend(rows(9, 9, 2, 3))
    buffer.extend(rows(4, 19))
    assert buffer.stats()["overwritten_count"] == 2
    assert buffer.sample(max_tokens=13, order="oldest", timeout=5)["id"].tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match="20 tokens"):
        buffer.sample(max_tokens=13)
    with pytest.raises(TimeoutError):
        buffer.sample(max_tokens=21, timeout=0)
    assert ids(buffer.sample(max_tokens=21)) == [19]


def test_batches_are_balanced_over_ranks():
    lengths = (torch.randn(64, generator=torch.manual_seed(0)).exp() * 200).long().tolist()
    with ReplayBufferNode(64, **ONCE) as node:
        node.extend(rows(*lengths))
        with pytest.raises(ValueError, match="balanced"):
            node.sample(2, balance=4)
        parts = node.sample(64, balance=4, layout="jagged")
    loads = [len(part["tokens"].values()) for part in parts]
    least = max(lengths) + sum(sorted(lengths)[:15]) + 16  # For the part with the longest row.
    assert [len(part) for part in parts] == [16] * 4 and max(loads) < 1.02 * max(least, sum(loads) / 4)
    assert sorted(n for part in parts for n in ids(part)) == sorted(lengths)
    assert all(part["tokens"].offsets().diff().equal(part["id"] + 1) for part in parts)


@pytest.mark.parametrize("where", ["clients", "node"])
def test_parts_of_a_group_from_several_clients_get_their_advantages(where):
    def turns(*rewards):
        after = [
            {"reward": torch.tensor([[float(r)]]), "done": torch.ones(1, dtype=torch.bool)} for r in rewards
        ]
        return lazy_stack(
            [
                TensorDict(query="q", tokens=torch.arange(r + 1), next=n)
                for r, n in zip(rewards, after, strict=True)
            ]
        )

    def transform(here):
        return MCAdvantage(4) if here == where else None

    with ReplayBufferNode(8, transform=transform("node")) as node:
        one, other = (RemoteReplayBuffer(node.serve(), transform=transform("clients")) for _ in range(2))
        one.extend(turns(1, 1))
        other.extend(turns(1, 1))  # Equal lengths must not become the only ones.
        node.empty()
        assert not len(one.extend(turns(0, 1)))
        assert len(other.extend(turns(2, 3))) == 4
        advantages = torch.stack([row["advantage"].squeeze() for row in node.storage[:].unbind(0)])
        assert advantages.tolist() == pytest.approx(
            (torch.arange(4) - 1.5) / torch.arange(4.0).std(), abs=1e-4
        )


def test_leaving_the_block_consumes_and_an_exception_gives_back(connect):
    buffer = connect(4, drop_oldest=True, **ONCE)
    buffer.extend(rows(0, 1, 2, 3))
    with pytest.raises(KeyboardInterrupt), buffer.take(3, timeout=5):
        assert (len(buffer), buffer.stats()["claimed"]) == (1, 3)
        raise KeyboardInterrupt
    with buffer.take(3, order="oldest") as batch:
        with pytest.raises(TimeoutError, match="claimed"):
            buffer.extend(rows(4, 5), timeout=0)
        buffer.extend(rows(6))
        assert ids(buffer[batch["index"]]) == ids(batch) == [0, 1, 2]
    with pytest.raises(TimeoutError), buffer.take(2, timeout=0):
        pass
    assert ids(buffer.sample(4)) == [6]
    with pytest.raises(ValueError, match="consume_after_n_samples"), connect(4).take(1, timeout=0):
        pass


def test_a_claim_ends_at_its_expiry():
    with ReplayBufferNode(4, **ONCE) as node, RemoteReplayBuffer(node.serve()) as client:
        node.extend(rows(0, 1))
        with pytest.raises(ReplayError, match="expired"), client.take(1, expiry=0.05):
            wait_until(lambda: len(node) == 2)


def test_writers_wait_for_a_full_node_and_no_row_is_lost(connect):
    buffer = connect(4, **ONCE)
    buffer.extend(rows(0, 1, 2))
    with pytest.raises(TimeoutError, match=r"3 rows that nobody has read.*drop_oldest=True"):
        buffer.extend(rows(3, 4), timeout=0)
    with pytest.raises(ValueError, match="capacity of 4"):
        buffer.extend(rows(*range(5)))
    writing = background(lambda: [buffer.extend(rows(i, i + 1)) for i in range(3, 13, 2)])
    seen = [int(buffer.sample(1, order="oldest", timeout=30)["id"]) for _ in range(13)]
    assert writing.result(30) and seen == list(range(13)) and not buffer.stats()["overwritten_count"]


def test_prefetched_rows_keep_their_place_until_they_are_handed_out():
    with ReplayBufferNode(8, **ONCE) as node:
        node.extend(rows(*range(6)))
        with RemoteReplayBuffer(node.serve(), 2, prefetch=2) as client:
            first = ids(client.sample())
            wait_until(lambda: not len(node))
            node.extend(rows(6, 7, 8, 9))
        assert sorted(first + ids(node.sample(8))) == list(range(10))


def test_a_client_that_is_dropped_gives_back_what_it_has_prefetched():
    with ReplayBufferNode(8, **ONCE) as node:
        node.extend(rows(*range(6)))
        client = RemoteReplayBuffer(node.serve(), 2, prefetch=2)
        client.sample()
        wait_until(lambda: not len(node))
        del client
        wait_until(lambda: gc.collect() >= 0 and len(node) == 4)


def test_a_rewind_to_before_consumed_rows_is_refused(tmp_path):
    with ReplayBufferNode(8, scratch_dir=tmp_path, **ONCE) as node:
        node.extend(rows(*range(4)))
        for step in (1, 2, 3):
            with node.take(1, step=step, order="oldest"):
                pass
        node.acknowledge(2)
    with ReplayBufferNode(8, scratch_dir=tmp_path) as node:
        with pytest.raises(ReplayError, match="step 1: the rows of step 2 were acknowledged"):
            node.rewind(1)
        assert node.stats()["held"] == 1
        node.rewind(1, force=True)
        node.rewind(1)
        assert ids(node.sample(4)) == [2, 3]


@pytest.mark.parametrize("lost", [DrawRows, EndClaim])
def test_a_lost_reply_changes_nothing(lost, monkeypatch):
    with ReplayBufferNode(4, **ONCE) as node, RemoteReplayBuffer(node.serve()) as client:
        node.extend(rows(0, 1, 2, 3))
        call, losses = client._connection.transport.ask, [1]

        def lossy(request, timeout):
            reply = call(request, timeout)
            if isinstance(request, lost) and losses and losses.pop():
                raise ConnectionError("lost")
            return reply

        monkeypatch.setattr(client._connection.transport, "ask", lossy)
        with client.take(2) as batch:
            pass
        assert not losses and sorted(ids(batch) + ids(node.sample(4))) == [0, 1, 2, 3]


def test_claims_and_steps_outlive_the_node_and_a_rewind_gives_each_row_once(tmp_path, port):
    def restart(old=None):
        if old is not None:
            old.close()
        node = ReplayBufferNode(8, scratch_dir=tmp_path, **ONCE)
        return node, node.serve(port=port)

    node, address = restart()
    with RemoteReplayBuffer(address) as client:
        client.extend(rows(*range(8)))
        for step in (1, 2, 3):
            with client.take(2, step=step, order="oldest"):
                node, _ = restart(node)
                assert client.stats()["claimed"] == 2
        client.acknowledge(1)
        client.rewind(0, trainer="another")
        assert (len(client), client.stats()["held"]) == (2, 4)
        with pytest.raises(ReplayError, match="expired"), client.take(1, step=4):
            client.rewind(
                2
            )  # The trainer's successor, from a checkpoint that was saved but not acknowledged.
            node, _ = restart(node)
        assert ids(client.sample(8)) == [4, 5, 6, 7] and client.stats()["held"] == 0
    node.close()
