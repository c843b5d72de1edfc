"""Real engines whose workers, like the trainer, are on simulated GPUs."""

import contextlib
import json
import os
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
import toy_task
from helpers import gap, load, own_llm, perturb, perturb_few, torchrun
from peft import LoraConfig, get_peft_model
from simulated_gpu.runtime import outside

from torchrl_vllm import check
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.net.rpc import Caller
from torchrl_vllm.recipes import supervisor
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.grpo import train
from torchrl_vllm.worker.service import EngineService

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.fixture(scope="module")
def pair(untied):
    """An engine of two workers, on ``cuda:1`` and ``cuda:2``."""
    options = {"worker_extension_cls": "simulated_gpu.worker.Extension", "enable_lora": True}
    with own_llm(untied, 2, **options) as started:
        yield started


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def exact(engine, model):
    return gap(engine, model) < 1e-4


@pytest.mark.newest
def test_with_a_gpus_layout_no_layer_is_swapped_to_load(pair):
    assert pair[0].collective_rpc("layers_that_are_swapped") == [[], []]


@pytest.mark.newest
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_pause_copies_each_workers_share_from_pinned_memory_and_nothing_else(
    pair, simulated, untied, transport
):
    (llm, engine), model = pair, load(untied).cuda()
    with Updater(engine, model, transport=transport) as updater:
        for _ in range(3):
            perturb(model)
            simulated.clear()
            updater.push_weights()
            assert simulated["pinned to host"] == size_of(model) and not simulated["pageable to host"]
            for rank, (moved, contexts) in enumerate(llm.collective_rpc("last_pause")):
                assert moved.keys() == {"pinned to device"} and contexts == [1 + rank]
                assert 0.4 < moved["pinned to device"] / size_of(model) < 0.6
            assert exact(engine, model)
        assert updater.verify()[engine] < 1e-4


@pytest.mark.newest
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_pause_for_few_changes_copies_nothing_and_leaves_what_a_load_would(
    pair, simulated, untied, transport
):
    (llm, engine), model = pair, load(untied).cuda()
    with Updater(engine, model, transport=transport) as updater:
        updater.push_weights()
        for _ in range(3):
            updater.push_weights(perturb_few(model))
            assert llm.collective_rpc("last_pause") == [[{}, [1]], [{}, [2]]] and exact(engine, model)
        assert updater.verify()[engine] < 1e-4
    patched = llm.collective_rpc("weights")
    with Updater(engine, model, delta=False) as updater:
        updater.push_weights()
    assert llm.collective_rpc("weights") == patched


def test_a_patch_for_which_the_gpu_has_no_room_waits_on_the_host(pair, simulated, untied):
    (llm, engine), model = pair, load(untied).cuda()
    with Updater(engine, model) as updater:
        updater.push_weights()
        llm.collective_rpc("leave_room_for_patches", args=(0,))
        model.lm_head.weight.data[:, 0] += 1
        updater.push_weights()
        llm.collective_rpc("leave_room_for_patches", args=(1 << 30,))
    moved = sum(sum(own.values()) for own, _ in llm.collective_rpc("last_pause"))
    assert moved == (4 + 4) * len(model.lm_head.weight)  # A place and a value for each.
    assert exact(engine, model)


@pytest.mark.parametrize("options", [{"transport": "tcp", "staging": "none"}, {"transport": "nccl"}], ids=str)
def test_streams(pair, simulated, untied, options):
    engine, model = pair[1], load(untied).cuda()
    with Updater(engine, model, bucket_bytes=200_000, **options) as updater:
        updater.push_weights(perturb(model))
        assert exact(engine, model)


@pytest.mark.parametrize("how", ["merge", "adapter"])
def test_lora(pair, simulated, untied, how):
    llm, engine = pair
    model = get_peft_model(load(untied), LoraConfig(r=4, target_modules="all-linear")).cuda()
    trained = torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad)
    with Updater(engine, model, lora=how) as updater:
        for _ in range(3):
            perturb(trained)
            updater.push_weights()
            assert exact(engine, model)
        for rank, (moved, contexts) in enumerate(llm.collective_rpc("last_pause")):
            assert moved.keys() <= {"pinned to device"} and contexts == [1 + rank]
        assert updater.verify()[engine] < 1e-4


def test_check_passes_and_gives_the_weights_back(pair, simulated, untied, monkeypatch, capsys):
    engine, model = pair[1], perturb(load(untied))
    with Updater(engine, model) as updater:
        updater.push_weights()
    monkeypatch.setattr(check, "_local", lambda *_: pickle.loads(pickle.dumps(engine)))
    before = sum(pair[0].collective_rpc("bytes_to_host"))
    assert check.run(untied, 2, None, None, "auto") == 0 and exact(engine, model)
    stashed = sum(pair[0].collective_rpc("bytes_to_host")) - before
    assert stashed >= size_of(model)  # On the host, since the GPUs have no room for it.
    assert "on GPU\nThe trainer is on cuda:0" in capsys.readouterr().out


@pytest.mark.slow
def test_sharded_ranks(pair, untied):
    done = torchrun(Path(__file__).with_name("ranks.py"), untied, pickle.dumps([pair[1]]).hex())
    assert done.stdout.count("PASSED") == 2


def test_the_thread_that_steps_a_users_llm_is_on_that_users_gpu(pair, simulated):
    with torch.cuda.device(2), contextlib.closing(EngineService(pair[0], "127.0.0.1")) as service:
        assert service._run(torch.cuda.current_device, Caller()) == 2


def test_an_engine_resumes_only_when_its_other_streams_are_done(pair, simulated, untied):
    (llm, engine), model = pair, perturb(load(untied))
    llm.collective_rpc("repack_on_another_stream")
    with Updater(engine, model) as updater:
        updater.push_weights()
    assert exact(engine, model)


@pytest.mark.slow
def test_a_run_whose_engine_shares_its_gpu_by_turns(simulated, untied, tmp_path, monkeypatch, capsys):
    """A GPU of 4 GB holds a step of 2 GB or a waking engine, but not both."""
    started, local_engine = [], supervisor.LocalEngine

    def on_the_cpu(model, size, **options):
        started.append(dict(options))
        options |= {"worker_extension_cls": "simulated_gpu.worker.Extension", "enable_sleep_mode": False}
        with outside(), mock.patch.dict(os.environ, {"TORCHRL_VLLM_FIRST_GPU": "0"}):
            engine = local_engine(model, size, **options)
        started.append(mock.Mock(wraps=engine.sleep))
        engine.sleep = started[-1]
        return engine

    monkeypatch.setattr(supervisor, "LocalEngine", on_the_cpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("simulated_gpu.runtime.MEMORY", 4 * 10**9)
    monkeypatch.setattr("torchrl_vllm.recipes.memory.MemoryNeeds.peak", lambda *_: 2e9)
    keys = {
        "steps": 3,
        "sync.transport": "ipc",
        "rollout.samples_per_prompt": 4,
        "trainer.precision": "float32",
    }
    train(make_config(toy_task.settings(untied, tmp_path), keys, {"output_dir": str(tmp_path / "out")}))
    options, sleep = started
    assert options["enable_sleep_mode"] and options["max_model_len"] == 256 and sleep.call_count == 3
    assert "sleeps while the trainer steps" in capsys.readouterr().out
    lines = [json.loads(line) for line in (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()]
    assert [line["weight_version"] for line in lines] == [1, 2, 3]
    assert all(line["logprob_gap"] < 1e-4 < line["changed_share"] for line in lines)
