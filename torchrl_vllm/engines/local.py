"""vLLM in a child process."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import EngineError, require
from ..net.channel import LOOPBACK
from ..net.process import Child, ChildError
from ..net.ray import RayChild
from . import budget, placement
from .base import Engine
from .hosted import HostedBackend

logger = logging.getLogger("torchrl_vllm")

# A launcher's variables describe the trainer's process group, and vLLM would take them for its own.
_LAUNCHER_VARIABLES = ("TORCHELASTIC_USE_AGENT_STORE",)


def engine_defaults(model: str, ranks: int, eager: bool = True) -> tuple[dict[str, Any], dict[str, str]]:
    """Options and environment variables under which vLLM works on this machine's hardware."""
    options: dict[str, Any] = {"generation_config": "vllm"}
    env = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if not torch.cuda.is_available() and not placement.other_accelerator():
        # bfloat16 is several times slower than float32 on processors without native support.
        options |= {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 512 << 20}
        options["max_model_len"] = _short_context(model)
        threads = max(1, len(os.sched_getaffinity(0)) // ranks)
        env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
        env["GOMP_SPINCOUNT"] = "5000"  # Idle threads that spin for long starve a trainer on the same cores.
        if eager:
            # vLLM compiles its sampler even so: a first request would need g++, and stall for 15 s.
            env["TORCH_COMPILE_DISABLE"] = "1"
    return options, {name: os.environ.get(name, value) for name, value in env.items()}


def _short_context(model: str) -> int:
    """At most 2048 where the model is known to allow it; -1 lets vLLM fit the length to its cache."""
    try:
        return min(2048, json.loads((Path(model) / "config.json").read_text())["max_position_embeddings"])
    except (OSError, ValueError, KeyError):
        return -1


def worker_count(options: Mapping[str, Any]) -> int:
    return options["tensor_parallel_size"] * options.get("pipeline_parallel_size", 1)


def launch(model: str, env: Mapping[str, str] | None, host: str, options: dict[str, Any]) -> Child:
    """Start vLLM's process."""
    require("vllm", "vllm")
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="torchrl_vllm"):
        raise EngineError("vLLM cannot find our plug-in. Install the package: pip install -e .")
    if options.get("data_parallel_size", 1) != 1:
        raise ValueError(
            "A LocalEngine is one replica. Start several, or use vllm serve --data-parallel-size "
            "with an HTTPEngine."
        )
    if other := placement.other_accelerator():
        logger.warning(
            "This host has an accelerator of the type %s. The engine gets vLLM's own defaults for it, and we choose "
            "neither its devices nor its share of their memory. Run `torchrl-vllm check` before you rely on it.",
            other,
        )
    defaults, variables = engine_defaults(model, worker_count(options), options.get("enforce_eager", True))
    variables |= dict.fromkeys(_LAUNCHER_VARIABLES, "False")
    variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})}
    defaults["seed"] = secrets.randbelow(2**31)  # vLLM's is 0, which makes all engines draw alike.
    for source in (os.environ, env or {}):
        if (gpus := placement.named_in(source)) is not None:
            variables |= placement.showing(gpus)
    arguments = {"host": host, "options": {**defaults, **options, "model": model}}
    return Child("torchrl_vllm.worker.service:run_engine", arguments, variables, keep_log=True)


def fitted(model: str, options: dict[str, Any], gpus: list[str]) -> dict[str, Any]:
    """The options for an engine that shares these GPUs."""
    if memory := placement.memory_of(gpus):
        return budget.beside_others(model, options, *memory) | options
    return {"gpu_memory_utilization": budget.USUAL_SHARE} | options


def await_address(child: Child | RayChild, model: object, timeout: float) -> str:
    try:
        return child.ready(timeout)
    except ChildError as error:
        raise EngineError(f"vLLM could not start on {model}: {error}") from None


class LocalEngine(Engine):
    """Real vLLM in a process of its own, which ends with this one.

    Args:
        model: A model's name or folder.
        tensor_parallel_size: The number of workers that share each layer.
        env: Further environment variables for the engine, such as ``CUDA_VISIBLE_DEVICES``. Without that
            one it takes GPUs that neither this process nor its other engines use, if there are enough.
        host: The address to listen on. Name a public one if collectors on other machines use the engine.
        timeout: Seconds without progress after which a call fails.
        startup_timeout: Seconds that vLLM may take to start.
        **options: Passed to ``vllm.LLM``. Without a GPU, the defaults are float32, eager mode and a
            512 MiB cache. On a GPU that it shares, it gets 30% or what its weights and a short
            context need, and the longest context that fits. ``seed`` defaults to a random one.

    Attributes:
        pid: The engine's process id.
        log_path: The file that vLLM's output goes to.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tensor_parallel_size: int = 1,
        *,
        env: Mapping[str, str] | None = None,
        host: str = LOOPBACK,
        timeout: float = 300.0,
        startup_timeout: float = 1800.0,
        **options: Any,
    ) -> None:
        model, env = os.fspath(model), dict(env or {})
        options["tensor_parallel_size"] = tensor_parallel_size
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as starting:
            if torch.cuda.is_available():
                named = placement.named_in(env)
                gpus, shared = stack.enter_context(placement.placed(worker_count(options), named))
                starting.enter_context(placement.starting_alone(gpus, startup_timeout))
                env |= placement.showing(",".join(gpus) if named is None else named)
                options = fitted(model, options, gpus) if shared else options
            child = launch(model, env, host, options)
            address = await_address(child, model, startup_timeout)
            stack.callback(child.close)
            self.pid: int = child.pid
            self._child = child
            super().__init__(HostedBackend(address, timeout), f"LocalEngine pid {child.pid}")
            self.log_path = child.log_path
            self._release, self._post_mortem = stack.pop_all().close, child.post_mortem
