"""One contract for every kind of engine."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from helpers import PROBES, SMALL, completion_gap, gap, is_gone, perturb, shared_files, tokenizer, wait_until

from torchrl_vllm import EngineError, EnginePool, HTTPEngine, LocalEngine, RayEngine, SyncError
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater


@pytest.fixture(scope="module")
def ray_engine(ray_cluster, tied):
    import ray

    def reserved():
        groups = ray.util.placement_group_table().values()
        return [group["bundles"][0]["CPU"] for group in groups if group["state"] == "CREATED"]

    with RayEngine(tied, dtype="float32", **SMALL) as engine:
        assert reserved() == [1]
        yield engine
    wait_until(lambda: not reserved())
    assert not psutil.pid_exists(engine.pid)


@pytest.fixture(params=["local", "ray_engine", "http_engine"])
def engine(request):
    return (
        request.getfixturevalue("engines")[0]
        if request.param == "local"
        else request.getfixturevalue(request.param)
    )


def test_generate_gives_one_stamped_completion_for_each_prompt_and_sample(engine, model):
    with Updater(engine, model) as updater:
        version = updater.push_weights().version
    completions = engine.generate(
        ["hello", [7, 8, 9]], n=2, max_tokens=5, allowed_token_ids=tokenizer().encode("abc")
    )
    assert [c.prompt_token_ids for c in completions] == [tokenizer().encode("hello")] * 2 + [[7, 8, 9]] * 2
    for completion in completions:
        assert (completion.version, completion.token_versions) == (version, [version] * 5)
        assert completion.finish_reason == "length"
        assert completion.text
        assert completion_gap(completion, model) < 1e-4
    assert (engine.version, engine.tensor_parallel_size) == (version, 1)


def test_sampling_options_arrive(engine):
    first, second = (
        engine.generate(["a"], seed=3, max_tokens=8, ignore_eos=True)[0].token_ids for _ in range(2)
    )
    assert first == second
    [stopped] = engine.generate(["a"], seed=3, max_tokens=8, stop_token_ids=[first[0]])
    assert (stopped.token_ids, stopped.finish_reason) == (first[:1], "stop")


def test_biases_arrive_and_alternatives_come_back(engine):
    [biased] = engine.generate(["a"], logit_bias={70: 100.0}, max_tokens=3)
    assert (biased.token_ids, biased.top_logprobs) == ([70] * 3, None)
    [greedy] = engine.generate(["abc"], logprobs=5, prompt_logprobs=2, temperature=0, max_tokens=2)
    for token, logprob, top in zip(greedy.token_ids, greedy.logprobs, greedy.top_logprobs, strict=True):
        assert len(top) == 5 and top[token] == logprob == max(top.values())
    scored = zip(greedy.prompt_token_ids[1:], greedy.top_prompt_logprobs, strict=True)
    assert [top[token] for token, top in scored] == greedy.prompt_logprobs


def test_default_engines_have_seeds_of_their_own(engines, ray_engine):
    assert len({engine.info.seed for engine in (*engines, ray_engine)}) == 3


def test_threads_and_pickled_copies_reach_the_same_engine(engine):
    expected = engine.score(PROBES)
    assert [len(scores) for scores in expected] == [len(probe) - 1 for probe in PROBES]
    with pickle.loads(pickle.dumps(engine)) as twin, ThreadPoolExecutor(8) as pool:
        for scores in pool.map(lambda handle: handle.score(PROBES), [engine, twin] * 8):
            assert scores[0] == pytest.approx(expected[0], abs=1e-5)
    assert engine.generate([]) == []
    assert len(engine.generate("still running")) == 1


@pytest.mark.parametrize(
    ("prompts", "sampling"),
    [
        ([[5], [10_000]], {}),
        ([[5] * 300], {}),
        (["a"], {"temperature": -1}),
        (["a"], {"max_token": 3}),
        ([5, 6], {}),
    ],
)
def test_a_bad_request_is_an_error_and_the_engine_lives(engine, prompts, sampling):
    with pytest.raises((ValueError, TypeError)):
        engine.generate(prompts, **sampling)
    assert len(engine.generate(["fine"])) == 1


@pytest.mark.parametrize("options", [{}, {"transport": "tcp"}, {"transport": "gloo"}], ids=str)
def test_one_updater_syncs_every_kind_at_once(engines, ray_engine, http_engine, model, options):
    fleet = [engines[1], ray_engine, http_engine]
    with Updater(fleet, model, **options) as updater:
        for _ in range(2):
            report = updater.push_weights(perturb(model))
            assert all(engine.version == report.version and gap(engine, model) < 1e-4 for engine in fleet)


def test_one_pool_spreads_over_every_kind(engines, ray_engine, http_engine, model):
    fleet = [engines[0], ray_engine, http_engine]
    with Updater(fleet, model) as updater, EnginePool(fleet) as pool:
        updater.push_weights()
        before = [engine.stats()["generated_tokens"] for engine in fleet]
        completions = pool.generate([[5, n] for n in range(12)], max_tokens=30, ignore_eos=True)
        assert all(completion_gap(completion, model) < 1e-4 for completion in completions)
        wait_until(lambda: all(e.stats()["generated_tokens"] > n for e, n in zip(fleet, before, strict=True)))


def test_a_ray_engine_that_can_never_fit_is_refused(ray_cluster, tied):
    with pytest.raises(EngineError, match="No node"):
        RayEngine(tied, num_cpus=100)


def test_a_failed_start_names_the_cause_and_leaves_nothing(tied):
    children = set(psutil.Process().children())
    with pytest.raises(EngineError, match="no_such_option"):
        LocalEngine(tied, no_such_option=1)
    assert set(psutil.Process().children()) <= children


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs an engine on the CPU")
def test_a_cpu_engine_compiles_nothing(engines, fault_folder):
    """Or its first request would need a C++ compiler, and outlast a short timeout."""
    for engine in engines:
        engine.generate(["hello"])
        assert psutil.Process(engine.pid).environ()["TORCHINDUCTOR_CACHE_DIR"] == str(
            fault_folder / "compiled"
        )
    assert not [path for path in (fault_folder / "compiled").rglob("*") if path.is_file()]


@pytest.mark.slow
def test_pipeline_parallel_with_a_tied_head(start_engines, tied, model):
    with start_engines((tied, 1, {"pipeline_parallel_size": 2})) as [engine]:
        shared = shared_files(engine.pid)
        family = psutil.Process(engine.pid).children(recursive=True)
        for options in ({}, {"transport": "gloo"}):
            with Updater(engine, model, **options) as updater:
                updater.push_weights(perturb(model))
                assert gap(engine, model) < 1e-4
        os.kill(psutil.Process(engine.pid).children()[-1].pid, signal.SIGKILL)
        with Updater(engine, model) as updater, pytest.raises(SyncError, match=f"pid {engine.pid}"):
            updater.push_weights()
    wait_until(lambda: all(is_gone(process.pid) for process in family))
    assert shared and not any(map(os.path.exists, shared))
    with pytest.raises(EngineError, match="closed"):
        engine.generate(["a"])


@pytest.mark.slow
def test_data_parallel_server(serve, tied, model):
    flags = ["--enable-scale-out", "--data-parallel-size", 2, "--api-server-count", 1]
    with serve(tied, *flags, VLLM_SERVER_DEV_MODE="1") as (url, _), HTTPEngine(url) as engine:
        assert engine.data_parallel_size == 2
        for options in ({}, {"transport": "gloo"}):
            with Updater(engine, model, **options) as updater:
                version = updater.push_weights(perturb(model)).version
                assert [peer.rank for peer in updater._fleet.sessions[0].workers] == [0, 1]
            for completion in engine.generate([[5, 6, 7]] * 16, max_tokens=8, ignore_eos=True):
                assert completion.version == version
                assert completion_gap(completion, model) < 1e-4


@pytest.mark.slow
def test_a_server_without_dev_mode_gets_the_command_to_restart_it(serve, tied):
    with serve(tied) as (url, _), pytest.raises(EngineError) as refusal:
        HTTPEngine(url)
    port = url.rpartition(":")[2]
    assert (
        f"VLLM_SERVER_DEV_MODE=1 vllm serve {tied} --enable-scale-out --host 127.0.0.1 --port {port}"
        in str(refusal.value)
    )
    with pytest.raises(EngineError, match="no server answers"):
        HTTPEngine(url)


@pytest.mark.newest
def test_a_wrong_api_key_is_named(server):
    with pytest.raises(EngineError, match="API key"):
        HTTPEngine(server[0], api_key="wrong")
