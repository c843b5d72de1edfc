"""Is the actor's gradient right for every causal architecture that both transformers and vLLM know?

Each gets a tiny random model, with windows that are shorter than its rows, and is held to the row-by-row gradient.

usage: training_families.py [MODEL_TYPE ...]
"""

import collections
import sys
from pathlib import Path

import torch
from families import model_types
from tiny_configs import tiny_config
from transformers import AutoModelForCausalLM

from torchrl_vllm import TokenActor

sys.path.append(str(Path(__file__).parent.parent / "test"))
from helpers import perturb
from objective_parts import actors_gradient, error_of, mixed_rows, plain_gradient

TOLERANCE = 1e-3
ROWS = mixed_rows(4)  # Their forest has more nodes than the models have positions.


def outcome(kind):
    torch.manual_seed(0)
    try:
        config = tiny_config(kind)
        for name in ("sliding_window", "attention_chunk_size"):
            if getattr(config, name, None):
                setattr(config, name, 8)
        model = perturb(AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval())
        expected = plain_gradient(model, ROWS)
    except Exception:
        return "transformers cannot run the tiny model", 0
    actor = TokenActor(model)
    error = error_of(actors_gradient(actor, ROWS), expected)
    if not error < TOLERANCE:
        return "WRONG", error
    layout = "shared prefixes" if actor.abilities.takes_forests else "padded rows"
    return (
        f"right, with {layout} and {'a chunked head' if actor.abilities.finish else 'whole logits'}",
        error,
    )


if __name__ == "__main__":
    kinds = collections.defaultdict(list)
    for kind in sys.argv[1:] or model_types():
        result, error = outcome(kind)
        kinds[result].append(kind)
        print(f"{kind}: {result} ({error:.0e})", flush=True)
    for result, own in kinds.items():
        print(f"| {result} | {len(own)} | {', '.join(f'`{kind}`' for kind in own)} |")
    sys.exit("WRONG" in kinds)
