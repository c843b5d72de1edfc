"""Which GPUs engines get. Ray's are only numbers, so none of this needs one."""

import collections

import pytest
from helpers import run_python

from torchrl_vllm.engines.placement import choose


@pytest.mark.parametrize(
    ("visible", "trainer", "engines", "ranks", "expected"),
    [
        ("0123", "0", "", 2, (["1", "2"], False)),
        ("0123", "01", "2", 1, (["3"], False)),
        ("0", "0", "", 1, (["0"], True)),
        ("01", "0", "1", 1, (["0"], True)),
        ("01", "0", "", 2, (["0", "1"], True)),
    ],
)
def test_free_gpus_come_first(visible, trainer, engines, ranks, expected):
    assert choose(list(visible), list(trainer), collections.Counter(engines), ranks) == expected


UNDER_RAY = """
import contextlib
from torchrl_vllm.engines import placement, ray as engines
from torchrl_vllm.net.ray import start_ray

start_ray(num_cpus=4, num_gpus=3)
import ray

placement.trainer_gpus = lambda: ["0"]
with contextlib.ExitStack() as stack:
    for gpus in (2, 1):
        group, shared = engines._reserve({"CPU": 1, "GPU": gpus}, 120, stack)
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
        task = ray.remote(lambda: sorted(map(int, ray.get_gpu_ids())))
        print("GOT", ray.get(task.options(num_gpus=gpus, scheduling_strategy=strategy).remote(), timeout=120), shared)
"""


@pytest.mark.slow
def test_ray_hands_out_the_trainers_gpu_last_and_knowingly():
    lines = run_python("-c", UNDER_RAY).stdout.splitlines()
    assert [line for line in lines if line.startswith("GOT")] == ["GOT [1, 2] False", "GOT [0] True"]
