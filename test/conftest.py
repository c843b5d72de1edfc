"""Engines take seconds to start, so tests share them. A test syncs its weights before it relies on any."""

import contextlib
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer that is made.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO")  # Or importing TRL would silence later engines.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TP_SOCKET_IFNAME", "lo")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps Ray on loopback.

import faults
import gpu_layout
import pytest
import torch
import warm
from helpers import LLAMA_8B, OVERLAY, SMALL, load, perturb, save_tiny, tidying_after_vllm, wait_until
from hypothesis import settings

from torchrl_vllm import HTTPEngine, LocalEngine
from torchrl_vllm.engines.local import engine_defaults
from torchrl_vllm.net.channel import reserved_port

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
if not torch.cuda.is_available():  # CUDA reads its settings on import, and does not outlive a fork.
    warm.install()
COLD_UNLESS_NEWEST = {} if OVERLAY else warm.COLD


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks over all that was imported.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, tests that share engines or a Ray stay in one process."""
    for item in items:
        path = item.path.relative_to(Path(__file__).parent)
        shares = {"engines", "server", "ray_cluster", "lora_engines"} & set(item.fixturenames)
        if shares or path.parts[0] in ("sync", "engines") or path.name == "test_trainers.py":
            item.add_marker(pytest.mark.xdist_group("engines"))
        elif "scripted_engine" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("scripted"))
        else:
            item.add_marker(pytest.mark.xdist_group(path.stem))


@pytest.fixture(autouse=True)
def own_log_handlers(monkeypatch):
    """The command line installs one, on a stream that ends with its test."""
    monkeypatch.setattr(logging.getLogger("torchrl_vllm"), "handlers", [])


@pytest.fixture
def cold(monkeypatch):
    """The test's children start as a user's do."""
    for name, value in warm.COLD.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def port():
    """Nothing listens here, and nothing will unless the test names it."""
    with reserved_port() as held:
        yield held


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("untied"), "qwen2", tie_word_embeddings=False)


@pytest.fixture(scope="session")
def llama_8b(tmp_path_factory):
    """The configuration of Llama 3.1 8B, without weights."""
    from transformers import AutoConfig

    AutoConfig.for_model("llama", **LLAMA_8B).save_pretrained(folder := tmp_path_factory.mktemp("8b"))
    return str(folder)


@pytest.fixture(scope="session")
def fault_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


def inspect_ahead(path):
    """vLLM starts a process to inspect each architecture that is not in its cache, which takes ten seconds."""
    from vllm.model_executor.models import registry

    [architecture] = json.loads((Path(path) / "config.json").read_text())["architectures"]
    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        registry.ModelRegistry.models[architecture].inspect_model_cls()


@pytest.fixture(scope="session")
def start_engines():
    """Starts engines side by side, from (path, TP size, options) triples."""

    @contextlib.contextmanager
    def start(*requests):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
            if any(size > torch.cuda.device_count() > 0 for _, size, _ in requests):
                pytest.skip("needs more CUDA devices")
            for path, _, _ in requests:
                inspect_ahead(path)
            defaults = {**SMALL, "dtype": "float32", "enforce_eager": True, "gpu_memory_utilization": 0.05}
            futures = [
                pool.submit(LocalEngine, path, size, **{**defaults, **more}) for path, size, more in requests
            ]
            for future in futures:
                if future.exception() is None:
                    stack.enter_context(future.result())
            yield [future.result() for future in futures]

    return start


def as_on_a_gpu(options):
    env = {**options.get("env", {}), gpu_layout.VARIABLE: "1"}
    return {**options, "worker_extension_cls": "faults.Hooks", "env": env}


@pytest.fixture(scope="session")
def engines(start_engines, tied, fault_folder):
    """Two engines on the tied model, at TP=1 and TP=2. They and the ``server`` start as a user's do.

    The second has its weights laid out as on a GPU. Of the ``lora_engines``, the first has.
    """
    options = faults.options(fault_folder)
    options["env"] |= COLD_UNLESS_NEWEST
    with start_engines((tied, 1, options), (tied, 2, as_on_a_gpu(options))) as started:
        yield started


@pytest.fixture(scope="session")
def lora_engines(start_engines, untied):
    """Two engines on the untied model, at TP=1 and TP=2, with LoRA enabled."""
    options = {"enable_lora": True}
    with start_engines((untied, 1, as_on_a_gpu(options)), (untied, 2, options)) as started:
        yield started


@pytest.fixture
def model(tied):
    return perturb(load(tied))


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Starts a stock ``vllm serve``, and yields its URL and process."""

    @contextlib.contextmanager
    def start(path, *flags, **variables):
        with (
            tidying_after_vllm() as (folder, note_files),
            reserved_port() as port,
            running(path, port, *flags, TMPDIR=folder, **variables) as started,
        ):
            note_files()
            yield started

    @contextlib.contextmanager
    def running(path, port, *flags, **variables):
        _, env = engine_defaults(path, ranks=2)
        folder = tmp_path_factory.mktemp("vllm")
        command = [
            sys.executable,
            Path(sys.executable).with_name("vllm"),
            "serve",
            path,
            "--host",
            "127.0.0.1",
            "--port",
            port,
        ]
        command += ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", 16 << 20, *flags]
        env = {**os.environ, **env, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
        with open(folder / "log", "w") as log:
            process = subprocess.Popen(
                list(map(str, command)), env=env, stdout=log, stderr=log, start_new_session=True
            )

        def healthy():
            assert process.poll() is None, (folder / "log").read_text()[-5000:]
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close() is None

        try:
            wait_until(healthy, 400)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    return start


@pytest.fixture(scope="session")
def server(serve, tied, fault_folder):
    flags = [
        "--enable-scale-out",
        "--api-key",
        "secret",
        "--enable-lora",
        "--worker-extension-cls",
        "faults.Hooks",
    ]
    env = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        faults.VARIABLE: str(fault_folder),
        **COLD_UNLESS_NEWEST,
    }
    with serve(tied, *flags, **env) as started:
        yield started


@pytest.fixture
def http_engine(server):
    with HTTPEngine(server[0], api_key="secret") as engine:
        yield engine


@pytest.fixture(scope="session")
def ray_cluster():
    import ray

    from torchrl_vllm.net.ray import start_ray

    start_ray(num_cpus=8, runtime_env={"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)}})
    yield
    ray.shutdown()
