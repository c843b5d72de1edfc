"""How a GPU is divided between a rank and the engines on it: side by side if both fit, and otherwise by turns."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import torch

from ..engines import budget
from ..engines.budget import GB
from ..errors import ConfigError
from ..net.messages import Json
from . import memory
from .keys import Config
from .memory import USABLE, Choice, Lengths, MemoryNeeds

_LENGTH_STEP = 256


class GPUShares(NamedTuple):
    """With ``sleeps``, the engines give up their memory for each of the trainer's steps."""

    choice: Choice
    engine_options: Json
    sleeps: bool = False


class _Demand(NamedTuple):
    """Of all engines on the GPU: the bytes for one row at a time, those for a step's, and the first in words."""

    least: float
    wanted: float
    arithmetic: str


class _Way(NamedTuple):
    """``kept`` is what the engines hold while the trainer steps."""

    kept: float
    sleeps: bool = False


def engines_beside_a_rank(config: Config) -> int:
    """On the fullest of this host's GPUs."""
    workers, gpus = config.engine.count * config.engine.tensor_parallel_size, torch.cuda.device_count()
    if config.engine.urls or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + workers <= gpus:
        return 0
    return math.ceil(workers / gpus)


def plan(
    config: Config, needs: MemoryNeeds, total: float, lengths: Lengths, ranks: int, engines: int
) -> GPUShares:
    """For a GPU of ``total`` bytes, with a rank and so many engines. The user's own options outrank the plan's."""
    given = {"tensor_parallel_size": config.engine.tensor_parallel_size, **config.engine.options}
    size = None if config.engine.urls else budget.footprint(config.model, given)
    options: Json = {}
    if size is not None and not config.agent:
        options["max_model_len"] = min(size.context, (lengths.longest // _LENGTH_STEP + 1) * _LENGTH_STEP)
    may_be_elsewhere = config.ray_address not in (None, "local")
    if size is None or not engines or may_be_elsewhere:
        if engines > 1 and not may_be_elsewhere:
            options["gpu_memory_utilization"] = budget.USUAL_SHARE / engines
        share = given.get("gpu_memory_utilization", budget.USUAL_SHARE) if engines else 0
        room = memory.room_in(config, total, share)
        return GPUShares(memory.choose(config, needs, room, lengths, ranks), options)

    options = budget.WHEN_SHARING | options
    demand = _demand(config, size, options | given, total, lengths, engines)
    ways = [_Way(min(demand.wanted, demand.least + budget.USUAL_SHARE * total)), _Way(demand.least)]
    may_sleep = config.mode == "sync" and config.sync.enabled and given.get("enable_sleep_mode", True)
    if may_sleep and needs.at_rest + demand.least <= USABLE * total:
        ways.append(_Way(engines * budget.KEPT_ASLEEP, sleeps=True))
    way = _first_that_fits(ways, config, needs, total, lengths, ranks)
    if config.trainer.memory_gb:  # The user knows better than the estimate.
        way = _Way(demand.least)
    if way is None:
        raise _refusal(config, needs, total, lengths, ranks, demand)

    room = memory.room_in(config, total, way.kept / total)
    fit = memory.fit(config, needs, room.free, lengths, ranks)
    if way.sleeps:
        trainer = needs.at_rest
    elif fit.most <= room.free:
        trainer = fit.most
    else:  # An agent's rows may be too long for any share. Each side gets half of what is to spare.
        trainer = (fit.least + room.free) / 2
    each = max(demand.least, way.kept, min(demand.wanted, USABLE * total - trainer)) / engines
    options["gpu_memory_utilization"] = budget.as_share(each, total)
    if way.sleeps:
        options["enable_sleep_mode"] = True
    how = "sleeps while the trainer steps" if way.sleeps else "stays awake beside the trainer"
    print(f"An engine gets {each / GB:.3g} GB of a GPU's {total / GB:.3g} GB, and {how}.", flush=True)
    return GPUShares(memory.choose(config, needs, room, lengths, ranks), options, way.sleeps)


def _demand(
    config: Config, size: budget.Footprint, options: Json, total: float, lengths: Lengths, engines: int
) -> _Demand:
    who = f"{engines} engines" if engines > 1 else "1 engine"
    if share := options.get("gpu_memory_utilization"):
        nbytes = engines * share * total
        return _Demand(nbytes, nbytes, f"{who} of {share * total / GB:.3g} GB (gpu_memory_utilization)")
    tokens = budget.length_in(options) or max(lengths.certain, min(size.context, budget.FEWEST_TOKENS))
    steps_ahead = 1 + config.rollout.max_staleness if config.mode == "async" else 1
    rows = min(options["max_num_seqs"], math.ceil(config.rows_per_step * steps_ahead / config.engine.count))
    if cache := options.get("kv_cache_memory_bytes"):
        tokens, rows = int(cache // size.token), 1
    return _Demand(
        engines * size.need(tokens), engines * size.need(rows * tokens), f"{who} of {size.arithmetic(tokens)}"
    )


def _first_that_fits(
    ways: list[_Way], config: Config, needs: MemoryNeeds, total: float, lengths: Lengths, ranks: int
) -> _Way | None:
    """With room for the longest rows that may come; or else for those that will; or else without any to spare."""
    fits = {way: memory.fit(config, needs, USABLE * total - way.kept, lengths, ranks) for way in ways}
    fitting = [way for way in ways if fits[way].most + way.kept <= USABLE * total]
    fitting += [way for way in ways if fits[way].least + way.kept <= USABLE * total]
    fitting += [way for way in ways[-1:] if fits[way].least + way.kept <= total]
    return next(iter(fitting), None)


def _refusal(
    config: Config, needs: MemoryNeeds, total: float, lengths: Lengths, ranks: int, demand: _Demand
) -> ConfigError:
    fit = memory.fit(config, needs, 0, lengths, ranks)
    if config.mode == "sync":
        by_turns = f"Even between its steps, the rank keeps {needs.at_rest / GB:.3g} GB."
    else:
        by_turns = "With mode set to sync, they could take turns."
    return ConfigError(
        f"A GPU of {total / GB:.3g} GB cannot hold a rank, which needs about {fit.least / GB:.3g} GB for rows of "
        f"{lengths.certain} tokens, and {demand.arithmetic}. {by_turns} Leave the engines GPUs of their own, raise "
        "engine.tensor_parallel_size, or name servers in engine.urls. "
        + memory.advice(config, needs, fit.choice.micro_batch_tokens > lengths.certain, ranks)
    )
