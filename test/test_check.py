"""``torchrl-vllm check`` passes a sound engine, catches planted faults, and gives the weights back."""

import faults
import pytest
from helpers import gap, load

from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.check import check
from torchrl_vllm.cli import main


@pytest.mark.newest
def test_a_running_server_keeps_the_weights_that_it_had(server, http_engine, tied, model, capsys):
    with Updater(http_engine, model) as updater:
        version = updater.push_weights().version
    assert main(["check", tied, "--url", server[0], "--api-key", "secret"]) == 0
    assert "OK. A sync of" in capsys.readouterr().out
    assert http_engine.version == version
    assert gap(http_engine, model) < 1e-4


@pytest.mark.parametrize("fault", ["stale_head", "stale_layer"])
def test_planted_faults_are_caught(engines, tied, model, fault_folder, fault, capsys):
    engine = engines[0]
    with Updater(engine, model) as updater:
        updater.push_weights()
    faults.arm(fault_folder, engine.pid, "always", fault)
    try:
        assert not check(engine, load(tied))
    finally:
        faults.disarm(fault_folder, engine.pid, "always")
    assert "FAILED" in capsys.readouterr().out
    assert gap(engine, model) < 1e-4
