"""EpisodeCollector, and TorchRL's history mode through the policy."""

import asyncio
import itertools
import threading

import openai
import pytest
import torch
from collector_parts import chat_env
from helpers import CHAT_TEMPLATE, perturb, row_gap, saying, tokenizer, wait_until
from torchrl.data.llm import History
from torchrl.envs import Transform
from torchrl.envs.llm import ChatEnv
from torchrl.envs.llm.transforms import IncrementalTokenizer
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives.llm import GRPOLoss

from torchrl_vllm import EnginePool, EpisodeCollector, EpisodeError, ReplayBufferNode, vLLMPolicy
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater

HELLO = [{"role": "user", "content": "hi"}]
SHORT = {"max_tokens": 2}


def test_groups_come_when_whole_and_a_failure_costs_one_episode(pool, caplog):
    calls = itertools.count()

    async def agent(episode, row):
        await episode.chat(HELLO)
        number = next(calls) if row == "flaky" else 2
        if number == 0:
            raise KeyError("a tool broke")
        await asyncio.sleep(100 if number == 1 else 1 if row == "slow" else 0)
        return float(row == "flaky" and number == 2)

    options = {"group_size": 4, "episode_timeout": 3, "sampling": SHORT}
    collector = EpisodeCollector(pool, agent, ["slow", "flaky", "quick"], **options)
    groups = list(collector)
    collector.shutdown()
    assert [group["prompt_index"].tolist() for group in groups] == [[2] * 4, [0] * 4, [1] * 2]
    assert sorted(groups[2]["advantage"].view(-1).tolist()) == pytest.approx([-0.707, 0.707], abs=1e-3)
    assert "a tool broke" in caplog.text and "episode_timeout" in caplog.text
    assert collector.stats() == {
        "running": 0,
        "episodes": 10,
        "rows": 10,
        "failed": 2,
        "groups": 3,
        "stale": 0,
    }
    assert pool.stats()["episodes"] == 0


def test_an_agent_that_always_fails_ends_the_collector(pool):
    with pytest.raises(EpisodeError, match="ZeroDivisionError"):
        list(EpisodeCollector(pool, lambda episode, row: 1 / 0, itertools.count(), concurrency=2))


def test_it_syncs_and_a_stale_group_runs_again(engines, model):
    stop = []

    async def agent(episode, row):
        await episode.chat(HELLO)
        while row == "slow" and not stop:
            await asyncio.sleep(0.01)
        return 0.0

    with Updater(engines, model) as updater:
        options = {"weight_updater": updater, "max_staleness": 0, "sampling": SHORT}
        collector = EpisodeCollector(engines, agent, ["slow", "quick"], **options)
        collector.update_policy_weights_()
        groups = iter(collector)
        old = int(next(groups)["weight_version"])
        perturb(model)
        collector.update_policy_weights_()
        stop.append(True)
        [[row]] = [group.unbind(0) for group in groups]
        collector.shutdown()
    assert row_gap(row, {old + 1: model}) < 1e-4 and collector.stats()["stale"] == 1


@pytest.mark.parametrize("kind", ["local", "http"])
def test_a_group_is_judged_by_a_sync_that_the_pool_has_not_heard_of(kind, engines, http_engine, model):
    engine = http_engine if kind == "http" else engines[0]
    heard = threading.Event()

    async def agent(episode, row):
        await episode.chat(HELLO)
        return 0.0

    with Updater(engine, model) as updater, EnginePool(engine, tokenizer=tokenizer()) as pool:
        old = updater.push_weights().version
        collector = EpisodeCollector(pool, agent, range(2), max_staleness=0, sampling=SHORT)
        groups = collector.groups()
        assert next(groups).weight_version == old
        wait_until(lambda: not collector._runner.ready.empty())
        pool.dispatcher._thread.loop.call_soon_threadsafe(heard.wait, 30)  # Its thread gets no processor.
        new = updater.push_weights().version
        (timer := threading.Timer(0.1, heard.set)).start()
        versions = [group.weight_version for group in groups]
        timer.join()
        collector.shutdown()
    assert versions == [new] and collector.stats()["stale"] == 1


def test_a_plain_openai_agent_fills_a_buffer_and_a_new_collector_goes_on(pool):
    def agent(episode, row):
        with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            client.chat.completions.create(model="any", messages=HELLO, max_tokens=2)
        return row

    with ReplayBufferNode(100) as node:
        first = EpisodeCollector(pool, agent, range(3), group_size=2, concurrency=3, replay_buffer=node)
        first.start()
        wait_until(lambda: first.stats()["groups"] == 3)
        first.async_shutdown()
        second = EpisodeCollector(pool, agent, range(4), group_size=2, replay_buffer=node)
        second.load_state_dict(first.state_dict())
        assert list(second) == [None]
        second.shutdown()
        assert sorted(node[:]["next", "reward"].view(-1).tolist()) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_chat_env_with_torchrls_tool_transform(pool):
    from torchrl.envs.llm.transforms import SimpleToolTransform

    def make_env():
        env = ChatEnv(batch_size=(1,), tokenizer=tokenizer(), input_mode="history")
        return env.append_transform(SimpleToolTransform(tools={"f": lambda: 42}))

    collector = EpisodeCollector(
        pool, rows=["a", {"query": "b"}], env=make_env, max_turns=2, sampling=saying("<tool>f\n{}</tool>")
    )
    texts = sorted(tokenizer().decode(group[0]["tokens", "full"]) for group in collector)
    collector.shutdown()
    assert [text.split("user\n")[1][0] for text in texts] == ["a", "b"]
    assert all(text.count("<tool>f") == 2 and "42" in text for text in texts)


class Asks(Transform):
    def _step(self, tensordict, following):
        again = History(role="user", content="more").expand(2)
        following["history"].prompt = following["history"].prompt.append(again, inplace=False)
        return following


@pytest.mark.parametrize("incremental", [False, True])
def test_in_history_mode_each_turn_extends_the_last(pool, incremental):
    env = chat_env().append_transform(Asks())
    if incremental:
        env = env.append_transform(IncrementalTokenizer(tokenizer()))
    sampling = {"structured_outputs": {"regex": "[a-z]{1,6}"}} if incremental else {"ignore_eos": True}
    policy = vLLMPolicy(pool, generate_kwargs={"max_new_tokens": 8, **sampling}, retokenize=False)
    for turns in env.rollout(3, policy).unbind(0):
        for before, after in itertools.pairwise(turns.unbind(0)):
            sampled = torch.cat([before["tokens", "prompt"], before["tokens", "response"]])
            assert after["tokens", "prompt"][: len(sampled)].equal(sampled)


def test_a_finished_turn_has_one_end_and_feeds_a_history_mode_trainer(pool, model):
    policy = vLLMPolicy(
        pool, generate_kwargs={"max_new_tokens": 8, "structured_outputs": {"regex": "[a-z]{1,5}"}}
    )
    batch = chat_env().rollout(1, policy)[:, 0]
    for row in batch.unbind(0):
        assert row["finish_reason"] == "stop" and "<|im_end|>" not in row["history"].full[-1].content
        assert tokenizer().decode(row["tokens", "full"]).count("<|im_end|>") == 2
    actor = TransformersWrapper(model, tokenizer=tokenizer(), input_mode="history", generate=False)
    loss = GRPOLoss(actor, masking_strategy="rlhf")(batch.set("advantage", torch.ones(2, 1, 1)))
    loss.loss_objective.backward()
    assert model.lm_head.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("more", [{}, {"prompt_logprobs": None}])
@pytest.mark.parametrize("mode", ["history", "tokens"])
def test_by_default_replies_that_tokenize_otherwise_give_either_trainer_a_ratio_of_1(pool, model, mode, more):
    """Some letters, and then bytes that are no text."""
    letter, _, byte = tokenizer().encode("aé")
    options = {"max_new_tokens": 20, "allowed_token_ids": [letter, byte], **more}
    options |= {"logit_bias": {letter: 14}, "frequency_penalty": 2}
    batch = chat_env().append_transform(Asks()).rollout(2, vLLMPolicy(pool, generate_kwargs=options))[:, -1]
    assert all("\ufffd" in row["history"].full[-1].content for row in batch.unbind(0))
    actor = TransformersWrapper(
        model,
        tokenizer=tokenizer(),
        input_mode=mode,
        generate=False,
        pad_output=False,
        chat_template=CHAT_TEMPLATE,
    )
    loss = GRPOLoss(actor, masking_strategy="rlhf")(batch.set("advantage", torch.ones(2, 1, 1)))
    assert loss.loss_objective.item() == pytest.approx(-1, abs=1e-4)
