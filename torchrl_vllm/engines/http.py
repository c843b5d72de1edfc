"""A stock ``vllm serve``, driven through its own routes."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import shlex
import statistics
import time
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from ..errors import EngineError
from ..net.http import HTTPClient, HTTPStatusError
from ..net.messages import Request, T
from ..net.rpc import Caller, Handlers, handler_for
from ..protocol.engine import (
    CallWorkers,
    CommitTurn,
    Describe,
    EndSync,
    EngineCounters,
    EngineInfo,
    EngineStatus,
    ReadCounters,
    Sleep,
    Status,
    TakeTurn,
    WakeUp,
)
from ..protocol.generation import Generate, SamplePiece
from ..protocol.state import Condition, ServingState
from ..protocol.workers import ServerAccess
from ..worker.commit import commit, in_flight_for
from ..worker.server_controls import ServerControls, allowing
from .backend import WorkerLinks
from .base import Engine
from .http_stream import GENERATE, HTTPStream

_METRICS = {
    "running": "num_requests_running",
    "waiting": "num_requests_waiting",
    "generated_tokens": "generation_tokens_total",
    "prompt_tokens": "prefix_cache_queries_total",
    "cached_tokens": "prefix_cache_hits_total",
}


class HTTPBackend:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.address, self.timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self.api_key = api_key
        self._client = HTTPClient(self.address, api_key)
        self.host = self._client.host
        self._generating: list[int] = []

    def __reduce__(self) -> tuple[object, ...]:
        return HTTPBackend, (self.address, self.api_key, self.timeout)

    def ask(self, request: Request[T], timeout: float) -> T:
        controls = ServerControls(self._client, timeout)
        handlers: Handlers = {
            Describe: lambda *_: self._describe(controls),
            Status: lambda *_: EngineStatus(controls.state(), sum(self._generating)),
            ReadCounters: lambda *_: self._counters(controls),
            Generate: lambda request, _: self._client.run(self._generate(request)),
            CallWorkers: lambda request, _: controls.call_workers(request.message, timeout),
            EndSync: lambda *_: controls.end_sync(),
            Sleep: lambda request, _: controls.sleep(request.level),
            WakeUp: lambda *_: controls.wake_weights(),
        }
        return handler_for(request, handlers)(request, Caller())

    def _describe(self, controls: ServerControls) -> EngineInfo:
        try:
            served = self._client.get("/v1/models", self.timeout)["data"][0]
        except HTTPStatusError as error:
            if error.status == 401:
                raise EngineError("it refused the API key. Pass api_key=, or set VLLM_API_KEY.") from None
            raise
        except ConnectionRefusedError:
            raise EngineError(f"no server answers. Start one with:\n  {self._command('MODEL')}") from None
        with self._needing("VLLM_SERVER_DEV_MODE=1", self._command(served["root"]), 404):
            config = self._client.get("/server_info?config_format=json", self.timeout)["vllm_config"]
        parallel = config["parallel_config"]
        sizes = [parallel[f"{kind}_parallel_size"] for kind in ("tensor", "pipeline", "data")]
        restart = self._command(served["root"], sizes, lora=bool(config.get("lora_config")))
        with self._needing("--enable-scale-out", restart, 403, 404), allowing(400, 422):
            self._client.post(GENERATE, self.timeout, {})
        with self._needing(
            "torchrl-vllm installed beside it (and in VLLM_PLUGINS, if set)", restart, 500, 501
        ):
            worker = controls.call_workers(Describe(), self.timeout)[0]
        if worker.unfit:
            raise EngineError(worker.unfit)
        adapters = "/v1/load_lora_adapter" in self._client.get("/openapi.json", self.timeout)["paths"]
        adapter_problem = None
        if not adapters:
            adapter_problem = (
                f"it was started without VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. Restart it with: {restart}"
            )
        elif parallel.get("_api_process_count", 1) > 1:
            adapter_problem = f"only one of its API servers would get the adapter. Restart it with: {restart}"
        model = config["model_config"]
        return EngineInfo(
            model=served["root"],
            tokenizer=model["tokenizer"],
            tensor_parallel_size=sizes[0],
            pipeline_parallel_size=sizes[1],
            data_parallel_size=sizes[2],
            seed=model["seed"],
            seed_is_default=model["seed"] == 0,
            dtype=model["dtype"],
            quantization=model["quantization"],
            logprobs_mode=model["logprobs_mode"],
            returns_experts=bool(config.get("aux_output_config", {}).get("enable_return_routed_experts")),
            max_model_len=served["max_model_len"],
            generated_tokens=self._counters(controls).generated_tokens,
            sampling=worker.sampling,
            adapter_problem=adapter_problem,
        )

    def _command(self, model: str, sizes: Sequence[int] = (1, 1, 1), lora: bool = False) -> str:
        variables = ["VLLM_SERVER_DEV_MODE=1"]
        flags = ["--enable-scale-out", f"--host {self.host}", f"--port {urlsplit(self.address).port or 8000}"]
        if lora:
            variables.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
            flags.append("--enable-lora")
        for kind, size in zip(("tensor", "pipeline", "data"), sizes, strict=True):
            if size > 1:
                flags.append(f"--{kind}-parallel-size {size}")
        if lora and sizes[2] > 1:
            flags.append("--api-server-count 1")
        return " ".join([*variables, "vllm serve", shlex.quote(model), *flags])

    @contextlib.contextmanager
    def _needing(self, what: str, command: str, *statuses: int) -> Iterator[None]:
        try:
            yield
        except HTTPStatusError as error:
            if error.status not in statuses:
                raise
            raise EngineError(
                f"it was started without {what}. Restart it, keeping your other flags, with:\n  {command}"
            ) from None

    def stream(self) -> HTTPStream:
        return HTTPStream(self._client, self.timeout)

    async def _generate(self, request: Generate) -> list[SamplePiece]:
        stream = self.stream()
        pieces: list[SamplePiece] = []
        running = asyncio.create_task(stream.run(lambda _: None))  # It ends only with an error.
        generating = asyncio.create_task(stream.generate(request, pieces.extend))
        self._generating.append(len(request.prompts))
        try:
            await asyncio.wait([running, generating], return_when="FIRST_COMPLETED")
        finally:
            self._generating.remove(len(request.prompts))
        failures = [task.exception() for task in (generating, running) if task.done()]
        if failures[0] is not None:
            raise failures[0]
        return pieces

    def _counters(self, controls: ServerControls) -> EngineCounters:
        from prometheus_client.parser import text_string_to_metric_families

        found = collections.defaultdict(list)
        for family in text_string_to_metric_families(self._client.get("/metrics", self.timeout)):
            for sample in family.samples:  # One for each replica.
                found[sample.name.removeprefix("vllm:")].append(sample.value)
        usage = found["kv_cache_usage_perc"]
        return EngineCounters(
            **{name: int(sum(found[metric])) for name, metric in _METRICS.items()},
            cache_usage=statistics.fmean(usage) if usage else None,
            version=controls.state().version,
        )

    def commit(self, request: CommitTurn, workers: WorkerLinks, timeout: float) -> tuple[ServingState, float]:
        controls = ServerControls(self._client, timeout)
        before = controls.wake_weights()
        if before.condition is Condition.UPDATING:  # An earlier commit never ended.
            before = before.but(Condition.BROKEN)

        def load() -> list[ServingState | None]:
            controls.call_workers(TakeTurn(request.key, before), None)  # The workers' links bound this.
            return workers.states()

        uncertain = request.streaming and workers.replicas > 1
        workers.watch_pause(
            ServerAccess(self.address, self.api_key, timeout, before, controls.resting, uncertain)
        )
        began = time.monotonic()
        in_flight, keep_cache = in_flight_for(request, before), request.state.keeps_cache_of(before)
        after = commit(controls, before, in_flight, load, request.shared, keep_cache)
        stall = time.monotonic() - began
        workers.watch_pause(None)
        return after, stall

    def interrupt(self) -> None:
        self._client.interrupt()


class HTTPEngine(Engine):
    """A running ``vllm serve`` that has this package installed. Closing the handle leaves it running.

    Start it with ``VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --enable-scale-out --host 127.0.0.1``.

    Args:
        url: Such as ``http://127.0.0.1:8000``.
        api_key: The server's ``--api-key``. By default, ``VLLM_API_KEY`` if that is set.
        timeout: Seconds without an answer from the engine after which a call fails.
    """

    def __init__(self, url: str, *, api_key: str | None = None, timeout: float = 300.0) -> None:
        backend = HTTPBackend(url, api_key or os.environ.get("VLLM_API_KEY"), timeout)
        super().__init__(backend, f"HTTPEngine {backend.address}")
