"""Inside a worker: every tensor lands or the sync says so, and vLLM's own steps come in its own order."""

import asyncio

import numpy as np
import psutil
import pytest
from helpers import OVERLAY, gap, own_llm, perturb

from torchrl_vllm import EngineError, EnginePool, SyncError, WeightsError
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater

pytestmark = pytest.mark.newest


@pytest.fixture(scope="module")
def spied(tied):
    with own_llm(tied) as started:
        yield started


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("1.self_attn.k_proj.weight", "k_proj.weight did not reach"),
        ("model.norm.weight", "model.norm.weight did not reach"),
        ("repack", "down_proj got new weights, but its kernel still has the old"),
    ],
)
def test_a_write_that_is_lost_is_an_error(spied, model, how, message):
    llm, engine = spied
    with Updater(engine, model) as updater:
        updater.push_weights()
        llm.collective_rpc("sabotage", args=(how,))
        with pytest.raises(SyncError, match=message):
            updater.push_weights(perturb(model))
        with pytest.raises(EngineError, match="out of service"):
            engine.generate(["a"])
        llm.collective_rpc("sabotage", args=("nothing",))
        updater.push_weights()
        assert gap(engine, model) < 1e-4


def test_hooks_and_memory_in_vllms_order(spied, model):
    llm, engine = spied
    with Updater(engine, model) as updater:
        updater.push_weights()
        llm.collective_rpc("watch")
        update = ["load", "model's hook"]
        if OVERLAY:
            update = [
                "lend, reclaimable=True",
                "updating=True",
                "load",
                "parent's hook",
                "model's hook",
                "draft",
                "return",
            ]
        perturb(model.model.layers[0].mlp.down_proj)
        updater.push_weights()
        assert llm.collective_rpc("seen") == [update]
        llm.sleep(level=2)
        updater.push_weights(perturb(model))
        assert llm.collective_rpc("seen") == [["wake weights", *update, "wake kv_cache"]]
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        assert llm.collective_rpc("seen") == [["wake weights"]]
        updater.push_weights(perturb(model))
        assert llm.collective_rpc("seen") == [[*update, "wake kv_cache"]]
        assert gap(engine, model) < 1e-4


def test_a_kept_cache_is_not_lent_and_a_patch_runs_the_hooks_too(spied, model):
    llm, engine = spied
    with Updater(engine, model, cache="keep") as updater:
        updater.push_weights()
        llm.collective_rpc("watch")
        perturb(model.model.norm)
        updater.push_weights()
        expected = ["lend, reclaimable=False", "parent's hook", "model's hook", "draft", "return"]
        assert llm.collective_rpc("seen") == [expected if OVERLAY else ["model's hook"]]


def test_a_value_loaded_by_other_means_does_not_outlast_a_patch(spied, model):
    (llm, engine), norm = spied, model.model.layers[0].input_layernorm.weight.data
    with Updater(engine, model) as updater:
        for _ in range(3):
            norm[0] += 0.1
            updater.push_weights()
        llm.collective_rpc("load_by_other_means", args=("one value",))
        with pytest.raises(SyncError, match="input_layernorm"):
            updater.verify()
        norm[0] += 0.1
        updater.push_weights()
        patched = llm.collective_rpc("weights")
        updater.verify()
    with Updater(engine, model, delta=False) as updater:
        updater.push_weights()
    assert llm.collective_rpc("weights") == patched


def test_the_cache_is_emptied_before_the_load_and_in_connectors_too(spied, model, monkeypatch):
    llm, engine = spied
    calls, core = [], llm.llm_engine
    with Updater(engine, model) as updater:
        updater.push_weights()
        for name in ("reset_prefix_cache", "collective_rpc"):
            real = getattr(core, name)
            monkeypatch.setattr(
                core, name, lambda *a, f=real, **k: calls.append(k.get("reset_connector")) or f(*a, **k)
            )
        updater.push_weights(perturb(model))
    assert calls == [True, None]


def test_routed_experts_reach_a_row_as_they_were_in_each_turn(spied, monkeypatch):
    """No engine on a CPU gives them, so they are planted in its outputs: the token, and the turn."""
    llm, engine = spied
    step, messages = llm.llm_engine.step, []

    def step_with_experts():
        outputs = step()
        for output in outputs:
            tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids][:-1]
            output.outputs[0].routed_experts = np.array([[[t, len(messages)]] for t in tokens], np.int16)
        return outputs

    monkeypatch.setattr(llm.llm_engine, "step", step_with_experts)
    with EnginePool(engine) as pool:
        episode = pool.episode(max_tokens=4, ignore_eos=True)
        for text in "ab":
            messages.append({"role": "user", "content": text})
            messages.append(asyncio.run(episode.chat(messages)))
        [row] = episode.finish(0).unbind(0)
    tokens, turns = row["routed_experts"][:, 0].T
    assert tokens.tolist() == row["tokens", "full"][:-1].tolist()
    assert turns[row["masks", "all_assistant_mask"][1:]].tolist() == [1] * 4 + [3] * 4


def test_expert_load_balancing_is_refused(spied, model):
    llm, engine = spied
    llm.collective_rpc("set_eplb", args=(True,))  # The CPU build would not start with it.
    try:
        with Updater(engine, model) as updater, pytest.raises(WeightsError, match="without enable_eplb"):
            updater.push_weights()
    finally:
        llm.collective_rpc("set_eplb", args=(False,))


@pytest.mark.parametrize("wake", [True, False])
def test_a_server_serves_nobody_between_waking_and_its_new_weights(http_engine, model, wake, monkeypatch):
    client, paused = http_engine.backend._client, []
    post = client.post

    def watching(path, *arguments):
        reply = post(path, *arguments)
        label = client.get("/weight_info", 30)["weight_version"]
        paused.append(client.get("/is_sleeping", 30)["is_sleeping"] or label == str(version + 1))
        return reply

    with Updater(http_engine, model) as updater:
        version = updater.push_weights().version
        http_engine.sleep(level=2)
        with monkeypatch.context() as patch:
            patch.setattr(client, "post", watching)
            if wake:
                http_engine.wake_up()
            updater.push_weights(perturb(model))
    assert len(paused) > 5 and all(paused)
    assert gap(http_engine, model) < 1e-4


def test_a_local_engine_steps_on_the_thread_that_started_it(engines):
    def main_thread_seconds():
        return next(t.user_time for t in psutil.Process(engines[0].pid).threads() if t.id == engines[0].pid)

    before, total = main_thread_seconds(), psutil.Process(engines[0].pid).cpu_times().user
    engines[0].generate([[5]] * 8, max_tokens=100, ignore_eos=True)
    assert main_thread_seconds() - before > (psutil.Process(engines[0].pid).cpu_times().user - total) / 2
