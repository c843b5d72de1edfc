"""A real engine that says what it is told to, and a tokenizer of bytes that suits every template that TRL ships."""

import functools
import importlib.util
import re
from pathlib import Path

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONTEXT = 16_384
OPTIONS = {
    "max_model_len": CONTEXT,
    "logits_processors": ["scripted_logits:Script"],
    "kv_cache_memory_bytes": 64 << 20,
}
# Models have these as ordinary added tokens, which decoding keeps.
ORDINARY = ["think", "tool_call", "tool_response", "arg_key", "arg_value", "function_calls"]
SPECIAL = (
    r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?s>|<(?:start|end)_of_\w+>|</assistant>"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    found = {tag for path in FOLDER.glob("*.jinja") for tag in re.findall(SPECIAL, path.read_text())}
    core.add_special_tokens(sorted(found | {"<s>", "</s>", "<|endoftext|>"}))
    core.add_tokens([f"<{slash}{name}>" for name in ORDINARY for slash in ("", "/")])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def save_model(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": tokenizer().bos_token_id, "eos_token_id": tokenizer().eos_token_id}
    config = LlamaConfig(vocab_size=len(tokenizer()), max_position_embeddings=CONTEXT, **sizes, **ends)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def ids(text):
    return tokenizer().encode(text, add_special_tokens=False)


def saying(reply, **after):
    """Sampling options. Once a prompt has one of the words in ``after``, the last such gives the reply."""
    return {"extra_args": {"script": [[ids(cue), ids(text)] for cue, text in {"": reply, **after}.items()]}}
