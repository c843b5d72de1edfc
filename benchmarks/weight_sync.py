"""Weight sync against its baselines, side by side, with real engines in processes of their own.

    python benchmarks/weight_sync.py [CASE ...] [--repeats 15] [--plot out.png]

Prints one JSON line for each case; times are medians, in seconds. It runs in a network namespace of its own,
so the slow link and the byte counts concern nobody else. Every way of syncing is checked against transformers.
"""

import argparse
import contextlib
import copy
import json
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
os.environ.setdefault("GOMP_SPINCOUNT", "5000")  # As the engines have it.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import hosts  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402
from peers import BenchEngine  # noqa: E402

from torchrl_vllm import LocalEngine  # noqa: E402
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater  # noqa: E402
from torchrl_vllm.sync.session import Session  # noqa: E402

OPTIONS = {"kv_cache_memory_bytes": 128 << 20, "max_model_len": 256}
TEXT = Path(__file__).read_text()


def load(dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@torch.no_grad()
def change(model):
    """Every value, in any dtype, without drifting away."""
    model.grown = not getattr(model, "grown", False)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.mul_(1.02 if model.grown else 1 / 1.02)


@torch.no_grad()
def assert_serves(engine, model, limit=2e-3):
    ids = torch.arange(500, 508)[None]
    expected = model(input_ids=ids).logits[0, :-1].float().log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]
    gap = float((torch.tensor(engine.score(ids.tolist())[0]) - expected).abs().mean())
    assert gap < limit, f"the engine is {gap} off"


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(ways, before, repeats, measure=seconds):
    """The ways take turns, so that the machine's moods hit all alike. The first round warms up."""
    results = {name: [] for name in ways}
    for _ in range(1 + repeats):
        for name, way in ways.items():
            before()
            results[name].append(measure(way))
    return {name: statistics.median(values[1:]) for name, values in results.items()}


@contextlib.contextmanager
def slow_link():
    hosts.limit("lo", "1000mbit")
    try:
        yield
    finally:
        hosts.limit("lo", None)


def on_interface(function):
    before = hosts.bytes_sent("lo")
    function()
    return hosts.bytes_sent("lo") - before


def say(case, **values):
    print(json.dumps({"case": case, **{k: round(v, 4) for k, v in values.items()}}), flush=True)
    return {case: values}


def one_host(engine, model, repeats, name):
    limit = 2e-3 if name == "float32" else 0.25
    engine.per_tensor(model, keep=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        Updater(engine, model, transport="shm", delta=False) as updater,
    ):
        ways = {
            "floor": engine.floor,
            "per_tensor": lambda: engine.per_tensor(model),
            "disk": lambda: engine.from_disk(model, Path(folder) / "weights"),
            "ours": updater.push_weights,
        }
        for way in list(ways.values())[1:]:
            change(model)
            way()
            assert_serves(engine, model, limit)
        times = race(ways, lambda: change(model), repeats)
    results = say(
        f"one host, {name}",
        **times,
        over_floor=times["ours"] / times["floor"],
        faster_than_per_tensor=times["per_tensor"] / times["ours"],
    )
    with Updater(engine, model, transport="tcp", delta=False) as updater:
        times = race(
            {"per_tensor": ways["per_tensor"], "ours": updater.push_weights}, lambda: change(model), repeats
        )
        assert_serves(engine, model, limit)
    return results | say(f"TCP on loopback, {name}", **times, faster=times["per_tensor"] / times["ours"])


def longest_gap(engine, sync):
    stamps, done = [], threading.Event()

    def client():
        while not done.is_set():
            engine.generate([[500]], max_tokens=1)
            stamps.append(time.perf_counter())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client)
        time.sleep(0.4)
        sync()
        time.sleep(0.2)
        done.set()
        running.result()
    return max(b - a for a, b in zip(stamps, stamps[1:], strict=False))  # noqa: RUF007


def float32(repeats):
    model = load()
    with BenchEngine(MODEL, **OPTIONS) as engine:
        results = one_host(engine, model, repeats, "float32")
        with Updater(engine, model) as updater:
            source, target = (torch.ones(size_of(model), dtype=torch.uint8) for _ in range(2))
            pending = [updater.push_weights(wait=False)]
            ways = {
                "memcpy": lambda: target.copy_(source),
                "held": lambda: pending.append(updater.push_weights(wait=False)),
            }
            times = race(ways, lambda: (pending[-1].result(), change(model)), repeats)
            pending[-1].result()
        results |= say("background", **times, memcpys=times["held"] / times["memcpy"])
        with Updater(engine, model, transport="tcp", delta=False) as updater:
            updater.push_weights()
            ways = {"per_tensor": lambda: engine.per_tensor(model), "ours": updater.push_weights}
            with slow_link():
                gaps = race(ways, lambda: change(model), 1, lambda way: longest_gap(engine, way))
        return results | say(
            "1 Gbit/s, longest gap in generation", **gaps, shorter=gaps["per_tensor"] / gaps["ours"]
        )


def bfloat16(repeats):
    from transformers import AutoTokenizer

    model = load(torch.bfloat16)
    with BenchEngine(MODEL, dtype="bfloat16", **OPTIONS) as engine:
        results = one_host(engine, model, repeats, "bfloat16")
        master, ids = load(), torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(TEXT))
        optimizer, batches, shares = (
            torch.optim.AdamW(master.parameters(), 7e-6, fused=True),
            iter(ids.split(16)),
            [],
        )

        def step():
            batch = next(batches)[None]
            master(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            changed = 0
            for low, high in zip(model.parameters(), master.parameters(), strict=True):
                changed += int((low != high.bfloat16()).count_nonzero())
                low.data.copy_(high)
            shares.append(changed / (size_of(model) / 2))

        times, sent = {}, {}
        for name, delta in (("dense", False), ("ours", "auto")):
            with Updater(engine, model, transport="tcp", delta=delta) as updater:
                updater.push_weights()
                with slow_link():
                    times |= race({name: updater.push_weights}, step, 5 if delta else 1)
                    step()
                    sent[name] = on_interface(updater.push_weights)
        assert_serves(engine, model, 0.25)
    return results | say(
        "1 Gbit/s, bfloat16 after an AdamW step",
        **times,
        changed=statistics.median(shares[-6:]),
        faster=times["dense"] / times["ours"],
        share_of_bytes=sent["ours"] / sent["dense"],
    )


def shards(repeats):
    model, shares = load(), {}
    with LocalEngine(MODEL, 3, **OPTIONS) as engine:
        for staging in ("host", "none"):
            with Updater(engine, model, transport="tcp", staging=staging, delta=False) as updater:
                updater.push_weights()
                change(model)
                shares[f"staging_{staging}"] = on_interface(updater.push_weights) / size_of(model)
                assert_serves(engine, model)
    return say("TP=3, bytes on the interface over the model's", **shares)


def fleet(repeats):
    model, ordered, commit, results = load(), [], Session.commit, {}
    Session.commit = lambda *arguments: ordered.append(time.perf_counter()) or commit(*arguments)

    def until_staged(push):
        ordered.clear()
        start = time.perf_counter()
        push()
        return max(ordered) - start

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        engines = list(map(stack.enter_context, pool.map(lambda _: LocalEngine(MODEL, **OPTIONS), range(4))))
        for count in (1, 4):
            with Updater(engines[:count], model, transport="tcp", delta=False) as updater:
                results |= race(
                    {f"stage_{count}": updater.push_weights}, lambda: change(model), 5, until_staged
                )
                results[f"bytes_{count}"] = on_interface(updater.push_weights)
        for engine in engines:
            assert_serves(engine, model)
    Session.commit = commit
    ratios = {f"{what}_ratio": results[f"{what}_4"] / results[f"{what}_1"] for what in ("stage", "bytes")}
    return say("4 engines on one host", **results, **ratios)


def lora(repeats):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(
        load(), LoraConfig(r=16, target_modules="all-linear", init_lora_weights="gaussian")
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    times = {}
    with LocalEngine(MODEL, enable_lora=True, **OPTIONS) as engine:
        for name, weights in (("adapter", model), ("full", load())):
            with Updater(engine, weights) as updater:
                times |= race(
                    {name: updater.push_weights}, lambda weights=weights: change(weights), repeats + 2
                )
                assert_serves(engine, weights)
    return say("rank-16 adapter", **times, faster=times["full"] / times["adapter"])


def larger(model):
    """Ten times the parameters, by widening."""
    config = copy.deepcopy(model.config)
    config.update(
        {"hidden_size": 1920, "intermediate_size": 5504, "num_attention_heads": 30, "num_key_value_heads": 10}
    )
    with torch.device("meta"):
        return type(model)(config).to(model.dtype)


def scale(repeats):
    results = {}
    for name in ("small", "large"):
        model = load(torch.bfloat16)
        if name == "large":
            model = larger(model).to_empty(device="cpu")
            model.tie_weights()
            for parameter in model.parameters():
                parameter.data.fill_(0.01)
        with tempfile.TemporaryDirectory() as folder:
            model.config.save_pretrained(folder)
            options = {"dtype": "bfloat16", "load_format": "dummy", "tokenizer": MODEL, **OPTIONS}
            with LocalEngine(folder, **options) as engine, Updater(engine, model) as updater:
                processes = [psutil.Process(), psutil.Process(engine.pid)]
                before = sum(process.memory_full_info().pss for process in processes)
                results |= race({name: updater.push_weights}, lambda model=model: change(model), 3)
                results[f"{name}_memory"] = (
                    sum(process.memory_full_info().pss for process in processes) - before
                )
                results[f"{name}_size"] = size_of(model)
    ratios = {
        f"grew{what}": results[f"large{what}"] / results[f"small{what}"] for what in ("", "_memory", "_size")
    }
    return say("a model ten times larger", **results, **ratios)


def plot(results, path):
    from matplotlib.figure import Figure

    cases = {case: values for case, values in results.items() if "ours" in values}
    figure = Figure(figsize=(8, 1.15 * len(cases)), layout="constrained")
    for axes, (case, values) in zip(
        figure.subplots(len(cases), squeeze=False)[:, 0], cases.items(), strict=True
    ):
        names = [name for name in ("ours", "floor", "per_tensor", "disk", "dense") if name in values]
        bars = axes.barh(names, [values[name] for name in names], color=["#2a78b5", *["#bbbbbb"] * 3])
        axes.bar_label(bars, fmt="%.2f s", padding=3, fontsize=8)
        axes.set_title(case, loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.12 * max(values[name] for name in names)))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (float32, bfloat16, lora, shards, fleet, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--plot")
    options = parser.parse_args()
    if "HF_HUB_OFFLINE" not in os.environ:
        from transformers import AutoTokenizer

        load(), AutoTokenizer.from_pretrained(MODEL)  # The namespace has no way out.
        os.environ["HF_HUB_OFFLINE"] = "1"
    hosts.enter()
    everything = {}
    for chosen in options.cases or cases:
        everything |= cases[chosen](options.repeats)
        if options.plot:
            plot(everything, options.plot)
