"""Sweeps on a real Ray cluster of two hosts."""

import contextlib
import csv
import json
import os
import subprocess
import sys
import tempfile

import psutil
import pytest
import ray_hosts
import toy_task
import yaml
from helpers import is_gone, run_python, wait_until

SCRIPT = """
import gc, json, os, time
import neighbour
from torchrl_vllm.sweep import report

def main(hparams):
    with open("seen.jsonl", "a") as file:
        print(json.dumps({"node": neighbour.host(), "pid": os.getpid(), **hparams}), file=file)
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
import os
def host():
    return os.readlink("/proc/self/ns/net")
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

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, process):
        self._process, self._far_is_up = process, False
        self.prefix = ["nsenter", "-U", "-n", "--preserve-credentials", f"-t{int(process.stdout.readline())}"]

    def far_node(self, up, how="warm"):
        if up != self._far_is_up:
            print(f"start {how}" if up else "kill", file=self._process.stdin, flush=True)
            self._far_is_up = self._process.stdout.readline() and up

    def run(self, *command, address=ray_hosts.ADDRESS, env=None, **options):
        flags = ["--server_address", address] if address else []
        return run_python(*command, *flags, prefix=self.prefix, env=ray_hosts.ENV | (env or {}), **options)

    @contextlib.contextmanager
    def started(self, *command, cwd):
        command = [*self.prefix, sys.executable, *command, "--server_address", ray_hosts.ADDRESS]
        with open(cwd / "log", "w") as log:
            sweep = subprocess.Popen(command, cwd=cwd, env=os.environ | ray_hosts.ENV, stdout=log, stderr=log)
        try:
            yield sweep
        finally:
            sweep.kill()
            sweep.wait()


@pytest.fixture(scope="module")
def two_hosts():
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, ray_hosts.__file__, folder], env=env, **pipes) as process,
    ):
        yield Cluster(process)


@pytest.fixture
def cluster(two_hosts):
    two_hosts.far_node(up=True)
    return two_hosts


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


SPANNING = """
import json, os, time
import torch, torch.distributed as dist
import neighbour
from torchrl_vllm.sweep import report

def main(hparams):
    dist.init_process_group("gloo")
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
    place = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")]
    with open("seen.jsonl", "a") as file:
        print(json.dumps({"node": neighbour.host(), "pid": os.getpid(), "place": place, **hparams}), file=file)
    dist.barrier()
    if hparams["fate"] == "raises" and dist.get_rank() == 2:
        raise RuntimeError("a far rank is broken")
    for _ in range(1000 * (hparams["fate"] != "loses a node")):
        report({"score": 1} if hparams["fate"] == "is stopped" else {})
        time.sleep(0.1)
    time.sleep(1000)
"""


def test_a_trial_waits_for_a_second_node_spans_both_and_ends_on_all(two_hosts, tmp_path):
    """Each trial needs the whole cluster, so each starts only if the one before has given it back."""
    two_hosts.far_node(up=False)
    fates = ["raises", "is stopped", "loses a node"]
    command = prepare(tmp_path, {"fate": ("grid", fates)}, SPANNING, scheduler="asha", max_t=2)
    command += ["code/script.py", "--num_workers=3", "--cpus_per_gpu=1"]
    with two_hosts.started(*command, cwd=tmp_path) as sweep:
        wait_until(lambda: "Waiting up to 600 s for Ray to provide" in (tmp_path / "log").read_text(), 100)
        two_hosts.far_node(up=True, how="cold")
        wait_until(lambda: len(seen(tmp_path)) == 9 or sweep.poll() is not None, 300)
        two_hosts.far_node(up=False)
        assert sweep.wait(200) == 0, (tmp_path / "log").read_text()
    assert [row["status"] for row in table(tmp_path)] == ["failed", "done", "failed"]
    assert "a far rank is broken" in table(tmp_path)[0]["error"]
    wait_until(lambda: all(is_gone(rank["pid"]) for rank in seen(tmp_path)))
    ranks = sorted(seen(tmp_path)[:3], key=lambda rank: rank["place"])
    nodes = [rank["node"] for rank in ranks]
    assert len(set(nodes)) == 2
    assert [r["place"] for r in ranks] == [
        [i, nodes[:i].count(n), nodes.count(n), 3] for i, n in enumerate(nodes)
    ]


FIRST_SESSION_DIES = """
import runpy
from ray.util.client.worker import Worker

def dying(*_, real=Worker._server_init):
    Worker._server_init = real
    raise ConnectionAbortedError("Initialization failure from server")

Worker._server_init = dying
runpy.run_module("torchrl_vllm.sweep", run_name="__main__")
"""


def test_every_strategy_over_two_nodes_through_ray_client(cluster, tmp_path):
    parameters = {f"a.{name}": (name, values) for name, values in EVERY_STRATEGY.items()}
    command = prepare(tmp_path, parameters, search_alg="bohb", scheduler="hyperbandforbohb", num_samples=3)
    command[:2] = ["-c", FIRST_SESSION_DIES]
    done = cluster.run(
        *command, "--num_cpus=2", "code.script", address=ray_hosts.CLIENT_ADDRESS, cwd=tmp_path
    )
    assert [row["status"] for row in table(tmp_path)] == ["done"] * 3
    assert all(trial.keys() >= parameters.keys() for trial in seen(tmp_path))
    assert len({trial["node"] for trial in seen(tmp_path)}) == 2 and "served by" in done.stdout


def test_a_killed_sweep_resumes_stops_a_bad_trial_and_outlives_a_broken_one(cluster, tmp_path):
    command = prepare(
        tmp_path, {"quality": ("grid", [2, "broken", 3, 1])}, scheduler="asha", max_concurrent_trials=1
    )
    (tmp_path / "hold").touch()
    with cluster.started(*command, "code/script.py", cwd=tmp_path):
        wait_until(lambda: len(seen(tmp_path)) == 3, 200)
    wait_until(lambda: is_gone(seen(tmp_path)[2]["pid"]), 60)
    (tmp_path / "hold").unlink()
    cluster.run(
        *command, "code/script.py", "--wandb_project=test", cwd=tmp_path, env={"WANDB_MODE": "offline"}
    )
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
    ips = [ip for ip, port in listening if port == int(os.environ["MASTER_PORT"])]
    assert accelerator.process_index or ips == [os.environ["MASTER_ADDR"]] and ips[0].startswith(hparams["master"])
    accelerator.log({"score": accelerator.reduce(torch.ones(()), "sum")})
    tune.report({"score": 3})
    train.report({"score": 4})
"""


WRAPPERS = {
    "DistributedDataParallel": {"distributed_type": "MULTI_GPU"},
    "DeepSpeedEngine": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}},
}


@pytest.mark.parametrize(
    ("wrapper", "cpus", "master"), [*zip(WRAPPERS, (4, 2), ("10.200.0.", "127.0.0.1"), strict=True)]
)
def test_a_two_rank_accelerate_trial(cluster, tmp_path, wrapper, cpus, master):
    command = prepare(tmp_path, {"wrapper": ("grid", [wrapper]), "master": ("grid", [master])}, ACCELERATED)
    settings = {"compute_environment": "LOCAL_MACHINE", "mixed_precision": "bf16", **WRAPPERS[wrapper]}
    (tmp_path / "accelerate.yml").write_text(yaml.safe_dump(settings))
    flags = ["--accelerate_config=accelerate.yml", "--num_workers=2", f"--num_cpus={cpus}"]
    cluster.run(*command, *flags, "code/script.py", cwd=tmp_path)
    assert json.loads((tmp_path / "out" / "trial-0000" / "trial.json").read_text())["curve"] == [2, 3, 4]


def test_train_with_zero3_and_an_engine_across_two_nodes(cluster, tmp_path, untied):
    keys = {**toy_task.settings(untied, tmp_path), "steps": 2, "trainer.sharding": "zero3"}
    command = prepare(
        tmp_path, {key: ("choice", [value]) for key, value in keys.items()}, metric="logprob_gap"
    )
    cluster.run(*command, "--num_workers=2", cwd=tmp_path)
    [trial] = table(tmp_path)
    assert (trial["status"], trial["reports"]) == ("done", "2") and float(trial["logprob_gap"]) < 1e-4


ON_RAY = """
import ray, torch, tensordict, torchrl_vllm as t
ray.init(address="auto")
with t.ReplayBufferNode.on_ray(2, 8, consume_after_n_samples=1) as buffer:
    for _ in range(2):
        buffer.extend(tensordict.TensorDict(x=torch.ones(2), batch_size=[2]))
    with buffer.take(4) as batch:
        print(sorted(address.split("@")[1].split(":")[0] for address in buffer.address), len(batch["index"].unique()))
try:
    t.RayEngine("any", num_gpus=1, startup_timeout=0.5)
except t.EngineError as error:
    print(error)
"""


def test_replay_nodes_take_a_host_each_and_an_engine_waits_for_its_gpu(cluster):
    said = cluster.run("-c", ON_RAY, address=None, env={"RAY_ADDRESS": ray_hosts.ADDRESS}).stdout
    assert (
        "['10.200.0.1', '10.200.0.2'] 4" in said and "did not provide a node with 1 CPUs and 1 GPUs" in said
    )


def test_waiting_has_a_deadline_and_so_has_the_sweep(cluster, tmp_path):
    command = [*prepare(tmp_path, {"quality": ("grid", [1, 3])}, time_budget_s=12), "code/script.py"]
    refused = cluster.run(*command, "--num_cpus=3", "--resource_timeout=1", cwd=tmp_path, check=False)
    assert "largest has {'CPU': 2.0}" in refused.stderr and "within 1 s" in refused.stderr
    assert (
        "No Ray cluster answers"
        in cluster.run(*command, address="127.0.0.1:1", cwd=tmp_path, check=False).stderr
    )
    (tmp_path / "hold").touch()
    assert "time_budget_s of 12 s is used up" in cluster.run(*command, cwd=tmp_path, check=False).stdout
    wait_until(lambda: all(is_gone(trial["pid"]) for trial in seen(tmp_path)))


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
