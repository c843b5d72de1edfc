"""Builds an overlay in which the newest vLLM's Python runs on the CPU build's kernels. Only tests use it.

usage: newest.py UNPACKED_WHEEL OVERLAY
"""

import compileall
import importlib.util
import shutil
import sys
from pathlib import Path

# Each must apply: a release that has changed these lines needs another look.
EDITS = [
    # Without Triton, x86 gets the plain PyTorch runner that Arm uses.
    ("platforms/cpu.py", "if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:", "if False:"),
    (
        "platforms/cpu.py",
        "not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86",
        "not HAS_TRITON",
    ),
    # As on a GPU, where a step is scheduled before the last one has ended.
    ("platforms/cpu.py", "scheduler_config.async_scheduling = False", "pass"),
    # As on a GPU, an engine takes logits processors, with which the tests script its replies.
    ("config/vllm.py", 'unsupported.append("custom logits processors")', "pass"),
    (
        "v1/worker/cpu/sampler.py",
        "            bad_words_state,\n",
        "            bad_words_state,\n"
        "            *(__import__('pkgutil').resolve_name(name)(vllm_config, lp_req_state)\n"
        "              for name in vllm_config.model_config.logits_processors or ()),\n",
    ),
    # So that TORCH_COMPILE_DISABLE spares the compiler.
    ("v1/worker/cpu/logprob.py", "fullgraph=True", "fullgraph=False"),
    ("v1/worker/cpu/sampler.py", "fullgraph=True", "fullgraph=False"),
]

wheel, overlay = map(Path, sys.argv[1:])
package = shutil.copytree(wheel / "vllm", overlay / "vllm", ignore=shutil.ignore_patterns("*.so", "vllm-rs"))
for kernel in Path(importlib.util.find_spec("vllm").origin).parent.glob("*.so"):
    (package / kernel.name).symlink_to(kernel)
for name, old, new in EDITS:
    text = (package / name).read_text()
    if old not in text:
        sys.exit(f"{name} no longer has: {old}")
    (package / name).write_text(text.replace(old, new))
with open(package / "_cpu_ops.py", "a") as file:
    file.write(Path(__file__).with_name("newest_ops.py").read_text())
# vLLM picks its platform by the version's suffix.
[release] = [
    path.name.removesuffix(".dist-info").partition("-")[2] for path in wheel.glob("vllm-*.dist-info")
]
(info := overlay / f"vllm-{release}+cpu.dist-info").mkdir()
(info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {release}+cpu\n")
compileall.compile_dir(overlay, quiet=2, workers=0)
