"""The output directory: metrics, checkpoints, loggers and plots."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.util
import itertools
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from .. import disk
from ..errors import ConfigError
from ..net.messages import Json
from ..replay.storage.lease_file import boot_id
from ..textfiles import read_record
from .conversations import as_messages
from .inventory import Inventory, files_in
from .keys import Config
from .progress import say

logger = logging.getLogger("torchrl_vllm")

FORMAT = 2
"""Of ``checkpoint.json``. Format 1 counted batches where this has ``position``: see ``format1.py``."""
LABEL, LABEL_FORMAT = "torchrl-vllm.json", 1
"""In a checkpoint, once it is whole: what it was trained from."""
AUDITED = "audit_rows.jsonl"
_FILES = (
    *("checkpoint.json", "metrics.jsonl", "summary.json", "processes.json"),
    *("timeline.json", "timeline.png", "reward.png"),
)
_INCIDENTAL = (
    "steps",
    "loggers",
    "eval_every",
    "evaluation",
    "keep_checkpoints",
    "store",
    "keep_versions",
    "show_completions",
    "output_dir",
    "ray_address",
)
_TRAINING = (
    *("prompt_column", "system_prompt", "reward_weights", "held_out", "validation", "seed", "mode"),
    *("rollout", "optimizer", "advantage", "loss"),
)
_LAST_OUTPUTS = ("model", "summary.json", "reward.png")


def _plain_name(name: str | list[str] | None) -> list[str]:
    return [os.path.abspath(each) for each in ([name] if isinstance(name, str) else name or [])]


def _agree(earlier: object, now: object) -> bool:
    """A key that the earlier release did not have is no difference."""
    if isinstance(earlier, dict) and isinstance(now, dict):
        return all(earlier[key] == now[key] for key in earlier.keys() & now.keys())
    return earlier == now


def _has_steps(spans: list[tuple[str, str, float, float]]) -> bool:
    return any(process == "trainer" for process, *_ in spans)


def _append(path: Path, records: list[Json]) -> None:
    with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def _cut_after(path: Path, step: int) -> None:
    """A line that was cut short goes too."""

    def stays(line: bytes) -> bool:
        return line.endswith(b"\n") and line.startswith(b"{") and json.loads(line)["step"] <= step

    with open(path, "a+b") as file:
        file.seek(0)
        file.truncate(sum(map(len, itertools.takewhile(stays, file))))


def _harmless(metric: str) -> str:
    """Its name may hold a ``data_source``, and the CSV logger makes a path of it."""
    parts = metric.replace("\0", "_").split("/")
    return "/".join(part[:60] if part.strip(".") else "_" for part in parts)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """From before a run reads the folder until it has written all. If it wrote nothing, it leaves no folder."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise ConfigError(
            f"Cannot make the folder {folder}: {error.strerror}. Set another output_dir."
        ) from None
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
        with contextlib.suppress(OSError):  # A file system without locks has to do without the check.
            if not disk.try_lock(lock):
                raise ConfigError(f"A run is writing to {folder}. Stop it, or set another output_dir.")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                for path in made:
                    path.rmdir()


class Outputs:
    """For the first rank, which has the folder :func:`locked`.

    ``checkpoint.json`` names the last whole checkpoint. It is replaced only once the next is whole too.

    Attributes:
        resumed: That file, as this start found it.
        earlier_config: The settings of the last start, if they are known.
    """

    def __init__(self, config: Config, digests: dict[str, str]) -> None:
        """``digests`` stand for the content of the task's ``prompts`` and ``reward``. Nothing is written yet."""
        self._config = config
        self.folder = Path(config.output_dir)
        self._identity = {"model": config.model, "lora": dataclasses.asdict(config.lora)}
        self._task: dict[str, Any] = {
            "prompts": config.prompts,
            "reward": config.agent or config.reward,
            "digests": digests,
        }
        self.resumed: dict[str, Any] = {"step": 0, "version": 0}
        self._inventory = Inventory(self.folder)
        self.earlier_config = self._read_config()
        if (pointer := self.folder / "checkpoint.json").exists():
            self.resumed = read_record(pointer, FORMAT, "step", "version", "model")
            self.resumed.setdefault("folder", f"checkpoint-{self.resumed['step']}")
            for key, value in self._identity.items():
                self.check_resumable(key, value)
            self._check_same_task()
        if not self._inventory.exists:
            self._adopt_unlisted_run()
        if taken := next((name for name in (*_FILES, "model") if self._inventory.is_foreign(name)), None):
            raise ConfigError(
                f"{self.folder} holds a {taken} that is not ours, and would be overwritten. Set another output_dir."
            )
        for name in ("tensorboard", "wandb"):
            if name in config.loggers and importlib.util.find_spec(name) is None:
                raise ConfigError(f"loggers has {name}, which is not installed: pip install {name}")
        self._pointer: dict[str, Any] = {}
        self._loggers: list[Any] = []
        self._spans: set[tuple[str, str, float, float]] = set()
        self.lines: list[dict[str, Any]] = []

    @property
    def finished(self) -> bool:
        ended = self.resumed["step"] >= self._config.steps and bool(self.resumed.get("exported"))
        return ended and all((self.folder / name).exists() for name in _LAST_OUTPUTS)

    def _read_config(self) -> dict[str, Any]:
        """``config.yaml``, if the inventory lists it or it is just as a run writes it."""
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
            name = self._inventory.free_name("config.yaml") if self._inventory.exists else "config.yaml"
            text = (self.folder / name).read_text()
            values = yaml.safe_load(text)
            complete = (
                isinstance(values, dict) and {"checkpoint_every", "ray_address", "sync"} <= values.keys()
            )
            if complete and (name in self._inventory or yaml.safe_dump(values, sort_keys=False) == text):
                return values
        return {}

    def _adopt_unlisted_run(self) -> None:
        """The first release kept no inventory. Its pointer and its configuration tell what it made."""
        if self.earlier_config:
            self._inventory.adopt("config.yaml")
        for name in _FILES if self.earlier_config or self.resumed["step"] else ():
            self._inventory.adopt(name)
        if self.resumed["step"]:
            self._inventory.adopt(self.resumed["folder"], files_in(self.resumed_folder))
            if (self.folder / "model").exists():
                self._inventory.adopt("model")

    def _check_same_task(self) -> None:
        """A file may be moved, or mended between two starts. Another one makes it another run."""
        before = self.resumed.get("task", self.earlier_config)
        for key in ("prompts", "reward"):
            old, new = before.get(key, self._task[key]), self._task[key]
            digest = before.get("digests", {}).get(key)
            if digest and digest == self._task["digests"][key]:
                continue
            if _plain_name(old) != _plain_name(new):
                change = f"whose {key} is {old}, not {new}"
            elif digest and self.finished:
                change = f"that finished before its {key} ({new}) changed"
            else:
                if digest:
                    logger.warning("The %s (%s) changed since the checkpoint. Going on with it.", key, new)
                continue
            raise ConfigError(
                f"{self.folder} holds a run {change}. Set another output_dir; to go on from that run's weights, "
                f"also set model to {self.folder / 'model'}."
            )
        now = dataclasses.asdict(self._config)
        if self.finished and (
            other := [k for k in _TRAINING if not _agree(self.earlier_config.get(k, now[k]), now[k])]
        ):
            logger.warning("%s was trained with other settings for: %s.", self.folder, ", ".join(other))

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

    @contextlib.contextmanager
    def writing(self, position: Json) -> Iterator[None]:
        """Metrics from after the checkpoint are dropped: those steps will run again.

        The run counts as finished only once this block has ended well, and the plots are written too.
        """
        self._open(position)
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):  # On a full disk, this must not hide the cause.
                self._inventory.remove_unfinished("checkpoint-", "model.new")
                self._close()
            raise
        self._close()
        self._point(exported=True)
        self._inventory.remove_all("rollouts-")

    def _open(self, position: Json) -> None:
        from torchrl.record.loggers import get_logger

        for name in _FILES:
            self._inventory.adopt(name)
        self._inventory.save()
        if self.resumed["step"]:  # Before the earlier settings go, which format 1 needs.
            self._pointer = {key: value for key, value in self.resumed.items() if key != "batches"}
            self._point(position=position, exported=False)
        settings = yaml.safe_dump(dataclasses.asdict(self._config), sort_keys=False)
        disk.replace_text(self._inventory.register("config.yaml"), settings)
        self.lines = self.earlier_lines()
        disk.replace_text(self.folder / "metrics.jsonl", "".join(f"{json.dumps(x)}\n" for x in self.lines))
        self._completions = self._inventory.register("completions.jsonl")
        self._evaluations = self._inventory.register("evaluations.jsonl")
        self._logs = [self._completions, self._evaluations]
        if self._config.store is not None or self._inventory.free_name(AUDITED) in self._inventory:
            self._audited = self._inventory.register(AUDITED)
            self._logs.append(self._audited)
        for path in self._logs:
            _cut_after(path, self.resumed["step"])
        for name in self._config.loggers:
            (self.folder / name).mkdir(exist_ok=True)
            options = {"wandb_kwargs": {"project": "torchrl-vllm"}} if name == "wandb" else {}
            self._loggers.append(get_logger(name, str(self.folder / name), self.folder.name, **options))

    def rollouts_folder(self) -> Path:
        """For the replay node. Rollouts from other settings are of no use, nor whole for sure after a reboot."""
        settings = {
            key: value for key, value in dataclasses.asdict(self._config).items() if key not in _INCIDENTAL
        }
        stamp = hashlib.sha256(repr((settings, self._task["digests"], boot_id())).encode()).hexdigest()[:12]
        folder = self._inventory.register(f"rollouts-{stamp}")
        self._inventory.remove_all("rollouts-", but=[folder.name])
        return folder

    def log_completions(self, records: list[dict[str, Any]]) -> None:
        _append(self._completions, records)
        config, step = self._config, records[0]["step"]
        if step == self.resumed["step"] + 1 or step % config.checkpoint_every == 0:
            for record in records[:: config.rollout.samples_per_prompt][: config.show_completions]:
                prompt = as_messages(record["prompt"])[-1].get("content")
                reward = "None" if record["reward"] is None else f"{record['reward']:.3g}"
                say(f"  {prompt!r:.120} -> {record['completion']!r:.200}  reward {reward}")

    def log_for_audit(self, records: list[Json]) -> None:
        _append(self._audited, records)

    def log_evaluation(self, step: int, groups: list[list[Json]]) -> None:
        """In place of any earlier one of this step."""
        _cut_after(self._evaluations, step - 1)
        _append(
            self._evaluations, [{"step": step, "group": n, **r} for n, own in enumerate(groups) for r in own]
        )

    def write_json(self, name: str, value: Any) -> None:
        disk.replace_text(self.folder / name, json.dumps(value, indent=1) + "\n")

    def log(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        with open(self.folder / "metrics.jsonl", "a") as file:
            file.write(json.dumps(line) + "\n")
        for tracker in self._loggers:
            for key, value in line.items():
                if key != "step":
                    tracker.log_scalar(_harmless(key), value, step=line["step"])

    def note(self, process: str, activity: str, start: float, stop: float) -> None:
        """A stretch of the timeline."""
        self._spans.add((process, activity, start, stop))

    @property
    def resumed_folder(self) -> Path:
        return self.folder / self.resumed["folder"]

    def new_checkpoint(self, step: int) -> Path:
        return self._inventory.new_folder(f"checkpoint-{step}")

    def point_at(self, checkpoint: Path, step: int, **state: Any) -> None:
        """Older checkpoints go only once this one, and the pointer to it, are on disk."""
        label = {
            "format": LABEL_FORMAT,
            "step": step,
            "layout": state.get("layout", "torch"),
            **self._identity,
        }
        disk.replace_text(checkpoint / LABEL, json.dumps(label))
        earlier = self._pointer.get("kept", [self._pointer["folder"]]) if self._pointer else []
        kept = [*earlier, checkpoint.name][-self._config.keep_checkpoints :]
        self._inventory.finish(checkpoint)
        for path in (self.folder / "metrics.jsonl", *self._logs):
            disk.sync(path)
        if step == self._config.steps:  # A start that has only the outputs left to write draws it from this.
            self.write_json("timeline.json", sorted(self._spans))
        self._point(step=step, folder=checkpoint.name, kept=kept, **state)
        self._inventory.remove_all("checkpoint-", but=kept)

    def _point(self, **state: Any) -> None:
        self._pointer = {**self._pointer, **state, "format": FORMAT, **self._identity, "task": self._task}
        self.write_json("checkpoint.json", self._pointer)

    def new_model(self) -> Path:
        return self._inventory.new_folder("model.new")

    def publish_model(self, draft: Path, version: int) -> None:
        self._inventory.finish(draft)
        self._inventory.switch(draft, "model")
        self._point(version=version)

    def _close(self) -> None:
        from . import plots

        for experiment in (tracker.experiment for tracker in self._loggers):
            getattr(experiment, "finish" if hasattr(experiment, "finish") else "close", lambda: None)()
        timeline, spans = self.folder / "timeline.json", sorted(self._spans)
        if not _has_steps(spans) and timeline.exists():
            spans = json.loads(timeline.read_text())
        if _has_steps(spans):
            self.write_json(timeline.name, spans)
            plots.timeline(spans, self.folder / "timeline.png")
        if self.lines:
            plots.reward(self.lines, self.folder / "reward.png")
