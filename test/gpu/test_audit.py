"""The audit with its model on a GPU. The rows come from transformers on the host."""

import copy

import pytest
import torch
from helpers import from_kept_cache, load, logprobs, perturb, save_tiny
from tensordict import TensorDict

from torchrl_vllm import ParameterServer, audit

pytestmark = pytest.mark.gpu(1)


def test_it_divides_the_gap_on_the_device(cuda, tmp_path):
    old = perturb(load(save_tiny(tmp_path / "model", num_hidden_layers=1)))
    new = perturb(copy.deepcopy(old))
    with ParameterServer(store=tmp_path / "store") as server:
        assert [server.publish(old), server.publish(new)] == [1, 2]
    tokens = torch.randint(3, 259, (41,), generator=torch.Generator().manual_seed(0)).tolist()
    reported = from_kept_cache(tokens, [old] * 20 + [new] * 20)
    row = TensorDict(
        tokens={"full": torch.tensor(tokens)},
        log_probs={"full": torch.cat([torch.zeros(1), reported])},
        token_versions=torch.tensor([-1] + [1] * 20 + [2] * 20),
        context_age=torch.tensor(1),
    )
    off = (logprobs(new, tokens) - reported).abs() / 40
    for options in (
        {"device": cuda},
        {"device": cuda, "precision": "bfloat16", "trainer": new},
        {"device": "cpu", "trainer": copy.deepcopy(new).to(cuda)},
    ):
        report = audit(row, tmp_path / "store", **options)
        assert report.gaps["staleness"] == pytest.approx(float(off[:20].sum()), rel=0.01)
        assert report.gaps["kept cache"] == pytest.approx(float(off[20:].sum()), rel=0.01)
        assert not report.gaps["something else served"]
