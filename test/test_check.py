"""``torchrl-vllm check`` passes a sound engine, catches planted faults, and gives the weights back."""

import signal

import faults
import pytest
from helpers import gap, load, run_python, wait_until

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


KILLED = """
import os, signal, sys
from torchrl_vllm import vLLMRemoteWeightUpdater
from torchrl_vllm.cli import main

vLLMRemoteWeightUpdater.verify = lambda _: os.kill(os.getpid(), signal.SIGKILL)
main(["check", sys.argv[1], "--url", sys.argv[2], "--api-key", "secret"])
"""


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("adapter", [False, True])
def test_a_server_gets_them_back_if_the_check_is_killed(server, http_engine, tied, model, adapter):
    if adapter:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        )
    with Updater(http_engine, model, lora="adapter" if adapter else "auto") as updater:
        version = updater.push_weights().version
    assert run_python("-c", KILLED, tied, server[0], check=False).returncode == -signal.SIGKILL
    wait_until(lambda: http_engine.version == version)
    assert gap(http_engine, model) < 1e-4
