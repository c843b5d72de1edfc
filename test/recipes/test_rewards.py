"""Rewards in each signature, on completions from a real engine."""

import contextlib
import json
import sys
import threading

import pytest
from helpers import tokenizer

from torchrl_vllm import ConfigError
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.rollouts import Rollouts, advantages
from torchrl_vllm.recipes.task import Task

ROW = {"prompt": [{"role": "user", "content": "Hi"}], "data_source": "here", "Hard Level": 3}
ROW |= {"reward_model": {"ground_truth": "7"}, "extra_info": {"index": 5}}
SOURCE = """
import asyncio, threading
eight, callers, released = threading.Barrier(8, timeout=20), [], threading.Event()

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, type(solution_str)) == ("here", str)
    return {"score": int(ground_truth), "index": extra_info["index"], "said": solution_str}

def by_level(prompts, completions, **columns):
    assert prompts[0][0]["content"] == "Hi" and completions[0][0]["role"] == "assistant"
    return columns["Hard Level"]

async def no_opinion(completions, **_):
    return [None] * len(completions)

def together(solution_str):
    return eight.wait()

def ours_together(completion):
    return eight.wait()

async def awaited_together(completion, barrier=asyncio.Barrier(8)):
    return await barrier.wait()

def counting(completion):
    callers.append(threading.current_thread())
    return len(callers)

def stuck(solution_str):
    return released.wait(60)

def too_few(completions):
    return [1]

def wordy(solution_str):
    return {"accuracy": 1}

def asks_too_much(completions, solution):
    pass
"""


@pytest.fixture
def task_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "math.py").write_text(SOURCE)  # As verl names one of its own.
    (tmp_path / "p.jsonl").write_text(json.dumps(ROW))

    def make(*names, **keys):
        rewards = [f"{tmp_path}/math.py:{name}" for name in names]
        config = make_config({"prompts": str(tmp_path / "p.jsonl"), "reward": rewards, **keys})
        return config, Task(config)

    return make


@pytest.fixture
def scored(task_of, engines):
    def run(*names, **keys):
        config, task = task_of(*names, **keys)
        with contextlib.closing(Rollouts(config, task, tokenizer(), engines[:1])) as rollouts:
            [group] = rollouts.run(task.rows, 8, 1.0, 0)
        return group, task.rewards[0]._function.__globals__

    return run


def test_verls_and_trls_signatures_with_weights_none_and_a_dict(scored):
    group, _ = scored("compute_score", "by_level", "no_opinion", reward_weights=[2, -1, 5])
    assert [rollout.reward for rollout in group] == [2 * 7 - 3] * 8
    expected = {"compute_score": 7, "compute_score/index": 5, "by_level": 3, "no_opinion": None}
    assert group[0].record["rewards"] == expected


@pytest.mark.parametrize(
    ("name", "keys"),
    [("together", {}), ("awaited_together", {}), ("ours_together", {"scoring.concurrency": 8})],
)
def test_eight_calls_run_at_once(scored, name, keys):
    assert sorted(rollout.reward for rollout in scored(name, **keys)[0]) == list(range(8))


def test_our_own_signature_stays_serial_and_on_the_callers_thread(scored):
    group, names = scored("counting")
    assert [rollout.reward for rollout in group] == list(range(1, 9))
    assert set(names["callers"]) == {threading.current_thread()}


def test_a_reward_that_hangs_counts_as_none(scored, caplog):
    group, names = scored("stuck", **{"scoring.timeout": 0.1})
    names["released"].set()
    assert {rollout.reward for rollout in group} == {None} and "stuck took over 0.1 s" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too_few", r"returned \[1\] for 8 completions"),
        ("wordy", "a dict with a score"),
        ("asks_too_much", "line 1: the reward asks_too_much asks for 'solution'"),
    ],
)
def test_a_bad_reward_is_named(scored, name, message):
    with pytest.raises(ConfigError, match=message):
        scored(name)


def test_a_rollout_without_a_reward_has_no_advantage_and_moves_no_other():
    assert advantages([0.0, None, 2.0]) == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], abs=1e-3)
    assert advantages([1.0, None, 1.0]) == [0, 0, 0]
