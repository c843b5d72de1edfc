"""
A distributed replay buffer
===========================

One trainer, one node and three collectors talk over ``torch.distributed.rpc``. The rows are ragged, as a
language model's rollouts are, and a rate limit keeps the collectors from running ahead.
"""

# %%
# The node and the collectors
# ---------------------------
# Each is a process in the RPC group. A client needs only the name of the node's worker.

import multiprocessing
import os
import tempfile

import matplotlib.pyplot as plt
import torch
from tensordict import TensorDict, lazy_stack
from torch.distributed import rpc

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode

COLLECTORS, BATCHES, ROWS = 3, 10, 8
os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
folder = tempfile.TemporaryDirectory()
rendezvous = f"file://{folder.name}/rendezvous"  # Across hosts: tcp://HOST:PORT of the trainer.


def join(name, rank):
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous)
    rpc.init_rpc(name, rank=rank, world_size=COLLECTORS + 2, rpc_backend_options=options)


def serve():
    torch.set_num_threads(1)
    join("node", 1)
    with ReplayBufferNode(64, samples_per_insert=2, tolerance=32) as node:
        node.serve_rpc()
        rpc.shutdown()


def collect(index):
    torch.set_num_threads(1)
    join(f"collector{index}", index + 2)
    buffer = RemoteReplayBuffer("rpc://node")
    for _ in range(BATCHES):
        rows = [
            TensorDict(tokens=torch.arange(n), text=f"from collector {index}") for n in range(1, ROWS + 1)
        ]
        buffer.extend(lazy_stack(rows))
    rpc.shutdown()


fork = multiprocessing.get_context("fork")
others = [fork.Process(target=serve), *(fork.Process(target=collect, args=(i,)) for i in range(COLLECTORS))]
for process in others:
    process.start()

# %%
# The trainer
# -----------
# With a ``timeout``, ``sample`` waits for rows. They come back unpadded, as a lazy stack.

join("trainer", 0)
buffer, inserted = RemoteReplayBuffer("rpc://node", batch_size=ROWS), []
for _ in range(2 * COLLECTORS * BATCHES):
    batch = buffer.sample(timeout=60)
    inserted.append(buffer.write_count)
print([(row["text"], len(row["tokens"])) for row in batch.unbind(0)[:3]])
rpc.shutdown()
for process in others:
    process.join()
folder.cleanup()

# %%
# The two sides keep in step
# --------------------------
# Over the socket transport (``node.serve()``) the code is the same, and processes may also come and go.

sampled = [ROWS * n for n in range(1, len(inserted) + 1)]
plt.plot(sampled, inserted, label="rows inserted")
plt.plot(sampled, [n / 2 for n in sampled], "--", label="two samples for each insert")
plt.xlabel("rows sampled")
plt.legend()
