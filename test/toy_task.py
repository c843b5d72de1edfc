"""A task that a tiny random model learns in a few steps: write letters."""

import json


def letters(completion):
    return sum(c.isascii() and c.isalpha() and c != "t" for c in completion) / 6


def settings(model, folder):
    """The recipe's keys for this task, with its prompts written to ``folder``."""
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": f"say {i}"}) + "\n" for i in range(10))
    )
    return {
        "model": model,
        "prompts": str(folder / "prompts.jsonl"),
        "reward": "toy_task:letters",
        "optimizer.lr": 3e-3,
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 12,
        "rollout.max_new_tokens": 6,
        "rollout.temperature": 0.9,
        "engine.options.kv_cache_memory_bytes": 16 << 20,
        "engine.options.dtype": "float32",
    }
