"""The wire's parts against a plain copy, on the GPU if there is one. Needs only torch.

PYTHONPATH=. python benchmarks/wire.py
"""

import json
import statistics
import time

import torch

from torchrl_vllm.wire import checksum
from torchrl_vllm.wire.chunks import Portion, holding_all
from torchrl_vllm.wire.layout import Layout, Spec
from torchrl_vllm.wire.segment import Segment
from torchrl_vllm.wire.snapshot import Snapshot

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(function):
    times = []
    for _ in range(6):
        start = time.perf_counter()
        function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def fill(snapshot, tensors):
    snapshot = Snapshot(1, snapshot.portion, snapshot)
    with snapshot.writing():
        for name, tensor in tensors.items():
            snapshot.write(name, tensor)
    return snapshot


if __name__ == "__main__":
    whole = torch.randn(128 << 20, device=DEVICE).bfloat16()
    tensors = {str(index): part for index, part in enumerate(whole.chunk(64))}
    layout = Layout(Spec.of(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    portion = Portion(layout, holding_all(layout.specs), 1 << 20)
    spare = Snapshot(1, portion, Segment.create(layout.nbytes))
    host = torch.zeros(whole.shape, dtype=whole.dtype)
    copy = seconds(lambda: host.copy_(whole))
    parts = {
        "snapshot": lambda: fill(spare, tensors),
        "checksum": lambda: checksum.checksum(whole),
        "portable_checksum": lambda: checksum.checksum(whole, portable=True),
    }
    ratios = {f"{name}_over_copy": round(seconds(part) / copy, 2) for name, part in parts.items()}
    print(json.dumps({"device": DEVICE, "copy_to_host_seconds": round(copy, 4), **ratios}))
