"""What only the trainer's first rank does: it has the task and the outputs, gets the rollouts, and evaluates."""

from __future__ import annotations

import contextlib
import functools
import logging
import statistics
import time
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from tensordict import TensorDictBase

from .. import EngineError, EpisodeError, RemoteReplayBuffer, SyncReport, vLLMRemoteWeightUpdater
from ..net.messages import Json
from ..net.threads import background
from ..objectives.rows import TRAINED
from ..parameter_server import Archive
from ..rollouts.sampling import check_logprobs
from ..sync.verify import rounding_gap
from . import audited, evaluation, format1, metrics
from .feed import PATIENCE_SECONDS, Arrival, Feed
from .keys import Config
from .losses import weighed
from .memory import Lengths
from .outputs import Outputs, locked
from .position import Position
from .progress import say
from .rollouts import Briefing, Rollouts
from .supervisor import Supervisor, context_of
from .task import Task

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("torchrl_vllm")
_FEWEST_FAILURES = 32  # In a row, before the agent is taken for broken.
_STEPS_TO_JUDGE, _FEWEST_CHANGES = 3, 0.2  # The second is for each value, in a whole run.


class Leader:
    """Its steps come in the order of its methods. The ``stack`` ends all that it starts."""

    def __init__(self, config: Config, task: Task | None, stack: contextlib.ExitStack) -> None:
        self._config, self._stack, self._is_async = config, stack, config.mode == "async"
        stack.enter_context(locked(Path(config.output_dir)))
        self._task = task or stack.enter_context(Task(config))
        self.outputs = Outputs(config, self._task.digests)
        self._filling: Future[None] = Future()
        self._reruns = self._empty_steps = 0
        self._warned_of_gap = self._warned_of_replacements = False
        self._changed: list[float] = []
        self.audited: list[TensorDictBase] = []  # Of the step that was last taken.

    def read_position(self, tokenizer: PreTrainedTokenizerBase) -> None:
        config, task, resumed = self._config, self._task, self.outputs.resumed
        self._context = context_of(config)
        skipped, state = task.too_long(tokenizer, self._context), resumed.get("position")
        if resumed["step"] and state is None:
            state = format1.position_of(resumed, self.outputs.earlier_config, config, task, skipped)
        self._tokenizer, self._position = tokenizer, Position(config, task, skipped, state)

    def lengths(self) -> Lengths:
        """Of the rows. An agent's conversations may fill the engines' context, or stay short."""
        length = self._task.longest_prompt + self._config.rollout.max_new_tokens
        length = min(length, self._context or length)
        if self._task.agent and self._context:
            return Lengths(length, self._context, self._context)
        return Lengths(length, length, self._task.longest_prompt)

    def start(self, engine_options: Json) -> None:
        """The engines and the replay node. The configuration's own options outrank these."""
        config, stack, task = self._config, self._stack, self._task
        stack.enter_context(self.outputs.writing(self._position.state()))
        self.supervisor = stack.enter_context(
            contextlib.closing(Supervisor(config, self.outputs, engine_options))
        )
        print(f"Starting vLLM on {config.model} ...", flush=True)
        self.supervisor.start()
        check_logprobs(self.supervisor.engines, config.evaluation_temperature)
        self._buffer = stack.enter_context(
            RemoteReplayBuffer(self.supervisor.address, timeout=config.sync.timeout)
        )
        self._feed = Feed(config, self._position, self._buffer, self.outputs.resumed["step"])
        self.schedule = self._feed.schedule
        self._rollouts = Rollouts(config, self._tokenizer, self.supervisor.engines, task.rewards, task.agent)
        stack.callback(self._rollouts.close)

    def open_store(self) -> int:
        """Returns the newest version that is there already."""
        config = self._config
        if config.store is None:
            return 0
        archive = Archive(self.supervisor.engines, config.store, config.keep_versions, config.sync.timeout)
        self.archive = self._stack.enter_context(archive)
        return archive.version

    def start_collecting(self, updater: vLLMRemoteWeightUpdater) -> None:
        prompts = self._position.training
        if self._is_async:
            briefing = Briefing(self._config, prompts, self._task.file.spelling)
            self.supervisor.supervise(updater, self.schedule, briefing)
        else:
            assign = functools.partial(self.schedule.assign, 0, 0.1)
            self._filling = background(self._rollouts.fill, prompts, assign, self._buffer, 0)

    def take(
        self, step: int, version: int, syncing: Future[SyncReport] | None
    ) -> tuple[list[list[TensorDictBase]], Json]:
        """The rows of each of a step's minibatches, and what they say about the run."""

        def check() -> None:
            if self.supervisor.error:
                raise self.supervisor.error
            for future in (self._filling, syncing):
                if future is not None and future.done():
                    future.result()

        arrivals, replaced = self._feed.batch(step, version, check)
        count = self._config.optimizer.minibatches
        minibatches = [
            weighed(self._config, self._episodes(arrivals[first::count])) for first in range(count)
        ]
        if self._config.store is not None:
            rows = [row for arrival in arrivals for own in arrival.group.episodes for row in own]
            self.audited = audited.sample_of(rows, step)
        line = self._describe(arrivals, replaced, step, version)
        self._check_some_succeed(arrivals, any(any(arrival.group.episodes) for arrival in arrivals), step)
        if replaced and not all(a.group.has_advantage for a in arrivals) and not self._warned_of_replacements:
            self._warned_of_replacements = True
            logger.warning(
                "Step %d replaced %d groups without an advantage, and takes the rest as they are. The prompts are too "
                "easy or too hard; or raise rollout.max_replacements.",
                step,
                len(replaced),
            )
        return minibatches, line

    def _episodes(self, arrivals: list[Arrival]) -> list[list[TensorDictBase]]:
        episodes = []
        for group, _, from_earlier_start in arrivals:
            for rows, record in zip(group.episodes, group.records, strict=True):
                for row in rows:
                    if self._config.optimizer.mask_truncated and record["finish_reason"] == "length":
                        row[TRAINED].fill_(False)
                    if from_earlier_start:  # Those versions stood for other weights than they do now.
                        row["token_versions"].fill_(-1)
                episodes.append(rows)
        return episodes

    def _describe(self, arrivals: list[Arrival], replaced: list[Arrival], step: int, version: int) -> Json:
        """The rewards are those of all groups: the ones that are left would say little about the model."""
        notes = [arrival.group.note for arrival in arrivals + replaced]
        records = [
            {"step": step, "group": place, **record, **({"replaced": True} if place >= len(arrivals) else {})}
            for place, arrival in enumerate(arrivals + replaced)
            for record in arrival.group.records
        ]
        self.outputs.log_completions(records)
        for note in notes:
            self.outputs.note(f"collector {note.collector}", "generate", note.began, note.ended)
        line = metrics.of_rollouts(records, max(n.ended for n in notes) - min(n.began for n in notes))
        if line["unscored"] == 1:
            logger.warning("No rollout of step %d has a reward.", step)
        staleness = max(0, step - 1 - min(arrival.born for arrival in arrivals))
        if staleness > self._config.rollout.max_staleness:
            logger.warning(
                "Step %d has a group that was late each time, and is %d steps old.", step, staleness
            )
        versions = [note.weight_version for note in notes[: len(arrivals)] if note.weight_version is not None]
        reruns, self._reruns = self.schedule.reruns - self._reruns, self.schedule.reruns
        return {
            **line,
            "weight_version": min(versions, default=version),
            "staleness": staleness,
            "reruns": reruns,
            "replaced": len(replaced),
        }

    def _check_some_succeed(self, arrivals: list[Arrival], has_rows: bool, step: int) -> None:
        """Failures are quick, so in async mode they can fill a few steps of a sound run."""
        config = self._config
        self._empty_steps = 0 if has_rows else self._empty_steps + 1
        count = self._empty_steps * config.rows_per_step
        is_lasting = self._empty_steps > config.rollout.max_staleness + 1 and count >= _FEWEST_FAILURES
        if is_lasting or self._empty_steps == step == config.steps:
            last = arrivals[-1].group.records[-1]["error"]
            raise EpisodeError(f"{count} episodes in a row failed, the last with {last}")

    def put_engines_to_sleep(self) -> None:
        """The next sync loads all weights, so they are dropped. LoRA's slots are no weights, and must be kept."""
        for engine in self.supervisor.engines:
            engine.sleep(level=1 if self._config.lora.rank else 2)

    def check_rounding(self, line: Json) -> None:
        """A step that changes few values is sound in a long run, where the rest have time to follow."""
        config = self._config
        has_moved = line["grad_norm"] and line["lr"] and line["step"] > config.optimizer.warmup_steps
        if not has_moved:
            return
        self._changed.append(line["changed_share"])
        if len(self._changed) != _STEPS_TO_JUDGE:
            return
        if (share := statistics.fmean(self._changed)) * config.steps < _FEWEST_CHANGES:
            logger.warning(
                "Steps are being rounded away: each changes %.2g%% of the values that the engines compute with, so "
                "in %d steps only about %.2g%% of them will move. Raise optimizer.lr (now %g) or steps.",
                *(100 * share, config.steps, 100 * share * config.steps, config.optimizer.lr),
            )

    def check_gap(self, gap: float, step: int, in_bfloat16: bool, on_gpu: bool) -> None:
        """``gap`` is over tokens that the trainer's present weights generated, so their ratio should be 1."""
        infos = [engine.info for engine in self.supervisor.engines]
        dtypes = {"torch.bfloat16" if in_bfloat16 else "torch.float32", *(info.dtype for info in infos)}
        allowed = rounding_gap(dtypes, any(info.quantization for info in infos), on_gpu)
        if not gap <= allowed / min(1, self._config.rollout.temperature) and not self._warned_of_gap:
            self._warned_of_gap = True
            logger.warning(
                "At step %d, the log-probabilities of fresh rollouts disagree with the trainer's by %.3g nats a "
                "token, where rounding explains %g. The gradient is off by as much. The likely causes: the engines "
                "serve other weights than the trainer's (torchrl-vllm check tests that), or they run with a logits "
                "processor, speculative decoding, a quantized KV cache or another configuration of the model. With a "
                "store, torchrl-vllm audit tells which.",
                step,
                gap,
                allowed,
            )

    def evaluate(self, step: int, version: int, when: str) -> dict[str, float]:
        """The engines' figures on the held-out prompts, if there are any."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._position.held_out:
            try:
                self._rollouts.pool.engines[:] = self.supervisor.engines
                groups = self._rollouts.evaluate(self._position.held_out, step, version)
            except EngineError as error:
                if not self._is_async or self.supervisor.error or time.monotonic() > deadline:
                    raise self.supervisor.error or error from None
                time.sleep(1)  # The supervisor is replacing them.
                continue
            self.outputs.log_evaluation(step, groups)
            found = evaluation.figures(groups, self._config.evaluation)
            say(f"Held-out reward {when}: {evaluation.summary(groups, found)}")
            return found
        return {}

    def point_at(self, checkpoint: Path, step: int, **state: object) -> None:
        self.outputs.point_at(checkpoint, step, position=self._position.state(), **state)
        self._feed.saved(step)
