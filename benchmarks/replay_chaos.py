"""Kills the replay node, its collectors and its trainer under load, and audits every row.

    python benchmarks/replay_chaos.py --kills 200

Each batch names its writer and number. A writer logs a batch once it is acknowledged. One buffer is large
enough to keep every row for the audit; a second, small one wraps around while a reader checks each row that
it samples. From a third, a trainer takes rows, and saves and acknowledges a checkpoint of what it has seen every
third step. Processes are forked, so that a restart takes milliseconds.
"""

import argparse
import collections
import contextlib
import itertools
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
CAPACITIES = {"all": 1_000_000, "ring": 37, "queue": 1_000_000}


def batch(key):
    return lazy_stack(
        [TensorDict(key=key, row=i, tokens=torch.full((1 + (key + i) % 500,), key + i)) for i in range(ROWS)]
    )


def is_whole(row):
    value = int(row["key"] + row["row"])
    return len(row["tokens"]) == 1 + value % 500 and bool((row["tokens"] == value).all())


def open_node(folder, name):
    options = {"consume_after_n_samples": 1} if name == "queue" else {}
    return ReplayBufferNode(CAPACITIES[name], scratch_dir=folder / name, **options)


def checkpoints(folder):
    """Whole lines only: a kill may have cut the last."""
    path = folder / "checkpoints"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def trainer(folder, address, torn):
    buffer, saved, seen = RemoteReplayBuffer(address), checkpoints(folder), []
    log = os.open(folder / "checkpoints", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.ftruncate(log, sum(len(json.dumps(line)) + 1 for line in saved))
    buffer.rewind(3 * len(saved))
    for step in itertools.count(3 * len(saved) + 1):
        with buffer.take(7, step=step, timeout=60) as rows:
            torn.value += sum(not is_whole(row) for row in rows.unbind(0))
            seen += zip(rows["key"].tolist(), rows["row"].tolist(), strict=True)
        if step % 3 == 0:
            os.write(log, f"{json.dumps(seen)}\n".encode())
            buffer.acknowledge(step)
            seen = []


def node(folder, ports, ready):
    nodes = [open_node(folder, name) for name in CAPACITIES]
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


def start_node(folder, ports=(0, 0, 0)):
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
    learner = start(trainer, folder, addresses[2], torn)
    for identity in range(3, 3 + kills):
        time.sleep(rng.uniform(0.05, 0.3))
        if (victim := rng.choice(["node", "collector", "trainer"])) == "node":
            kill(server)
            server, again = start_node(folder)
            assert again == addresses
            node_kills += 1
        elif victim == "trainer":
            kill(learner)
            learner = start(trainer, folder, addresses[2], torn)
        else:
            victim = rng.randrange(len(collectors))
            kill(collectors[victim])
            collectors[victim] = start(collector, folder, addresses, identity)
    for process in (*collectors, checker, learner, server):
        kill(process)

    acknowledged = {int(key) for log in folder.glob("acknowledged-*") for key in log.read_text().split()}
    counts = collections.Counter()
    with open_node(folder, "all") as survivor:
        for first in range(0, len(survivor), 4096):
            for row in survivor[first : first + 4096].unbind(0):
                counts[int(row["key"])] += 1
                torn.value += not is_whole(row)
    trained = collections.Counter(tuple(row) for line in checkpoints(folder) for row in line)
    consumed = trained.total()
    with open_node(folder, "queue") as queue:
        queue.rewind(3 * len(checkpoints(folder)))
        while len(queue):
            rest = queue.sample(4096, layout="jagged")
            trained.update(zip(rest["key"].tolist(), rest["row"].tolist(), strict=True))
    return {
        "kills": kills,
        "node_kills": node_kills,
        "acknowledged": len(acknowledged) * ROWS,
        "sampled": seen.value,
        "consumed": consumed,
        "torn": torn.value + sum(count < ROWS for count in counts.values()),
        "lost": len(acknowledged - counts.keys())
        + len(set(itertools.product(acknowledged, range(ROWS))) - trained.keys()),
        "duplicated": sum(count > ROWS for count in counts.values()) + trained.total() - len(trained),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in CAPACITIES]
        outcome = campaign(Path(scratch), ports, **vars(parser.parse_args()))
    print(json.dumps(outcome))
    raise SystemExit(bool(outcome["torn"] or outcome["lost"] or outcome["duplicated"]))
