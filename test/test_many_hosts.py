"""A sharded trainer and real engines in network namespaces, with bytes counted on the interfaces."""

import json

import pytest
from helpers import ROOT, run_python, save_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    moe = {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 384,
        "tie_word_embeddings": True,
    }
    path = save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", **moe)
    return json.loads(run_python(ROOT / "test" / "many_hosts.py", path, timeout=900).stdout.splitlines()[-1])


@pytest.mark.parametrize("layout", ["ddp", "hsdp", "fsdp2"])
def test_each_rank_sends_its_quarter_and_each_host_gets_one_copy(results, layout):
    found = results[layout]
    assert found["gap"] < 1e-4
    assert all(0.2 < sent < 0.35 for sent in found["sent"])
    assert all(1 <= received < 1.1 for received in found["received"])
    first, *others = found["reports"]
    assert first["bytes_relayed"] == 2 * first["bytes_sent"]
    assert list(first["phases"]) == ["agree", "capture", "stage", "seal", "commit"]
    assert all(first["phases"].values())
    assert all((other["version"], other["failed"]) == (first["version"], []) for other in others)


def test_every_node_serves_within_the_port_range(results):
    assert all(20000 in ports for ports in results["ports"])


def test_a_late_joiner_is_served_by_its_peers(results):
    assert results["late"]["gap"] < 1e-4
    assert results["late"]["received"][2] >= 1 and sum(results["late"]["sent"]) < 0.05


def test_each_rank_broadcasts_its_own_chunks(results):
    assert results["collective"]["gap"] < 1e-4 and not results["collective"]["reports"][0]["failed"]


def test_hosts_without_room_or_an_open_port_are_synced_too(results):
    assert results["hindered"]["gap"] < 1e-4 and not results["hindered"]["reports"][0]["failed"]


def test_a_dead_host_fails_alone(results):
    [failure] = results["bereft"]["reports"][0]["failed"]
    assert "engine 1" in failure and results["bereft"]["gap"] < 1e-4
