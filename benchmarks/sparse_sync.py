"""What a sync of few changes costs: its bytes, its encoding, its pause, and the generation around it.

    python benchmarks/sparse_sync.py [CASE ...] [--repeats 15]
    USE_HUB_KERNELS=NO PYTHONPATH=.venv/newest python benchmarks/sparse_sync.py sparse_disk    # after make test-newest

Prints one JSON line for each case; times are medians, in seconds. The model is SmolLM2-135M in bfloat16, and the
changes are those of real AdamW steps on float32 weights. Engines are laid out as on a GPU unless a case says otherwise.
"""

import argparse
import asyncio
import collections
import itertools
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from weight_sync import MODEL, OPTIONS, TEXT, assert_serves, load, race, say, seconds, size_of

# isort: split
import gpu_layout
import torch
from peers import BenchEngine

from torchrl_vllm import EnginePool, LocalEngine
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.wire.chunks import Portion, holding_all
from torchrl_vllm.wire.layout import Layout, Spec
from torchrl_vllm.wire.messages import HEADER, ChunkRequest
from torchrl_vllm.wire.segment import Segment
from torchrl_vllm.wire.snapshot import Snapshot

AS_ON_A_GPU = {"worker_extension_cls": "faults.Hooks", "env": {gpu_layout.VARIABLE: "1"}}
CORES = min(8, len(os.sched_getaffinity(0)))
ONE_PERCENT, THREE_PERCENT = 7e-6, 1.5e-5  # Learning rates.


def steps(rate, count):
    """The weights in bfloat16, at the start and after each step."""
    from transformers import AutoTokenizer

    master, ids = load(), torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(TEXT))
    optimizer = torch.optim.AdamW(master.parameters(), rate, fused=True)
    for batch in ids.split(64)[: count + 1]:
        yield {name: parameter.detach().bfloat16() for name, parameter in master.named_parameters()}
        master(input_ids=batch[None], labels=batch[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def two_versions():
    """Before and after the eighth step."""
    return list(itertools.islice(steps(ONE_PERCENT, 8), 7, None))


def changed(old, new):
    return sum(int((old[name] != new[name]).count_nonzero()) for name in old)


def snapshot_of(tensors):
    layout = Layout(Spec.of(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    snapshot = Snapshot(1, Portion(layout, holding_all(layout.specs), 1 << 20), Segment.create(layout.nbytes))
    with snapshot.writing():
        for name, tensor in tensors.items():
            snapshot.write(name, tensor)
    return snapshot


def encoded(new, old, threads=CORES):
    """The bytes on the wire. A host asks for deltas over a connection for each core, and each has a thread."""
    chunks = list(range(-(-new.portion.nbytes >> 20)))

    def lane(first):
        parts = new.outgoing(ChunkRequest(1, 1, chunks[first::threads]), old)
        return sum(HEADER.size + part.header.size for part in parts if part)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lane, range(threads)))


def copier(size):
    source, target = (torch.ones(size, dtype=torch.uint8) for _ in range(2))
    return lambda: target.copy_(source)


def sizes(repeats):
    """verl's format, TRL's and vLLM's have a 32-bit index and the 16-bit value for each change."""
    for rate in (ONE_PERCENT, THREE_PERCENT):
        shares, each = [], []
        for old, new in itertools.pairwise(steps(rate, 10)):
            shares.append((count := changed(old, new)) / sum(map(torch.numel, new.values())))
            each.append(encoded(snapshot_of(new), snapshot_of(old)) / count)
        say(
            f"bytes for each changed value, over ten steps at {rate:g}",
            least_changed=min(shares),
            most_changed=max(shares),
            median=statistics.median(each),
            most=max(each),
            index_and_value=6,
        )


def encoding(repeats):
    old, new = map(snapshot_of, two_versions())
    ways = {"copy": copier(new.portion.nbytes), "ours": lambda: encoded(new, old)}
    times = race({**ways, "one_thread": lambda: encoded(new, old, 1)}, lambda: None, repeats)
    say(
        "encoding, with checksums",
        **times,
        copies=times["ours"] / times["copy"],
        copies_on_one_thread=times["one_thread"] / times["copy"],
    )


def pause(repeats):
    versions, model = two_versions(), load(torch.bfloat16)
    dense = [{name: tensor * scale for name, tensor in versions[0].items()} for scale in (1.02, 0.98)]
    copy = copier(size_of(model))
    for layout, options in (("as on a GPU", AS_ON_A_GPU), ("packed for the CPU", {})):
        with LocalEngine(MODEL, dtype="bfloat16", **OPTIONS, **options) as engine:
            for transport in ("tcp", "shm"):
                found = {name: [] for name in ("copy", "sparse", "sparse_pause", "dense", "dense_pause")}
                with Updater(engine, model, transport=transport) as updater:
                    for _ in range(1 + repeats):
                        for name, (first, second) in (("dense", dense), ("sparse", versions)):
                            updater.push_weights(first)
                            found["copy"].append(seconds(copy))
                            report = updater.push_weights(second)
                            found[name].append(report.seconds)
                            found[f"{name}_pause"].append(report.stall_seconds)
                model.load_state_dict(versions[1], strict=False)
                assert_serves(engine, model, 0.25)
                times = {name: statistics.median(values[1:]) for name, values in found.items()}
                say(
                    f"1% against all, {layout}, {transport}",
                    **times,
                    share_of_pause=times["sparse_pause"] / times["dense_pause"],
                    copies=times["sparse"] / times["copy"],
                )


def sparse_disk(repeats):
    """One engine takes the same changes in both ways. For ours, it pulls them over TCP."""
    versions, model = two_versions(), load(torch.bfloat16)
    turns, found = itertools.cycle(versions), collections.defaultdict(list)
    os.environ.update(AS_ON_A_GPU["env"])
    options = {"dtype": "bfloat16", "weight_transfer_config": {"backend": "sparse_disk"}, **OPTIONS}
    with BenchEngine(MODEL, **options) as engine, tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        old = dict(load(torch.bfloat16).named_parameters())
        for version, new in enumerate(itertools.islice(turns, 2 + repeats), 1):
            began = time.perf_counter()
            paused, size = engine.sparse_disk(old, old := new, folder, version)
            for name, value in (
                ("theirs", time.perf_counter() - began),
                ("their_pause", paused),
                ("their_bytes", size),
            ):
                found[name].append(value)
        model.load_state_dict(old, strict=False)
        assert_serves(engine, model, 0.25)
        with Updater(engine, model, transport="tcp") as updater:
            for report in map(updater.push_weights, itertools.islice(turns, 2 + repeats)):
                for name, value in (
                    ("ours", report.seconds),
                    ("our_pause", report.stall_seconds),
                    ("our_bytes", report.bytes_sent),
                ):
                    found[name].append(value)
    say(
        "against vLLM's sparse_disk",
        **{name: statistics.median(values[2:]) for name, values in found.items()},
    )


def long_engine():
    options = {"kv_cache_memory_bytes": 3 << 30, "max_model_len": 4096, **AS_ON_A_GPU}
    return LocalEngine(MODEL, dtype="bfloat16", **options)


def generation(repeats):
    """Eight requests of 3,000 tokens and 256 new ones. The syncs come at even steps of their progress."""
    versions, rng = two_versions(), random.Random(0)
    turns, length = itertools.cycle(versions), 256

    def run(engine, pool, updater, syncs):
        began, start = time.perf_counter(), engine.stats()["generated_tokens"]
        prompts = [[rng.randrange(500, 40_000) for _ in range(3000)] for _ in range(8)]
        futures = [pool.submit(prompt, max_tokens=length, ignore_eos=True) for prompt in prompts]
        for number in range(1, 5):
            while engine.stats()["generated_tokens"] - start < 8 * length * number / 5:
                time.sleep(0.05)
            if syncs:
                updater.push_weights(next(turns))
        assert all(len(set(future.result()[0].token_versions)) == 1 + 4 * syncs for future in futures)
        return time.perf_counter() - began

    with long_engine() as engine, EnginePool(engine) as pool:
        found = {"none": [], "keep": [], "drop": []}
        for round_ in range(3):
            for name in list(found)[: 2 if round_ else 3]:
                with Updater(engine, in_flight="keep", cache="drop" if name == "drop" else "keep") as updater:
                    for _ in versions:
                        updater.push_weights(next(turns))
                    found[name].append(run(engine, pool, updater, name != "none"))
    times = {name: statistics.median(values) for name, values in found.items()}
    ratios = {f"{name}_over_none": times[name] / times["none"] for name in ("keep", "drop")}
    say("8 requests of 3,000 tokens under 4 syncs", **times, **ratios)


def episodes(repeats):
    """Eight episodes of five turns, with a sync after each but the last. Reusable is all of the turn before."""
    turns, words = itertools.cycle(two_versions()), TEXT.split()

    async def play(pool, engine, updater):
        opened = [(pool.episode(max_tokens=32, ignore_eos=True), []) for _ in range(8)]
        reusable, before, rng = 0, engine.stats(), random.Random(updater.last_report.version)
        last = before
        for turn in range(5):
            if turn:
                now = engine.stats()
                reusable += sum(now[key] - last[key] for key in ("prompt_tokens", "generated_tokens"))
                last = now
                updater.push_weights(next(turns))
            for _, messages in opened:
                messages.append(
                    {"role": "user", "content": " ".join(rng.choices(words, k=40 if turn else 400))}
                )
            replies = await asyncio.gather(*(episode.chat(messages) for episode, messages in opened))
            for (_, messages), reply in zip(opened, replies, strict=True):
                messages.append(reply)
        rows = [episode.finish(0)[0] for episode, _ in opened]
        return {
            "from_cache": (engine.stats()["cached_tokens"] - before["cached_tokens"]) / reusable,
            "tokens": statistics.fmean(len(row["tokens", "full"]) for row in rows),
            "context_age": max(int(row["context_age"]) for row in rows),
        }

    with long_engine() as engine, EnginePool(engine) as pool:
        for cache in ("keep", "drop"):
            with Updater(engine, cache=cache) as updater:
                updater.push_weights(next(turns))
                began = time.perf_counter()
                found = asyncio.run(play(pool, engine, updater))
                say(f"episodes under 4 syncs, cache={cache}", **found, seconds=time.perf_counter() - began)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (sizes, encoding, pause, sparse_disk, generation, episodes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    for chosen in options.cases or [case for case in cases if case != "sparse_disk"]:
        cases[chosen](options.repeats)
