"""The pool on every kind of engine: futures, cancelling, and requests that outlive syncs and deaths."""

import asyncio
import copy
import os
import pickle
import signal
import threading
import time

import pytest
import uvloop
from helpers import completion_gap, perturb, token_gap, tokenizer, wait_until

from torchrl_vllm import EngineError, EnginePool
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.engines.completion import Sample
from torchrl_vllm.protocol.generation import SampleEnd, SamplePiece
from torchrl_vllm.rollouts.job import _write_text

LONG = {"max_tokens": 250, "ignore_eos": True}
pytestmark = pytest.mark.newest


@pytest.fixture(params=["local", "http"])
def engine(request, engines, http_engine):
    return engines[0] if request.param == "local" else http_engine


def generating(engine):
    """Wait until every request has tokens."""
    wait_until(lambda: (stats := engine.stats())["running"] and not stats["waiting"])


def test_requests_end_at_their_own_pace_and_a_bad_one_fails_alone(engine, model):
    with Updater(engine, model) as updater, EnginePool(engine) as pool:
        version = updater.push_weights().version
        long, bad = pool.submit([5, 6], **LONG), pool.submit([7] * 300)
        [one, two] = asyncio.run(pool.agenerate("hi", n=2, max_tokens=2, ignore_eos=True))
        assert not long.done() and one.prompt_token_ids == tokenizer().encode("hi")
        assert two.token_versions == [version] * 2 and completion_gap(two, model) < 1e-4
        with pytest.raises(ValueError, match=r"The prompt \[7, 7.* was refused.*256"):
            bad.result(30)
        with pytest.raises(ValueError, match="Prompt 1 was refused"):
            pool.generate([[5], [7] * 300])
        assert len(long.result(60)[0].token_ids) == 250
        with pickle.loads(pickle.dumps(pool)) as other:
            assert [c.prompt_token_ids for c in other.generate([[5], [6], [5]])] == [[5], [6], [5]]
    with pytest.raises(EngineError, match="closed"):
        pool.submit("hi")


def test_cancelling_frees_the_slots_and_no_request_has_a_thread(engine, model):
    with Updater(engine, model) as updater, EnginePool(engine) as pool:
        updater.push_weights()
        pool.generate([[5]], max_tokens=1)
        threads, before = threading.active_count(), engine.stats()["generated_tokens"]
        futures = [pool.submit([5, index], **LONG) for index in range(200)]
        wait_until(lambda: (stats := pool.stats())["running"] and stats["waiting"])
        assert threading.active_count() <= threads + 2
        assert sum(future.cancel() for future in futures) > 100
        wait_until(lambda: not (stats := engine.stats())["running"] + stats["waiting"])
        assert engine.stats()["generated_tokens"] - before < 150 * 250


@pytest.mark.parametrize("in_flight", ["abort", 0.05])
def test_a_request_goes_on_after_a_sync_and_each_token_keeps_its_version(engine, model, in_flight):
    with Updater(engine, model, in_flight=in_flight) as updater, EnginePool(engine) as pool:
        old = updater.push_weights().version
        models = {old: copy.deepcopy(model), old + 1: perturb(model)}
        futures = [pool.submit([5, index], **LONG) for index in range(8)]
        wait_until(lambda: engine.stats()["running"] == 8)
        updater.push_weights()
        completions = [future.result(60)[0] for future in futures]
    for completion in completions:
        assert len(completion.token_ids) == 250 and sorted(set(completion.token_versions)) == [old, old + 1]
        assert token_gap(completion, models) < 1e-3
        text = tokenizer().decode(completion.token_ids, skip_special_tokens=True)
        assert completion.text.rstrip("\ufffd") == text.rstrip("\ufffd")  # vLLM holds back half a character.


def test_under_uvloop_which_ray_installs_in_its_workers(engine, model, monkeypatch):
    monkeypatch.setattr(asyncio, "new_event_loop", uvloop.new_event_loop)
    with Updater(engine, model) as updater, EnginePool(engine, timeout=20) as pool:
        updater.push_weights()
        assert completion_gap(pool.generate([[5, 6]], max_tokens=3)[0], model) < 1e-4


def test_a_sync_that_may_wait_lets_short_requests_end_under_one_version(engine, model):
    with Updater(engine, model, in_flight=60) as updater, EnginePool(engine) as pool:
        old = updater.push_weights().version
        future = pool.submit([5], max_tokens=100, ignore_eos=True)
        generating(engine)
        updater.push_weights(perturb(model))
        assert future.result(30)[0].token_versions == [old] * 100


def test_a_request_goes_on_elsewhere_when_its_engine_dies(engines, start_engines, tied, model):
    with start_engines((tied, 1, {})) as [victim], EnginePool(victim) as pool, EnginePool(victim) as alone:
        with Updater([victim, engines[0]], model) as updater:
            updater.push_weights()
        assert "vllm" in victim.log_path.read_text().lower()
        pool.tokenizer  # noqa: B018
        future = pool.submit([5, 6], n=4, **LONG)
        wait_until(lambda: victim.stats()["generated_tokens"] > 400)
        before = engines[0].stats()["generated_tokens"]
        pool.engines.append(engines[0])
        os.kill(victim.pid, signal.SIGKILL)
        for completion in future.result(60):
            assert len(completion.token_ids) == 250 and completion_gap(completion, model) < 1e-3
        assert 0 < engines[0].stats()["generated_tokens"] - before < 1000
        assert pool.stats()["engines"][0] is None
        began = time.monotonic()
        with pytest.raises(EngineError, match="No engine is alive"):
            alone.generate("hi")
        assert time.monotonic() - began < 30


def test_an_episode_stays_with_its_prefix(engines, model):
    async def talk(episode, text):
        messages = []
        for _ in range(3):
            messages.append({"role": "user", "content": text * 70})
            messages.append(await episode.chat(messages, max_tokens=1))
            text = ""
        return episode.dialogue._affinity.member.engine

    async def both(pool):
        return await asyncio.gather(talk(pool.episode(), "ab"), talk(pool.episode(), "cd"))

    with Updater(engines, model) as updater, EnginePool(engines) as pool:
        updater.push_weights()
        before = [engine.stats()["cached_tokens"] for engine in engines]
        assert set(asyncio.run(both(pool))) == set(engines)
        for stats, earlier in zip(pool.stats()["engines"], before, strict=True):
            assert stats["cached_tokens"] - earlier >= 2 * 128 and 0 < stats["cache_hit_rate"] < 1


def test_a_stop_string_across_the_place_where_a_request_moved():
    sample = Sample([5])
    ids = tokenizer().encode("héllo world")
    sample.add(SamplePiece(0, ids, [0.0] * len(ids), [1] * len(ids), ending=SampleEnd("length", "", 1)))
    _write_text(sample, {"stop": ["o w"]}, tokenizer())
    completion = sample.completion()
    assert (completion.text, completion.finish_reason) == ("héll", "stop")
    assert tokenizer().decode(completion.token_ids) == "héllo w" and len(completion.logprobs) == 8
