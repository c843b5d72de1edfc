"""The actor's gradient against the plain computation, row by row."""

import pytest
import torch
from helpers import SIZES, load, logprobs, perturb
from objective_parts import (
    MASK,
    TOKENS,
    Products,
    actors_gradient,
    error_of,
    make_row,
    mixed_rows,
    plain_gradient,
)
from peft import LoraConfig, get_peft_model
from tensordict import lazy_stack
from tiny_configs import tiny_config
from torchrl.objectives.llm import DAPO, CISPOLoss, GRPOLoss
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from torchrl_vllm import ReplayBufferNode, TokenActor, micro_batches
from torchrl_vllm.objectives import attention, head

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "factor": 16.0}
SHARING = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gpt2": {},
    "phi": {},  # Its head has a bias.
    "phi3": {"rope_parameters": {**LONG_ROPE, "rope_theta": 1e4, "original_max_position_embeddings": 16}},
    "qwen3_moe": {},
    "glm4_moe": {},
    "mixtral": {"sliding_window": 8},
    "gpt_oss": {"sliding_window": 8},  # Eager attention, with sinks.
    "gemma2": {"sliding_window": 8, "final_logit_softcapping": 0.5},
    "granite": {"logits_scaling": 0.25},
    "cohere": {"logit_scale": 3.0},
}
PADDED = {
    "lfm2": "type conv",
    "qwen3_next": "type linear_attention",
    "gptj": "cannot be replaced",
    "llama4_text": "place",
}


def tiny(kind="llama", **changes):
    config = tiny_config(kind)
    config.update(changes)
    torch.manual_seed(0)
    return perturb(AutoModelForCausalLM.from_config(config).eval())


def positions_of(model):
    """A list that grows by the size of each input."""
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, given, out: sizes.append(given[0].numel()))
    return sizes


def distinct(rows):
    return len({tuple(row[TOKENS][:end].tolist()) for row in rows for end in range(1, len(row[TOKENS]) + 1)})


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK", 1)


# The newest transformers can replace GPT-J's attention.
@pytest.mark.parametrize(
    "kind", [k if k == "gptj" else pytest.param(k, marks=pytest.mark.newest) for k in SHARING | PADDED]
)
def test_family(kind, caplog):
    model, rows = tiny(kind, **SHARING.get(kind, {})), mixed_rows()
    expected, actor = plain_gradient(model, rows), TokenActor(model)
    sizes = positions_of(model)
    assert error_of(actors_gradient(actor, rows), expected) < 1e-4
    if kind in PADDED:
        assert PADDED[kind] in caplog.text and "whole logits" not in caplog.text
    else:
        assert "probe.py" not in caplog.text and (kind == "phi3" or sizes == [distinct(rows)])
    assert error_of(actors_gradient(actor, rows, 25), expected) < 1e-4
    assert error_of(plain_gradient(model, rows), expected) == 0  # The model itself computes what it did.


def test_a_model_that_also_takes_images(caplog):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "idefics3", text_config={**SIZES, "model_type": "llama"}, vision_config=vision
    )
    model = AutoModelForImageTextToText.from_config(config)
    expected = plain_gradient(model, mixed_rows())
    assert error_of(actors_gradient(TokenActor(model), mixed_rows()), expected) < 1e-4
    assert "probe.py" not in caplog.text


@pytest.mark.parametrize("changes", [{"sliding_window": None}, {"sliding_window": 300}])
def test_long_rows_take_every_kind_of_block_and_none_has_keys_that_it_cannot_see(
    changes, device, monkeypatch
):
    model, rows, calls = tiny("mistral", num_hidden_layers=1, **changes).to(device), mixed_rows(40), []
    expected, actor, own = plain_gradient(model, rows), TokenActor(model), attention._own_attention

    def noting(kind, module):
        def attend(module, query, key, value, mask, **options):
            calls.append((key.shape[2], mask is None))
            return own(kind, module)(module, query, key, value, mask, **options)

        return attend

    monkeypatch.setattr(attention, "_own_attention", noting)
    assert error_of(actors_gradient(actor, rows), expected) < 1e-4
    assert max(calls)[0] <= max(len(row[TOKENS]) for row in rows) < distinct(rows) / 2
    assert {is_causal for _, is_causal in calls} == {False, not changes["sliding_window"]}


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_lora_and_checkpointing(lora, caplog):
    model = tiny("phi")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **lora)).train()
    expected = plain_gradient(model, mixed_rows())
    assert error_of(actors_gradient(TokenActor(model), mixed_rows()), expected) < 1e-4
    assert model.training and "probe.py" not in caplog.text


@pytest.mark.parametrize("is_autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_the_plain_computation(is_autocast, device, caplog):
    model, rows = tiny("gemma2", sliding_window=8).to(device), mixed_rows()
    expected = plain_gradient(model, rows)
    with torch.autocast(device, torch.bfloat16, is_autocast, cache_enabled=False):
        plain = plain_gradient(model if is_autocast else model.bfloat16(), rows)
        ours = actors_gradient(TokenActor(model), rows)
    assert 1e-4 < error_of(ours, expected) < 1.5 * error_of(plain, expected) and "probe.py" not in caplog.text


def faint_leak(_, given, output):
    return output + 1e-9 * output.cumsum(1)


def by_place(_, given, output):
    return output + 0.01 * torch.arange(output.shape[1])[:, None]


@pytest.mark.parametrize(
    ("layer", "hook", "reason"),
    [
        ("model.layers.0.mlp", faint_leak, "meet outside its attention"),
        ("model.layers.0.mlp", by_place, "differ in a forest"),
        ("", lambda _, given, out: type(out)(logits=out.logits.sin() * 9), "whole logits"),
    ],
)
def test_a_model_that_computes_otherwise_is_found_out(layer, hook, reason, caplog):
    model = tiny()
    if layer:
        model.get_submodule(layer).register_forward_hook(hook)
    else:
        model.forward = lambda own=model.forward, **inputs: hook(None, None, own(**inputs))
    expected = plain_gradient(model, mixed_rows())
    assert error_of(actors_gradient(TokenActor(model), mixed_rows()), expected) < 1e-4
    assert reason in caplog.text and caplog.text.count("This llama") == 1


def test_the_model_still_generates_and_may_get_another_attention(tied):
    model, prompt = load(tied), torch.tensor([[5, 6, 7]])
    expected, said = plain_gradient(model, mixed_rows()), model.generate(prompt, max_new_tokens=5)
    actor = TokenActor(model)
    assert model.generate(prompt, max_new_tokens=5).equal(said)
    model.set_attn_implementation("eager")
    assert error_of(actors_gradient(actor, mixed_rows()), expected) < 1e-4


def test_no_tensor_is_as_large_as_the_logits(monkeypatch):
    monkeypatch.undo()
    actor = TokenActor(tiny(vocab_size=20_000, num_hidden_layers=1))
    with Products() as products:
        actors_gradient(actor, [make_row(range(600), range(1, 600))])
    assert products.largest == 20_000 * 128  # The head's own.


@pytest.mark.parametrize("kind", [GRPOLoss, DAPO, CISPOLoss])
def test_torchrls_losses_take_rows_as_a_node_hands_them_out(tied, kind):
    model, rows = load(tied), mixed_rows()
    for row in rows:
        row["log_probs", "full"][1:] = logprobs(model, row[TOKENS].tolist(), float(row["temperature"]))
        row["query"] = "some text"
    with ReplayBufferNode(16, consume_after_n_samples=1) as node:
        node.extend(lazy_stack(rows))
        with node.take(len(rows)) as taken:
            actor = TokenActor(model)
            [(batch, share)] = micro_batches(taken, actor)
            results = [kind(actor)(own) for own in (taken, batch)]
    mean = sum(row["advantage"] * row[MASK].sum() for row in rows) / sum(row[MASK].sum() for row in rows)
    assert [result.loss_objective.item() for result in results] == pytest.approx([-mean.item()] * 2, 1e-4)
    assert share == 1 and list(batch["query"]) == ["some text"] * len(rows)


def test_padding_on_either_side_is_not_seen_and_rows_without_a_temperature_get_the_actors(tied):
    model, row = load(tied), make_row([0, 0, 5, 6, 7, 8, 0], range(7)).exclude("temperature")
    row["masks", "all_attention_mask"] = row[TOKENS] != 0
    found = TokenActor(model, 0.5).get_dist(row[None]).log_prob(row[None][TOKENS])[0]
    torch.testing.assert_close(found, torch.nn.functional.pad(logprobs(model, [5, 6, 7, 8], 0.5), (3, 1)))


def test_mistakes_are_named(tied):
    actor, row = TokenActor(load(tied)), mixed_rows()[0]
    with pytest.raises(TypeError, match="causal model of transformers, not a Linear"):
        TokenActor(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"has no .*all_assistant_mask"):
        micro_batches([row.exclude("masks")], actor)
    with pytest.raises(ValueError, match="Flatten a batch"):
        micro_batches(row[None][None], actor)
    with pytest.raises(ValueError, match="at least 1"):
        micro_batches([row], actor, 0)
    assert micro_batches([], actor) == []
