"""Four ranks and three engines, each on a host of its own. Prints what happened."""

import json
import os
import signal
import sys

import hosts

hosts.enter()
import roles  # noqa: E402
import torch  # noqa: E402
from cluster import counting  # noqa: E402
from helpers import gap, load  # noqa: E402
from hosts import everywhere  # noqa: E402

from torchrl_vllm.wire.chunk_server import ADVERTISE  # noqa: E402

path, results = sys.argv[1], {}
with hosts.Cluster() as cluster:
    servers = [cluster.host() for _ in range(3)]
    starting = [server.call("engine", path) for server in servers]
    ranks = cluster.trainer(4)
    engines = [started.result()[0] for started in starting]

    def observe(case, work, alive=engines):
        reports, sent, received = counting(ranks + servers, work)
        results[case] = {
            "gap": max(gap(engine, model) for engine in alive),
            "sent": [count / size for count in sent[:4]],
            "received": [count / size for count in received[4:]],
            "reports": reports,
        }

    def push(case, alive=engines):
        everywhere(ranks, "change")
        roles.change(model)
        observe(case, lambda: everywhere(ranks, "push"), alive)

    for layout in ("ddp", "hsdp", "fsdp2"):
        size, model = everywhere(ranks, "build", path, layout)[0], load(path, dtype=torch.float32)
        everywhere(ranks, "connect", engines, port_range=(20000, 20003), bucket_bytes=1 << 16)
        push(layout)
    results["ports"] = everywhere(ranks + servers, "listening_on")

    ranks[0].call("updater_call", "remove_engine", engines[2]).result()
    push("two", engines[:2])
    observe("late", lambda: ranks[0].call("updater_call", "add_engine", engines[2]).result())

    everywhere(ranks, "connect", engines, transport="gloo")
    push("collective")

    # One host has no room for a shadow, and another can only dial out.
    engines[0] = servers[0].call("engine", path, env={"SLURM_MEM_PER_NODE": "1"}).result()[0]
    engines[1], doomed = servers[1].call("engine", path, env={ADVERTISE: "10.201.0.200"}).result()
    everywhere(ranks, "connect", engines, timeout=20)
    push("hindered")

    # After a warm start the engine is no descendant of the host's process, and would outlive it by seconds.
    os.kill(doomed, signal.SIGKILL)
    servers[1].signal(signal.SIGKILL)
    del servers[1]
    push("bereft", [engines[0], engines[2]])
print(json.dumps(results))
