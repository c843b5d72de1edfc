"""The position of a run whose ``checkpoint.json`` has format 1, which counted batches of shuffled lines."""

from __future__ import annotations

import collections
import dataclasses
import logging
from collections.abc import Sequence

from ..errors import ConfigError
from ..net.messages import Json
from .conversations import PromptRow
from .keys import Config
from .position import epoch_order, first_state, key_in, known_by, names_of, split
from .task import Task

logger = logging.getLogger("torchrl_vllm")


def position_of(
    pointer: Json, earlier: Json, config: Config, task: Task, skipped: Sequence[PromptRow]
) -> Json:
    """Repeats that run's shuffles, which needs the same lines. ``earlier`` has its settings, if they are known."""
    now = dataclasses.asdict(config)
    earlier = earlier or now
    _check_same_lines(pointer, earlier, now, task)
    by, seed, per_step = known_by(task), earlier["seed"], earlier["rollout"]["prompts_per_step"]
    share = None if earlier.get("validation") else earlier["held_out"]
    names = names_of(task.prompts, by)
    too_long = set(map(id, skipped))
    left_out = {name for name, prompt in zip(names, task.prompts, strict=True) if id(prompt) in too_long}
    lines: list[str | None] = list(names)
    for above, _ in reversed(task.file.totals):  # Format 1 took such a row for a prompt.
        lines.insert(above, None)
    held_out, training = split(lines, seed, share)
    training = [name for name in training if name not in left_out]
    # A prompt that stood in the file twice may have been on both sides.
    unseen = {key_in(name) for name in held_out if name} - {key_in(name) for name in training if name}
    batches = pointer.get("batches", {"below": pointer["step"], "others": []})
    first_epoch, count = divmod(batches["below"] * per_step, len(training))
    places = collections.defaultdict(list, {first_epoch: list(range(count))})
    for batch in batches["others"]:
        for position in range(batch * per_step, (batch + 1) * per_step):
            places[position // len(training)].append(position % len(training))
    done = {}
    for epoch, own in places.items():
        order = epoch_order(training, seed, epoch)
        done[str(epoch)] = [order[place] for place in own if order[place]]
    return {**first_state(task, by, share, unseen), "epoch": first_epoch, "done": done}


def _check_same_lines(pointer: Json, earlier: Json, now: Json, task: Task) -> None:
    def limits(settings: Json) -> object:
        rollout, options = settings["rollout"], settings["engine"]["options"]
        return rollout.get("max_prompt_tokens"), options.get("max_model_len"), rollout.get("long_prompts")

    stored = pointer.get("task", {}).get("digests", {}).get("prompts")
    if stored is None and now["prompts"]:
        logger.warning("This run did not record its prompts. Taking %s to be unchanged.", now["prompts"])
    skipping = "skip" in (earlier["rollout"].get("long_prompts"), now["rollout"]["long_prompts"])
    if stored not in (None, task.digests["prompts"]) or (skipping and limits(earlier) != limits(now)):
        raise ConfigError(
            f"{now['output_dir']} holds a run of an earlier release, which knew prompts by their lines. The prompts, "
            "or the limits on their length, have changed since. Start it once with them as they were; from then on "
            "they may change."
        )
