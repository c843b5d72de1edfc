"""GRPO: generate, score, step, sync. In async mode the four run side by side."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from .. import ConfigError, EngineError, RemoteReplayBuffer, SyncReport, vLLMRemoteWeightUpdater
from ..disk import explaining_full_disk
from ..errors import loading_model, require
from ..net.messages import Json
from ..trainer.export import save_merged
from . import metrics
from .config import make_config
from .keys import Config
from .learner import Learner, Sequence
from .outputs import Outputs
from .ranks import Ranks, joined
from .rollouts import Rollouts
from .supervisor import HELD_STEPS, Supervisor, context_of
from .task import Task

logger = logging.getLogger("torchrl_vllm")
METRICS = metrics.NAMES
_PATIENCE_SECONDS = 3600.0  # For one batch of rollouts, a restart of the engines included.


def train(
    config: Config, report: Callable[[Json], object] = lambda line: None, task: Task | None = None
) -> None:
    """Run or resume a training. Under torchrun or Accelerate, every rank calls this."""
    require("vllm", "vllm")
    task = task or Task(config)
    with explaining_full_disk(Path(config.output_dir)), contextlib.ExitStack() as stack:
        ranks = stack.enter_context(joined())
        ranks.check_shared(Path(config.output_dir))
        outputs = Outputs(config, task.digests)
        if outputs.finished:
            print(f"{outputs.folder} has finished its {outputs.resumed['step']} steps. Raise steps to go on.")
            for line in outputs.earlier_lines():
                report(line)
        else:
            Run(config, task, outputs, ranks, stack).train(report)


def main(hparams: dict[str, Any]) -> None:
    """One trial of a sweep."""
    from ..sweep import report

    train(make_config(hparams), report)


def check(hparams: dict[str, Any]) -> None:
    """A sweep calls this before it starts anything."""
    Task(make_config(hparams))


class Run:
    """One rank's part. The first rank also has the supervisor, takes the rollouts, and writes the outputs."""

    def __init__(
        self, config: Config, task: Task, outputs: Outputs, ranks: Ranks, stack: contextlib.ExitStack
    ) -> None:
        from transformers import AutoTokenizer

        self._config, self._task, self._outputs, self._ranks = config, task, outputs, ranks
        self._async = config.mode == "async"
        with loading_model(config.model):
            self._tokenizer = AutoTokenizer.from_pretrained(config.model)
        self._supervisor: Supervisor | None = None
        refusal = None
        if ranks.is_first:
            try:
                task.fit(self._tokenizer, context := context_of(config))
            except ConfigError as error:
                refusal = str(error)
        if refusal := ranks.from_first(refusal):
            raise ConfigError(refusal)
        # First, so that the model is in the cache by the time the engines look for it.
        self._learner = Learner(config, ranks.device)
        outputs.check_resumable("layout", self._learner.layout)
        if outputs.resumed["step"]:
            self._learner.load(outputs.resumed_folder)
        if ranks.is_first:
            stack.enter_context(outputs.writing())
            self._supervisor = stack.enter_context(contextlib.closing(Supervisor(config, outputs, context)))
            print(f"Starting vLLM on {config.model} ...", flush=True)
            self._supervisor.start()
            self._buffer = stack.enter_context(
                RemoteReplayBuffer(self._supervisor.address, timeout=config.sync.timeout)
            )
            self._buffer.rewind(
                outputs.resumed["step"]
            )  # What was trained on since the checkpoint comes again.
            self._rollouts = Rollouts(config, task, self._tokenizer, self._supervisor.engines)
            stack.callback(self._rollouts.close)
        ranks.from_first(None)
        in_flight = config.sync.in_flight
        self._updater = stack.enter_context(
            vLLMRemoteWeightUpdater(
                self._supervisor.engines if self._supervisor else [],
                self._learner.model,
                transport=config.sync.transport,
                lora=config.sync.lora,
                in_flight=("keep" if self._async else "wait") if in_flight == "auto" else in_flight,
                min_engines=0 if self._async else 1,  # The supervisor replaces them.
                first_version=max(1, outputs.resumed["version"]),
                timeout=config.sync.timeout,
            )
        )
        self._version, self._sync_seconds = 0, 0.0
        self._syncing: Future[SyncReport] | None = None

    @contextlib.contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.time()
        yield
        self._outputs.note("trainer", activity, start, time.time())

    def train(self, report: Callable[[Json], object]) -> None:
        config, outputs, supervisor = self._config, self._outputs, self._supervisor
        done = outputs.resumed["step"]
        for earlier in outputs.lines:  # A sweep that resumes this trial counts its steps from the start.
            report(earlier)
        if config.sync.enabled:
            self._synced(self._updater.push_weights())
        before = outputs.resumed["held_out_before"] if done else self._evaluate(0, "before training")
        if supervisor and self._async:
            supervisor.supervise(self._updater)
        for step in range(done + 1, config.steps + 1):
            line = self._step(step)
            due = config.eval_every and step % config.eval_every == 0
            if due and (reward := self._evaluate(step, f"after step {step}")) is not None:
                line["held_out_reward"] = reward
            if supervisor:
                supervisor.step = step
                outputs.log(line)
            if step % config.checkpoint_every == 0 or step == config.steps:
                self._checkpoint(step, before)
            if supervisor:
                report(line)
        self._finish_sync()
        self._export()
        after = self._evaluate(config.steps, "after training")
        if supervisor:
            outputs.write_json("summary.json", {"held_out_before": before, "held_out_after": after})
            print(f"Wrote the model, metrics and plots to {outputs.folder}", flush=True)

    def _step(self, step: int) -> Json:
        began = time.time()
        line: Json = {"step": step}
        with contextlib.ExitStack() as stack:
            with self._timed("wait"):
                batch = stack.enter_context(self._take(self._supervisor, step)) if self._supervisor else None
                rows = self._ranks.deal(None if batch is None else self._shares(batch))
            if batch is not None:
                line |= self._describe(batch, step)
            with self._timed("train"):
                line |= self._learner.step(rows, step)
        if self._supervisor and step > HELD_STEPS:
            self._buffer.acknowledge(step - HELD_STEPS)
        with self._timed("sync"):
            self._sync()
        return {**line, "sync_seconds": self._sync_seconds, "seconds": time.time() - began}

    @contextlib.contextmanager
    def _take(self, supervisor: Supervisor, step: int) -> Iterator[TensorDictBase]:
        """The node keeps the batch until a checkpoint has this step in it."""
        schedule, deadline = supervisor.schedule, time.monotonic() + _PATIENCE_SECONDS
        while True:
            if not self._async and not len(self._buffer):
                self._rollouts.collect(schedule.first, self._buffer)
            with contextlib.ExitStack() as stack:
                try:
                    taking = self._buffer.take(
                        groups=1, order="oldest", layout="jagged", step=step, timeout=2
                    )
                    batch = stack.enter_context(taking)
                except TimeoutError:
                    if supervisor.error or time.monotonic() > deadline:
                        raise supervisor.error or EngineError(
                            "No batch of rollouts has come for an hour."
                        ) from None
                    continue
                number, behind = int(batch["batch"][0]), self._version - int(batch["weight_version"].min())
                usable = (
                    behind <= self._config.rollout.max_staleness if self._async else number == schedule.first
                )
                if schedule.arrive(number, usable):
                    yield batch
                    return

    def _shares(self, batch: TensorDictBase) -> list[list[Sequence]]:
        """As many rows for each rank, and about as many tokens."""
        masked = batch["truncated"] & self._config.optimizer.mask_truncated
        columns = (batch[key].unbind(0) for key in ("tokens", "sampled", "log_probs"))
        rows = [
            Sequence(tokens.clone(), sampled & ~mask, log_probs.clone(), advantage)
            for tokens, sampled, log_probs, mask, advantage in zip(
                *columns, masked, batch["advantage"].tolist(), strict=True
            )
        ]
        rows.sort(key=lambda row: -len(row.tokens))
        rows += [rows[-1]._replace(sampled=rows[-1].sampled & False)] * (-len(rows) % self._ranks.count)
        return [rows[rank :: self._ranks.count] for rank in range(self._ranks.count)]

    def _describe(self, batch: TensorDictBase, step: int) -> Json:
        records = [{"step": step, **json.loads(record)} for record in batch["record"] if record]
        self._outputs.log_completions(records)
        collector, start, stop = batch["generated"][0].tolist()
        self._outputs.note(f"collector {collector:.0f}", "generate", start, stop)
        version, found = int(batch["weight_version"].min()), metrics.of_rollouts(records, stop - start)
        if found["unscored"] == 1:
            logger.warning("No rollout of step %d has a reward: every function returned None.", step)
        return {**found, "weight_version": version, "staleness": max(0, self._version - version)}

    def _sync(self) -> None:
        if self._config.sync.enabled and self._async:
            self._finish_sync()  # So that each step has a version of its own, and staleness counts steps.
            self._syncing = self._updater.push_weights(wait=False)
            self._syncing.add_done_callback(self._note_when_done)
            self._version += 1
        elif self._config.sync.enabled:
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

    def _evaluate(self, step: int, when: str) -> float | None:
        """The engines' mean reward on the held-out prompts, with greedy decoding."""
        self._finish_sync()
        mean, supervisor, deadline = None, self._supervisor, time.monotonic() + _PATIENCE_SECONDS
        while supervisor and self._task.held_out and mean is None:
            try:
                self._rollouts.pool.engines[:] = supervisor.engines
                found = list(itertools.chain(*self._rollouts.run(self._task.held_out, 1, 0.0, step)))
                if min(rollout.version for rollout in found) < self._version:
                    raise EngineError(f"The engines have not reached version {self._version}.")
                mean = metrics.mean_reward([rollout.reward for rollout in found])
                print(f"Held-out reward {when}: {mean:.3f} on {len(found)} prompts", flush=True)
            except EngineError as error:
                if not self._async or supervisor.error or time.monotonic() > deadline:
                    raise supervisor.error or error from None
                time.sleep(1)  # The supervisor is replacing them.
        return self._ranks.from_first(mean)

    def _checkpoint(self, step: int, held_out_before: float | None) -> None:
        folder = self._ranks.from_first(self._outputs.new_checkpoint(step) if self._supervisor else Path())
        with self._timed("checkpoint"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            self._learner.save(folder)
        if self._supervisor:
            state = {
                "version": self._version,
                "layout": self._learner.layout,
                "held_out_before": held_out_before,
            }
            self._outputs.point_at(folder, step, batches=self._supervisor.schedule.state(), **state)
            self._buffer.acknowledge(step)

    def _export(self) -> None:
        draft = self._outputs.new_model() if self._supervisor else self._outputs.folder
        save_merged(self._learner.model, draft, write=self._supervisor is not None)
        if self._supervisor:
            self._tokenizer.save_pretrained(draft)
            self._outputs.publish_model(draft, version=self._version)
