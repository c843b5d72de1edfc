"""The pool and its episodes on real engines, each beside its baseline.

    python benchmarks/rollouts.py [batch] [episodes] [client] [many] [prefix] [chaos]

Prints JSON lines. The model is a tiny random one, where our own costs weigh most.
"""

import argparse
import asyncio
import concurrent.futures
import contextlib
import copy
import itertools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.append(str(Path(__file__).parent.parent / "test"))

import helpers
import psutil
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors.llm import LLMCollector
from torchrl.envs.llm import ChatEnv
from torchrl.modules.llm.policies import Tokens

from torchrl_vllm import EnginePool, EpisodeCollector, LocalEngine, vLLMPolicy, vLLMRemoteWeightUpdater

AT_ONCE, SECONDS = 32, 30
OPTIONS = {"dtype": "float32", "kv_cache_memory_bytes": 256 << 20, "max_model_len": 4096, "max_num_seqs": 128}


def say(case, **figures):
    rounded = {key: round(value, 6) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({"case": case, **rounded}), flush=True)


def plan(number):
    """Each turn's reply length, and the seconds that the tool takes after it."""
    rng, turns = random.Random(number), []
    for _ in range(rng.randint(1, 8)):
        turns.append((min(400, round(16 * rng.lognormvariate(0, 1)) + 1), 0.2 * rng.lognormvariate(0, 1.2)))
    return [*turns[:-1], (turns[-1][0], 0)]


class LockStepEnv(ChatEnv):
    """At its best: the tools of a step run side by side, and an episode that ends is replaced at once."""

    def __init__(self):
        super().__init__(input_mode="tokens", batch_size=(AT_ONCE,), tokenizer=helpers.tokenizer())
        self.plans, self.finished = map(plan, itertools.count()), 0
        self.turns = [next(self.plans) for _ in range(AT_ONCE)]
        self.prompts = [[5] * 24 for _ in range(AT_ONCE)]

    def _reset(self, tensordict, **_):
        return lazy_stack([TensorDict(tokens=Tokens(prompt=torch.tensor(p))) for p in self.prompts])

    def _step(self, tensordict):
        time.sleep(max(turns.pop(0)[1] for turns in self.turns))
        for row, turns in enumerate(self.turns):
            if not turns:
                self.turns[row], self.prompts[row], self.finished = (
                    next(self.plans),
                    [5] * 24,
                    self.finished + 1,
                )
        return self._reset(None).update(
            {"reward": torch.zeros(AT_ONCE, 1), "done": torch.zeros(AT_ONCE, 1).bool()}
        )


class PlannedPolicy(TensorDictModuleBase):
    """vLLMPolicy cannot give each row a length of its own."""

    def __init__(self, pool, env):
        super().__init__()
        self.in_keys, self.out_keys, self.parts = [], ["action"], (pool, env)

    def forward(self, tensordict):
        pool, env = self.parts
        pairs = zip(env.prompts, env.turns, strict=True)
        futures = [pool.submit(prompt, max_tokens=turns[0][0], ignore_eos=True) for prompt, turns in pairs]
        for prompt, future in zip(env.prompts, futures, strict=True):
            prompt += future.result()[0].token_ids + [6] * 24
        return tensordict.set("action", torch.zeros(AT_ONCE))


async def planned_agent(episode, number, speed=1):
    messages = []
    for length, delay in plan(number):
        messages.append({"role": "user", "content": f"{number:05}"})
        messages.append(await episode.chat(messages, max_tokens=length, ignore_eos=True))
        await asyncio.sleep(delay / speed)
    return 0.0


def episodes(path, engines):
    with EnginePool(engines[0]) as pool:
        env, began = LockStepEnv(), time.monotonic()
        for _ in LLMCollector(env, policy=PlannedPolicy(pool, env), dialog_turns_per_batch=AT_ONCE):
            if (took := time.monotonic() - began) > 2 * SECONDS:
                break
        collector = EpisodeCollector(pool, planned_agent, itertools.count(), concurrency=AT_ONCE)
        began = time.monotonic()
        count = sum(1 for _ in itertools.takewhile(lambda _: time.monotonic() < began + SECONDS, collector))
        collector.shutdown()
    say("episodes a second", ours=count / SECONDS, lock_step=env.finished / took)


def batch(path, engines):
    from vllm import LLM, SamplingParams

    from torchrl_vllm.engines.local import engine_defaults

    defaults, env = engine_defaults(path, 1)
    os.environ.update(env, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    llm, rng = LLM(path, **defaults | OPTIONS), random.Random(0)
    sampling, times = {"max_tokens": 64, "ignore_eos": True, "logprobs": 0}, {"ours": [], "vllm": []}
    with EnginePool(engines[0]) as pool:
        for _, name in itertools.product(range(40), times):
            prompts = [[rng.randrange(3, 300) for _ in range(32)] for _ in range(64)]
            began = time.perf_counter()
            if name == "ours":
                pool.generate(prompts, **sampling)
            else:
                llm.generate(
                    [{"prompt_token_ids": p} for p in prompts], SamplingParams(**sampling), use_tqdm=False
                )
            times[name].append(time.perf_counter() - began)
    share = statistics.median(theirs / ours for ours, theirs in zip(*times.values(), strict=True))
    rates = {name: 64 * 64 / statistics.median(each) for name, each in times.items()}
    say("tokens a second", **rates, median_share=share)


def cpu_milliseconds(call, count):
    call()
    began = time.process_time()
    for _ in range(count):
        call()
    return 1e3 * (time.process_time() - began) / count


def client(path, engines):
    """TorchRL's own cost is the policy's with a ready reply, after as long a wait: a wait cools the caches."""
    with EnginePool(engines[0]) as pool:
        burst = cpu_milliseconds(lambda: pool.generate([[5, n] for n in range(200)], max_tokens=4), 50) / 200
        began = time.monotonic()
        alone = cpu_milliseconds(lambda: pool.submit([5, 6], max_tokens=4).result(), 200)
        wait = (time.monotonic() - began) / 200
    ours, own, own_without_wait = (
        vLLMPolicy(engines[0], input_mode="tokens", generate_kwargs={"max_new_tokens": 4}) for _ in range(3)
    )
    reply = ours._call_generate(sampling_params=ours.sampling_params, prompt_token_ids=[[5, 6]])
    own._call_generate = lambda *_, **__: time.sleep(wait) or reply
    own_without_wait._call_generate = lambda *_, **__: reply
    for policy in (own, own_without_wait):
        policy._stamp = policy._unpadded = lambda tensordict: tensordict
    row = lazy_stack([TensorDict(tokens=Tokens(prompt=torch.tensor([5, 6])))])
    policies = {"policy": ours, "torchrl": own, "torchrl_without_wait": own_without_wait}
    times = {name: [] for name in policies}
    for _, name in itertools.product(range(7), policies):
        times[name].append(cpu_milliseconds(lambda name=name: policies[name](row.copy()), 40))
    medians = {name: statistics.median(each) for name, each in times.items()}
    say("client CPU, ms", pool_among_200=burst, pool_alone=alone, **medians)


def many(path, engines):
    threads, memory = 0, []
    with EnginePool(engines) as pool:
        for _ in range(50):
            futures = [pool.submit([5, n % 290], max_tokens=1, detokenize=False) for n in range(2000)]
            threads = max(threads, threading.active_count())
            assert all(future.result(120) for future in futures)
            memory.append(psutil.Process().memory_info().rss / 1e6)
    say(
        "100,000 requests, 2,000 at once",
        threads=threads,
        megabytes_gained_after_10000=memory[-1] - memory[4],
    )


def prefix(path, engines):
    """Reusable are the whole blocks of the turns before."""
    counts = {"reusable": 0, "cached": 0}

    async def agent(episode, number):
        await planned_agent(episode, number, speed=10)
        for earlier, turn in itertools.pairwise(reply.turn for reply in episode.dialogue.record._replies):
            counts["reusable"] += (earlier.length - 1) // 128 * 128
            counts["cached"] += turn.completion.cached_tokens
        return 0.0

    collector = EpisodeCollector(engines, agent, range(1000, 1128), concurrency=AT_ONCE)
    list(collector)
    collector.shutdown()
    say("prefix served from the cache", share=counts["cached"] / counts["reusable"])


def chaos(path, engines, faults=200, kills=4):
    rng, model, models, running, rows = random.Random(0), helpers.load(path), {}, set(), []
    started, ending = itertools.count(), threading.Event()

    async def agent(episode, number):
        messages = []
        for length, delay in plan(number):
            messages.append({"role": "user", "content": f"{number:05}"})
            while messages[-1]["role"] == "user":  # A turn that is cancelled is asked again.
                running.add(
                    turn := asyncio.ensure_future(episode.chat(messages, max_tokens=length, ignore_eos=True))
                )
                await asyncio.wait([turn])
                running.discard(turn)
                messages += [] if turn.cancelled() else [turn.result()]
            await asyncio.sleep(delay / 10)
        return 0.0

    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(EnginePool(engines))
        updaters = [stack.enter_context(vLLMRemoteWeightUpdater(engines, model, in_flight="abort"))]

        def sync():
            version = updaters[0].push_weights(helpers.perturb(model, 0.002)).version
            models[version] = copy.deepcopy(model)

        sync()
        collector = EpisodeCollector(
            pool, agent, itertools.takewhile(lambda _: not ending.is_set(), started), concurrency=16
        )
        collecting = stack.enter_context(concurrent.futures.ThreadPoolExecutor()).submit(
            rows.extend, collector
        )
        stack.callback(ending.set)
        for fault in range(1, faults + 1):
            time.sleep(rng.uniform(0, 0.2))
            if fault % (faults // kills) == 1:
                os.kill((victim := pool.engines[0]).pid, signal.SIGKILL)
                updaters[0].remove_engine(victim)
                updaters[0].add_engine(new := stack.enter_context(LocalEngine(path, **OPTIONS)))
                pool.engines[:] = [pool.engines[1], new]
            elif rng.random() < 0.5:
                sync()
            elif turns := list(running):
                (turn := rng.choice(turns)).get_loop().call_soon_threadsafe(turn.cancel)
        ending.set()
        collecting.result(600)
        collector.shutdown()
    each = [row for group in rows for row in group.unbind(0)]
    say(
        "chaos",
        faults=faults,
        syncs=len(models) - 1,
        episodes=len(rows),
        lost=next(started) - 1 - len(rows),
        rows_of_several_versions=sum(len(row["token_versions"].unique()) > 2 for row in each),
        worst_logprob_gap=max(helpers.row_gap(row, models) for row in each),
    )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (batch, episodes, client, many, prefix, chaos)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    chosen = parser.parse_args().cases
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        tiny = helpers.save_tiny(folder, max_position_embeddings=4096)
        with concurrent.futures.ThreadPoolExecutor() as starter:
            two = [
                stack.enter_context(e) for e in starter.map(lambda _: LocalEngine(tiny, **OPTIONS), range(2))
            ]
        for name, case in cases.items():
            if name in (chosen or cases):
                case(tiny, two)
