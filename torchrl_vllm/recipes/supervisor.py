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
    Engine,
    EngineError,
    HTTPEngine,
    LocalEngine,
    RayEngine,
    ReplayError,
    vLLMRemoteWeightUpdater,
)
from ..engines.budget import length_in
from ..engines.local import engine_defaults
from ..errors import loading_model
from ..net import rpc
from ..net.channel import reserved_port
from ..net.messages import Json
from ..net.process import Child, ChildError
from ..net.ray import RayChild, node_address, start_ray
from ..net.rpc import Caller
from ..net.threads import background, spawn
from ..rollouts.sampling import check_logprobs
from .feed import Arrival
from .keys import Config
from .outputs import Outputs
from .rollouts import Assign, Briefing, ReportFailure
from .schedule import Schedule
from .stored_groups import node_options

logger = logging.getLogger("torchrl_vllm")

_STARTUP_SECONDS = 900.0
_MOST_REPLACEMENTS = 20
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values of max_lora_rank that vLLM accepts.


class Supervisor:
    """Lives on the trainer's first rank. Everything that it starts ends with :meth:`close`."""

    def __init__(self, config: Config, outputs: Outputs, engine_options: Json) -> None:
        self._config, self._outputs, self._engine_options = config, outputs, engine_options
        self.engines: list[Engine] = []
        self.error: BaseException | None = None
        self.step = outputs.resumed["step"]
        self._collectors: list[Any] = []
        self._replacements = 0
        self._closing = threading.Event()
        self._stack = contextlib.ExitStack()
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
        check_logprobs(self.engines, config.rollout.temperature)
        self._publish()

    def _engine(self, index: int) -> Engine:
        config, size = self._config, self._config.engine.tensor_parallel_size
        if config.engine.urls:
            return self._stack.enter_context(HTTPEngine(config.engine.urls[index]))
        # The engines report the distribution that they sampled from, temperature included.
        options: dict[str, Any] = {
            "seed": config.seed + 1000 * index + self.step,
            "logprobs_mode": "processed_logprobs",
            **self._engine_options,
        }
        if config.lora.rank and config.sync.lora != "merge" and config.lora.rank <= _LORA_RANKS[-1]:
            options |= {
                "enable_lora": True,
                "max_lora_rank": next(r for r in _LORA_RANKS if r >= config.lora.rank),
            }
        if config.ray_address:
            return self._stack.enter_context(RayEngine(config.model, size, **options | config.engine.options))
        return self._stack.enter_context(LocalEngine(config.model, size, **options | config.engine.options))

    def _start_node(self) -> str:
        capacity, options = node_options(self._config)
        arguments = {"capacity": capacity, "host": node_address(), "port": self._node_port}
        arguments["options"] = {**options, "scratch_dir": self._scratch}
        self._node = Child("torchrl_vllm.replay.node:run_node", arguments)
        self._stack.callback(self._node.close)
        return self._node.ready(_STARTUP_SECONDS)

    def _collector(self, index: int) -> Child | RayChild:
        self._schedule.abandon(index)
        arguments = {"briefing": self._briefing, "engines": self.engines, "index": index}
        arguments |= {"node": self.address, "trainer": self._own_address}
        launch = functools.partial(
            Child, "torchrl_vllm.recipes.rollouts:run_collector", arguments, quiet=False
        )
        child = RayChild(launch) if self._config.ray_address else launch()
        self._stack.callback(child.close)
        return child

    def _publish(self) -> None:
        engines = [getattr(engine, "pid", None) for engine in self.engines]
        collectors = [collector.pid for collector in self._collectors]
        self._outputs.write_json(
            "processes.json", {"engines": engines, "collectors": collectors, "replay": self._node.pid}
        )

    def supervise(
        self, updater: vLLMRemoteWeightUpdater, schedule: Schedule[Arrival], briefing: Briefing
    ) -> None:
        """Start the collectors, and from now on replace whatever dies."""

        def note_failure(request: ReportFailure, _: Caller) -> None:
            self.error = request.error

        handlers: rpc.Handlers = {
            Assign: lambda request, _: schedule.assign(request.collector),
            ReportFailure: note_failure,
        }
        listener = rpc.serve(handlers, node_address())
        self._stack.callback(listener.close)
        self._own_address, self._schedule, self._briefing = str(listener.address), schedule, briefing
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
        (self._outputs.folder / "processes.json").unlink(missing_ok=True)


def context_of(config: Config) -> int | None:
    """The most tokens that the engines will take, as far as that is known before they start."""
    from transformers import AutoConfig

    if config.engine.urls:
        with contextlib.ExitStack() as stack:
            found = [stack.enter_context(HTTPEngine(url)).info.max_model_len for url in config.engine.urls]
        return min(filter(None, found), default=None)
    if chosen := length_in(engine_defaults(config.model, 1)[0] | config.engine.options):
        return chosen
    with loading_model(config.model):
        return getattr(
            AutoConfig.from_pretrained(config.model).get_text_config(), "max_position_embeddings", None
        )


def _answers(engine: Engine) -> bool:
    try:
        return engine.version >= 0
    except EngineError:
        return False
