"""Ragged rows in every layout, keys that only some rows have, and the room that they take."""

import os
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torchrl.data import TensorDictMaxValueWriter
from torchrl.data.llm import History

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode
from torchrl_vllm.replay.storage import mapped
from torchrl_vllm.replay.storage.gaps import Gaps


def row(n, **more):
    entries = {"n": n, ("tokens", "full"): torch.arange(n), "experts": torch.full((n, 2, 3), n % 100).byte()}
    return TensorDict({**entries, "text": "é" * n, ("next", "reward"): torch.full((1, 1), n / 2), **more})


def jagged(lengths):
    def nested(key):
        return torch.nested.nested_tensor([row(n)[key] for n in lengths], layout=torch.jagged)

    n = torch.tensor(lengths)
    entries = {key: nested(key) for key in (("tokens", "full"), "experts")}
    entries |= {
        "n": n,
        "text": NonTensorStack(*("é" * n for n in lengths)),
        ("next", "reward"): n.view(-1, 1, 1) / 2,
    }
    return TensorDict(entries, [len(lengths)])


@pytest.mark.parametrize("first", ["lazy", "jagged"])
def test_every_layout_in_and_out(connect, first):
    buffer, writes = (
        connect(20),
        {"lazy": lazy_stack([row(3), row(0), row(90)]), "jagged": jagged([1, 40, 0])},
    )
    buffer.extend(writes.pop(first))
    buffer.extend(writes.popitem()[1])
    buffer.extend(buffer.sample(3, layout="jagged"))
    for stored in buffer.sample(20).unbind(0):
        assert (stored.exclude("index", "index_generation") == row(int(stored["n"]))).all()

    batch = buffer.sample(20, layout="jagged")
    expected, tokens = jagged(batch["n"].tolist()), batch["tokens", "full"]
    assert type(batch) is TensorDict and tokens.layout == torch.jagged
    for key in (("tokens", "full"), "experts"):
        assert batch[key].values().equal(expected[key].values()) and batch[key].offsets().equal(
            tokens.offsets()
        )
    assert batch["next", "reward"].equal(expected["next", "reward"])
    assert (
        list(batch["text"])
        == list(expected["text"])
        == list(pickle.loads(pickle.dumps(batch.get("text"))).tolist())
    )
    assert batch.get("text")[3].data == "é" * int(batch["n"][3]) and batch.clone()["text"] == batch["text"]

    batch = buffer.sample(20, layout="padded")
    steps = torch.arange(batch["n"].max())
    assert batch["lengths", "tokens", "full"].equal(batch["n"])
    assert batch["tokens", "full"].equal(steps * (steps < batch["n"][:, None]))
    assert batch["experts"].shape == (20, len(steps), 2, 3)


def test_keys_of_equal_lengths_multiply_and_histories_go_round():
    def turn(n):
        history = History.from_chats([[{"role": "user", "content": "x"}] * n])[0]
        return TensorDict(logp=torch.ones(n), mask=torch.arange(n) > 0, history=history)

    with ReplayBufferNode(8) as node:
        node.extend(lazy_stack([turn(1), turn(3)]))
        batch = node.sample(2, order="oldest", layout="jagged")
        assert (batch["logp"] * batch["mask"]).values().tolist() == [0, 0, 1, 1]
        assert batch["logp"].to_padded_tensor(0).tolist() == [[1, 0, 0], [1, 1, 1]]
        node.extend(batch)
        assert [(type(r["history"]), len(r["history"])) for r in node[2:].unbind(0)] == [
            (History, 1),
            (History, 3),
        ]
        with pytest.raises(ValueError, match="layout"):
            node.sample(1, layout="nested")


def test_python_does_nothing_for_each_row():
    def calls(count):
        batch, made = jagged([70 + n % 9 for n in range(count)]), []
        with ReplayBufferNode(2 * count) as node:
            node.extend(batch)
            node.sample(count, layout="jagged")
            sys.setprofile(lambda *_: made.append(1))
            node.extend(batch)
            node.sample(count, layout="jagged")["text"]
            sys.setprofile(None)
        return len(made)

    calls(4)
    assert calls(500) < calls(20) + 200


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    "key,shape",
    [("experts", shape) for shape in [(1, 3, 2), (9, 3, 2), (9, 6), (0,), (0, 2, 4), ()]]
    + [(("tokens", "full"), shape) for shape in [(), (2, 1), (0, 1)]]
    + [("n", (1,)), ("n", (0,))],
)
def test_one_row_of_the_wrong_shape_is_refused_by_its_key(key, shape, place):
    with ReplayBufferNode(8) as node:
        node.extend(lazy_stack([row(2), row(5)]))
        rows = [row(3), row(3)]
        rows[place][key] = rows[place][key].new_zeros(shape)
        with pytest.raises(ValueError, match=f"{key[0]}.* has rows of shape"):
            node.extend(lazy_stack(rows))
        assert len(node) == 2


def test_rows_may_list_their_keys_in_any_order():
    with ReplayBufferNode(8) as node:
        backwards = TensorDict(dict(reversed(list(row(5).items()))))
        node.extend(lazy_stack([row(2), backwards]))
        for stored, n in zip(node[:].unbind(0), (2, 5), strict=True):
            assert (stored.exclude("index", "index_generation") == row(n)).all()


def test_keys_that_only_some_rows_have(connect):
    buffer = connect(8)
    buffer.extend(lazy_stack([row(2, bonus=1.5), row(3)]))
    buffer.extend(
        lazy_stack([row(4, tool={"name": "ls", "ids": torch.arange(2)}), row(5).exclude("text", "next")])
    )
    rows = buffer[:].unbind(0)
    assert [sorted({"bonus", "tool", "text", "next"} & set(r.keys())) for r in rows] == [
        ["bonus", "next", "text"],
        ["next", "text"],
        ["next", "text", "tool"],
        [],
    ]
    buffer.update_if_present(
        index=[1], generation=buffer.generations_of([1]), patch={"bonus": torch.tensor([7.0])}
    )
    batch = buffer.sample(4, order="oldest", layout="padded")
    assert batch["bonus"].tolist() == [1.5, 7, 0, 0] and batch["present", "bonus"].tolist() == [
        True,
        True,
        False,
        False,
    ]
    assert batch["lengths", "tool", "ids"].tolist() == [0, 0, 2, 0] and batch["tool", "name"] == [
        None,
        None,
        "ls",
        None,
    ]
    with pytest.raises(ValueError, match="'tool' is a value in some rows"):
        buffer.extend(lazy_stack([row(1, tool="ls")]))


def test_a_client_that_has_not_heard_of_a_key_leaves_no_trace_of_it(tmp_path):
    with ReplayBufferNode(2, scratch_dir=tmp_path) as node, RemoteReplayBuffer(node.serve()) as client:
        client.extend(lazy_stack([row(1)]))
        for _ in range(3):
            node.extend(lazy_stack([row(2, ids=torch.arange(9), bonus=1.0)] * 2))
        client.extend(lazy_stack([row(3)]))
        assert sorted((int(r["n"]), "ids" in r, "bonus" in r) for r in client[:].unbind(0)) == [
            (2, 1, 1),
            (3, 0, 0),
        ]
    with ReplayBufferNode(2, scratch_dir=tmp_path) as node:
        assert sorted(len(r.get("ids", ())) for r in node[:].unbind(0)) == [0, 9]


@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_a_float_reward_after_an_integer_one(connect, stack, shape):
    buffer = connect(8)
    for rewards in ([1, 0], [0.5], [2], [0.25]):
        buffer.extend(stack([TensorDict(reward=torch.tensor(value).view(shape)) for value in rewards]))
    buffer.extend(lazy_stack([TensorDict(reward=torch.tensor(value).view(shape)) for value in (3, 0.75)]))
    late = {"reward": torch.full((1, *shape), 0.125)}
    buffer.update_if_present(index=[1], generation=buffer.generations_of([1]), patch=late)
    assert buffer["reward"].flatten().tolist() == [1, 0.125, 0.5, 2, 0.25, 3, 0.75]


def test_a_late_reward_leaves_the_tokens_where_they_are(monkeypatch):
    written, pwrite = [], os.pwrite
    with ReplayBufferNode(4) as node, RemoteReplayBuffer(node.serve()) as client:
        index = client.extend(lazy_stack([row(50_000), row(60_000)]))
        before = (node.scratch_dir / "heap").stat().st_blocks
        monkeypatch.setattr(mapped, "_SMALL_FILE_BYTES", 0)
        monkeypatch.setattr(os, "pwrite", lambda *arguments: written.append(1) or pwrite(*arguments))
        for value in range(30):
            client.sample(2)  # It holds the earlier cells.
            patch = {("next", "reward"): torch.full((2, 1, 1), float(value))}
            assert node.update_if_present(
                index=index, generation=node.generations_of(index), patch=patch
            ).updated.all()
        assert not written and (node.scratch_dir / "heap").stat().st_blocks <= before + 16
        assert client[1]["tokens", "full"].equal(torch.arange(60_000)) and client[1]["next", "reward"] == 29


@pytest.mark.parametrize("options", [dict, lambda: {"writer": TensorDictMaxValueWriter(rank_key="score")}])
def test_the_disk_holds_less_than_twice_the_rows(options):
    rng = np.random.default_rng(0)
    with ReplayBufferNode(256, **options()) as node:
        for step in range(60):
            lengths, scores = rng.integers(100, 4000, 32).tolist(), (rng.random(32) + step / 20).tolist()
            node.extend(
                lazy_stack(
                    [TensorDict(x=torch.full((n,), n), score=s) for n, s in zip(lengths, scores, strict=True)]
                )
            )
        rows = [row["x"] for row in node[:].unbind(0)]
        assert all(x.eq(len(x)).all() for x in rows)
        assert sum(file.stat().st_size for file in node.scratch_dir.iterdir()) < 2 * sum(
            x.nbytes for x in rows
        )


@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 60), max_size=12), st.randoms(use_true_random=False)), max_size=25
    )
)
def test_no_byte_of_the_heap_is_given_out_twice_or_lost(steps):
    gaps, held = Gaps(np.zeros((0, 2), np.int64), 0, lambda size: None), []
    for sizes, rng in steps:
        held += zip(gaps.take(np.array(sizes, np.int64)).tolist(), sizes, strict=True)
        used = [byte for start, size in held for byte in range(start, start + size)]
        assert len(set(used)) == len(used) and max(used, default=-1) < gaps.end
        rng.shuffle(held)
        freed, held = held[len(held) // 2 :], held[: len(held) // 2]
        gaps.free(*np.array(freed, np.int64).reshape(-1, 2).T)
    gaps.free(*np.array(held, np.int64).reshape(-1, 2).T)
    assert gaps.end == 0
