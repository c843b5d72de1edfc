"""The model as the user trains it, in one process: wrappers, containers and LoRA."""

import copy
import logging

import pytest
import torch
from helpers import gap, load, perturb, tokenizer
from peft import AdaLoraConfig, IA3Config, LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from tensordict import TensorDict
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from torchrl_vllm import SyncError, WeightsError
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater


class WithValueHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model, self.v_head = model, nn.Linear(128, 1)


def checkpointed(model):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(checkpoint_wrapper(layer))
    return model


def torchrl_wrapper(model):
    from torchrl.modules.llm import TransformersWrapper

    return TransformersWrapper(model, tokenizer=tokenizer(), input_mode="tokens", generate=False)


def transposed_in_memory(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T
    return model


WRAPPERS = [torch.compile, checkpointed, WithValueHead, torchrl_wrapper, transposed_in_memory]
CONTAINERS = {
    "module": lambda module: module,
    "state_dict": lambda module: {name: tensor.clone() for name, tensor in module.state_dict().items()},
    "tensordict": TensorDict.from_module,
}


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_wrappers(engines, model, wrap, container):
    with Updater(engines[0]) as updater:
        updater.push_weights(container(wrap(copy.deepcopy(model))))
    assert gap(engines[0], model) < 1e-4


def test_a_safetensors_folder(engines, model, tmp_path):
    with Updater(engines) as updater:
        with pytest.raises(WeightsError, match=r"no \.safetensors"):
            updater.push_weights(tmp_path)
        model.save_pretrained(tmp_path, max_shard_size="300KB")
        updater.push_weights(tmp_path)
    assert all(gap(engine, model) < 1e-4 for engine in engines)


def test_a_tied_trainer_fills_an_untied_engines_head(lora_engines, untied):
    model = perturb(load(untied))
    model.lm_head.weight = model.model.embed_tokens.weight
    with Updater(lora_engines, model) as updater:
        updater.push_weights()
    assert all(gap(engine, model) < 1e-4 for engine in lora_engines)


def with_lora(path, **config):
    torch.manual_seed(1)
    model = get_peft_model(
        perturb(load(path)), LoraConfig(**{"r": 8, "target_modules": "all-linear", **config})
    )
    return step(model).eval()


@torch.no_grad()
def step(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.03)
    return model


EXPRESSIBLE = [
    {},
    {"target_modules": ["k_proj"]},
    {"use_rslora": True, "rank_pattern": {"q_proj": 4, "down_proj": 16}, "alpha_pattern": {"v_proj": 32}},
]
MERGE_ONLY = {
    "DoRA": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"], "target_modules": ["q_proj"]},
    "embedding adapter": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "lora_bias": {"lora_bias": True, "target_modules": ["q_proj"]},
    "max_lora_rank": {"r": 32},
}


@pytest.mark.parametrize("config", EXPRESSIBLE, ids=str)
@pytest.mark.parametrize("lora", ["merge", "adapter", "auto"])
@pytest.mark.newest
def test_lora(lora_engines, untied, config, lora):
    model = with_lora(untied, **config)
    adapter_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    with Updater(lora_engines, model, lora=lora, transport="tcp") as updater:
        for _ in range(3):
            report = updater.push_weights(step(model))
            assert all(gap(engine, model) < 1e-4 for engine in lora_engines)
        assert (report.bytes_sent == adapter_bytes) == (lora != "merge")


@pytest.mark.parametrize("reason", MERGE_ONLY)
def test_what_vllm_cannot_express_is_merged_with_a_reason(lora_engines, untied, reason, caplog):
    model = with_lora(untied, **MERGE_ONLY[reason])
    with Updater(lora_engines, model, lora="adapter") as updater, pytest.raises(WeightsError, match=reason):
        updater.push_weights()
    with Updater(lora_engines, model) as updater, caplog.at_level(logging.INFO):
        updater.push_weights()
    assert reason in caplog.text
    assert all(gap(engine, model) < 1e-4 for engine in lora_engines)


def test_an_engine_without_lora_gets_it_merged(engines, tied, caplog):
    model = with_lora(tied)
    with Updater(engines, model) as updater:
        updater.push_weights()
    assert "enable_lora" in caplog.text
    assert all(gap(engine, model) < 1e-4 for engine in engines)


@pytest.mark.parametrize("kind", ["local", "http"])
@pytest.mark.parametrize("transport", ["tcp", "gloo"])
@pytest.mark.newest
def test_switching_between_merge_and_adapter_applies_it_once(request, kind, transport):
    engine = (
        request.getfixturevalue("lora_engines")[0]
        if kind == "local"
        else request.getfixturevalue("http_engine")
    )
    model = with_lora(request.getfixturevalue("untied" if kind == "local" else "tied"))
    for lora in ("merge", "adapter", "adapter", "merge"):
        with Updater(engine, model, lora=lora, transport=transport) as updater:
            for _ in range(2):
                updater.push_weights(step(model))
                assert gap(engine, model) < 1e-4


def test_frozen_weights_that_change_under_an_adapter_are_sent(lora_engines, untied):
    model = with_lora(untied)
    with Updater(lora_engines, model, lora="adapter") as updater:
        updater.push_weights()
        model.base_model.model.model.norm.weight.data.mul_(2)
        updater.push_weights()
        assert all(gap(engine, model) < 1e-4 for engine in lora_engines)


def test_a_peft_state_dict(lora_engines, untied):
    model, other = with_lora(untied), step(with_lora(untied))
    with Updater(lora_engines, model) as updater:
        updater.push_weights(other.state_dict())
        assert gap(lora_engines[0], other) < 1e-4
    with Updater(lora_engines) as updater, pytest.raises(WeightsError, match="PEFT model as model="):
        updater.push_weights(other.state_dict())


def test_fifty_merged_syncs_leave_the_trainer_bit_for_bit(engines, tied):
    model = with_lora(tied).bfloat16()
    before = copy.deepcopy(model.state_dict())
    with Updater(engines[0], model, lora="merge", delta=False) as updater:
        for _ in range(50):
            updater.push_weights()
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    # Merged in bfloat16, the sum would be rounded, and the engine would be about 1e-2 off.
    assert gap(engines[0], model.float()) < 1e-4


def test_other_peft_methods_are_refused_by_name(engines, model):
    model = get_peft_model(model, IA3Config(target_modules=["k_proj"], feedforward_modules=[]))
    with Updater(engines, model) as updater, pytest.raises(WeightsError, match=r"k_proj.*only LoRA"):
        updater.push_weights()


@pytest.mark.parametrize(
    "config",
    [
        PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8),
        AdaLoraConfig(target_modules=["k_proj"], total_step=9, init_lora_weights=False),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_what_we_cannot_deliver_is_refused_and_fails_verification(engines, model, config):
    with Updater(engines[0]) as updater:
        updater.push_weights(model)
        trained = get_peft_model(model, config)
        for parameter in (p for p in trained.parameters() if p.requires_grad):
            parameter.data.normal_()
        with pytest.raises(WeightsError, match=config.peft_type.value):
            updater.push_weights(trained)
        with pytest.raises(SyncError, match="differs"):
            updater.verify(trained)
