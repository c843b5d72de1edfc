"""The recipe's settings, from a YAML file and dotted flags."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import re
import textwrap
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import pydantic
import yaml

from ..errors import ConfigError, require
from ..textfiles import nearest, parse_yaml, read_yaml
from .keys import DEMO_LR, Config

_FREE = "engine.options."
_TEMPLATE = "rollout.chat_template_kwargs."
_STRICTLY = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
_BOUNDS = {"greater_than": "above 0", "greater_than_equal": "at least 0"}
_KINDS = {dict: "a mapping", int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _fields(kind: Any = Config, prefix: str = "") -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    hints = typing.get_type_hints(kind, include_extras=True)
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from _fields(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hints[field.name], field.metadata


def keys() -> Iterator[tuple[str, Any]]:
    """Every dotted key, with its type."""
    return ((key, hint) for key, hint, _ in _fields())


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


def _parts_of(hint: object) -> list[object]:
    """The classes in a type, and its choices."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _parts_of(arguments[0])
    if origin in (None, dict):
        return [origin or hint]
    inner = [part for argument in arguments for part in _parts_of(argument)]
    return [list, *inner] if origin is list else inner


def _choices_in(parts: list[object]) -> list[str]:
    return [part for part in parts if isinstance(part, str)]


def _as_meant(key: str, value: object, parts: list[object]) -> object:
    """One value as people type it: a number as text or with a point, or a name that is all digits."""
    if str in parts:
        return str(value) if type(value) is int else value
    if isinstance(value, str) and {int, float, bool} & {*parts}:
        value = _parse_flag(key, value)
    return int(value) if int in parts and isinstance(value, float) and value.is_integer() else value


def _as_list(key: str, value: object) -> list[object]:
    items = value if isinstance(value, list) else [value]
    if key == "rollout.stop":  # Commas and spaces are part of such a string.
        return [item for item in items if item]
    items = value.split(",") if isinstance(value, str) else items
    return [item.strip() if isinstance(item, str) else item for item in items if item not in ("", None)]


def _convert(key: str, value: object, hint: Any) -> object:
    parts = _parts_of(hint)
    # One reward, or several. A file's name may have a comma.
    is_one = key == "reward" and not isinstance(value, list) and not re.search(r":\w+\s*,", str(value))
    if list in parts and not is_one:
        value = [_as_meant(key, item, parts) for item in _as_list(key, value)]
    else:
        value = _as_meant(key, value, parts)
    try:
        checked = pydantic.TypeAdapter(hint, config=_STRICTLY).validate_python(value)
    except pydantic.ValidationError as error:
        raise ConfigError(_refusal(key, parts, error)) from None
    return (checked or None) if key == "reward" else checked


def _refusal(key: str, parts: list[object], error: pydantic.ValidationError) -> str:
    """In our words. A union has an error for each member: that about a bound or a list's item says most."""
    problem = max(error.errors(), key=lambda each: (each["type"] in _BOUNDS, len(each["loc"])))
    value, choices = problem["input"], _choices_in(parts)
    if problem["type"] in _BOUNDS:
        return f"{key} must be {_BOUNDS[problem['type']]}, not {value}."
    if choices and bool in parts:
        return f"{key} must be auto, true or false, not {value!r}."
    if key == "optimizer.loss" and ":" in str(value):
        return f"optimizer.loss names one of ours. For your own, set loss to {value}."
    if choices:
        return f"{key} cannot be {value!r}. {nearest(value, choices)}"
    return f"{key} must be {next(words for kind, words in _KINDS.items() if kind in parts)}, not {value!r}."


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
    _check_store(config)
    return config


def _check_store(config: Config) -> None:
    if config.keep_versions and config.store is None:
        raise ConfigError("keep_versions is for a store. Set store too, or keep_checkpoints for checkpoints.")
    if config.store is not None and not config.sync.enabled:
        raise ConfigError("With sync.enabled false there are no versions to store. Leave store out.")
    if config.store is not None:
        from ..store.objects import location

        location(config.store)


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
        parts = _parts_of(hint)
        names = _choices_in(parts) + (["true", "false"] if bool in parts else [])
        choices = f" ({', '.join(names)})" if _choices_in(parts) else ""
        lines.append(f"  --{key:<32}{'' if default in (None, [], {}) else default}".rstrip())
        lines += textwrap.wrap(
            notes["help"] + choices, 100, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)
