"""What an engine is started with, on hardware that is not here. Its process is a stand-in that notes that."""

import os
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig

from torchrl_vllm import EngineError, LocalEngine
from torchrl_vllm.engines import budget, local
from torchrl_vllm.net.process import ChildError


@pytest.fixture
def start(monkeypatch):
    """Gives the options, the environment, and the times between which the engine was starting."""

    def child(_, arguments, env, **__):
        def ready(timeout):
            began = time.monotonic()
            time.sleep(0.2)
            started[arguments["options"]["seed"]] = arguments["options"], env, (began, time.monotonic())
            raise ChildError("noted")

        return types.SimpleNamespace(ready=ready)

    def start(model, size=1, seed=0, **options):
        with pytest.raises(EngineError, match="noted"):
            LocalEngine(model, size, seed=seed, **options)
        return started[seed]

    started = {}
    monkeypatch.setattr(local, "Child", child)
    return start


@pytest.fixture
def one_gpu(simulated, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return lambda free, total: monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, total))


def test_weights_and_cache_are_the_published_ones(llama_8b, tmp_path):
    """8.03 billion parameters, and 128 KiB a token. DeepSeek-V3's report gives 576 values a layer."""
    whole = budget.footprint(llama_8b, {})
    assert (round(whole.weights / 2e7), whole.token, whole.context) == (803, 128 << 10, 131_072)
    assert budget.footprint(llama_8b, {"tensor_parallel_size": 16}).token == 16 << 10  # A head is not split.
    assert budget.footprint(llama_8b, {"dtype": "float32"}).weights == 2 * whole.weights
    assert 9e9 < budget.footprint(llama_8b, {"quantization": "fp8"}).weights < 10e9
    AutoConfig.for_model("deepseek_v3", num_hidden_layers=1).save_pretrained(tmp_path)
    assert budget.footprint(str(tmp_path), {}).token == 2 * 576
    assert budget.footprint(str(tmp_path / "nothing"), {}) is None


@pytest.mark.parametrize(
    ("total", "least", "most"), [(141e9, 0.3, 0.3), (80e9, 0.3, 0.35), (40e9, 0.55, 0.7)]
)
def test_a_shared_gpu_gets_room_for_the_weights_and_a_context_that_fits(
    one_gpu, start, llama_8b, total, least, most
):
    one_gpu(total - 1e9, total)
    options, env, _ = start(llama_8b)
    assert least <= options["gpu_memory_utilization"] <= most and options["max_model_len"] == -1
    assert env["CUDA_VISIBLE_DEVICES"] == "0" and "HIP_VISIBLE_DEVICES" not in env


def test_the_users_length_is_made_room_for_or_refused_with_the_arithmetic(one_gpu, start, llama_8b):
    one_gpu(45e9, 80e9)
    options, _, _ = start(llama_8b, max_model_len=131_072)
    assert 16.06e9 + 17.18e9 + 2e9 < 80e9 * options["gpu_memory_utilization"] < 45e9
    one_gpu(30e9, 80e9)
    with pytest.raises(EngineError, match=r"16\.1 of weights.* 17\.7 of cache for 131072.* 30 GB of 80 are"):
        LocalEngine(llama_8b, max_model_len=131_072)
    assert (
        start(llama_8b, max_model_len=131_072, gpu_memory_utilization=0.1)[0]["gpu_memory_utilization"] == 0.1
    )


def test_an_engine_with_a_gpu_of_its_own_keeps_vllms_defaults(simulated, start, llama_8b):
    options, env, _ = start(llama_8b)
    assert (
        env["CUDA_VISIBLE_DEVICES"] == "1"
        and not {"gpu_memory_utilization", "max_model_len"} & options.keys()
    )


@pytest.mark.parametrize(("gpus", "together"), [("11", False), ("12", True)])
def test_engines_on_one_gpu_start_one_after_the_other(simulated, start, tied, gpus, together, monkeypatch):
    monkeypatch.setattr(local, "fitted", lambda model, options, gpus: options)
    with ThreadPoolExecutor() as pool:
        both = pool.map(lambda n: start(tied, seed=n, env={"CUDA_VISIBLE_DEVICES": gpus[n]})[2], range(2))
        first, second = sorted(both)
    assert (second[0] < first[1]) == together


@pytest.mark.parametrize(
    ("inherited", "env", "expected"),
    [
        ({"HIP_VISIBLE_DEVICES": "4,5,6,7"}, {}, "5"),
        ({"HIP_VISIBLE_DEVICES": "4,5,6,7"}, {"CUDA_VISIBLE_DEVICES": "7"}, "7"),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, {"HIP_VISIBLE_DEVICES": "6"}, "6"),
    ],
)
def test_under_rocm_both_variables_name_the_same_gpus(
    simulated, start, tied, inherited, env, expected, monkeypatch
):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(os, "environ", {**os.environ, **inherited})
    given = start(tied, env=env)[1]
    assert given["HIP_VISIBLE_DEVICES"] == given["CUDA_VISIBLE_DEVICES"] == expected


def test_another_accelerator_gets_vllms_defaults_and_a_warning(start, tied, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("xpu"))
    options, env, _ = start(tied)
    assert (
        not {"dtype", "enforce_eager", "kv_cache_memory_bytes"} & options.keys()
        and "OMP_NUM_THREADS" not in env
    )
    assert "of the type xpu" in caplog.text
