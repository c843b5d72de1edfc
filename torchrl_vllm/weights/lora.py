"""PEFT's LoRA layers, merged on the side or taken as an adapter. The trainer's tensors are only read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..errors import WeightsError
from .shards import is_a, shape_of


class Value(NamedTuple):
    """A tensor as a function of the trainer's own, each of which is gathered first."""

    inputs: tuple[torch.Tensor, ...]
    dtype: torch.dtype
    compute: Callable[..., torch.Tensor] | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Value:
        return cls((tensor,), tensor.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.inputs[0])


class Lora:
    """One adapted layer, with the adapters that its forward pass would apply now."""

    def __init__(self, name: str, layer: Any) -> None:
        self.name, self._layer = name, layer
        base = layer.get_base_layer()
        if not is_a(layer, "LoraLayer") or not is_a(base, "Linear", "Conv1D", "Embedding"):
            raise WeightsError(
                f"{name} is a PEFT {type(layer).__name__}; only LoRA on linear and embedding layers can be "
                "synced. Pass merge_and_unload() of a copy of the model."
            )
        weight = base.weight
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

    def _factors(self, adapter: str) -> tuple[torch.Tensor, torch.Tensor]:
        if self._embedding:
            return self._layer.lora_embedding_A[adapter], self._layer.lora_embedding_B[adapter]
        return self._layer.lora_A[adapter].weight, self._layer.lora_B[adapter].weight

    @property
    def signature(self) -> list[Any]:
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

        def compute(base: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
            weight = base.to(torch.float32, copy=True)
            rows = weight.T if transposed else weight
            for index, scale in enumerate(scales):
                rows.addmm_(rest[2 * index + 1].float(), rest[2 * index].float(), alpha=scale)
            if dora:
                rows *= (rest[-1].float().view(-1) / rows.norm(dim=1)).unsqueeze(1)
            return weight

        return Value(tuple(inputs), torch.float32, compute)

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
