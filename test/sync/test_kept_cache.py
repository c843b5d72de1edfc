"""Under ``cache="keep"``, what runs goes on from its cache and says so, and what is new is exact."""

import asyncio
import copy
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import completion_gap, from_kept_cache, gap, load, logprobs, perturb, row_gap, wait_until
from peft import LoraConfig, get_peft_model
from tensordict import TensorDict, lazy_stack
from torchrl.modules.llm import Tokens

from torchrl_vllm import EnginePool, ParameterServer, vLLMPolicy
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.protocol.state import Condition, ServingState
from torchrl_vllm.worker import kept_cache

pytestmark = pytest.mark.newest
LONG = [3 + 7 * n % 290 for n in range(150)]  # More than a block of the cache.
OPENING = {"role": "user", "content": "a long question, " * 8}


@pytest.fixture(params=["local", "http"])
def engine(request, engines):
    return engines[0] if request.param == "local" else request.getfixturevalue("http_engine")


@pytest.fixture(params=["weights", "adapter"])
def trained(request, engine, tied):
    """An engine, a model, and what changes in that."""
    if request.param == "weights":
        return engine, (model := perturb(load(tied))), model
    if engine == request.getfixturevalue("engines")[0]:
        engine, tied = request.getfixturevalue("lora_engines")[0], request.getfixturevalue("untied")
    model = get_peft_model(load(tied), LoraConfig(r=4, target_modules="all-linear"))
    return engine, model, torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad)


class Versions(dict):
    """The model of each version that was pushed."""

    def __init__(self, updater, changing):
        self.updater, self.changing = updater, changing

    def push(self):
        perturb(self.changing, 0.03)
        version = self.updater.push_weights().version
        self[version] = copy.deepcopy(self.updater.model)
        return version


def outlasting(engine, versions, syncs, generate=None):
    """The first of eight long samples, with tokens from before and after each sync. It may take several tries."""
    generate = generate or (
        lambda: vars(engine.generate([[5, 6, 7]] * 8, max_tokens=250, ignore_eos=True)[0])
    )
    for _ in range(5):
        with ThreadPoolExecutor() as pool:
            running = pool.submit(generate)
            wait_until(lambda running=running: running.done() or engine.stats()["running"])
            for _ in range(syncs):
                for _ in range(3):  # These run beside the long requests, which thereby get on.
                    engine.generate([[5]], max_tokens=2)
                versions.push()
            sample = running.result(60)
        if len(set(map(int, sample["token_versions"]))) == 1 + syncs:
            return types.SimpleNamespace(**dict(sample.items()))
    raise AssertionError("No request outlasted the syncs.")


def test_a_running_request_reports_what_it_sampled_from_with_its_old_cache(trained):
    engine, model, changing = trained
    with Updater(engine, model, cache="keep", in_flight="keep") as updater:
        (versions := Versions(updater, changing)).push()
        completion = outlasting(engine, versions, 1)
    readers = [versions[v] for v in [completion.version] * 2 + completion.token_versions]
    expected = from_kept_cache([5, 6, 7, *completion.token_ids], readers)[2:]
    assert (expected - torch.tensor(completion.logprobs)).abs().max() < 1e-4 and completion.context_age == 1
    anew = logprobs(readers[-1], [5, 6, 7, *completion.token_ids])
    assert (anew[-5:] - expected[-5:]).abs().max() > 1e-3


def test_a_request_that_would_get_too_old_computes_its_context_again(engine, model):
    with Updater(engine, model, cache="keep", in_flight="keep", max_context_age=1) as updater:
        (versions := Versions(updater, model)).push()
        completion = outlasting(engine, versions, 2)
    last = torch.tensor(completion.token_versions) == max(versions)
    exact = logprobs(model, [5, 6, 7, *completion.token_ids])[2:]
    assert (exact - torch.tensor(completion.logprobs))[
        last
    ].abs().max() < 1e-4 and completion.context_age == 1


def test_new_work_never_meets_an_older_versions_blocks(engine, model):
    with Updater(engine, model, cache="keep") as updater, EnginePool(engine) as pool:
        for _ in range(3):
            updater.push_weights(perturb(model))
            before = engine.stats()["cached_tokens"]
            for source in (pool, engine):
                [completion] = source.generate([LONG], max_tokens=4, ignore_eos=True)
                assert completion_gap(completion, model) < 1e-4 and completion.context_age == 0
            assert 0 < engine.stats()["cached_tokens"] - before <= len(LONG)  # The second one's.
            assert gap(engine, model) < 1e-4
        assert updater.verify()[engine] < 1e-4


@pytest.mark.parametrize("salt", [{}, {"cache_salt": "a tenant"}], ids=["unsalted", "salted"])
def test_nor_do_a_servers_other_clients(http_engine, model, salt):
    body = {"prompt": LONG, "max_tokens": 1, "logprobs": 0, "return_token_ids": True, **salt}
    with Updater(http_engine, model, cache="keep") as updater:
        for _ in range(2):
            updater.push_weights(perturb(model))
            [choice] = http_engine.backend._client.post("/v1/completions", 30, body)["choices"]
            expected = logprobs(model, LONG + choice["token_ids"])[-1]
            assert abs(choice["logprobs"]["token_logprobs"][0] - expected) < 1e-4


def turn(episode, messages):
    messages.append({"role": "user", "content": "on"} if messages else OPENING)
    messages.append(asyncio.run(episode.chat(messages)))


def test_an_episode_goes_on_from_its_blocks(trained):
    engine, model, changing = trained
    with Updater(engine, model, cache="keep") as updater, EnginePool(engine) as pool:
        versions, episode, messages = (
            Versions(updater, changing),
            pool.episode(max_tokens=4, ignore_eos=True),
            [],
        )
        old = versions.push()
        turn(episode, messages)
        new, before = versions.push(), engine.stats()["cached_tokens"]
        turn(episode, messages)
        cached, [row] = engine.stats()["cached_tokens"] - before, episode.finish(0).unbind(0)
    tokens = row["tokens", "full"].tolist()
    expected = from_kept_cache(
        tokens, [versions[old]] * cached + [versions[new]] * (len(tokens) - 1 - cached)
    )
    assert cached >= 128 and row["context_age"] == 1
    assert (expected[-4:] - row["log_probs", "full"][-4:]).abs().max() < 1e-4


def test_an_episode_whose_context_is_too_old_begins_a_new_one(engine, model):
    with Updater(engine, model, cache="keep", max_context_age=1) as updater, EnginePool(engine) as pool:
        versions, episode, messages = (
            Versions(updater, model),
            pool.episode(max_tokens=4, ignore_eos=True),
            [],
        )
        for _ in range(2):
            versions.push(), versions.push()
            turn(episode, messages)
        [row] = episode.finish(0).unbind(0)
    assert row_gap(row, versions) < 1e-4 and row["context_age"] == 0


def test_an_updater_that_drops_ends_a_kept_context(engine, model):
    with EnginePool(engine) as pool:
        episode, messages, models = pool.episode(max_tokens=4, ignore_eos=True), [], {}
        for cache in ("keep", "drop"):
            with Updater(engine, perturb(model), cache=cache) as updater:
                models[updater.push_weights().version] = copy.deepcopy(model)
            turn(episode, messages)
        [row] = episode.finish(0).unbind(0)
    assert row_gap(row, models) < 1e-4 and row["context_age"] == 0


def test_the_parameter_server_keeps_it_too(engines, model):
    engine, messages = engines[0], []
    with ParameterServer(cache="keep", max_context_age=3) as server, EnginePool(engine) as pool:
        episode = pool.episode(max_tokens=4, ignore_eos=True)
        server.pull(engine)
        for _ in range(2):
            assert server.publish(perturb(model)) == server.pull(engine) == server.pull(engine)
            turn(episode, messages)
        assert episode.finish(0)[0]["context_age"] == 1 and gap(engine, model) < 1e-4


def test_a_policys_row_says_that_it_outlasted_a_sync(engines, model):
    engine, sampling = engines[0], {"max_new_tokens": 250, "ignore_eos": True}
    policy = vLLMPolicy(engine, input_mode="tokens", return_token_versions=True, generate_kwargs=sampling)
    rows = lazy_stack([TensorDict(tokens=Tokens(prompt=torch.tensor([5, 6, 7]))) for _ in range(8)])
    with Updater(engine, model, cache="keep", in_flight="keep") as updater:
        (versions := Versions(updater, model)).push()
        assert outlasting(engine, versions, 1, lambda: policy(rows.clone())[0]).context_age == 1


def test_salts_keep_clients_and_images_apart():
    def salted(version, own=None):
        image = types.SimpleNamespace(identifier="a cat", mm_hash=None)
        request = types.SimpleNamespace(cache_salt=own, mm_features=[image], lora_request=None)
        kept_cache.salt(request, ServingState(version, max_age=2))
        assert image.mm_hash == "a cat"
        return request.cache_salt, image.identifier

    salts, images = zip(salted(5), salted(6), salted(6, "a"), salted(6, "b"), strict=True)
    assert len(set(salts)) == 4 and images[0] != images[1]
    assert [salted(version, salts[0])[0] == salts[0] for version in (4, 5, 7, 8)] == [
        False,
        True,
        True,
        False,
    ]


def test_only_a_step_forward_from_a_serving_engine_keeps_the_cache():
    befores = ServingState(4), ServingState(5), ServingState(4).but(Condition.BROKEN)
    assert [ServingState(5, max_age=8).keeps_cache_of(before) for before in befores] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": True}, "cache must be"),
        *(({"max_context_age": bad}, "at least 1") for bad in (0, 1.5, "8", None)),
    ],
)
def test_bad_options(options, message):
    for make in (Updater, ParameterServer):
        with pytest.raises(ValueError, match=message):
            make([], **options)
