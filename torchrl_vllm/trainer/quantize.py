"""Quantizes the trainer's weights as the engines' checkpoint is quantized, by rounding to the nearest value."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch

from ..errors import WeightsError, require
from ..net.messages import decode
from ..wire.layout import Spec

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
_SCALES = ("weight_scale", "weight_scale_inv")  # Two names for the same factor.
_COMPUTED = {"weight", "weight_packed", "weight_shape", "weight_zero_point", *_SCALES}


def _refuse(reason: str) -> WeightsError:
    return WeightsError(
        f"The engine is quantized with {reason}. Start it from an FP8, int8 or int4 checkpoint with dynamic "
        "activation scales, or from an unquantized one with quantization=. No engine was changed."
    )


class Quantizer:
    """The checkpoint itself says which layers are quantized, and what it stores for each.

    Args:
        description: JSON with its ``quantization_config`` as ``config``, and the specs of those layers' ``tensors``.
    """

    def __init__(self, description: str) -> None:
        described = json.loads(description)
        self._config: dict[str, Any] = described["config"]
        self._stored: dict[str, dict[str, Spec]] = {}
        for spec in decode(described["tensors"], list[Spec]):
            layer, _, key = spec.name.rpartition(".")
            if key != "bias":
                self._stored.setdefault(layer, {})[key] = spec

    def outputs(self, spec: Spec) -> tuple[Spec, ...]:
        """What is sent for a tensor. One that is quantized already goes as it is."""
        layer, _, key = spec.name.rpartition(".")
        if key != "weight" or layer not in self._stored or spec.dtype.itemsize == 1:
            return (spec,)
        stored = self._stored[layer]
        self._scheme(layer)
        if calibrated := sorted(stored.keys() - _COMPUTED):
            raise _refuse(f"{self._method}, and {layer}.{calibrated[0]} can only come from calibration data")
        if "weight" in stored and stored["weight"].shape != spec.shape:
            raise WeightsError(
                f"The engine expects {spec.name} of shape {stored['weight'].shape} but the trainer has {spec.shape}."
            )
        return tuple(stored[key] for key in sorted(stored))

    def convert(self, spec: Spec, weight: torch.Tensor) -> list[torch.Tensor]:
        """The tensors of :meth:`outputs`."""
        if (outputs := self.outputs(spec)) == (spec,):
            return [weight]
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = self._scheme(spec.name.rpartition(".")[0])
        weight = weight.float()
        scale, zero_point = calculate_qparams(*_ranges(weight, scheme.weights), scheme.weights)
        if self._config.get("scale_fmt") == "ue8m0":
            scale = scale.log2().ceil().exp2()
        # Rounded first, so that the values fit the scale that the engine will have.
        kept = next(output.dtype for output in outputs if output.name.endswith(_SCALES))
        scale = scale.clamp(min=torch.finfo(kept).tiny).to(kept).float()
        given = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
        made = BaseCompressor.get_value_from_registry(scheme.format).compress(given, scheme)
        made["weight_scale_inv"] = scale
        return [made[o.name.rpartition(".")[2]].to(o.dtype).reshape(o.shape) for o in outputs]

    @property
    def _method(self) -> str:
        return self._config.get("quant_method", "an unnamed method")

    @functools.cached_property
    def _schemes(self) -> list[QuantizationScheme]:
        require("compressed_tensors", "quantized")
        from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

        if self._method == "fp8":
            block = self._config.get("weight_block_size")
            weights = {"num_bits": 8, "type": "float", "strategy": "block" if block else "tensor"}
            weights["block_structure"] = block
            return [QuantizationScheme(targets=["Linear"], weights=weights, format="float-quantized")]
        if self._method != "compressed-tensors":
            raise _refuse(f"{self._method}, which the compressed-tensors library does not write")
        groups = self._config["config_groups"]
        parsed = QuantizationConfig(config_groups=groups, format=self._config["format"])
        return [
            s.model_copy(update={"format": s.format or parsed.format}) for s in parsed.config_groups.values()
        ]

    def _scheme(self, layer: str) -> QuantizationScheme:
        """A scheme that names the layer outranks one for its class."""
        schemes = [scheme for scheme in self._schemes if scheme.weights is not None]
        kind = "Embedding" if "embed" in layer.rpartition(".")[2] else "Linear"
        found = [s for s in schemes if _names(s.targets, layer)] or [s for s in schemes if kind in s.targets]
        if not found:
            raise _refuse(f"{self._method}, and none of its schemes is for {layer}")
        scheme = found[0]
        if scheme.format not in _FORMATS or self._config.get("transform_config"):
            raise _refuse(f"{self._method} as {scheme.format}, or with transforms, which we cannot produce")
        if scheme.weights.strategy not in ("tensor", "channel", "group", "block"):
            raise _refuse(f"{self._method} by {scheme.weights.strategy}, which we cannot produce")
        return scheme


def _names(targets: Collection[str], layer: str) -> bool:
    return any(re.match(t[3:], layer) if t.startswith("re:") else t == layer for t in targets)


def _ranges(weight: torch.Tensor, arguments: QuantizationArgs) -> tuple[torch.Tensor, torch.Tensor]:
    """The least and greatest value of each tile that shares a scale."""
    rows, columns = weight.shape
    if arguments.strategy == "tensor":
        return weight.amin(), weight.amax()
    height, width = arguments.block_structure or (
        1,
        arguments.group_size if arguments.strategy == "group" else columns,
    )
    if rows % height or columns % width:
        weight = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return tiles.amin((1, 3)), tiles.amax((1, 3))
