"""Two real trainer ranks, under every layout."""

import json
import pickle
from pathlib import Path

import pytest
from helpers import torchrun


@pytest.fixture(scope="module")
def results(lora_engines, untied):
    script = Path(__file__).with_name("sharded_trainer.py")
    done = torchrun(script, pickle.dumps((lora_engines, untied)).hex(), env={"DS_ACCELERATOR": "cpu"})
    lines = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]
    return {(line["case"], line["rank"]): line for line in lines}


@pytest.mark.parametrize("layout", ["ddp", "accelerate", "fsdp2", "zero2", "zero3"])
@pytest.mark.parametrize("lora", [None, "merge", "adapter"])
def test_engines_match_the_trainer(results, layout, lora):
    first, second = (results[f"{layout}-{lora}", rank] for rank in (0, 1))
    assert len(first["gaps"]) == 4
    assert max(first["gaps"]) < 1e-4
    assert (first["version"], first["verified"]) == (second["version"], 2)


@pytest.mark.parametrize("case", ["plain", "state_dict", "recovered", "after-failure"])
def test_the_engines_get_the_weights_and_every_rank_the_report(results, case):
    assert len(results[case, 0]["gaps"]) == 2 and max(results[case, 0]["gaps"]) < 1e-4
    assert results[case, 0]["version"] == results[case, 1]["version"] > 0


@pytest.mark.parametrize("cut", ["uneven", "one rank empty", "columns", "replicated", "hybrid"])
def test_any_dtensor_is_gathered_whole(results, cut):
    assert results["placements", 0][cut] and results["placements", 1][cut]


def test_a_rank_that_never_calls_is_named(results):
    assert "Rank 1 of the trainer did not call" in results["only-0-calls", 0]["error"]
    assert "first rank did not call" in results["only-1-calls", 1]["error"]


def test_a_rank_that_fails_fails_all(results):
    assert "Rank 1 of the trainer failed: out of memory" in results["rank-1-fails", 0]["error"]
    assert "out of memory" in results["rank-1-fails", 1]["error"]


def test_a_rank_that_dies_before_the_seal_changes_no_engine(results):
    assert "Rank 1 of the trainer failed: it closed its connection" in results["rank-1-dies", 0]["error"]
    assert results["rank-1-dies", 0]["unchanged"]
