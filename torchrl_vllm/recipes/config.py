"""The recipe's settings, from a YAML file and dotted flags."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
import re
import textwrap
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import yaml

from ..errors import ConfigError, require
from ..textfiles import nearest, parse_yaml, read_yaml
from .keys import DEMO_LR, Config

_FREE = "engine.options."
_TEMPLATE = "rollout.chat_template_kwargs."
_SIGNED = {"reward_weights", "rollout.failure_reward", "evaluation.pass_reward"}


def _fields(kind: Any = Config, prefix: str = "") -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from _fields(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name], field.metadata


def keys() -> Iterator[tuple[str, Any]]:
    """Every dotted key, with its type."""
    return ((key, hint) for key, hint, _ in _fields())


_MAY_BE_ZERO = {key for key, _, notes in _fields() if notes["zero"]}
_SECTIONS = {key.rpartition(".")[0] for key, _ in keys()} | {_FREE[:-1], _TEMPLATE[:-1]}


def _no_such_key(key: str) -> ConfigError:
    """Only the last parts of names are compared: all keys of a section look alike."""
    known, (section, _, name) = [known for known, _ in keys()], key.rpartition(".")
    section = next(iter(difflib.get_close_matches(section, _SECTIONS, 1, 0.7)), "")
    prefix = f"{section}." if section else ""
    near = difflib.get_close_matches(
        name, [k.removeprefix(prefix) for k in known if k.startswith(prefix)], 1, 0.7
    )
    same = [k for k in known if k.rpartition(".")[2] == name]
    match = prefix + name if prefix + name in known else next(iter(same or [prefix + n for n in near]), None)
    return ConfigError(
        f"There is no key {key}. {f'Did you mean {match}?' if match else 'train --help lists them.'}"
    )


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not key.startswith((_FREE, _TEMPLATE)):
            yield from _flatten(value, f"{key}.")
        elif value is not None or key not in _SECTIONS:
            yield key, value


def _convert(key: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if value is None and type(None) in arguments:
            return None
        if list[str] in arguments:  # One reward, or several. A file's name may have a comma.
            several = isinstance(value, list) or re.search(r":\w+\s*,", str(value))
            return _convert(key, value, list[str] if several else str) or None
        if bool in arguments:
            value = _parse_flag(key, value) if isinstance(value, str) else value
            if value != "auto" and not isinstance(value, bool):
                raise ConfigError(f"{key} must be auto, true or false, not {value!r}.")
            return value
        number = float in arguments and re.fullmatch(r"[-+\d.e]+", str(value))
        return _convert(key, value, float if number else arguments[0])
    if key == "rollout.stop" and origin is list:  # Commas and spaces are part of such a string.
        return [_convert(key, item, str) for item in (value if isinstance(value, list) else [value]) if item]
    if origin is list:
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
        return [
            _convert(key, item.strip() if isinstance(item, str) else item, arguments[0])
            for item in items
            if item not in ("", None)
        ]
    if origin is Literal:
        if key == "optimizer.loss" and ":" in str(value):
            raise ConfigError(f"optimizer.loss names one of ours. For your own, set loss to {value}.")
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
        if (value < 0 and key not in _SIGNED) or (value == 0 and key not in _MAY_BE_ZERO):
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
    given = [item for layer in layers for item in _flatten(layer)]
    for key, value in given:
        if key.startswith(_FREE):
            config.engine.options[key.removeprefix(_FREE)] = _engine_option(key, value)
            continue
        if key.startswith(_TEMPLATE):
            config.rollout.chat_template_kwargs[key.removeprefix(_TEMPLATE)] = value
            continue
        if key not in hints:
            raise _no_such_key(key)
        section, _, name = key.rpartition(".")
        setattr(getattr(config, section) if section else config, name, _convert(key, value, hints[key]))
    if config.prompts is None and not config.agent and "optimizer.lr" not in dict(given):
        config.optimizer.lr = DEMO_LR
    if config.rollout.samples_per_prompt < 2:
        raise ConfigError("rollout.samples_per_prompt must be at least 2: GRPO compares a prompt's samples.")
    if config.held_out >= 1:
        raise ConfigError(
            f"held_out is the share of prompts kept for evaluation, below 1, not {config.held_out}."
        )
    try:
        "".encode(config.encoding)
    except LookupError:
        raise ConfigError(f"encoding cannot be {config.encoding!r}. Name one such as cp1250.") from None
    if config.agent and config.rewards:
        raise ConfigError("An agent returns its own reward. Set agent or reward, not both.")
    if config.reward_weights and len(config.reward_weights) != max(1, len(config.rewards)):
        raise ConfigError(
            f"reward_weights has {len(config.reward_weights)} numbers for {len(config.rewards)} rewards."
        )
    if config.evaluation.samples_per_prompt > 1 and not config.evaluation_temperature:
        raise ConfigError("Greedy samples are all alike. Raise evaluation.temperature, or take one sample.")
    _check_loss(config)
    return config


def _check_loss(config: Config) -> None:
    options = config.optimizer
    if config.loss and not re.search("[:.]", config.loss):
        raise ConfigError(
            f"loss is a file.py:function of your own. For one of ours, set optimizer.loss to {config.loss}."
        )
    if options.clip_epsilon >= 1:
        raise ConfigError(f"optimizer.clip_epsilon must be below 1, not {options.clip_epsilon}.")
    for name, value in (("ratio_cap", options.ratio_cap), ("ratio_mask", options.ratio_mask)):
        if value is not None and value <= 1:
            raise ConfigError(
                f"optimizer.{name} must be above 1, which is a fresh token's ratio, not {value}."
            )
    if options.ratio_cap and options.loss == "cispo" and not config.loss:
        raise ConfigError(
            "cispo caps the ratio itself. Set optimizer.clip_epsilon_high in place of ratio_cap."
        )
    if options.minibatches > config.rollout.prompts_per_step:
        raise ConfigError(
            f"optimizer.minibatches is {options.minibatches}, but a step has only {config.rollout.prompts_per_step} "
            "groups to split. Lower it, or raise rollout.prompts_per_step."
        )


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
            raise ConfigError(f"{flag} needs a value.") if key in hints else _no_such_key(key)
        text = text if equals else rest.pop(0)
        literal = hints.get(key) in (str, str | None) or (
            key in ("reward", "rollout.stop") and text[:1] != "["
        )
        flags[key] = text if literal and text != "null" else _parse_flag(key, text)
    return make_config(from_file, flags)


def describe() -> str:
    lines = []
    for key, hint, notes in _fields():
        default = functools.reduce(getattr, key.split("."), Config())
        literals = [h for h in (hint, *typing.get_args(hint)) if typing.get_origin(h) is Literal]
        truths = ("true", "false") if bool in typing.get_args(hint) else ()
        choices = f" ({', '.join(typing.get_args(literals[0]) + truths)})" if literals else ""
        lines.append(f"  --{key:<32}{'' if default in (None, [], {}) else default}".rstrip())
        lines += textwrap.wrap(
            notes["help"] + choices, 100, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)
