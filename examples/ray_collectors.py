"""A collector in a Ray actor that builds its own vllm.LLM. The updater finds the engine by itself.

python examples/ray_collectors.py [MODEL]
"""

import os
import sys

os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps this one-machine Ray on loopback.

import ray
import torch
from torchrl.collectors.llm import RayLLMCollector
from torchrl.envs.llm import ChatEnv
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchrl_vllm import vLLMRemoteWeightUpdater
from torchrl_vllm.net.ray import start_ray

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
gpus = int(torch.cuda.is_available())


def make_env():
    questions = torch.utils.data.DataLoader(
        [{"query": f"What is {n} + 1?"} for n in range(100)], batch_size=2
    )
    return ChatEnv.from_dataloader(
        questions, tokenizer=AutoTokenizer.from_pretrained(name), batch_size=(2,), group_repeats=True
    )


def make_policy():
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_HOST_IP="127.0.0.1"
    )
    os.environ["TORCH_COMPILE_DISABLE"] = str(int(not gpus))  # Starts faster on a CPU.
    from vllm import LLM

    from torchrl_vllm import vLLMPolicy

    on_cpu = {} if gpus else {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 128 << 20}
    return vLLMPolicy(LLM(name, max_model_len=256, **on_cpu), generate_kwargs={"max_new_tokens": 8})


start_ray(num_cpus=1)  # A private Ray on loopback. On a cluster, call ray.init(address=...) instead.
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
with vLLMRemoteWeightUpdater(None, model=model) as updater:
    collector = RayLLMCollector(
        make_env,
        policy_factory=make_policy,
        dialog_turns_per_batch=2,
        reset_at_each_iter=True,
        weight_updater=updater,
        remote_config={"num_cpus": 1, "num_gpus": gpus},
    )
    for _, batch in zip(range(3), collector, strict=False):
        print("versions:", batch["weight_version"].view(-1).tolist())
        model.model.norm.weight.data *= 0.9  # Your training step.
        collector.update_policy_weights_()
    print("verified:", updater.verify())
    collector.shutdown()
ray.shutdown()
