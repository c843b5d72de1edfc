"""The same random operations, stalls and restarts on one node and on three have the same outcomes."""

import collections
import contextlib
import random
import threading
import time

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from torchrl_vllm import RemoteReplayBuffer, ReplayBufferNode
from torchrl_vllm.net.channel import reserved_port
from torchrl_vllm.replay.client import roster

OUTAGE_SECONDS, GROUP = 0.25, 4
KINDS = {
    "prioritized": {"alpha": 1.0},
    "consuming": {"consume_after_n_samples": 1},
    "grouped": {"consume_after_n_samples": 1, "group_key": "query", "group_size": GROUP},
}
EXTRAS = [True, 7, 2**40 + 5, 0.5, torch.tensor(5, dtype=torch.int32), torch.ones(2, 2), "text"]


class Cluster(contextlib.ExitStack):
    """Two clients, and nodes of which one at a time is out for a while."""

    def __init__(self, folder, count, options):
        super().__init__()
        self.folder, self.nodes, self.outage = folder, [None] * count, None
        self.ports = [self.enter_context(reserved_port()) for _ in range(count)]
        addresses = [self.start(number, options) for number in range(count)]
        self.callback(lambda: [node.close() for node in self.nodes])
        self.clients = [self.enter_context(RemoteReplayBuffer(addresses, direct=on)) for on in (True, False)]
        self.callback(self.recover)

    def start(self, number, options=None):
        self.nodes[number] = ReplayBufferNode(400, scratch_dir=self.folder / str(number), **options or {})
        return self.nodes[number].serve(port=self.ports[number])

    def recover(self):
        if self.outage:
            self.outage.join(30)

    def disturb(self, number, restart):
        number, began = number % len(self.nodes), threading.Event()

        def be_out():
            with (
                contextlib.nullcontext(self.nodes[number].close())
                if restart
                else self.nodes[number]._core.locked()
            ):
                began.set()
                time.sleep(OUTAGE_SECONDS)
            if restart:
                self.start(number)

        self.recover()
        self.outage = threading.Thread(target=be_out)
        self.outage.start()
        assert began.wait(30)


def described(batch):
    def plain(value):
        return value.double().tolist() if torch.is_tensor(value) else value

    kept = ("id", "query", "reward", "tokens", "a", "b", "c")
    rows = ({key: plain(row[key]) for key in kept if key in row.keys()} for row in batch.unbind(0))  # noqa: SIM118
    return sorted(rows, key=lambda row: row["id"])


class Script:
    """What it does next depends only on its seed, and on outcomes that are to be equal."""

    def __init__(self, cluster, kind, seed):
        self.cluster, self.kind, self.rng = cluster, kind, random.Random(seed)
        self.index, self.ready, self.held = {}, 0, collections.Counter()
        self.begun, self.next_id, self.step = collections.Counter(), 0, 0

    def write(self, buffer):
        query, extra = self.rng.randrange(6), {}
        count = self.rng.randint(1, GROUP - self.begun[query])
        if self.rng.random() < 0.5:
            extra[self.rng.choice("abc")] = self.rng.choice(EXTRAS)
        ids, self.next_id = range(self.next_id, self.next_id + count), self.next_id + count
        rows = [TensorDict(id=i, query=query, reward=0, tokens=torch.arange(i % 5), **extra) for i in ids]
        self.index |= dict(zip(ids, buffer.extend(lazy_stack(rows)).tolist(), strict=True))
        self.begun[query] = (self.begun[query] + count) % GROUP
        self.ready += count if self.kind != "grouped" else GROUP * (not self.begun[query])

    def patch(self, buffer):
        index = torch.tensor(self.rng.sample(list(self.index.values()), min(3, len(self.index))))
        late = {"reward": torch.full((len(index),), self.rng.choice([3, 0.25]))}
        updated = buffer.update_if_present(index=index, generation=buffer.generations_of(index), patch=late)
        return updated.updated.tolist(), described(buffer[:])

    def prioritize(self, buffer):
        if self.index:
            ids, favourite = list(self.index), self.rng.choice(list(self.index))
            buffer.update_priority(list(self.index.values()), [1e9 * (i == favourite) for i in ids])
            self.cluster.recover()
            while buffer.stats().get("nodes_up") != buffer.stats().get("nodes"):
                time.sleep(0.01)
            assert set(buffer.sample(20)["id"].tolist()) == {favourite}

    def sample(self, buffer):
        if count := self.ready:
            self.ready = 0
            return described(buffer.sample(count, timeout=30))

    def take(self, buffer):
        fails, self.step = self.rng.random() < 0.3, self.step + 1
        if self.ready:
            with contextlib.suppress(KeyboardInterrupt), buffer.take(self.ready, step=self.step) as batch:
                if fails:
                    raise KeyboardInterrupt
                self.held[self.step], self.ready = self.ready, 0
            return described(batch)

    def acknowledge(self, _):
        step = self.step - self.rng.randrange(2)
        self.cluster.clients[0].acknowledge(step)
        self.held = collections.Counter({s: rows for s, rows in self.held.items() if s > step})

    def rewind(self, _):
        step = self.step - self.rng.randrange(4)
        self.cluster.clients[0].rewind(step)
        self.ready += sum(rows for s, rows in self.held.items() if s > step)
        self.held.clear()

    def run(self, turns):
        others = (self.sample, self.take, self.take, self.acknowledge, self.rewind)
        others = (self.patch, self.prioritize) if self.kind == "prioritized" else others
        for _ in range(turns):
            if self.rng.random() < 0.12:
                self.cluster.disturb(self.rng.randrange(3), restart=self.rng.random() < 0.5)
            operation = self.write if self.rng.random() < 0.65 or not self.index else self.rng.choice(others)
            try:
                yield operation.__name__, operation(self.rng.choice(self.cluster.clients))
            except (ValueError, KeyError, RuntimeError) as error:
                assert not isinstance(error, TimeoutError)
                yield operation.__name__, type(error)
        if self.kind != "prioritized":
            self.cluster.clients[0].rewind(self.step)
            yield "the rest", self.sample(self.cluster.clients[0])
        self.cluster.recover()
        counters = ("length", "write_count", "dropped_count", "overwritten_count", "claimed", "held")
        yield "counts", [sum(node.stats()[key] for node in self.cluster.nodes) for key in counters]


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("grouped", 0),
        *(pytest.param(kind, seed, marks=pytest.mark.slow) for kind in KINDS for seed in (1, 2)),
    ],
)
def test_three_nodes_behave_as_one(tmp_path, monkeypatch, kind, seed):
    monkeypatch.setattr(roster, "GRACE_SECONDS", OUTAGE_SECONDS / 3)
    outcomes = []
    for count in (1, 3):
        with Cluster(tmp_path / f"of-{count}", count, KINDS[kind]) as cluster:
            outcomes.append(list(Script(cluster, kind, seed).run(70)))
    assert outcomes[0] == outcomes[1]
    assert ("write", ValueError) in outcomes[0] and outcomes[0][-1][1][1] > 30
