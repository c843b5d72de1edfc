"""Sweeps on a real Ray cluster of two nodes."""

import csv
import json
import os
import subprocess
import sys
import tempfile

import psutil
import pytest
import toy_task
import yaml
from helpers import is_gone, run_python, wait_until

SCRIPT = """
import gc, json, os, time
import neighbour
from torchrl_vllm.sweep import report

def main(hparams):
    with open("seen.jsonl", "a") as file:
        print(json.dumps({"node": neighbour.raylet(), "pid": os.getpid(), **hparams}), file=file)
    assert gc.get_threshold()[0] == 700
    quality = hparams.get("quality", 1)
    if quality == "broken":
        raise RuntimeError("this trial is broken")
    while quality == 3 and os.path.exists("hold"):
        time.sleep(0.1)
    for step in range(1, 11):
        report({"other": 1})
        report({"score": quality * step})
"""
NEIGHBOUR = """
import psutil
def raylet():
    return next(parent.pid for parent in psutil.Process().parents() if parent.name() == "raylet")
"""
EVERY_STRATEGY = {
    "uniform": [0, 1],
    "quniform": [0, 1, 0.25],
    "loguniform": [1e-5, 1],
    "qloguniform": [0.01, 1, 0.01],
    "randn": [0, 1],
    "qrandn": [0, 1, 0.5],
    "randint": [1, 5],
    "qrandint": [2, 8, 2],
    "lograndint": [1, 99],
    "qlograndint": [2, 64, 2],
    "choice": [None, [1, 2]],
    "grid": ["a"],
}
CLUSTER = """
import os, sys
os.environ["RAY_TMPDIR"] = sys.argv[1]
os.mkdir(sys.argv[1] + "/ray")
from ray.cluster_utils import Cluster
options = {"num_cpus": 2, "node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 80 << 20}
cluster = Cluster(initialize_head=True, head_node_args=options)
cluster.add_node(**options)
print("ADDRESS", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address():
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "RAY_USAGE_STATS_ENABLED": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-c", CLUSTER, folder], env=env, **pipes) as cluster,
    ):
        yield next(line for line in cluster.stdout if line.startswith("ADDRESS")).split()[1]


def prepare(folder, parameters, script=SCRIPT, **tune_config):
    (folder / "code").mkdir()
    (folder / "code" / "script.py").write_text(script)
    (folder / "code" / "neighbour.py").write_text(NEIGHBOUR)
    entries = {
        key: {"strategy": strategy, "values": values} for key, (strategy, values) in parameters.items()
    }
    (folder / "sweep.yml").write_text(
        yaml.safe_dump({"tune_config": {"mode": "max", "metric": "score", **tune_config}, **entries})
    )
    return ["-m", "torchrl_vllm.sweep", "--config", "sweep.yml", "--output_dir", "out", "-y"]


def table(folder):
    return list(csv.DictReader((folder / "out" / "results.csv").read_text().splitlines(keepends=True)))


def seen(folder):
    path = folder / "seen.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.mark.parametrize(
    ("search", "scheduler"), [("bayesopt", "hyperband"), ("bohb", "hyperbandforbohb"), ("optuna", "fifo")]
)
def test_every_strategy_search_and_scheduler_over_two_nodes(address, tmp_path, search, scheduler):
    parameters = {f"a.{name}": (name, values) for name, values in EVERY_STRATEGY.items()}
    command = prepare(tmp_path, parameters, search_alg=search, scheduler=scheduler, num_samples=3)
    done = run_python(*command, "--server_address", address, "--num_cpus=2", "code/script.py", cwd=tmp_path)
    assert [row["status"] for row in table(tmp_path)] == ["done"] * 3
    assert all(trial.keys() >= parameters.keys() for trial in seen(tmp_path))
    assert len({trial["node"] for trial in seen(tmp_path)}) == 2
    assert ("served by" in done.stdout) == (search != "optuna")


def test_a_killed_sweep_resumes_stops_a_bad_trial_and_outlives_a_broken_one(address, tmp_path):
    command = prepare(
        tmp_path, {"quality": ("grid", [2, "broken", 3, 1])}, scheduler="asha", max_concurrent_trials=1
    )
    command += ["--server_address", address, "code/script.py"]
    (tmp_path / "hold").touch()
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path, stdout=subprocess.DEVNULL) as sweep:
        try:
            wait_until(lambda: len(seen(tmp_path)) == 3, 200)
        finally:
            sweep.kill()
    wait_until(lambda: is_gone(seen(tmp_path)[2]["pid"]), 60)
    (tmp_path / "hold").unlink()
    run_python(*command, "--wandb_project=test", cwd=tmp_path, env={"WANDB_MODE": "offline"})
    assert [trial["quality"] for trial in seen(tmp_path)] == [2, "broken", 3, 3, 1]
    assert [(row["status"], row["reports"]) for row in table(tmp_path)] == [
        ("done", "10"),
        ("failed", "0"),
        ("done", "10"),
        ("stopped", "1"),
    ]
    assert "this trial is broken" in table(tmp_path)[1]["error"]
    assert all(is_gone(trial["pid"]) for trial in seen(tmp_path))
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text()) == {"quality": 3}
    assert len(list((tmp_path / "out").glob("wandb/offline-run-*"))) == 3


ACCELERATED = """
import os
import psutil, torch
from accelerate import Accelerator
from ray import train, tune

def main(hparams):
    accelerator = Accelerator()
    model = torch.nn.Linear(2, 1)
    data = torch.utils.data.DataLoader(torch.ones(4, 2))
    model, _, data = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), data)
    assert type(model).__name__ == hparams["wrapper"] and accelerator.mixed_precision == "bf16"
    assert hparams["wrapper"] != "DeepSpeedEngine" or model.zero_optimization_stage() == 3
    accelerator.backward(model(next(iter(data)).bfloat16()).sum())
    assert (accelerator.num_processes, len(data)) == (2, 2)
    listening = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN"]
    assert [ip for ip, port in listening if port == int(os.environ["MASTER_PORT"])] == ["127.0.0.1"]
    accelerator.log({"score": accelerator.reduce(torch.ones(()), "sum")})
    tune.report({"score": 3})
    train.report({"score": 4})
"""


WRAPPERS = {
    "DistributedDataParallel": {"distributed_type": "MULTI_GPU"},
    "DeepSpeedEngine": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_two_rank_accelerate_trial(address, tmp_path, wrapper):
    command = prepare(tmp_path, {"wrapper": ("grid", [wrapper])}, ACCELERATED)
    settings = {"compute_environment": "LOCAL_MACHINE", "mixed_precision": "bf16", **WRAPPERS[wrapper]}
    (tmp_path / "accelerate.yml").write_text(yaml.safe_dump(settings))
    run_python(
        *command,
        "--server_address",
        address,
        "--accelerate_config=accelerate.yml",
        "--num_workers=2",
        "code/script.py",
        cwd=tmp_path,
    )
    assert json.loads((tmp_path / "out" / "trial-0000" / "trial.json").read_text())["curve"] == [2, 3, 4]


def test_what_cannot_work_is_refused_at_once(address, tmp_path, port):
    command = [*prepare(tmp_path, {"x": ("grid", [1])}), "code/script.py", "--server_address"]
    assert (
        "largest has {'CPU': 2.0}"
        in run_python(*command, address, "--num_cpus=3", cwd=tmp_path, check=False).stderr
    )
    assert (
        "No Ray cluster answers"
        in run_python(*command, f"127.0.0.1:{port}", cwd=tmp_path, check=False).stderr
    )


def test_a_grpo_sweep_on_a_private_ray_prefers_a_working_learning_rate(untied, tmp_path, port):
    parameters = {
        key: ("choice", [value])
        for key, value in {**toy_task.settings(untied, tmp_path), "steps": 16}.items()
    }
    command = prepare(
        tmp_path,
        {**parameters, "optimizer.lr": ("grid", [3e-3, 0])},
        metric="reward",
        scheduler="asha",
        grace_period=12,
    )
    run_python(*command, cwd=tmp_path, env={"RAY_ADDRESS": f"127.0.0.1:{port}"})
    working, zero = table(tmp_path)
    assert (working["status"], zero["status"]) == ("done", "stopped")
    assert float(working["reward"]) > float(zero["reward"]) + 0.2
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["optimizer.lr"] == 3e-3
    wait_until(
        lambda: not [p for p in psutil.process_iter(["cwd", "status"]) if p.info["cwd"] == str(tmp_path)], 30
    )
