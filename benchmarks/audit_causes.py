"""How often the audit names just what was planted, on SmolLM2-135M with real AdamW steps and real engines.

    python benchmarks/audit_causes.py [--dtype bfloat16] [--repeats 3]

Prints one JSON line for each case. Steps have the demo's learning rate. Each repeat has new ones, and 16 new rows
with 64 sampled tokens for each case.
"""

import argparse
import asyncio
import collections
import contextlib
import copy
import itertools
import statistics
import tempfile
import time

from weight_sync import MODEL, OPTIONS, TEXT, load, say

# isort: split
import torch
from transformers import AutoTokenizer

from torchrl_vllm import EnginePool, LocalEngine, audit
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.auditing.causes import KEPT_CACHE, NUMERICS, SAMPLING, SOMETHING_ELSE, STALENESS
from torchrl_vllm.parameter_server import Archive
from torchrl_vllm.recipes.keys import DEMO_LR

TOPICS = "rivers bread chess sleep maps bees glass rain iron music ships salt bridges moss clocks wool"


def cases(pool, model, step):
    """Each has its name, its causes, its rows and the trainer's version."""

    def play(between=None, **sampling):
        async def episode(topic):
            opened = pool.episode(max_tokens=32, ignore_eos=True, **sampling)
            messages = [{"role": "user", "content": f"{TEXT[:400]}\nNow tell me about {topic}."}]
            messages += [await opened.chat(messages), {"role": "user", "content": "Go on."}]
            return opened, messages

        async def all_of_them():
            opened = await asyncio.gather(*map(episode, TOPICS.split()))
            if between:
                between()
            await asyncio.gather(*(each.chat(messages) for each, messages in opened))
            return [row for each, _ in opened for row in each.finish(0)]

        return asyncio.run(all_of_them())

    def sample(**sampling):
        prompts = [f"{TEXT[:100]}\nSome facts about {topic}:" for topic in TOPICS.split()]
        return pool.engines[0].generate(prompts, max_tokens=64, ignore_eos=True, **sampling)

    first, clean, cut = step(), play(), sample(top_p=0.9)
    yield "nothing", [], clean, first
    yield "top_p=0.9", [SAMPLING], cut, first
    yield (
        "temperature=0.7, top_k=20, top_p=0.8",
        [SAMPLING],
        sample(temperature=0.7, top_k=20, top_p=0.8),
        first,
    )
    kept = play(between=step)
    yield "one step of staleness", [STALENESS], clean, first + 1
    yield "that and top_p=0.9", [STALENESS, SAMPLING], cut, first + 1
    yield "that and a kept cache", [STALENESS, KEPT_CACHE], kept, first + 1
    served = copy.deepcopy(model)
    missed = step(served)
    yield "a missed step", [SOMETHING_ELSE], play(), missed
    *_, missed = (step(served) for _ in range(15))
    yield "16 missed steps", [SOMETHING_ELSE], play(), missed


def main(dtype, repeats):
    model, found = load(), collections.defaultdict(list)
    optimizer = torch.optim.AdamW(model.parameters(), DEMO_LR, fused=True)
    batches = itertools.cycle(torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(TEXT)).split(64)[:-1])
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        options = {**OPTIONS, "kv_cache_memory_bytes": 1 << 30, "max_model_len": 512}
        engine = stack.enter_context(
            LocalEngine(MODEL, dtype=dtype, logprobs_mode="processed_logprobs", **options)
        )
        pool, updater = (
            stack.enter_context(EnginePool(engine)),
            stack.enter_context(Updater(engine, cache="keep")),
        )
        archive = stack.enter_context(Archive([engine], store, None, 120))

        def step(served=model):
            batch = next(batches)[None]
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            archive.publish_as(version := updater.push_weights(served).version, model)
            return version

        for _ in range(repeats):
            for name, planted, rows, version in list(cases(pool, model, step)):
                began, report = time.perf_counter(), audit(rows, store, version=version)
                wanted = {*planted, *[NUMERICS] * (dtype != "float32")}
                found[name].append((set(report.causes) == wanted, report, time.perf_counter() - began))
                if not found[name][-1][0]:
                    print(f"{name}:\n{report}", flush=True)
    for name, results in found.items():
        right, reports, times = zip(*results, strict=True)
        gaps = {
            cause: statistics.median(report.gaps[cause] for report in reports) for cause in reports[0].gaps
        }
        say(f"{name}, {dtype}", right=sum(right), of=repeats, seconds=statistics.median(times), **gaps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--repeats", type=int, default=3)
    main(**vars(parser.parse_args()))
