"""GRPO: generate, score, step, sync. In async mode the four run side by side."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from .. import SyncReport, vLLMRemoteWeightUpdater
from ..bars import others_bars_hidden
from ..disk import explaining_full_disk
from ..errors import loading_model, require
from ..net.messages import Json
from ..trainer.export import save_merged
from . import audited, memory, metrics, sharing
from .config import make_config
from .keys import Config
from .leader import Leader
from .learner import Learner, sharding_of
from .loading import uses_bfloat16
from .progress import Progress
from .ranks import Ranks, joined
from .task import Task

METRICS, METRIC_PREFIXES = metrics.NAMES, metrics.PREFIXES


def train(
    config: Config, report: Callable[[Json], object] = lambda line: None, task: Task | None = None
) -> None:
    """Run or resume a training. Under torchrun or Accelerate, every rank calls this."""
    require("vllm", "vllm")
    with explaining_full_disk(Path(config.output_dir)), contextlib.ExitStack() as stack:
        stack.enter_context(others_bars_hidden())
        ranks = stack.enter_context(joined())
        leader = ranks.on_first(lambda: Leader(config, task, stack))
        ranks.check_shared(Path(config.output_dir))
        if not ranks.from_first(bool(leader and leader.outputs.finished)):
            Run(config, leader, ranks, stack).train(report)
        elif leader:
            outputs = leader.outputs
            print(f"{outputs.folder} has finished its {outputs.resumed['step']} steps. Raise steps to go on.")
            for line in outputs.earlier_lines():
                report(line)


def main(hparams: dict[str, Any]) -> None:
    """One trial of a sweep."""
    from ..sweep import report

    train(make_config(hparams), report)


def check(hparams: dict[str, Any]) -> None:
    """A sweep calls this before it starts anything."""
    Task(make_config(hparams)).close()


class Run:
    """One rank's part. Only the first has a ``leader``."""

    def __init__(
        self, config: Config, leader: Leader | None, ranks: Ranks, stack: contextlib.ExitStack
    ) -> None:
        from transformers import AutoTokenizer

        self._config, self._leader, self._ranks = config, leader, ranks
        self._async = config.mode == "async"
        with loading_model(config.model):
            self._tokenizer = AutoTokenizer.from_pretrained(config.model)
        self._on_first(lambda first: first.read_position(self._tokenizer))
        # First, so that the model is in the cache by the time the engines look for it.
        self._plan = self._planned()
        self._learner = Learner(self._plan.choice.applied_to(config), ranks.device)
        self._on_first(lambda first: first.outputs.check_resumable("layout", self._learner.layout))
        resumed = leader.outputs.resumed if leader else {}
        self._resumed: Json = ranks.from_first({key: resumed[key] for key in resumed.keys() - {"position"}})
        if self._resumed["step"]:
            self._learner.load(Path(config.output_dir, self._resumed["folder"]))
        self._on_first(lambda first: first.start(self._plan.engine_options))
        stored = ranks.from_first(ranks.on_first(lambda: leader.open_store() if leader else 0)) or 0
        in_flight, cache = config.sync.in_flight, config.sync.cache
        self._updater = stack.enter_context(
            vLLMRemoteWeightUpdater(
                leader.supervisor.engines if leader else [],
                self._learner.model,
                transport=config.sync.transport,
                lora=config.sync.lora,
                in_flight=("keep" if self._async else "wait") if in_flight == "auto" else in_flight,
                cache=("keep" if self._async else "drop") if cache == "auto" else cache,
                min_engines=0 if self._async else 1,  # The supervisor replaces them.
                first_version=max(stored + 1, self._resumed["version"]),
                timeout=config.sync.timeout,
            )
        )
        if config.store is not None and not leader:  # Its part in what the first rank publishes.
            self._to_store = stack.enter_context(vLLMRemoteWeightUpdater([], timeout=config.sync.timeout))
        self._version, self._sync_seconds = 0, 0.0
        self._changed: float | None = None
        self._syncing: Future[SyncReport] | None = None

    def _planned(self) -> sharing.GPUShares:
        """All ranks take the first's plan, which goes by the one with the least memory."""
        config, ranks, sharding = self._config, self._ranks, sharding_of(self._config)
        on_gpu = ranks.device.type == "cuda"
        own = memory.room_on_gpu(ranks.device) if on_gpu else memory.room_on_host(config)
        room = min(memory.Room(*each) for each in ranks.from_each(list(own)))

        def plan() -> Json:
            assert self._leader is not None
            bfloat16, lengths = uses_bfloat16(config, ranks.device), self._leader.lengths()
            needs = memory.needs_of(config, sharding, ranks.count, ranks.device.type, bfloat16)
            if on_gpu:
                engines = sharing.engines_beside_a_rank(config)
                made = sharing.plan(config, needs, room.total, lengths, ranks.count, engines)
            else:
                made = sharing.GPUShares(memory.choose(config, needs, room, lengths, ranks.count), {})
            return {**made._asdict(), "choice": list(made.choice)}

        made = ranks.from_first(ranks.on_first(plan) or {})
        return sharing.GPUShares(memory.Choice(*made["choice"]), made["engine_options"], made["sleeps"])

    def _on_first(self, work: Callable[[Leader], object]) -> None:
        self._ranks.on_first(lambda: self._leader and work(self._leader))

    @contextlib.contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.time()
        yield
        if self._leader:
            self._leader.outputs.note("trainer", activity, start, time.time())

    def train(self, report: Callable[[Json], object]) -> None:
        config, leader, done = self._config, self._leader, self._resumed["step"]
        # A sweep counts a trial's steps from the start.
        for earlier in leader.outputs.lines if leader else ():
            report(earlier)
        if config.sync.enabled:
            self._push()
        if not done:
            before = self._evaluate(0, "before training")
        else:  # Format 1 kept only the mean reward.
            before = self._resumed.get("before", {"held_out_reward": self._resumed.get("held_out_before")})
        after: Json = {}
        if leader:
            leader.start_collecting(self._updater)
        with Progress(done, config.steps) if leader else contextlib.nullcontext() as progress:
            for step in range(done + 1, config.steps + 1):
                line = self._step(step)
                is_due = config.eval_every and step % config.eval_every == 0
                after = self._evaluate(step, f"after step {step}") if is_due else {}
                line |= after
                if leader and progress:
                    leader.supervisor.step = step
                    leader.outputs.log(line)
                    progress.show(line)
                if step % config.checkpoint_every == 0 or step == config.steps:
                    self._checkpoint(step, before)
                if leader:
                    report(line)
        self._finish_sync()
        self._export()
        after = after or self._evaluate(config.steps, "after training")
        if leader:
            means = {
                "held_out_before": before.get("held_out_reward"),
                "held_out_after": after.get("held_out_reward"),
            }
            leader.outputs.write_json("summary.json", {**means, "before": before, "after": after})
            print(f"Wrote the model, metrics and plots to {leader.outputs.folder}", flush=True)

    def _step(self, step: int) -> Json:
        began, leader, version = time.time(), self._leader, self._version
        line: Json = {"step": step}
        minibatches: Sequence[list[TensorDictBase] | None] = [None] * self._config.optimizer.minibatches
        with self._timed("wait"):
            if leader:
                if self._syncing is None:  # Otherwise it says so when it is done.
                    leader.schedule.engines_have(step - 1)
                minibatches, described = leader.take(step, version, self._syncing)
                line |= described
                if not self._config.sync.enabled:  # The engines stay on the version that they had.
                    version = line["weight_version"]
                if self._plan.sleeps:  # Before the other ranks get their rows; and until the sync.
                    leader.put_engines_to_sleep()
            own, version = list(map(self._ranks.deal_rows, minibatches)), self._ranks.from_first(version)
        with self._timed("train"):
            self._keep_for_audit(step, version)
            line |= self._learner.step(own, step, version)
        fresh_gap = line.pop("fresh_gap")
        if leader and (self._config.sync.enabled or step == 1):
            leader.check_gap(fresh_gap, step, self._learner.bfloat16, self._ranks.device.type == "cuda")
        with self._timed("sync"):
            self._sync(step)
        if self._changed is not None:  # In async mode, that of the sync before.
            line["changed_share"] = self._changed
            if leader:
                leader.check_rounding(line)
        return {**line, "sync_seconds": self._sync_seconds, "seconds": time.time() - began}

    def _keep_for_audit(self, step: int, version: int) -> None:
        if self._config.store is None:
            return
        leader = self._leader
        scores = self._learner.score(self._ranks.deal_rows(leader.audited if leader else None))
        if leader:
            leader.outputs.log_for_audit(
                audited.lines_for(self._config, leader.audited, scores, step, version)
            )

    def _sync(self, step: int) -> None:
        if self._config.sync.enabled and self._async:
            self._finish_sync()  # So that each step has a version of its own, and staleness counts steps.
            self._syncing = self._updater.push_weights(wait=False)
            self._syncing.add_done_callback(functools.partial(self._after_background_sync, step))
            self._version += 1
            self._store()
        elif self._config.sync.enabled:
            self._push()

    def _push(self) -> None:
        self._synced(report := self._updater.push_weights())
        self._note(report)
        self._store()

    def _store(self) -> None:
        if self._config.store is None:
            return
        self._on_first(lambda first: first.archive.wait_for_room())
        if self._leader:
            self._leader.archive.publish_as(self._version, self._learner.model)
        else:
            self._to_store.push_weights(self._learner.model)

    def _finish_sync(self) -> None:
        if self._syncing is not None:
            report, self._syncing = self._syncing.result(), None
            self._synced(report)

    def _synced(self, report: SyncReport) -> None:
        self._version, self._sync_seconds = report.version, report.seconds
        self._changed = report.changed_share

    def _after_background_sync(self, step: int, future: Future[SyncReport]) -> None:
        if self._leader and future.exception() is None:
            self._leader.schedule.engines_have(step)
            self._note(future.result())

    def _note(self, report: SyncReport) -> None:
        if self._leader:
            now = time.time()
            self._leader.outputs.note("engines", "paused", now - report.stall_seconds, now)

    def _evaluate(self, step: int, when: str) -> Json:
        self._finish_sync()
        return self._ranks.from_first(
            self._leader.evaluate(step, self._version, when) if self._leader else {}
        )

    def _checkpoint(self, step: int, before: Json) -> None:
        leader = self._leader
        folder = Path(self._ranks.from_first(str(leader.outputs.new_checkpoint(step)) if leader else ""))
        with self._timed("checkpoint"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            self._learner.save(folder)
        if leader:
            layout = self._learner.layout
            leader.point_at(folder, step, version=self._version, layout=layout, before=before)

    def _export(self) -> None:
        leader = self._leader
        draft = leader.outputs.new_model() if leader else Path(self._config.output_dir)
        save_merged(self._learner.model, draft, write=leader is not None)
        if leader:
            self._tokenizer.save_pretrained(draft)
            leader.outputs.publish_model(draft, version=self._version)
