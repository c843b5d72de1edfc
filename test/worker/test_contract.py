"""The versions of vLLM that we claim are the ones that the tests run."""

import ast
import functools
import importlib.metadata
import re

import pytest
import torch
from helpers import OVERLAY, ROOT, SMALL

from torchrl_vllm import EngineError, LocalEngine
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.sync.fleet import TESTED_VLLM
from torchrl_vllm.worker import compat, internals


@pytest.mark.newest
def test_the_engines_run_an_end_of_the_supported_range(engines, model):
    newest = re.search(r"NEWEST_VLLM := (\S+)", (ROOT / "Makefile").read_text())[1]
    assert tuple(map(int, newest.split(".")[:2])) == TESTED_VLLM[1]
    with Updater(engines, model) as updater:
        updater.push_weights()
        running = {session.vllm_version.partition("+")[0] for session in updater._fleet.sessions}
    assert running == {newest if OVERLAY else importlib.metadata.version("vllm").partition("+")[0]}


def test_each_name_that_a_commit_imports_is_looked_for_at_the_start():
    tables = internals.ALWAYS, internals.WITH_LORA, internals.FROM_0_35
    listed = {
        (module, name.partition(".")[0]) for table in tables for module in table for name in table[module]
    }
    at_the_start = {"worker_base", "announce_shared_files", "sampling_fields", "sampling_parameters"}
    imported = {
        (line.module, alias.name)
        for file in ("compat.py", "adapters.py")
        for function in ast.walk(ast.parse((ROOT / "torchrl_vllm" / "worker" / file).read_text()))
        if isinstance(function, ast.FunctionDef) and function.name not in at_the_start
        for line in ast.walk(function)
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }
    assert len(imported) > 20 and imported <= listed


@pytest.mark.slow
@pytest.mark.newest
def test_a_vllm_that_lacks_a_name_is_refused_at_the_start(tied, tmp_path, monkeypatch):
    module = "vllm.model_executor.model_loader.reload.layerwise"
    (tmp_path / "later.py").write_text(
        f"import {module}\ndel {module}._place_kernel_tensors\nclass Vllm: ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EngineError, match=f"has no {module}._place_kernel_tensors, which a sync needs"):
        LocalEngine(tied, worker_extension_cls="later.Vllm", **SMALL)


@pytest.mark.newest
def test_a_loader_may_be_a_partial():
    """As the norms of MiniMax-M2 have one."""
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    layer = torch.nn.LayerNorm(4)
    layer.weight.weight_loader = loader = functools.partial(print, end="")
    record_metadata_for_reloading(layer)
    assert compat.checkpoint_format(layer)["weight"].weight_loader is loader
