"""A tiny model, and a task that it learns in a few steps, for the tutorials."""

import json
import string
from pathlib import Path


def save_model(folder):
    """A two-layer Llama with random weights and one token for each character."""
    import torch
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    pieces = ["<end>", "<unknown>", *string.ascii_lowercase, *string.digits, *" \n:?"]
    core = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="<unknown>")
    )
    core.decoder = decoders.Fuse()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    special = {"eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unknown>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(pieces), max_position_embeddings=256, eos_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def digits(completion):
    """The reward: the share of six characters that are digits."""
    return sum(character.isdigit() for character in completion) / 6


def save_config(folder):
    """The model, a prompts file and a configuration for ``torchrl-vllm train``. Returns the last one's path."""
    folder = Path(folder)
    (folder / "prompts.csv").write_text("prompt\n" + "".join(f"code {c}?\n" for c in string.ascii_lowercase))
    config = {
        "model": save_model(folder / "tiny"),
        "prompts": str(folder / "prompts.csv"),
        "reward": f"{Path(__file__).resolve()}:digits",
        "steps": 16,
        "optimizer": {"lr": 0.002},
        "rollout": {"prompts_per_step": 3, "samples_per_prompt": 8, "max_new_tokens": 6},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return str(folder / "config.yaml")


def read_metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
