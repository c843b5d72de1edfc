"""Cuts a step's rows into micro-batches, by a budget of tokens."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from tensordict import TensorDictBase
from torch import nn

from ..net.collectives import Collectives
from .actor import TokenActor
from .forest import Indices, sorted_by_prefix
from .rows import TRAINED, blank_row, check, side_by_side, tokens_of
from .taps import unwrapped

MAX_TOKENS = 8192
_MOST_PADDING, _FREE_PADDING = 0.05, 64  # As a share; and in tokens, which cost less than one more pass.


def micro_batches(
    rows: TensorDictBase | Iterable[TensorDictBase],
    actor: TokenActor,
    max_tokens: int = MAX_TOKENS,
    *,
    max_rows: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> list[tuple[TensorDictBase, float]]:
    """This rank's rows as batches for a loss, each with its share of the step.

    A batch has the rows' own keys, padded on the left, on the actor's device. The model sees none of that padding.
    Multiply a batch's mean over its tokens by its share, and the gradients add up to that of the mean over all
    ranks' tokens. All ranks call this together, and get as many batches: the last may have no token to train on.

    Args:
        rows: As a collector or a replay node gives them, or a list. A rank may have none.
        max_tokens: The most that the model gets in one pass. A longer row goes alone.
        max_rows: The most rows in one pass.
        group: The ranks that average their gradients. By default DDP's, or all under FSDP2 and DeepSpeed.
    """
    if max_tokens < 1 or (max_rows is not None and max_rows < 1):
        raise ValueError(f"max_tokens and max_rows must be at least 1, not {max_tokens} and {max_rows}.")
    rows = list(rows.unbind(0) if isinstance(rows, TensorDictBase) else rows)
    for row in rows:
        check(row)
    parts = _plan([tokens_of(row) for row in rows], actor, max_tokens, max_rows or len(rows))
    batches = [side_by_side([rows[index] for index in part]) for part in parts]
    counts = [int(batch[TRAINED].count_nonzero()) for batch in batches]
    everyone = [counts]
    if (group := group or _group_of(actor.model)) is not None:
        everyone = Collectives(group, actor.device).from_each(counts)
    while len(batches) < max(map(len, everyone)):  # Each pass of a sharded model is a collective.
        batches.append(_idle_batch(rows))
        counts = [*counts, 0]
    mean = max(1, sum(map(sum, everyone))) / len(everyone)
    return [(batch.to(actor.device), count / mean) for batch, count in zip(batches, counts, strict=True)]


def _group_of(model: nn.Module) -> dist.ProcessGroup | None:
    from torch.distributed.fsdp import FSDPModule

    if isinstance(model, nn.parallel.DistributedDataParallel):
        return model.process_group
    is_sharded = unwrapped(model) is not model or any(isinstance(m, FSDPModule) for m in model.modules())
    return dist.group.WORLD if is_sharded else None


def _idle_batch(rows: Sequence[TensorDictBase]) -> TensorDictBase:
    """A real row has every key that the loss may read."""
    batch = side_by_side([min(rows, key=lambda row: len(row[TRAINED])) if rows else blank_row()])
    return batch.set(TRAINED, torch.zeros_like(batch[TRAINED]))


def _plan(rows: list[Indices], actor: TokenActor, max_tokens: int, max_rows: int) -> list[list[int]]:
    """The numbers of each micro-batch's rows."""
    abilities = actor.abilities
    alone = [[index] for index, row in enumerate(rows) if len(row) > abilities.alone_above]
    others = [index for index, row in enumerate(rows) if len(row) <= abilities.alone_above]
    cut = forests if abilities.takes_forests else rectangles
    parts = cut([rows[index] for index in others], max_tokens, max_rows)
    return alone + [[others[place] for place in part] for part in parts]


def forests(rows: list[Indices], max_tokens: float, max_rows: float = math.inf) -> list[list[int]]:
    """Neighbours that share the most are joined first, so a cut parts a group only if the group does not fit."""
    order, shared = sorted_by_prefix(rows)
    # Each part is a range of that order. Its size is kept at its first place, and each of its ends knows the other.
    sizes, other_end = [len(rows[index]) for index in order], list(range(len(rows)))
    starts = set(other_end)
    for joint in sorted(range(1, len(rows)), key=lambda place: -shared[place]):
        first, last = other_end[joint - 1], other_end[joint]
        size = sizes[first] + sizes[joint] - shared[joint]
        if size <= max_tokens and last - first < max_rows:
            sizes[first], other_end[first], other_end[last] = size, last, first
            starts.remove(joint)
    return [order[start : other_end[start] + 1] for start in sorted(starts)]


def rectangles(rows: list[Indices], max_tokens: float, max_rows: float = math.inf) -> list[list[int]]:
    """Rows of about one length, since each is padded to the longest."""
    parts: list[list[int]] = []
    width = real = 0
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        real += len(rows[index])
        size = width * (len(parts[-1]) + 1) if parts else math.inf
        is_dense = size - real <= max(_MOST_PADDING * size, _FREE_PADDING)
        if parts and size <= max_tokens and len(parts[-1]) < max_rows and is_dense:
            parts[-1].append(index)
        else:
            parts.append([index])
            width = real = len(rows[index])
    return parts
