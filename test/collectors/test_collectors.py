"""After an update, every kind of collector yields the new version and the new model's log-probabilities."""

import contextlib
import functools
import os
import pickle
import sys

import pytest
from collector_parts import TokenEnv, batch_gap, chat_env, policy_for, policy_with_own_llm
from helpers import logprobs, perturb, run_python, tidying_after_vllm
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.collectors.distributed import RayCollector
from torchrl.collectors.llm import LLMCollector, RayLLMCollector

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode, vLLMPolicy
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater

APIS = ["weight_updater", "weight_sync_schemes"]
RAY = {"remote_configs": {"num_cpus": 1, "num_gpus": 0}, "sync": True}


def hook(api, updater):
    return {api: updater if api == "weight_updater" else {"policy": updater.as_scheme()}}


@contextlib.contextmanager
def running(collector):
    try:
        yield collector
    finally:
        collector.shutdown(**({"shutdown_ray": False} if isinstance(collector, RayCollector) else {}))


def check_updates(collector, updater, model, lag=0):
    """``lag`` is the number of batches that an asynchronous collector may have under way."""
    batches = iter(collector)
    next(batches)
    for form in (
        lambda: (),
        lambda: (model,),
        lambda: (TensorDict.from_module(model),),
        lambda: (model.state_dict(),),
    ):
        perturb(model)
        collector.update_policy_weights_(*form())
        batch = [next(batches) for _ in range(1 + lag)][-1]
        assert set(batch["weight_version"].view(-1).tolist()) - {-1} == {updater.last_report.version}
        assert batch_gap(batch, model) < 1e-4


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector, MultiAsyncCollector, RayCollector])
def test_general_collectors(request, engines, model, kind, api):
    if kind is RayCollector:
        request.getfixturevalue("ray_cluster")
    options = {
        "frames_per_batch": 2,
        "total_frames": 1000,
        "trust_policy": True,
        **(RAY if kind is RayCollector else {}),
    }
    with Updater(None, model) as updater:
        envs = TokenEnv if kind is Collector else [TokenEnv]
        with running(
            kind(envs, policy=policy_for(api, engines), **options, **hook(api, updater))
        ) as collector:
            check_updates(collector, updater, model, lag=3 if kind is MultiAsyncCollector else 0)
        assert set(updater.engines) == set(engines)


DISTRIBUTED = """
import pickle, sys
from collector_parts import TokenEnv, policy_for
from helpers import load
from torchrl.collectors import distributed
from torchrl_vllm import vLLMRemoteWeightUpdater

if __name__ == "__main__":
    import atexit, multiprocessing.util
    atexit.register(lambda: [child.kill() for child in multiprocessing.active_children()])  # After a failure.
    from test_collectors import check_updates, hook, running

    engine, path, kind, api, port = pickle.loads(bytes.fromhex(sys.argv[1]))
    model = load(path)
    with vLLMRemoteWeightUpdater(None, model) as updater:
        options = {"frames_per_batch": 2, "total_frames": 1000, "launcher": "mp", "sync": True, "tcp_port": port}
        collector = getattr(distributed, kind)([TokenEnv], policy_for(api, [engine]), **options, **hook(api, updater))
        with running(collector):
            check_updates(collector, updater, model, lag=2)
    print("checked")
"""


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("kind", ["RPCCollector", "DistributedCollector"])
@pytest.mark.slow
def test_collectors_with_a_process_group_of_their_own(engines, tied, tmp_path, kind, api, port):
    (tmp_path / "driver.py").write_text(DISTRIBUTED)
    arguments = pickle.dumps((engines[0], tied, kind, api, port)).hex()
    env = {"PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path])}
    assert "checked" in run_python(tmp_path / "driver.py", arguments, env=env, timeout=200).stdout


@pytest.mark.slow
def test_engines_of_two_tp_sizes_inside_a_ray_collectors_workers(ray_cluster, tied, model):
    with (
        tidying_after_vllm() as (folder, note_files),
        Updater(None, model=model, transport="tcp") as updater,
    ):
        factories = [functools.partial(policy_with_own_llm, tied, size, folder) for size in (1, 2)]
        options = {"frames_per_batch": 4, "total_frames": 1000, "trust_policy": True, **RAY}
        options["collector_kwargs"] = [{}, {}]  # By default TorchRL shares one dict, and so one factory.
        with running(
            RayCollector([TokenEnv] * 2, policy_factory=factories, weight_updater=updater, **options)
        ) as collector:
            check_updates(collector, updater, model)
            note_files()
            assert [engine.tensor_parallel_size for engine in updater.engines] == [1, 2]


@pytest.mark.parametrize("kind", [LLMCollector, RayLLMCollector])
def test_llm_collectors(request, engines, model, kind):
    options = {"dialog_turns_per_batch": 2, "reset_at_each_iter": True}
    if kind is RayLLMCollector:
        request.getfixturevalue("ray_cluster")
        options["remote_config"] = {"num_cpus": 1}
    policy = vLLMPolicy(engines, generate_kwargs={"max_new_tokens": 4})
    with Updater(None, model) as updater, ReplayBufferNode(8) as node:
        buffer = RemoteReplayBuffer(node.serve())
        with running(kind(chat_env, policy=policy, weight_updater=updater, **options)) as collector:
            batches = iter(collector)
            for weights in (None, model, model.state_dict()):
                perturb(model)
                collector.update_policy_weights_(weights)
                batch = next(batches).reshape(-1)
                stored = buffer[buffer.extend(batch)]
                for row, kept in zip(batch.unbind(0), stored.unbind(0), strict=True):
                    assert kept["weight_version"] == updater.last_report.version
                    expected = logprobs(model, kept["tokens", "full"].tolist())
                    assert (kept["log_probs", "full"][1:] - expected).abs().max() < 1e-4
                    assert kept["text", "response"] == row["text", "response"]
                    assert list(kept["history"].full.content) == list(row["history"].full.content)


def test_we_raise_no_deprecation_warning(cold):
    script = "import torchrl.collectors, warnings; warnings.simplefilter('error', DeprecationWarning)\n"
    run_python("-c", script + "import torchrl_vllm as t; t.vLLMRemoteWeightUpdater([]).as_scheme()")
