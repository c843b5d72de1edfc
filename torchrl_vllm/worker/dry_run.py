"""Runs the model's own loaders on meta tensors, to learn what they would do without changing anything."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..wire.layout import Box, Manifest, Spec, enclose, whole
from ..wire.plan import LoadPlan, Use
from . import compat
from .copies import PlainCopy, Write, copies_into

_FILLS = (torch.ops.aten.fill_, torch.ops.aten.zero_)


@dataclass(frozen=True)
class Witnesses:
    """Elements of one parameter that the loaders write, and the tensor that each comes from."""

    offsets: torch.Tensor
    span: int
    sources: list[str]

    @staticmethod
    def fit(tensor: torch.Tensor) -> bool:
        """Integers have no value that a checkpoint cannot hold. Their scales stand witness for them."""
        return tensor.is_floating_point() and tensor.itemsize > 1

    @functools.cached_property
    def first_element(self) -> Witnesses:
        """For the same parameter in another format."""
        return Witnesses(self.offsets.new_zeros(1), 1, self.sources[:1])


@dataclass(frozen=True)
class Trace:
    """What a worker must know, beside its plan, to load for real.

    Attributes:
        feeds: For each tensor, the names to feed it under.
        mutated: Tensors that a loader writes to.
        late: Layers that a loader writes to after it has asked for another tensor.
        replaced: Layers that a loader gives a new parameter, instead of filling the old one.
        padded: Parameters that the loaders fill only in part.
        witnesses: By layer and parameter.
        copies: For each tensor that the loaders do nothing else with.
    """

    feeds: dict[str, list[str]]
    mutated: set[str]
    late: set[str]
    replaced: set[str]
    padded: set[str]
    witnesses: dict[str, dict[str, Witnesses]]
    copies: dict[str, list[PlainCopy]]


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


class _Tracer(TorchDispatchMode):
    """Follows each incoming tensor through the loaders' operations into the parameters that it fills."""

    def __init__(self, targets: dict[int, tuple[str, torch.Tensor]]) -> None:
        super().__init__()
        self.targets = targets
        self.tensors: dict[str, torch.Tensor] = {}
        self.boxes: dict[str, Box] = {}
        self.fills: dict[str, set[int]] = collections.defaultdict(set)
        self.filled: collections.Counter[int] = collections.Counter()
        self.computed: set[str] = set()
        self.mutated: set[str] = set()
        self.current = ""
        self.late: set[int] = set()
        # Offsets, with their sources.
        self.written: dict[int, dict[int, str]] = collections.defaultdict(dict)
        self.reads_parameters = False
        self.writes: dict[int, list[Write]] = collections.defaultdict(list)
        self.worked_on: set[int] = set()  # What some other operation has read or written.
        self._scalars: set[str] = set()
        self._sources: dict[int, tuple[str, tuple[int, ...]]] = {}
        self._origins: dict[int, set[str]] = {}
        self._alive: list[object] = []  # A freed storage's address could come back as another's.

    def source(self, name: str, spec: Spec) -> torch.Tensor:
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        self._sources[_storage(tensor)] = name, spec.shape
        self._origins[_storage(tensor)] = {name}
        self.tensors[name] = tensor
        return tensor

    def __torch_dispatch__(
        self, func: torch._ops.OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        copying = func is torch.ops.aten.copy_.default
        if func is torch.ops.aten._to_copy.default and args[0].is_meta:
            kwargs["device"] = torch.device("meta")
        # A copy into real memory is for a loader's scratch space, or for state outside the parameters.
        skipped = copying and args[1].is_meta and not args[0].is_meta
        scalar = func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta
        filling = func.overloadpacket in _FILLS
        # Real state is left alone, and a meta tensor has no value to give.
        skipped = skipped or (
            (copying or filling) and not args[0].is_meta and _storage(args[0]) in self.targets
        )
        result = args[0] if skipped else 1 if scalar else func(*args, **kwargs)
        if func.is_view or not inputs:
            return result
        read = inputs[1:] if copying or filling else inputs
        origins = set().union(*(self._origins.get(_storage(tensor), ()) for tensor in read))
        if "_like" not in func.__name__ and "new_" not in func.__name__:
            self.reads_parameters |= any(self.filled[_storage(t)] for t in read)
        if scalar or filling:  # A tensor of one value goes in as fill_(tensor.item()).
            origins, self._scalars = origins | self._scalars, origins if scalar else set()
        for tensor in inputs:
            if _storage(tensor) in self._sources and tensor.numel():
                name, shape = self._sources[_storage(tensor)]
                box = _box_of(tensor, shape)
                self.boxes[name] = enclose(box, self.boxes.get(name, box))
        if not copying and func.overloadpacket not in (torch.ops.aten._to_copy, torch.ops.aten.clone):
            self.computed |= origins
        self._note_write(inputs, copying, is_constant=filling and not origins)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._wrote(tensor, origins, copying or filling)
        return result

    def _note_write(self, inputs: list[torch.Tensor], copying: bool, is_constant: bool) -> None:
        writes = self.writes[key] if (key := _storage(inputs[0])) in self.targets else None
        name = self._sources.get(_storage(inputs[-1]), ("",))[0]
        if writes is not None and is_constant:
            writes.append(Write(inputs[0]))
        elif writes is not None and copying and name and inputs[1].dtype == self.tensors[name].dtype:
            writes.append(Write(inputs[0], name, inputs[1]))
        else:
            self.worked_on.update(map(_storage, inputs))

    def plain_copies(self, specs: dict[str, Spec]) -> dict[str, list[PlainCopy]]:
        """A tensor counts only if every parameter that it fills, under any of its names, is filled by copies."""
        first_names = {name: spec.name for name, spec in specs.items()}
        found: dict[str, list[PlainCopy]] = collections.defaultdict(list)
        plain = set()
        for key in (self.writes.keys() & self.targets.keys()) - self.worked_on:
            name, parameter = self.targets[key]
            copies = copies_into(name.removeprefix("."), parameter, self.writes[key], first_names)
            if copies is not None and isinstance(parameter, nn.Parameter):
                plain.add(key)
                for copy in copies:
                    found[copy.tensor].append(copy)
        for name, source in self.tensors.items():
            if _storage(source) in self.worked_on or self.fills[name] - plain:
                found.pop(first_names[name], None)
        return dict(found)

    def adopt_new_parameters(self, model: nn.Module) -> set[str]:
        """Take parameters that a loader has made or rebound as the targets. Returns their layers."""
        layers = set()
        for name, parameter in model.named_parameters():
            key = _storage(parameter)
            if key in self.targets or not self._origins.get(key):
                continue
            for old in [old for old, (known, _) in self.targets.items() if known == name]:
                del self.targets[old]
            self.targets[key], self.filled[key] = (name, parameter), parameter.numel()
            self.late.add(key)
            for source in self._origins[key]:
                self.fills[source].add(key)
                self.mutated.add(source)  # The parameter may be the very tensor that was fed.
                self.boxes.pop(source, None)
            layers.add(name.rpartition(".")[0])
        return layers

    def _wrote(self, tensor: torch.Tensor, origins: set[str], counts: bool) -> None:
        key = _storage(tensor)
        if key in self.targets:
            self.filled[key] += tensor.numel() * counts
            for name in origins:
                self.fills[name].add(key)
            self._origins.setdefault(key, set()).update(origins)
            if origins and self.current not in origins:
                self.late.add(key)
            if origins and counts and tensor.numel() and tensor.dtype == self.targets[key][1].dtype:
                first = int(tensor.storage_offset())
                last = first + sum(
                    (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
                )
                self.written[key] |= dict.fromkeys((first, last), min(origins))
        elif key in self._sources:
            self.mutated.add(self._sources[key][0])
        elif origins:
            self._origins.setdefault(key, set()).update(origins)
            self._alive.append(tensor)


@contextlib.contextmanager
def _on_meta(model: nn.Module) -> Iterator[dict[int, tuple[str, torch.Tensor]]]:
    """Swap every tensor of the model for a meta one in checkpoint format, keeping ties."""
    saved = [
        (name, m, dict(m._parameters), dict(m._buffers), dict(vars(m))) for name, m in model.named_modules()
    ]
    stand_ins: dict[int, torch.Tensor] = {}
    targets: dict[int, tuple[str, torch.Tensor]] = {}
    try:
        for prefix, layer, parameters, _, _ in saved:
            for name, tensor in compat.checkpoint_format(layer).items():
                if parameters.get(name) is not None:
                    tensor = stand_ins.setdefault(id(parameters[name]), tensor)
                holder: Any = layer._parameters if isinstance(tensor, nn.Parameter) else layer._buffers
                holder[name] = tensor
                targets.setdefault(_storage(tensor), (f"{prefix}.{name}", tensor))
        for prefix, _, _, _, attributes in saved:  # Some models keep weights in plain attributes.
            for name, value in attributes.items():
                if type(value) is torch.Tensor and value.layout == torch.strided:
                    targets.setdefault(_storage(value), (f"{prefix}.{name}", value))
        yield targets
    finally:
        for _, layer, parameters, buffers, attributes in saved:
            for holder, before in (
                (layer._parameters, parameters),
                (layer._buffers, buffers),
                (vars(layer), attributes),
            ):
                holder.clear()
                holder.update(before)


def shared_weights(model: nn.Module) -> list[list[str]]:
    """For each ``weight`` that several layers hold, the names of those layers."""
    holders = collections.defaultdict(list)
    for name, layer in model.named_modules():
        if (weight := layer._parameters.get("weight")) is not None and weight.numel():
            holders[id(weight)].append(name)
    return [names for names in holders.values() if len(names) > 1]


def dry_run(
    worker: compat.Worker, manifest: Manifest, borrowed: Collection[str] = ()
) -> tuple[LoadPlan, Trace]:
    """The ``borrowed`` layers are another model's, and get no tensor."""
    specs = manifest.by_name()
    # A tied model's checkpoint has no head, and some loaders fail on one.
    headless = {name: spec for name, spec in specs.items() if not name.endswith("lm_head.weight")}
    if compat.ties_embeddings(worker) and len(headless) < len(specs):
        outcome = _run(worker, headless, borrowed)
        if not outcome[0].problems:
            return outcome
    return _run(worker, specs, borrowed)


def _run(worker: compat.Worker, specs: dict[str, Spec], borrowed: Collection[str]) -> tuple[LoadPlan, Trace]:
    model = compat.model_of(worker)
    tied_layers = {name for names in shared_weights(model) for name in names}
    problems = compat.unsupported(worker)
    with torch.no_grad(), compat.loading(worker), _on_meta(model) as targets:
        trace = _Tracer(targets)
        sources = {name: trace.source(name, spec) for name, spec in specs.items()}

        def feed() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in sources.items():
                trace.current = name
                yield name, tensor
            trace.current = ""

        try:
            with trace:
                model.load_weights(feed())
        except Exception as error:
            reason = str(error).split(" The available parameters")[0][:300] or "its shape does not fit"
            what = (
                f"{trace.current} of shape {specs[trace.current].shape}" if trace.current else "these weights"
            )
            problems.append(f"cannot load {what} ({reason})")
        replaced = trace.adopt_new_parameters(model)

    uses: dict[str, Use] = {}
    feeds = collections.defaultdict(list)
    for name, spec in specs.items():
        filled = [targets[key] for key in trace.fills[name] & targets.keys()]
        if not trace.fills[name] or any(target.rpartition(".")[0] in borrowed for target, _ in filled):
            continue
        kept = {tensor.dtype for _, tensor in filled}
        # Quantized formats carry their one-byte floats as integers.
        if not spec.dtype.is_floating_point and all(k.is_floating_point and k.itemsize > 1 for k in kept):
            problems.append(f"keeps {name} as {min(kept, key=str)}, but the trainer's is {spec.dtype}")
        # A value that the loader computes with must not be rounded first.
        dtype = kept.pop() if len(kept) == 1 and name not in trace.computed else spec.dtype
        use = Use(
            trace.boxes.get(name, spec.box),
            dtype,
            tuple(sorted({target.rpartition(".")[0] for target, _ in filled})),
        )
        uses[spec.name] = use.beside(uses.get(spec.name), spec.dtype)
        feeds[spec.name].append(name)

    partial = {}
    for key, (name, tensor) in targets.items():
        prefix, _, leaf = name.rpartition(".")
        layer = model.get_submodule(prefix)
        stored = tensor.is_meta and (
            isinstance(tensor, nn.Parameter) or leaf not in layer._non_persistent_buffers_set
        )
        is_exempt = compat.is_attention(layer) or prefix in borrowed
        if problems or not stored or is_exempt or trace.filled[key] >= tensor.numel():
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
    witnesses: dict[str, dict[str, Witnesses]] = collections.defaultdict(dict)
    for key in trace.written.keys() & targets.keys():
        (name, tensor), written = targets[key], trace.written[key]
        if tensor.is_meta and Witnesses.fit(tensor):
            prefix, _, leaf = name.rpartition(".")
            offsets = torch.tensor(list(written), device=worker.device)
            witnesses[prefix][leaf] = Witnesses(offsets, max(written) + 1, list(written.values()))
    return LoadPlan(uses, tied, problems, partial, trace.reads_parameters), Trace(
        feeds=dict(feeds),
        mutated={specs[name].name for name in trace.mutated},
        late={targets[key][0].rpartition(".")[0] for key in trace.late & targets.keys()},
        replaced=replaced,
        padded={name for name, share in partial.items() if share},
        witnesses=dict(witnesses),
        copies=trace.plain_copies(specs),
    )
