"""Engines that started from a quantized checkpoint get the trainer's weights in that checkpoint's scheme."""

import copy
import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from helpers import PROBES, gap, load, own_llm, perturb, save_tiny
from safetensors.torch import save_file

from torchrl_vllm import SyncError, WeightsError, audit
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.net.messages import encode
from torchrl_vllm.parameter_server import Archive
from torchrl_vllm.trainer.quantize import Quantizer
from torchrl_vllm.trainer.source import Source
from torchrl_vllm.wire.layout import Spec

INT8, FP8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
BY_TOKEN = {"strategy": "token", "dynamic": True}
# The format, how weights and activations are quantized, and the largest error over the largest weight.
SCHEMES = {
    "int8 by channel": ("int-quantized", {**INT8, "strategy": "channel"}, {**INT8, **BY_TOKEN}, 1 / 120),
    "int8 by tensor": ("int-quantized", {**INT8, "strategy": "tensor"}, {**INT8, **BY_TOKEN}, 1 / 120),
    "fp8 by channel": ("float-quantized", {**FP8, "strategy": "channel"}, {**FP8, **BY_TOKEN}, 1 / 16),
    "fp8 by block": (
        "float-quantized",
        {**FP8, "strategy": "block", "block_structure": [128, 128]},
        None,
        1 / 16,
    ),
    "int4 by group": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 64}, None, 1 / 14),
    "int4 with zero points": (
        "pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False},
        None,
        1 / 14,
    ),
}
# vLLM's own name for FP8 by block, with other names for the scales.
NATIVE = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# Without VNNI, vLLM's int8 kernel is up to 0.22 from transformers even on weights that it read from disk.
COARSE_KERNEL = not (torch.cuda.is_available() or torch.cpu._is_vnni_supported())
TOLERANCE = 0.25 if COARSE_KERNEL else 0.08


def config_of(name):
    if name == "native":
        return NATIVE
    kind, weights, activations, _ = SCHEMES[name]
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": kind,
        "ignore": ["lm_head"],
        "config_groups": {"0": group},
    }


def stored_for(name, layer, shape):
    """What a checkpoint in this scheme has for a layer."""
    kind, weights, *_ = SCHEMES["fp8 by block" if name == "native" else name]
    rows, columns = shape
    scales = {"tensor": (1,), "channel": (rows, 1), "group": (rows, columns // 64)}
    scale = scales.get(weights["strategy"], (-(-rows // 128), -(-columns // 128)))
    stored = {"weight_scale_inv" if name == "native" else "weight_scale": (torch.float32, scale)}
    if kind == "pack-quantized":
        stored |= {"weight_packed": (torch.int32, (rows, columns // 8)), "weight_shape": (torch.int64, (2,))}
    else:
        stored["weight"] = torch.int8 if kind == "int-quantized" else torch.float8_e4m3fn, shape
    if not weights.get("symmetric", True):
        stored["weight_zero_point"] = torch.int32, (rows // 8, columns // 64)
    return [Spec.of(f"{layer}.{key}", *form) for key, form in stored.items()]


def describe(name, specs):
    return json.dumps({"config": config_of(name), "tensors": [encode(spec) for spec in specs]})


def dequantize(name, stored):
    """By the library's own code."""
    kind, weights, *_ = SCHEMES["fp8 by block" if name == "native" else name]
    stored = {key.removesuffix("_inv"): tensor for key, tensor in stored.items()}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return BaseCompressor.get_value_from_registry(kind).decompress(stored, scheme)["weight"].float()


@pytest.mark.parametrize("name", [*SCHEMES, "native"])
def test_the_library_reads_back_what_we_quantize(name):
    weight = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    weight[:128, :128] *= 30
    weight[128:, 256:] = 0
    spec = Spec.of("a.weight", weight.dtype, weight.shape)
    quantizer = Quantizer(describe(name, expected := stored_for(name, "a", weight.shape)))
    outputs, tensors = quantizer.outputs(spec), quantizer.convert(spec, weight)
    assert (
        sorted(outputs)
        == sorted(expected)
        == [Spec.of(s.name, t.dtype, t.shape) for s, t in zip(outputs, tensors, strict=True)]
    )
    error = (dequantize(name, {s.name[2:]: t for s, t in zip(outputs, tensors, strict=True)}) - weight).abs()
    bound = SCHEMES.get(name, SCHEMES["fp8 by block"])[3]
    assert 0 < error.max() <= bound * weight.abs().max()
    assert "tensor" in name or error[128:].max() <= bound * weight[128:].abs().max()


@pytest.mark.parametrize(
    ("config", "extra", "reason"),
    [
        (NATIVE, "input_scale", "a.input_scale can only come from calibration"),
        ({"quant_method": "awq"}, "qweight", "awq"),
    ],
)
def test_what_we_cannot_produce_is_refused_by_name(config, extra, reason):
    specs = [*stored_for("native", "a", (128, 128)), Spec.of(f"a.{extra}", torch.float32, (1,))]
    quantizer = Quantizer(json.dumps({"config": config, "tensors": [encode(spec) for spec in specs]}))
    with pytest.raises(WeightsError, match=reason):
        quantizer.outputs(Spec.of("a.weight", torch.float32, (128, 128)))


def save_quantized(folder, model, name):
    """Returns the model as the library dequantizes it."""
    restored = copy.deepcopy(model)
    layers = {key[:-7]: t.shape for key, t in model.state_dict().items() if key.endswith("proj.weight")}
    description = describe(
        name, [spec for layer, shape in layers.items() for spec in stored_for(name, layer, shape)]
    )
    items = Source(model, None, "", description).weights(merge=True).items
    with torch.no_grad():
        plain = {
            s.name: t.detach()
            for item in items
            for s, t in zip(item.specs, item.build(item.inputs), strict=True)
        }
    if folder is not None:
        save_file(plain, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "quantization_config": config_of(name)}))
    for layer in layers:
        stored = {key[len(layer) + 1 :]: t for key, t in plain.items() if key.startswith(f"{layer}.weight")}
        restored.get_parameter(f"{layer}.weight").data = dequantize(name, stored)
    return restored


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param("int8 by channel", "float32", marks=pytest.mark.newest),
        *(pytest.param(name, "bfloat16", marks=pytest.mark.slow) for name in ("native", "int4 by group")),
    ],
)
def test_the_engine_matches_the_dequantized_trainer(start_engines, tmp_path, name, dtype):
    if name == "native" and not (torch.cuda.is_available() or torch.cpu._is_amx_tile_supported()):
        pytest.skip("needs a GPU, or a processor with AMX")
    if dtype == "bfloat16" and not (torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()):
        pytest.skip("needs a GPU, or AVX-512 with bfloat16")
    path = save_tiny(tmp_path, num_key_value_heads=4)
    model = load(path)
    save_quantized(tmp_path, model, name)
    with start_engines((path, 1, {"dtype": dtype})) as [engine]:
        for options in ({}, {"transport": "gloo"}):
            with Updater(engine, model, **options) as updater:
                for part in (model, model.model.layers[1].self_attn.v_proj):
                    perturb(part, 0.05)
                    stale = gap(engine, model)
                    updater.push_weights()
                    assert gap(engine, save_quantized(None, model, name)) < TOLERANCE < stale / 2
                    assert updater.verify()[engine] < 0.2
        if COARSE_KERNEL:
            again = save_tiny(tmp_path / "again", num_key_value_heads=4)
            save_quantized(tmp_path / "again", model, name)
            with start_engines((again, 1, {"dtype": dtype})) as [fresh]:
                assert engine.score(PROBES) == fresh.score(PROBES)


@pytest.mark.slow
def test_a_worker_that_fails_leaves_no_other_in_a_collective(tmp_path):
    path = save_tiny(tmp_path)
    save_quantized(tmp_path, model := load(path), "int8 by channel")
    with own_llm(path, 2) as (llm, engine), Updater(engine, model) as updater:
        llm.collective_rpc("all_reduce_when_quantizing")
        llm.collective_rpc("sabotage", args=("raise", 1))
        with pytest.raises(SyncError, match="an injected fault"):
            updater.push_weights(perturb(model, 0.05))
        llm.collective_rpc("sabotage", args=("nothing",))
        updater.push_weights()
        assert gap(engine, save_quantized(None, model, "int8 by channel")) < TOLERANCE


@pytest.mark.slow
def test_the_audit_tells_quantization_from_other_weights(start_engines, tmp_path):
    path, store = save_tiny(tmp_path / "model"), tmp_path / "store"
    save_quantized(tmp_path / "model", model := load(path), "int8 by channel")
    with (
        start_engines((path, 1, {})) as [engine],
        Updater(engine) as updater,
        Archive([engine], str(store), None, 60) as archive,
    ):
        archive.publish_as(updater.push_weights(perturb(model)).version, model)
        honest = engine.generate(PROBES, n=8, max_tokens=24, ignore_eos=True)
        archive.publish_as(updater.push_weights(perturb(copy.deepcopy(model), 0.05)).version, model)
        foreign = engine.generate(PROBES, n=8, max_tokens=24, ignore_eos=True)
    assert audit(honest, store).causes == audit(honest, store, precision="8-bit").causes == ["numerics"]
    assert audit(foreign, store, precision="8-bit").causes[0] == "something else served"
