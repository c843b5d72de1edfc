"""One step's loss and metrics, against the formulas written out; and loading by shards."""

from pathlib import Path

import pytest
import torch
from helpers import PROBES, load, logprobs, perturb, save_tiny, torchrun

from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.learner import Learner, Sequence, learning_rate
from torchrl_vllm.recipes.schedule import Schedule


def own_logprobs(model, tokens):
    ids = torch.tensor([tokens])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]


@pytest.mark.parametrize(
    ("loss", "kl_coeff", "rank", "size"),
    [("grpo", 0, 0, 2), ("dapo", 0.5, 0, 2), ("cispo", 0, 0, 1), ("grpo", 2, 4, 1)],
)
def test_the_loss_and_its_gradient_are_means_over_the_sampled_tokens(tied, loss, kl_coeff, rank, size):
    options = {"loss": loss, "kl_coeff": kl_coeff, "lr": 0, "micro_batch_size": size}
    learner = Learner(
        make_config({"model": tied, "lora.rank": rank, "optimizer": options}), torch.device("cpu")
    )
    model, start, rows, terms = learner.model, load(tied), [], []
    perturb(torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    for tokens, advantage in zip(PROBES, (1.0, -0.5), strict=True):
        sampled = torch.tensor([n > 1 and n != 6 for n in range(len(tokens))])
        own = own_logprobs(model, tokens)
        engine = own.detach() + torch.linspace(-0.4, 0.4, len(own))
        rows.append(Sequence(torch.tensor(tokens), sampled, torch.cat([torch.zeros(1), engine]), advantage))
        ratio, away = (own - engine).exp(), logprobs(start, tokens) - own
        clipped = ratio.clamp(0.8, 1.28 if loss == "dapo" else 1.2)
        gain = (
            clipped * advantage if loss == "cispo" else torch.minimum(ratio * advantage, clipped * advantage)
        )
        terms.append(torch.stack([-gain, away.exp() - 1 - away, ratio != clipped])[:, sampled[1:]])
    objective, kl, clip_fraction = torch.cat(terms, 1).mean(1)
    gradients = torch.autograd.grad(
        objective + kl_coeff * kl, [p for p in model.parameters() if p.requires_grad]
    )
    expected = {"loss": objective + kl_coeff * kl, "kl": kl * bool(kl_coeff), "clip_fraction": clip_fraction}
    expected["grad_norm"] = torch.nn.utils.get_total_norm(gradients)
    found = learner.step(rows, 1)
    assert {key: found[key] for key in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, 1e-3
    )
    assert 5 < found["entropy"] < 5.71  # Of 300 tokens that are almost equally likely.


@pytest.mark.parametrize(
    ("schedule", "rest"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_warm_up_and_schedule(schedule, rest):
    config = make_config({"steps": 5, "optimizer": {"lr": 1, "warmup_steps": 2, "schedule": schedule}})
    assert [learning_rate(config, step) for step in range(1, 6)] == pytest.approx([0.5, 1, *rest])


def test_each_batch_is_trained_on_once_whatever_happens_to_its_collector():
    schedule = Schedule(steps=4, done=[1], ahead=3)
    assert [schedule.assign(collector) for collector in range(3)] == [0, 2, 3]
    schedule.abandon(0)
    assert not schedule.arrive(2, usable=False) and schedule.arrive(3, usable=True)
    assert schedule.state() == {"below": 0, "others": [1, 3]}
    assert [schedule.assign(collector) for collector in range(2)] == [0, 2]
    assert [schedule.arrive(number, usable=True) for number in (0, 0, 2, 3)] == [True, False, True, False]


@pytest.mark.slow
def test_ranks_load_their_own_shards_and_refuse_a_folder_that_they_do_not_share(tmp_path, tied):
    moe = save_tiny(
        tmp_path / "moe", "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32
    )
    load(moe, dtype=torch.bfloat16).save_pretrained(tmp_path / "split", max_shard_size="100KB")
    done = torchrun(Path(__file__).with_name("loading_ranks.py"), tied, tmp_path / "split", cwd=tmp_path)
    assert done.stdout.count("equal") == 2 * 6 and "loads all of" not in done.stderr
    assert done.stdout.count("is not shared: rank 1 on") == 2 and not list(tmp_path.glob("*/.torchrl*"))
