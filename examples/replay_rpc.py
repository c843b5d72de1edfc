"""One trainer, one replay node and N collectors in a torch.distributed.rpc group.

python examples/replay_rpc.py [N]
"""

import os
import sys
import tempfile

import torch
from tensordict import TensorDict, lazy_stack
from torch.distributed import rpc

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode

BATCHES, ROWS = 5, 8


def collect(rank):
    buffer = RemoteReplayBuffer("rpc://node")
    for version in range(BATCHES):
        # As a language model's rollouts are: ragged, and with text.
        tokens = [torch.randint(100, (length,)) for length in torch.randint(1, 30, (ROWS,))]
        rows = [
            TensorDict(tokens=t, reward=t.float().mean(), by=f"collector {rank}", weight_version=version)
            for t in tokens
        ]
        buffer.extend(lazy_stack(rows))


def train(rows):
    buffer = RemoteReplayBuffer("rpc://node", batch_size=ROWS)
    batches = [buffer.sample(timeout=60) for _ in range(rows // ROWS)]
    writers = {row["by"] for batch in batches for row in batch.unbind(0)}
    print(f"consumed {sum(map(len, batches))} rows from {len(writers)} collectors")


def run(rank, collectors, rendezvous):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    name = {0: "trainer", 1: "node"}.get(rank, f"collector{rank}")
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous)
    rpc.init_rpc(name, rank=rank, world_size=collectors + 2, rpc_backend_options=options)
    if name == "node":
        with ReplayBufferNode(1000, consume_after_n_samples=1) as node:
            node.serve_rpc()
            rpc.shutdown()  # Returns once every other worker has finished.
        return
    train(collectors * BATCHES * ROWS) if name == "trainer" else collect(rank)
    rpc.shutdown()


if __name__ == "__main__":
    collectors = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"file://{folder}/rendezvous"  # Across hosts: tcp://HOST:PORT of the trainer.
        torch.multiprocessing.start_processes(
            run, (collectors, rendezvous), collectors + 2, start_method="fork"
        )
