"""For pytest. A test marked ``gpu(count)`` runs on that many real GPUs. Without any, it runs on simulated ones if it
takes the fixture ``cuda``, and is skipped otherwise. A test that takes ``simulated`` never runs on real ones.
"""

import contextlib
import gc

import pytest
import torch

from . import memory, runtime


def pytest_runtest_setup(item):
    found = torch.cuda.device_count()
    if found and "simulated" in item.fixturenames:
        pytest.skip("needs a machine without a GPU")
    can_pretend = not found and {"cuda", "device"} & set(item.fixturenames)
    for mark in item.iter_markers("gpu"):
        if found < mark.args[0] and not can_pretend:
            pytest.skip(f"needs {mark.args[0]} CUDA devices")


@contextlib.contextmanager
def gpus():
    """The real ones, if there are any."""
    if torch.cuda.is_available():
        yield
        return
    memory.traffic.clear()
    with runtime.simulating():
        torch.cuda.set_device(0)
        yield
        gc.collect()


@pytest.fixture
def cuda():
    with gpus():
        yield torch.device("cuda", 0)


@pytest.fixture
def simulated(cuda):
    """The count of bytes."""
    return memory.traffic


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu(1))])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param
