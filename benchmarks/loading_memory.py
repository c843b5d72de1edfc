"""Each rank's extra peak memory while ``train`` loads a model, beside loading all of it first.

    python benchmarks/loading_memory.py [RANKS]

The model has 0.9 GB of random float32 weights, stored as bfloat16. Memory is the resident set, mapped files included.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
sys.path.append(str(Path(__file__).parent.parent / "test"))

import helpers
import torch
import torch.distributed as dist
from sharded_memory import memory

from torchrl_vllm.recipes import loading, ranks
from torchrl_vllm.recipes.config import make_config

SIZES = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 14}


def measure(folder, sharding, how):
    with (
        ranks.joined() as together,
        mock.patch.object(loading, "_find_pieces", wraps=loading._find_pieces) as find,
    ):
        if how == "whole":
            find.return_value = None
        loading.load_model(
            make_config({"model": f"{folder}/tiny"}), sharding, together.device
        )  # For the imports.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = memory("VmRSS")
        model = loading.load_model(make_config({"model": folder}), sharding, together.device)
        dist.all_reduce(peak := torch.tensor(memory("VmHWM") - before), dist.ReduceOp.MAX)
        size = 4 * sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters())
        if together.is_first:
            figures = {"model_mb": size // 10**6, "extra_peak_in_models": round(int(peak) / size, 2)}
            print(json.dumps({"sharding": sharding, "loading": how, **figures}))


if __name__ == "__main__" and "RANK" in os.environ:
    measure(*sys.argv[1:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        helpers.load(helpers.save_tiny(folder, **SIZES), dtype=torch.bfloat16).save_pretrained(folder)
        helpers.save_tiny(f"{folder}/tiny")
        for case in (("fsdp2", "whole"), ("fsdp2", "by shard"), ("zero3", "by shard")):
            done = helpers.torchrun(__file__, folder, *case, ranks=int(sys.argv[1]) if sys.argv[1:] else 4)
            print(done.stdout.splitlines()[-1], flush=True)
