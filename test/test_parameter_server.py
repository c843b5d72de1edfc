"""The trainer publishes and goes on; engines are pushed to, or pull."""

import copy
import os
import pickle
import signal
import threading

import pytest
from helpers import gap, perturb, wait_until

from torchrl_vllm import EngineError, ParameterServer, SyncError, WeightsError
from torchrl_vllm.engines.attached import address_of
from torchrl_vllm.protocol.parameter_server import DeliverLatest


@pytest.mark.parametrize("under_ray", [False, True])
def test_subscribers_and_pullers(request, engines, model, under_ray):
    subscriber, puller = engines
    options = {"namespace": "weights"} if under_ray else {}
    if under_ray:
        request.getfixturevalue("ray_cluster")
    with ParameterServer([subscriber], transport="tcp", **options) as server:
        assert server.pull(puller) == 0
        before = puller.version
        first = server.publish(model)
        wait_until(lambda: subscriber.version == first)
        assert gap(subscriber, model) < 1e-4
        os.kill(subscriber.pid, signal.SIGSTOP)
        try:
            assert [server.publish(perturb(model)) for _ in range(5)] == list(range(first + 1, first + 6))
            latest = copy.deepcopy(model)
            perturb(model)
            assert puller.version == before
            assert pickle.loads(pickle.dumps(server)).pull(puller) == puller.version == server.version
            assert gap(puller, latest) < 1e-4
        finally:
            os.kill(subscriber.pid, signal.SIGCONT)
        wait_until(lambda: subscriber.version == first + 5)
        assert gap(subscriber, latest) < 1e-4
    with pytest.raises(SyncError, match="gone"):
        server.pull(puller)


@pytest.mark.slow
def test_no_version_and_no_subscriber_is_lost_silently(engines, model, caplog, cold):
    engine = engines[0]
    with ParameterServer([engine]) as server:
        lacking = {name: tensor for name, tensor in model.state_dict().items() if name != "model.norm.weight"}
        good = server.publish(model)
        with pytest.raises(WeightsError, match=r"model\.norm\.weight"):
            server.publish(lacking)
        assert server.version == server.pull(engine) == good
    with ParameterServer([engine], timeout=4) as server:
        engine_version = server.publish(model)
        wait_until(lambda: engine.version == engine_version)
        os.kill(engine.pid, signal.SIGSTOP)
        try:
            server.publish(perturb(model))
            with pytest.raises(EngineError):
                server._client.ask(DeliverLatest(address_of(engine), subscribe=False), 60)
        finally:
            os.kill(engine.pid, signal.SIGCONT)
        wait_until(lambda: engine.score([[5, 6]]))
        last = server.publish(perturb(model))
    assert f"Version {engine_version + 1} did not reach engine 0" in caplog.text
    assert engine.version == last and gap(engine, model) < 1e-4


@pytest.mark.slow
def test_first_weights_that_lack_a_tensor_are_refused_however_slow_the_check(engines, model):
    lacking = {name: tensor for name, tensor in model.state_dict().items() if name != "model.norm.weight"}
    engine = engines[0]
    with ParameterServer([engine], timeout=10) as server:
        os.kill(engine.pid, signal.SIGSTOP)
        threading.Timer(6, os.kill, (engine.pid, signal.SIGCONT)).start()
        for _ in range(3):
            with pytest.raises(WeightsError, match=r"model\.norm\.weight"):
                server.publish(lacking)
        assert not server.version and server.publish(model) == server.pull(engine)
    assert gap(engine, model) < 1e-4
