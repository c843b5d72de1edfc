"""One step's loss and metrics, against the formulas written out; and loading by shards."""

import math
from pathlib import Path

import pytest
import torch
from helpers import PROBES, load, logprobs, perturb, save_tiny, snippets, torchrun
from objective_parts import MASK, Products, error_of, mixed_rows
from tensordict import TensorDict
from tiny_configs import tiny_config
from transformers import AutoModelForCausalLM

from torchrl_vllm import ConfigError
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.learner import Learner, learning_rate
from torchrl_vllm.recipes.losses import weighed


def own_logprobs(model, tokens, temperature=1):
    ids = torch.tensor([tokens])
    return (model(ids).logits[0, :-1] / temperature).log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]


def row_of(tokens, sampled, engine, advantage, temperature=1.0):
    row = {
        ("tokens", "full"): torch.tensor(tokens),
        ("log_probs", "full"): torch.cat([torch.zeros(1), engine]),
    }
    row |= {MASK: sampled, "token_versions": sampled.long() - 1, "advantage": [[advantage]]}
    return TensorDict({**row, "temperature": temperature})


def step_on(learner, episodes):
    """The metrics, and the gradient as the optimizer saw it."""
    found = learner.step([weighed(learner._config, episodes)], 1, 0)
    trained = [p for p in learner.model.parameters() if p.requires_grad]
    return found, [learner._optimizer.state[p]["exp_avg"] / 0.1 for p in trained]


def learner_for(path, rank=0, own=None, **options):
    keys = {
        "model": path,
        "loss": own,
        "lora.rank": rank,
        "optimizer": {"lr": 0, "max_grad_norm": 1e9, **options},
    }
    return Learner(make_config(keys), torch.device("cpu"))


@pytest.mark.parametrize(
    ("loss", "kl_coeff", "rank", "size"),
    [("grpo", 0, 0, 2), ("dapo", 0.5, 0, 2), ("cispo", 0, 0, 1), ("grpo", 2, 4, 1)],
)
def test_the_loss_and_its_gradient_are_the_papers(tied, loss, kl_coeff, rank, size):
    """Equation 3 of DeepSeekMath, 8 of DAPO, and 4 of MiniMax-M1. The first episode has two rows."""
    learner = learner_for(tied, rank, loss=loss, kl_coeff=kl_coeff, micro_batch_size=size)
    model, start, rows, terms = learner.model, load(tied), [], []
    trained = [p for p in model.parameters() if p.requires_grad]
    perturb(torch.nn.ParameterList(trained))
    for tokens, advantage in zip([*PROBES, PROBES[0][:4]], (1.0, 1.0, -0.5), strict=True):
        sampled = torch.tensor([n > 1 and n != 6 for n in range(len(tokens))])
        own = own_logprobs(model, tokens, 0.8)
        engine = own.detach() + torch.linspace(-0.6, 0.4, len(own))
        rows.append(row_of(tokens, sampled, engine, advantage, 0.8))
        ratio, away = (own - engine).exp(), logprobs(start, tokens, 0.8) - own
        clipped = ratio.clamp(*{"grpo": (0.8, 1.2), "dapo": (0.8, 1.28), "cispo": (0, 1.2)}[loss])
        if loss == "cispo":
            gain = clipped.detach() * advantage * own
        else:
            gain = torch.minimum(ratio * advantage, clipped * advantage)
        kl = away.exp() - 1 - away
        terms.append(torch.stack([kl_coeff * kl - gain, kl, ratio != clipped])[:, sampled[1:]])
    objective, kl, clip_fraction = torch.cat(terms, 1).mean(1)
    if loss == "grpo":
        objective = (torch.cat(terms[:2], 1)[0].mean() + terms[2][0].mean()) / 2
    gradients = torch.autograd.grad(objective, trained)
    expected = {"loss": objective, "kl": kl * bool(kl_coeff), "clip_fraction": clip_fraction}
    expected["grad_norm"] = torch.nn.utils.get_total_norm(gradients)
    found, seen = step_on(learner, [rows[:2], rows[2:], []])
    assert {key: found[key] for key in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, 1e-3
    )
    torch.testing.assert_close(seen, list(gradients), rtol=1e-3, atol=1e-5)
    assert 5 < found["entropy"] < 5.71  # Of 300 tokens that are almost equally likely.


@pytest.mark.parametrize(
    ("options", "advantage", "slopes"),
    [
        ({"loss": "cispo"}, 1, [-0.5, -1, -1.2, -1.2]),
        ({"loss": "grpo"}, 1, [-0.5, -1, 0, 0]),
        ({"loss": "grpo"}, -1, [0, 1, 1.25, 1.5]),
        ({"loss": "dapo"}, 1, [-0.5, -1, -1.25, 0]),
        ({"ratio_cap": 1.3}, -1, [0, 1, 1.25, 1.3]),
        ({"loss": "cispo", "ratio_mask": 1.3}, 1, [0, -1, -1.2, 0]),
    ],
)
def test_the_slope_of_one_tokens_loss_at_each_ratio(tied, options, advantage, slopes):
    for ratio, slope in zip([0.5, 1, 1.25, 1.5], slopes, strict=True):
        learner = learner_for(tied, **options)
        own = own_logprobs(learner.model, [5, 6])
        unit = torch.autograd.grad(own.sum(), list(learner.model.parameters()))
        row = row_of([5, 6], torch.tensor([False, True]), own.detach() - math.log(ratio), float(advantage))
        torch.testing.assert_close(
            step_on(learner, [[row]])[1], [slope * g for g in unit], rtol=1e-3, atol=1e-5
        )


def own_loss(tmp_path, source):
    (tmp_path / "own.py").write_text(source)
    return f"{tmp_path}/own.py:f"


def test_the_manuals_loss_has_the_gradient_of_gspo(tied, tmp_path):
    """Equations 5 and 7 of arXiv:2507.18071, and an entry of its own in the metrics."""
    [source] = [text for text in snippets("training", "python") if "def gspo" in text]
    learner, rows, terms = learner_for(tied, own=own_loss(tmp_path, source + "f = gspo")), mixed_rows(), []
    for row, shift in zip(rows, [0, 1e-4, -1e-2, 1e-2, 0] * 2, strict=True):
        own = own_logprobs(learner.model, row["tokens", "full"].tolist(), row["temperature"])
        row["log_probs", "full"][1:] = own.detach() - shift
        ratio = (own - row["log_probs", "full"][1:])[row[MASK][1:]].mean().exp()
        terms.append(
            -torch.minimum(ratio * row["advantage"], ratio.clamp(1 - 3e-4, 1 + 4e-4) * row["advantage"])
        )
    expected = torch.autograd.grad(torch.stack(terms).mean(), list(learner.model.parameters()))
    found, seen = step_on(learner, [[row] for row in rows])
    torch.testing.assert_close(seen, list(expected), rtol=1e-3, atol=1e-5)
    assert found["loss/ratio"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(logits): pass", "missing a required argument: 'logits'. It can take, by name: log_probs"),
        ("def f(log_probs): return log_probs.mean()", r"gave the shape \(\) for 'loss'"),
        ("def f(**given): return {'kl': given['log_probs']}", "gave None for 'loss'"),
        ("def f(advantage): return advantage", "has no gradient"),
    ],
)
def test_a_loss_that_cannot_be_trained_on_is_named(tied, tmp_path, source, message):
    with pytest.raises(ConfigError, match=message):
        step_on(learner_for(tied, own=own_loss(tmp_path, source)), [mixed_rows()])


def test_minibatches_and_epochs_are_optimizer_steps_in_turn(tied):
    learner, model, rows = learner_for(tied, lr=1e-3, epochs=2), load(tied), mixed_rows()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    for part in [rows[:4], rows[4:]] * 2:
        for row in part:
            own = own_logprobs(model, row["tokens", "full"].tolist(), row["temperature"])
            ratio = (own - row["log_probs", "full"][1:])[row[MASK][1:]].exp()
            (-(ratio.clamp(max=1.2) * row["advantage"]).mean() / len(part)).backward()
        optimizer.step()
        optimizer.zero_grad()
    learner.step([weighed(learner._config, [[row] for row in part]) for part in (rows[:4], rows[4:])], 1, 0)
    start = load(tied).state_dict()
    ours, plain = (
        {name: p - start[name] for name, p in m.state_dict().items()} for m in (learner.model, model)
    )
    assert error_of(ours, plain) < 1e-2


@pytest.mark.newest
def test_in_bfloat16_the_experts_products_are_too(tmp_path):
    path = save_tiny(tmp_path, "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32)
    learner = Learner(make_config({"model": path, "trainer.precision": "bfloat16"}), torch.device("cpu"))
    with Products() as products:
        step_on(learner, [mixed_rows()])
    assert products.dtypes["_grouped_mm"] == {torch.bfloat16}


@pytest.mark.parametrize(
    ("schedule", "rest"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_warm_up_and_schedule(schedule, rest):
    config = make_config({"steps": 5, "optimizer": {"lr": 1, "warmup_steps": 2, "schedule": schedule}})
    assert [learning_rate(config, step) for step in range(1, 6)] == pytest.approx([0.5, 1, *rest])


@pytest.mark.slow
def test_ranks_load_their_shards_step_as_one_process_would_and_refuse_a_folder_that_they_do_not_share(
    tmp_path, tied
):
    moe = save_tiny(
        tmp_path / "moe", "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32
    )
    load(moe, dtype=torch.bfloat16).save_pretrained(tmp_path / "split", max_shard_size="100KB")
    perturb(AutoModelForCausalLM.from_config(tiny_config("ernie4_5_moe"))).save_pretrained(
        tmp_path / "biased"
    )
    (tmp_path / "saved").mkdir()
    done = torchrun(Path(__file__).with_name("loading_ranks.py"), tied, "split", "biased", cwd=tmp_path)
    assert done.stdout.count("equal") == 2 * 12 and "loads all of" not in done.stderr
    assert done.stdout.count("is not shared: rank 1 on") == 2 and not list(tmp_path.glob("*/.torchrl*"))
