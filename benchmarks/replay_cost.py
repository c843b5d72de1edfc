"""What a batch of 256 rows costs on a node of 100,000 rows, and on one of 4 million.

    python benchmarks/replay_cost.py [CASE ...]

Prints JSON lines. Times are medians in milliseconds, through a client in the node's process. The two nodes take
turns, and 256 new rows are written before each call, so that none finds its answer ready.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import time

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
from tensordict import TensorDict
from torchrl.data.replay_buffers.samplers import ConsumingSampler

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode

SIZES, BATCH, GROUP, CALLS = (100_000, 4_000_000), 256, 8, 100
ONCE, GROUPED = {"consume_after_n_samples": 1}, {"group_key": "group", "group_size": GROUP}
# The node's options, the client's, and those of the call. A min_version is the share of the rows that is stale.
CASES = {
    "grouped take": (ONCE | GROUPED, {}, {}),
    "grouped take, oldest": (ONCE | GROUPED, {}, {"order": "oldest"}),
    "grouped take, min_version": (ONCE | GROUPED, {}, {"min_version": 0.5}),
    "take": (ONCE, {}, {}),
    "take, oldest": (ONCE, {}, {"order": "oldest"}),
    "min_version": ({}, {}, {"min_version": 0.5}),
    "min_version, few fresh": ({}, {}, {"min_version": 0.99}),
    "shard": ({}, {"shard": (1, 4)}, {}),
    "oldest": ({}, {}, {"order": "oldest"}),
    "grouped, min_version and shard": (GROUPED, {"shard": (1, 4)}, {"min_version": 0.5}),
    "prioritized, min_version and shard": ({"alpha": 0.7}, {"shard": (1, 4)}, {"min_version": 0.5}),
}


def rows(first, count):
    """A version lasts for a batch."""
    ids = torch.arange(first, first + count)
    return TensorDict(group=ids // GROUP, weight_version=ids // BATCH, batch_size=[count])


def timed(node, client, options, first):
    node.extend(rows(first, BATCH))
    if stale := options.get("min_version"):
        options = {**options, "min_version": int(first - (1 - stale) * node.stats()["capacity"]) // BATCH}
    began = time.perf_counter()
    if isinstance(node.sampler, ConsumingSampler):
        with client.take(BATCH, **options):
            pass
    else:
        client.sample(BATCH, **options)
    return 1000 * (time.perf_counter() - began)


def measure(node_options, client_options, options):
    with contextlib.ExitStack() as stack:
        calls = []
        for size in SIZES:
            node = stack.enter_context(ReplayBufferNode(size + BATCH, **node_options))
            for first in range(0, size, 50_000):
                node.extend(rows(first, 50_000))
            client = stack.enter_context(RemoteReplayBuffer(node.serve(), **client_options))
            calls.append(functools.partial(timed, node, client, options))
        times = [
            [call(size + turn * BATCH) for call, size in zip(calls, SIZES, strict=True)]
            for turn in range(CALLS)
        ]
    small, large = map(statistics.median, zip(*times, strict=True))
    return {"small": small, "large": large, "ratio": large / small, "first call, large": times[0][1]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    for case in parser.parse_args().cases or CASES:
        figures = {name: round(value, 2) for name, value in measure(*CASES[case]).items()}
        print(json.dumps({"case": case, **figures}), flush=True)
