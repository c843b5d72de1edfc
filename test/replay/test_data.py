"""What goes in comes back exactly; what does not fit is refused whole."""

import contextlib
import errno
import functools
import os
import pickle

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict, lazy_stack
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from torchrl.data.llm import History
from torchrl.envs.transforms import RenameTransform, RewardScaling

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError
from torchrl_vllm.replay.storage import mapped

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint16,
    torch.float16,
]
DTYPES += [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn]


def numbers(start, count):
    ids = torch.arange(start, start + count)
    return TensorDict(
        {"id": ids, "obs": ids[:, None].expand(-1, 3).float(), ("next", "reward"): ids[:, None] / 2}, [count]
    )


def turn(length, text="hé\0\ud800"):
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": "x" * length}][
        : 1 + length % 2
    ]
    return TensorDict(
        tokens=torch.arange(length), text=NonTensorData(text), history=History.from_chats([chat])[0]
    )


@pytest.mark.parametrize("ragged", [False, True])
def test_large_files_take_whole_runs_and_scattered_cells(connect, monkeypatch, ragged):
    """They are written with pwrite, which may also write less than it is given."""
    pwrite, calls = os.pwrite, []
    monkeypatch.setattr(mapped, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: calls.append(at) or pwrite(fd, data[:50_000], at))
    buffer, expected = connect(11), {}
    for count in (4, 7, 3, 5, 2, 6, 9):
        rows = [TensorDict(x=torch.randn(20_000 + ragged * row)) for row in range(count)]
        slots = buffer.extend(lazy_stack(rows) if ragged else torch.stack(rows))
        expected |= dict(zip(slots.tolist(), rows, strict=True))
        assert all(buffer[slot]["x"].equal(row["x"]) for slot, row in expected.items())
        buffer.sample(3)  # Its cells are held back from reuse, which scatters the next write.
    assert calls


def test_a_crowd_of_writers_uses_pwrite_and_a_few_do_not(monkeypatch):
    pwrite, calls = os.pwrite, []
    monkeypatch.setattr(os, "pwrite", lambda *arguments: calls.append(1) or pwrite(*arguments))
    data, used = TensorDict(x=torch.randn(12, 2, 5000), batch_size=[12, 2]), []
    with ReplayBufferNode(24) as node, contextlib.ExitStack() as stack:
        for batch in data:
            stack.enter_context(RemoteReplayBuffer(node.serve())).extend(batch)
            used.append(len(calls))
        assert node[:]["x"].equal(data["x"].flatten(0, 1))
    assert used == [0] * 8 + [1, 2, 3, 4]


@pytest.mark.parametrize("threads", [1, 2])
def test_large_batches_on_one_thread_and_on_several(connect, request, threads):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    buffer, data = connect(8), TensorDict(x=torch.randn(8, 100_000), batch_size=[8])
    buffer.extend(data)
    batches = [buffer.sample(6) for _ in range(5)]
    assert all(batch["x"].equal(data["x"][batch["index"]]) for batch in batches)


def test_a_write_that_the_disk_refuses_adds_no_row(connect, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(mapped, "_SMALL_FILE_BYTES", 0)
    buffer, batch = connect(4), TensorDict(x=torch.randn(2, 5000), batch_size=[2])
    with monkeypatch.context() as patch, pytest.raises(ReplayError, match="No space left"):
        patch.setattr(os, "pwrite", refuse)
        buffer.extend(batch)
    assert len(buffer) == 0
    assert buffer[buffer.extend(batch)]["x"].equal(batch["x"])


def test_it_is_a_torchrl_buffer_over_mapped_files(connect):
    buffer = connect(10, batch_size=4)
    assert isinstance(buffer, TensorDictReplayBuffer) and isinstance(buffer.storage, LazyMemmapStorage)
    assert (len(buffer), len(buffer[:])) == (0, 0)
    with pytest.raises(RuntimeError, match="no rows"):
        buffer.sample()
    assert buffer.extend(numbers(0, 8)).tolist() == list(range(8))
    assert buffer.add(numbers(8, 1)[0]) == 8
    assert buffer.extend(numbers(9, 3)).tolist() == [9, 0, 1]
    assert (len(buffer), buffer.write_count, buffer.storage.max_size) == (10, 12, 10)
    assert buffer["id"].tolist() == [10, 11, *range(2, 10)]
    assert (int(buffer[-1]["id"]), buffer[[3, 0]]["id"].tolist(), buffer[2:8:3]["id"].tolist()) == (
        9,
        [3, 10],
        [2, 5],
    )
    batch = next(iter(buffer))
    assert batch["id"].tolist() == buffer[batch["index"]]["id"].tolist()
    assert torch.equal(batch["next", "reward"][:, 0], batch["id"] / 2)
    buffer[3] = numbers(77, 1)[0]
    assert buffer[3]["obs"].tolist() == [77] * 3
    with pytest.raises(IndexError, match="10 rows"):
        buffer[10]
    buffer.extend(numbers(100, 25))
    assert sorted(buffer["id"].tolist()) == list(range(115, 125))
    buffer.empty()
    assert (len(buffer), buffer.extend(numbers(0, 1)).tolist()) == (0, [0])


@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
def test_every_dtype_and_odd_shapes(connect, stack):
    def row():
        values = {str(dtype)[6:]: (torch.rand(2, 3) * 9).to(dtype).T for dtype in DTYPES}
        return TensorDict(
            {**values, "scalar": torch.rand(()), "none": torch.zeros(0), "a": {"b": {"c": torch.rand(1)}}}
        )

    buffer, rows = connect(4), [row() for _ in range(3)]
    buffer.extend(stack(rows))
    for stored, given in zip(buffer[:].unbind(0), rows, strict=True):
        for key, value in given.items(True, True):
            assert (stored[key].dtype, stored[key].tolist()) == (value.dtype, value.tolist())


def test_ragged_rows_text_and_histories(connect):
    buffer, lengths = connect(5), [1, 7, 0, 300, 2, 1, 4]
    buffer.add(turn(lengths[0], "0"))
    buffer.extend(lazy_stack([turn(n, f"hé\0\ud800{n}") for n in lengths[1:]]))
    batch = buffer.sample(40)
    assert isinstance(batch, LazyStackedTensorDict)
    for row in batch.unbind(0):
        length = [1, 4, 0, 300, 2][row["index"]]
        assert row["tokens"].tolist() == list(range(length))
        assert row["text"] == f"hé\0\ud800{length}"
        assert isinstance(row["history"], History)
        assert list(row["history"].content) == [row["text"], "x" * length][: 1 + length % 2]


def test_strings_and_other_values_in_a_dense_batch(connect):
    values = ["a", "b", {"k": (1, 2.5, None)}, b"\xff\0", [np.float32(2), "c"]]
    buffer = connect(8)
    buffer.extend(TensorDict({"x": torch.arange(5), "v": NonTensorStack(*map(NonTensorData, values))}, [5]))
    assert [buffer[i]["v"] for i in range(5)] == values
    assert type(buffer[:]) is TensorDict
    with pytest.raises(TypeError, match=r"'v'.*without pickle"):
        buffer.extend(TensorDict({"x": torch.arange(1), "v": NonTensorStack(NonTensorData(object()))}, [1]))


def test_rows_with_a_time_dimension(connect):
    buffer = connect(4)
    buffer.extend(numbers(0, 6).reshape(2, 3))
    batch = buffer.sample(5)
    assert (batch.shape, batch["index"].shape) == ((5, 3), (5, 3))
    assert torch.equal(batch["id"][:, 0], 3 * batch["index"][:, 0])
    dialogues = connect(4)
    dialogues.extend(lazy_stack([lazy_stack([turn(1), turn(2)]), lazy_stack([turn(3), turn(4)])], 1))
    assert [len(row["tokens"]) for row in dialogues[1].unbind(0)] == [2, 4]
    with pytest.raises(ValueError, match="tokens"):
        dialogues.extend(lazy_stack([lazy_stack([turn(1).exclude("tokens")])], 1))


def test_ragged_keys_can_be_named(connect):
    buffer = connect(4, ragged=["tokens"])
    for length in (1, 5):
        buffer.add(TensorDict(tokens=torch.arange(length), obs=torch.zeros(2)))
    assert [len(buffer[i]["tokens"]) for i in range(2)] == [1, 5]
    with pytest.raises(ValueError, match="'obs'"):
        buffer.add(TensorDict(tokens=torch.arange(3), obs=torch.zeros(3)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda td: td.set("extra", td["id"]), "'extra' is not in"),
        (lambda td: td.exclude(("next", "reward")), "'next', 'reward'.* is missing"),
        (lambda td: td.set("obs", td["obs"].double()), "'obs' has dtype"),
        (lambda td: td.set("obs", td["obs"][:, :1]), "'obs' has rows of shape"),
        (lambda td: td.set("obs", NonTensorStack(*map(NonTensorData, "abc"))), "'obs' is a str"),
        (lambda td: lazy_stack([td[0], td[1].exclude("obs")]), "'obs' is missing"),
    ],
)
def test_a_mismatch_is_refused_whole(connect, spoil, message):
    buffer = connect(4)
    buffer.extend(numbers(0, 3))
    with pytest.raises(ValueError, match=message):
        buffer.extend(spoil(numbers(10, 3)))
    assert (buffer["id"].tolist(), buffer.write_count) == ([0, 1, 2], 3)


def test_a_consolidated_batch_and_a_sample_that_never_changes(connect):
    buffer = connect(4)
    buffer.extend(numbers(0, 4).consolidate())
    held, whole = buffer.sample(4), buffer[:]
    copies = held.clone(), whole.clone()
    for start in range(10, 50, 4):
        buffer.extend(numbers(start, 4))
    assert (held == copies[0]).all() and (whole == copies[1]).all()
    buffer[:]["obs"].zero_()
    assert buffer["obs"].min() == 46


def test_disk_use_follows_the_data(tmp_path):
    with ReplayBufferNode(1000, scratch_dir=tmp_path) as node:
        node.extend(lazy_stack([TensorDict(tokens=torch.zeros(100_000))]))
        for round_ in range(20):
            node.extend(
                lazy_stack([TensorDict(tokens=torch.zeros(1 + (i + round_) % 50)) for i in range(250)])
            )
        assert sum(file.stat().st_blocks * 512 for file in tmp_path.iterdir()) < 1_500_000


def test_late_fields_reach_only_rows_that_are_still_there(connect):
    def rows(count):
        return lazy_stack(
            [TensorDict(reward=torch.tensor(0.0), ref=torch.zeros(1), note="") for _ in range(count)]
        )

    buffer = connect(3)
    index = buffer.extend(rows(3))
    generation = buffer.generations_of(index)
    buffer.extend(rows(1))
    patch = {
        "reward": torch.tensor([1.0, 2, 3]),
        "ref": [torch.ones(n) for n in (4, 5, 6)],
        "note": list("abc"),
    }
    assert buffer.update_if_present(index=index, generation=generation, patch=patch).updated.tolist() == [
        False,
        True,
        True,
    ]
    assert [(float(r["reward"]), len(r["ref"]), r["note"]) for r in buffer[:].unbind(0)] == [
        (0, 1, ""),
        (2, 5, "b"),
        (3, 6, "c"),
    ]
    with pytest.raises(KeyError, match="placeholder"):
        buffer.update_if_present(index=index, generation=generation, patch={"new": torch.ones(3)})


def test_transforms_run_on_the_node_and_in_the_client():
    on_node = RenameTransform([], [], in_keys_inv=["obs"], out_keys_inv=["pixels"])
    with ReplayBufferNode(4, transform=on_node) as node:
        node.append_transform(RewardScaling(0, 10, in_keys=[("next", "reward")]))
        client = RemoteReplayBuffer(
            node.serve(), 6, transform=RewardScaling(1, 1, in_keys=[("next", "reward")])
        )
        client = pickle.loads(pickle.dumps(client))
        client.extend(numbers(0, 4).rename_key_("obs", "pixels"))
        batch = client.sample()
        assert torch.equal(batch["next", "reward"][:, 0], batch["id"] * 5.0 + 1)
        assert torch.equal(batch["obs"][:, 0], batch["id"].float())
        assert node.storage[:]["next", "reward"].max() == 1.5


def test_dumps_and_loads(tmp_path):
    with ReplayBufferNode(4) as node, ReplayBufferNode(4) as other:
        node.extend(numbers(0, 6))
        node.dumps(tmp_path / "saved")
        other.loads(tmp_path / "saved")
        assert other["id"].tolist() == [2, 3, 4, 5]
    assert not node.scratch_dir.exists()
    with pytest.raises(ReplayError, match="closed"):
        len(node)


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: t[1:], torch.Tensor.numpy, torch.Tensor.detach])
def test_memory_is_reused_only_when_no_one_holds_the_batch(connect, hold):
    def batch(value):
        return TensorDict(x=torch.full((4, 10_000), float(value)), batch_size=[4])

    buffer, held = connect(4), []
    for value in range(6):
        buffer.extend(batch(value))
        held.append(hold(buffer.sample(4)["x"]))
        buffer.sample(4)
    assert [(float(x.min()), float(x.max())) for x in held] == [(value, value) for value in range(6)]
