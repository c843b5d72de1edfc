"""After a sync, engines give the trainer's log-probabilities; a sync that cannot is refused by name."""

import copy
import os
import threading

import psutil
import pytest
import torch
from helpers import PROBES, completion_gap, gap, load, perturb, wait_until

from torchrl_vllm import SyncError, WeightsError
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.sync.delivery import Delivery

MODES = {
    "shm": {"transport": "shm"},
    "tcp": {"transport": "tcp", "bucket_bytes": 50_000},
    "gloo": {"transport": "gloo", "bucket_bytes": 50_000},
}
modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
K = "model.layers.0.self_attn.k_proj.weight"


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@modes
@pytest.mark.parametrize(("path", "fleet"), [("tied", "engines"), ("untied", "lora_engines")])
@pytest.mark.newest
def test_engines_of_two_tp_sizes_match_over_three_syncs(request, mode, path, fleet):
    engines, model = request.getfixturevalue(fleet), load(request.getfixturevalue(path))
    first = max(engine.version for engine in engines) + 1
    with Updater(engines, model, **mode) as updater:
        for version in range(first, first + 3):
            perturb(model)
            assert all(gap(engine, model) > 1e-2 for engine in engines)
            report = updater.push_weights()
            assert (report.version, report.failed) == (version, {})
            assert 0 < report.stall_seconds <= report.seconds
            for engine in engines:
                assert engine.version == version
                assert gap(engine, model) < 1e-4


@pytest.mark.gpu(3)
def test_nccl(start_engines, tied):
    model = load(tied).cuda()
    on = [{"env": {"CUDA_VISIBLE_DEVICES": str(gpu)}, "enforce_eager": False} for gpu in (1, 2)]
    with start_engines(*((tied, 1, options) for options in on)) as engines:  # noqa: SIM117
        with Updater(engines, model, transport="nccl") as updater:
            for _ in range(3):
                perturb(model)
                updater.push_weights()
                assert all(gap(engine, model) < 5e-3 for engine in engines)
            os.kill(engines[0].pid, 9)
            assert list(updater.push_weights(perturb(model)).failed) == [engines[0]]
            assert gap(engines[1], model) < 5e-3


@pytest.mark.gpu(1)
@pytest.mark.parametrize("transport", ["ipc", "shm"])
def test_a_colocated_engine_with_cuda_graphs_sleeps_while_the_trainer_steps(start_engines, tied, transport):
    model, options = load(tied).cuda(), {"enforce_eager": False, "enable_sleep_mode": True}
    with (
        start_engines((tied, 1, options)) as [engine],
        Updater(engine, model, transport=transport) as updater,
    ):
        for _ in range(3):
            engine.sleep(level=2)
            updater.push_weights(perturb(model))
            assert completion_gap(engine.generate([[5, 6]], max_tokens=8, ignore_eos=True)[0], model) < 5e-3


@modes
@pytest.mark.newest
def test_a_cached_prompt_gets_the_new_answer(engines, model, mode):
    prompt = list(range(10, 210))  # Longer than a block of the prefix cache.
    with Updater(engines, model, **mode) as updater:
        for engine in engines:
            engine.generate([prompt], max_tokens=4)
        report = updater.push_weights()
        for engine in engines:
            [completion] = engine.generate([prompt], max_tokens=4, ignore_eos=True)
            assert completion.version == report.version
            assert completion_gap(completion, model) < 1e-4


@modes
@pytest.mark.parametrize("name", [K, "model.embed_tokens.weight", "model.norm.weight"])
@pytest.mark.newest
def test_one_changed_tensor_costs_one_layer(engines, model, mode, name):
    """Also when it is one part of a fused layer, or tied to the head."""
    with Updater(engines, model, **mode) as updater:
        updater.push_weights()
        model.get_parameter(name).data.mul_(3)
        assert updater.push_weights().bytes_sent < size_of(model) / 2
        assert all(gap(engine, model) < 1e-4 for engine in engines)
        assert updater.push_weights().bytes_sent == 0
        assert all(gap(engine, model) < 1e-4 for engine in engines)


@pytest.mark.parametrize(("delta", "low", "high"), [("auto", 0.005, 0.0125), (False, 1, 1.01)])
def test_a_delta_carries_only_what_changed(engines, model, delta, low, high):
    with Updater(engines, model, transport="tcp", delta=delta) as updater:
        updater.push_weights()
        for parameter in model.parameters():
            parameter.data.view(-1)[::100] += 0.5
        assert low <= updater.push_weights().bytes_sent / size_of(model) < high
        assert all(gap(engine, model) < 1e-4 for engine in engines)


@pytest.mark.parametrize("mode", ["tcp", "gloo"])
def test_tp_ranks_together_receive_the_model_once(engines, model, mode):
    with Updater(engines[1], model, **MODES[mode]) as updater:
        assert 1 <= updater.push_weights().bytes_sent / size_of(model) < 1.02


@modes
def test_control_calls_do_not_grow_with_tensors_or_buckets(engines, model, mode, monkeypatch):
    client, calls = engines[1].backend._client, []
    ask = client.ask
    with Updater(engines, model, **mode) as updater:
        updater.push_weights()
        monkeypatch.setattr(
            client, "ask", lambda request, timeout: calls.append(request.op) or ask(request, timeout)
        )
        updater.push_weights(perturb(model))
    assert calls == ["commit_turn", "end_sync"]


@modes
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({K: None}, f"needs {K}"),
        ({"model.norm.weight": None}, "needs model.norm.weight"),
        ({"model.extra.weight": torch.ones(2)}, "no place for model.extra.weight"),
        ({K.replace("weight", "bias"): torch.ones(64)}, "no place for .*k_proj.bias"),
        ({K: torch.ones(70, 128)}, rf"expects {K} of shape \(64, 128\) but the trainer has \(70, 128\)"),
        ({K: torch.ones(60, 128)}, rf"expects {K} of shape \(64, 128\) but the trainer has \(60, 128\)"),
        ({K: torch.full((64, 128), torch.nan)}, f"{K} holds NaN"),
        ({"model.norm.weight": torch.full((128,), torch.inf)}, "model.norm.weight holds NaN or infinity"),
        ({"lm_head.weight": torch.ones(300, 128)}, "ties lm_head.weight to model.embed_tokens.weight"),
    ],
)
def test_bad_weights_are_refused_by_name_and_change_nothing(engines, model, mode, change, message):
    with Updater(engines, model, **mode) as updater:
        version = updater.push_weights().version
        newer = perturb(copy.deepcopy(model))
        with pytest.raises(WeightsError, match=message):
            updater.push_weights({k: v for k, v in {**newer.state_dict(), **change}.items() if v is not None})
        assert all(engine.version == version and gap(engine, model) < 1e-4 for engine in engines)
        assert updater.push_weights(newer).version == version + 1
        assert all(gap(engine, newer) < 1e-4 for engine in engines)


def test_a_resized_vocabulary_is_refused(engines, model):
    model.resize_token_embeddings(308)
    with Updater(engines, model) as updater, pytest.raises(WeightsError, match=r"embed_tokens.*\(308, 128\)"):
        updater.push_weights()


def test_a_named_port_is_used_and_a_taken_one_is_an_error(engines, model, port):
    with Updater(engines[0], model, master_address="127.0.0.1", master_port=port, transport="tcp") as updater:
        updater.push_weights()
        listening = {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        assert ("127.0.0.1", port) in listening
        with Updater(engines[1], model, master_port=port) as other, pytest.raises(OSError, match=f":{port}"):
            other.push_weights()


def test_a_second_updater_is_refused_until_the_first_closes(engines, model):
    with Updater(engines[0], model) as first, Updater(engines[0], model) as second:
        version = first.push_weights().version
        with pytest.raises(SyncError, match=f"already belongs to updater .* of process {os.getpid()}"):
            second.push_weights()
        assert first.push_weights().version == version + 1
        first.close()
        assert second.push_weights().version == version + 2


@modes
def test_add_engine_gives_the_published_weights_not_the_live_ones(engines, model, mode):
    with Updater(engines, model, **mode) as updater:
        updater.push_weights()
        updater.remove_engine(engines[1])
        version = updater.push_weights(perturb(model)).version
        assert engines[1].version == version - 1
        published = copy.deepcopy(model)
        perturb(model)
        updater.add_engine(engines[1])
        assert [engine.version for engine in engines] == [version, version]
        assert gap(engines[1], published) < 1e-4
        updater.push_weights()
        assert all(gap(engine, model) < 1e-4 for engine in engines)


def test_an_engine_joins_a_host_whose_shadow_has_lost_its_owner(engines, model):
    with Updater(engines, model, transport="tcp") as updater:
        updater.push_weights()
        updater.remove_engine(engines[0])
        updater.add_engine(engines[0])
        assert gap(engines[0], model) < 1e-4


@modes
def test_a_background_push_is_a_snapshot_and_a_newer_one_supersedes_the_queued(
    engines, model, mode, monkeypatch
):
    gate, run = threading.Event(), Delivery.run
    with Updater(engines, model, **mode) as updater:
        version = updater.push_weights().version
        monkeypatch.setattr(Delivery, "run", lambda *arguments: gate.wait(60) and run(*arguments))
        futures = [updater.push_weights(perturb(model), wait=False) for _ in range(4)]
        last = copy.deepcopy(model)
        perturb(model)
        assert [engine.version for engine in engines] == [version, version]
        gate.set()
        assert [future.result(60).version - version for future in futures] == [1, 2, 2, 2]
        assert all(gap(engine, last) < 1e-4 for engine in engines)


@pytest.mark.parametrize("flaw", ["nan", "untied", "integer"])
def test_a_refused_background_push_costs_the_earlier_ones_nothing(engines, model, flaw, monkeypatch):
    gate, run = threading.Event(), Delivery.run

    def weights():
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    with Updater(engines, model) as updater:
        version = updater.push_weights(weights()).version
        monkeypatch.setattr(Delivery, "run", lambda *arguments: gate.wait(60) and run(*arguments))
        futures = [updater.push_weights(perturb(model) and weights(), wait=False) for _ in range(2)]
        bad = weights()
        if flaw == "integer":
            bad[K] = bad[K].int()
            gate.set()  # Other tensors need a new agreement, which waits for the pushes under way.
        else:
            bad[K if flaw == "nan" else "lm_head.weight"] += torch.nan if flaw == "nan" else 1
        with pytest.raises(WeightsError, match={"nan": "NaN", "untied": "ties", "integer": "int32"}[flaw]):
            updater.push_weights(bad, wait=False)
        threading.Timer(0.2, gate.set).start()
    assert [future.result(0).version - version for future in futures] == [1, 2]
    assert all(gap(engine, model) < 1e-4 for engine in engines)


def test_verify_tells_a_changed_trainer_from_a_synced_one(engines, model):
    with Updater(engines, model) as updater:
        updater.push_weights()
        assert max(updater.verify().values()) < 1e-5
        perturb(model.model.layers[1].mlp.down_proj)
        with pytest.raises(SyncError, match=r"engine 1.*differs from the trainer"):
            updater.verify()


@pytest.mark.parametrize("mode", ["shm", "tcp", "gloo"])
@pytest.mark.slow
def test_many_syncs_leave_resources_flat(engines, model, mode):
    """The slack is for other libraries' threads; a leak would add one for each sync."""
    processes = [psutil.Process(), psutil.Process(engines[0].pid)]

    def usage():
        threading.Event().wait(0.3)
        shared = [sum("memfd:torchrl" in m.path for m in p.memory_maps(grouped=False)) for p in processes]
        return [p.num_fds() for p in processes], [p.num_threads() for p in processes], shared

    before, threads = usage(), threading.active_count()
    with Updater(engines[0], model, **{**MODES[mode], "bucket_bytes": 1 << 20}) as updater:
        for step in range(180):
            updater.push_weights(perturb(model, 0.001))
            if step == 12:
                settled, memory = usage(), [p.memory_info().rss for p in processes]
        for now, then in zip(usage(), settled, strict=True):
            assert all(a <= b + 8 for a, b in zip(now, then, strict=True))
        assert all(p.memory_info().rss - rss < 30 << 20 for p, rss in zip(processes, memory, strict=True))
    assert len(engines[0].score(PROBES)) == 2
    wait_until(lambda: threading.active_count() <= threads, 10)
    wait_until(lambda: usage()[2][1] == 0 and usage()[2][0] <= before[2][0], 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transport": "udp"}, "transport must be one of"),
        ({"delta": True, "staging": "none"}, "needs a shadow"),
        ({"transport": "gloo", "staging": "host"}, 'Write transport="tcp" to keep staging="host"'),
        ({"transport": "nccl", "staging": "host"}, 'Write transport="tcp" to keep staging="host"'),
        ({"transport": "gloo", "delta": True}, 'Write transport="tcp" to keep delta=True'),
        ({"timeout": 0}, "timeout must be positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Updater([], **options)


def test_the_first_rank_may_listen_on_another_address_than_it_gives_out(engines, model, port):
    addresses = {"master_address": "localhost", "bind_address": "127.0.0.1", "port_range": (port, port)}
    with Updater(engines[0], model, transport="tcp", **addresses) as updater:
        updater.push_weights()
        assert updater._fleet.sessions[0].address.endswith(f"@localhost:{port}")
        assert list(updater._fleet.listeners._open) == ["127.0.0.1"]
        assert gap(engines[0], model) < 1e-4


@pytest.mark.parametrize("ports", [29600, (2, 1), (0, 5), ("1", "2"), range(29600, 29700)])
def test_a_wrong_port_range_is_refused(ports):
    with pytest.raises(ValueError, match="a first and a last port"):
        Updater([], port_range=ports)
