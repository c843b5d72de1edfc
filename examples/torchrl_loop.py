"""Your own TorchRL loop: an env, a collector, advantages, a loss, a buffer and an updater.

python examples/torchrl_loop.py [MODEL]
"""

import itertools
import sys

import torch
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform
from torchrl.envs.llm import ChatEnv
from torchrl.objectives.llm import GRPOLoss, MCAdvantage
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchrl_vllm import (
    EpisodeCollector,
    LocalEngine,
    ReplayBufferNode,
    TokenActor,
    micro_batches,
    vLLMRemoteWeightUpdater,
)


class LetterReward(Transform):
    """The share of letters in the reply."""

    def _step(self, before, after):
        reply = after[0]["history"].prompt[-1].content
        return after.set("reward", torch.tensor([[[sum(map(str.isalpha, reply)) / (len(reply) or 1)]]]))

    def transform_reward_spec(self, spec):
        return Composite(reward=Unbounded((1, 1, 1)), shape=(1,))


def train(name, engine, steps=3, group=8):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    )
    actor = TokenActor(model)
    loss = GRPOLoss(actor, entropy_bonus=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def make_env():
        return ChatEnv(batch_size=(1,), input_mode="history", tokenizer=tokenizer).append_transform(
            LetterReward()
        )

    # The collector's rows have an advantage already. This shows where one of your own would go.
    advantage = MCAdvantage(group, prompt_key="group")
    with (
        vLLMRemoteWeightUpdater(engine, model, in_flight="keep") as updater,
        ReplayBufferNode(256, consume_after_n_samples=1, transform=advantage) as buffer,
    ):
        updater.push_weights()
        prompts = (f"Name {n} animals." for n in itertools.count(2))
        options = {"group_size": group, "concurrency": group, "sampling": {"max_tokens": 8}}
        collector = EpisodeCollector(
            engine, rows=prompts, env=make_env, replay_buffer=buffer, weight_updater=updater, **options
        )
        for step, _ in zip(range(steps), collector, strict=False):
            with buffer.take(group) as rows:
                for batch, share in micro_batches(rows, actor):
                    (share * loss(batch).loss_objective).backward()
                optimizer.step()
                optimizer.zero_grad()
            collector.update_policy_weights_()
            print(
                f"step {step}: reward {rows['next', 'reward'].mean():.2f}, engine at version {engine.version}"
            )
        collector.shutdown()


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with LocalEngine(name) as engine:
        train(name, engine)
