"""A sharded rank's extra peak memory during a sync, on two FSDP2 ranks.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/sharded_memory.py

It counts the process's own (anonymous) memory. Its snapshots are shared
memory and are reported apart. A parameter server receives the weights, so that the large model fits.
"""

import ctypes
import json
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from weight_sync import larger, load, size_of

from torchrl_vllm import ParameterServer
from torchrl_vllm.wire.layout import BUCKET_BYTES


def memory(kind):
    return next(
        int(line.split()[1]) << 10
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(kind)
    )


def measure(name, model, server):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.to_local().data.fill_(0.01)
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is free already would hide what the sync takes.
    before, done, peaks = memory("RssAnon"), threading.Event(), []
    watcher = threading.Thread(
        target=lambda: [peaks.append(memory("RssAnon")) for _ in iter(lambda: done.wait(0.001), True)]
    )
    watcher.start()
    server.publish(model)
    done.set()
    watcher.join()
    sizes = {
        "model": size_of(model),
        "extra_peak": max(peaks) - before,
        "bound": 2 * BUCKET_BYTES + max(parameter.nbytes for parameter in model.parameters()),
        "shared": memory("RssShmem"),
    }
    print(
        json.dumps(
            {"case": name, "rank": dist.get_rank(), **{f"{k}_mb": round(v / 1e6) for k, v in sizes.items()}}
        )
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    small = load(torch.bfloat16)
    handles = [ParameterServer() if dist.get_rank() == 0 else None]
    owner = handles[0]
    dist.broadcast_object_list(handles)
    with owner or handles[0] as server:
        large = larger(small)
        server.publish(small.state_dict()) if owner else None  # Loads the code that a sync needs.
        measure("135M", small, server)
        measure("ten times larger", large, server)
        dist.barrier()
    dist.destroy_process_group()
