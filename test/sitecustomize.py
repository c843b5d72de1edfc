"""Python loads this in each process that the tests start. Most of those do little but import and exit."""

import atexit
import gc
import os
import re
import sys

# These are started by Ray, or in a namespace, and import much.
WORTH_A_FORK = r"ray/_private/workers/|(roles|many_hosts|two_hosts)\.py|^-m torchrl_vllm|^-c .*torchrl_vllm"

if "TORCHRL_VLLM_WARM" in os.environ and re.search(WORTH_A_FORK, " ".join(sys.orig_argv[1:3]), re.DOTALL):
    import warm

    warm.delegate()

# The garbage collector's passes over torch and vLLM take a quarter of the time of their imports.
gc.set_threshold(50_000)
atexit.register(gc.freeze)


class WithoutDeepSpeedsOp:
    """On a CPU, DeepSpeed would first compile a kernel for most of a minute, which it then never calls."""

    def find_spec(self, name, path, target=None):
        if name == "deepspeed.comm.torch":
            sys.modules["deepspeed.ops"].__compatible_ops__ = {}


class WithShortSpins:
    """vLLM's workers spin for a second after each call, which would keep two cores from all other tests."""

    def find_spec(self, name, path, target=None):
        queues = sys.modules.get("vllm.distributed.device_communicators.shm_broadcast")
        if hasattr(queues, "SpinCondition"):
            queues.SpinCondition.__init__.__defaults__ = (0.01,)


sys.meta_path[:0] = WithoutDeepSpeedsOp(), WithShortSpins()
