"""LoRA adapters that come from memory, through the internals of vLLM's LoRA manager."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..errors import ResendError
from ..protocol.state import ADAPTER_PATH
from .compat import Worker, model_of

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.models.utils import WeightsMapper


def adapter_problem(worker: Worker, names: list[str]) -> str | None:
    """Why the engine cannot apply adapter tensors of these names; vLLM would skip them silently."""
    from vllm.lora.utils import parse_fine_tuned_lora_name

    manager = model_of(worker).lora_manager
    wrapped = {*manager.modules, *(name for parts in manager.packed_modules.values() for name in parts)}
    for name in names:
        module = parse_fine_tuned_lora_name(name, _name_mapper(worker))[0]
        if module not in wrapped and not _on_another_stage(worker, module):
            return f"it cannot apply LoRA to {module}"
    return None


def _on_another_stage(worker: Worker, module: str) -> bool:
    from vllm.model_executor.models.utils import is_pp_missing_parameter

    return is_pp_missing_parameter(f"{module}.weight", model_of(worker))


def _name_mapper(worker: Worker) -> WeightsMapper | None:
    mapper = getattr(model_of(worker), "hf_to_vllm_mapper", None)
    return mapper and mapper.get_rename_mapper()


class MemoryAdapter:
    """A copy of an adapter's tensors, in vLLM's form. Its scaling is already folded in."""

    def __init__(self, worker: Worker, tensors: dict[str, torch.Tensor]) -> None:
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.peft_helper import PEFTHelper
        from vllm.lora.utils import parse_fine_tuned_lora_name

        manager, mapper = worker.model_runner.lora_manager, _name_mapper(worker)
        rank = max(len(tensor) for name, tensor in tensors.items() if "lora_A" in name)
        helper = PEFTHelper(r=rank, lora_alpha=rank, target_modules=[])
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        self._template = template = LoRAModel.from_lora_tensors(
            1, copies, helper, device="cpu", dtype=manager.lora_config.lora_dtype, weights_mapper=mapper
        )
        self.tensors: dict[str, torch.Tensor] = {}
        for name in tensors:
            module, is_a = parse_fine_tuned_lora_name(name, mapper)
            self.tensors[name] = template.loras[module].lora_a if is_a else template.loras[module].lora_b

    def serve_from(self, worker: Worker) -> None:
        """vLLM asks for an adapter whenever a request names one that it does not hold, so eviction does no harm."""
        manager = worker.model_runner.lora_manager
        from_disk: Callable[[LoRARequest], LoRAModel] = type(manager)._load_adapter.__get__(manager)

        def load(request: LoRARequest) -> LoRAModel:
            if request.lora_path != ADAPTER_PATH:
                return from_disk(request)
            adapter = self._template.clone(request.lora_int_id)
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


class Adapters:
    """Two take turns: the next is filled while the engine generates with the other, so a pause copies nothing."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.served: MemoryAdapter | None = None
        self._spare: MemoryAdapter | None = None
        self._next: tuple[int, MemoryAdapter] | None = None

    def prepare(self, number: int, tensors: dict[str, torch.Tensor]) -> None:
        adapter, self._spare, self._next = self._spare, None, None
        if adapter is None or not adapter.refill(tensors):
            adapter = MemoryAdapter(self._worker, tensors)
        self._next = number, adapter

    def prepared(self, number: int) -> MemoryAdapter:
        if self._next is None or self._next[0] != number:
            raise ResendError("the adapter to commit is not staged")
        return self._next[1]

    def serve(self, adapter: MemoryAdapter) -> None:
        """vLLM must have dropped the last one."""
        if adapter is not self.served:
            adapter.serve_from(self._worker)
            self._spare, self.served = self.served, adapter

    def copy_of_served(self) -> MemoryAdapter | None:
        return self.served and MemoryAdapter(self._worker, self.served.tensors)
