"""Attention over a forest: the model's own function, called for one block of nodes at a time.

A block's keys are its own nodes and the ancestors of its first, so the cost is never quadratic in the whole forest.
The forest reaches each layer in place of its mask, and so is still there when a checkpointed layer runs again.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .forest import Forest, Indices

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

KINDS = ("sdpa", "eager")
_PREFIX = "forest_"
_MERGED = 256  # Short chains cost less in one call with a mask than in a call each.
_MASKED_QUERIES = 1024  # Where each block needs a mask, it is this long, or as long as the window.
_MASK_ALIGNMENT = 16  # Or CUDA's kernel makes a copy of the mask for each layer.

Attention = Callable[..., tuple[Tensor, Tensor | None]]
_active = contextvars.ContextVar[tuple[Forest, int] | None]("forest", default=None)


class _Block(NamedTuple):
    """Without a mask it is causal, once its queries are padded to the number of its keys."""

    queries: int
    keys: int
    mask: Tensor | None


class _ForestMask:
    """For one kind of layer.

    Args:
        allows: transformers' rule for whether a query sees a key, which we apply to their depths.
        window: No query sees a key that is this far back.
        needs_masks: Whether even a chain needs one.
    """

    def __init__(
        self,
        forest: Forest,
        merged: int,
        allows: Callable[..., Tensor],
        window: int | None,
        needs_masks: bool,
    ) -> None:
        self._forest, self._merged, self._allows = forest, merged, allows
        self._window = window if window and window <= forest.depths.max() else None
        self._needs_masks = needs_masks or self._window is not None
        self._plan: tuple[list[_Block], Tensor | None] | None = None

    def plan(self, like: Tensor) -> tuple[list[_Block], Tensor | None]:
        """The blocks, and all their keys end to end, unless each has just its own. The layers share it."""
        if self._plan is None:
            size = len(self._forest.tokens)
            longest = max(_MASKED_QUERIES, self._window or 0) if self._needs_masks else size
            cuts = self._forest.blocks(self._merged, longest)
            keys = [self._keys(nodes) for nodes in cuts]
            blocks = [
                _Block(len(nodes), len(own), self._mask(nodes, own, like))
                for nodes, own in zip(cuts, keys, strict=True)
            ]
            index = np.concatenate(keys)
            self._plan = blocks, torch.tensor(index, device=like.device) if len(index) > size else None
        return self._plan

    def _keys(self, nodes: range) -> Indices:
        depths, ancestors = self._forest.depths, self._forest.ancestors(nodes.start)
        if self._window:
            ancestors = ancestors[depths[ancestors] > depths[nodes.start : nodes.stop].min() - self._window]
        return np.concatenate([ancestors, np.arange(nodes.start, nodes.stop)])

    def _mask(self, nodes: range, keys: Indices, like: Tensor) -> Tensor | None:
        forest = self._forest
        # A causal kernel skips half its work, which makes up for as many padded queries as real ones.
        if not self._needs_masks and forest.is_chain(nodes) and len(keys) <= 2 * len(nodes):
            return None
        own = np.stack([keys, forest.ends[keys], forest.depths[keys]])
        key, end, depth = torch.tensor(own, device=like.device)
        query, query_depth, zero = key[-len(nodes) :, None], depth[-len(nodes) :, None], key.new_zeros(())
        sees = (key <= query) & (query < end) & self._allows(zero, zero, query_depth, depth)
        mask = like.new_zeros(len(nodes), len(keys) + -len(keys) % _MASK_ALIGNMENT)[:, : len(keys)]
        return mask.masked_fill_(~sees, -torch.inf)[None, None]


def _make_mask(kind: str, **options: object) -> object:
    from transformers import AttentionMaskInterface

    if (active := _active.get()) is None:
        return AttentionMaskInterface()[kind](**options)
    # With use_vmap, the model has added a rule of its own.
    needs_masks = kind == "eager" or bool(options.get("use_vmap"))
    return _ForestMask(*active, options["mask_function"], options.get("local_size"), needs_masks)  # type: ignore[arg-type]


def _attend(
    kind: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _ForestMask | Tensor | None,
    **options: object,
) -> tuple[Tensor, Tensor | None]:
    """Its inputs are (batch, heads, nodes, width), and its result is (batch, nodes, heads, width)."""
    own = _own_attention(kind, module)
    if not isinstance(attention_mask, _ForestMask):
        return own(module, query, key, value, attention_mask, **options)
    blocks, index = attention_mask.plan(value)
    if index is not None:
        key, value = (x.transpose(1, 2).index_select(1, index).transpose(1, 2) for x in (key, value))
    queries = query.split([block.queries for block in blocks], 2)
    keys, values = (x.split([block.keys for block in blocks], 2) for x in (key, value))
    results = []
    for block, q, k, v in zip(blocks, queries, keys, values, strict=True):
        if block.mask is None and block.keys > block.queries:
            q = nn.functional.pad(q, (0, 0, block.keys - block.queries, 0))
        results.append(own(module, q, k, v, block.mask, **options)[0][:, -block.queries :])
    return torch.cat(results, 1) if len(results) > 1 else results[0], None


def _own_attention(kind: str, module: nn.Module) -> Attention:
    from transformers import AttentionInterface

    if kind == "eager":  # Each family has its own, beside its layers.
        return sys.modules[type(module).forward.__module__].eager_attention_forward
    return AttentionInterface()[kind]


def kind_of(config: PreTrainedConfig) -> str:
    return str(config._attn_implementation).removeprefix(_PREFIX)


def install(config: PreTrainedConfig) -> None:
    """It stays, since layers run again in the backward pass. Outside :func:`over`, it changes nothing."""
    from transformers import AttentionInterface, AttentionMaskInterface

    kind = kind_of(config)
    AttentionInterface.register(_PREFIX + kind, functools.partial(_attend, kind))
    AttentionMaskInterface.register(_PREFIX + kind, functools.partial(_make_mask, kind))
    config._attn_implementation = _PREFIX + kind


def is_installed(config: PreTrainedConfig) -> bool:
    return config._attn_implementation != kind_of(config)


def uninstall(config: PreTrainedConfig) -> None:
    config._attn_implementation = kind_of(config)


@contextlib.contextmanager
def over(forest: Forest, device: torch.device, merged: int = _MERGED) -> Iterator[dict[str, Tensor]]:
    """Gives the model's inputs. Within it, each of them attends to its ancestors alone."""
    tokens, depths = (torch.tensor(own, device=device)[None] for own in (forest.tokens, forest.depths))
    before = _active.set((forest, merged))
    try:
        # Without a mask, transformers would take each drop in the positions for the start of a row.
        yield {"input_ids": tokens, "position_ids": depths, "attention_mask": torch.ones_like(tokens)}
    finally:
        _active.reset(before)
