"""The replay service against TorchRL's own ways, side by side, in batches of 256.

    python benchmarks/replay.py [peers] [collectors] [capacity]

Its rows have one shape. ``replay_ragged.py`` has those of a language model.

Prints JSON lines. Times are medians in milliseconds; each server is in a process of its own.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import time

os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
os.environ.setdefault(
    "OMP_NUM_THREADS", "1"
)  # Two processes with a thread pool each would fight over the cores.

import torch
from tensordict import TensorDict
from torch.distributed import rpc
from torchrl.data import (
    LazyMemmapStorage,
    RayReplayBuffer,
    RemoteTensorDictReplayBuffer,
    TensorDictReplayBuffer,
)

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode
from torchrl_vllm.net.channel import reserved_port
from torchrl_vllm.net.process import Child
from torchrl_vllm.net.ray import start_ray

BATCH, CAPACITY = 256, 4096
SPAWN = multiprocessing.get_context("spawn")


def make_batch(kind):
    if kind == "tokens":  # 3.4 MB
        shape = (BATCH, 1024)
        data = {
            "tokens": torch.randint(50_000, shape),
            "log_probs": torch.randn(shape),
            "mask": torch.ones(shape, dtype=torch.bool),
        }
    else:  # 14.5 MB
        data = {
            key: torch.randint(256, (BATCH, 4, 84, 84), dtype=torch.uint8)
            for key in ("pixels", ("next", "pixels"))
        }
    return TensorDict({**data, "reward": torch.randn(BATCH, 1)}, [BATCH])


def race(buffers, batch, warm=CAPACITY // BATCH + 4):
    """Full buffers take turns, ten calls at a time."""
    for buffer in buffers.values():
        for _ in range(warm):
            buffer.extend(batch)
    times = {(name, call): [] for name in buffers for call in ("extend", "sample")}
    for _ in range(8):
        for (name, call), measured in times.items():
            for _ in range(10):
                start = time.perf_counter()
                getattr(buffers[name], call)(batch if call == "extend" else BATCH)
                measured.append(1e3 * (time.perf_counter() - start))
    return {
        call: {name: round(statistics.median(times[name, call]), 2) for name in buffers}
        for call in ("extend", "sample")
    }


@contextlib.contextmanager
def node_process(capacity=CAPACITY):
    child = Child(
        "torchrl_vllm.replay.node:run_node", {"capacity": capacity, "host": "127.0.0.1", "options": {}}
    )
    try:
        yield child.ready(120)
    finally:
        child.close()


def local_buffer(kind=TensorDictReplayBuffer):
    return kind(storage=LazyMemmapStorage(CAPACITY))


def empty_call():
    """What one round trip of torch's RPC costs, with nothing in it."""
    times = []
    for _ in range(200):
        start = time.perf_counter()
        rpc.rpc_sync("node", os.getpid)
        times.append(1e3 * (time.perf_counter() - start))
    return round(statistics.median(times), 2)


class Example:
    """TorchRL's RPC example: a RemoteTensorDictReplayBuffer behind a remote reference."""

    def __init__(self):
        self._remote = rpc.remote("node", local_buffer, (RemoteTensorDictReplayBuffer,))

    def extend(self, batch):
        return rpc.rpc_sync("node", RemoteTensorDictReplayBuffer.extend, (self._remote, batch))

    def sample(self, count):
        return rpc.rpc_sync("node", RemoteTensorDictReplayBuffer.sample, (self._remote, count))


_nodes = []


def renew_node():
    while _nodes:
        _nodes.pop().close()
    _nodes.append(ReplayBufferNode(CAPACITY))
    return _nodes[0].serve_rpc()


def join(name, port, tcp):
    only_tcp = {"_transports": ["uv"], "_channels": ["basic"]} if tcp else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}", **only_tcp)
    rpc.init_rpc(name, rank=int(name == "node"), world_size=2, rpc_backend_options=options)
    if name == "node":
        rpc.shutdown()


def peers_in_group(tcp):
    with reserved_port() as port:
        server = SPAWN.Process(target=join, args=("node", port, tcp))
        server.start()
        join("client", port, tcp)
    if not tcp:
        start_ray()
        print(json.dumps({"case": "an empty RPC", "call": empty_call()}), flush=True)
    for kind in ("tokens", "pixels"):
        with node_process() as address:
            if tcp:
                buffers = {
                    "example_over_tcp": Example(),
                    "ours_without_files": RemoteReplayBuffer(address, direct=False),
                }
            else:
                buffers = {
                    "local": local_buffer(),
                    "example": Example(),
                    "ray": RayReplayBuffer(
                        storage=lambda: LazyMemmapStorage(CAPACITY), remote_config={"num_cpus": 1}
                    ),
                    "ours": RemoteReplayBuffer(address),
                    "ours_over_rpc": RemoteReplayBuffer(rpc.rpc_sync("node", renew_node)),
                }
            print(json.dumps({"case": kind, **race(buffers, make_batch(kind))}), flush=True)
            del buffers
    rpc.shutdown()
    server.join()


def peers():
    for tcp in (False, True):  # A process can be in one RPC group only.
        process = SPAWN.Process(target=peers_in_group, args=(tcp,))
        process.start()
        process.join()


def collect(address, batch, barrier, stop):
    buffer = RemoteReplayBuffer(address)
    buffer.extend(batch)
    barrier.wait()
    while not stop.value:
        buffer.extend(batch)


def throughput(address, batch, count):
    """Rows a second from ``count`` collectors, into a full buffer."""
    fork, watcher = multiprocessing.get_context("fork"), RemoteReplayBuffer(address)
    while len(watcher) < watcher.storage.max_size:
        watcher.extend(batch)
    barrier, stop = fork.Barrier(count + 1), fork.RawValue("b")
    writers = [fork.Process(target=collect, args=(address, batch, barrier, stop)) for _ in range(count)]
    for writer in writers:
        writer.start()
    barrier.wait()
    time.sleep(1.5)
    before, start = watcher.write_count, time.perf_counter()
    time.sleep(3)
    rate = (watcher.write_count - before) / (time.perf_counter() - start)
    stop.value = 1
    for writer in writers:
        writer.join()
    return rate


def collectors():
    """One node at a time: together their files would pass the kernel's limit on unwritten pages."""

    def measure(batch, size, count):
        with node_process(size) as address:
            return throughput(address, batch, count)

    counts = (1, 2, 4, 32)
    for kind, size in itertools.product(("tokens", "pixels"), (CAPACITY, 10 * CAPACITY)):
        batch = make_batch(kind)
        rounds = [{count: measure(batch, size, count) for count in counts} for _ in range(3)]
        rates = {count: round(statistics.median(found[count] for found in rounds)) for count in counts}
        share = round(rates[32] / max(rates[count] for count in counts[:-1]), 2)
        case = f"{kind}, capacity {size}, rows a second by collectors"
        print(json.dumps({"case": case, **rates, "share": share}), flush=True)


def capacity():
    for kind in ("tokens", "pixels"):
        with node_process() as small, node_process(10 * CAPACITY) as large:
            buffers = {"1x": RemoteReplayBuffer(small), "10x": RemoteReplayBuffer(large)}
            times = race(buffers, make_batch(kind), warm=21 * CAPACITY // BATCH)
            print(json.dumps({"case": f"{kind}, by capacity", **times}), flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (peers, collectors, capacity)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    for chosen in parser.parse_args().cases or cases:
        cases[chosen]()
