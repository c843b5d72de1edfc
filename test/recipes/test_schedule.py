"""The schedule against a clock of our own: any durations, and collectors that die."""

import collections
import heapq
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.position import Position, Visit
from torchrl_vllm.recipes.schedule import Schedule
from torchrl_vllm.recipes.task import Task

CONFIG = make_config({})
TASK = Task(CONFIG)


def simulate(
    seconds_of, steps=40, per_step=4, max_staleness=2, step_seconds=0.2, deaths=(), reruns=True, flat=0
):
    """Each step's time and its tickets, and how often each prompt was started. ``flat`` teach nothing."""
    replaced, most = [], 2 * per_step if flat else 0

    def teaches(ticket):
        return random.Random(f"{ticket.name} {ticket.epoch}").random() >= flat

    now, running, trained, starts = 0.0, [], [], collections.Counter()
    position = Position(CONFIG, TASK, [], None)
    schedule = Schedule(position, range(steps), per_step, max_staleness, reruns, lambda: now, most)
    schedule.engines_have(0)
    while len(trained) < steps:
        assert now < 1e5
        while ticket := schedule.assign(0, 0):
            starts[ticket.name, ticket.epoch] += 1
            seconds = seconds_of(ticket)
            heapq.heappush(running, (now + seconds, ticket, seconds))
        while running and running[0][0] <= now:
            _, ticket, seconds = heapq.heappop(running)
            schedule.arrive(ticket, ticket.born, seconds, ticket, teaches(ticket))
        if picked := schedule.pick():
            now += step_seconds
            kept, others = picked
            assert len(kept) == per_step and len(others) <= most and not any(map(teaches, others))
            assert all(map(teaches, kept)) or len(others) == most
            trained.append((now, kept))
            replaced += others
            schedule.engines_have(len(trained))
            if len(trained) in deaths:
                running.clear()
                schedule.abandon(0)
        else:
            now += 0.1
    done = [Visit(t.name, t.epoch) for t in replaced + [t for _, kept in trained for t in kept]]
    order = Position(CONFIG, TASK, [], None).upcoming()
    assert sorted(done) == sorted(itertools.islice(order, len(done))) and next(position.upcoming()) == next(
        order
    )
    return trained, starts


def ages(trained):
    return [(step - ticket.born, ticket) for step, (_, picked) in enumerate(trained) for ticket in picked]


def log_normal(seed):
    rng = random.Random(seed)
    return lambda _: max(rng.lognormvariate(0, 1.2) for _ in range(6))


@given(st.integers(0, 999), st.integers(1, 5), st.integers(0, 4), st.sets(st.integers(1, 20), max_size=3))
def test_each_prompt_is_trained_on_once_and_only_a_last_attempt_is_late(seed, per_step, staleness, deaths):
    trained, starts = simulate(log_normal(seed), 20, per_step, staleness, deaths=deaths)
    assert all(age <= staleness or ticket.attempt == 2 for age, ticket in ages(trained))
    assert max(starts.values()) <= 3 + len(deaths)


@given(st.integers(0, 999), st.integers(1, 5), st.integers(0, 3), st.sampled_from([0.3, 0.7, 1]))
def test_a_group_that_teaches_nothing_is_replaced_up_to_a_limit(seed, per_step, staleness, flat):
    trained, starts = simulate(log_normal(seed), 12, per_step, staleness, flat=flat)
    assert all(age <= staleness or ticket.attempt == 2 for age, ticket in ages(trained))
    assert 12 * per_step < len(starts) <= 3 * 12 * per_step


def test_little_is_thrown_away_and_steps_are_twice_as_quick_as_whole_batches():
    trained, starts = simulate(log_normal(0), 200)
    batches, _ = simulate(log_normal(0), 200, max_staleness=0, step_seconds=0, reruns=False)
    assert starts.total() < 1.06 * 800 and max(age for age, _ in ages(trained)) == 2
    assert 2 * trained[-1][0] < batches[-1][0]


def test_in_sync_mode_a_step_has_its_own_prompts_however_slow():
    trained, starts = simulate(log_normal(1), 10, max_staleness=0, reruns=False)
    order = [visit.name for visit in itertools.islice(Position(CONFIG, TASK, [], None).upcoming(), 40)]
    assert [t.name for _, picked in trained for t in picked] == order and starts.total() == 40


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("place", [0, 50, 159])
def test_one_slow_call_stops_nothing_even_in_the_last_step(staleness, place):
    count = itertools.count()
    trained, starts = simulate(lambda _: 30 if next(count) == place else 0.3, max_staleness=staleness)
    assert max(b - a for (a, _), (b, _) in itertools.pairwise([(0, []), *trained])) < 2
    assert starts.total() == 161 and max(age for age, _ in ages(trained)) <= staleness


def test_a_prompt_that_is_always_slow_runs_three_times_and_is_trained_on():
    slow = next(Position(CONFIG, TASK, [], None).upcoming())
    trained, starts = simulate(lambda ticket: 10 if ticket[:2] == slow else 0.3, steps=80)
    assert starts[slow] == 3 and starts.total() == 320 + 2
    assert [ticket[:2] for age, ticket in ages(trained) if age > 2] == [slow]
    assert max(b - a for (a, _), (b, _) in itertools.pairwise(trained)) < 2


def test_when_all_is_slow_for_a_while_nothing_starts_again():
    count = itertools.count()
    _, starts = simulate(lambda _: 60 if 40 <= next(count) < 52 else 0.3)
    assert starts.total() == 160
