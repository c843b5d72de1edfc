"""Builds the trainer's model. Under FSDP2 and ZeRO-3, a rank reads only its own shard of each tensor."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ..errors import loading_model, require
from ..patching import replaced
from ..trainer import names
from ..wire.layout import Spec
from .keys import Config, LoraKeys

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger("torchrl_vllm")


class _StoredTensor(NamedTuple):
    """A tensor of the checkpoint, and where it begins in the flattened tensor of the model."""

    file: str
    spec: Spec
    start: int


def uses_bfloat16(config: Config, device: torch.device) -> bool:
    precision = config.trainer.precision
    return precision == "bfloat16" or (precision == "auto" and device.type == "cuda")


def outline(config: Config) -> PreTrainedModel:
    """The model as it will be trained, without any weights."""
    with loading_model(config.model):
        model = _hollow(config.model, torch.device("meta"))
    with torch.device("meta"):
        return with_lora(model, config.lora)


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def load_model(config: Config, sharding: str | None, device: torch.device, reference: bool = False) -> Any:
    """In float32, and sharded for FSDP2 or ZeRO-3. A ``reference`` is frozen, and has no LoRA."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(config.seed)
    with loading_model(config.model):
        pieces = _find_pieces(config.model) if sharding in ("fsdp2", "zero3") else None
        if pieces is None:
            model = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
        else:
            model = _hollow(config.model, _partitioned() if sharding == "zero3" else _on_meta())
    if reference:
        model.requires_grad_(False)
    elif config.trainer.gradient_checkpointing is True:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.train()  # Layers checkpoint only in this mode.
    _switch_off_noise(model)
    if pieces is not None and sharding == "zero3":
        _fill(model, pieces)
    model = model if reference else with_lora(model, config.lora)
    if sharding == "fsdp2":
        shard_with_fsdp2(model, device, uses_bfloat16(config, device))
        if pieces is not None:
            buffers = [(module, dict(module._buffers)) for module in model.modules()]
            model.to_empty(device=device)
            for module, own in buffers:
                module._buffers.update(own)
            _fill(model, pieces)
    return model if sharding == "zero3" else model.to(device)


def with_lora(model: nn.Module, lora: LoraKeys) -> Any:
    if not lora.rank:
        return model
    require("peft", "peft")
    from peft import LoraConfig, get_peft_model

    targets = "all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules
    return get_peft_model(model, LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets))


def _switch_off_noise(model: nn.Module) -> None:
    """Dropout and router jitter would make the trainer disagree with the engines. Most are plain numbers."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                if isinstance(value, float) and re.search("drop|jitter", name):
                    setattr(holder, name, 0.0)


def shard_with_fsdp2(model: PreTrainedModel, device: torch.device, bfloat16: bool) -> None:
    """In ``bfloat16``, weights are gathered and used so. Gradients are summed over the ranks in float32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if bfloat16 else None, torch.float32)
    # Such as a router's bias, whose rounding would choose other experts than the engines do.
    patterns = (model._keep_in_fp32_modules_strict or ()) if bfloat16 else ()
    exact = {
        parameter
        for name, parameter in model.named_parameters()
        if not parameter.requires_grad and any(re.search(pattern, name) for pattern in patterns)
    }
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=exact)


@contextlib.contextmanager
def _on_meta() -> Iterator[None]:
    """For parameters only: buffers such as the rotary frequencies are computed, and are in no checkpoint."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


@contextlib.contextmanager
def _partitioned() -> Iterator[None]:
    require("deepspeed", "deepspeed")
    import deepspeed

    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    building = deepspeed.zero.Init(config_dict_or_path=settings, dtype=torch.float32)
    building.dtype = torch.float32  # On a device without float16, it overlooks the argument.
    # It would send every tensor whole to every rank, although none has its values yet.
    with replaced(deepspeed.comm, "broadcast", lambda *_, **__: None), building:
        yield


def _hollow(name: str, building: contextlib.AbstractContextManager[object]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
    from transformers.initialization import no_init_weights

    settings = AutoConfig.from_pretrained(name)
    with building, no_init_weights():
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    model.tie_weights()
    with contextlib.suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model.eval()


def _find_pieces(name: str) -> dict[str, list[_StoredTensor]] | None:
    """What each of the model's tensors is made of. None unless each is stored as ranges in safetensors."""
    from safetensors import safe_open
    from transformers.utils import cached_file

    index = cached_file(name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    listed = (
        set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    )
    stored: dict[str, tuple[str, tuple[int, ...]]] = {}
    for file in filter(
        None, (cached_file(name, n, _raise_exceptions_for_missing_entries=False) for n in listed)
    ):
        with safe_open(file, "pt") as tensors:
            stored |= {key: (file, tuple(tensors.get_slice(key).get_shape())) for key in tensors.keys()}  # noqa: SIM118
    model = _hollow(name, _on_meta())
    state, pieces = model.state_dict(keep_vars=True), {}
    for step in names.conversions(model, [Spec.of(key, t.dtype, t.shape) for key, t in state.items()]):
        tensor = state[step.inputs[0]]
        starts = (
            names.flat_starts(model, step, tuple(tensor.shape), tensor.dtype)
            if len(step.inputs) == 1
            else None
        )
        keys = [
            s.name if s.name in stored else s.name.removeprefix(f"{model.base_model_prefix}.")
            for s in step.outputs
        ]
        if starts and all(
            stored.get(k, ("", None))[1] == tuple(s.shape) for k, s in zip(keys, step.outputs, strict=True)
        ):
            parts = zip(keys, step.outputs, starts, strict=True)
            pieces[id(tensor)] = [
                _StoredTensor(stored[key][0], spec._replace(name=key), start) for key, spec, start in parts
            ]
    lacking = [key for key, tensor in state.items() if id(tensor) not in pieces]
    if lacking or getattr(model.config, "quantization_config", None):
        logger.warning(
            "Each rank loads all of %s first: its files do not hold plain safetensors of each weight.", name
        )
        return None
    return {key: pieces[id(tensor)] for key, tensor in state.items()}


@torch.no_grad()
def _fill(model: nn.Module, pieces: dict[str, list[_StoredTensor]]) -> None:
    from safetensors import safe_open

    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        own, first = _own_range(tensor)
        if ".lora_" in name:  # As PEFT starts them, and alike on every rank.
            whole = torch.zeros(tensor.shape)
            if ".lora_A." in name:
                nn.init.kaiming_uniform_(whole, math.sqrt(5))
            elif ".lora_embedding_B." in name:
                whole.normal_()
            own.copy_(whole.view(-1)[first : first + len(own)])
        for file, spec, start in pieces.get(
            name.removeprefix("base_model.model.").replace(".base_layer", ""), ()
        ):
            low, high = max(first, start), min(first + len(own), start + math.prod(spec.shape))
            if low < high:
                with safe_open(file, "pt") as tensors:  # Mapped: only the pages that are copied are read.
                    own[low - first : high - first] = tensors.get_tensor(spec.name).view(-1)[
                        low - start : high - start
                    ]


def _own_range(tensor: Any) -> tuple[torch.Tensor, int]:
    """This rank's part of a flattened tensor, and where that begins."""
    if hasattr(tensor, "ds_tensor"):
        return tensor.ds_tensor.zero_(), dist.get_rank() * len(tensor.ds_tensor)
    if hasattr(tensor, "to_local"):
        rows = -(-len(tensor) // dist.get_world_size())
        return tensor.to_local().view(-1), dist.get_rank() * rows * math.prod(tensor.shape[1:])
    return tensor.view(-1), 0
