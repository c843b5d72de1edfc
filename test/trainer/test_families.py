"""No table of architectures: each family goes through transformers' names and vLLM's loaders."""

import copy

import pytest
import torch
from helpers import SIZES, gap, load, perturb, save_tiny, tokenizer
from peft import LoraConfig, get_peft_model

from torchrl_vllm import SyncError
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.trainer.source import Source

MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
# Llama and Qwen2 run at TP=1 and TP=2 all through the other tests.
FAMILIES = {
    "gpt2": (1, {}),
    "phi3": (2, {}),
    "qwen3_moe": (1, {"head_dim": 32, "num_experts": 4, **MOE}),
    # Its loader writes the experts with a bare copy_.
    "gpt_oss": (
        1,
        {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    ),
    "mixtral": (2, {"num_local_experts": 4, **MOE}),
    # Its router's bias is a persistent buffer.
    "glm4_moe": (1, {"n_routed_experts": 4, "first_k_dense_replace": 1, "head_dim": 32, **MOE}),
}
ON_A_GPU = ("gpt2", "phi3")  # One's loader transposes what is uploaded for it, and the other's splits it.
STREAMING = {"transport": "gloo", "bucket_bytes": 100_000}


def check_syncs(engine, model):
    for options in ({}, STREAMING):
        with Updater(engine, model, **options) as updater:
            for weights in (model, model.state_dict()):
                perturb(model)
                for name, buffer in model.named_buffers():
                    if name in model.state_dict():
                        buffer.normal_()
                assert gap(engine, model) > 1e-2
                updater.push_weights(weights)
                assert gap(engine, model) < 1e-4
            for alone in [p for name, p in model.named_parameters() if "mlp" in name and p.ndim > 1][-5:]:
                alone.data.mul_(1.5)
                updater.push_weights()
                assert gap(engine, model) < 1e-4


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=pytest.mark.newest if f == "qwen3_moe" else pytest.mark.slow) for f in FAMILIES],
)
def test_family(start_engines, tmp_path, family):
    size, changes = FAMILIES[family]
    path = save_tiny(tmp_path, family, **changes)
    model = load(path, attn_implementation="eager")
    options = {}
    if family in ON_A_GPU and not torch.cuda.is_available():
        options["worker_extension_cls"] = "simulated_gpu.worker.Extension"
    with start_engines((path, size, options)) as [engine]:
        check_syncs(engine, model)
        lora = {
            "gpt2": {
                "target_modules": ["c_attn", "c_fc"],
                "fan_in_fan_out": True,
            },  # Its layers are transposed.
            "qwen3_moe": {"target_modules": "all-linear"},
            "gpt_oss": {
                "target_modules": [],
                "target_parameters": ["mlp.experts.gate_up_proj", "mlp.router.weight"],
            },
        }.get(family)
        if lora:
            model = get_peft_model(model, LoraConfig(**lora, init_lora_weights=False)).eval()
            assert gap(engine, model) > 1e-2
            with Updater(engine, model) as updater:
                updater.push_weights()
            assert gap(engine, model) < 1e-4


@pytest.mark.slow
def test_a_vision_language_model(start_engines, tmp_path):
    import transformers as hf

    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Idefics3Config(
        vision_config={"image_size": 32, "patch_size": 8, **vision},
        text_config={"model_type": "llama", **SIZES, "pad_token_id": 0},
        image_token_id=299,
        pad_token_id=0,
    )
    hf.Idefics3ForConditionalGeneration(config).save_pretrained(tmp_path)
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 32})
    hf.Idefics3Processor(images, copy.deepcopy(tokenizer()), image_seq_len=4).save_pretrained(tmp_path)
    model = hf.Idefics3ForConditionalGeneration.from_pretrained(tmp_path)
    with start_engines((str(tmp_path), 1, {"skip_mm_profiling": True})) as [engine]:
        check_syncs(engine, model)
        with Updater(engine, model) as updater:
            updater.push_weights()
            assert any("vision_model" in name for name in updater._fleet.sessions[0].workers[0].plan.uses)


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "qwen3_moe"])
def test_names_and_values_are_those_that_transformers_saves(tmp_path, family):
    """Families whose names in memory differ from their checkpoints', and which the CPU engine cannot all run."""
    import transformers as hf
    from safetensors.torch import load_file

    if family == "qwen3_moe":
        model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**SIZES, **MOE, num_experts=12))
    else:
        vision = {
            "hidden_size": 48,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "depth": 1,
            "embed_dim": 32,
        }
        config = hf.AutoConfig.for_model(family, text_config=dict(SIZES), vision_config=vision)
        model = hf.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path)
    saved, items = (
        load_file(tmp_path / "model.safetensors"),
        Source(model, None, "").weights(merge=True).items,
    )
    ours = {s.name: t for item in items for s, t in zip(item.specs, item.build(item.inputs), strict=True)}
    assert ours.keys() == saved.keys() != model.state_dict().keys()
    assert all(ours[name].equal(saved[name]) for name in saved)


@pytest.mark.slow
def test_a_float32_trainer_feeds_a_bfloat16_engine(start_engines, tmp_path):
    """The engine keeps the router's bias in float32, so that alone must travel unrounded."""
    path = save_tiny(tmp_path, "glm4_moe", **FAMILIES["glm4_moe"][1])
    model = perturb(load(path))
    with start_engines((path, 1, {"dtype": "bfloat16"})) as [engine], Updater(engine, model) as updater:
        with pytest.raises(SyncError, match="differs"):
            updater.verify(perturb(model, 0.05))
        updater.push_weights()
        assert updater.verify()[engine] < 0.05
        wide = {s.name for s in updater._contract.layout.specs if s.dtype == torch.float32}
        assert "model.layers.1.mlp.gate.e_score_correction_bias" in wide
        assert "model.embed_tokens.weight" not in wide


@pytest.mark.gpu(1)
def test_an_engine_that_quantized_on_load_quantizes_each_update(start_engines, tied):
    model = load(tied)
    with start_engines((tied, 1, {"quantization": "fp8", "dtype": "bfloat16"})) as [engine]:
        with Updater(engine, model) as updater:
            updater.push_weights(perturb(model, 0.05))
        assert gap(engine, model) < gap(engine, load(tied)) / 3
