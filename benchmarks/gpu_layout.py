"""Has a CPU engine keep its weights as a GPU's does: in their parameters, where the CPU build would pack them away.

Nearly all layers then load in place. An engine is such if it has ``faults.Hooks``, and ``VARIABLE`` in its environment.
"""

import torch

VARIABLE = "TORCHRL_VLLM_GPU_LAYOUT"


def install():
    """Before the model loads."""
    from vllm.model_executor.layers import utils, vocab_parallel_embedding

    pack = utils.dispatch_cpu_unquantized_gemm

    def leave_in_place(layer, remove_weight):
        if layer.weight.ndim == 2:
            layer.cpu_linear = torch.nn.functional.linear
        else:
            pack(layer, remove_weight)

    for module in (utils, vocab_parallel_embedding):
        module.dispatch_cpu_unquantized_gemm = leave_in_place
