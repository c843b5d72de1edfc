"""From names in memory to names in a checkpoint, by transformers' own mapping."""

from __future__ import annotations

import collections
import functools
import json
import math
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from ..errors import WeightsError
from ..wire.layout import Spec
from .shards import is_a

if TYPE_CHECKING:
    from transformers import PreTrainedModel

WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
VALUE_HEADS = frozenset({"v_head", "value_head"})


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts layer 2 before layer 10, and so keeps the tensors of a layer together."""
    return [(int(part), "") if part.isdigit() else (-1, part) for part in name.split(".")]


def language_model(wrapped: nn.Module) -> nn.Module:
    """The outermost transformers model inside any wrappers; failing that, what is inside the known ones."""
    found, level = [], [wrapped]
    while level and not (found := [m for m in level if is_a(m, "PreTrainedModel")]):
        level = [child for module in level for child in module.children()]
    generating = list(dict.fromkeys(m for m in found if is_a(m, "GenerationMixin")))
    if len(generating) > 1:
        raise WeightsError(
            f"This {type(wrapped).__name__} holds {len(generating)} language models. Pass the one to sync."
        )
    if found:
        return (generating or found)[0]
    while is_a(wrapped, "DistributedDataParallel", "DataParallel", "DeepSpeedEngine"):
        wrapped = wrapped.get_submodule("module")
    return wrapped


@functools.lru_cache(maxsize=4)
def reference_model(config: str) -> nn.Module | None:
    """The model of an engine's configuration, on the meta device; None if transformers does not have it."""
    try:
        import transformers

        values = json.loads(config)
        kind = getattr(transformers, values["architectures"][0])
        with torch.device("meta"):
            return kind(kind.config_class.from_dict(values))
    except Exception:  # Custom code, or vLLM's own configuration class. Callers do without.
        return None


def strip_prefixes(keys: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each key of a state dict, its name without wrappers. A value head's keys are left out."""
    names = {key: ".".join(part for part in key.split(".") if part not in WRAPPERS) for key in keys}
    names = {key: name for key, name in names.items() if VALUE_HEADS.isdisjoint(name.split("."))}
    known = set(known)
    votes: collections.Counter[str] = collections.Counter()
    for name in names.values():
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        votes.update(name[:start] for start in starts if name[start:] in known)
    prefix = max(votes, key=lambda p: (votes[p], -len(p))) if votes else "module."
    return {key: name.removeprefix(prefix) for key, name in names.items()}


class Conversion(NamedTuple):
    """Tensors in memory, and the checkpoint's tensors that are made of them."""

    inputs: tuple[str, ...]
    outputs: tuple[Spec, ...]
    renames_only: bool


_conversions: weakref.WeakKeyDictionary[nn.Module, tuple[object, list[Conversion]]] = (
    weakref.WeakKeyDictionary()
)


def to_checkpoint(model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What ``save_pretrained`` would write for these tensors."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def conversions(model: nn.Module | None, specs: list[Spec]) -> list[Conversion]:
    """Split the way to checkpoint names into the smallest steps that can run on their own."""
    if model is None or not is_a(model, "PreTrainedModel"):
        return [Conversion((spec.name,), (spec,), True) for spec in specs]
    if model in _conversions and _conversions[model][0] == specs:
        return _conversions[model][1]

    def outputs(names: Iterable[str]) -> tuple[Spec, ...]:
        converted = to_checkpoint(model, {name: meta[name] for name in names})
        return tuple(Spec.of(name, tensor.dtype, tensor.shape) for name, tensor in converted.items())

    meta = {spec.name: torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec in specs}
    everything = to_checkpoint(model, meta)
    expected = {Spec.of(name, tensor.dtype, tensor.shape) for name, tensor in everything.items()}
    renamed = {id(tensor): name for name, tensor in everything.items()}
    steps, fused = [], collections.defaultdict(list)
    for spec in specs:
        if id(meta[spec.name]) in renamed:
            steps.append(Conversion((spec.name,), (spec._replace(name=renamed[id(meta[spec.name])]),), True))
            continue
        try:
            alone = outputs([spec.name])
        except Exception:  # The operation wants its other inputs.
            alone = ()
        if alone and expected.issuperset(alone):
            steps.append(Conversion((spec.name,), alone, False))
        else:
            fused[spec.name.rsplit(".", 2)[0]].append(spec.name)
    steps += [Conversion(tuple(names), outputs(names), False) for names in fused.values()]
    if {spec for step in steps for spec in step.outputs} != expected:
        steps = [step for step in steps if step.renames_only]
        rest = tuple(spec.name for spec in specs if id(meta[spec.name]) not in renamed)
        steps.append(Conversion(rest, outputs(rest), False))
    _conversions[model] = specs, steps
    return steps


_WIDTH = 4  # Enough to show whether a conversion reorders the last dimension.
_starts: weakref.WeakKeyDictionary[nn.Module, dict[Conversion, list[int] | None]] = (
    weakref.WeakKeyDictionary()
)


def flat_starts(
    model: nn.Module | None, step: Conversion, shape: tuple[int, ...], dtype: torch.dtype
) -> list[int] | None:
    """Where each output of a step begins in its only input, if each is a flat range of that.

    Converting a shard would number its experts from 0. So a narrow tensor of indices is converted instead.
    """
    if step.renames_only:
        return [0]
    if (
        model is None
        or len(shape) < 2
        or any(s.dtype != dtype or s.shape[-1:] != shape[-1:] for s in step.outputs)
    ):
        return None
    known = _starts.setdefault(model, {})
    if step not in known:
        known[step] = _trace_indices(model, step, shape)
    return known[step]


def _trace_indices(model: nn.Module, step: Conversion, shape: tuple[int, ...]) -> list[int] | None:
    indices = torch.arange(math.prod(shape[:-1]) * _WIDTH)
    try:
        converted = to_checkpoint(model, {step.inputs[0]: indices.view(*shape[:-1], _WIDTH)})
    except Exception:  # The operation needs the real width.
        return None
    starts = []
    for spec in step.outputs:
        found = converted.get(spec.name)
        if found is None or found.shape != (*spec.shape[:-1], _WIDTH) or not found.numel():
            return None
        first = int(found.reshape(-1)[0])
        if first % _WIDTH or not found.reshape(-1).equal(indices[first : first + found.numel()]):
            return None
        starts.append(first // _WIDTH * shape[-1])
    return starts
