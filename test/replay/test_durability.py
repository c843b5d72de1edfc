"""Kills, restarts, full disks, and bytes that no client would send."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import replay_chaos
import torch
from helpers import run_python
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tensordict import TensorDict, lazy_stack
from torchrl.data import TensorDictMaxValueWriter

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError
from torchrl_vllm.net import frames
from torchrl_vllm.net.channel import Address, Channel, reserved_port
from torchrl_vllm.replay.node import leases
from torchrl_vllm.replay.protocol import CommitRows, WriteRows
from torchrl_vllm.replay.storage import ledger


def rows(start, count):
    return lazy_stack(
        [
            TensorDict(id=i, tokens=torch.full((i * 7 % 11,), i), note=str(i))
            for i in range(start, start + count)
        ]
    )


class ServiceAgainstAList(RuleBasedStateMachine):
    @initialize(capacity=st.integers(1, 9))
    def start(self, capacity):
        self.folder, self.capacity, self.stack = tempfile.mkdtemp(), capacity, contextlib.ExitStack()
        self.node = ReplayBufferNode(capacity, scratch_dir=self.folder)
        address = self.node.serve(port=self.stack.enter_context(reserved_port()))
        self.clients = [RemoteReplayBuffer(address, direct=direct) for direct in (True, True, False)]
        self.model, self.cursor, self.next_id = {}, 0, 0

    @rule(client=st.integers(0, 2), count=st.integers(1, 12))
    def extend(self, client, count):
        slots = [(self.cursor + i) % self.capacity for i in range(count)]
        assert self.clients[client].extend(rows(self.next_id, count)).tolist() == slots
        self.model |= {slot: (i, str(i)) for i, slot in enumerate(slots, self.next_id)}
        self.cursor, self.next_id = (slots[-1] + 1) % self.capacity, self.next_id + count

    @precondition(lambda self: self.model)
    @rule(client=st.integers(0, 2), note=st.text(max_size=30))
    def sample_and_patch(self, client, note):
        batch = self.clients[client].sample(1)
        slot = int(batch["index"])
        assert (int(batch["id"]), batch[0]["note"]) == self.model[slot]
        self.clients[client].update_if_present(
            index=batch["index"], generation=batch["index_generation"], patch={"note": [note]}
        )
        self.model[slot] = self.model[slot][0], note

    @rule()
    def restart(self):
        self.node.close()
        self.node = ReplayBufferNode(self.capacity, scratch_dir=self.folder)
        assert self.node.serve() == self.clients[0].address

    @rule()
    def empty(self):
        self.clients[2].empty()
        self.model, self.cursor = {}, 0

    @invariant()
    def rows_match(self):
        stored = self.clients[0][:].unbind(0)
        assert {slot: (int(row["id"]), row["note"]) for slot, row in enumerate(stored)} == self.model
        assert all(row["tokens"].tolist() == [int(row["id"])] * (int(row["id"]) * 7 % 11) for row in stored)

    def teardown(self):
        if hasattr(self, "node"):
            self.node.close()
            self.stack.close()
            shutil.rmtree(self.folder)


TestServiceAgainstAList = ServiceAgainstAList.TestCase
TestServiceAgainstAList.settings = settings(max_examples=15, stateful_step_count=20)


@pytest.mark.slow
def test_kills_under_load_tear_lose_and_duplicate_nothing():
    done = run_python(replay_chaos.__file__, "--kills", 20)
    outcome = json.loads(done.stdout.splitlines()[-1])
    assert outcome["acknowledged"] > 100 and outcome["node_kills"] >= 3 and outcome["consumed"] > 20
    assert (outcome["torn"], outcome["lost"], outcome["duplicated"]) == (0, 0, 0)


def test_a_kill_inside_a_commit_is_rolled_forward(tmp_path, monkeypatch):
    with ReplayBufferNode(4, scratch_dir=tmp_path) as node:
        node.extend(rows(0, 3))
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(ledger.Ledger, "_apply", lambda self: sys.exit())
            node.extend(rows(3, 3))
    with ReplayBufferNode(4, scratch_dir=tmp_path) as node:
        assert (node["id"].tolist(), node.extend(rows(6, 1)).tolist()) == ([4, 5, 2, 3], [2])


@pytest.mark.parametrize(
    ("options", "prepare", "expected"),
    [
        (
            lambda: {"alpha": 0.7},
            lambda node: node.update_priority([0, 1, 2], torch.tensor([0.0, 5, 0])),
            {1},
        ),
        (lambda: {"consume_after_n_samples": 1}, lambda node: node.sample(2, min_version=None), None),
    ],
)
def test_a_restart_keeps_what_samplers_know(tmp_path, options, prepare, expected):
    with ReplayBufferNode(4, scratch_dir=tmp_path, **options()) as node:
        node.extend(rows(0, 3))
        drawn = prepare(node)
    with ReplayBufferNode(4, scratch_dir=tmp_path, **options()) as node:
        assert set(node.sample(20)["id"].tolist()) == (expected or {0, 1, 2} - set(drawn["id"].tolist()))


def test_a_restart_keeps_the_writers_ranking(tmp_path):
    for ids in ([5, 1, 9], [3], [2]):
        with ReplayBufferNode(
            3, scratch_dir=tmp_path, writer=TensorDictMaxValueWriter(rank_key="id")
        ) as node:
            node.extend(TensorDict(id=torch.tensor(ids), batch_size=[len(ids)]))
            kept = sorted(node["id"].tolist())
    assert kept == [3, 5, 9]


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("losses", [1, 10_000])
def test_a_write_whose_reply_is_lost_lands_once(direct, losses, monkeypatch):
    """With one loss the client retries by itself; with many it gives up, and the user retries."""
    with ReplayBufferNode(10) as node, RemoteReplayBuffer(node.serve(), direct=direct, timeout=1.5) as client:
        transport, lost = client._connection.transport, iter(range(losses))
        call = transport.ask

        def lossy(request, timeout):
            reply = call(request, timeout)
            if isinstance(request, WriteRows | CommitRows) and next(lost, None) is not None:
                raise ConnectionError("lost")
            return reply

        with (
            monkeypatch.context() as patch,
            pytest.raises(ReplayError) if losses > 1 else contextlib.nullcontext(),
        ):
            patch.setattr(transport, "ask", lossy)
            assert client.extend(rows(0, 3)).tolist() == [0, 1, 2]
        if losses > 1:
            assert client.extend(rows(0, 3)).tolist() == [0, 1, 2]
        assert client.extend(rows(0, 3)).tolist() == [3, 4, 5]


def test_a_client_whose_lease_ended_cannot_write_into_reused_cells(monkeypatch):
    def dense(start):
        return TensorDict(id=torch.arange(start, start + 2), batch_size=[2])

    with ReplayBufferNode(6) as node:
        slow, busy = (RemoteReplayBuffer(node.serve()) for _ in range(2))
        slow.extend(dense(0))
        assert slow._connection.direct
        with monkeypatch.context() as patch:
            patch.setattr(leases, "IDLE_SECONDS", -1)
            node._core.leases._sweep(float("inf"), node._core.table.space)
        busy.extend(dense(2))
        slow.extend(dense(4))
        assert node["id"].tolist() == list(range(6))


def test_a_copy_of_the_files_is_not_mistaken_for_them(tmp_path):
    with ReplayBufferNode(4) as node, RemoteReplayBuffer(node.serve()) as client:
        node.extend(rows(0, 1))
        shutil.copytree(node.scratch_dir, tmp_path / "copy")
        client._connection.greet().folder = str(tmp_path / "copy")
        client.extend(rows(1, 1))
        assert not client._connection.direct
        assert node["id"].tolist() == [0, 1]


FULL_DISK = """
import sys, torch
from tensordict import TensorDict
from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError

node = ReplayBufferNode(1000, scratch_dir=sys.argv[1] + "/rows")
client = RemoteReplayBuffer(node.serve())
try:
    while True:
        client.extend(TensorDict(x=torch.ones(4, 50_000), batch_size=[4]))
except ReplayError as error:
    print(error, len(client), bool(client["x"].all()))
"""


def test_a_full_disk_is_an_exception(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=3m none {tmp_path} && exec "$@"', "sh"]
    said = run_python("-c", FULL_DISK, tmp_path, prefix=mount).stdout
    assert "No space left" in said and said.endswith("12 True\n")


def test_directories_that_must_not_be_used_are_refused(tmp_path):
    with ReplayBufferNode(4, scratch_dir=tmp_path / "a"), pytest.raises(ReplayError, match="Another node"):
        ReplayBufferNode(4, scratch_dir=tmp_path / "a")
    with pytest.raises(ReplayError, match="capacity of 4"):
        ReplayBufferNode(5, scratch_dir=tmp_path / "a")
    with pytest.raises(ReplayError, match="other files"):
        ReplayBufferNode(4, scratch_dir=tmp_path)
    (tmp_path / "a" / "replay.json").write_text('{"format": 4}')
    with pytest.raises(ReplayError, match="format 4"):
        ReplayBufferNode(4, scratch_dir=tmp_path / "a")


def test_the_socket_needs_the_token_and_bounds_messages():
    with ReplayBufferNode(4) as node:
        address = Address.parse(node.serve(max_message_bytes=10_000))
        with pytest.raises(ReplayError, match="refused the token"):
            len(RemoteReplayBuffer(f"tcp://wrong@{address.where}"))
        with pytest.raises(ValueError, match="over the limit of 10000"):
            RemoteReplayBuffer(str(address), direct=False).extend(
                TensorDict(x=torch.ones(2, 9999), batch_size=[2])
            )
        with contextlib.closing(Channel.connect(address, 5)) as channel:
            channel.socket.sendall(frames.PREFIX.pack(10, 1 << 40))
            assert channel.socket.recv(1) == b""
        with socket.create_connection((address.host, address.port)) as stray:
            stray.sendall(b"\x80\x04junk" * 100)
        assert len(RemoteReplayBuffer(str(address))) == 0


def test_the_command_line_serves_and_reports(tmp_path):
    command = [Path(sys.executable).with_name("torchrl-vllm"), "replay"]
    with subprocess.Popen(
        [*command, "serve", "--capacity=9", f"--scratch_dir={tmp_path}"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = server.stdout.readline().strip()
            RemoteReplayBuffer(address).extend(rows(0, 2))
            stats = json.loads(subprocess.check_output([*command, "stats", address], timeout=120))
        finally:
            server.terminate()
    assert (stats["length"], stats["capacity"], server.returncode) == (2, 9, 0)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.7}, {"consume_after_n_samples": 1}])
def test_nodes_and_clients_hold_no_semaphore_for_a_kill_to_leave_behind(options):
    def semaphores():
        return {line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/sem." in line}

    before = semaphores()
    with ReplayBufferNode(4, **options) as node, RemoteReplayBuffer(node.serve()) as client:
        client.extend(rows(0, 3))
        client.sample(2)
        assert semaphores() <= before


def test_a_node_as_a_ray_actor(ray_cluster):
    import ray

    actor = ray.remote(ReplayBufferNode).remote(8)
    client = RemoteReplayBuffer(ray.get(actor.serve.remote(), timeout=120))
    client.extend(rows(0, 3))
    assert ray.get(actor.stats.remote(), timeout=60)["length"] == 3
    ray.get(actor.close.remote(), timeout=60)
    ray.kill(actor)
