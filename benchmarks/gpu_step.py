"""A step of ``train`` on a GPU, beside the plain computation on the same rows, and beside its estimate of memory.

The model is random, with the shape of Qwen3-0.6B. Eight replies share a prompt. It needs no TRL; ``training.py`` does.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from wire import seconds

from torchrl_vllm.recipes import memory
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.learner import Learner
from torchrl_vllm.recipes.losses import weighed

sys.path.append(str(Path(__file__).parent.parent / "test"))
from helpers import VOCAB, save_tiny
from objective_parts import LOG_PROBS, MASK, TOKENS, make_row

QWEN3_06B = {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_06B |= {
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
}
ROWS, PLAIN_ROWS = 8, 2


def plain_step(learner, rows):
    """GRPO's loss from whole logits, two rows at a time. Gives the gradient's norm."""
    for first in range(0, ROWS, PLAIN_ROWS):
        batch = torch.stack(rows[first : first + PLAIN_ROWS]).to("cuda")
        tokens, trained = batch[TOKENS], batch[MASK][:, 1:]
        with torch.autocast("cuda", torch.bfloat16):
            logits = learner.model(input_ids=tokens, use_cache=False).logits[:, :-1]
        own = logits.float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
        ratio, advantage = (own - batch[LOG_PROBS][:, 1:]).exp(), batch["advantage"][:, 0]
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        (-((gain * trained).sum(1) / trained.sum(1)).sum() / ROWS).backward()
    return learner._update()


def measured(step):
    norms = []
    torch.cuda.reset_peak_memory_stats()
    return seconds(lambda: norms.append(step())), max(1, torch.cuda.max_memory_allocated()), norms[0]


def main():
    is_real = "simulated" not in torch.cuda.get_device_name()
    sizes, half = (QWEN3_06B, 1000) if is_real else ({"head_dim": 32, "num_hidden_layers": 1}, 8)
    prompt, *replies = torch.randint(3, VOCAB, (1 + ROWS, half), generator=torch.manual_seed(0)).tolist()
    rows = [make_row(prompt + reply, range(half, 2 * half), 1.0) for reply in replies]
    with tempfile.TemporaryDirectory() as folder:
        keys = {"optimizer.lr": 0, "rollout.prompts_per_step": 1, "rollout.samples_per_prompt": ROWS}
        config = make_config({"model": save_tiny(folder, "qwen3", tie_word_embeddings=True, **sizes), **keys})
        room = memory.room_on_gpu(torch.device("cuda", 0))
        needs, lengths = (
            memory.needs_of(config, None, 1, "cuda", True),
            memory.Lengths(2 * half, 2 * half, half),
        )
        fit = memory.fit(config, needs, room.free, lengths, 1)
        learner = Learner(fit.choice.applied_to(config), torch.device("cuda", 0))
    own_seconds, own_peak, own_norm = measured(
        lambda: learner.step([weighed(config, [[row] for row in rows])], 1, 0)["grad_norm"]
    )
    plain_seconds, plain_peak, plain_norm = measured(lambda: plain_step(learner, rows))
    assert abs(own_norm / plain_norm - 1) < 0.05, (own_norm, plain_norm)
    figures = {
        "seconds": own_seconds,
        "seconds_over_plain": own_seconds / plain_seconds,
        "peak_over_plain": own_peak / plain_peak,
        "peak_over_estimate": own_peak / fit.most,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
