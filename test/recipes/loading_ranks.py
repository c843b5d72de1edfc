"""Run on two ranks by test_learner.py: models that were loaded by shards compute what whole ones do."""

import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from helpers import PROBES, load, logprobs
from objective_parts import MASK, error_of, mixed_rows
from tensordict import TensorDict
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from torchrl_vllm import ConfigError
from torchrl_vllm.objectives.batches import forests
from torchrl_vllm.objectives.rows import tokens_of
from torchrl_vllm.recipes import ranks
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.learner import Learner
from torchrl_vllm.recipes.losses import weighed
from torchrl_vllm.trainer.export import save_merged

dense, moe, biased = sys.argv[1:]
expected = {path: logprobs(load(path), PROBES[0]) for path in (dense, moe)}


def plain_gradient(model, rows):
    """Of GRPO, where no ratio is clipped."""
    for row in rows:
        tokens = row["tokens", "full"]
        every = (model(tokens[None]).logits[0, :-1] / row["temperature"]).log_softmax(-1)
        ratio = (every.gather(1, tokens[1:, None])[:, 0] - row["log_probs", "full"][1:]).exp()
        (-(ratio[row[MASK][1:]] * row["advantage"]).mean() / len(rows)).backward()
    return {name: p.grad for name, p in model.named_parameters()}


def first_moment(learner, parameter):
    if learner._deepspeed:
        from deepspeed.utils import safe_get_full_optimizer_state

        return safe_get_full_optimizer_state(parameter, "exp_avg")
    own = learner._optimizer.state[parameter]["exp_avg"]
    return own.full_tensor() if hasattr(own, "full_tensor") else own


def check_step(together, sharding, precision, tolerance):
    """The ranks get different numbers of micro-batches. Its second step starts from the first's cleared gradient."""
    options = {"lr": 0, "max_grad_norm": 1e9, "micro_batch_tokens": 26}
    trainer = {"sharding": sharding, "precision": precision, "gradient_checkpointing": True}
    config, rows = make_config({"model": dense, "optimizer": options, "trainer": trainer}), mixed_rows()
    learner, reductions, dtypes = Learner(config, together.device), [], set()
    model = getattr(learner.model, "module", learner.model)
    model.model.norm.register_forward_pre_hook(lambda norm, _: dtypes.add(norm.weight.dtype))

    def counting(group, bucket):
        reductions.append(bucket.is_last())
        return allreduce_hook(group, bucket)

    if sharding == "ddp":
        learner.model.register_comm_hook(None, counting)
    own = together.deal_rows(weighed(config, [[row] for row in rows]) if together.is_first else None)
    counts = together.from_each(len(forests(list(map(tokens_of, own)), 26)))
    assert counts[0] != counts[1], counts
    for step in (1, 2):
        learner.step([own], step, 0)
    found = {name: first_moment(learner, p) / (1 - 0.9**2) for name, p in model.named_parameters()}
    error = error_of(found, plain_gradient(load(dense), rows))
    assert error < tolerance and (precision == "float32" or error > 1e-4), (sharding, precision, error)
    assert sharding != "ddp" or sum(reductions) == 2
    assert sharding != "fsdp2" or dtypes == {getattr(torch, precision)}
    print("equal", flush=True)


def check_router_bias(together):
    config = make_config({"model": biased, "trainer.precision": "bfloat16", "optimizer.lr": 0})
    learner, seen = Learner(config, together.device), []
    gate = learner.model.model.layers[1].mlp.gate
    gate.register_forward_pre_hook(
        lambda own, _: seen.append(own.moe_statics.e_score_correction_bias.clone())
    )
    assert learner.step([weighed(config, [mixed_rows()])], 1, 0)["grad_norm"] > 0
    save_merged(learner.model, Path("saved"), write=together.is_first)
    expected = load(biased).state_dict()
    torch.testing.assert_close(
        seen[0], expected["model.layers.1.mlp.gate.moe_statics.e_score_correction_bias"]
    )
    if together.is_first:
        torch.testing.assert_close(load("saved").state_dict(), expected, rtol=0, atol=0)


with ranks.joined() as together:
    for sharding in ("fsdp2", "zero3"):
        for path, rank, kl_coeff in ((dense, 0, 1), (dense, 4, 1), (moe, 0, 0)):
            keys = {
                "model": path,
                "lora.rank": rank,
                "optimizer.kl_coeff": kl_coeff,
                "trainer.sharding": sharding,
            }
            tokens = torch.tensor(PROBES[0])
            row = TensorDict(advantage=[[1.0]], temperature=1.0, weight=0.1, token_versions=tokens * 0)
            row["tokens", "full"], row[MASK] = tokens, tokens != tokens[0]
            row["log_probs", "full"] = torch.cat([torch.zeros(1), expected[path]])
            learner = Learner(make_config(keys, {"optimizer.lr": 1e-3}), together.device)
            first, second = learner.step([[row]], 1, 0), learner.step([[row]], 2, 1)
            assert first["logprob_gap"] < 1e-5 and first["kl"] < 1e-6, (keys, first)
            assert second["logprob_gap"] > 1e-3 and (second["kl"] > 1e-6) == bool(kl_coeff), (keys, second)
            print("equal", flush=True)
    for sharding in ("ddp", "fsdp2", "zero2", "zero3"):
        check_step(together, sharding, "float32", 1e-4)
    for sharding in ("fsdp2", "zero3"):
        check_step(together, sharding, "bfloat16", 0.1)
    check_router_bias(together)
    together.check_shared(Path("shared"))
    ranks._VISIBLE_SECONDS = 0.3
    try:
        together.check_shared(Path(f"of rank {os.environ['RANK']}"))
    except ConfigError as error:
        print(error, flush=True)
