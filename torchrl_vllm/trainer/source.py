"""Reads a module, a state dict, a TensorDict or a safetensors folder as checkpoint-named tensors."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import WeightsError
from ..wire.layout import Manifest, Spec
from . import names, shards
from .fingerprint import Fingerprint
from .lora import Lora, Value, check_peft_methods, lora_of
from .quantize import Quantizer
from .shards import is_a


@dataclass
class Item:
    """The smallest unit of work: gather ``inputs``, and ``build`` the tensors of ``specs`` from them.

    Attributes:
        value: Set if they come from one tensor, which can be computed row by row.
        starts: At which element of that tensor each begins. None unless all are flat ranges of it.
    """

    inputs: list[torch.Tensor]
    specs: tuple[Spec, ...]
    build: Callable[[list[torch.Tensor]], list[torch.Tensor]]
    value: Value | None = None
    starts: Callable[[], list[int] | None] = lambda: None


class Part:
    """The weights, or an adapter, in an order that every rank derives alike."""

    def __init__(self, items: list[Item], ties: list[tuple[str, str]]) -> None:
        self.items = sorted(items, key=lambda item: names.natural_order(item.specs[0].name))
        self.manifest = Manifest(
            tuple(spec for item in self.items for spec in item.specs), tuple(sorted(ties))
        )

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.manifest).encode()).hexdigest()

    def fingerprint(self) -> Fingerprint:
        """Of this rank's shards."""
        return Fingerprint([shards.local(tensor) for item in self.items for tensor in item.inputs])


def flatten(weights: Any) -> nn.Module | dict[str, torch.Tensor]:
    """A module as it is; anything else as a flat dict."""
    if isinstance(weights, nn.Module):
        return weights
    if isinstance(weights, str | os.PathLike):
        return _read_folder(Path(weights))
    if not isinstance(weights, Mapping):
        raise TypeError(
            "Weights are a module, a state dict, a TensorDict or a safetensors folder, "
            f"not a {type(weights).__name__}."
        )
    flat = {}
    for key, value in weights.items():
        if isinstance(value, torch.Tensor):
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= {f"{key}.{name}": tensor for name, tensor in flatten(value).items()}  # type: ignore[operator]
    return flat


def _read_folder(path: Path) -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file

    index = path / "model.safetensors.index.json"
    if index.is_file():
        files = sorted({path / name for name in json.loads(index.read_text())["weight_map"].values()})
    else:
        files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    if not files:
        raise WeightsError(f"There is no .safetensors file at {path}. Write one with save_pretrained.")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


class Source:
    """The trainer's weights for one sync.

    Args:
        weights: What :func:`flatten` returned.
        model: The trainer's model, if known. It says what the keys of a dict mean.
        config: The engines' model configuration, which serves for that otherwise.
        quantization: How the engines' checkpoint is quantized, if it is; see :class:`Quantizer`.
    """

    def __init__(
        self, weights: nn.Module | dict[str, torch.Tensor], model: Any, config: str, quantization: str = ""
    ) -> None:
        self._quantization = quantization
        if isinstance(owner := weights if isinstance(weights, nn.Module) else model, nn.Module):
            check_peft_methods(owner)
        self._tensors: dict[str, tuple[torch.Tensor, Lora | None]] = {}
        self._loras: list[Lora] = []
        self._full_modules: list[str] = []
        self._given: dict[int, torch.Tensor] = {}
        self._in_checkpoint_format: set[str] = set()
        self._model: nn.Module | None = None
        if isinstance(weights, nn.Module):
            self._read_module(weights)
        elif any("lora_" in key or ".base_layer." in key for key in weights):
            self._read_peft_dict(weights, model)
        else:
            plain = isinstance(model, nn.Module) and not any(
                is_a(m, "BaseTunerLayer") for m in model.modules()
            )
            self._read_dict(weights, names.language_model(model) if plain else names.reference_model(config))
        if not self._tensors:
            raise WeightsError("These weights hold no tensors. Pass the model that you train as model=.")

    def _read_module(self, module: nn.Module) -> None:
        self._model = names.language_model(module)
        # Without a process group nothing is sharded, and a pass over all modules is saved.
        for part in module.modules() if torch.distributed.is_initialized() else ():
            shards.reshard(part)
        self._walk(self._model, "", ())

    def _walk(self, module: Any, prefix: str, loras: tuple[Lora, ...]) -> None:
        if is_a(module, "BaseTunerLayer") and hasattr(module, "base_layer"):
            self._loras.append(lora_of(prefix[:-1], module))  # They nest, one for each adapted parameter.
            return self._walk(module.base_layer, prefix, (*loras, self._loras[-1]))
        if is_a(module, "AuxiliaryTrainingWrapper"):
            if not is_a(module, "ModulesToSaveWrapper"):
                raise WeightsError(f"{prefix[:-1]} uses trainable_token_indices, which is not supported.")
            self._full_modules.append(prefix[:-1])
            active = [] if module.disable_adapters else module.active_adapters
            copies = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
            return self._walk(copies[0] if copies else module.original_module, prefix, ())
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                adapting = [lora for lora in loras if lora.adapts(name)]
                if len(adapting) > 1:
                    raise WeightsError(
                        f"{prefix}{name} has LoRA both as a module and as a parameter. Keep one."
                    )
                self._tensors[prefix + name] = tensor, next(iter(adapting), None)
        for name, child in module._modules.items():
            if child is not None and name not in names.VALUE_HEADS:
                wraps = name in names.WRAPPERS
                self._walk(child, prefix if wraps else f"{prefix}{name}.", loras if wraps else ())

    def _read_dict(self, weights: dict[str, torch.Tensor], model: nn.Module | None) -> None:
        known = set(names.strip_prefixes(model.state_dict(), ()).values()) if model is not None else set()
        # TensorDict.from_module includes buffers that are derived, and that no checkpoint has.
        buffers = dict(model.named_buffers(remove_duplicate=False)) if model is not None else {}
        derived = set(names.strip_prefixes(buffers, ()).values()) - known
        self._model = model
        plain = names.strip_prefixes(weights, known)
        self._tensors = {name: (weights[key], None) for key, name in plain.items() if name not in derived}
        self._in_checkpoint_format = self._tensors.keys() - known

    def _read_peft_dict(self, weights: dict[str, torch.Tensor], model: Any) -> None:
        """The model gives the structure and the LoRA settings, the dict the values."""
        if isinstance(model, nn.Module):
            self._read_module(model)
        if self._model is None or not self._loras:
            raise WeightsError(
                "These weights include LoRA factors, which mean nothing without their configuration. "
                "Give the updater the PEFT model as model=."
            )
        state = self._model.state_dict(keep_vars=True)
        own = {name: state[key] for key, name in names.strip_prefixes(state, ()).items()}
        given = {name: weights[key] for key, name in names.strip_prefixes(weights, own).items()}
        if odd := sorted(
            own.keys() ^ (given.keys() - (dict(self._model.named_buffers()).keys() - own.keys()))
        ):
            raise WeightsError(
                f"{odd[0]} is in only one of these weights and the PEFT model. Pass the model's whole "
                "state_dict(), or nothing to sync the model itself."
            )
        self._given = {id(own[name]): tensor for name, tensor in given.items() if name in own}

    def signature(self) -> list[object]:
        """Equal for two sources whose parts are interchangeable: the same tensor objects, in the same roles."""
        tensors = [
            (n, id(t), _identity(t), shards.shape_of(t), t.dtype) for n, (t, _) in self._tensors.items()
        ]
        return [id(self._model), self._quantization, tensors, [lora.signature for lora in self._loras]]

    def check_values(self) -> None:
        for name, (tensor, _) in self._tensors.items():
            if tensor.is_meta:
                raise WeightsError(
                    f"{name} is on the meta device and holds no values. Pass the model you train."
                )

    @property
    def has_lora(self) -> bool:
        return any(lora.adapters for lora in self._loras)

    @property
    def adapter_problem(self) -> str | None:
        """Why the LoRA cannot travel as an adapter."""
        if self._full_modules:
            return f"{self._full_modules[0]} is in modules_to_save"
        return next((lora.problem for lora in self._loras if lora.problem), None)

    def _resolved(self, value: Value) -> Value:
        return value._replace(inputs=tuple(self._given.get(id(t), t) for t in value.inputs))

    def weights(self, merge: bool) -> Part:
        """The model's tensors, with or without LoRA merged in. A tied tensor comes once."""
        values = {
            name: self._resolved(
                lora.merged(name.rpartition(".")[2], tensor) if merge and lora else Value.of(tensor)
            )
            for name, (tensor, lora) in self._tensors.items()
        }
        specs = {name: Spec.of(name, value.dtype, value.shape) for name, value in values.items()}
        ready = self._in_checkpoint_format
        steps = names.conversions(None, [specs[name] for name in ready])
        steps = steps + names.conversions(self._model, [s for name, s in specs.items() if name not in ready])
        items, ties = [], []
        first: dict[object, str] = {}
        for step in steps:
            if step.renames_only and values[step.inputs[0]].compute is None:
                name = step.outputs[0].name
                holder = first.setdefault(_identity(values[step.inputs[0]].inputs[0]), name)
                if holder != name:
                    ties.append((name, holder))
                    continue
            items.append(self._item(step, [values[name] for name in step.inputs]))
        if self._quantization:
            quantizer = Quantizer(self._quantization)
            items = [_quantized(item, quantizer) for item in items]
        return Part(items, ties)

    def _item(self, step: names.Conversion, values: list[Value]) -> Item:
        def build(gathered: list[torch.Tensor]) -> list[torch.Tensor]:
            tensors = list(_compute(values, iter(gathered)))
            if step.renames_only:
                return tensors
            converted = names.to_checkpoint(self._model, dict(zip(step.inputs, tensors, strict=True)))
            return [converted[spec.name] for spec in step.outputs]

        inputs, (first, *more) = [tensor for value in values for tensor in value.inputs], values
        if more or (first.compute and not first.rows):
            return Item(inputs, step.outputs, build)
        starts = functools.partial(names.flat_starts, self._model, step, first.shape, first.dtype)
        return Item(inputs, step.outputs, build, first, starts)

    def adapter(self) -> Part:
        """The LoRA factors, under the names that PEFT saves them by."""
        specs = [
            Spec.of(name, tensor.dtype, shards.shape_of(tensor))
            for name, (tensor, _) in self._tensors.items()
        ]
        saved_as = {
            s.inputs[0]: s.outputs[0].name for s in names.conversions(self._model, specs) if s.renames_only
        }
        items = []
        for lora in self._loras:
            layer = saved_as.get(f"{lora.name}.weight", lora.name).removesuffix(".weight")
            for factor, value in lora.as_adapter().items():
                spec = Spec.of(f"base_model.model.{layer}.{factor}.weight", value.dtype, value.shape)
                items.append(
                    self._item(names.Conversion((spec.name,), (spec,), True), [self._resolved(value)])
                )
        return Part(items, [])


def _quantized(item: Item, quantizer: Quantizer) -> Item:
    def build(gathered: list[torch.Tensor]) -> list[torch.Tensor]:
        plain = zip(item.specs, item.build(gathered), strict=True)
        return [tensor for spec, weight in plain for tensor in quantizer.convert(spec, weight)]

    return Item(item.inputs, tuple(sent for spec in item.specs for sent in quantizer.outputs(spec)), build)


def _compute(values: list[Value], gathered: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
    for value in values:
        inputs = [next(gathered) for _ in value.inputs]
        yield value.compute(*inputs) if value.compute else inputs[0]


def _identity(tensor: torch.Tensor) -> object:
    """Equal for two names of one tensor, also after ``state_dict()`` has detached them."""
    if shards.is_sharded(tensor) or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device
