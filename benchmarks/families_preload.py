"""What every child of ``families.py`` needs, imported once by its fork server."""

import gc
import importlib

for module in (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.mixtral",
    "transformers.models.llama.modeling_llama",
    "torchrl_vllm.updater",
    "torchrl_vllm.worker.agent",
):
    importlib.import_module(module)

from vllm.model_executor.models import registry  # noqa: E402

# vLLM inspects each model in a process of its own, to keep CUDA out of this one. That takes ten seconds.
registry._run_in_subprocess = lambda function: function()
gc.freeze()
