"""A failed operation changes nothing, and one party's fault stays its own."""

import builtins
import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import pickle
import random
import shutil
import signal
import time

import pytest
import torch
from helpers import killed_at_step, run_python, wait_until
from tensordict import TensorDict, lazy_stack
from torchrl.data import SamplerWithoutReplacement, TensorDictMaxValueWriter
from torchrl.envs import RewardScaling

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError
from torchrl_vllm.net.process import Child
from torchrl_vllm.replay.node import core, leases
from torchrl_vllm.replay.storage import files, mapped


def rows(start, count):
    """Each has a column of more than a page, a small one, and a record."""
    return lazy_stack(
        [
            TensorDict(id=i, wide=torch.full((1100,), i), tokens=torch.full((1 + i % 7,), i))
            for i in range(start, start + count)
        ]
    )


def make(capacity=64, **options):
    return ReplayBufferNode(capacity, ragged=["tokens"], **options)


def ids(buffer):
    """In slot order, after checking that each row is whole."""
    found = []
    for row in buffer[:].unbind(0):
        found.append(i := int(row["id"]))
        assert row["wide"].eq(i).all() and row["tokens"].tolist() == [i] * (1 + i % 7)
    return found


def sampled(buffer, count):
    return buffer.sample(count)["id"].tolist()


CALLS = [
    *((os, name) for name in ("open", "fstat", "ftruncate", "posix_fallocate", "pwrite", "fsync")),
    *((os, name) for name in ("replace", "rename", "mkdir")),
    *((mmap, "mmap"), (fcntl, "flock"), (fcntl, "fcntl"), (builtins, "open")),
]


@contextlib.contextmanager
def failing(number, code):
    """The system call with this number fails. Yields a list that then has its name."""
    counter, fired = itertools.count(), []

    def wrap(name, real):
        def call(*arguments, **keywords):
            if next(counter) == number:
                fired.append(name)
                raise OSError(code, os.strerror(code))
            return real(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in CALLS:
            patch.setattr(module, name, wrap(name, getattr(module, name)))
        yield fired


def life(folder, direct):
    """Runs a node through every operation. Each that succeeds is applied to a list, and each may fail once."""
    model, dumped, node = [], [], None

    def attempt(action):
        try:
            action()
        except ReplayError:
            return False
        return True

    def start():
        nonlocal node, client
        node = make(scratch_dir=folder / "node")
        client = RemoteReplayBuffer(node.serve(), direct=direct, timeout=5)

    def check():
        assert ids(node) == ids(client) == model

    client = None
    assert attempt(start) or attempt(start)
    for first, count, writer in [(0, 1, client), (10, 7, node if direct else client)]:
        if attempt(lambda: writer.extend(rows(first, count))):  # noqa: B023
            model += range(first, first + count)
        check()
        if attempt(lambda: node.dumps(folder / "dump")):
            dumped = list(model)
    attempt(lambda: client.__setitem__(0, rows(model[0], 1)[0]))
    if attempt(lambda: client.extend(rows(60, 2))):
        model += range(60, 62)
    check()
    client.close()
    attempt(node.close)
    assert attempt(start) or attempt(start)
    check()
    if attempt(lambda: node.loads(folder / "dump")):
        model = dumped
    check()
    client.close()
    attempt(node.close)
    return model, dumped


@pytest.mark.slow
@pytest.mark.parametrize("direct", [True, False])
def test_each_system_call_fails_in_turn(tmp_path, direct, monkeypatch):
    monkeypatch.setattr(mapped, "_SMALL_FILE_BYTES", 100_000)  # So that pwrite has its turn too.
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # It is slow, and nothing here can tell.
    monkeypatch.setattr(leases, "_LAST_WRITE_SECONDS", 0.05)  # A lock whose release has failed stays held.
    life(tmp_path / "warm-up", direct)  # Imports open files as well.
    codes, seen = random.Random(direct), set()
    for number in itertools.count():
        folder = tmp_path / str(number)
        with failing(number, codes.choice([errno.EMFILE, errno.ENOSPC, errno.ENOMEM, errno.EIO])) as fired:
            model, dumped = life(folder, direct)
        for name, expected in (("node", model), ("dump", dumped)):
            with make(scratch_dir=folder / name) as node:
                assert ids(node) == expected, (number, fired)
        shutil.rmtree(folder)
        if not fired:
            break
        seen.update(fired)
    assert seen == {name for _, name in CALLS}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    with make() as node:
        node.extend(rows(0, 40))
        node.dumps(folder)
    return folder


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, path.stat().st_size - 9)])
@pytest.mark.parametrize(
    "name", ["replay.json", "state", "slots", "writers", "journal", "cells", "heap", "column-0", "column-1"]
)
def test_a_cut_or_missing_file_is_named_and_nothing_changes(tmp_path, whole, name, damage):
    folder = shutil.copytree(whole, tmp_path / "copy")
    damage(folder / name)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ReplayError, match=name):
        make(scratch_dir=folder)
    with make() as node:
        node.extend(rows(50, 3))
        with pytest.raises(ReplayError, match=name):
            node.loads(folder)
        assert ids(node) == [50, 51, 52]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_dump_is_as_large_as_its_rows_and_keeps_other_files(tmp_path):
    with make(1000, scratch_dir=tmp_path / "node") as node:
        node.extend(rows(0, 200))
        node.dumps(tmp_path / "dump")
        (tmp_path / "dump" / "notes.txt").write_text("mine")
        node.dumps(tmp_path / "dump")
        with pytest.raises(ReplayError, match="Another node"):
            node.dumps(tmp_path / "node")
        with pytest.raises(ReplayError, match="other files"):
            node.dumps(tmp_path)
    used, dumped = (sum(p.stat().st_blocks for p in (tmp_path / n).iterdir()) for n in ("node", "dump"))
    assert dumped <= used + 16
    assert (tmp_path / "dump" / "notes.txt").read_text() == "mine"


def test_a_dump_that_is_killed_at_any_step_leaves_the_first_or_the_second(tmp_path, whole):
    outcomes = []
    with make() as node:
        node.extend(rows(100, 5))
        for number in itertools.count():
            folder = shutil.copytree(whole, tmp_path / str(number))
            killed = killed_at_step(number, node.dumps, folder)
            with make() as reader:
                reader.loads(folder)
                outcomes.append(ids(reader))
            with make(scratch_dir=folder) as owner:
                assert ids(owner) == outcomes[-1]
            if not killed:
                break
    assert [kind for kind, _ in itertools.groupby(outcomes)] == [list(range(40)), list(range(100, 105))]


def test_loads_is_not_held_back_and_remembers_what_was_consumed(tmp_path):
    with make(1000) as source, make(1000, samples_per_insert=1, timeout=1) as limited:
        source.extend(rows(0, 600))
        source.dumps(tmp_path / "many")
        limited.loads(tmp_path / "many")
        assert ids(limited) == list(range(600))
    with make(100, consume_after_n_samples=1) as node:
        node.extend(rows(0, 100))
        left = set(range(100)) - set(sampled(node, 90))
        node.dumps(tmp_path / "consumed")
    for capacity in (100, 12):
        with make(capacity, consume_after_n_samples=1) as node:
            node.loads(tmp_path / "consumed")
            node.extend(rows(200, 2))
            assert sorted(sampled(node, 100)) == [*sorted(left), 200, 201]


def test_rows_that_the_writer_cannot_rank_leave_the_node_as_it_was(tmp_path, monkeypatch):
    with make(4, writer=TensorDictMaxValueWriter(rank_key="id")) as node:
        node.extend(rows(0, 3))
        node.dumps(tmp_path)
        node.extend(rows(7, 1))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(node.writer, "get_insert_index", lambda _: 1 / 0)
            node.loads(tmp_path)
        node.extend(rows(9, 1))
        assert sorted(ids(node)) == [1, 2, 7, 9]


FULL_DISK = """
import contextlib, sys, torch
from pathlib import Path
from tensordict import TensorDict
from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError

disk = Path(sys.argv[1])
with ReplayBufferNode(1000, scratch_dir=disk / "rows") as node:
    node.extend(TensorDict(x=torch.ones(4, 9000), batch_size=[4]))
    node.dumps(disk / "dump")
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(4 << 20))
with ReplayBufferNode(1000, scratch_dir=disk / "rows") as node, ReplayBufferNode(9) as other:
    print(int(RemoteReplayBuffer(node.serve())["x"].sum()))
    try:
        node.dumps(disk / "dump")
    except ReplayError as error:
        print("No space left" in str(error))
    other.loads(disk / "dump")
    print(int(other["x"].sum()))
"""


def test_on_a_full_disk_a_node_opens_and_a_dump_survives(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=3m none {tmp_path} && exec "$@"', "sh"]
    assert run_python("-c", FULL_DISK, tmp_path, prefix=mount).stdout.split() == ["36000", "True", "36000"]


@pytest.mark.parametrize("transform", [None, RewardScaling(0, 1, in_keys=["x"])])
@pytest.mark.parametrize("ragged", [[], ["x"]])
@pytest.mark.parametrize(
    "once", [lambda: {"consume_after_n_samples": 1}, lambda: {"sampler": SamplerWithoutReplacement()}]
)
def test_a_batch_that_is_too_large_takes_no_rows(once, ragged, transform, monkeypatch):
    with ReplayBufferNode(20, ragged=ragged, transform=transform, **once()) as node:
        node.extend(TensorDict(id=torch.arange(20), x=torch.ones(20, 1000), batch_size=[20]))
        client = RemoteReplayBuffer(node.serve(max_message_bytes=50_000), direct=False)
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="over the limit of 50000"):
            if transform is None:
                patch.setattr(files.RowFiles, "read", lambda *_: pytest.fail("the batch was built"))
            client.sample(18)
        assert node.stats()["sample_count"] == 0
        assert sorted(sampled(client, 10) + sampled(client, 10)) == list(range(20))


def test_a_huge_count_is_refused_before_it_is_drawn():
    with make() as node, pytest.raises(ValueError, match="over the limit"):
        node.extend(rows(0, 1))
        RemoteReplayBuffer(node.serve()).sample(10**12)


def test_failed_calls_keep_their_lease_and_a_client_without_one_still_writes(monkeypatch):
    monkeypatch.setattr(leases, "MAX_LEASES", 2)
    with make() as node:
        clients = [RemoteReplayBuffer(node.serve()) for _ in range(3)]
        clients[0].extend(rows(0, 1))
        for _ in range(5):
            with pytest.raises(IndexError):
                clients[0][9]
            with pytest.raises(TimeoutError):
                clients[0].sample(5, timeout=0)
        for number, client in enumerate(clients[1:], 1):
            client.extend(rows(number, 1))
        assert [client._connection.direct for client in clients] == [True, True, False]
        assert ids(node) == [0, 1, 2]


def test_the_rows_of_a_write_that_timed_out_never_land():
    with make(samples_per_insert=1) as node, RemoteReplayBuffer(node.serve()) as client:
        client.extend(rows(0, 2))
        with pytest.raises(TimeoutError):
            client.extend(rows(7, 2), timeout=0)
        client.sample(2)
        client.extend(rows(14, 2))
        assert ids(node) == [0, 1, 14, 15]


def test_prefetching_raises_no_old_error_and_keeps_no_rows():
    with make(consume_after_n_samples=1) as node:
        with RemoteReplayBuffer(node.serve(), 4, prefetch=2) as client:
            node.extend(rows(0, 4))
            got = client.sample(timeout=0.05)["id"].tolist()
            wait_until(lambda: all(draw.done() for draw in client._ahead))
            node.extend(rows(4, 40))
            got += client.sample(timeout=5)["id"].tolist()
            wait_until(lambda: len(node) == 28)
        assert sorted(got + sampled(node, 64)) == list(range(44))


def test_a_timeout_holds_for_a_frozen_node_which_then_drops_nothing():
    options = {"consume_after_n_samples": 1, "ragged": ["tokens"]}
    child = Child(
        "torchrl_vllm.replay.node:run_node", {"capacity": 9, "host": "127.0.0.1", "options": options}
    )
    with contextlib.closing(child), RemoteReplayBuffer(child.ready(120), timeout=600) as client:
        client.extend(rows(0, 4))
        os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
        began = time.monotonic()
        with pytest.raises(TimeoutError, match="did not answer") as failure:
            client.sample(4, timeout=0.1)
        assert isinstance(failure.value, ReplayError) and time.monotonic() - began < 60
        os.kill(child.pid, signal.SIGCONT)
        assert sorted(client.sample(4, timeout=30)["id"].tolist()) == [0, 1, 2, 3]


def test_a_slow_batch_is_not_taken_for_a_frozen_node(monkeypatch):
    read = files.RowFiles.read
    monkeypatch.setattr(core, "_SLOW_BYTES", 0)
    monkeypatch.setattr(files.RowFiles, "read", lambda *arguments: time.sleep(2.5) or read(*arguments))
    with make() as node:
        node.extend(rows(0, 2))
        assert len(RemoteReplayBuffer(node.serve(), direct=False).sample(2, timeout=0)) == 2


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(ReplayError, match=r"Cannot lock .*No locks available"):
        make(scratch_dir=tmp_path)


@pytest.mark.parametrize("direct", [True, False])
def test_clients_follow_their_nodes_settings(tmp_path, port, direct):
    def batch(*errors):
        return TensorDict(x=torch.ones(len(errors)), error=torch.tensor(errors), batch_size=[len(errors)])

    with ReplayBufferNode(8, scratch_dir=tmp_path) as node:
        client = RemoteReplayBuffer(node.serve(port=port), direct=direct)
        client.extend(batch(0.0))
    with ReplayBufferNode(8, scratch_dir=tmp_path, alpha=1.0, priority_key="error", timeout=7) as node:
        node.serve()
        client.extend(batch(0.0, 1e9))
        assert set(client.sample(50)["index"].tolist()) == {2}
        assert client.priority_key == "error"
        node.append_transform(RewardScaling(0, 10, in_keys=["x"]))
        assert client.sample(1)["x"].tolist() == [10]
        assert pickle.loads(pickle.dumps(node))._connection.timeout == 7
