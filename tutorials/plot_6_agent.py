"""
Training an agent of the OpenAI Agents SDK
==========================================

An agent is trained by changing its ``base_url``. This one is written with the Agents SDK, and has a tool. It runs on
SmolLM2-135M-Instruct, which learns to pass on what the tool says, and then to stop.
"""

# %%
# The agent
# ---------
# It knows nothing of training. The SDK uploads traces unless that is turned off. A model this small seldom calls a
# tool by itself, so the first turn demands a call, which the server holds to the model's own form for calls.

import itertools
from typing import Literal

import agents
import matplotlib.pyplot as plt
import openai
import torch
from transformers import AutoModelForCausalLM

from torchrl_vllm import EpisodeCollector, LocalEngine, vLLMRemoteWeightUpdater

agents.set_tracing_disabled(True)
COLOURS = {"door": "green", "roof": "red", "boat": "blue", "car": "black"}


@agents.function_tool
def colour(thing: Literal["door", "roof", "boat", "car"]) -> str:
    return COLOURS[thing]


async def agent(episode, thing):
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False)
        model = agents.OpenAIResponsesModel("any", client)
        helper = agents.Agent(
            "Helper", instructions="Be brief.", tools=[colour], model=model, model_settings=settings
        )
        answer = (await agents.Runner.run(helper, f"What colour is the {thing}?", max_turns=2)).final_output
    return float(COLOURS[thing] in answer.lower()) * min(1, 20 / len(answer or "?"))


# %%
# The chat template
# -----------------
# Most models' own templates have tools, and need nothing here. This model's has none, so its tools would be refused.
# Calls are read in whatever form the template writes them.

TEMPLATE = """
{%- for message in messages %}<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{{ message.content }}
{%- if loop.first and tools %} Tools: {{ tools | map(attribute="function.name") | join(", ") }}{% endif %}
{%- for call in message.tool_calls or [] %}[{{ call.function.name }}(
{%- for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}{{ ", " if not loop.last }}
{%- endfor %})]
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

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
# keeps the version and the log-probability under which it was sampled. The SDK raises for a reply that reaches
# ``max_tokens``. With ``failure_reward``, the model learns from those episodes too.

rewards = []
with LocalEngine(name, seed=0) as engine, vLLMRemoteWeightUpdater(engine, model, in_flight="keep") as updater:
    things = itertools.cycle(COLOURS)
    sampling = {"max_tokens": 16, "chat_template_kwargs": {"chat_template": TEMPLATE}}
    collector = EpisodeCollector(
        engine,
        agent,
        things,
        group_size=8,
        concurrency=8,
        sampling=sampling,
        failure_reward=0.0,
        weight_updater=updater,
    )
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
