"""The recipe's settings, from a YAML file and dotted flags. ``docs/training.md`` explains each."""

from __future__ import annotations

import dataclasses
import math
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from ..errors import ConfigError, require
from ..textfiles import nearest, parse_yaml, read_yaml


@dataclass
class Rollout:
    prompts_per_step: int = 4
    samples_per_prompt: int = 6
    max_new_tokens: int = 12
    temperature: float = 1.0
    collectors: int = 1
    max_staleness: int = 2


@dataclass
class Optimizer:
    lr: float = 1e-5
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    clip_epsilon: float = 0.2
    micro_batch_size: int = 12


@dataclass
class Trainer:
    sharding: Literal["auto", "ddp", "fsdp2", "zero2", "zero3"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    gradient_checkpointing: bool = False


@dataclass
class Lora:
    rank: int = 0
    alpha: float = 32.0
    target_modules: list[str] = field(default_factory=lambda: ["all-linear"])


@dataclass
class Engines:
    count: int = 1
    tensor_parallel_size: int = 1
    urls: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Sync:
    enabled: bool = True
    transport: Literal["auto", "shm", "tcp", "gloo", "nccl", "ipc"] = "auto"
    lora: Literal["auto", "merge", "adapter"] = "auto"
    in_flight: Literal["auto", "wait", "abort", "keep"] = "auto"
    timeout: float = 300.0


@dataclass
class Config:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: str | None = None
    prompt_column: str = "prompt"
    system_prompt: str | None = None
    reward: str | None = None
    held_out: float = 0.2
    steps: int = 12
    seed: int = 0
    output_dir: str = "runs/grpo"
    mode: Literal["sync", "async"] = "sync"
    checkpoint_every: int = 6
    loggers: list[Literal["csv", "tensorboard", "wandb"]] = field(default_factory=list)
    ray_address: str | None = None
    rollout: Rollout = field(default_factory=Rollout)
    optimizer: Optimizer = field(default_factory=Optimizer)
    trainer: Trainer = field(default_factory=Trainer)
    lora: Lora = field(default_factory=Lora)
    engine: Engines = field(default_factory=Engines)
    sync: Sync = field(default_factory=Sync)

    @property
    def rows_per_step(self) -> int:
        return self.rollout.prompts_per_step * self.rollout.samples_per_prompt


_MAY_BE_ZERO = {
    "seed",
    "held_out",
    "lora.rank",
    "optimizer.lr",
    "optimizer.weight_decay",
    "rollout.max_staleness",
}
_FREE = "engine.options."


def keys(kind: Any = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key, with its type."""
    for name, hint in typing.get_type_hints(kind).items():
        if dataclasses.is_dataclass(hint):
            yield from keys(hint, f"{prefix}{name}.")
        else:
            yield prefix + name, hint


_SECTIONS = {key.rpartition(".")[0] for key, _ in keys()} | {_FREE[:-1]}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not key.startswith(_FREE):
            yield from _flatten(value, f"{key}.")
        elif value is not None or key not in _SECTIONS:
            yield key, value


def _convert(key: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return None if value is None else _convert(key, value, arguments[0])
    if origin is list:
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
        return [
            _convert(key, item.strip() if isinstance(item, str) else item, arguments[0])
            for item in items
            if item
        ]
    if origin is Literal:
        if value not in arguments:
            raise ConfigError(f"{key} cannot be {value!r}. {nearest(value, arguments)}")
        return value
    if isinstance(value, str) and hint is not str:
        value = _parse_flag(key, value)
    if hint is str and type(value) in (str, int):
        return str(value)
    if hint is bool and type(value) is bool:
        return value
    if hint in (int, float) and type(value) in (int, float) and math.isfinite(value) and hint(value) == value:
        if value < 0 or (value == 0 and key not in _MAY_BE_ZERO):
            raise ConfigError(
                f"{key} must be {'at least' if key in _MAY_BE_ZERO else 'above'} 0, not {value}."
            )
        return hint(value)
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(
        hint, "a mapping"
    )
    raise ConfigError(f"{key} must be {wanted}, not {value!r}.")


def _engine_option(key: str, value: Any) -> Any:
    """Text that spells a number or a truth value becomes one, unless vLLM's field takes text."""
    try:
        spelled = parse_yaml(value) if isinstance(value, str) else None
    except yaml.YAMLError:
        return value
    if not isinstance(spelled, int | float):
        return value
    require("vllm", "vllm")
    from vllm import EngineArgs

    hints = {field.name: field.type for field in dataclasses.fields(EngineArgs)}
    hint: Any = hints.get(key.removeprefix(_FREE))
    kinds = {hint, *typing.get_args(hint)}
    if str in kinds or kinds.isdisjoint((int, float, bool)):
        return value
    if re.fullmatch(r"0\d+", value.strip()):  # YAML would take it for octal.
        return int(value)
    return (
        int(spelled)
        if float not in kinds and isinstance(spelled, float) and spelled.is_integer()
        else spelled
    )


def _parse_flag(key: str, text: str) -> Any:
    try:
        return parse_yaml(text)
    except yaml.YAMLError:
        raise ConfigError(f"{key}: cannot make sense of {text!r}.") from None


def make_config(*layers: Mapping[str, Any]) -> Config:
    """The defaults, overridden by each layer in turn. Keys may be nested or dotted."""
    config, hints = Config(), dict(keys())
    for key, value in (item for layer in layers for item in _flatten(layer)):
        if key.startswith(_FREE):
            config.engine.options[key.removeprefix(_FREE)] = _engine_option(key, value)
            continue
        if key not in hints:
            raise ConfigError(f"There is no key {key}. {nearest(key, hints)}")
        section, _, name = key.rpartition(".")
        setattr(getattr(config, section) if section else config, name, _convert(key, value, hints[key]))
    if config.rollout.samples_per_prompt < 2:
        raise ConfigError("rollout.samples_per_prompt must be at least 2: GRPO compares a prompt's samples.")
    if config.held_out >= 1:
        raise ConfigError(
            f"held_out is the share of prompts kept for evaluation, below 1, not {config.held_out}."
        )
    return config


def parse_arguments(arguments: Sequence[str]) -> Config:
    """``[config.yaml] [--dotted.key value ...]``"""
    rest, flags = list(arguments), {}
    from_file = read_yaml(rest.pop(0)) if rest and not rest[0].startswith("--") else {}
    hints = dict(keys())
    while rest:
        flag, equals, text = rest.pop(0).partition("=")
        if not flag.startswith("--"):
            raise ConfigError(f"Expected --key value, not {flag!r}. The configuration file comes first.")
        key = flag[2:].replace("-", "_")
        if not equals and (not rest or rest[0].startswith("--")):
            raise ConfigError(
                f"{flag} needs a value." if key in hints else f"There is no key {key}. {nearest(key, hints)}"
            )
        text = text if equals else rest.pop(0)
        literal = hints.get(key) in (str, str | None) and text != "null"
        flags[key] = text if literal else _parse_flag(key, text)
    return make_config(from_file, flags)


def describe() -> str:
    defaults = dict(_flatten(dataclasses.asdict(Config())))
    return "\n".join(f"  --{key:<32}{defaults.get(key, '')}" for key, _ in keys())
