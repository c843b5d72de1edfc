"""Each spelling of the options, and each place that an engine can be in, comes to one route."""

from types import SimpleNamespace

import pytest

from torchrl_vllm import EngineError
from torchrl_vllm.sync.options import Route, resolve
from torchrl_vllm.sync.routes import route_for
from torchrl_vllm.sync.session import WorkerLink
from torchrl_vllm.sync.versions import Snapshots
from torchrl_vllm.wire.messages import Machine


def route(options, host="here", gpu="other", owners=1, blocking=True, torch="2.13.0"):
    routing = resolve(**options)
    session = SimpleNamespace(may_map=routing.near is not None, engine="an engine")
    hello = SimpleNamespace(machine=Machine(host, gpu, torch), rank=0, shares_memory=host == "here")
    session.workers = [WorkerLink(session, SimpleNamespace(ask=None), hello)]
    ranks = [SimpleNamespace(link=None, machine=Machine("here", "own", "2.13.1+cpu"))] * owners
    weights = Snapshots("weights", 1, SimpleNamespace(owned_bytes=[1] * owners), ranks, [])
    return route_for(session, weights, routing, blocking)


@pytest.fixture(autouse=True)
def has_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)


@pytest.mark.parametrize(
    ("options", "place", "expected"),
    [
        ({}, {}, Route.MAP),
        ({"staging": "none"}, {}, Route.MAP),
        ({}, {"owners": 2}, Route.PULL),
        ({}, {"host": "there"}, Route.PULL),
        ({"staging": "none"}, {"host": "there"}, Route.STREAM),
        ({"transport": "shm"}, {"owners": 2}, Route.PULL),
        ({"transport": "tcp"}, {}, Route.PULL),
        ({"transport": "tcp", "staging": "none"}, {}, Route.STREAM),
        ({"transport": "ipc"}, {"gpu": "own"}, Route.DEVICE),
        *(
            case
            for name in ("gloo", "nccl")
            for case in [
                ({"transport": name}, {}, Route.BROADCAST),
                ({"transport": name, "staging": "none"}, {}, Route.BROADCAST),
                ({"transport": name}, {"blocking": False}, Route.PULL),
                ({"transport": name, "staging": "none"}, {"blocking": False}, Route.STREAM),
                ({"transport": name}, {"torch": "2.14.0"}, Route.PULL),
            ]
        ),
    ],
    ids=str,
)
def test_routes(options, place, expected):
    assert route(options, **place) is expected


@pytest.mark.parametrize(
    ("transport", "place", "message"),
    [
        ("shm", {"host": "there"}, "cannot map this process's memory"),
        ("ipc", {}, "not on the trainer's GPU"),
        ("nccl", {"gpu": "own"}, "a GPU other than the trainer's"),
        ("nccl", {"gpu": None}, "a GPU other than the trainer's"),
    ],
)
def test_an_engine_that_the_transport_cannot_reach(transport, place, message):
    with pytest.raises(EngineError, match=message):
        route({"transport": transport}, **place)
