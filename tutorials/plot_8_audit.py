"""
Why do my log-probabilities differ?
===================================

A store keeps every version of the weights, and each token says which version generated it. The audit scores rollouts
again with just those weights, and names what separates the trainer from the engine. Here we plant three causes.
"""

# %%
# A store
# -------
# The server gives each version to its engine, and writes it to a folder. ``s3://bucket/run`` would do as well.

import contextlib
import copy
import tempfile

import matplotlib.pyplot as plt
import torch
import toy
from transformers import AutoModelForCausalLM

from torchrl_vllm import LocalEngine, ParameterServer, audit, vLLMRemoteWeightUpdater

stack = contextlib.ExitStack()
folder = stack.enter_context(tempfile.TemporaryDirectory())
path, store = toy.save_model(f"{folder}/model"), f"{folder}/store"
model = AutoModelForCausalLM.from_pretrained(path)
engine = stack.enter_context(LocalEngine(path, dtype="float32", logprobs_mode="processed_logprobs"))


@torch.no_grad()
def step():
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.01)


def generate(**sampling):
    return engine.generate(["code a?", "code b?"], n=8, max_tokens=16, ignore_eos=True, **sampling)


with ParameterServer([engine], store=store) as server:
    rollouts = {}
    for _ in range(3):
        step()
        version = server.publish(model)
        server.pull(engine)  # Returns once the engine has it.
        rollouts[version] = generate()
    with_top_k = generate(top_k=5)

# %%
# Nothing to find
# ---------------
# The trainer is taken to have the newest version, and that one generated these.

print(audit(rollouts[3], store).causes)

# %%
# Older rollouts
# --------------
# Those of versions 1 and 2 differ from the trainer's, as they should. The plot shows the gap growing with their age.

report = audit(list(rollouts.values()), store)
print(report.causes)
print(report)
report.plot(figure=plt.figure(figsize=(9, 3.6), layout="constrained"))

# %%
# Sampling settings
# -----------------
# Nobody tells the audit how these were sampled. It finds the setting from the log-probabilities.

print(audit(with_top_k, store).verdict)

# %%
# An engine that missed a step
# ----------------------------
# The store gets version 4. By mistake, the engine gets the old weights again under that number.

old = copy.deepcopy(model)
step()
with ParameterServer(store=store) as server, vLLMRemoteWeightUpdater(engine, old) as updater:
    print(server.publish(model), updater.push_weights().version)
print(audit(generate(), store).verdict)

# %%
# Any version, later
# ------------------
# A server that follows the store needs nothing else. With engines, it would keep them on the newest version.

with ParameterServer(follow=store) as follower:
    print(torch.equal(follower.weights(3)["model.norm.weight"], old.model.norm.weight))
stack.close()
