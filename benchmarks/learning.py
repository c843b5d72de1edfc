"""Whether ``torchrl-vllm train`` learns, seed by seed, also while its processes are killed.

    python benchmarks/learning.py [--seeds 0 1 2] [--kills] [--rounded] [--output_dir DIR] [train's own flags]

Prints a JSON line for each seed. With ``--kills``, which needs ``--mode async``, the replay node, a collector
and an engine are each killed once on the way. With ``--rounded``, the engines and the forward pass have weights
that are rounded to bfloat16, as on a GPU.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KILLS = {"replay": 2, "collectors": 4, "engines": 7}  # After which step.


def metrics(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_for(condition, process, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, f"the run ended with code {process.returncode}"
        assert time.monotonic() < deadline, f"the run made no progress for {seconds} s"
        time.sleep(0.1)


def kill_each_role(folder, process):
    """Returns once the recipe has replaced them all."""

    def pids(role):
        return json.loads((folder / "processes.json").read_text())[role]

    for role, step in KILLS.items():
        wait_for(lambda: len(metrics(folder)) >= step, process)  # noqa: B023
        victim = pids(role)
        os.kill(victim if role == "replay" else victim[0], signal.SIGKILL)
        wait_for(lambda: pids(role) != victim, process)  # noqa: B023


def quarters(lines):
    """The mean reward in the first quarter of the steps, and in the last."""
    size = len(lines) // 4
    return [statistics.fmean(line["reward"] for line in part) for part in (lines[:size], lines[-size:])]


def run(folder, seed, kills, flags, rounded=False):
    program = [Path(__file__).with_name("rounded_training.py")] if rounded else ["-m", "torchrl_vllm"]
    command = [sys.executable, *program, "train", *flags, f"--seed={seed}", f"--output_dir={folder}"]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=sys.stderr) as process, contextlib.ExitStack() as stack:
        stack.callback(process.terminate)
        if kills:
            kill_each_role(folder, process)
        assert process.wait(24 * 3600) == 0
    lines = metrics(folder)
    rollouts = [json.loads(line) for line in (folder / "completions.jsonl").read_text().split("\n")[:-1]]
    return {
        "seed": seed,
        **json.loads((folder / "summary.json").read_text()),
        "quarters": [round(reward, 2) for reward in quarters(lines)],
        "changed_share": round(statistics.median(line.get("changed_share", 0) for line in lines), 4),
        "most_staleness": max(line["staleness"] for line in lines),
        "from_kept_cache": round(statistics.fmean("context_age" in each for each in rollouts), 2),
        "step_seconds": round(statistics.median(line["seconds"] for line in lines), 1),
        "seconds": round(time.monotonic() - start),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--kills", action="store_true")
    parser.add_argument("--rounded", action="store_true")
    parser.add_argument("--output_dir", help="keep the runs here")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            folder = Path(options.output_dir or scratch) / f"seed-{seed}"
            print(json.dumps(run(folder, seed, options.kills, flags, options.rounded)), flush=True)
