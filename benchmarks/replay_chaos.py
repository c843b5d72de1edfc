"""Kills the replay node and its collectors under load, and audits every row.

    python benchmarks/replay_chaos.py --kills 200

Each batch names its writer and number. A writer logs a batch once it is acknowledged. One buffer is large
enough to keep every row for the audit; a second, small one wraps around while a reader checks each row that
it samples. Processes are forked, so that a restart takes milliseconds.
"""

import argparse
import collections
import json
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

import torch
from tensordict import TensorDict, lazy_stack

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode
from torchrl_vllm.net.channel import reserved_port

ROWS = 4
FORK = multiprocessing.get_context("fork")
CAPACITIES = {"all": 1_000_000, "ring": 37}


def batch(key):
    return lazy_stack(
        [TensorDict(key=key, row=i, tokens=torch.full((1 + (key + i) % 500,), key + i)) for i in range(ROWS)]
    )


def is_whole(row):
    value = int(row["key"] + row["row"])
    return len(row["tokens"]) == 1 + value % 500 and bool((row["tokens"] == value).all())


def node(folder, ports, ready):
    nodes = [ReplayBufferNode(capacity, scratch_dir=folder / name) for name, capacity in CAPACITIES.items()]
    ready.send([node.serve(port=port) for node, port in zip(nodes, ports, strict=True)])
    time.sleep(3600)


def collector(folder, addresses, identity):
    buffers = [RemoteReplayBuffer(address, direct=identity % 2 == 0) for address in addresses]
    log = os.open(folder / f"acknowledged-{identity}", os.O_WRONLY | os.O_CREAT)
    for key in range(identity << 20, (identity + 1) << 20):
        for buffer in buffers:
            buffer.extend(batch(key))
        os.write(log, b"%d\n" % key)


def reader(address, seen, torn):
    buffer = RemoteReplayBuffer(address)
    while True:
        rows = buffer.sample(16, timeout=60).unbind(0)
        seen.value += len(rows)
        torn.value += sum(not is_whole(row) for row in rows)


def start(target, *arguments):
    process = FORK.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def kill(process):
    assert process.is_alive(), f"a process ended by itself, with code {process.exitcode}"
    process.kill()
    process.join()


def start_node(folder, ports=(0, 0)):
    """Without ports, the nodes take those of their last run."""
    here, there = FORK.Pipe()
    process = start(node, folder, ports, there)
    assert here.poll(60), "the node did not come back"
    return process, here.recv()


def campaign(folder, ports, kills, seed):
    rng, node_kills = random.Random(seed), 0
    server, addresses = start_node(folder, ports)
    collectors = [start(collector, folder, addresses, identity) for identity in range(3)]
    seen, torn = FORK.RawValue("q"), FORK.RawValue("q")
    checker = start(reader, addresses[1], seen, torn)
    for identity in range(3, 3 + kills):
        time.sleep(rng.uniform(0.05, 0.3))
        if rng.random() < 0.5:
            kill(server)
            server, again = start_node(folder)
            assert again == addresses
            node_kills += 1
        else:
            victim = rng.randrange(len(collectors))
            kill(collectors[victim])
            collectors[victim] = start(collector, folder, addresses, identity)
    for process in (*collectors, checker, server):
        kill(process)

    acknowledged = {int(key) for log in folder.glob("acknowledged-*") for key in log.read_text().split()}
    counts = collections.Counter()
    with ReplayBufferNode(CAPACITIES["all"], scratch_dir=folder / "all") as survivor:
        for first in range(0, len(survivor), 4096):
            for row in survivor[first : first + 4096].unbind(0):
                counts[int(row["key"])] += 1
                torn.value += not is_whole(row)
    return {
        "kills": kills,
        "node_kills": node_kills,
        "acknowledged": len(acknowledged) * ROWS,
        "sampled": seen.value,
        "torn": torn.value + sum(count < ROWS for count in counts.values()),
        "lost": len(acknowledged - counts.keys()),
        "duplicated": sum(count > ROWS for count in counts.values()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, reserved_port() as one, reserved_port() as other:
        outcome = campaign(Path(scratch), (one, other), **vars(parser.parse_args()))
    print(json.dumps(outcome))
    raise SystemExit(bool(outcome["torn"] or outcome["lost"] or outcome["duplicated"]))
