"""The processes around the trainer: engines, the replay node and collectors. The dead are replaced."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from .. import (
    ConfigError,
    Engine,
    EngineError,
    HTTPEngine,
    LocalEngine,
    RayEngine,
    ReplayError,
    vLLMRemoteWeightUpdater,
)
from ..engines import placement
from ..engines.local import engine_defaults
from ..errors import loading_model
from ..net import rpc
from ..net.channel import reserved_port
from ..net.process import Child, ChildError
from ..net.ray import RayChild, node_address, start_ray
from ..net.threads import background, spawn
from .keys import Config
from .outputs import Outputs
from .rollouts import BROKEN
from .schedule import Schedule

logger = logging.getLogger("torchrl_vllm")

_STARTUP_SECONDS = 900.0
HELD_STEPS = 32
"""The rollouts of earlier steps are let go, and generated again if a run resumes from before them."""
_ROWS_OF_AN_EPISODE = 16  # On average. An agent that rewrites its history makes several.
_MOST_REPLACEMENTS = 20
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values of max_lora_rank that vLLM accepts.


class Supervisor:
    """Lives on the trainer's first rank. Everything that it starts ends with :meth:`close`."""

    def __init__(self, config: Config, outputs: Outputs, context: int | None) -> None:
        self._config, self._outputs, self._context = config, outputs, context
        self.engines: list[Engine] = []
        self.error: BaseException | None = None
        self.step = outputs.resumed["step"]
        self._collectors: list[Any] = []
        self._replacements = 0
        self._closing = threading.Event()
        self._stack = contextlib.ExitStack()
        done = outputs.resumed.get("batches", {"below": self.step, "others": []})
        # A batch that is begun further ahead would be too stale by its turn.
        self._ahead = max(config.rollout.collectors, config.rollout.max_staleness - 1)
        self.schedule = Schedule(config.steps, [*range(done["below"]), *done["others"]], self._ahead)
        self._scratch = outputs.rollouts_folder()
        self._node_port = self._stack.enter_context(reserved_port())  # A replacement needs the same one.

    def start(self) -> None:
        """Start the engines and the node side by side."""
        config = self._config
        if config.ray_address:
            start_ray(
                None if config.ray_address == "local" else config.ray_address,
                num_cpus=max(8, os.cpu_count() or 1),
            )
        starting = [
            background(self._engine, index) for index in range(len(config.engine.urls) or config.engine.count)
        ]
        try:
            self.address = self._start_node()
        except ChildError as error:  # As on a file system without locks.
            logger.warning("Rollouts will not outlive this run. %s", str(error).splitlines()[0])
            self._scratch = Path(
                self._stack.enter_context(tempfile.TemporaryDirectory(prefix="trv-rollouts-"))
            )
            self.address = self._start_node()
        self.engines += [future.result() for future in starting]
        for engine in self.engines:
            _check_logprobs(engine, config.rollout.temperature)
        self._publish()

    def _engine(self, index: int) -> Engine:
        config, size = self._config, self._config.engine.tensor_parallel_size
        if config.engine.urls:
            return self._stack.enter_context(HTTPEngine(config.engine.urls[index]))
        # The engines report the distribution that they sampled from, temperature included.
        options: dict[str, Any] = {
            "seed": config.seed + 1000 * index + self.step,
            "logprobs_mode": "processed_logprobs",
        }
        if config.lora.rank and config.sync.lora != "merge" and config.lora.rank <= _LORA_RANKS[-1]:
            options |= {
                "enable_lora": True,
                "max_lora_rank": next(r for r in _LORA_RANKS if r >= config.lora.rank),
            }
        if config.ray_address:
            return self._stack.enter_context(RayEngine(config.model, size, **options | config.engine.options))
        gpus = len(placement.visible_gpus())
        if gpus and (wanted := config.engine.count * size) > gpus:  # Engines share GPUs with each other too.
            options["gpu_memory_utilization"] = placement.SHARED_BUDGET / -(-wanted // gpus)
        return self._stack.enter_context(LocalEngine(config.model, size, **options | config.engine.options))

    def _start_node(self) -> str:
        """It has room for the batches that await a checkpoint, those turned down included."""
        config = self._config
        batches = (min(config.checkpoint_every, HELD_STEPS) + 2) * (self._ahead + 1)
        options = {"scratch_dir": self._scratch, "consume_after_n_samples": 1}
        options |= {
            "ragged": ["tokens", "sampled", "log_probs"],
            "group_key": "batch",
            "group_size": "batch_rows",
        }
        arguments = {
            "capacity": batches * config.rows_per_step * (_ROWS_OF_AN_EPISODE if config.agent else 1),
            "host": node_address(),
            "port": self._node_port,
            "options": options,
        }
        self._node = Child("torchrl_vllm.replay.node:run_node", arguments)
        self._stack.callback(self._node.close)
        return self._node.ready(_STARTUP_SECONDS)

    def _collector(self, index: int) -> Child | RayChild:
        self.schedule.abandon(index)
        arguments = {"config": self._config, "engines": self.engines, "address": self.address}
        arguments |= {"schedule": self._schedule_address, "context": self._context, "index": index}
        launch = functools.partial(Child, "torchrl_vllm.recipes.rollouts:run_collector", arguments)
        child = RayChild(launch) if self._config.ray_address else launch()
        self._stack.callback(child.close)
        return child

    def _publish(self) -> None:
        engines = [getattr(engine, "pid", None) for engine in self.engines]
        collectors = [collector.pid for collector in self._collectors]
        self._outputs.write_json(
            "processes.json", {"engines": engines, "collectors": collectors, "replay": self._node.pid}
        )

    def supervise(self, updater: vLLMRemoteWeightUpdater) -> None:
        """Start the collectors, and from now on replace whatever dies."""
        listener = rpc.serve({"assign": self.schedule.assign}, node_address())
        self._stack.callback(listener.close)
        self._schedule_address = str(listener.address)
        self._collectors = [self._collector(index) for index in range(self._config.rollout.collectors)]
        for collector in self._collectors:
            collector.ready(_STARTUP_SECONDS)
        self._publish()

        def watch() -> None:
            try:
                while not self._closing.wait(0.5):
                    self._mend(updater)
            except BaseException as error:
                self.error = error

        spawn(watch, name="supervisor")

    def _replacing(self, what: str) -> None:
        self._replacements += 1
        if self._closing.is_set() or self._replacements > _MOST_REPLACEMENTS:
            raise EngineError(f"{what} died, after {_MOST_REPLACEMENTS} other replacements. Giving up.")
        logger.warning("%s died; starting its replacement.", what)

    def _mend(self, updater: vLLMRemoteWeightUpdater) -> None:
        before, new_engines = self._replacements, False
        if not self._node.alive:
            self._replacing("The replay node")
            self._node.close()
            if self._start_node() != self.address:
                raise ReplayError("The replay node came back under another address.")
        for index, engine in enumerate(self.engines):
            if not self._config.engine.urls and not _answers(engine):
                self._replacing(repr(engine))
                engine.close()
                self.engines[index], new_engines = self._engine(index), True
                updater.add_engine(self.engines[index])
                updater.remove_engine(engine)
        for index, collector in enumerate(self._collectors):
            if collector.exit_code == BROKEN:
                raise ChildError(f"Collector {index} failed.{collector.log_tail()}")
            if not collector.alive:
                self._replacing(f"Collector {index}")
            elif not new_engines:  # A collector knows only the engines that it was started with.
                continue
            collector.close()
            self._collectors[index] = self._collector(index)
            self._collectors[index].ready(_STARTUP_SECONDS)
        if self._replacements > before:
            self._publish()

    def close(self) -> None:
        self._closing.set()
        self._stack.close()
        self._outputs.drop_spent_rollouts()
        (self._outputs.folder / "processes.json").unlink(missing_ok=True)


def context_of(config: Config) -> int | None:
    """The most tokens that the engines will take, as far as that is known before they start."""
    from transformers import AutoConfig

    if config.engine.urls:
        with contextlib.ExitStack() as stack:
            found = [
                stack.enter_context(HTTPEngine(url))._info.get("max_model_len") for url in config.engine.urls
            ]
        return min(filter(None, found), default=None)
    chosen = (engine_defaults(config.model, 1)[0] | config.engine.options).get("max_model_len")
    if isinstance(chosen, int) and chosen > 0:
        return chosen
    with loading_model(config.model):
        return getattr(
            AutoConfig.from_pretrained(config.model).get_text_config(), "max_position_embeddings", None
        )


def _check_logprobs(engine: Engine, temperature: float) -> None:
    """The loss needs the distribution that was sampled from."""
    mode = engine._info["logprobs_mode"]
    if mode != "processed_logprobs" and (mode, temperature) != ("raw_logprobs", 1.0):
        raise ConfigError(
            f"{engine!r} has logprobs_mode={mode}, which is not what it samples from at a temperature of "
            f"{temperature:g}. Start it with --logprobs-mode processed_logprobs."
        )


def _answers(engine: Engine) -> bool:
    try:
        return engine.version >= 0
    except EngineError:
        return False
