"""GRPO: generate, score, step, sync. In async mode the four run side by side."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import ConfigError, EngineError, RemoteReplayBuffer, SyncReport, vLLMRemoteWeightUpdater
from ..errors import loading_model, require
from ..weights.export import save_merged
from .config import Config, make_config
from .learner import Learner
from .outputs import Outputs
from .rollouts import Rollouts
from .supervisor import Supervisor
from .task import Task

METRICS = ("reward", "loss", "logprob_gap", "sync_seconds", "staleness", "seconds")
_PATIENCE_SECONDS = 3600.0  # For one batch of rollouts, a restart of the engines included.


def train(
    config: Config, report: Callable[[dict[str, Any]], object] = lambda line: None, task: Task | None = None
) -> None:
    """Run or resume a training. Under torchrun or Accelerate, every rank calls this."""
    require("vllm", "vllm")
    task = task or Task(config)
    outputs = Outputs(config, task.digests)
    if outputs.finished:
        print(f"{outputs.folder} has finished its {outputs.resumed['step']} steps. Raise steps to go on.")
        for line in outputs.earlier_lines():
            report(line)
        return
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(_process_group(config))
        Run(config, task, outputs, device, stack).train(report)


def main(hparams: dict[str, Any]) -> None:
    """One trial of a sweep."""
    from ..sweep import report

    train(make_config(hparams), report)


def check(hparams: dict[str, Any]) -> None:
    """A sweep calls this before it starts anything."""
    Task(make_config(hparams))


@contextlib.contextmanager
def _process_group(config: Config) -> Iterator[torch.device]:
    ranks, device = int(os.environ.get("WORLD_SIZE", 1)), torch.device("cpu")
    if config.rows_per_step % ranks:
        raise ConfigError(
            f"{config.rows_per_step} rollouts a step cannot be split over {ranks} ranks. Change rollout.*."
        )
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if ranks == 1 or dist.is_initialized():
        yield device
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    dist.destroy_process_group()


class Run:
    """One rank's part. The first rank also has the supervisor, and writes the outputs."""

    def __init__(
        self, config: Config, task: Task, outputs: Outputs, device: torch.device, stack: contextlib.ExitStack
    ) -> None:
        from transformers import AutoTokenizer

        self._config, self._task, self._outputs = config, task, outputs
        self._ranks = dist.get_world_size() if dist.is_initialized() else 1
        self._async = config.mode == "async"
        with loading_model(config.model):
            self._tokenizer = AutoTokenizer.from_pretrained(config.model)
        # First, so that the model is in the cache by the time the engines look for it.
        self._learner = Learner(config, device)
        outputs.check_resumable("layout", self._learner.layout)
        if outputs.resumed["step"]:
            self._learner.load(outputs.resumed_folder)
        self._supervisor: Supervisor | None = None
        if self._ranks == 1 or dist.get_rank() == 0:
            stack.enter_context(outputs.writing())
            self._supervisor = stack.enter_context(contextlib.closing(Supervisor(config, outputs)))
            print(f"Starting vLLM on {config.model} ...", flush=True)
            self._supervisor.start()
        address = self._from_first_rank(self._supervisor and self._supervisor.address)
        self._buffer = stack.enter_context(RemoteReplayBuffer(address, timeout=config.sync.timeout))
        in_flight = {"auto": "keep" if self._async else "wait"}.get(
            config.sync.in_flight, config.sync.in_flight
        )
        self._updater = stack.enter_context(
            vLLMRemoteWeightUpdater(
                self._supervisor.engines if self._supervisor else [],
                self._learner.model,
                transport=config.sync.transport,
                lora=config.sync.lora,
                in_flight=in_flight,
                min_engines=0 if self._async else 1,  # The supervisor replaces them.
                first_version=outputs.resumed["version"] + 1,
                timeout=config.sync.timeout,
            )
        )
        self._version, self._sync_seconds = 0, 0.0
        self._syncing: Future[SyncReport] | None = None

    def _from_first_rank(self, value: Any) -> Any:
        box = [value]
        if self._ranks > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    @contextlib.contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.time()
        yield
        self._outputs.note("trainer", activity, start, time.time())

    def train(self, report: Callable[[dict[str, Any]], object]) -> None:
        config, outputs, supervisor = self._config, self._outputs, self._supervisor
        done = outputs.resumed["step"]
        for earlier in outputs.lines:  # A sweep that resumes this trial counts its steps from the start.
            report(earlier)
        if config.sync.enabled:
            self._synced(self._updater.push_weights())
        summary = {
            "held_out_before": outputs.resumed["held_out_before"] if done else self._evaluate("before")
        }
        self._rollouts = None
        if supervisor and self._async:
            supervisor.supervise(self._updater)
        elif supervisor:
            self._rollouts = Rollouts(config, supervisor.engines, self._buffer, done, updater=self._updater)
        for step in range(done + 1, config.steps + 1):
            line = self._step(step)
            if supervisor:
                supervisor.step = step
                outputs.log(line)
            if step % config.checkpoint_every == 0 or step == config.steps:
                self._checkpoint(step, summary)
            if supervisor:
                report(line)
        self._finish_sync()
        self._export()
        summary["held_out_after"] = self._evaluate("after")
        if supervisor:
            outputs.write_json("summary.json", summary)
            print(f"Wrote the model, metrics and plots to {outputs.folder}", flush=True)

    def _step(self, step: int) -> dict[str, Any]:
        began = time.time()
        with self._timed("wait"):
            batch = self._next_batch()
        for index, start, stop in {tuple(row["generated"].tolist()) for row in batch.unbind(0)}:
            self._outputs.note(f"collector {index:.0f}", "generate", start, stop)
        with self._timed("train"):
            line = self._learner.step(batch)
        version, trained_at = int(batch["weight_version"].min()), self._version
        with self._timed("sync"):
            self._sync()
        [reward] = self._learner.total(float(batch["reward"].mean()) / self._ranks)
        return {
            "step": step,
            "reward": reward,
            "weight_version": version,
            "sync_seconds": self._sync_seconds,
            **line,
            "staleness": max(0, trained_at - version),
            "seconds": time.time() - began,
        }

    def _next_batch(self) -> Any:
        if self._rollouts is not None:
            self._rollouts.collect()
        oldest = self._version - self._config.rollout.max_staleness if self._async else None
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return self._buffer.sample(
                    self._config.rows_per_step // self._ranks, timeout=2, min_version=oldest
                )
            except TimeoutError:
                if self._supervisor and self._supervisor.error:
                    raise self._supervisor.error from None
                if time.monotonic() > deadline:
                    raise

    def _sync(self) -> None:
        if not self._config.sync.enabled:
            return
        if self._async:
            self._finish_sync()  # So that each step has a version of its own, and staleness counts steps.
            self._syncing = self._updater.push_weights(wait=False)
            self._syncing.add_done_callback(self._note_when_done)
            self._version += 1
        elif self._rollouts is not None:
            self._rollouts.collector.update_policy_weights_()
            assert self._updater.last_report is not None
            self._synced(self._updater.last_report)
        else:
            self._synced(self._updater.push_weights())

    def _finish_sync(self) -> None:
        if self._syncing is not None:
            report, self._syncing = self._syncing.result(), None
            self._version, self._sync_seconds = report.version, report.seconds

    def _synced(self, report: SyncReport) -> None:
        self._version, self._sync_seconds = report.version, report.seconds
        self._note(report)

    def _note_when_done(self, future: Future[SyncReport]) -> None:
        if future.exception() is None:
            self._note(future.result())

    def _note(self, report: SyncReport) -> None:
        now = time.time()
        self._outputs.note("engines", "paused", now - report.stall_seconds, now)

    def _evaluate(self, when: str) -> float | None:
        """The engines' mean reward on the held-out prompts, with greedy decoding."""
        rows, supervisor = self._task.held_out, self._supervisor
        if not rows or not supervisor:
            return None
        prompts = [self._task.tokens(row, self._tokenizer) for row in rows]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            for engine in supervisor.engines:
                try:
                    if engine.version < self._version:
                        raise EngineError(f"{engine!r} has not reached version {self._version}.")
                    answers = engine.generate(
                        prompts, max_tokens=self._config.rollout.max_new_tokens, temperature=0
                    )
                except EngineError as error:
                    failure = error
                    continue
                mean = statistics.fmean(
                    self._task.reward(r, a.text) for r, a in zip(rows, answers, strict=True)
                )
                print(f"Held-out reward {when} training: {mean:.3f} on {len(rows)} prompts", flush=True)
                return mean
            if not self._async or supervisor.error or time.monotonic() > deadline:
                raise supervisor.error or failure
            time.sleep(1)  # The supervisor is replacing them.

    def _checkpoint(self, step: int, summary: dict[str, Any]) -> None:
        folder = Path(self._from_first_rank(self._supervisor and str(self._outputs.new_checkpoint(step))))
        with self._timed("checkpoint"), _quiet():
            self._learner.save(folder)
        if self._supervisor:
            self._outputs.point_at(
                folder, step, version=self._version, layout=self._learner.layout, **summary
            )

    def _export(self) -> None:
        draft = self._outputs.new_model() if self._supervisor else self._outputs.folder
        save_merged(self._learner.model, draft, write=self._supervisor is not None)
        if self._supervisor:
            self._tokenizer.save_pretrained(draft)
            self._outputs.publish_model(draft, version=self._version)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
