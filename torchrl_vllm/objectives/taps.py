"""Runs a model up to its logits, and takes the hidden states and the head's weights in their place.

The model is called as always, and its head once, so DDP, FSDP2 and DeepSpeed gather and reduce as they would.
The weights come out as a differentiable copy, which outlasts their being sharded again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor, nn

from .head import Finish

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutput

# The model gets these for its head's output. What it makes of them shows its scale and its cap.
_SMALL, _HUGE = 2.0**-10, 2.0**40
_UNIT = 1024.0  # The length of a basis vector: so long that a bias does not round the weights away.

Weights = tuple[Tensor, Tensor | None]


class Tapped(NamedTuple):
    """``marks`` are what the model took for its logits."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    marks: Tensor

    def finish(self) -> Finish:
        huge, small = self.marks[:2].tolist()
        scale = small / _SMALL
        return Finish(len(self.marks), scale, huge if huge < scale * _HUGE / 2 else None)


def unwrapped(model: nn.Module) -> PreTrainedModel:
    """Without DDP's or DeepSpeed's wrapper. PEFT's stays, and answers for the model in it."""
    while isinstance(inner := getattr(model, "module", None), nn.Module):
        model = inner
    return cast("PreTrainedModel", model)


def run_to_head(model: nn.Module, inputs: Mapping[str, Tensor], positions: Tensor) -> Tapped:
    """The hidden states are those at these ``positions`` of the flattened inputs."""
    root = unwrapped(model)
    head = root.get_output_embeddings()
    is_plain = type(head).forward is nn.Linear.forward
    states: list[Tensor] = []
    weights: list[Weights] = []

    def take_hidden(head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        [hidden] = arguments
        states.append(_at(hidden, positions))
        if is_plain:
            return hidden[:1, :1]
        # Any other head, such as one with LoRA, shows its weights in its answers to a basis and to zero.
        width = hidden.shape[-1]
        return torch.eye(width + 1, width, dtype=hidden.dtype, device=hidden.device)[None] * _UNIT

    def give_weights(head: nn.Linear, arguments: object, output: Tensor) -> Weights:
        if not is_plain:
            return (output[0, :-1] - output[0, -1]).T / _UNIT, output[0, -1].clone()
        may_be_sharded = torch.distributed.is_initialized()
        bias = None if head.bias is None else head.bias.to(output.dtype, copy=True)
        return head.weight.to(output.dtype, copy=may_be_sharded), bias

    def take_weights(head: nn.Module, arguments: object, output: Weights) -> Tensor:
        weights.append(output)
        marks = torch.full((1, 1, len(output[0])), _SMALL, device=output[0].device)
        marks[..., 0] = _HUGE
        return marks

    def give_all(root: nn.Module, arguments: object, output: CausalLMOutput) -> tuple[Tensor | None, ...]:
        [hidden], [(weight, bias)] = states, weights
        return hidden.to(weight), weight, bias, output.logits.flatten()

    # The sharding's own hooks run between ours, and so see the outputs that will get a gradient.
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(take_hidden, prepend=True))
        hooks.enter_context(head.register_forward_hook(give_weights, prepend=True))
        hooks.enter_context(head.register_forward_hook(take_weights))
        hooks.enter_context(root.register_forward_hook(give_all, prepend=True))
        return Tapped(*model(**inputs, use_cache=False))


def run_to_logits(model: nn.Module, inputs: Mapping[str, Tensor], positions: Tensor) -> Tensor:
    return _at(model(**inputs, use_cache=False).logits, positions).to(positions.device)


def _at(values: Tensor, positions: Tensor) -> Tensor:
    """A model may end on another device than it begins."""
    return values.flatten(0, 1).index_select(0, positions.to(values.device))
