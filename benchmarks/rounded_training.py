"""``torchrl-vllm train`` with the weights that a GPU computes with, at the speed of float32.

After each step the model holds its weights rounded to bfloat16, and so do the engines that get them. The optimizer
goes on from the exact ones, as it does under autocast.
"""

import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchrl_vllm.cli import main

exact = {}


@torch.no_grad()
def restore(optimizer, *_):
    for parameter, values in exact.items():
        parameter.copy_(values)


@torch.no_grad()
def round_off(optimizer, *_):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            exact[parameter] = parameter.clone()
            parameter.copy_(parameter.bfloat16())


if __name__ == "__main__":
    register_optimizer_step_pre_hook(restore)
    register_optimizer_step_post_hook(round_off)
    sys.exit(main())
