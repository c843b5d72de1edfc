"""A stock ``vllm serve``, driven through its own routes."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import math
import os
import shlex
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from ..errors import EngineError
from ..net.http import HTTPClient, HTTPStatusError
from ..net.messages import Json, decode, to_text
from ..net.threads import background
from ..protocol.engine import (
    CommitTurn,
    Describe,
    EngineCounters,
    EngineInfo,
    EngineStatus,
    InFlight,
    TakeTurn,
    WorkerCall,
    WorkerState,
)
from ..protocol.generation import Generate
from ..protocol.state import ADAPTER_PATH, UNSETTLED, WORKER_METHOD, Condition, ServingState, agreed
from ..protocol.workers import ServerAccess
from .backend import WorkerLinks
from .base import Engine
from .http_stream import GENERATE, RELABEL_SECONDS, HTTPStream

_ARRIVAL_SECONDS = 0.1  # For one call to reach the engine before the next that must follow it.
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

    def describe(self) -> EngineInfo:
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
        with self._needing("--enable-scale-out", restart, 403, 404), self._allowing(400, 422):
            self._client.post(GENERATE, self.timeout, {})
        with self._needing(
            "torchrl-vllm installed beside it (and in VLLM_PLUGINS, if set)", restart, 500, 501
        ):
            worker = self.call_workers(Describe(), self.timeout)[0]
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
            generated_tokens=self.counters().generated_tokens,
            sampling=worker.sampling,
            adapter_problem=adapter_problem,
        )

    def _command(self, model: str, sizes: list[int] | None = None, lora: bool = False) -> str:
        words = ["VLLM_SERVER_DEV_MODE=1", *["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"] * lora, "vllm serve"]
        words += [shlex.quote(model), "--enable-scale-out", f"--host {self.host}"]
        words += [f"--port {urlsplit(self.address).port or 8000}", *["--enable-lora"] * lora]
        for kind, size in zip(("tensor", "pipeline", "data"), sizes or (), strict=False):
            words += [f"--{kind}-parallel-size {size}"] * (size > 1)
        if lora and sizes and sizes[2] > 1:
            words.append("--api-server-count 1")
        return " ".join(words)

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

    @contextlib.contextmanager
    def _allowing(self, *statuses: int) -> Iterator[None]:
        try:
            yield
        except HTTPStatusError as error:
            if error.status not in statuses:
                raise

    def _label_text(self, timeout: float) -> str:
        deadline = time.monotonic() + min(timeout, RELABEL_SECONDS)
        while time.monotonic() < deadline:
            with self._allowing(500):
                return self._client.get("/weight_info", timeout)["weight_version"] or ""
            time.sleep(0.02)
        return self._client.get("/weight_info", timeout)["weight_version"] or ""

    def _state(self, timeout: float) -> ServingState:
        return ServingState.from_label(self._label_text(timeout))

    def _relabel(self, state: ServingState, timeout: float, shared: bool = False) -> None:
        text = f"{state.label}{UNSETTLED if shared else ''}"
        self._client.post("/update_weight_version", timeout, {"new_version": text})

    def status(self, timeout: float) -> EngineStatus:
        return EngineStatus(self._state(timeout), sum(self._generating))

    def _watch(self, calls: list[Future[Any]], timeout: float, deadline: float = math.inf) -> bool:
        """Wait for slow calls for as long as the engine's core answers quick ones. False at the deadline."""
        while (left := deadline - time.monotonic()) > 0:
            done, pending = concurrent.futures.wait(calls, min(1, timeout / 8, left), "FIRST_EXCEPTION")
            if not pending or any(call.exception() for call in done):
                return True
            try:
                self._state(timeout)
            except OSError:
                self.interrupt()
                raise
        return False

    def stream(self) -> HTTPStream:
        return HTTPStream(self._client, self.timeout)

    def generate(self, request: Generate) -> list[Json]:
        self._generating.append(len(request.prompts))
        try:
            return self._client.run(self._generate(request))
        finally:
            self._generating.remove(len(request.prompts))

    async def _generate(self, request: Generate) -> list[Json]:
        stream = self.stream()
        pieces: list[Json] = []
        running = asyncio.create_task(stream.run(lambda _: None))  # It ends only with an error.
        generating = asyncio.create_task(stream.generate(request, pieces.extend))
        await asyncio.wait([running, generating], return_when="FIRST_COMPLETED")
        failures = [task.exception() for task in (generating, running) if task.done()]
        if failures[0] is not None:
            raise failures[0]
        return pieces

    def counters(self) -> EngineCounters:
        from prometheus_client.parser import text_string_to_metric_families

        found = collections.defaultdict(list)
        for family in text_string_to_metric_families(self._client.get("/metrics", self.timeout)):
            for sample in family.samples:  # One for each replica.
                found[sample.name.removeprefix("vllm:")].append(sample.value)
        usage = found["kv_cache_usage_perc"]
        return EngineCounters(
            **{name: int(sum(found[metric])) for name, metric in _METRICS.items()},
            cache_usage=statistics.fmean(usage) if usage else None,
            version=self._state(self.timeout).version,
        )

    def call_workers(self, message: WorkerCall, timeout: float | None) -> list[WorkerState]:
        body = {"method": WORKER_METHOD, "args": [to_text(message)]}
        return decode(self._client.post("/collective_rpc", timeout, body)["results"], list[WorkerState])

    def _pause(self, in_flight: InFlight, timeout: float) -> None:
        def pause(mode: str) -> Future[Any]:
            return background(self._client.post, f"/pause?mode={mode}&clear_cache=true", None)

        calls = [pause(in_flight if isinstance(in_flight, str) else "wait")]
        if not isinstance(in_flight, str):
            deadline = time.monotonic() + max(in_flight, _ARRIVAL_SECONDS)
            if not self._watch(calls, timeout, deadline):
                calls.append(pause("keep"))  # That also ends the first call's wait.
        self._watch(calls, timeout)
        for call in calls:
            call.result()

    def end_sync(self, timeout: float) -> None:
        if (text := self._label_text(timeout)).endswith(UNSETTLED):
            self._relabel(ServingState.from_label(text), timeout)

    def commit(self, request: CommitTurn, workers: WorkerLinks, timeout: float) -> tuple[ServingState, float]:
        in_flight = request.in_flight
        before = self._state(timeout)
        if before.condition is Condition.UPDATING:
            before = before.but(Condition.BROKEN)
        # Also true of a server that is only paused, or whose cache alone is asleep.
        resting = self._client.get("/is_sleeping", timeout)["is_sleeping"]
        if resting and self._wake_weights(before, timeout):
            before = before.but(Condition.STALE)
        if request.state.adapter != before.adapter and in_flight != "abort":
            in_flight = "wait"  # A running request cannot gain or lose an adapter.
        workers.watch_pause(
            ServerAccess(
                self.address, self.api_key, timeout, before, request.streaming, resting, workers.replicas
            )
        )
        began = time.monotonic()
        self._pause(in_flight, timeout)
        self._relabel(before.but(Condition.UPDATING), timeout)
        self.call_workers(TakeTurn(request.key, before), None)  # The workers' links bound this.
        state = agreed(before, workers.states())
        if state.adapter and state.serving and (state.version != before.version or not before.serving):
            self._client.post(
                "/v1/load_lora_adapter",
                timeout,
                {"lora_name": state.adapter_name, "lora_path": ADAPTER_PATH, "load_inplace": True},
            )
        if before.adapter and state.serving and (before.version != state.version or not state.adapter):
            with self._allowing(404):
                self._client.post("/v1/unload_lora_adapter", timeout, {"lora_name": before.adapter_name})
        self._relabel(state, timeout, shared=request.shared and state.serving)
        if resting and state.serving:
            self._client.post("/wake_up?tags=kv_cache", timeout)
        self._client.post("/abort_requests" if not state.serving else "/resume", timeout, {})
        stall = time.monotonic() - began
        workers.watch_pause(None)
        return state, stall

    def sleep(self, level: int) -> None:
        sleeping = background(self._client.post, f"/sleep?level={level}&mode=wait", None)
        self._watch([sleeping], self.timeout)
        sleeping.result()
        self._relabel(self._state(self.timeout).but(Condition.ASLEEP), self.timeout)

    def wake_up(self) -> None:
        if self._client.get("/is_sleeping", self.timeout)["is_sleeping"]:
            self._wake_weights(self._state(self.timeout), self.timeout)

    def _wake_weights(self, state: ServingState, timeout: float) -> bool:
        """Returns whether they were asleep. The cache stays so: a server that is wholly awake resumes by itself."""
        if self.call_workers(Describe(), timeout)[0].asleep is False:
            return False
        self._relabel(state.but(Condition.STALE), timeout)
        self._client.post("/wake_up?tags=weights", timeout)
        return True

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
