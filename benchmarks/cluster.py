"""Weight sync between hosts: network namespaces behind shaped links, with bytes counted on their interfaces.

    python benchmarks/cluster.py [CASE ...]

Prints one JSON line for each row. "The wire" is the model's bytes over the lesser of the trainers' links
together and one engine host's link. Each row is the second sync of its updater, and is then verified.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import statistics
import tempfile
import time

import hosts

if __name__ == "__main__":
    hosts.enter()

import roles
import torch
from hosts import everywhere

from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.net.store import serve_store
from torchrl_vllm.sync import planner, staging
from torchrl_vllm.wire.checksum import checksum
from torchrl_vllm.wire.chunks import Partition
from torchrl_vllm.wire.layout import Layout, Spec
from torchrl_vllm.wire.plan import LoadPlan, Use
from torchrl_vllm.wire.segment import Segment

WIDE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "tie_word_embeddings": True}
MODELS = {
    "dense": {"model_type": "llama", "intermediate_size": 1344, "num_hidden_layers": 16},
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": 12,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 288,
        "head_dim": 64,
        "num_hidden_layers": 8,
    },
}


def say(case, **values):
    print(json.dumps({"case": case, **{key: round(value, 4) for key, value in values.items()}}), flush=True)


def counting(members, work):
    """What ``work`` returns, and the bytes that each host sent and received meanwhile."""
    before = [host.traffic for host in members]
    result, after = work(), [host.traffic for host in members]
    sent, received = ([b[side] - a[side] for a, b in zip(before, after, strict=True)] for side in (0, 1))
    return result, sent, received


class Setting:
    """Ranks and engine hosts, with the speed of their links in Mbit/s."""

    def __init__(self, name, ranks, rank_rate, servers, server_rate):
        self.name, self.ranks, self.servers = name, ranks, servers
        self.rates = dict.fromkeys(ranks, rank_rate) | dict.fromkeys(servers, server_rate)
        self.bytes_a_second = min(rank_rate * len(ranks), server_rate) * 1e6 / 8

    @contextlib.contextmanager
    def shaped(self):
        for host, rate in self.rates.items():
            host.shape(f"{rate}mbit")
        yield
        for host in self.rates:
            if host.process.poll() is None:
                host.shape(None)

    def start(self, engines, path, layout, **model):
        self.engines = engines[: len(self.servers)]
        self.size = everywhere(self.ranks, "build", path, layout, **model)[0]
        self.wire = self.size / self.bytes_a_second
        everywhere(self.ranks, "connect", self.engines, timeout=30)
        everywhere(self.ranks, "push")

    def stop(self):
        everywhere(self.ranks, "connect", None)

    def measure(self, case, share=1.0):
        everywhere(self.ranks, "change", share=share)
        with self.shaped():
            reports, sent, received = counting(self.rates, lambda: everywhere(self.ranks, "push"))
        assert not reports[0]["failed"], reports[0]
        count = len(self.ranks)
        say(
            f"{self.name}: {case}",
            model_mb=self.size / 1e6,
            seconds=reports[0]["seconds"],
            over_wire=reports[0]["seconds"] / self.wire,
            trainers_sent=sum(sent[:count]) / self.size,
            busiest_rank_sent=max(sent[:count]) / self.size,
            most_into_a_host=max(received[count:]) / self.size,
            busiest_rank_keeps=max(report["shared"] for report in reports) / self.size,
            buffers_mb=max(report["buffers"] for report in reports) / 1e6,
            gap=everywhere(self.ranks, "verify")[0],
        )

    def peer(self):
        shapes, store = self.ranks[0].call("shapes").result(), serve_store(hosts.Cluster.address, 600)
        where, size = (store.host, store.port), 1 + len(self.servers)

        def run():
            calls = [
                h.call("gather_and_broadcast", where, None if i else 0, size)
                for i, h in enumerate(self.ranks)
            ]
            calls += [
                h.call("gather_and_broadcast", where, i, size, shapes) for i, h in enumerate(self.servers, 1)
            ]
            return max(call.result() for call in calls)

        with self.shaped():
            seconds, sent, _ = counting(self.ranks, run)
        say(
            f"{self.name}: PyTorch's gather and broadcast, without loading",
            over_wire=seconds / self.wire,
            busiest_rank_sent=max(sent) / self.size,
        )

    def lose_a_relay(self, how):
        """The second host of the chain, half-way through."""
        victim, others = self.servers[1], [self.engines[0], *self.engines[2:]]
        version = others[0].version + 1
        everywhere(self.ranks, "change")

        def run():
            began, pushing = time.perf_counter(), self.ranks[0].call("push")
            time.sleep(self.wire / 2)
            victim.signal(how)
            while any(engine.version < version for engine in others):
                assert time.perf_counter() - began < 300
                time.sleep(0.1)
            seconds = time.perf_counter() - began
            assert len(pushing.result()["failed"]) == 1
            return seconds

        with self.shaped():
            seconds, sent, _ = counting(self.ranks, run)
            victim.signal(signal.SIGCONT)
        say(
            f"{self.name}: a relay gets {how.name}",
            over_wire=seconds / self.wire,
            trainers_sent=sum(sent) / self.size,
        )

    def join_late(self, engine):
        def run():
            began = time.perf_counter()
            self.ranks[0].call("updater_call", "add_engine", engine).result()
            return time.perf_counter() - began

        with self.shaped():
            seconds, sent, _ = counting(self.ranks, run)
        gap = everywhere(self.ranks, "verify")[0]
        say(
            f"{self.name}: a late joiner",
            over_wire=seconds / self.wire,
            trainers_sent=sum(sent) / self.size,
            gap=gap,
        )


def settings(cluster, kind):
    """Real engines on five hosts, with trainers for both settings."""
    folder = cluster.enter_context(tempfile.TemporaryDirectory())
    path, servers = (
        roles.helpers.save_tiny(folder, **WIDE, **MODELS[kind]),
        [cluster.host() for _ in range(5)],
    )
    started = everywhere(servers, "engine", path, kv_cache_memory_bytes=64 << 20)
    wide = Setting("1 to 5", cluster.trainer(1), 200, servers, 200)
    sharded = Setting("4 to 2", cluster.trainer(4), 50, servers[:2], 400)
    return path, [engine for engine, _ in started], {sharded: "fsdp2", wide: "whole"}


def one_row(cluster, kind, case, **model):
    path, engines, layouts = settings(cluster, kind)
    for setting, layout in layouts.items():
        setting.start(engines, path, layout, **model)
        setting.measure(case)
        setting.stop()


def moe(cluster):
    one_row(cluster, "moe", "MoE")


def lora(cluster):
    one_row(cluster, "dense", "merged LoRA", lora=True)


def dense(cluster):
    path, engines, layouts = settings(cluster, "dense")
    for setting, layout in layouts.items():
        rows = {"dense": {}, "1% of bfloat16": {"dtype": torch.bfloat16}}
        for case, model in (*rows.items(), ("ZeRO-3", {"layout": "zero3"})):
            setting.start(engines, path, **{"layout": layout, **model})
            setting.measure(case, 0.01 if "dtype" in model else 1.0)
            if case == "dense":
                setting.peer()
            setting.stop()
    setting.start(engines, path, "whole")
    setting.lose_a_relay(signal.SIGSTOP)
    setting.join_late(engines[1])
    setting.lose_a_relay(signal.SIGKILL)


def weights():
    return {f"t{index}": torch.randn(1 << 20) for index in range(48)}


def many(cluster):
    """32 hosts that only stage, at 100 Mbit/s."""
    servers, tensors = [cluster.host() for _ in range(32)], weights()
    size = sum(tensor.nbytes for tensor in tensors.values())
    with Updater(everywhere(servers, "sink")) as updater:
        updater.push_weights(tensors)
        tensors = weights()
        for host in servers:
            host.shape("100mbit")
        hosts.limit("bridge", "100mbit")
        report, sent, _ = counting(servers, lambda: updater.push_weights(tensors))
        hosts.limit("bridge", None)
        expected = {name: checksum(tensor) for name, tensor in tensors.items()}
        assert everywhere(servers, "sunk") == [expected] * len(servers)
    over_wire = report.seconds / (size / 12.5e6)
    say(
        "1 to 32",
        over_wire=over_wire,
        trainers_sent=report.bytes_sent / size,
        busiest_host_sent=max(sent) / size,
    )


def loopback(cluster):
    host, tensors = cluster.host(isolated=False), weights()
    size = sum(tensor.nbytes for tensor in tensors.values())
    segment, ours, bare = Segment.create(size), [], []
    with (
        Updater(host.call("sink").result(), transport="tcp", delta=False) as updater,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        for _ in range(16):
            ours.append(updater.push_weights(tensors, wait=False).result().phases["stage"])
            began, receiving = time.perf_counter(), host.call("receive_bare", listener.getsockname(), size)
            with listener.accept()[0] as connection:
                sent = 0
                while sent < size:
                    sent += os.sendfile(connection.fileno(), segment.fd, sent, size - sent)
            receiving.result()
            bare.append(time.perf_counter() - began)
    ours, bare = (statistics.median(times[2:]) for times in (ours, bare))
    say("loopback, staging alone", seconds=ours, sendfile=bare, over_sendfile=ours / bare)


def planning(cluster):
    """A 70B model's 723 tensors, each cut over 512 ranks, for 64 hosts of eight workers."""
    ranks, layout = 512, Layout(Spec.of(f"t{i}", torch.bfloat16, (12288, 8192)) for i in range(723))
    each, numbers = layout.specs[0].numel // ranks, torch.arange(723)
    claims = [
        torch.stack([numbers, 0 * numbers + rank * each, 0 * numbers + each], 1) for rank in range(ranks)
    ]
    rows = [((first, first + 1536), (0, 8192)) for first in range(0, 12288, 1536)]
    fleet = [
        tuple(LoadPlan({name: Use(box, torch.bfloat16, ()) for name in layout.spans}) for box in rows)
        for _ in range(64)
    ]
    began = time.perf_counter()
    partition = Partition.of(layout, claims, 1 << 20)
    needs = [staging.needs(partition, plans) for plans in fleet]
    planner.plan(
        partition.owned_bytes,
        [planner.Host(key, len(own), f"tcp://{i}") for i, (key, own) in enumerate(needs)],
    )
    say("planning for 512 ranks and 64 hosts", seconds=time.perf_counter() - began, chunks=len(partition))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (planning, loopback, many, dense, lora, moe)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    torch.set_num_threads(1)
    network = hosts.Cluster()
    for chosen in parser.parse_args().cases or cases:
        with network:
            cases[chosen](network)
