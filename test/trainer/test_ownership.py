"""Gathering is the oracle for the ranges that ranks own. Six experts and odd sizes cut unevenly over four."""

import json
from pathlib import Path

import pytest
from helpers import save_tiny, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    sizes = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 201, "vocab_size": 601}
    path = save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", **sizes)
    done = torchrun(Path(__file__).with_name("owning_ranks.py"), path, ranks=4, env={"DS_ACCELERATOR": "cpu"})
    return json.loads(done.stdout.partition("RESULT ")[2].splitlines()[0])


@pytest.mark.parametrize("layout", ["fsdp2", "hsdp", "ddp", "zero3"])
@pytest.mark.parametrize("lora", ["plain", "lora", "experts", "dora"])
def test_own_ranges_equal_the_gathered_model(results, layout, lora):
    found = results[f"{layout}-{lora}"]
    assert found["worst"] <= (0 if lora == "plain" else 1e-6)  # Some rows of a product may round differently.
    assert found["busiest"] < 0.4
    assert (found["gathered"] > 0) == (lora == "dora")


def test_tensor_parallel_shards_are_gathered(results):
    assert results["tp-plain"]["worst"] == 0
    assert 0 < results["tp-plain"]["gathered"] < 0.1
