"""One trial as Ray Tune runs it: it holds the trial's resources, and starts its ranks as child processes."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigError, require
from ..net import rpc
from ..net.channel import LOOPBACK
from ..net.process import Child, ChildError
from ..net.store import serve_store
from ..net.threads import background
from ..textfiles import read_yaml


@dataclass(frozen=True)
class Job:
    """What all trials share. With ``own_output``, each gets a folder of its own as ``output_dir``."""

    script: str
    cwd: str
    metric: str
    ranks: int
    cpus: float
    gpus: float
    env: dict[str, str]
    timeout: float
    own_output: bool

    @property
    def deepspeed(self) -> bool:
        return self.env.get("ACCELERATE_USE_DEEPSPEED") == "true"


def accelerate_environment(path: str) -> tuple[dict[str, str], int]:
    """The variables that ``accelerate launch`` would set for this file, and its number of processes."""
    require("accelerate", "sweeps")
    from accelerate.commands import launch
    from accelerate.utils import launch as prepare

    settings = read_yaml(path)
    kind = str(settings.get("distributed_type", "NO")).upper()
    if kind not in ("NO", "FALSE", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED"):
        raise ConfigError(
            f"{path}: distributed_type {kind} is not supported. Use MULTI_GPU, FSDP or DEEPSPEED."
        )
    before, processes = dict(os.environ), int(settings.get("num_processes") or 1)
    try:
        arguments = launch.launch_command_parser().parse_args(
            ["--config_file", path, "--main_process_port", "0", "--num_processes", str(processes), "script"]
        )
        arguments, defaults, from_file = launch._validate_launch_command(arguments)
        if kind == "DEEPSPEED":
            fields = [*defaults.deepspeed_config, *["mixed_precision"] * from_file]
            arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
            arguments.num_machines = 1
            env = prepare.prepare_deepspeed_cmd_env(arguments)[1]
        else:
            env = prepare.prepare_multi_gpu_env(arguments)
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{path}: {error}") from None
    # Which devices a trial gets is for Ray to say.
    kept = {
        k: v
        for k, v in env.items()
        if before.get(k) != v and not k.endswith(("VISIBLE_DEVICES", "PYTHONPATH"))
    }
    return kept, processes


def run_trial(config: dict[str, Any], job: Job) -> None:
    """A failure is reported like a result: Tune hands a callback no exception."""
    from ray import tune

    try:
        _run_ranks(config, job)
    except ChildError as error:
        tune.report({"failure": str(error).partition("\nIts last output")[0]})


def _run_ranks(config: dict[str, Any], job: Job) -> None:
    from ray import tune

    folder, parameters = Path(config["folder"]), json.loads(config["parameters"])
    if job.own_output:
        parameters["output_dir"] = str(folder / "output")
    folder.mkdir(parents=True, exist_ok=True)
    reports: queue.Queue[tuple[dict[str, float], threading.Event]] = queue.Queue()
    ended = threading.Event()

    def receive(metrics: dict[str, float]) -> None:
        """The script waits here until the scheduler has let it go on."""
        reports.put((metrics, seen := threading.Event()))
        while not seen.wait(0.1) and not ended.is_set():
            pass

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(contextlib.closing(rpc.serve({"report": receive})))
        stack.callback(ended.set)
        arguments = {
            "script": job.script,
            "parameters": parameters,
            "address": str(listener.address),
            "cwd": job.cwd,
        }
        store = serve_store(LOOPBACK, timeout=30) if job.ranks > 1 or job.deepspeed else None
        finishing = []
        for rank in range(job.ranks):
            child = Child(
                f"{__package__}.trial:run_rank",
                arguments,
                _rank_environment(job, rank, None if store is None else store.port),
                folder / f"rank-{rank}.log",
            )
            stack.callback(child.close)
            finishing.append(background(child.ready, job.timeout))
        while not all(future.done() for future in finishing):
            for future in finishing:
                if future.done():
                    future.result()  # One rank's failure ends the others.
            with contextlib.suppress(queue.Empty):
                metrics, seen = reports.get(timeout=0.1)
                with open(folder / "metrics.jsonl", "a") as file:
                    file.write(json.dumps(metrics) + "\n")
                if job.metric in metrics:
                    tune.report({"score": metrics[job.metric]})
                seen.set()
        for future in finishing:
            future.result()


def _rank_environment(job: Job, rank: int, port: int | None) -> dict[str, str]:
    """``port`` is that of the process group's store, if the trial has a group."""
    env = {
        **job.env,
        "OMP_NUM_THREADS": str(max(1, min(int(job.cpus), len(os.sched_getaffinity(0))) // job.ranks)),
    }
    if port is not None:
        env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
        env |= {"WORLD_SIZE": str(job.ranks), "LOCAL_WORLD_SIZE": str(job.ranks), "GLOO_SOCKET_IFNAME": "lo"}
        # As under torchrun, the launcher serves the group's store, and every rank is its client.
        env["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    if not job.gpus:
        # On CPUs, Accelerate silently skips DDP without this variable, and DeepSpeed with it.
        env |= {"ACCELERATE_USE_CPU": "false" if job.deepspeed else "true", "DS_ACCELERATOR": "cpu"}
    return env
