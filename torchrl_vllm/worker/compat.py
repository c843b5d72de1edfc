"""Every internal name of vLLM's workers that we use, and all that differs between its versions."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import json
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ..net.messages import Json, encode
from ..protocol.workers import ModelInfo
from ..wire.layout import Spec

if TYPE_CHECKING:
    from vllm import LLMEngine, SamplingParams
    from vllm.logprobs import Logprob
    from vllm.model_executor.models import VllmModel
    from vllm.v1.engine.core import EngineCore

Worker = Any
"""vLLM's worker. Its class depends on the platform."""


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


def sampling_parameters(sampling: Json) -> SamplingParams:
    """From options that have been through JSON, which has no classes and only text for keys."""
    from vllm.sampling_params import (
        RepetitionDetectionParams,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )

    restore: dict[str, Callable[[Json], object]] = {
        "structured_outputs": lambda value: StructuredOutputsParams(**value),
        "repetition_detection": lambda value: RepetitionDetectionParams(**value),
        "logit_bias": lambda value: {int(token): bias for token, bias in value.items()},
    }
    restored = {key: restore[key](sampling[key]) for key in restore if sampling.get(key) is not None}
    return SamplingParams(**{**sampling, **restored, "output_kind": RequestOutputKind.FINAL_ONLY})


class SoFar(NamedTuple):
    """A request's output. ``versions`` has each state that it ran under, with the number of its first token."""

    token_ids: Sequence[int]
    logprobs: Sequence[Mapping[int, Logprob]] | None
    versions: list[tuple[str, int]]
    text: str


def output_so_far(engine: LLMEngine, request: str) -> SoFar | None:
    """vLLM's own partial outputs cost time at every step, and name no versions."""
    processor = engine.output_processor
    for internal in processor.external_req_ids.get(request, ()):
        if (state := processor.request_states.get(internal)) is not None:
            tokens, text = state.detokenizer.output_token_ids, getattr(state.detokenizer, "output_text", "")
            return SoFar(tokens, state.logprobs_processor.logprobs, state.weight_version_starts, text)
    return None


def returns_experts(engine: LLMEngine) -> bool:
    outputs = getattr(engine.vllm_config, "aux_output_config", None)
    return bool(getattr(outputs, "enable_return_routed_experts", False))


def _core_in_process(engine: LLMEngine) -> EngineCore | None:
    return getattr(engine.engine_core, "engine_core", None)


def cache_usage(engine: LLMEngine) -> float | None:
    """The share of the KV cache that running requests hold; None if the scheduler is in another process."""
    core = _core_in_process(engine)
    return None if core is None else float(core.scheduler.kv_cache_manager.usage)


def has_steps_under_way(engine: LLMEngine) -> bool:
    """Whether results of scheduled tokens are yet to be taken. A core in another process waits for them itself."""
    core = _core_in_process(engine)
    return core is not None and any(
        batch.total_num_scheduled_tokens for _, batch, _ in core.batch_queue or ()
    )


def model_of(worker: Worker) -> VllmModel:
    return worker.model_runner.get_model()


def draft_of(worker: Worker) -> VllmModel | None:
    """The model that proposes tokens under speculative decoding, if one does."""
    return worker.model_runner.get_draft_model() if worker.vllm_config.speculative_config else None


def drafts_from_own_checkpoint(worker: Worker) -> bool:
    """As an MTP head does. Another draft's loaders would take the model's layers for their own of the same names."""
    speculation = worker.vllm_config.speculative_config
    own_model = worker.vllm_config.model_config.model
    return speculation.method == "mtp" and speculation.draft_model_config.model == own_model


def as_drafts_worker(worker: Worker) -> Worker:
    """For the functions here: the same worker, with the draft as its model."""
    refresh = getattr(worker.model_runner, "on_target_weights_replaced", None)
    runner = types.SimpleNamespace(get_model=lambda: draft_of(worker), on_target_weights_replaced=refresh)
    return types.SimpleNamespace(model_runner=runner, vllm_config=worker.vllm_config, device=worker.device)


def spare_gpu_memory(worker: Worker, device: torch.device) -> int:
    """The bytes that are free even while the engine takes its largest step."""
    if device.type != "cuda":
        return 0
    return max(0, torch.cuda.mem_get_info(device)[0] - getattr(worker, "peak_activation_memory", 0))


def rank_of(worker: Worker) -> int:
    """The worker's rank in its engine, counted across data-parallel replicas."""
    parallel = worker.vllm_config.parallel_config
    return parallel.data_parallel_index * parallel.world_size + worker.rank


def current_config(worker: Worker) -> contextlib.AbstractContextManager[None]:
    from vllm.config import set_current_vllm_config

    return set_current_vllm_config(worker.vllm_config)


def is_attention(layer: nn.Module) -> bool:
    """Whether vLLM post-processes this layer last, from the weights of others."""
    from vllm.model_executor.layers.attention import is_deferred_attention_layer

    return is_deferred_attention_layer(layer)


def is_embedding(layer: nn.Module) -> bool:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    return isinstance(layer, VocabParallelEmbedding)


def ties_embeddings(worker: Worker) -> bool:
    config = worker.vllm_config.model_config
    return any(getattr(c, "tie_word_embeddings", False) for c in (config.hf_config, config.hf_text_config))


def _optional(module: str, name: str) -> Any:
    """What only some versions have; None in the others."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError:
        return None


@contextlib.contextmanager
def loading(worker: Worker) -> Iterator[None]:
    """Around ``load_weights``. Some models demand a whole checkpoint unless they know of an update."""
    reload = importlib.import_module("vllm.model_executor.model_loader.reload")
    with current_config(worker), contextlib.ExitStack() as stack:
        if hasattr(reload, "weight_update_active"):
            nothing = _Layers([])  # An update of the model itself would want every parameter.
            reload.start_reload(nothing)
            stack.callback(reload.finish_reload, nothing, worker.vllm_config.model_config, worker.device)
        yield


def borrowing_kv_cache(worker: Worker, is_empty: bool) -> contextlib.AbstractContextManager[None]:
    """From 0.35 on, vLLM gives the whole GPU to its cache, and lends it back for an update if it holds nothing."""
    lend = _optional("vllm.v1.worker.extensible_kv_cache", "kv_cache_lent_for_weight_update")
    if lend is None:
        return contextlib.nullcontext()
    return lend(
        getattr(worker.model_runner, "extensible_kv_cache", None),
        model_of(worker),
        reclaimable=is_empty or getattr(worker, "_kv_cache_reclaimable", False),
        fail_if_short=False,  # Its estimate is for new memory for every layer, and most need none.
    )


class _Layers(nn.Module):
    """For vLLM's functions that walk a model: these layers, without their children."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self._layers = layers

    def modules(self, remove_duplicate: bool = True) -> Iterator[nn.Module]:
        return iter(self._layers)


@contextlib.contextmanager
def updating(worker: Worker, attention: list[nn.Module]) -> Iterator[None]:
    """Around an update. On leaving, everything that the model derives from its weights is made again.

    The ``attention`` layers get tensors of their own, such as scales, which vLLM's reload knows how to take.
    """
    from vllm.model_executor.model_loader.reload import (
        finalize_layerwise_processing,
        initialize_layerwise_reload,
    )

    model, config, layers = model_of(worker), worker.vllm_config.model_config, _Layers(attention)
    with loading(worker):
        try:
            initialize_layerwise_reload(layers)
            yield
            finalize_layerwise_processing(layers, config)
        finally:
            for layer in attention:
                swap_back(layer)
    with current_config(worker):
        if finalize := _optional("vllm.model_executor.model_loader.weight_utils", "finalize_model_weights"):
            finalize(model)
            worker.model_runner.on_target_weights_replaced()
            return
        for layer in model.modules():
            if is_attention(layer) and layer not in attention:
                layer.process_weights_after_loading(config.dtype)
        if hasattr(model, "process_weights_after_loading"):
            model.process_weights_after_loading()


def swap_out(layer: nn.Module) -> None:
    """Put meta tensors in checkpoint format in place of a layer's own."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.utils import get_layer_params_buffers

    info, recorded = get_layerwise_info(layer), checkpoint_format(layer)
    info.kernel_tensors = parameters, buffers = get_layer_params_buffers(layer)
    info.kernel_non_persistent_buffers = set(layer._non_persistent_buffers_set)
    for name in {*parameters, *buffers, *recorded}:
        if hasattr(layer, name):
            delattr(layer, name)
    for name, tensor in recorded.items():
        if isinstance(tensor, nn.Parameter):
            layer.register_parameter(name, tensor)
        else:
            layer.register_buffer(name, tensor, persistent=name not in info.kernel_non_persistent_buffers)


def swap_in(worker: Worker, layer: nn.Module) -> None:
    """Make a loaded layer's kernel format, and copy that into the tensors that :func:`swap_out` took away."""
    from vllm.model_executor.model_loader.reload.layerwise import _layerwise_process, get_layerwise_info

    method: Any = getattr(layer, "quant_method", None)
    # The CPU's MoE kernel reads packed weights, and vLLM packs them only while a layer has no kernel yet.
    kernel = getattr(method, "moe_kernel", None) if worker.device.type == "cpu" else None
    if kernel is not None:
        method.moe_kernel = None
    try:
        _layerwise_process(layer, get_layerwise_info(layer))
    finally:
        if kernel is not None:
            method.moe_kernel = method.moe_kernel or kernel


def swap_back(layer: nn.Module) -> None:
    """Give a layer its own tensors again, unless it has them."""
    from vllm.model_executor.model_loader.reload.layerwise import _place_kernel_tensors, get_layerwise_info

    info = get_layerwise_info(layer)
    if info.kernel_tensors is not None:
        _place_kernel_tensors(layer, info)
    info.reset()


def opaque_weights(layer: nn.Module) -> object | None:
    """What holds a layer's packed weights, where that is no tensor. Repacking replaces it."""
    packed = vars(layer).get("cpu_linear")
    return None if packed is nn.functional.linear else packed


def quantizing_group(worker: Worker) -> dist.ProcessGroup | None:
    """The workers that all-reduce when they quantize a layer, as a group on the CPU."""
    from vllm.distributed import get_ep_group, get_tp_group

    config = worker.vllm_config.model_config
    if not config.quantization:
        return None
    group = get_ep_group() if config.is_moe else get_tp_group()
    return group.cpu_group if group.world_size > 1 else None


def unsupported(worker: Worker) -> list[str]:
    """Settings under which an engine would be silently wrong after a sync."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1

    problems = []
    if worker.vllm_config.parallel_config.enable_eplb:
        problems.append(
            "balances its experts' load, and vLLM's loaders would put each expert where it was at the start. "
            "Start it without enable_eplb"
        )
    connector = get_kv_transfer_group() if has_kv_transfer_group() else None
    for each in getattr(connector, "sub_connectors", [connector]) if connector else ():
        kind = type(each)
        # NIXL hands a request's blocks to another engine, and keeps none.
        if kind.reset_cache is KVConnectorBase_V1.reset_cache and not kind.__name__.startswith("Nixl"):
            problems.append(
                f"has the KV connector {kind.__name__}, which cannot drop what it has cached under older "
                "weights. Start it without that connector"
            )
    return problems


def samples_wrongly(worker: Worker) -> str | None:
    """The CPU's rejection sampler divides the logits by memory that it never wrote the temperature to."""
    speculation = worker.vllm_config.speculative_config
    if speculation is None or worker.device.type != "cpu":
        return None
    return (
        f"vLLM's CPU build samples from a wrong distribution under speculative decoding ({speculation.method}). "
        "Start the engine without speculative_config (--speculative-config)."
    )


def prepare(worker: Worker) -> None:
    """Step around four faults of vLLM's CPU build that would end the engine."""
    if worker.device.type != "cpu":
        return
    runner = worker.model_runner
    if worker.vllm_config.parallel_config.pipeline_parallel_size > 1 and runner.intermediate_tensors is None:
        # A later pipeline stage gets this buffer in the warm-up, which eager mode skips.
        runner.intermediate_tensors = model_of(worker).make_empty_intermediate_tensors(
            runner.max_num_tokens, worker.vllm_config.model_config.dtype, worker.device
        )
    if hasattr(runner, "discard_request_mask"):
        runner.sample_tokens = functools.partial(_sparing_seeds, runner, runner.sample_tokens)
    for layer in model_of(worker).modules():
        if type(layer).__name__ == "LogitsProcessorWithLoRA":
            # It raises on prompt log-probabilities, even when no adapter has anything to add to the head.
            wrapper = layer.punica_wrapper
            add = wrapper.add_lora_logits
            wrapper.add_lora_logits = lambda y, x, a, b, *rest, add=add: (
                add(y, x, a, b, *rest) if b.any() else y
            )
        kernel = getattr(getattr(layer, "scheme", None), "kernel", None)
        if kernel and _refuses_input(kernel, worker.vllm_config.model_config.dtype):
            kernel.apply_weights = functools.partial(_through_bfloat16, kernel.apply_weights)


def _sparing_seeds(runner: Worker, sample: Callable[..., object], *arguments: object) -> object:
    """vLLM also samples after each chunk of a prompt, and then rewinds its generator, which the CPU's cannot do."""
    generators = runner.input_batch.generators
    aside = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
    try:
        return sample(*arguments)
    finally:
        generators.update(aside)


def _refuses_input(kernel: object, dtype: torch.dtype) -> bool:
    """With AMX, vLLM picks an int8 kernel by the weight's dtype alone, and that kernel takes no float32."""
    chosen = getattr(kernel, "linear_method", None)
    return dtype == torch.float32 and getattr(chosen, "__name__", None) == "_apply_weights_sgl"


def _through_bfloat16(
    apply: Callable[..., torch.Tensor], layer: nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return apply(layer, x.bfloat16(), bias).float()


def loads_in_place(worker: Worker, layer: nn.Module) -> bool:
    """Whether a layer's parameters are still as its loaders made them, so that they can fill them again.

    That spares the new memory and the second copy of a reload. Only vLLM's plain layers qualify: another
    kind may have reordered its values without changing their shape.
    """
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS

    def form(tensor: torch.Tensor) -> object:
        return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, hasattr(tensor, "weight_loader")

    plain = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod, type(None))
    if (
        worker.vllm_config.model_config.quantization
        or type(getattr(layer, "quant_method", None)) not in plain
    ):
        return False
    recorded, _ = get_layerwise_info(layer).restore_metadata
    # vLLM records no bias, since its own reload leaves that where it is.
    live = {name: form(t) for name, t in layer.named_parameters(recurse=False) if name not in SKIP_TENSORS}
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
            if isinstance(tensor.weight_loader, functools.partial):  # vLLM's reload reads each loader's name.
                vars(tensor.weight_loader).setdefault("__name__", "weight_loader")
            tensor.weight_loader = _get_original_loader(tensor)
        tensors[name] = tensor
    return tensors


def checkpoint_weights(worker: Worker) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in the files that the engine started from, if it did start from files."""
    from vllm.model_executor.model_loader import get_model_loader

    config = worker.vllm_config
    loader = get_model_loader(config.load_config)
    if hasattr(loader, "get_all_weights"):
        yield from loader.get_all_weights(config.model_config, model_of(worker))


def describe_quantization(worker: Worker) -> str:
    """For a quantized checkpoint: its configuration, and what it stores for each quantized layer, as JSON."""
    config = worker.vllm_config.model_config
    found = [getattr(c, "quantization_config", None) for c in (config.hf_config, config.hf_text_config)]
    if not any(found):
        return ""
    specs = [Spec.of(name, tensor.dtype, tensor.shape) for name, tensor in checkpoint_weights(worker)]
    marks = ("weight_scale", "weight_scale_inv", "qweight")
    layers = {spec.name.rpartition(".")[0] for spec in specs if spec.name.endswith(marks)}
    tensors = [encode(spec) for spec in sorted(specs) if spec.name.rpartition(".")[0] in layers]
    return json.dumps({"config": next(filter(None, found)), "tensors": tensors}, sort_keys=True, default=str)


def describe_model(worker: Worker, checkpoint_quantization: str) -> ModelInfo:
    config = worker.vllm_config.model_config
    lora = worker.vllm_config.lora_config
    return ModelInfo(
        config=config.hf_config.to_json_string(use_diff=False),
        dtype=str(config.dtype),
        quantization=config.quantization,
        checkpoint_quantization=checkpoint_quantization,
        sleeps=config.enable_sleep_mode,
        max_length=config.max_model_len,
        max_lora_rank=lora.max_lora_rank if lora else 0,
    )


def drop_adapters(worker: Worker) -> None:
    if worker.vllm_config.lora_config is not None:
        runner = worker.model_runner
        getattr(runner, "reset_lora_state", runner.lora_manager.remove_all_adapters)()  # The first is 0.32's.
