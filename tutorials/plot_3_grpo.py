"""
GRPO, synchronous and asynchronous
==================================

``torchrl-vllm train`` takes a model, a prompts file and a reward function. Here a tiny model learns to answer
with digits, first one stage at a time and then with all stages at once.
"""

# %%
# The inputs
# ----------
# The reward is any function; it gets ``completion``, ``prompt`` and the file's other columns by name.

import inspect
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import toy

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)
config = toy.save_config(folder)
print(inspect.getsource(toy.digits))

# %%
# Two runs
# --------
# In ``async`` mode a collector process keeps generating into the replay node while the trainer steps and syncs
# in the background. Rollouts may be up to ``rollout.max_staleness`` versions old.

for mode in ("sync", "async"):
    command = [
        sys.executable,
        "-m",
        "torchrl_vllm",
        "train",
        config,
        "--mode",
        mode,
        "--output_dir",
        folder / mode,
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    lines = toy.read_metrics(folder / mode)
    print(mode, "reward:", round(lines[0]["reward"], 2), "->", round(lines[-1]["reward"], 2))
    plt.plot([line["step"] for line in lines], [line["reward"] for line in lines], "o-", label=mode)
plt.xlabel("step")
plt.ylabel("reward")
plt.legend()

# %%
# Where the time went
# -------------------
# Each run draws its own timeline.

_, rows = plt.subplots(2, figsize=(9, 6.5), layout="constrained")
for axes, mode in zip(rows, ("sync", "async"), strict=True):
    axes.imshow(plt.imread(folder / mode / "timeline.png"))
    axes.set_title(mode)
    axes.axis("off")
scratch.cleanup()
