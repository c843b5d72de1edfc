"""Rewards, failures and advantages; and the pace at which a collector starts groups."""

import asyncio
import collections
import math
import sys
import time

import numpy as np
import pytest
import torch
from helpers import row_gap, tokenizer, wait_until
from hypothesis import given
from hypothesis import strategies as st

from torchrl_vllm import ConfigError, EpisodeCollector, EpisodeError, Group, Outcome, ReplayBufferNode
from torchrl_vllm.rollouts.groups import advantages, compare

HELLO = [{"role": "user", "content": "hi"}]
SHORT = {"max_tokens": 2}


def only_group(pool, agent, size, **options):
    collector = EpisodeCollector(pool, agent, ["hi"], group_size=size, sampling=SHORT, **options)
    try:
        [group] = collector.groups()
    finally:
        collector.shutdown()
    return group


def returning(results):
    results = iter(results)

    async def agent(episode, row):
        result = next(results)
        await episode.chat(HELLO)
        if isinstance(result, BaseException):
            raise result
        return result

    return agent


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=8))
def test_advantages_are_grpos(rewards):
    values = np.array(rewards, np.longdouble)
    assert advantages(rewards) == pytest.approx(
        (values - values.mean()) / (values.std(ddof=1) + 1e-4), abs=1e-5
    )


def compared(rewards, rule=None):
    group = Group(0, None, [Outcome(reward=reward) for reward in rewards])
    compare(group, rule)
    return [outcome.advantage for outcome in group.episodes]


def test_a_rollout_without_a_reward_has_no_advantage_and_moves_no_other():
    for rewards, expected in (([0.0, None, 2.0], [-(0.5**0.5), 0, 0.5**0.5]), ([1.0, None, 1.0], [0, 0, 0])):
        assert compared(rewards) == pytest.approx(expected, abs=1e-3)
    assert compared([1.0, None, 4.0], lambda rewards: np.array(rewards) - 2) == [-1, 0, 2]


@pytest.mark.parametrize(
    "result", [None, 1.0, [1.0], [1.0, math.nan], [1.0, 1e300], ["a", "b"], [[1.0], [2.0]]]
)
def test_an_advantage_that_is_no_number_for_each_reward_is_refused(result):
    with pytest.raises(ConfigError, match="for 2 rewards"):
        compared([0.0, 1.0], lambda _: result)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([-999.9] * 6, [0] * 6),
        ([-1e39, 0, 0, 0], [-1.5, 0.5, 0.5, 0.5]),
        ([1e9, 1e9 + 1, 1e9 + 2], [-1, 0, 1]),
        ([-sys.float_info.max, sys.float_info.max], [-(0.5**0.5), 0.5**0.5]),
    ],
)
def test_rewards_that_float32_cannot_tell_apart_or_hold(pool, rewards, expected):
    rows = only_group(pool, returning(rewards), len(rewards)).rows()
    assert rows["advantage"].view(-1).tolist() == pytest.approx(expected, abs=1e-3)
    assert rows["next", "reward"].isfinite().all()


def test_an_agent_may_return_a_dict(pool):
    results = [{"score": 3, "turns": 1, "note": "text"}, {"score": None}, torch.tensor(1.0), None, math.nan]
    group = only_group(pool, returning(results), 5)
    assert [(o.reward, o.scores) for o in group.episodes] == [(3, {"turns": 1}), (None, {}), (1, {})]
    assert group.rows()["advantage"].view(-1).tolist() == pytest.approx([0.707, 0, -0.707], abs=1e-3)
    assert group.rows()["next", "reward"].view(-1).tolist() == [3, 2, 1]
    assert "returned None" in str(group.failures[0].error) and "finite" in str(group.failures[1].error)


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit(0)])
def test_a_failure_is_left_out_or_gets_its_reward(pool, error):
    assert len(only_group(pool, returning([1, error]), 2).rows()) == 1
    group = only_group(pool, returning([1, error]), 2, failure_reward=-1)
    [failure] = group.failures
    assert failure.error is error and [m["role"] for m in failure.messages] == ["user", "assistant"]
    assert group.rows()["advantage"].view(-1).tolist() == pytest.approx([0.707, -0.707], abs=1e-3)


def test_a_plain_prompt_is_one_request_and_gives_an_episodes_rows(pool, updater, model, monkeypatch):
    requests, submit = [], pool.dispatcher.submit
    monkeypatch.setattr(
        pool.dispatcher, "submit", lambda *given, **more: requests.append(given) or submit(*given, **more)
    )

    def lengths(group):
        return [len(outcome.completion) for outcome in group.episodes]

    ids = tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    options = {"prompt": lambda row: row, "reward": lengths, "group_size": 5, "concurrency": 2}
    collector = EpisodeCollector(pool, rows=["hi", HELLO, ids], sampling={"max_tokens": 6}, **options)
    groups = list(collector)
    collector.shutdown()
    assert len(requests) == len(groups) == 3 and pool._server is None
    agents = only_group(pool, returning([0]), 1).rows()[0]
    for row in (row for group in groups for row in group.unbind(0)):
        assert (
            set(row.keys(True)) == set(agents.keys(True))
            and row["tokens", "full"][: len(ids)].tolist() == ids
        )
        assert row_gap(row, {updater.last_report.version: model}) < 1e-4
        said = tokenizer().decode(row["tokens", "full"][len(ids) :], skip_special_tokens=True)
        assert row["next", "reward"] == len(said)


@pytest.mark.parametrize(
    ("reward", "error"),
    [(lambda group: [1], ValueError), (lambda group: 1 / 0, ZeroDivisionError), (sys.exit, EpisodeError)],
)
def test_a_broken_reward_ends_the_collector(pool, reward, error):
    with pytest.raises(error):
        only_group(pool, None, 2, prompt=str, reward=reward)


def test_starts_are_paced_and_a_prompt_that_is_always_slow_runs_three_times(pool, updater, caplog):
    runs = collections.Counter()

    async def agent(episode, row):
        runs[row] += 1
        await episode.chat(HELLO)
        version = updater.last_report.version
        while row == 0 and updater.last_report.version < version + 3:
            await asyncio.sleep(0.01)
        return 0

    collector = EpisodeCollector(pool, agent, range(1000), max_staleness=1, concurrency=8, sampling=SHORT)
    reruns, ages = [], {}
    for group, _ in zip(collector, range(50), strict=False):
        ages[int(group["prompt_index"])] = updater.last_report.version - int(group["weight_version"])
        reruns.append(collector.stats()["stale"])
        updater.push_weights()
    collector.shutdown()
    assert (
        runs[0] == 3 and ages.pop(0) > 1 >= max(ages.values()) and "Handing it over as it is" in caplog.text
    )
    assert (
        reruns[-1] - reruns[29] <= 2
    )  # Only the first burst, before the trainer's pace is known, is wasted.


def test_a_started_collector_outlasts_a_trainers_pause(pool, monkeypatch):
    monkeypatch.setattr("torchrl_vllm.collectors.episodes._WRITE_SECONDS", 0.1)
    with ReplayBufferNode(100, consume_after_n_samples=1, samples_per_insert=1, timeout=0.1) as node:
        agent, rewards = returning(range(6)), []
        collector = EpisodeCollector(pool, agent, range(3), group_size=2, sampling=SHORT, replay_buffer=node)
        collector.start()
        wait_until(lambda: collector.stats()["episodes"] == 6 and len(node))
        time.sleep(0.5)
        assert len(node) < 6
        for _ in range(3):
            rewards += node.sample(2, timeout=30)["next", "reward"].view(-1).tolist()
        collector.async_shutdown()
    assert sorted(rewards) == list(range(6))
