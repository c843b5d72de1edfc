"""The output directory: metrics, checkpoints, loggers and plots."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from ..errors import ConfigError
from ..textfiles import replace_text
from .config import Config

FORMAT = 1


class Outputs:
    """``checkpoint.json`` names the last whole checkpoint. It is replaced only once the next is whole too."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.folder = Path(config.output_dir)
        self._identity = {"model": config.model, "lora": dataclasses.asdict(config.lora)}
        self.resumed: dict[str, Any] = {"step": 0, "version": 0}
        pointer = self.folder / "checkpoint.json"
        if pointer.exists():
            self.resumed = json.loads(pointer.read_text())
            if self.resumed["format"] != FORMAT:
                raise ConfigError(
                    f"{pointer} has format {self.resumed['format']}; this release reads {FORMAT}."
                )
            for key, value in self._identity.items():
                self.check_resumable(key, value)
        elif (self.folder / "model").exists():
            raise ConfigError(
                f"{self.folder} holds a model/ but no checkpoint of ours. Set another output_dir."
            )
        for name in ("tensorboard", "wandb"):
            if name in config.loggers and importlib.util.find_spec(name) is None:
                raise ConfigError(f"loggers has {name}, which is not installed: pip install {name}")
        self._loggers: list[Any] = []
        self._spans: set[tuple[str, str, float, float]] = set()
        self.lines: list[dict[str, Any]] = []

    def check_resumable(self, key: str, value: Any) -> None:
        if self.resumed.get(key, value) != value:
            raise ConfigError(
                f"{self.folder} holds a run whose {key} is {self.resumed[key]}, not {value}. "
                "Set another output_dir to start afresh."
            )

    def earlier_lines(self) -> list[dict[str, Any]]:
        """The metrics up to the checkpoint."""
        metrics = self.folder / "metrics.jsonl"
        kept = metrics.read_text().splitlines()[: self.resumed["step"]] if metrics.exists() else []
        return [json.loads(line) for line in kept]

    def open(self) -> None:
        """On the first rank. Metrics from after the checkpoint are dropped: those steps will run again."""
        from torchrl.record.loggers import get_logger

        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "config.yaml").write_text(
            yaml.safe_dump(dataclasses.asdict(self._config), sort_keys=False)
        )
        self.lines = self.earlier_lines()
        replace_text(self.folder / "metrics.jsonl", "".join(f"{json.dumps(line)}\n" for line in self.lines))
        for name in self._config.loggers:
            (self.folder / name).mkdir(exist_ok=True)
            options = {"wandb_kwargs": {"project": "torchrl-vllm"}} if name == "wandb" else {}
            self._loggers.append(get_logger(name, str(self.folder / name), self.folder.name, **options))

    def write_json(self, name: str, value: Any) -> None:
        replace_text(self.folder / name, json.dumps(value, indent=1) + "\n")

    def log(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        with open(self.folder / "metrics.jsonl", "a") as file:
            file.write(json.dumps(line) + "\n")
        for logger in self._loggers:
            for key, value in line.items():
                if key != "step":
                    logger.log_scalar(key, value, step=line["step"])
        print(
            f"step {line['step']:>3}/{self._config.steps}  reward {line['reward']:.3f}  "
            f"version {line['weight_version']}  sync {line['sync_seconds']:.2f} s  "
            f"log-prob gap {line['logprob_gap']:.1e}  {line['seconds']:.1f} s",
            flush=True,
        )

    def note(self, process: str, activity: str, start: float, stop: float) -> None:
        """A stretch of the timeline."""
        self._spans.add((process, activity, start, stop))

    def checkpoint_folder(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def point_at(self, step: int, **state: Any) -> None:
        self.write_json("checkpoint.json", {"format": FORMAT, "step": step, **self._identity, **state})
        for old in self.folder.glob("checkpoint-[0-9]*"):
            if old != self.checkpoint_folder(step):
                shutil.rmtree(old)

    def close(self) -> None:
        from . import plots

        for logger in self._loggers:
            getattr(
                logger.experiment, "finish" if hasattr(logger.experiment, "finish") else "close", lambda: None
            )()
        if any(process == "trainer" for process, *_ in self._spans):
            self.write_json("timeline.json", sorted(self._spans))
            plots.timeline(sorted(self._spans), self.folder / "timeline.png")
        if self.lines:
            plots.reward(self.lines, self.folder / "reward.png")
