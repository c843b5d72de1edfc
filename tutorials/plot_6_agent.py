"""
Training an agent that speaks OpenAI
====================================

An agent written against the ``openai`` client is trained by changing its ``base_url``. This one holds a
conversation of two turns with SmolLM2-135M-Instruct, and wants the second answer as a bare word.
"""

# %%
# The agent
# ---------
# It knows nothing of training. The reward is for a last reply that ends by itself, within a few tokens.

import itertools

import matplotlib.pyplot as plt
import openai
import torch
from transformers import AutoModelForCausalLM

from torchrl_vllm import EpisodeCollector, LocalEngine, vLLMRemoteWeightUpdater


def agent(episode, thing):
    with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        messages = [{"role": "system", "content": "Be brief."}]
        for question in (f"Name a {thing}.", "Its colour? One word."):
            messages.append({"role": "user", "content": question})
            choice = client.chat.completions.create(model="any", messages=messages, max_tokens=5).choices[0]
            messages.append({"role": "assistant", "content": choice.message.content})
    return float(choice.finish_reason == "stop")


# %%
# The trainer
# -----------
# An episode comes back as one row of token ids. The mask marks what the model sampled, in both turns, and
# ``advantage`` compares the episode with the others of its group. ``torchrl-vllm train --agent`` does the same with
# TorchRL's losses, sharding and checkpoints.

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)


def learn(group):
    def padded(*key):
        return group.get(key, as_padded_tensor=True, padding_side="right")

    tokens, sampled = padded("tokens", "full"), padded("masks", "all_assistant_mask")[:, 1:]
    logits = model.lm_head(model.model(tokens[:, :-1]).last_hidden_state[sampled])
    log_probs = -torch.nn.functional.cross_entropy(logits, tokens[:, 1:][sampled], reduction="none")
    ratio = (log_probs - padded("log_probs", "full")[:, 1:][sampled]).exp().detach().clamp(max=2)
    (-ratio * log_probs * group["advantage"][:, 0].expand_as(sampled)[sampled]).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


# %%
# The loop
# --------
# The next group's episodes are already running while the trainer steps. A sync does not interrupt them: each token
# keeps the version and the log-probability under which it was sampled.

rewards = []
with LocalEngine(name, seed=0) as engine, vLLMRemoteWeightUpdater(engine, model, in_flight="keep") as updater:
    things = itertools.cycle(["fruit", "bird", "flower", "gem"])
    collector = EpisodeCollector(engine, agent, things, group_size=12, concurrency=12, weight_updater=updater)
    for group in itertools.islice(collector, 16):
        rewards.append(float(group["next", "reward"].mean()))
        if group["advantage"].any():
            learn(group)
            collector.update_policy_weights_()
    collector.shutdown()

# One group is noisy, so compare the first round of the four prompts with the last.
print(f"reward: {sum(rewards[:4]) / 4:.2f} -> {sum(rewards[-4:]) / 4:.2f}")
plt.plot(rewards, "o-")
plt.xlabel("group")
plt.ylabel("reward")
