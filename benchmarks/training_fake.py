"""A rank's peak memory for Qwen3-8B's shapes on four 80 GB GPUs: fake tensors, a fake group, and torch's tracker.

The model is sharded, and its settings are chosen, by the code of ``train``. Beside the peak stands its estimate.
"""

import tempfile
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from torchrl_vllm.objectives import actor, attention, head, probe
from torchrl_vllm.recipes import loading, memory
from torchrl_vllm.recipes.config import make_config

SHAPES = {"vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
SHAPES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}
RANKS, PROMPT, CPU = 4, 500, torch.device("cpu")


def peak(config, rows):
    """Of two passes and the optimizer's step. Fake tensors have no values for the probe, nor for TorchRL's loss."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    abilities = probe.Abilities(head.Finish(SHAPES["vocab_size"]), True)
    places = [np.arange(PROMPT - 1, len(row) - 1) for row in rows]
    count = sum(map(len, places))
    with (
        mock.patch.object(dist.device_mesh, "init_device_mesh", lambda *_: mesh),
        mock.patch.object(actor, "probe", lambda *_: abilities),
        mock.patch.object(head, "_CPU_CHUNK", head._GPU_CHUNK),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(config.model), dtype=torch.float32
            )
        if config.trainer.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        loading.shard_with_fsdp2(model.train(), CPU, True)
        attention.install(model.config)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        # Untracked, since DTensor learns an operation's shapes at its first call, on fake tensors of the whole size.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        own = actor.TokenActor(model)
        with FSDPMemTracker(model, optimizer) as tracker:
            for _ in range(2):  # The second has the first's gradients beside it.
                with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                    log_probs, _ = own._run(rows, places, torch.ones(count))(
                        torch.ones(count, dtype=torch.long)
                    )
                log_probs.sum().backward()
                tracker.reset_mod_stats()
            optimizer.step()
    return max(snapshot["Total"] for snapshot in tracker.get_tracker_snapshot("peak").values())


def main():
    from transformers import AutoConfig

    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    random, lines = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model("qwen3", **SHAPES).save_pretrained(folder)
        for length in (8000, 2000):
            config = make_config({"model": folder})
            needs = memory.needs_of(config, "fsdp2", RANKS, "cuda", True)
            choice = memory.choose(
                config, needs, memory.Room(80e9, 72e9), memory.Lengths(length, length, PROMPT), RANKS
            )
            tokens, prompt = choice.micro_batch_tokens, random.integers(1000, size=PROMPT)
            replies = random.integers(1000, size=((tokens - PROMPT) // (length - PROMPT), length - PROMPT))
            found = peak(choice.applied_to(config), [np.concatenate([prompt, reply]) for reply in replies])
            used = PROMPT + replies.size
            lines.append(
                f"| {length} | {used} | {choice.gradient_checkpointing} | {found / 1e9:.1f} "
                f"| {needs.peak(used, length, PROMPT, choice.gradient_checkpointing) / 1e9:.1f} |"
            )
    print("\n| rows | tokens in a pass | checkpointing | peak GB | estimate |\n|" + "---|" * 5)
    print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
