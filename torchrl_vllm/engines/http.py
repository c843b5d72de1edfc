"""A stock ``vllm serve``, driven through its own routes."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import shlex
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from ..errors import EngineError
from ..net.http import HTTPClient, HTTPStatusError
from ..net.threads import background
from ..wire.label import (
    ADAPTER_PATH,
    ASLEEP,
    BROKEN,
    SERVING,
    STALE,
    UPDATING,
    WORKER_METHOD,
    Label,
    agreed,
)
from ..wire.protocol import Describe, Json, Server, Turn, encode
from .base import Engine, Status, Workers

_GENERATE = "/inference/v1/generate"
_PARALLEL_REQUESTS = 256
_RELABEL_SECONDS = 2.0


class HTTPBackend:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.address, self.timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self.api_key = api_key
        self._client = HTTPClient(self.address, api_key)
        self.host = self._client.host
        self._requests: list[int] = []

    def describe(self) -> Json:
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
            self._client.post(_GENERATE, self.timeout, {})
        with self._needing(
            "torchrl-vllm installed beside it (and in VLLM_PLUGINS, if set)", restart, 500, 501
        ):
            sampling = self.call_workers(encode(Describe()), self.timeout)[0].get("sampling")
        adapters = "/v1/load_lora_adapter" in self._client.get("/openapi.json", self.timeout)["paths"]
        adapter_problem = None
        if not adapters:
            adapter_problem = (
                f"it was started without VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. Restart it with: {restart}"
            )
        elif parallel.get("_api_process_count", 1) > 1:
            adapter_problem = f"only one of its API servers would get the adapter. Restart it with: {restart}"
        return {
            "model": served["root"],
            "seed": config["model_config"]["seed"],
            "logprobs_mode": config["model_config"]["logprobs_mode"],
            "tokenizer": config["model_config"]["tokenizer"],
            "sizes": sizes,
            "sampling": sampling,
            "adapter_problem": adapter_problem,
        }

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

    def _label(self, timeout: float) -> Label:
        """A data-parallel server answers with an error while only some of its replicas have a new label."""
        deadline = time.monotonic() + min(timeout, _RELABEL_SECONDS)
        while time.monotonic() < deadline:
            with self._allowing(500):
                return Label.parse(self._client.get("/weight_info", timeout)["weight_version"])
            time.sleep(0.02)
        return Label.parse(self._client.get("/weight_info", timeout)["weight_version"])

    def _relabel(self, label: Label, timeout: float) -> None:
        self._client.post("/update_weight_version", timeout, {"new_version": str(label)})

    def status(self, timeout: float) -> Status:
        return Status(self._label(timeout), sum(self._requests))

    def _watch(self, futures: list[Future[Any]], timeout: float) -> None:
        """Wait for slow calls for as long as the engine's core answers quick ones."""
        while concurrent.futures.wait(
            futures, min(1, timeout / 8), concurrent.futures.FIRST_EXCEPTION
        ).not_done:
            if any(future.done() and future.exception() for future in futures):
                return
            try:
                self._label(timeout)
            except OSError:
                self.interrupt()
                raise

    def generate(self, prompts: list[Any], sampling: dict[str, Any]) -> list[Json]:
        self._requests.append(len(prompts))
        pool = ThreadPoolExecutor(min(len(prompts), _PARALLEL_REQUESTS), "torchrl-vllm-http")
        try:
            label = self._serving()
            futures = [pool.submit(self._generate, prompt, sampling, label) for prompt in prompts]
            self._watch(futures, self.timeout)
            for future in futures:
                if future.done():
                    future.result()
            return [sample for future in futures for sample in future.result()]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self._requests.remove(len(prompts))

    def _serving(self) -> Label:
        deadline = time.monotonic() + self.timeout
        while (label := self._label(self.timeout)).state == UPDATING and time.monotonic() < deadline:
            time.sleep(0.02)
        if label.state:
            raise EngineError(f"it is out of service ({label.state}) until a sync gives it weights")
        return label

    def _generate(self, prompt: Any, sampling: dict[str, Any], label: Label) -> list[Json]:
        if isinstance(prompt, str):
            prompt = self._client.post("/tokenize", self.timeout, {"prompt": prompt})["tokens"]
        # In text mode, a server names the alternatives by their text, which is ambiguous.
        wants_text = sampling.get("detokenize", True)
        as_text = wants_text and not _wants_alternatives(sampling)
        body = {
            "token_ids": prompt,
            "sampling_params": {"max_tokens": 16, **sampling},
            "output_mode": "text" if as_text else "tokens",
        }
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                named = {"model": label.adapter_name} if label.adapter else {}
                reply = self._client.post(_GENERATE, None, {**body, **named})
            except HTTPStatusError as error:
                if error.status in (400, 422):
                    raise ValueError(str(error)) from None
                if error.status == 500 and not self._label(self.timeout).state:  # It would fail anywhere.
                    raise ValueError(f"The server cannot serve this request. {error}") from None
                # 404: the adapter was replaced just now. 503: newer servers refuse requests while paused.
                if error.status not in (404, 503) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
            else:
                spans = [span for choice in reply["choices"] for span in choice["weight_versions"] or ()]
                served = {Label.parse(span["version"]) for span in spans}
                # A request that was queued across a sync may have run with or without the wrong adapter.
                if all(s.state == SERVING and s.adapter == label.adapter for s in served):
                    for choice in reply["choices"] if wants_text and not as_text else ():
                        decoded = self._client.post(
                            "/detokenize", self.timeout, {"tokens": choice["token_ids"]}
                        )
                        choice["text"] = decoded["prompt"]
                    return [
                        _completion(prompt, sampling, reply, choice, label) for choice in reply["choices"]
                    ]
            label = self._serving()

    def call_workers(self, message: Json, timeout: float | None) -> list[Json]:
        body = {"method": WORKER_METHOD, "args": [json.dumps(message)]}
        return self._client.post("/collective_rpc", timeout, body)["results"]

    def commit(self, turn: Turn, in_flight: str, workers: Workers, timeout: float) -> tuple[Label, float]:
        before = self._label(timeout)
        if before.state == UPDATING:
            before = before._replace(state=BROKEN)
        # Also true of a server that is only paused, or whose cache alone is asleep.
        resting = self._client.get("/is_sleeping", timeout)["is_sleeping"]
        if resting and self._wake_weights(before, timeout):
            before = before._replace(state=STALE)
        if Label.parse(turn.label).adapter != before.adapter and in_flight == "keep":
            in_flight = "wait"  # A running request cannot gain or lose an adapter.
        workers.watch_pause(
            Server(
                self.address, self.api_key, timeout, str(before), turn.streaming, resting, workers.replicas
            )
        )
        began = time.monotonic()
        pausing = background(self._client.post, f"/pause?mode={in_flight}&clear_cache=true", None)
        self._watch([pausing], timeout)
        pausing.result()
        self._relabel(before._replace(state=UPDATING), timeout)
        self.call_workers(
            encode(dataclasses.replace(turn, before=str(before))), None
        )  # The workers' links bound this.
        label = agreed(before, workers.labels())
        if label.adapter and not label.state and (label.version != before.version or before.state):
            body = {"lora_name": label.adapter_name, "lora_path": ADAPTER_PATH, "load_inplace": True}
            self._client.post("/v1/load_lora_adapter", timeout, body)
        if before.adapter and not label.state and (before.version != label.version or not label.adapter):
            with self._allowing(404):
                self._client.post("/v1/unload_lora_adapter", timeout, {"lora_name": before.adapter_name})
        self._relabel(label, timeout)
        if resting and not label.state:
            self._client.post("/wake_up?tags=kv_cache", timeout)
        self._client.post("/abort_requests" if label.state else "/resume", timeout, {})
        stall = time.monotonic() - began
        workers.watch_pause(None)
        return label, stall

    def sleep(self, level: int) -> None:
        sleeping = background(self._client.post, f"/sleep?level={level}&mode=wait", None)
        self._watch([sleeping], self.timeout)
        sleeping.result()
        self._relabel(self._label(self.timeout)._replace(state=ASLEEP), self.timeout)

    def wake_up(self) -> None:
        if self._client.get("/is_sleeping", self.timeout)["is_sleeping"]:
            self._wake_weights(self._label(self.timeout), self.timeout)

    def _wake_weights(self, label: Label, timeout: float) -> bool:
        """Returns whether they were asleep. The cache stays so: a server that is wholly awake resumes by itself."""
        if self.call_workers(encode(Describe()), timeout)[0]["asleep"] is False:
            return False
        self._relabel(label._replace(state=STALE), timeout)
        self._client.post("/wake_up?tags=weights", timeout)
        return True

    def interrupt(self) -> None:
        self._client.interrupt()


def _wants_alternatives(sampling: Json) -> bool:
    return bool(sampling.get("logprobs") or sampling.get("logprob_token_ids"))


def _completion(prompt: list[int], sampling: Json, reply: Json, choice: Json, label: Label) -> Json:
    spans = choice["weight_versions"] or ()
    versions = [Label.parse(s["version"]).version for s in spans for _ in range(s["start"], s["end"])]
    scored = reply.get("prompt_logprobs")
    steps = (choice["logprobs"] or {}).get("content") or ()
    top = top_prompt = None
    if _wants_alternatives(sampling):
        top = [
            [(entry["token_id"], entry["logprob"]) for entry in (step, *step["top_logprobs"])]
            for step in steps
        ]
    if sampling.get("prompt_logprobs"):
        top_prompt = [
            [(int(token), e["logprob"]) for token, e in step.items()] for step in scored or () if step
        ]
    return {
        "text": choice.get("text", ""),
        "token_ids": choice["token_ids"],
        "logprobs": [token["logprob"] for token in steps],
        "top_logprobs": top,
        "top_prompt_logprobs": top_prompt,
        "version": versions[0] if versions else label.version,
        "token_versions": versions,
        "finish_reason": choice["finish_reason"],
        "prompt_token_ids": prompt,
        "prompt_logprobs": scored
        and [top[str(token)]["logprob"] for token, top in zip(prompt, scored, strict=True) if top],
    }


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
