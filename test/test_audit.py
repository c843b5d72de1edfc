"""Each cause is planted in a real engine, alone and beside another. The audit must name just those."""

import asyncio
import contextlib
import copy
import random
import re

import pytest
import torch
from helpers import from_kept_cache, load, logprobs, perturb, perturb_few, tokenizer
from tensordict import TensorDict, lazy_stack
from torchrl.modules.llm import Tokens

from torchrl_vllm import ConfigError, EnginePool, ParameterServer, StoreError, audit, vLLMPolicy
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.auditing.sampler import Logits, SamplerSettings
from torchrl_vllm.parameter_server import Archive

pytestmark = pytest.mark.xdist_group("engines")
STALE, CACHE, NUMERICS = "staleness", "kept cache", "numerics"
SAMPLING, ELSE = "sampling settings", "something else served"
PROMPTS = [random.Random(n).choices(range(3, 259), k=10) for n in range(16)]


@pytest.fixture(scope="module")
def processed(start_engines, tied):
    """Engines that report what they sample from, by their dtype."""
    options = {"logprobs_mode": "processed_logprobs"}
    with start_engines((tied, 1, options), (tied, 1, {**options, "dtype": "bfloat16"})) as started:
        yield dict(zip(("float32", "bfloat16"), started, strict=True))


class Run(contextlib.ExitStack):
    """A trainer whose versions go to an engine and to a store."""

    def __init__(self, engine, path, store, **options):
        super().__init__()
        torch.manual_seed(0)
        self.engine, self.store, self.model, self.models = engine, store, perturb(load(path)), {}
        self.model.model.norm.weight.data *= 5  # As sure of some tokens as a real model is.
        self._updater = self.enter_context(Updater(engine, **options))
        self._archive = self.enter_context(Archive([engine], str(store), None, 60))
        self.step()

    def step(self, scale=0.003, served=None):
        """With ``served``, the engine gets those weights under this version's number."""
        version = self._updater.push_weights(served or perturb(self.model, scale)).version
        self._archive.publish_as(version, perturb(self.model, scale) if served else self.model)
        self.models[version] = copy.deepcopy(self.model)
        return version

    def generate(self, **sampling):
        with EnginePool(self.engine) as pool:
            options = {"max_tokens": 24, "ignore_eos": True, **sampling}
            futures = [pool.submit(prompt, seed=n, **options) for n, prompt in enumerate(PROMPTS)]
            return [future.result(60)[0] for future in futures]

    def episodes(self):
        """Two turns each, with a sync between them."""

        async def play(pool):
            opened = [(pool.episode(max_tokens=24, ignore_eos=True, seed=n), []) for n in range(6)]
            for question in ("a long question, " * 7, "and?"):
                if question == "and?":
                    self.step(0.01)
                for number, (episode, messages) in enumerate(opened):
                    messages.append({"role": "user", "content": f"{number} {question}"})
                    messages.append(await episode.chat(messages))
            return [row for episode, _ in opened for row in episode.finish(0)]

        with EnginePool(self.engine) as pool:
            return asyncio.run(play(pool))

    def audit(self, rows, **options):
        self._archive.close()
        return audit(rows, self.store, **options)


@pytest.fixture
def start(tied, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda engine, **options: stack.enter_context(Run(engine, tied, tmp_path / "store", **options))


def mean_gap(completions, model, temperature=1):
    """By transformers alone."""
    scores = [
        logprobs(model, c.prompt_token_ids + c.token_ids, temperature)[-len(c.logprobs) :]
        for c in completions
    ]
    return float(
        (torch.cat(scores) - torch.tensor([value for c in completions for value in c.logprobs])).abs().mean()
    )


def test_a_clean_run_has_nothing_and_a_later_trainer_only_staleness(engines, start, tmp_path):
    run = start(engines[0])
    rows, version = run.generate(), run.engine.version
    run.step(), run.step()
    clean, stale = run.audit(rows, version=version), run.audit(rows)
    assert (clean.causes, clean.worst, clean.tokens) == ([], [], 16 * 24) and clean.gap < 1e-4
    assert (
        "Nothing found" in str(clean)
        and "Nothing is broken" in stale.verdict
        and "2 versions" in stale.verdict
    )
    assert stale.causes == [STALE] and stale.gaps[STALE] == pytest.approx(mean_gap(rows, run.model), rel=1e-3)
    worst, row = stale.worst[0], rows[stale.worst[0].row]
    tokens = row.prompt_token_ids + row.token_ids
    assert worst.trainer == pytest.approx(float(logprobs(run.model, tokens)[worst.position - 1]), abs=1e-4)
    assert (worst.engine, worst.token) == (
        row.logprobs[worst.position - 10],
        tokenizer().decode(tokens[worst.position]),
    )
    by_position, by_version = stale.plot(tmp_path / "a.png").axes
    assert sum(bar.get_height() for bar in by_version.patches) == pytest.approx(
        sum(stale.gaps.values()), rel=1e-4
    )
    assert by_position.get_xticklabels()[0].get_text() == "10" and (tmp_path / "a.png").stat().st_size


def test_a_kept_cache_alone_and_with_staleness(engines, start):
    run = start(engines[0], cache="keep")
    rows = run.episodes()
    assert all(row["context_age"] == 1 for row in rows)
    assert sorted(run.audit(rows).causes) == [CACHE, STALE]
    for row in rows:  # Only the second turn.
        row["token_versions"] = row["token_versions"].where(row["token_versions"] == max(run.models), -1)
    assert (report := run.audit(rows)).causes == [CACHE]
    assert report.gaps[CACHE] == pytest.approx(report.gap, rel=0.01)


def test_the_replay_of_a_cache_is_exact_within_one_request(engines, start):
    """This one row is computed by transformers, since a request must outlast two syncs at known tokens."""
    run = start(engines[0])
    first, second, third = run.engine.version, run.step(0.01), run.step(0.01)
    tokens, versions = (
        [t for prompt in PROMPTS[:4] for t in prompt],
        [first] * 19 + [second] * 8 + [third] * 12,
    )
    reported = from_kept_cache(tokens, [run.models[version] for version in versions])
    row = TensorDict(
        tokens={"full": torch.tensor(tokens)},
        log_probs={"full": torch.cat([torch.zeros(1), reported])},
        token_versions=torch.tensor([-1] * 26 + versions[25:]),
        context_age=torch.tensor(2),
    )
    row["token_versions"][15:26] = torch.tensor(versions[14:25])
    exact = torch.stack([logprobs(run.models[version], tokens)[n] for n, version in enumerate(versions)])
    report = run.audit(row)
    assert report.gaps[CACHE] == pytest.approx(float((exact - reported)[14:].abs().mean()), rel=1e-3)
    assert report.gaps[NUMERICS] < 1e-5


@pytest.mark.parametrize(
    ("sampling", "found"),
    [
        ({"temperature": 0.63}, "temperature=0.63,"),
        ({"top_k": 20, "top_p": 0.8, "temperature": 0.7}, "temperature=0.7, top_k=20, top_p=0.8,"),
        ({"repetition_penalty": 1.1}, "repetition_penalty=1.1,"),
    ],
)
def test_sampling_settings_are_named_with_their_values(processed, start, sampling, found):
    run = start(processed["float32"])
    report = run.audit(rows := run.generate(**sampling))
    assert report.causes == [SAMPLING] and f"under {found}" in report.verdict
    assert report.gaps[SAMPLING] == pytest.approx(mean_gap(rows, run.model), rel=0.01)
    assert len(sampling) > 1 or bool(run.audit(rows, temperature=0.63).causes) == (
        "temperature" not in sampling
    )


def test_an_engine_that_reports_one_distribution_and_draws_from_another(engines, start):
    run = start(engines[0])
    cut, cooled = run.generate(top_k=5), run.generate(temperature=0.5)
    assert (report := run.audit(cut)).causes == [SAMPLING] and "lie within top_k=5." in report.verdict
    assert (report := run.audit(cooled)).causes == [SAMPLING] and "did not draw from them" in report.verdict
    assert (report := run.audit(cooled, temperature=0.5)).causes == [
        SAMPLING
    ] and "temperature=1," in report.verdict


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_a_missed_step_and_foreign_weights_alone_and_beside_sampling(processed, start, dtype):
    run = start(processed[dtype])
    rounding = {NUMERICS} if dtype == "bfloat16" else set()
    honest, cut, version = run.generate(), run.generate(top_p=0.8), run.engine.version
    run.step(0.0003, served=copy.deepcopy(run.model))
    missed, missed_and_cut = run.generate(), run.generate(top_k=20)
    run.step(served=perturb_few(copy.deepcopy(run.model), 0.02))
    foreign, foreign_and_cut = run.generate(), run.generate(top_k=2)
    assert set((report := run.audit(honest, version=version)).causes) == rounding
    assert "Something is wrong" not in report.verdict and report.gaps[NUMERICS] == pytest.approx(report.gap)
    assert set((report := run.audit(cut, version=version)).causes) == {SAMPLING, *rounding}
    assert "top_p=0.8," in report.verdict
    assert set((report := run.audit(missed, version=version + 1)).causes) == {ELSE, *rounding}
    assert re.search(
        f"said version {version + 1}, but its log-probabilities are .* version {version}\\.", report.verdict
    )
    assert set((report := run.audit(honest + foreign)).causes) == {STALE, ELSE, *rounding}
    assert report.verdict.count("said version") == 1 and f"said version {version + 2}" in report.verdict
    assert set(run.audit(missed_and_cut, version=version + 1).causes) == {ELSE, SAMPLING, *rounding}
    assert ELSE in run.audit(foreign_and_cut).causes


def test_a_trainer_whose_steps_the_engine_rounds_away(processed, start):
    run = start(processed["bfloat16"])
    run.model.bfloat16().float()
    run.step(0)
    rows, stored = run.generate(), copy.deepcopy(run.model)
    for parameter in run.model.parameters():  # Too little for bfloat16, and all one way.
        parameter.data *= 1 + 2**-9.5
    assert all(
        p.bfloat16().equal(q.bfloat16())
        for p, q in zip(run.model.parameters(), stored.parameters(), strict=True)
    )
    report = run.audit(rows, trainer=run.model)
    assert report.causes == [NUMERICS] and report.gap == pytest.approx(mean_gap(rows, run.model), rel=1e-3)
    assert (
        "The trainer is" in report.verdict and "The trainer is" not in run.audit(rows, trainer=stored).verdict
    )


def test_an_engine_that_is_stuck_shows_although_rounding_hides_each_step(processed, start):
    run = start(processed["bfloat16"])
    stuck, direction = copy.deepcopy(run.model), [2e-5 * torch.randn_like(p) for p in run.model.parameters()]
    for _ in range(30):
        for parameter, change in zip(run.model.parameters(), direction, strict=True):
            parameter.data += change
        run.step(0, served=stuck)
    report = run.audit(run.generate())
    assert ELSE in report.causes and "are nearer to version" in report.verdict


@pytest.mark.parametrize("padded", [False, True])
def test_a_policys_rows_and_a_store_that_a_server_writes(engines, model, tmp_path, padded):
    engine, prompts = engines[0], [PROMPTS[0], PROMPTS[1][:4]]
    options = {"generate_kwargs": {"max_tokens": 8, "n": 2}, "return_token_versions": padded}
    policy = vLLMPolicy(engine, input_mode="tokens", return_log_probs=True, pad_output=padded, **options)
    with ParameterServer([engine], store=tmp_path) as server:
        version = server.publish(model)
        server.pull(engine)
        rows = policy(lazy_stack([TensorDict(tokens=Tokens(prompt=torch.tensor(p))) for p in prompts]))
    assert (report := audit(rows, tmp_path)).causes == [] and report.rows == 4 and report.tokens > 16
    with pytest.raises(StoreError, match=f"no version {version + 1}"):
        audit(rows, tmp_path, version=version + 1)
    with pytest.raises(ConfigError, match="None of the 0 rows"):
        audit([], tmp_path)
    with pytest.raises(TypeError, match="not a str"):
        audit(["text"], tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        SamplerSettings(0.6, top_k=50, top_p=0.9),
        SamplerSettings(1.0, top_p=0.97),
        SamplerSettings(1.3, min_p=0.05),
        SamplerSettings(0.8, repetition_penalty=1.2, top_k=7),
    ],
)
def test_our_sampler_agrees_with_transformers_on_a_large_vocabulary(settings):
    import transformers

    torch.manual_seed(0)
    logits, tokens = 3 * torch.randn(6, 50_000), torch.zeros(12, dtype=torch.int64)
    tokens[:6], tokens[6:] = logits.topk(2).indices.T.flip(0)
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
            transformers.TemperatureLogitsWarper(settings.temperature),
            transformers.MinPLogitsWarper(settings.min_p),
            transformers.TopKLogitsWarper(settings.top_k or 50_000),
            transformers.TopPLogitsWarper(settings.top_p),
        ]
    )
    expected = [
        steps(tokens[None, : 6 + n], logits[None, n]).log_softmax(-1)[0, tokens[6 + n]] for n in range(6)
    ]
    ours = Logits.of(logits, tokens, range(6, 12), [6] * 6).log_probs(settings)
    assert ours.tolist() == pytest.approx(list(map(float, expected)), abs=2e-3)
