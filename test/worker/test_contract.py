"""The versions of vLLM that we claim are the ones that the tests run."""

import importlib.metadata
import re

import pytest
from helpers import OVERLAY, ROOT

from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.sync.fleet import TESTED_VLLM


@pytest.mark.newest
def test_the_engines_run_an_end_of_the_supported_range(engines, model):
    newest = re.search(r"NEWEST_VLLM := (\S+)", (ROOT / "Makefile").read_text())[1]
    assert tuple(map(int, newest.split(".")[:2])) == TESTED_VLLM[1]
    with Updater(engines, model) as updater:
        updater.push_weights()
        running = {session.vllm_version.partition("+")[0] for session in updater._fleet.sessions}
    assert running == {newest if OVERLAY else importlib.metadata.version("vllm").partition("+")[0]}
