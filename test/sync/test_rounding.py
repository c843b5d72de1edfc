"""The share of values that a sync changed, and the warning that steps are too small to change any."""

import pytest
import torch
from helpers import load, perturb
from peft import LoraConfig, get_peft_model

from torchrl_vllm import ParameterServer
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater


def flat(model):
    return torch.cat([parameter.detach().reshape(-1) for parameter in model.parameters()])


@pytest.mark.parametrize("options", [{}, {"transport": "tcp", "delta": False}])
def test_the_report_has_the_share_that_changed(engines, model, options):
    with Updater(engines[0], model, **options) as updater:
        assert updater.push_weights().changed_share is None
        assert updater.push_weights().changed_share == 0
        before = flat(model)
        model.model.embed_tokens.weight.data[:, ::8] += 1
        model.model.layers[1].mlp.up_proj.weight.data[:50] += 1
        expected = float((flat(model) != before).float().mean())
        assert updater.push_weights().changed_share == pytest.approx(expected, rel=0.05)
        assert updater.push_weights(perturb(model), wait=False).result().changed_share == pytest.approx(
            1, abs=1e-3
        )


def test_under_an_adapter_it_is_the_adapters(lora_engines, untied):
    model = get_peft_model(load(untied), LoraConfig(target_modules=["q_proj"]))
    with Updater(lora_engines[0], model, lora="adapter") as updater:
        updater.push_weights()
        perturb(torch.nn.ParameterList(p for name, p in model.named_parameters() if "lora_B" in name))
        assert updater.push_weights().changed_share == 0.5  # The projection is square, so A is as large as B.


def test_steps_that_bfloat16_rounds_away_get_one_warning(caplog):
    torch.manual_seed(0)
    exact, frozen = torch.randn(100_000), torch.randn(3_000_000).bfloat16()
    with ParameterServer() as server:
        for rate, warnings in ((1e-4, 0), (1e-7, 1)):
            for _ in range(7):
                server.publish({"trained": exact.add_(rate).bfloat16(), "frozen": frozen})
            assert caplog.text.count("being rounded away") == warnings
