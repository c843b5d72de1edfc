"""
Your own loop on two ranks
==========================

GRPO from its parts: a collector, a replay node that hands out whole groups, the actor, TorchRL's loss and the updater.
The model is sharded over two FSDP2 ranks, and learns to answer with digits.
"""

# %%
# What the first rank adds
# ------------------------
# It alone has the engine, the node and the collector. The collector's rows have their ``advantage`` and the id of
# their ``group``. With ``group_key``, the node hands out a group only when it is whole, and to one taker. Each row's
# ``group_size`` tells it when that is.

import contextlib
import itertools
import multiprocessing
import os
import string
import tempfile

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import toy
from torch.distributed.fsdp import fully_shard
from torchrl.objectives.llm import GRPOLoss
from transformers import AutoModelForCausalLM

from torchrl_vllm import (
    EpisodeCollector,
    LocalEngine,
    RemoteReplayBuffer,
    ReplayBufferNode,
    TokenActor,
    micro_batches,
    vLLMRemoteWeightUpdater,
)

RANKS, STEPS, GROUPS_PER_RANK = 2, 28, 2


def start_rollouts(engine, stack):
    node = stack.enter_context(
        ReplayBufferNode(256, consume_after_n_samples=1, group_key="group", group_size="group_size")
    )
    collector = EpisodeCollector(
        engine,
        rows=itertools.cycle(string.ascii_lowercase),
        prompt=lambda letter: [{"role": "user", "content": f"code {letter}?"}],
        reward=lambda group: [toy.digits(episode.completion) for episode in group.episodes],
        group_size=8,
        sampling={"max_tokens": 6},
        replay_buffer=node,
    )
    stack.callback(collector.shutdown)
    return node.serve(), iter(collector)


# %%
# What every rank runs
# --------------------
# The calls marked *together* are collectives: every rank makes them, in the same order. ``micro_batches`` gives
# all ranks as many batches, whatever their rows, so their passes pair up. Its shares make the sum of the losses
# the mean over all ranks' tokens. Under ``torchrun``, this function would be the whole script.


def train(rank, folder, engine, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    model = AutoModelForCausalLM.from_pretrained(folder)
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    actor = TokenActor(model)  # Together.
    loss = GRPOLoss(actor, entropy_bonus=False)

    with contextlib.ExitStack() as stack:
        updater = vLLMRemoteWeightUpdater(
            [engine] if rank == 0 else None, model, in_flight="keep"
        )  # Together.
        stack.enter_context(updater).push_weights()  # Together.
        address, collecting = start_rollouts(engine, stack) if rank == 0 else (None, iter(()))
        dist.broadcast_object_list(addresses := [address])  # Together.
        buffer = stack.enter_context(RemoteReplayBuffer(addresses[0]))

        for step in range(STEPS):
            for _ in itertools.islice(collecting, RANKS * GROUPS_PER_RANK):
                pass  # Each turn writes one group to the node.
            with buffer.take(groups=GROUPS_PER_RANK) as rows:
                for batch, share in micro_batches(rows, actor, max_tokens=128):  # Together.
                    (share * loss(batch).loss_objective).backward()  # Together.
                optimizer.step()
                optimizer.zero_grad()
                results.put((step, rows["next", "reward"].mean().item()))
            updater.push_weights()  # Together.
    dist.destroy_process_group()


# %%
# Two ranks
# ---------
# The collector keeps generating while the ranks step, so a row may be a version or two old. The loss's ratio
# corrects for that.

fork = multiprocessing.get_context("fork")
with tempfile.TemporaryDirectory() as folder, LocalEngine(toy.save_model(folder), dtype="float32") as engine:
    results = fork.Queue()
    ranks = [fork.Process(target=train, args=(rank, folder, engine, results)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    rewards = [0.0] * STEPS
    for _ in range(RANKS * STEPS):
        step, reward = results.get(timeout=300)
        rewards[step] += reward / RANKS
    for process in ranks:
        process.join()

print(f"reward: {rewards[0]:.2f} -> {rewards[-1]:.2f}")
plt.plot(range(1, STEPS + 1), rewards)
plt.xlabel("step")
plt.ylabel("mean reward")
