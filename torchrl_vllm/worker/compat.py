"""Every internal name of vLLM's workers that we use, and all that differs between its versions."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


def worker_base() -> type:
    from vllm.v1.worker.worker_base import WorkerBase

    return WorkerBase


def announce_shared_files(note: Callable[[str], None]) -> None:
    """Have ``note`` told of each file that the CPU's collectives make. Python tracks vLLM's other ones."""
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed

    create = inspect.unwrap(_CPUSHMDistributed._init_cpu_shm)

    @functools.wraps(create)
    def note_and_create(self: Any) -> int:
        note(f"/dev/shm/{self.group_name}_{self.communicator.rank}")
        return create(self)

    _CPUSHMDistributed._init_cpu_shm = note_and_create


def version() -> str:
    import vllm

    return vllm.__version__


def sampling_fields() -> list[str]:
    from vllm import SamplingParams

    return list(SamplingParams.__struct_fields__)


def sampling_parameters(sampling: dict[str, Any]) -> Any:
    """From options that have been through JSON, which has no classes and only text for keys."""
    from vllm.sampling_params import (
        RepetitionDetectionParams,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )

    restore: dict[str, Callable[[Any], Any]] = {
        "structured_outputs": lambda value: StructuredOutputsParams(**value),
        "repetition_detection": lambda value: RepetitionDetectionParams(**value),
        "logit_bias": lambda value: {int(token): bias for token, bias in value.items()},
    }
    restored = {key: restore[key](sampling[key]) for key in restore if sampling.get(key) is not None}
    return SamplingParams(**{**sampling, **restored, "output_kind": RequestOutputKind.FINAL_ONLY})


def model_of(worker: Any) -> Any:
    return worker.model_runner.get_model()


def rank_of(worker: Any) -> int:
    """The worker's rank in its engine, counted across data-parallel replicas."""
    parallel = worker.vllm_config.parallel_config
    return parallel.data_parallel_index * parallel.world_size + worker.rank


def current_config(worker: Any) -> contextlib.AbstractContextManager[Any]:
    from vllm.config import set_current_vllm_config

    return set_current_vllm_config(worker.vllm_config)


def is_attention(layer: nn.Module) -> bool:
    """Whether vLLM post-processes this layer last, from the weights of others."""
    from vllm.model_executor.layers.attention import is_deferred_attention_layer

    return is_deferred_attention_layer(layer)


def is_embedding(layer: nn.Module) -> bool:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    return isinstance(layer, VocabParallelEmbedding)


def ties_embeddings(worker: Any) -> bool:
    config = worker.vllm_config.model_config
    return any(getattr(c, "tie_word_embeddings", False) for c in (config.hf_config, config.hf_text_config))


@contextlib.contextmanager
def reloading(worker: Any, layers: nn.Module) -> Iterator[None]:
    """Put ``layers`` back into checkpoint format for loading, and into kernel format afterwards.

    The results are copied into the old parameters' memory, so CUDA graphs stay valid. After an exception
    the layers hold rubbish, but have their parameters back and can be reloaded.
    """
    from vllm.model_executor.model_loader.reload.layerwise import (
        _place_kernel_tensors,
        finalize_layerwise_reload,
        get_layerwise_info,
        initialize_layerwise_reload,
    )

    with current_config(worker), _repacking_experts(worker, layers):
        try:
            initialize_layerwise_reload(layers)
            yield
            finalize_layerwise_reload(layers, worker.vllm_config.model_config)
        except BaseException:
            for layer in layers.modules():
                info = get_layerwise_info(layer)
                if info.kernel_tensors is not None:
                    _place_kernel_tensors(layer, info)
                info.reset()
            raise


@contextlib.contextmanager
def _repacking_experts(worker: Any, layers: nn.Module) -> Iterator[None]:
    """The CPU's MoE kernel reads packed weights, and vLLM packs them only while a layer has no kernel yet."""
    methods: list[Any] = [getattr(layer, "quant_method", None) for layer in layers.modules()]
    kernels = [(m, m.moe_kernel) for m in methods if worker.device.type == "cpu" and hasattr(m, "moe_kernel")]
    for method, _ in kernels:
        method.moe_kernel = None
    try:
        yield
    finally:
        for method, kernel in kernels:
            method.moe_kernel = method.moe_kernel or kernel


def prepare(worker: Any) -> None:
    """Step around two faults of vLLM's CPU build that would end the engine."""
    if worker.device.type != "cpu":
        return
    runner = worker.model_runner
    if worker.vllm_config.parallel_config.pipeline_parallel_size > 1 and runner.intermediate_tensors is None:
        # A later pipeline stage gets this buffer in the warm-up, which eager mode skips.
        runner.intermediate_tensors = model_of(worker).make_empty_intermediate_tensors(
            runner.max_num_tokens, worker.vllm_config.model_config.dtype, worker.device
        )
    for layer in model_of(worker).modules():
        if type(layer).__name__ == "LogitsProcessorWithLoRA":
            # It raises on prompt log-probabilities, even when no adapter has anything to add to the head.
            wrapper = layer.punica_wrapper
            add = wrapper.add_lora_logits
            wrapper.add_lora_logits = lambda y, x, a, b, *rest, add=add: (
                add(y, x, a, b, *rest) if b.any() else y
            )


def loads_in_place(worker: Any, layer: nn.Module) -> bool:
    """Whether a layer's parameters are still as its loaders made them, so that they can fill them again.

    That spares the new memory and the second copy of a reload. Only vLLM's plain layers qualify: another
    kind may have reordered its values without changing their shape.
    """
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    def form(tensor: torch.Tensor) -> Any:
        return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, hasattr(tensor, "weight_loader")

    plain = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod, type(None))
    if (
        worker.vllm_config.model_config.quantization
        or type(getattr(layer, "quant_method", None)) not in plain
    ):
        return False
    recorded, _ = get_layerwise_info(layer).restore_metadata
    live = {name: form(tensor) for name, tensor in layer.named_parameters(recurse=False)}
    return not is_attention(layer) and live == {name: form(tensor) for name, tensor in recorded.items()}


def repack(layer: Any) -> None:
    """Rebuild what a layer derives from its weight for its kernel."""
    if hasattr(layer, "quant_method"):
        layer.quant_method.process_weights_after_loading(layer)


def checkpoint_format(layer: nn.Module) -> dict[str, torch.Tensor]:
    """Meta tensors for a layer's parameters and buffers as its loaders expect them, before any repacking."""
    from vllm.model_executor.model_loader.reload.layerwise import _get_original_loader, get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
    from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

    parameters, buffers = get_layerwise_info(layer).restore_metadata
    live = {**layer._parameters, **layer._buffers}
    kept = {name: tensor for name, tensor in live.items() if name in SKIP_TENSORS and tensor is not None}
    tensors = {}
    for name, recorded in {**parameters, **buffers, **kept}.items():
        tensor: Any = torch.empty_strided(
            recorded.shape, recorded.stride(), dtype=recorded.dtype, device="meta"
        )
        tensor.__class__, tensor.__dict__ = recorded.__class__, recorded.__dict__.copy()
        restore_layer_refs(tensor, layer)
        if hasattr(tensor, "weight_loader"):
            tensor.weight_loader = _get_original_loader(tensor)
        tensors[name] = tensor
    return tensors


def checkpoint_weights(worker: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in the files that the engine started from, if it did start from files."""
    from vllm.model_executor.model_loader import get_model_loader

    config = worker.vllm_config
    loader = get_model_loader(config.load_config)
    if hasattr(loader, "get_all_weights"):
        yield from loader.get_all_weights(config.model_config, model_of(worker))


def describe_model(worker: Any) -> dict[str, Any]:
    config = worker.vllm_config.model_config
    lora = worker.vllm_config.lora_config
    return {
        "config": config.hf_config.to_json_string(use_diff=False),
        "dtype": str(config.dtype),
        "quantization": config.quantization,
        "max_length": config.max_model_len,
        "max_lora_rank": lora.max_lora_rank if lora else 0,
    }


def adapter_problem(worker: Any, names: list[str]) -> str | None:
    """Why the engine cannot apply adapter tensors of these names; vLLM would skip them silently."""
    from vllm.lora.utils import parse_fine_tuned_lora_name

    manager = worker.model_runner.lora_manager._adapter_manager
    wrapped = {*manager.modules, *(name for parts in manager.packed_modules.values() for name in parts)}
    for name in names:
        module = parse_fine_tuned_lora_name(name, _name_mapper(worker))[0]
        if module not in wrapped and not _on_another_stage(worker, module):
            return f"it cannot apply LoRA to {module}"
    return None


def _on_another_stage(worker: Any, module: str) -> bool:
    from vllm.model_executor.models.utils import is_pp_missing_parameter

    return is_pp_missing_parameter(f"{module}.weight", model_of(worker))


def _name_mapper(worker: Any) -> Any:
    mapper = getattr(model_of(worker), "hf_to_vllm_mapper", None)
    return mapper and mapper.get_rename_mapper()


class MemoryAdapter:
    """Answers every request for the adapter at ``path`` from memory. Its scaling is already folded in.

    vLLM asks for an adapter whenever a request names one that it does not hold, so eviction does no harm.
    """

    def __init__(self, worker: Any, path: str, tensors: dict[str, torch.Tensor]) -> None:
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.peft_helper import PEFTHelper
        from vllm.lora.utils import parse_fine_tuned_lora_name

        manager, mapper = worker.model_runner.lora_manager, _name_mapper(worker)
        rank = max(len(tensor) for name, tensor in tensors.items() if "lora_A" in name)
        helper = PEFTHelper(r=rank, lora_alpha=rank, target_modules=[])
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        template = LoRAModel.from_lora_tensors(
            1, copies, helper, device="cpu", dtype=manager.lora_config.lora_dtype, weights_mapper=mapper
        )
        self.tensors: dict[str, torch.Tensor] = {}
        for name in tensors:
            module, is_a = parse_fine_tuned_lora_name(name, mapper)
            self.tensors[name] = template.loras[module].lora_a if is_a else template.loras[module].lora_b
        from_disk: Callable[[Any], Any] = type(manager)._load_adapter.__get__(manager)

        def load(request: Any) -> Any:
            if request.lora_path != path:
                return from_disk(request)
            adapter = template.clone(request.lora_int_id)
            adapter.loras = {name: copy.copy(weights) for name, weights in adapter.loras.items()}
            return adapter

        manager._load_adapter = load

    def refill(self, tensors: dict[str, torch.Tensor]) -> bool:
        """Take new values. False, with nothing changed, if they are of another shape."""
        if tensors.keys() != self.tensors.keys() or any(
            t.shape != self.tensors[n].shape for n, t in tensors.items()
        ):
            return False
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor)
        return True


def drop_adapters(worker: Any) -> None:
    if worker.vllm_config.lora_config is not None:
        runner = worker.model_runner
        getattr(runner, "reset_lora_state", runner.lora_manager.remove_all_adapters)()  # The first is 0.32's.
