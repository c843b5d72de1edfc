"""Whatever an agent or a trainer asks for, a row has the model's own log-probabilities: transformers'."""

import asyncio
import json
import math
import re

import openai
import pytest
from helpers import CHAT_TEMPLATE, logprobs, row_gap, tokenizer

from torchrl_vllm import ConfigError, EngineError, EnginePool, EpisodeCollector, vLLMPolicy
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.engines.completion import Sample

pytestmark = pytest.mark.newest

HELLO = [{"role": "user", "content": "hi"}]
MASK, TOKENS = ("masks", "all_assistant_mask"), ("tokens", "full")
LETTERS = tokenizer().encode("abcdefgh")
RESHAPING = {
    "top_p": 0.5,
    "top_k": 2,
    "min_p": 0.9,
    "temperature": 0,
    "seed": 7,
    "presence_penalty": 2,
    "frequency_penalty": 2,
    "repetition_penalty": 3,
    "logit_bias": {70: 100},
}
CONSTRAINTS = {
    "regex": ({"structured_outputs": {"regex": "x=[a-h]{3};"}}, "x=[a-h]{3};"),
    "allowed": ({"allowed_token_ids": LETTERS}, "[a-h]+"),
    "banned": ({"logit_bias": dict.fromkeys(set(range(300)) - set(LETTERS), -100)}, "[a-h]+"),
    "min_tokens": ({"min_tokens": 8, "stop_token_ids": list(range(3, 128))}, "(?s).*"),
}


@pytest.fixture(scope="module")
def processed(start_engines, tied):
    with start_engines((tied, 1, {"logprobs_mode": "processed_logprobs"})) as [engine]:
        yield engine


@pytest.fixture(params=["processed at 0.7", "processed", "raw", "server"])
def setting(request, engines, http_engine, processed, model):
    """An engine on the model's weights, a temperature that suits it, and the model by its version."""
    engine = {"raw": engines[0], "server": http_engine}.get(request.param, processed)
    with Updater(engine, model) as updater:
        return engine, 0.7 if "0.7" in request.param else 1, {updater.push_weights().version: model}


def collect(engine, agent, temperature=1, group_size=6, **sampling):
    sampling = {"max_tokens": 8, "temperature": temperature, **sampling}
    collector = EpisodeCollector(engine, agent, ["hi"], group_size=group_size, sampling=sampling)
    try:
        [group] = collector.groups()
    finally:
        collector.shutdown()
    assert not group.failures
    return group


def asking(options):
    async def agent(episode, row):
        await episode.chat(HELLO, **options)
        return 0

    return agent


def test_what_only_reshapes_sampling_is_overridden_with_one_line(setting, caplog):
    engine, temperature, models = setting
    group = collect(engine, asking(RESHAPING), temperature)
    assert len({tuple(outcome.token_ids) for outcome in group.episodes}) == 6
    for row in group.rows().unbind(0):
        assert row_gap(row, models, temperature) < 1e-4
        assert row["temperature"] == pytest.approx(temperature) and row["engine"] in repr(engine)
    [line] = [record.message for record in caplog.records if "Overriding" in record.message]
    assert all(name in line for name in RESHAPING)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_a_constraint_is_kept_and_its_turn_still_teaches(setting, name):
    (engine, temperature, models), (options, pattern) = setting, CONSTRAINTS[name]
    group = collect(engine, asking(options), temperature, group_size=2)
    assert all(re.fullmatch(pattern, outcome.completion) for outcome in group.episodes)
    for row, outcome in zip(group.rows().unbind(0), group.episodes, strict=True):
        assert row_gap(row, models, temperature) < 1e-4
        # The grammar forces all but the three letters.
        chosen = outcome.token_ids[2:5] if name == "regex" else outcome.token_ids
        assert row[TOKENS][row[MASK]].tolist() == chosen


def test_an_openai_clients_format_and_demanded_call(processed, model):
    schema = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
    schema["additionalProperties"] = False
    common = {"model": "any", "logit_bias": dict.fromkeys(tokenizer().encode(" \n\t\r"), -100)}

    def agent(episode, row):
        with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
            said = client.chat.completions.create(messages=HELLO, response_format=form, **common)
            tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
            called = client.chat.completions.create(
                messages=HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False, **common
            )
        [call] = called.choices[0].message.tool_calls
        return json.loads(said.choices[0].message.content)["x"] + json.loads(call.function.arguments)["x"]

    with Updater(processed, model) as updater:
        models = {updater.push_weights().version: model}
    calls = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    template = {"chat_template": CHAT_TEMPLATE.replace("<|im_end|>", f"{calls}<|im_end|>")}
    rows = collect(processed, agent, 0.7, 1, max_tokens=100, chat_template_kwargs=template).rows().unbind(0)
    assert len(rows) == 2 and all(row_gap(row, models, 0.7) < 1e-4 for row in rows)
    assert all(set("12") & set(tokenizer().decode(row[TOKENS][row[MASK]])) for row in rows)


def test_a_constrained_reply_that_fills_the_context(engines, updater, model):
    row = collect(
        engines[0], asking({"structured_outputs": {"regex": "[ab]{999}"}}), 1, 1, max_tokens=999
    ).rows()[0]
    assert len(row[TOKENS]) == 256 and row_gap(row, {updater.last_report.version: model}) < 1e-3


def test_a_trainers_own_seed_repeats_a_run_and_no_episode_or_turn(processed):
    async def agent(episode, row):
        for _ in range(2):
            await episode.chat(HELLO)
        return 0

    first, again = (collect(processed, agent, seed=3, top_k=1, ignore_eos=True).rows() for _ in range(2))
    replies = [[tuple(row[TOKENS].tolist()) for row in rows.unbind(0)] for rows in (first, again)]
    assert replies[0] == replies[1] and len(set(replies[0])) == 12


def test_an_episode_of_ones_own_samples_as_asked_and_its_rows_are_still_right(processed, model):
    with Updater(processed, model) as updater, EnginePool(processed) as pool:
        models, episode = {updater.push_weights().version: model}, pool.episode(max_tokens=5)
        replies = [asyncio.run(episode.chat(HELLO, top_k=1, temperature=0.5)) for _ in range(2)]
        assert replies[0] == replies[1]
        assert all(row_gap(row, models) < 1e-4 for row in episode.finish(0).unbind(0))


def test_the_policy_reports_the_models_own_too(processed, model):
    from tensordict import TensorDict, lazy_stack
    from torchrl.modules.llm.policies import Text

    options = {"max_new_tokens": 4, "top_p": 0.5, "structured_outputs": {"regex": "[a-h]{4}"}}
    with Updater(processed, model) as updater:
        version = updater.push_weights().version
    policy = vLLMPolicy(processed, input_mode="text", generate_kwargs=options)
    row = policy(lazy_stack([TensorDict(text=Text(prompt="one"))]))[0]
    expected = logprobs(model, tokenizer().encode("one") + row["tokens", "response"].tolist())[-4:]
    assert (row["log_probs", "response"] - expected).abs().max() < 1e-4 and row["weight_version"] == version


def test_an_engine_that_reports_other_than_it_samples_from_is_refused(engines, http_engine):
    for engine in (engines[0], http_engine):
        with pytest.raises(ConfigError, match="--logprobs-mode processed_logprobs"):
            EpisodeCollector(engine, asking({}), ["hi"], sampling={"temperature": 0.7})


def test_engines_with_one_seed_do_not_repeat_each_other(start_engines, tied, http_engine):
    sampling = {"max_tokens": 8, "ignore_eos": True}
    with start_engines(*[(tied, 1, {"seed": 5})] * 2) as twins, EnginePool(twins) as pool:
        first, second = (engine.generate(["a"], **sampling)[0].token_ids for engine in twins)
        assert first == second
        pair = [pool.submit("a", **sampling).result()[0] for _ in twins]
        assert pair[0].engine != pair[1].engine and pair[0].token_ids != pair[1].token_ids
        assert len({tuple(c.token_ids) for c in pool.generate(["a"] * 3, n=2, **sampling)}) == 6
    with EnginePool(http_engine) as pool:  # Its twin may serve another process.
        assert http_engine.info.seed == 0 and pool.dispatcher._draws_alike()


@pytest.mark.parametrize("value", [math.nan, -math.inf, -9999.0])
def test_a_log_probability_that_is_not_finite_fails_its_episode(pool, monkeypatch, value):
    add = Sample.add

    async def forgiving(episode, row):
        try:
            await episode.chat(HELLO, max_tokens=2)
        except EngineError:
            return 0
        return 1

    def spoiled(sample, piece):
        piece.logprobs = [value] * len(piece.logprobs)
        add(sample, piece)

    monkeypatch.setattr(Sample, "add", spoiled)
    collector = EpisodeCollector(pool, forgiving, ["hi"], failure_reward=-1)
    group = next(collector.groups())
    collector.shutdown()
    [failure] = group.failures
    assert f"the log-probability {value}" in str(failure.error) and failure.reward is group.rows() is None
