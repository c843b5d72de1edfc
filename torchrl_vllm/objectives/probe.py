"""Tries our head and our attention on a few tokens, against what the model computes by itself."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from . import attention, head
from .forest import Forest
from .taps import run_to_head, run_to_logits, unwrapped

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger("torchrl_vllm")

# In the order of a forest's nodes. The last branches off the second, and none of the first may reach it.
_STRANGER = np.array([3, 9, 4, 15, 8])
_SIBLING = np.array([11, 5, 14, 7, 12, 6, 10, 4, 9, 13])
_ROW = np.array([11, 5, 14, 7, 12, 6, 13, 8, 15])


class Abilities(NamedTuple):
    """What a model can take.

    Attributes:
        finish: None if it has to compute its logits itself.
        takes_forests: If not, it gets padded rows.
        alone_above: A longer row changes how the others in its micro-batch are computed.
    """

    finish: head.Finish | None
    takes_forests: bool
    alone_above: float = math.inf


class _UnfitError(Exception):
    def __repr__(self) -> str:
        return str(self)


def probe(model: nn.Module, device: torch.device) -> Abilities:
    config = unwrapped(model).config.get_text_config()
    row, name = {"input_ids": torch.tensor(_ROW, device=device)[None]}, config.model_type
    with _undisturbed(model):
        logits, rounding = _own_logits(model, row)
        try:
            finish = _prove_head(model, row, logits, rounding)
        except Exception as error:  # A model's own code may raise anything at what it does not expect.
            finish = None
            logger.warning("This %s computes its whole logits, which takes much memory: %r.", name, error)
        try:
            _check_layers(model, config)
            attention.install(config)
            _prove_forests(model, logits, rounding)
        except Exception as error:
            attention.uninstall(config)
            logger.warning(
                "This %s gets padded rows, and computes a shared prefix for each: %r.", name, error
            )
            return Abilities(finish, False, _fixed_rotation(config))
    return Abilities(finish, True, _fixed_rotation(config))


@contextlib.contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    from torch.distributed.fsdp import FSDPModule

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
            if isinstance(module, FSDPModule):  # Its root stays gathered until a backward pass.
                module.reshard()


def _own_logits(model: nn.Module, row: dict[str, Tensor]) -> tuple[Tensor, float]:
    """And the relative error that rounding explains. Logits may be float32 although the model's products are not."""
    dtypes, tokens = set(), row["input_ids"][0]
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, given, out: dtypes.add(getattr(out, "dtype", None)))
                )
        logits = run_to_logits(model, row, torch.arange(len(tokens), device=tokens.device))
    is_exact = dtypes.isdisjoint((torch.bfloat16, torch.float16))
    return logits, 1e-4 if is_exact and torch.get_float32_matmul_precision() == "highest" else 2**-6


def _prove_head(model: nn.Module, row: dict[str, Tensor], logits: Tensor, rounding: float) -> head.Finish:
    labels = row["input_ids"][0]
    tapped = run_to_head(model, row, torch.arange(len(labels), device=labels.device))
    finish, temperatures = tapped.finish(), torch.ones(len(labels), device=labels.device)
    ours = head.scores(tapped.hidden, tapped.weight, tapped.bias, finish, temperatures, labels)
    own = head.scores_of_logits(logits, temperatures, labels)
    largest = float(logits.float().nan_to_num(neginf=0).abs().max())
    if not (torch.stack(ours) - torch.stack(own)).abs().max() <= 1e-5 + largest * rounding:
        raise _UnfitError("its logits are not a scaled or capped output of its head")
    return finish


def _check_layers(model: nn.Module, config: PreTrainedConfig) -> None:
    """For what a few tokens would not show, or only by an error in the middle of a sharded pass."""
    if attention.kind_of(config) not in attention.KINDS:
        raise _UnfitError(f"its attn_implementation is {attention.kind_of(config)}, and not sdpa or eager")
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
        raise _UnfitError(f"it has layers of the type {min(others)}")
    sources = {type(layer).forward.__module__ for layer in model.modules()}
    if not any(hasattr(sys.modules.get(source), "ALL_ATTENTION_FUNCTIONS") for source in sources):
        raise _UnfitError("its attention cannot be replaced")
    if getattr(config, "attn_temperature_tuning", False):
        raise _UnfitError("its attention is scaled by a token's place in the input, and not by its position")


def _prove_forests(model: nn.Module, logits: Tensor, rounding: float) -> None:
    """The stranger's embeddings are NaN, which shows a leak of any size in any precision."""
    forest = Forest.of([_STRANGER, _SIBLING, _ROW])
    strangers, nodes = (torch.tensor(forest.paths[n], device=logits.device) for n in (0, -1))

    def spoil(module: nn.Module, arguments: object, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, strangers, torch.nan)

    embedding = unwrapped(model).get_input_embeddings()
    with embedding.register_forward_hook(spoil), attention.over(forest, logits.device, merged=0) as inputs:
        found = run_to_logits(model, inputs, nodes)
    if found.isnan().any():
        raise _UnfitError("its tokens meet outside its attention")
    own, ours = (x.float().nan_to_num(neginf=0) for x in (logits, found))
    if not (ours - own).norm() <= 8 * rounding * own.norm():
        raise _UnfitError("its logits differ in a forest")


def _fixed_rotation(config: PreTrainedConfig) -> float:
    """The length up to which the rotary frequencies do not depend on the input's."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for options in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if options.get("rope_type") == "longrope":
            limits.append(options["original_max_position_embeddings"])
        elif "dynamic" in options.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits)
