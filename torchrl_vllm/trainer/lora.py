"""PEFT's LoRA layers, merged on the side or taken as an adapter. The trainer's tensors are only read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from ..errors import WeightsError
from .shards import is_a, shape_of

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer


class Value(NamedTuple):
    """A tensor as a function of the trainer's own.

    Attributes:
        compute: Makes it of the whole inputs. None if it is the first input itself.
        rows: Makes a slice of its rows, of those rows of the first input and the other inputs whole.
    """

    inputs: tuple[torch.Tensor, ...]
    dtype: torch.dtype
    compute: Callable[..., torch.Tensor] | None = None
    rows: Callable[..., torch.Tensor] | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Value:
        return cls((tensor,), tensor.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.inputs[0])


def check_peft_methods(model: nn.Module) -> None:
    """Some methods change no layer, such as a prefix that lives beside the model."""
    for module in model.modules():
        configs = vars(module).get("peft_config") or vars(module).get("_peft_config")
        if not isinstance(configs, dict):
            continue
        active = getattr(module, "active_adapter", None) if is_a(module, "PeftModel") else None
        for name, config in configs.items():
            method = getattr(config.peft_type, "value", config.peft_type)
            if method != "LORA" and (not isinstance(active, str) or name == active):
                advice = (
                    "vLLM has no place for its virtual tokens"
                    if config.is_prompt_learning
                    else "If PEFT can merge it, pass merge_and_unload() of a copy of the model"
                )
                where = next((n for n, m in module.named_modules() if is_a(m, "BaseTunerLayer")), "The model")
                raise WeightsError(f"{where} uses PEFT's {method}, and only LoRA can be synced. {advice}.")


def lora_of(name: str, layer: nn.Module) -> Lora:
    return ParameterLora(name, layer) if is_a(layer, "ParamWrapper") else Lora(name, layer)


class Lora:
    """One adapted layer, with the adapters that its forward pass would apply now."""

    def __init__(self, name: str, layer: LoraLayer) -> None:
        self.name, self._layer = name, layer
        base = layer.get_base_layer()
        self._key: str = getattr(layer, "parameter_name", "weight")
        known = is_a(layer, "ParamWrapper") or is_a(base, "Linear", "Conv1D", "Embedding")
        if not is_a(layer, "LoraLayer") or not known:
            raise WeightsError(
                f"{name} is a PEFT {type(layer).__name__}; only LoRA on linear, embedding and expert layers can be "
                "synced. Pass merge_and_unload() of a copy of the model."
            )
        weight = getattr(base, self._key)
        if not weight.is_floating_point() or hasattr(weight, "quant_state"):
            raise WeightsError(f"{name} is quantized in the trainer, which is not supported.")
        self._embedding = is_a(base, "Embedding")
        present = layer.lora_embedding_A if self._embedding else layer.lora_A
        # PEFT's forward pass applies no adapter to a layer that has one merged in.
        applied = () if layer.disable_adapters or layer.merged else layer.active_adapters
        self.adapters = [adapter for adapter in applied if adapter in present]
        for adapter in self.adapters:
            if adapter in layer.lora_variant and not layer.use_dora[adapter]:
                variant = type(layer.lora_variant[adapter]).__name__
                raise WeightsError(f"{name} uses {variant}, which can be neither merged nor served by vLLM.")
            if len(self.adapters) > 1 and layer.use_dora[adapter]:
                raise WeightsError(f"{name} combines DoRA with another active adapter. Activate one.")

    def adapts(self, key: str) -> bool:
        return key in ("weight", "bias")

    def _factors(self, adapter: str) -> tuple[torch.Tensor, torch.Tensor]:
        if self._embedding:
            return self._layer.lora_embedding_A[adapter], self._layer.lora_embedding_B[adapter]
        return self._layer.lora_A[adapter].weight, self._layer.lora_B[adapter].weight

    @property
    def signature(self) -> list[object]:
        return [
            (a, self._layer.scaling[a], *((id(f), f.dtype, shape_of(f)) for f in self._factors(a)))
            for a in self.adapters
        ]

    def merged(self, key: str, tensor: torch.Tensor) -> Value:
        """The base layer's ``weight`` or ``bias`` with the adapters added, in float32."""
        layer = self._layer
        biased = [adapter for adapter in self.adapters if layer.lora_bias[adapter]]
        scales = [layer.scaling[adapter] for adapter in (biased if key == "bias" else self.adapters)]
        if key == "bias" and biased:
            return Value(
                (tensor, *(layer.lora_B[adapter].bias for adapter in biased)),
                torch.float32,
                lambda bias, *rest: (
                    bias.float() + sum(s * b.float() for s, b in zip(scales, rest, strict=True))
                ),
            )
        if key != "weight" or not self.adapters:
            return Value.of(tensor)
        if biased and layer.get_base_layer().bias is None:
            raise WeightsError(f"{self.name} has lora_bias, but the engine's layer has no bias to add it to.")
        inputs = [tensor, *(factor for adapter in self.adapters for factor in self._factors(adapter))]
        dora = layer.use_dora[self.adapters[0]]
        if dora:
            inputs.append(layer.lora_magnitude_vector[self.adapters[0]].weight)
        transposed = self._embedding or layer.fan_in_fan_out

        def rows(which: slice, base: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
            weight = base.to(torch.float32, copy=True)
            for scale, a, b in zip(scales, rest[::2], rest[1::2], strict=False):
                left, right = (a.T, b.T) if transposed else (b, a)
                weight.addmm_(left[which].float(), right.float(), alpha=scale)
            return weight

        def compute(base: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
            weight = rows(slice(None), base, *rest)
            if dora:
                outputs = weight.T if transposed else weight
                outputs *= (rest[-1].float().view(-1) / outputs.norm(dim=1)).unsqueeze(1)
            return weight

        return Value(tuple(inputs), torch.float32, compute, None if dora else rows)

    @property
    def problem(self) -> str | None:
        """Why vLLM cannot apply this as an adapter."""
        if not self.adapters:
            return None
        reasons = {
            "several active adapters": len(self.adapters) > 1,
            "an embedding adapter": self._embedding or self.name.endswith("lm_head"),
            "DoRA": self._layer.use_dora[self.adapters[0]],
            "lora_bias": self._layer.lora_bias[self.adapters[0]],
        }
        return next((f"{self.name} has {reason}" for reason, holds in reasons.items() if holds), None)

    def as_adapter(self) -> dict[str, Value]:
        """The factors, with the scaling folded into B: that covers rsLoRA and both patterns."""
        if not self.adapters:
            return {}
        a, b = self._factors(self.adapters[0])
        scale = self._layer.scaling[self.adapters[0]]
        return {"lora_A": Value.of(a), "lora_B": Value((b,), torch.float32, lambda b: b.float().mul(scale))}


class ParameterLora(Lora):
    """LoRA on a bare parameter: a router's matrix, or the packed matrices of all of a layer's experts."""

    def adapts(self, key: str) -> bool:
        return key == self._key

    def merged(self, key: str, tensor: torch.Tensor) -> Value:
        if not self.adapters:
            return Value.of(tensor)
        scales = [self._layer.scaling[adapter] for adapter in self.adapters]
        transposed = len(shape_of(tensor)) == 3 and getattr(
            self._layer.get_base_layer(), "is_transposed", False
        )

        count = math.prod(shape_of(tensor)[:-2])

        def rows(which: slice, base: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
            weight = base.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            matrices = weight.view(-1, *weight.shape[-2:])
            for scale, a, b in zip(scales, factors[::2], factors[1::2], strict=True):
                # PEFT lays A out expert by expert, and B with the experts innermost.
                down = a.unflatten(0, (count, -1))
                up = b.unflatten(1, (-1, count)).permute(2, 0, 1)
                up, down = (up[which], down[which]) if weight.ndim == 3 else (up[:, which], down)
                left, right = (down.mT, up.mT) if transposed else (up, down)
                matrices.baddbmm_(left.float(), right.float(), alpha=scale)
            return weight

        inputs = (tensor, *(factor for adapter in self.adapters for factor in self._factors(adapter)))
        return Value(inputs, torch.float32, functools.partial(rows, slice(None)), rows)

    @property
    def problem(self) -> str | None:
        return f"{self.name} has LoRA on the parameter {self._key}" if self.adapters else None
