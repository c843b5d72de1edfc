"""Runs the model's own loaders on meta tensors, to learn what they would do without changing anything."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..wire.layout import Box, Manifest, Spec, enclose, whole
from ..wire.plan import LoadPlan, Use
from . import compat

_FILLS = (torch.ops.aten.fill_, torch.ops.aten.zero_)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _box_of(view: torch.Tensor, shape: tuple[int, ...]) -> Box:
    """A box of a contiguous tensor that holds the view. When in doubt, the whole."""
    strides = torch.empty(shape, device="meta").stride()
    first, rest = [], int(view.storage_offset())
    for stride in strides:
        first.append(rest // stride)
        rest %= stride
    last = list(first)
    for size, step in zip(view.shape, view.stride(), strict=True):
        if size > 1 and step:
            dim = next(d for d, stride in enumerate(strides) if step >= stride)
            if step % strides[dim]:
                return whole(shape)
            last[dim] += (size - 1) * (step // strides[dim])
    if any(index >= size for index, size in zip(last, shape, strict=True)):
        return whole(shape)
    return tuple((start, stop + 1) for start, stop in zip(first, last, strict=True))


class _Trace(TorchDispatchMode):
    """Follows each incoming tensor through the loaders' operations into the parameters that it fills."""

    def __init__(self, targets: dict[int, tuple[str, torch.Tensor]]) -> None:
        super().__init__()
        self.targets = targets
        self.boxes: dict[str, Box] = {}
        self.fills: dict[str, set[int]] = collections.defaultdict(set)
        self.filled: collections.Counter[int] = collections.Counter()
        self.computed: set[str] = set()
        self.mutated: set[str] = set()
        self._sources: dict[int, tuple[str, tuple[int, ...]]] = {}
        self._origins: dict[int, set[str]] = {}
        self._alive: list[Any] = []  # A freed storage's address could come back as another's.

    def source(self, name: str, spec: Spec) -> torch.Tensor:
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        self._sources[_storage(tensor)] = name, spec.shape
        self._origins[_storage(tensor)] = {name}
        self._alive.append(tensor)
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        copying = func is torch.ops.aten.copy_.default
        if func is torch.ops.aten._to_copy.default and args[0].is_meta:
            kwargs["device"] = torch.device("meta")
        # A copy into real memory is for a loader's scratch space, or for state outside the parameters.
        skipped = copying and args[1].is_meta and not args[0].is_meta
        result = args[0] if skipped else func(*args, **kwargs)
        if func.is_view or not inputs:
            return result
        origins = set().union(*(self._origins.get(_storage(tensor), ()) for tensor in inputs))
        for tensor in inputs:
            if _storage(tensor) in self._sources and tensor.numel():
                name, shape = self._sources[_storage(tensor)]
                box = _box_of(tensor, shape)
                self.boxes[name] = enclose(box, self.boxes.get(name, box))
        if not copying and func.overloadpacket not in (torch.ops.aten._to_copy, torch.ops.aten.clone):
            self.computed |= origins
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._wrote(tensor, origins, copying or func.overloadpacket in _FILLS)
        return result

    def _wrote(self, tensor: torch.Tensor, origins: set[str], counts: bool) -> None:
        key = _storage(tensor)
        if key in self.targets:
            self.filled[key] += tensor.numel() * counts
            for name in origins:
                self.fills[name].add(key)
        elif key in self._sources:
            self.mutated.add(self._sources[key][0])
        elif origins:
            self._origins.setdefault(key, set()).update(origins)
            self._alive.append(tensor)


@contextlib.contextmanager
def _on_meta(model: nn.Module) -> Iterator[dict[int, tuple[str, torch.Tensor]]]:
    """Swap every tensor of the model for a meta one in checkpoint format, keeping ties."""
    saved = [(name, m, dict(m._parameters), dict(m._buffers)) for name, m in model.named_modules()]
    stand_ins: dict[int, torch.Tensor] = {}
    targets: dict[int, tuple[str, torch.Tensor]] = {}
    try:
        for prefix, layer, parameters, _ in saved:
            for name, tensor in compat.checkpoint_format(layer).items():
                if parameters.get(name) is not None:
                    tensor = stand_ins.setdefault(id(parameters[name]), tensor)
                holder: Any = layer._parameters if isinstance(tensor, nn.Parameter) else layer._buffers
                holder[name] = tensor
                if isinstance(tensor, nn.Parameter) or name not in layer._non_persistent_buffers_set:
                    targets.setdefault(_storage(tensor), (f"{prefix}.{name}", tensor))
        yield targets
    finally:
        for _, layer, parameters, buffers in saved:
            for holder, before in ((layer._parameters, parameters), (layer._buffers, buffers)):
                holder.clear()
                holder.update(before)


def shared_parameters(model: nn.Module) -> list[list[str]]:
    """For each parameter that several layers hold, the names of those layers."""
    holders = collections.defaultdict(list)
    for name, layer in model.named_modules():
        for parameter in layer._parameters.values():
            if parameter is not None and parameter.numel():
                holders[id(parameter)].append(name)
    return [names for names in holders.values() if len(set(names)) > 1]


def dry_run(worker: Any, manifest: Manifest) -> tuple[LoadPlan, dict[str, list[str]], set[str]]:
    """The plan; for each tensor, the names to feed it under; and the tensors that a loader writes to."""
    specs = manifest.by_name()
    # A tied model's checkpoint has no head, and some loaders fail on one.
    headless = {name: spec for name, spec in specs.items() if not name.endswith("lm_head.weight")}
    if compat.ties_embeddings(worker) and len(headless) < len(specs):
        outcome = _run(worker, headless)
        if not outcome[0].problems:
            return outcome
    return _run(worker, specs)


def _run(worker: Any, specs: dict[str, Spec]) -> tuple[LoadPlan, dict[str, list[str]], set[str]]:
    model: Any = compat.model_of(worker)
    tied_layers = {name for names in shared_parameters(model) for name in names}
    problems, current = [], ""
    with torch.no_grad(), compat.current_config(worker), _on_meta(model) as targets:
        trace = _Trace(targets)
        sources = {name: trace.source(name, spec) for name, spec in specs.items()}

        def feed() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal current
            for name, tensor in sources.items():
                current = name
                yield name, tensor

        try:
            with trace:
                model.load_weights(feed())
        except Exception as error:
            reason = str(error).split(" The available parameters")[0][:300] or "its shape does not fit"
            problems.append(f"cannot load {current} of shape {specs[current].shape} ({reason})")

    uses: dict[str, Use] = {}
    feeds = collections.defaultdict(list)
    for name, spec in specs.items():
        if not trace.fills[name]:
            continue
        filled = [targets[key] for key in trace.fills[name]]
        kept = {tensor.dtype for _, tensor in filled}
        # Quantized formats carry their one-byte floats as integers.
        if not spec.dtype.is_floating_point and all(k.is_floating_point and k.itemsize > 1 for k in kept):
            problems.append(f"keeps {name} as {min(kept, key=str)}, but the trainer's is {spec.dtype}")
        # A value that the loader computes with must not be rounded first.
        dtype = kept.pop() if len(kept) == 1 and name not in trace.computed else spec.dtype
        use = Use(
            trace.boxes.get(name, spec.box),
            str(dtype),
            tuple(sorted({target.rpartition(".")[0] for target, _ in filled})),
        )
        if first := uses.get(spec.name):
            same = use.dtype if use.dtype == first.dtype else str(spec.dtype)
            use = Use(enclose(use.box, first.box), same, first.layers + use.layers)
        uses[spec.name] = use
        feeds[spec.name].append(name)

    partial = {}
    for key, (name, tensor) in targets.items():
        layer = model.get_submodule(name.rpartition(".")[0])
        if problems or compat.is_attention(layer) or trace.filled[key] >= tensor.numel():
            continue
        partial[name] = trace.filled[key] / tensor.numel()
    if compat.ties_embeddings(worker):  # Some models use the embedding itself as their head.
        tied_layers |= {name for name, layer in model.named_modules() if compat.is_embedding(layer)}
    tied = [name for name, use in uses.items() if not tied_layers.isdisjoint(use.layers)]
    unfilled = {
        name
        for key, (name, tensor) in targets.items()
        if isinstance(tensor, nn.Parameter) and not trace.filled[key]
    }
    problems += [f"gets no tensor for its parameter {name}" for name in partial if name in unfilled]
    mutated = {specs[name].name for name in trace.mutated}
    return LoadPlan(uses, tied, problems, partial), dict(feeds), mutated
