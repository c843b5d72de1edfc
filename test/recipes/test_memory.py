"""The estimate against what autograd really keeps, and the settings that follow from it."""

import pytest
import torch
from helpers import save_tiny
from objective_parts import make_row
from transformers import AutoConfig

from torchrl_vllm import ConfigError, TokenActor
from torchrl_vllm.recipes import memory
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.loading import load_model

QWEN3_8B = {"vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen3", {"intermediate_size": 384, "head_dim": 32}),
        ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64}),
    ],
)
def test_the_estimate_of_activations_is_near_what_is_kept(tmp_path, kind, sizes):
    config, kept = make_config({"model": save_tiny(tmp_path, kind, **sizes)}), {}
    actor = TokenActor(load_model(config, None, torch.device("cpu")))

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        actor.get_dist(make_row(range(256), [9])[None])
    weights = {p.untyped_storage().data_ptr() for p in actor.parameters()}
    needs = memory.needs_of(config, None, 1, "cpu", False)
    real = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    assert 0.9 < 256 * needs.layers * needs.layer / real < 1.4
    assert needs.state == 4 * sum(p.nbytes for p in actor.parameters())


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    """For Qwen3-8B on GPUs of 80 GB."""
    folder = tmp_path_factory.mktemp("8b")
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(folder)

    def choose(ranks, certain, longest=None, keys=None):
        config = make_config({"model": str(folder), **(keys or {})})
        sharding = config.trainer.sharding.replace("auto", "fsdp2") if ranks > 1 else None
        needs = memory.needs_of(config, sharding, ranks, "cuda", True)
        lengths = memory.Lengths(certain, longest or certain, longest or 50)
        return memory.choose(config, needs, memory.Room(80e9, 72e9), lengths, ranks)

    return choose


@pytest.mark.newest
def test_checkpointing_comes_on_only_where_smaller_passes_do_not_help(choose, caplog):
    assert choose(4, 8000) == (8192, True)
    assert choose(4, 5000, 5000) == (20_000, True)
    assert choose(4, 2000) == (2048, False)
    assert choose(4, 100) == (8192, False)
    assert choose(4, 2000, keys={"optimizer.micro_batch_tokens": 9000}) == (9000, True)
    assert choose(4, 100, keys={"trainer.gradient_checkpointing": True}) == (8192, True)
    assert choose(1, 8000, keys={"lora.rank": 16}).gradient_checkpointing and not caplog.text


@pytest.mark.parametrize(
    ("ranks", "length", "keys", "advice"),
    [
        (1, 100, {}, "take 131 GB; for less, set lora.rank, or start several ranks with torchrun"),
        (8, 100, {"trainer.sharding": "ddp"}, "set trainer.sharding to fsdp2"),
        (4, 8000, {"trainer.gradient_checkpointing": False}, "set trainer.gradient_checkpointing to auto"),
        (4, 99_000, {}, "rows of 99000 tokens.* lower rollout.max_new_tokens"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_keys_to_change(choose, ranks, length, keys, advice):
    with pytest.raises(ConfigError, match=advice):
        choose(ranks, length, keys=keys)


def test_an_agent_whose_rows_only_may_be_too_long_gets_a_warning(choose, caplog):
    assert choose(4, 500, 131_072, {"agent": "a.py:f"}) == (2048, True)
    assert "may run out of memory" in caplog.text and "lower engine.options.max_model_len" in caplog.text
