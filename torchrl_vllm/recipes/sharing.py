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
from .memory import USABLE, Choice, Lengths, Needs

_LENGTH_STEP = 256


class Plan(NamedTuple):
    """With ``sleeps``, the engines give up their memory for each of the trainer's steps."""

    choice: Choice
    engine_options: Json
    sleeps: bool = False


class _Turn(NamedTuple):
    """What the engines keep while the trainer steps."""

    kept: float
    sleeps: bool


def engines_beside_a_rank(config: Config) -> int:
    """On the fullest of this host's GPUs."""
    workers, gpus = config.engine.count * config.engine.tensor_parallel_size, torch.cuda.device_count()
    if config.engine.urls or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + workers <= gpus:
        return 0
    return math.ceil(workers / gpus)


def plan(config: Config, needs: Needs, total: float, lengths: Lengths, ranks: int, engines: int) -> Plan:
    """For a GPU of ``total`` bytes, with a rank and so many engines. The user's own options stay as they are."""
    given = {"tensor_parallel_size": config.engine.tensor_parallel_size, **config.engine.options}
    size = None if config.engine.urls else budget.footprint(config.model, given)
    options: Json = {}
    if size is not None and not config.agent:
        options["max_model_len"] = min(
            size.context, lengths.longest + _LENGTH_STEP - lengths.longest % _LENGTH_STEP
        )
    if (
        size is None or not engines or config.ray_address not in (None, "local")
    ):  # Ray may place them elsewhere.
        share = given.get("gpu_memory_utilization", budget.USUAL_SHARE) if engines else 0
        return Plan(
            memory.choose(config, needs, memory.room_in(config, total, share), lengths, ranks), options
        )

    options = {"max_model_len": -1, "max_num_seqs": budget.SEQUENCES, **options}
    tokens = budget.length_in(options | given) or max(
        lengths.certain, min(size.context, budget.FEWEST_TOKENS)
    )
    steps_ahead = 1 + config.rollout.max_staleness if config.mode == "async" else 1
    rows = min(budget.SEQUENCES, math.ceil(config.rows_per_step * steps_ahead / config.engine.count))
    least, wanted = (engines * size.need(count * tokens) for count in (1, rows))
    need = size.arithmetic(tokens)
    if share := given.get("gpu_memory_utilization"):
        least = wanted = engines * share * total
        need = f"{share * total / GB:.3g} GB (gpu_memory_utilization)"
    elif cache := given.get("kv_cache_memory_bytes"):
        least = wanted = engines * size.need(int(cache // size.token))
        need = size.arithmetic(int(cache // size.token))

    can_sleep = config.mode == "sync" and config.sync.enabled and given.get("enable_sleep_mode", True)
    turns = [_Turn(min(wanted, least + budget.USUAL_SHARE * total), False), _Turn(least, False)]
    if can_sleep and needs.at_rest + least <= USABLE * total:
        turns.append(_Turn(engines * budget.KEPT_ASLEEP, True))
    turn = (
        turns[1]
        if config.trainer.memory_gb
        else _first_that_fits(turns, config, needs, total, lengths, ranks)
    )
    if turn is None:
        raise _refusal(
            config, needs, total, lengths, ranks, f"{engines} engine{'s' if engines > 1 else ''} of {need}"
        )

    room = memory.room_in(config, total, turn.kept / total)
    trainer = needs.at_rest if turn.sleeps else memory.fit(config, needs, room.free, lengths, ranks).most
    each = max(least if turn.sleeps else turn.kept, min(wanted, USABLE * total - trainer)) / engines
    options["gpu_memory_utilization"] = budget.as_share(each, total)
    if turn.sleeps:
        options["enable_sleep_mode"] = True
    how = "sleeps while the trainer steps" if turn.sleeps else "stays awake beside the trainer"
    print(f"An engine gets {each / GB:.3g} GB of a GPU's {total / GB:.3g} GB, and {how}.", flush=True)
    return Plan(memory.choose(config, needs, room, lengths, ranks), options, turn.sleeps)


def _first_that_fits(
    turns: list[_Turn], config: Config, needs: Needs, total: float, lengths: Lengths, ranks: int
) -> _Turn | None:
    """With room for the longest rows that may come; or else for those that will; or else without any to spare."""
    fits = {turn: memory.fit(config, needs, USABLE * total - turn.kept, lengths, ranks) for turn in turns}
    fitting = [turn for turn in turns if fits[turn].most + turn.kept <= USABLE * total]
    fitting += [turn for turn in turns[1:] if fits[turn].least + turn.kept <= USABLE * total]
    fitting += [turn for turn in turns[-1:] if fits[turn].least + turn.kept <= total]
    return next(iter(fitting), None)


def _refusal(
    config: Config, needs: Needs, total: float, lengths: Lengths, ranks: int, engines: str
) -> ConfigError:
    fit = memory.fit(config, needs, 0, lengths, ranks)
    if config.mode == "sync":
        by_turns = f"Even between its steps, the rank keeps {needs.at_rest / GB:.3g} GB."
    else:
        by_turns = "With mode set to sync, they could take turns."
    return ConfigError(
        f"A GPU of {total / GB:.3g} GB cannot hold a rank, which needs about {fit.least / GB:.3g} GB for rows of "
        f"{lengths.certain} tokens, and {engines}. {by_turns} Leave the engines GPUs of their own, raise "
        "engine.tensor_parallel_size, or name servers in engine.urls. "
        + memory.advice(config, needs, fit.choice.micro_batch_tokens > lengths.certain, ranks)
    )
