"""A step of ``train`` beside one of TRL's GRPOTrainer, on the same rows and model. No engine takes part.

Each trainer runs in a process of its own, with a learning rate of 0, and their gradients must have the same norm.
Off a GPU, TRL also computes the prompts' logits. The rows "as on a GPU" have that switched off.

usage: training.py [memory] [shared] [unshared] [fake]
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
os.environ.update(TQDM_DISABLE="1", THP_MEM_ALLOC_ENABLE="1")  # The second as the command does.

import numpy as np
import torch
import training_fake

from torchrl_vllm import TokenActor
from torchrl_vllm.objectives.forest import Forest
from torchrl_vllm.recipes import memory
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.learner import Learner
from torchrl_vllm.recipes.losses import weighed
from torchrl_vllm.rollouts.groups import advantages

sys.path.append(str(Path(__file__).parent.parent / "test"))
from helpers import load, save_tiny
from objective_parts import LOG_PROBS, TOKENS, make_row

NARROW = {"vocab_size": 151_936, "hidden_size": 128, "intermediate_size": 512, "head_dim": 32}
# A quarter of its arithmetic is in the head, as in Qwen3-0.6B.
SMALL = {"vocab_size": 16_384, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Job(NamedTuple):
    """One group, whose rewards are 0, 1, 0 and so on."""

    model: str
    prompts: list
    replies: list
    steps: int


class Meter:
    """The median time of the steps, the most memory that they add, and the positions of the last."""

    def __init__(self, model):
        self.seconds, self.positions, self.before = [], 0, None
        model.get_input_embeddings().register_forward_hook(self._count)

    def _count(self, _, given, output):
        self.positions += given[0].numel()

    def begin(self):
        if self.before is None:
            Path("/proc/self/clear_refs").write_text("5")
            if DEVICE.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            self.before = self._peak()
        self.positions, self._began = 0, time.perf_counter()

    def end(self):
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._began)

    def _peak(self):
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def result(self, norm):
        return statistics.median(self.seconds), self._peak() - self.before, self.positions, norm


@torch.no_grad()
def fresh_rows(job):
    actor, rows = TokenActor(load(job.model).to(DEVICE)), []
    gains = advantages([float(n % 2) for n in range(len(job.prompts))])
    for prompt, reply, advantage in zip(job.prompts, job.replies, gains, strict=True):
        row = make_row(prompt + reply, range(len(prompt), len(prompt + reply)), advantage)
        rows.append(
            row.set(LOG_PROBS, actor.get_dist(row[None]).log_prob(row[None][TOKENS].to(DEVICE))[0].cpu())
        )
    return rows


def ours(job, rows):
    rollout = {"prompts_per_step": 1, "samples_per_prompt": len(rows)}
    config = make_config({"model": job.model, "optimizer.lr": 0, "rollout": rollout})
    longest = max(len(row[TOKENS]) for row in rows)
    needs = memory.needs_of(config, None, 1, DEVICE.type, DEVICE.type == "cuda")
    with contextlib.redirect_stdout(io.StringIO()):
        room = memory.room_on_gpu(DEVICE) if DEVICE.type == "cuda" else memory.room_on_host(config)
        lengths = memory.Lengths(longest, longest, max(map(len, job.prompts)))
        choice = memory.choose(config, needs, room, lengths, 1)
    learner = Learner(choice.applied_to(config), DEVICE)
    meter = Meter(learner.model)
    for step in range(job.steps):
        meter.begin()
        found = learner.step([weighed(config, [[row] for row in rows])], step + 1, 0)
        meter.end()
    return meter.result(found["grad_norm"])


def trls(job, rows_at_once, as_on_a_gpu=True, checkpointing=False):
    import datasets
    import transformers
    import trl
    import trl.trainer.utils

    if as_on_a_gpu:  # Here, it only chooses the positions that are scored.
        trl.trainer.utils._use_triton = lambda device: True
    count, model = len(job.prompts), load(job.model)
    meter = Meter(model)

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            meter.begin()

        def on_step_end(self, *_, **__):
            meter.end()

    def rollouts(prompts, trainer):
        log_probs = [[0.0] * len(reply) for reply in job.replies]
        return {"prompt_ids": job.prompts, "completion_ids": job.replies, "logprobs": log_probs}

    def reward(completions, **_):
        return [float(n % 2) for n in range(len(completions))]

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = trl.GRPOConfig(
            folder,
            **{"max_steps": job.steps, "learning_rate": 0, "loss_type": "grpo", "num_generations": count},
            **{
                "per_device_train_batch_size": rows_at_once,
                "gradient_accumulation_steps": count // rows_at_once,
            },
            **{
                "bf16": DEVICE.type == "cuda",
                "use_cpu": DEVICE.type == "cpu",
                "gradient_checkpointing": checkpointing,
            },
            **{"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True},
        )
        prompts = datasets.Dataset.from_dict({"prompt": ["any"] * job.steps})
        trainer = trl.GRPOTrainer(
            model, reward, settings, prompts, rollout_func=rollouts, callbacks=[Timing()]
        )
        trainer.train()
    return meter.result(trainer.state.log_history[0]["grad_norm"])


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result(timeout=3600)


def compare(title, job, baselines):
    rows = fresh_rows(job)
    tokens = [row[TOKENS].numpy() for row in rows]
    distinct, results = len(Forest.of(tokens).tokens), {"ours": apart(ours, job, rows)}
    results |= {name: apart(trls, job, *options) for name, options in baselines.items()}
    print(f"\n{title}: {sum(map(len, tokens))} tokens, {distinct} of them distinct\n")
    print("| | seconds | ours / this | GB added | ours / this | positions a distinct token |\n|" + "---|" * 6)
    own_seconds, own_added, _, own_norm = results["ours"]
    for name, (seconds, added, positions, norm) in results.items():
        assert abs(norm / own_norm - 1) < (0.05 if DEVICE.type == "cuda" else 1e-3), (name, norm, own_norm)
        print(
            f"| {name} | {seconds:.2f} | {own_seconds / seconds:.2f} | {added / 1e9:.2f} | {own_added / added:.2f} "
            f"| {positions / distinct:.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["memory", "shared", "unshared", "fake"])
    options, random = parser.parse_args(), np.random.default_rng(0)

    def text(length, sizes):
        return random.integers(3, sizes["vocab_size"], length).tolist()

    with tempfile.TemporaryDirectory() as folder:
        narrow, small = (
            save_tiny(
                Path(folder, name), "qwen3", **sizes, tie_word_embeddings=True, max_position_embeddings=8192
            )
            for name, sizes in (("narrow", NARROW), ("small", SMALL))
        )
        for length in (2000, 8000) if "memory" in options.cases else ():
            job = Job(narrow, [text(200, NARROW)] * 2, [text(length - 200, NARROW) for _ in range(2)], 2)
            compare(
                f"Two rows of {length}", job, {"TRL": (1, False, True), "TRL as on a GPU": (1, True, True)}
            )
        baselines = {"TRL": (8, False), "TRL as on a GPU": (8,), "TRL as on a GPU, row by row": (1,)}
        if "shared" in options.cases:
            job = Job(small, [text(600, SMALL)] * 8, [text(200, SMALL) for _ in range(8)], 7)
            compare("8 replies of 200 to a prompt of 600", job, baselines)
        if "unshared" in options.cases:
            lengths = random.permutation(np.linspace(100, 2000, 8).astype(int))
            prompts, replies = (
                [text(n // 4, SMALL) for n in lengths],
                [text(n - n // 4, SMALL) for n in lengths],
            )
            compare("8 rows of 100 to 2000", Job(small, prompts, replies, 3), baselines)
    if "fake" in options.cases:
        apart(training_fake.main)


if __name__ == "__main__":
    main()
