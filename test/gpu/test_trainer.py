"""The trainer on a GPU, without an engine: its step, and the weights that it hands over."""

import copy
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from gpu_parts import ROWS, check_published, step
from helpers import load, perturb, save_tiny, torchrun
from objective_parts import actors_gradient, error_of, make_row, plain_gradient
from peft import LoraConfig, get_peft_model

from torchrl_vllm import ParameterServer, TokenActor, WeightsError
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.learner import Learner
from torchrl_vllm.trainer import outcomes
from torchrl_vllm.trainer.export import save_merged

pytestmark = pytest.mark.gpu(1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gpu"), "qwen2", tie_word_embeddings=False, num_hidden_layers=1)


@pytest.fixture(scope="module")
def parameter_server():
    with ParameterServer() as server:
        yield server


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"trainer.precision": "float32"}, 5e-3),
        ({"lora.rank": 4, "trainer.gradient_checkpointing": True}, 0.05),
    ],
    ids=["float32", "bfloat16, LoRA and checkpointing"],
)
def test_a_steps_gradient_is_the_one_by_hand(cuda, path, keys, tolerance):
    """Equation 3 of DeepSeekMath, in float32 on the host. Its KL term has no slope at the start."""
    options = {"lr": 0, "max_grad_norm": 1e9, "kl_coeff": 0.1}
    learner = Learner(make_config({"model": path, "optimizer": options, **keys}), cuda)
    plain = copy.deepcopy(learner.model).cpu()
    for tokens, places, advantage in ROWS:
        ids = torch.tensor(tokens)
        own = plain(ids[None]).logits[0].log_softmax(-1)[[n - 1 for n in places], ids[list(places)]]
        ratio = (own + 4).exp()
        (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() / len(ROWS)).backward()
    step(learner)
    trained = {name: p for name, p in learner.model.named_parameters() if p.requires_grad}
    found = {name: learner._optimizer.state[p]["exp_avg"].cpu() / 0.1 for name, p in trained.items()}
    assert learner.bfloat16 == ("lora.rank" in keys) and all(p.is_cuda for p in trained.values())
    assert error_of(found, {name: plain.get_parameter(name).grad for name in trained}) < tolerance


def with_own_logits(model):
    model.register_forward_hook(lambda _, given, out: type(out)(logits=out.logits.sin() * 9))
    return model


@pytest.mark.parametrize("change", [lambda model: model, with_own_logits], ids=["our head", "its own logits"])
def test_an_actor_takes_rows_from_the_host(cuda, path, change):
    row, actor = make_row(*ROWS[0]), TokenActor(change(load(path)).to(cuda))
    with torch.no_grad():
        expected = TokenActor(change(load(path))).get_dist(row[None]).entropy()
        for batch in (row[None], row[None].exclude("temperature").to(cuda)):
            torch.testing.assert_close(actor.get_dist(batch).entropy().cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("is_plain", [True, False], ids=["our head", "its own logits"])
def test_a_model_that_ends_on_another_device_than_it_begins(cuda, path, is_plain, caplog):
    """As under a ``device_map``, with its head elsewhere than its embedding."""
    model, rows = load(path), [make_row(*row) for row in ROWS]
    if not is_plain:
        with_own_logits(model)
    expected = plain_gradient(model, rows)
    model.lm_head.to(cuda).register_forward_pre_hook(lambda _, given: given[0].to(cuda))
    assert error_of(actors_gradient(TokenActor(model), rows), expected) < 5e-3
    assert ("whole logits" in caplog.text) != is_plain and caplog.text.count("probe.py") == (not is_plain)


@pytest.mark.parametrize("lora", [None, {}, {"use_dora": True}], ids=["full", "LoRA", "DoRA"])
def test_a_push_has_the_weights(cuda, path, parameter_server, lora, tmp_path):
    plain = perturb(load(path))
    if lora is not None:
        plain = get_peft_model(
            plain, LoraConfig(target_modules="all-linear", init_lora_weights=False, **lora)
        )
    parameter_server.publish(model := copy.deepcopy(plain).to(cuda))
    check_published(parameter_server, plain)
    save_merged(model, tmp_path, write=True)
    check_published(parameter_server, load(tmp_path))
    next(model.parameters()).data[0] = torch.inf
    with pytest.raises(WeightsError, match="NaN or infinity"):
        parameter_server.publish(model)


def test_an_export_waits_on_the_host(cuda, path, tmp_path, monkeypatch):
    def save_file(tensors, file, metadata):
        places.update(tensor.device.type for tensor in tensors.values())
        file.touch()

    places = set()
    monkeypatch.setattr("safetensors.torch.save_file", save_file)
    save_merged(load(path).cuda(), tmp_path, write=True)
    assert places == {"cpu"}


def test_ranks_know_equal_weights_wherever_they_are(cuda, path, monkeypatch):
    monkeypatch.setattr(
        "torch.distributed.distributed_c10d._get_default_group", Mock(side_effect=RuntimeError)
    )
    model = load(path)
    on_the_host = outcomes._Mark.of(model)
    for part in (model.lm_head, model):
        part.to(cuda)
        assert outcomes._Mark.of(model) == on_the_host


@pytest.mark.slow
def test_sharded_ranks_step_and_push(cuda, path):
    ranks = min(2, torch.cuda.device_count())
    assert torchrun(Path(__file__).with_name("ranks.py"), path, ranks=ranks).stdout.count("PASSED") == ranks
