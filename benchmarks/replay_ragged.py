"""Replay of a language model's rows: 256 of 100 to 4,000 tokens, with log-probabilities and a mask.

    python benchmarks/replay_ragged.py [copy] [peers] [scale] [disk] [nodes] [--released DIR] [--transfer_queue DIR]

Prints JSON lines. Times are medians in milliseconds; each server is in a process of its own. ``--released`` names a
checkout of the first release, and ``--transfer_queue`` a folder that ``pip install --target`` put TransferQueue in.
Everything runs in a network namespace of its own.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time

import hosts
import numpy as np
import replay as dense
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torch.distributed import rpc
from torchrl.data import ListStorage, RemoteTensorDictReplayBuffer, TensorDictMaxValueWriter

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode
from torchrl_vllm.net.channel import reserved_port
from torchrl_vllm.net.ray import start_ray

BATCH, CAPACITY = 256, 4096


def columns(rows, experts, seed):
    lengths = np.random.default_rng(seed).integers(100, 4001, rows)
    total = int(lengths.sum())
    values = {
        "tokens": torch.randint(50_000, (total,)),
        "log_probs": torch.randn(total),
        "mask": torch.rand(total) > 0.5,
    }
    if experts:  # 32 times the bytes.
        values["experts"] = torch.ones(total, 50, 8, dtype=torch.uint8)
    return torch.from_numpy(lengths), values


def jagged(rows=BATCH, strings=False, experts=False, seed=0):
    lengths, values = columns(rows, experts, seed)
    offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    batch = TensorDict(
        {k: torch.nested.nested_tensor_from_jagged(v, offsets) for k, v in values.items()}, [rows]
    )
    for key in ("prompt", "completion") * strings:
        batch[key] = NonTensorStack(*(f"{n} " + "word " * (n // 3) for n in lengths.tolist()))
    return batch.set("reward", torch.rand(rows))


def lazy(rows=BATCH, seed=0):
    lengths, values = columns(rows, False, seed)
    split = {key: value.split(lengths.tolist()) for key, value in values.items()}
    return lazy_stack(
        [TensorDict(**{k: v[i].clone() for k, v in split.items()}, reward=0.5) for i in range(rows)]
    )


def size_of(batch):
    tensors = sum((v.values() if v.is_nested else v).nbytes for v in batch.values() if torch.is_tensor(v))
    return tensors + sum(len(text) for key in ("prompt", "completion") if key in batch for text in batch[key])


def race(calls, rounds=6, each=5):
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            for _ in range(each):
                start = time.perf_counter()
                call()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: round(statistics.median(measured), 2) for name, measured in times.items()}


def say(case, **figures):
    print(json.dumps({"case": case, **figures}), flush=True)


def copies(size, pool):
    """Into one warm buffer; and from and into a pool of memory as large as the buffer's rows, as any store must."""
    source, target, ring = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8), [0]
    store = torch.ones(pool, size, dtype=torch.uint8)

    def into_pool():
        ring[0] = (ring[0] + 1) % pool
        store[ring[0]].copy_(source)

    return {"copy": lambda: target.copy_(source), "copy_to_pool": into_pool, "clone": source.clone}


@contextlib.contextmanager
def bare_socket(size):
    """Sends so many bytes to another process, and waits for one in return."""
    script = f"""
import socket, sys
peer, into = socket.socket(fileno=int(sys.argv[1])), bytearray({size})
while peer.recv_into(into, 0, socket.MSG_WAITALL):
    peer.send(b"1")
"""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
    ):
        with server.accept()[0] as far:
            peer = subprocess.Popen(
                [sys.executable, "-c", script, str(far.fileno())], pass_fds=[far.fileno()]
            )
        data = bytes(bytearray(b"1") * size)
        yield lambda: near.sendall(data) or near.recv(1)
    peer.wait(10)


def ours(address, batch, capacity=CAPACITY, layout="jagged", **options):
    buffer, given = RemoteReplayBuffer(address, **options), {"layout": layout} if layout else {}
    for _ in range(capacity // len(batch) + 3):
        buffer.extend(batch)
    return {"extend": lambda: buffer.extend(batch), "sample": lambda: buffer.sample(len(batch), **given)}


def named(prefix, calls):
    return {f"{prefix}_{name}": call for name, call in calls.items()}


def copy(_):
    for case, options in {
        "jagged": {},
        "two strings": {"strings": True},
        "experts": {"experts": True},
    }.items():
        batch, capacity = jagged(**options), 512 if "experts" in options else CAPACITY
        with dense.node_process(capacity) as address, bare_socket(size_of(batch)) as send:
            calls = copies(size_of(batch), capacity // BATCH) | ours(address, batch, capacity)
            if "experts" not in options:
                calls |= {"socket": send} | named("no_files", ours(address, batch, direct=False))
            say(case, megabytes=round(size_of(batch) / 1e6, 1), **race(calls))


def lazy_times():
    with dense.node_process() as address:
        return race(ours(address, lazy(), layout=None))


def list_buffer():
    return RemoteTensorDictReplayBuffer(storage=ListStorage(CAPACITY), collate_fn=lazy_stack)


def transfer_queue(folder, batch):
    sys.path.append(folder)
    start_ray(num_cpus=8, runtime_env={"env_vars": {"PYTHONPATH": folder}})
    import transfer_queue as tq

    tq.init()
    keys = [str(row) for row in range(BATCH)]
    tq.kv_batch_put(keys, "rows", batch)
    return {
        "extend": lambda: tq.kv_batch_put(keys, "rows", batch),
        "sample": lambda: tq.kv_batch_get(keys, "rows"),
    }


def peers(options):
    with reserved_port() as port:
        server = dense.SPAWN.Process(target=dense.join, args=("node", port, False))
        server.start()
        dense.join("client", port, False)
    remote, rows, kind = rpc.remote("node", list_buffer), lazy(), RemoteTensorDictReplayBuffer
    calls = {
        "example_extend": lambda: rpc.rpc_sync("node", kind.extend, (remote, rows)),
        "example_sample": lambda: rpc.rpc_sync("node", kind.sample, (remote, BATCH)),
    }
    if options.transfer_queue:
        calls |= named("transfer_queue", transfer_queue(options.transfer_queue, jagged()))
    with dense.node_process() as address:
        say("peers", **race(calls | ours(address, jagged())))
    rpc.shutdown()
    server.join()
    say("lazy stacks", **lazy_times())
    if options.released:
        script = "import replay_ragged as r; r.say('lazy stacks, first release', **r.lazy_times())"
        path = os.pathsep.join([options.released, os.path.dirname(os.path.abspath(__file__))])
        subprocess.run(
            [sys.executable, "-P", "-c", script], env={**os.environ, "PYTHONPATH": path}, check=True
        )


def scale(_):
    with dense.node_process() as small, dense.node_process(10 * CAPACITY) as large:
        calls = ours(small, jagged()) | named("capacity_10x", ours(large, jagged(), 10 * CAPACITY))
        say("scale", **race(calls | named("batch_10x", ours(large, jagged(10 * BATCH), 0))))


def disk(_):
    """Thirty times the capacity is written, in batches of a sixteenth."""
    kinds = {
        "round robin": dict,
        "consuming": lambda: {"consume_after_n_samples": 1},
        "prioritized": lambda: {"alpha": 0.7},
        "best rewards": lambda: {"writer": TensorDictMaxValueWriter(rank_key="reward")},
    }
    for case, options in kinds.items():
        with ReplayBufferNode(1024, **options()) as node, RemoteReplayBuffer(node.serve()) as client:
            for step in range(30 * 16):
                batch = jagged(64, seed=step)
                client.extend(batch.set("reward", batch["reward"] + step / 100))
                if step >= 16:
                    client.sample(64, layout="jagged")
            rows = 13 * sum(len(row["tokens"]) for row in node[:].unbind(0))
            say(
                f"disk, {case}",
                ratio=round(sum(f.stat().st_size for f in node.scratch_dir.iterdir()) / rows, 2),
            )


def nodes(_):
    """One client, and each node behind a link of 200 Mbit/s."""
    with hosts.Cluster() as cluster:
        machines = [cluster.host() for _ in range(5)]
        addresses = hosts.everywhere(machines, "replay_node", CAPACITY)
        for machine in machines:
            machine.shape("200mbit")
        batch = jagged(4 * BATCH)
        calls = named("four", ours(addresses[1:], batch, 0, direct=False))
        calls |= named("one", ours(addresses[0], batch, 0, direct=False))
        say("nodes", **race(calls, 3, 2))


if __name__ == "__main__":
    hosts.enter()
    cases = {case.__name__: case for case in (copy, peers, scale, disk, nodes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--released")
    parser.add_argument("--transfer_queue")
    arguments = parser.parse_args()
    for chosen in arguments.cases or cases:
        cases[chosen](arguments)
