"""Whatever happens to an engine, the others finish the sync, and it serves one whole version or nothing."""

import copy
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chaos
import faults
import msgspec
import pytest
import torch
from helpers import ROOT, completion_gap, gap, is_gone, logprobs, perturb, run_python, wait_until

from torchrl_vllm import EngineError, SyncError, vLLMPolicy
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater

MODES = {
    "shm": {"transport": "shm"},
    "tcp": {"transport": "tcp", "bucket_bytes": 200_000},
    "gloo": {"transport": "gloo", "bucket_bytes": 200_000},
    "pulled stream": {"transport": "tcp", "staging": "none", "bucket_bytes": 200_000},
}


def assert_whole_or_nothing(engine, versions):
    try:
        [completion] = engine.generate([[5, 6, 7]], max_tokens=3, ignore_eos=True)
    except EngineError as error:
        assert "out of service" in str(error)
    else:
        assert completion_gap(completion, versions[completion.version]) < 1e-4


@pytest.mark.parametrize(
    ("mode", "phase", "action"),
    [
        *(
            (mode, *fault)
            for mode in MODES
            for fault in [("load", "raise"), ("finish", "raise"), ("load", "cut")]
        ),
        # Each of these waits out the timeout. benchmarks/chaos.py has the other pairs.
        ("shm", "load", "hang"),
        ("tcp", "load", "freeze"),
        ("gloo", "load", "freeze"),
        ("pulled stream", "load", "hang"),
    ],
)
@pytest.mark.slow
def test_one_tp_worker_fails(engines, model, fault_folder, mode, phase, action):
    survivor, victim = engines
    worker = faults.worker_pids(fault_folder, victim.pid)[-1]
    with Updater(engines, model, timeout=6, **MODES[mode]) as updater:
        versions = {updater.push_weights().version: copy.deepcopy(model)}
        faults.arm(fault_folder, worker, phase, action)
        try:
            report = updater.push_weights(perturb(model))
        finally:
            faults.thaw(fault_folder, worker)
        versions[report.version] = copy.deepcopy(model)
        assert list(report.failed) == [victim]
        assert "engine 1" in str(report.failed[victim])
        if action == "raise":
            assert "in _fire" in str(report.failed[victim])  # The worker's own traceback.
        assert survivor.version == report.version
        assert gap(survivor, model) < 1e-4
        assert_whole_or_nothing(victim, versions)
        assert updater.push_weights(perturb(model)).failed == {}
        assert all(gap(engine, model) < 1e-4 for engine in engines)


@pytest.mark.parametrize("mode", ["shm", "tcp"])
@pytest.mark.parametrize("action", ["raise", "cut", "freeze"])
def test_a_hosts_receiver_fails_before_commit(engines, model, fault_folder, mode, action, caplog):
    victim, survivor = engines
    with Updater(engines, model, timeout=6, **MODES[mode]) as updater:
        version, old = updater.push_weights().version, copy.deepcopy(model)
        faults.arm(fault_folder, victim.pid, "receive", action)
        try:
            report = updater.push_weights(perturb(model))
        finally:
            faults.thaw(fault_folder, victim.pid)
        assert list(report.failed) == [victim]
        assert "did not reach engine 0" in caplog.text
        assert (victim.version, survivor.version) == (version, version + 1)
        assert gap(victim, old) < 1e-4
        assert gap(survivor, model) < 1e-4
        updater.add_engine(victim)
        assert gap(victim, model) < 1e-4


@pytest.mark.parametrize("mode", ["tcp", "gloo", "pulled stream"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_flipped_bit_is_caught_and_sent_again(engines, model, fault_folder, mode, sparse):
    with Updater(engines, model, **MODES[mode]) as updater:
        updater.push_weights()
        faults.arm(fault_folder, engines[0].pid, "receive", "flip")
        for parameter in model.parameters():
            parameter.data.view(-1)[:: 100 if sparse else 1] += 0.01
        report = updater.push_weights()
        assert faults.disarm(fault_folder, engines[0].pid, "receive") and report.failed == {}
        assert all(gap(engine, model) < 1e-4 for engine in engines)


def test_a_killed_engine_is_named_and_routed_around(engines, start_engines, tied, model, fault_folder):
    from tensordict import TensorDict

    with start_engines((tied, 1, faults.options(fault_folder))) as [doomed]:
        fleet = [doomed, engines[0]]
        policy = vLLMPolicy(fleet, input_mode="tokens", generate_kwargs={"max_new_tokens": 2})
        with Updater(fleet, model, **MODES["gloo"], timeout=200) as updater:
            updater.push_weights()
            faults.arm(fault_folder, doomed.pid, "receive", "kill")
            report = updater.push_weights(perturb(model))
            assert list(report.failed) == [doomed]
            assert gap(engines[0], model) < 1e-4
            out = policy(TensorDict({("tokens", "prompt"): torch.arange(5, 17).view(4, 3)}, [4]))
            assert out["weight_version"].tolist() == [report.version] * 4
        with Updater(fleet, model, min_engines=2) as updater:
            with pytest.raises(SyncError, match=f"min_engines=2.*\n.*pid {doomed.pid}"):
                updater.push_weights()
            assert engines[0].version == report.version
        assert "killed by SIGKILL" in str(report.failed[doomed])
        with pytest.raises(EngineError, match=f"(?s)pid {doomed.pid}.*SIGKILL.*last output") as failure:
            doomed.generate(["hello"])
    log = Path(re.search(r"kept at (\S+)", str(failure.value))[1])
    assert tied in log.read_text()
    log.unlink()


def test_an_engine_whose_name_stops_resolving_fails_alone(engines, model, monkeypatch):
    lost, resolve = pickle.loads(pickle.dumps(engines[1])), socket.getaddrinfo
    lost.backend.host = "lost.invalid"

    def getaddrinfo(host, *arguments, **options):
        if host == "lost.invalid":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    with Updater([lost, engines[0]], model) as updater:
        for _ in range(3):
            report = updater.push_weights(perturb(model))
            assert "lost.invalid cannot be found" in str(report.failed[lost])
            assert gap(engines[0], model) < 1e-4


BUSY_OWNER = """
import os, sys, threading, time
from helpers import SMALL, gap, load, perturb
from torchrl_vllm.engines.local import engine_defaults

defaults, env = engine_defaults(sys.argv[1], 1)
os.environ.update(env, VLLM_ENABLE_V1_MULTIPROCESSING="0")
from vllm import LLM, SamplingParams
from torchrl_vllm import vLLMRemoteWeightUpdater

llm, model = LLM(sys.argv[1], **{**defaults, **SMALL}), load(sys.argv[1])
step = llm.llm_engine.step
updater = vLLMRemoteWeightUpdater(llm, model, timeout=3)
for _ in ("before it is connected", "afterwards"):
    llm.llm_engine.step = lambda: time.sleep(0.1) or step()
    request = (["hello"], SamplingParams(max_tokens=60, ignore_eos=True))
    (owner := threading.Thread(target=llm.generate, args=request)).start()
    time.sleep(0.5)
    assert updater.push_weights(perturb(model)).failed == {}
    owner.join()
    assert gap(updater.engines[0], model) < 1e-4
"""


@pytest.mark.slow
def test_a_users_own_llm_may_be_busy_for_longer_than_the_timeout(tied):
    run_python("-c", BUSY_OWNER, tied)


@pytest.mark.parametrize("kind", ["local", "http"])
@pytest.mark.parametrize("in_flight", ["wait", "abort", "keep"])
@pytest.mark.newest
def test_requests_in_flight(request, engines, model, kind, in_flight):
    engine = engines[0] if kind == "local" else request.getfixturevalue("http_engine")
    with Updater(engine, model, in_flight=in_flight) as updater, ThreadPoolExecutor() as pool:
        old = updater.push_weights().version
        versions = {old: copy.deepcopy(model), old + 1: perturb(model)}
        running = pool.submit(engine.generate, [[5, 6, 7]] * 8, max_tokens=250, ignore_eos=True)
        wait_until(lambda: engine.status(5).load)
        for _ in range(3):  # These run beside the long requests, which are then well under way.
            engine.generate([[5]], max_tokens=2)
        updater.push_weights()
        completion = running.result(60)[0]
    assert completion.finish_reason == ("abort" if in_flight == "abort" else "length")
    assert completion.version == old
    if in_flight != "abort":
        assert set(completion.token_versions) == ({old, old + 1} if in_flight == "keep" else {old})
        expected = {v: logprobs(m, [5, 6, 7, *completion.token_ids])[2:] for v, m in versions.items()}
        for index, version in enumerate(completion.token_versions):
            assert abs(expected[version][index] - completion.logprobs[index]) < 1e-4


@pytest.mark.parametrize("kind", ["local", "http"])
@pytest.mark.parametrize("wake", [True, False])
@pytest.mark.newest
def test_an_engine_that_slept_serves_nothing_until_it_is_synced(request, engines, model, kind, wake):
    engine = engines[0] if kind == "local" else request.getfixturevalue("http_engine")
    with Updater(engine, model) as updater:
        updater.push_weights()
        engine.sleep(level=2)
        if wake:
            engine.wake_up()
        with pytest.raises(EngineError, match="out of service"):
            engine.generate(["hello"])
        updater.add_engine(engine)
        assert gap(engine, model) < 1e-4


def test_a_server_put_to_sleep_behind_our_back_serves_nothing(http_engine, model):
    with Updater(http_engine, model) as updater:
        updater.push_weights()
        http_engine.backend._client.post("/sleep?level=2", 30)
        http_engine.backend._client.post("/wake_up", 30)
        wait_until(lambda: not http_engine.status(5).state.serving)
        with pytest.raises(EngineError, match="out of service"):
            http_engine.generate(["hello"])
        updater.push_weights()
        assert gap(http_engine, model) < 1e-4


DYING_TRAINER = """
import os, pickle, sys
from helpers import load, shared_files
from torchrl_vllm import LocalEngine, vLLMRemoteWeightUpdater
from torchrl_vllm.sync.session import Session

engines, path = pickle.loads(bytes.fromhex(sys.argv[1]))
own = LocalEngine(path, kv_cache_memory_bytes=16 << 20)
print("started", own.pid, own._child._folder, *shared_files(own.pid), flush=True)
Session.states = lambda self: os.kill(os.getpid(), 9)  # The server is paused at this point.
vLLMRemoteWeightUpdater([*engines, own], load(path)).push_weights()
"""


def test_engines_outlive_a_killed_trainer_but_its_own_do_not(engines, http_engine, tied, model):
    fleet = [engines[1], http_engine]
    version = max(engine.version for engine in fleet)
    command = [sys.executable, "-c", DYING_TRAINER, pickle.dumps((fleet, tied)).hex()]
    done = subprocess.run(command, cwd=ROOT / "test", stdout=subprocess.PIPE, text=True, timeout=300)
    assert done.returncode == -signal.SIGKILL
    _, pid, folder, *shared = done.stdout.splitlines()[-1].split()
    assert [len(engine.generate(["hello"])) for engine in fleet] == [1, 1]
    assert http_engine.version == version + 1
    with Updater(fleet, model) as successor:
        assert successor.push_weights().version == version + 2
    assert all(gap(engine, model) < 1e-4 for engine in fleet)
    wait_until(lambda: is_gone(int(pid)))
    assert not os.path.exists(folder)
    assert not any(map(os.path.exists, shared))


def test_stray_connections_change_nothing(engines, model):
    with Updater(engines[0], model, **MODES["gloo"]) as updater:
        pickle.dumps(updater)
        updater.push_weights()
        [listener] = updater._fleet.listeners._open.values()
        store = updater._fleet.group[1].address.port
        ports = [
            listener.address.port,
            updater._callbacks.address.port,
            engines[0].backend._client.address.port,
        ]
        for port in [*ports, store]:
            for junk in (
                b"",
                b"GET / HTTP/1.1\r\n\r\n" * 9,
                pickle.dumps({"method": "sleep"}) * 9,
                bytes(4096),
            ):
                with socket.create_connection(("127.0.0.1", port), 5) as stray:
                    stray.sendall(junk)
        assert updater.push_weights(perturb(model)).failed == {}
        assert gap(engines[0], model) < 1e-4


@pytest.mark.slow
def test_a_short_chaos_campaign(engines, tied, fault_folder):
    outcome = chaos.Campaign(engines, tied, fault_folder, replace=None, seed=1, timeout=6).run(10, kills=0)
    assert outcome["faults"] == 10 and outcome["completions"] > 10
    assert outcome["wrong"] == 0


@pytest.mark.parametrize(("ours", "older"), [(1, "trainer"), (1000, "engine")])
def test_releases_that_differ_say_which_side_to_upgrade(engines, model, monkeypatch, ours, older):
    for module in ("fleet", "session"):
        monkeypatch.setattr(f"torchrl_vllm.sync.{module}.VERSION", ours)
    with Updater(engines[0], model) as updater, pytest.raises(SyncError, match=f"where the {older} runs"):
        updater.push_weights()


def test_a_collective_between_other_torch_releases_becomes_a_pull(engines, model, monkeypatch, caplog):
    with Updater(engines[0], model, **MODES["gloo"]) as updater:
        updater.push_weights()
        worker = updater._fleet.sessions[0].workers[0]
        monkeypatch.setattr(worker, "machine", msgspec.structs.replace(worker.machine, torch="2.1.0"))
        with caplog.at_level("INFO", "torchrl_vllm"):
            report = updater.push_weights(perturb(model))
        assert "Upgrade torch where the engine runs" in caplog.text
        assert f"{report.bytes_sent:,} bytes sent" in caplog.text
        assert gap(engines[0], model) < 1e-4
