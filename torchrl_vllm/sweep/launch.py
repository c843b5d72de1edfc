"""One trial as Ray Tune runs it: it holds the trial's resources, and starts its ranks as child processes."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..errors import ConfigError, require
from ..net import rpc
from ..net.channel import LOOPBACK, local_address_toward
from ..net.messages import Request
from ..net.process import Child, ChildError
from ..net.ray import node_address
from ..net.rpc import Caller
from ..net.store import serve_store
from ..net.threads import background
from ..textfiles import read_yaml
from .placement import Site, TrialNeeds, seats

_ACTOR_SECONDS = 300.0


class ReportMetrics(Request[None]):
    """From a trial's first rank. It is answered once the scheduler lets the script go on."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class TrialSetup:
    """What all trials share. One that ``needs`` an engine is the recipe, and gets an ``output_dir`` of its own."""

    script: str
    cwd: str
    metric: str
    needs: TrialNeeds
    env: dict[str, str]
    timeout: float
    resource_timeout: float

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
        arguments.num_machines, arguments.machine_rank = 1, 0  # Where ranks run is for Ray to say.
        if kind == "DEEPSPEED":
            fields = [*defaults.deepspeed_config, *(["mixed_precision"] if from_file else [])]
            arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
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


def run_trial(config: dict[str, Any], job: TrialSetup) -> None:
    """A failure is reported like a result: Tune hands a callback no exception."""
    from ray import tune

    try:
        _run_ranks(config, job)
    except ChildError as error:
        tune.report({"failure": str(error).partition("\nIts last output")[0]})


class _BundleRunner:
    """Runs the ranks of one bundle. The trial's own process is the first; the others are actors."""

    def site(self) -> Site:
        import ray

        return Site(
            ray.get_runtime_context().get_node_id(), node_address(), list(map(str, ray.get_gpu_ids()))
        )

    def start(self, arguments: dict[str, Any], env: dict[str, str], log: Path) -> Child:
        if "MASTER_ADDR" in env:
            env = {**env, "GLOO_SOCKET_IFNAME": _interface(env["MASTER_ADDR"])}
        # ROCm reads its own variable first.
        if "HIP_VISIBLE_DEVICES" in os.environ and "CUDA_VISIBLE_DEVICES" in env:
            env = {**env, "HIP_VISIBLE_DEVICES": env["CUDA_VISIBLE_DEVICES"]}
        if not log.parent.is_dir():
            raise ChildError(
                f"The node at {node_address()} has no {log.parent}. All nodes must share --output_dir."
            )
        return Child(f"{__package__}.trial:run_rank", arguments, env, log)

    def run(self, arguments: dict[str, Any], env: dict[str, str], log: Path, timeout: float) -> None:
        """If the actor is killed, its child ends by itself."""
        with contextlib.closing(self.start(arguments, env, log)) as child:
            child.ready(timeout)


def _interface(master: str) -> str:
    """Left alone, gloo listens where the host's name resolves to, which is often loopback."""
    own, named = local_address_toward(master), os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    if own != LOOPBACK and named != "lo":
        return named
    return next(
        (name for name, found in psutil.net_if_addrs().items() if any(a.address == own for a in found)), "lo"
    )


def _from_actor(call: object, timeout: float) -> Any:
    import ray

    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), ChildError):
            raise cause from None
        raise ChildError(f"One of its nodes was lost: {str(error).splitlines()[0]}") from None


def _start_ranks(
    job: TrialSetup, arguments: dict[str, Any], folder: Path, stack: contextlib.ExitStack
) -> list[Future[Any]]:
    """For each rank, a future of its end. Closing the stack ends them."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    group, actors = ray.util.get_current_placement_group(), {}
    for index, bundle in list(enumerate(group.bundle_specs))[1:]:
        holds = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0)}
        where = PlacementGroupSchedulingStrategy(group, index)
        actors[index] = ray.remote(_BundleRunner).options(**holds, scheduling_strategy=where).remote()
        stack.callback(ray.kill, actors[index])
    sites = [
        _BundleRunner().site(),
        *_from_actor([actor.site.remote() for actor in actors.values()], _ACTOR_SECONDS),
    ]
    shared = _shared_environment(job)
    if grouped := job.needs.ranks > 1 or job.deepspeed:
        master = sites[0].address if len({site.node for site in sites}) > 1 else LOOPBACK
        store = serve_store(master, timeout=30)
        stack.callback(lambda: store)  # It serves for as long as it is referenced.
        # As under torchrun, the launcher serves the group's store, and every rank is its client.
        shared |= {
            "MASTER_ADDR": master,
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
    ends = []
    for rank, seat in enumerate(seats(sites, job.needs.ranks)):
        given = arguments, shared | (seat.env if grouped else {}), folder / f"rank-{rank}.log"
        if seat.bundle:
            running = actors[seat.bundle].run.remote(*given, job.timeout)
            ends.append(background(_from_actor, running, job.timeout + _ACTOR_SECONDS))
        else:
            stack.callback((child := _BundleRunner().start(*given)).close)
            ends.append(background(child.ready, job.timeout))
    return ends


def _run_ranks(config: dict[str, Any], job: TrialSetup) -> None:
    from ray import tune

    folder, parameters = Path(config["folder"]), json.loads(config["parameters"])
    if job.needs.engine:
        parameters["output_dir"] = str(folder / "output")
    folder.mkdir(parents=True, exist_ok=True)
    reports: queue.Queue[tuple[dict[str, float], threading.Event]] = queue.Queue()
    ended = threading.Event()

    def receive(request: ReportMetrics, _: Caller) -> None:
        reports.put((request.metrics, seen := threading.Event()))
        while not seen.wait(0.1) and not ended.is_set():
            pass

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(contextlib.closing(rpc.serve({ReportMetrics: receive})))
        stack.callback(ended.set)
        arguments = {
            "script": job.script,
            "parameters": parameters,
            "address": str(listener.address),
            "cwd": job.cwd,
        }
        finishing = _start_ranks(job, arguments, folder, stack)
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


def _shared_environment(job: TrialSetup) -> dict[str, str]:
    threads = min(int(job.needs.cpus), len(os.sched_getaffinity(0))) // job.needs.ranks
    env = {**job.env, "OMP_NUM_THREADS": str(max(1, threads))}
    if not job.needs.gpus:
        # On CPUs, Accelerate silently skips DDP without this variable, and DeepSpeed with it.
        env |= {"ACCELERATE_USE_CPU": "false" if job.deepspeed else "true", "DS_ACCELERATOR": "cpu"}
    return env
