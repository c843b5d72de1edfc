"""A process that is stopped keeps its claim, and one that is killed does not."""

import contextlib
import multiprocessing
import os
import signal
import time

import pytest
import torch
from helpers import run_python, wait_until
from tensordict import TensorDict

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, ReplayError
from torchrl_vllm.replay import protocol
from torchrl_vllm.replay.node import core

FORK = multiprocessing.get_context("fork")
ONCE = {"consume_after_n_samples": 1}
CLAIM_SECONDS = 1.0


@pytest.fixture(autouse=True)
def short_claims(monkeypatch):
    monkeypatch.setattr(protocol, "CLAIM_SECONDS", CLAIM_SECONDS)
    monkeypatch.setattr(core, "_TICK_SECONDS", CLAIM_SECONDS / 100)


@contextlib.contextmanager
def forked(target, *arguments):
    here, there = FORK.Pipe()
    process = FORK.Process(target=target, args=(there, *arguments))
    process.start()

    def hear():
        assert here.poll(30)
        return here.recv()

    try:
        yield process.pid, hear, here.send
    finally:
        process.kill()
        process.join(0.5)


def filled_node():
    node = ReplayBufferNode(4, **ONCE)
    node.extend(TensorDict(id=torch.arange(4), batch_size=[4]))
    return node


def serve(pipe):
    with filled_node() as node:
        pipe.send(node.serve())
        pipe.recv()
    pipe.send("closed")


def train(pipe, address, leaves_a_child=False):
    with RemoteReplayBuffer(address).take(3):
        if leaves_a_child and not os.fork():
            pipe.poll(30)
            os._exit(0)
        pipe.send("taken")
        time.sleep(30) if leaves_a_child else pipe.recv()
    pipe.send("consumed")


def test_a_stopped_trainer_keeps_its_rows():
    with filled_node() as node, forked(train, node.serve()) as (pid, hear, tell):
        hear()
        os.kill(pid, signal.SIGSTOP)
        time.sleep(2 * CLAIM_SECONDS)
        assert len(node) == 1
        os.kill(pid, signal.SIGCONT)
        tell("go on")
        assert hear() == "consumed" and len(node) == 1 and not node.stats()["claimed"]


def test_a_killed_trainer_loses_them_although_it_was_stopped_and_its_child_lives():
    with filled_node() as node, forked(train, node.serve(), True) as (pid, hear, tell):
        hear()
        os.kill(pid, signal.SIGSTOP)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: len(node) == 4, 20)
        tell("end")


def test_a_stopped_node_revokes_nothing():
    with forked(serve) as (pid, hear, tell):
        address = hear()
        trainer, rival = RemoteReplayBuffer(address), RemoteReplayBuffer(address)
        assert len(rival) == 4
        with trainer.take(3):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(2.5)  # Renewals time out, and close their connections.
            os.kill(pid, signal.SIGCONT)
            assert len(rival.sample(4)) == 1
        assert not len(rival)
        tell("end")
        hear()


@pytest.mark.parametrize("rival", [False, True])
def test_a_trainer_that_was_cut_off_goes_on_unless_another_has_had_its_rows(monkeypatch, rival):
    def unreachable(*_, **__):
        raise ConnectionError

    with filled_node() as node, RemoteReplayBuffer(node.serve()) as trainer:
        transport = trainer._connection.transport
        with (
            pytest.raises(ReplayError, match="expired") if rival else contextlib.nullcontext(),
            trainer.take(3),
            monkeypatch.context() as patch,
        ):
            patch.setattr(transport, "ask", unreachable)
            wait_until(lambda: transport.close() or len(node) == 4)
            if rival:
                node.sample(2)
        assert len(node) == (2 if rival else 1)


OVER_RPC = """
import os, signal, sys, time, torch
from helpers import wait_until
from tensordict import TensorDict
from torch.distributed import rpc
from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode
from torchrl_vllm.replay import protocol

protocol.CLAIM_SECONDS = 1.0
pid = os.fork()
options = rpc.TensorPipeRpcBackendOptions(init_method="file://" + sys.argv[1])
rpc.init_rpc("node" if pid else "trainer", rank=int(not pid), world_size=2, rpc_backend_options=options)
if not pid:
    with RemoteReplayBuffer("rpc://node").take(3):
        time.sleep(60)
try:
    with ReplayBufferNode(4, consume_after_n_samples=1) as node:
        node.extend(TensorDict(id=torch.arange(4), batch_size=[4]))
        node.serve_rpc()
        wait_until(lambda: len(node) == 1)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(3)
        print(len(node), flush=True)
        os.kill(pid, signal.SIGKILL)
        print(wait_until(lambda: len(node) == 4), flush=True)
finally:
    os.kill(pid, signal.SIGKILL)
os._exit(0)
"""


@pytest.mark.slow
def test_over_torchs_rpc_too(tmp_path):
    assert run_python("-c", OVER_RPC, tmp_path / "store").stdout.split()[-2:] == ["1", "True"]
