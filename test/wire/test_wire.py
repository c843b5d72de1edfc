"""The wire on its own. It needs only torch and pytest: ``pytest --noconftest test/wire``."""

import contextlib
import itertools
import math
import mmap
import os
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from torchrl_vllm.errors import NoRoomError, ResendError, TransportError
from torchrl_vllm.protocol.ranks import Seal
from torchrl_vllm.protocol.workers import ReadOrder, Stage, Stream
from torchrl_vllm.trainer.owner import Owner
from torchrl_vllm.wire import checksum, fault_points, memory, segment
from torchrl_vllm.wire.chunk_server import ChunkServer
from torchrl_vllm.wire.chunks import Partition, Portion
from torchrl_vllm.wire.layout import Layout, Spec
from torchrl_vllm.wire.messages import Listen
from torchrl_vllm.wire.shadow import Shadow
from torchrl_vllm.wire.transports import open_transport
from torchrl_vllm.wire.transports.base import Fetcher
from torchrl_vllm.wire.transports.collective import BroadcastGroup, Rendezvous
from torchrl_vllm.worker import stream
from torchrl_vllm.worker.fetch import Fetch

CHUNK = 1024
LISTEN = Listen("token", "127.0.0.1", "127.0.0.1", None)


BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu(3))]
SHAPES = [(), (0,), (3,), (5, 7), (300, 33), (2, 0, 3), (4, 6, 8)]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float64, torch.uint8]


def random_tensors(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    made = {f"t{i}": (torch.rand(rng.choice(SHAPES)) * 3).to(rng.choice(DTYPES)) for i in range(12)}
    return {name: tensor.transpose(0, -1) if tensor.ndim else tensor for name, tensor in made.items()}


class Trainer:
    """Three owners, among whom each tensor is cut at random."""

    def __init__(self, tensors, seed, stack):
        rng, self.stack = random.Random(seed), stack
        self.layout = Layout(Spec.of(name, t.dtype, t.shape) for name, t in tensors.items())
        rows = [[], [], []]
        for index, spec in enumerate(self.layout.specs):
            edges = [0, *sorted(rng.choices(range(spec.numel + 1), k=2)), spec.numel]
            for own, (first, stop) in zip(rng.sample(rows, 3), itertools.pairwise(edges), strict=True):
                own += [(index, first, stop - first)] * (stop > first)
        self.holdings = [torch.tensor(own).view(-1, 3) for own in rows]
        self.partition = Partition.of(self.layout, self.holdings, CHUNK)
        self.owners = [stack.enter_context(contextlib.closing(Owner(5))) for _ in rows]
        self.addresses = [owner.listen(LISTEN) for owner in self.owners]

    def capture(self, number, tensors, device="cpu"):
        for owner, holdings, first in zip(
            self.owners, self.holdings, self.partition.first_chunk, strict=False
        ):
            snapshot = owner.allocate(
                "weights", number, Portion(self.layout, holdings, CHUNK, first), [number - 1]
            )
            with snapshot.writing():
                for name, held in snapshot.portion.held.items():
                    snapshot.write(
                        name, tensors[name].to(device).reshape(-1)[held.first : held.first + held.elements]
                    )

    def host(self):
        return self.stack.enter_context(contextlib.closing(Host(self)))


class Host(ChunkServer):
    def __init__(self, trainer):
        super().__init__(torch.device("cpu"), 5)
        self.trainer, self.shadow = trainer, Shadow(trainer.partition)
        self.address = self.listen(LISTEN)

    def outgoing(self, want):
        return self.shadow.outgoing(want) if want.id == self.shadow.id else None

    def fetch(self, number, relays=(), peers=(), owners=None):
        owners = [[address] for address in owners or self.trainer.addresses]
        chunks, reads = (
            torch.arange(len(self.trainer.partition)),
            [ReadOrder([0, 1, 2], [h.address for h in relays])],
        )
        order = Stage(0, "weights", number, number - 1, chunks, reads, owners, [h.address for h in peers], 2)
        return Fetch(order, self.shadow, 2, lambda: None).run()

    def has(self, tensors):
        return all(
            self.trainer.layout.tensor(self.shadow.segment.data, n).equal(t) for n, t in tensors.items()
        )


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made
    fault_points.planted.clear()


@pytest.mark.parametrize("seed", range(15))
def test_streamed_boxes_arrive_exactly(seed, device, stack):
    tensors, rng = random_tensors(seed), random.Random(seed)
    trainer = Trainer(tensors, seed, stack)
    trainer.capture(1, tensors, device)
    sides = lambda size: tuple(sorted(rng.sample(range(size + 1), 2))) if size else (0, 0)  # noqa: E731
    boxes = {name: tuple(map(sides, tensor.shape)) for name, tensor in tensors.items()}
    partition = trainer.partition
    chunks = partition.covering(trainer.layout.bytes_around(*item) for item in boxes.items()).tolist()
    reader = Fetcher(partition, 5, lambda: None)
    order = Stream(0, list(boxes), chunks, trainer.addresses)
    if seed % 3:
        arrived = list(
            stream.checked_chunks(1, order, partition, boxes, lambda at: open_transport(at, reader))
        )
        needed = sum(math.prod(b - a for a, b in boxes[n]) * t.dtype.itemsize for n, t in tensors.items())
        assert sum(len(data) for _, data in arrived) <= needed / 0.9
    else:  # As a collective gives them.
        arrived = [(c, trainer.owners[partition.owner_of[c]].snapshot(1).chunk(c)) for c in chunks]
    received = dict(stream.tensors(partition, boxes, arrived, torch.device(device)))
    assert received.keys() == tensors.keys()
    for name, box in boxes.items():
        found, expected = received[name], tensors[name]
        assert found.shape == expected.shape
        for dim, (start, stop) in enumerate(box):
            found, expected = (
                found.narrow(dim, start, stop - start),
                expected.narrow(dim, start, stop - start),
            )
        assert type(found) is torch.Tensor and found.cpu().equal(expected)  # Never made at its full shape.


@pytest.mark.parametrize("seed", range(15))
def test_a_chain_of_shadows_follows_deltas_bit_for_bit(seed, stack):
    old = random_tensors(seed)
    shares = random.Random(seed).choices([0, 0.01, 0.1, 1], k=len(old))
    new = {
        n: torch.where(torch.rand(t.shape) < s, t == 0, t).to(t.dtype)
        for (n, t), s in zip(old.items(), shares, strict=True)
    }
    trainer = Trainer(old, seed, stack)
    first, second, late = trainer.host(), trainer.host(), trainer.host()
    for number, tensors in ((1, old), (2, new)):
        trainer.capture(number, tensors)
        with ThreadPoolExecutor() as pool:
            behind, ahead = pool.submit(second.fetch, number, [first]), pool.submit(first.fetch, number)
        assert first.has(tensors) and second.has(tensors)
        assert (behind.result().from_owners, behind.result().from_relays) == (0, ahead.result().from_owners)
    assert late.fetch(2, [second]).from_relays == trainer.layout.nbytes and late.has(new)
    changed = {name for owner in trainer.owners for name in owner.handle(Seal(2, 1, []))}
    assert changed == {name for name in old if not old[name].equal(new[name])}


def test_snapshots_on_the_same_host_are_read_from_memory_and_checked(stack):
    trainer = Trainer(tensors := random_tensors(0), 0, stack)
    trainer.capture(1, tensors)
    host, flips = trainer.host(), [4]

    def flip(data):
        data[0] ^= flips.pop() if flips else 0

    fault_points.planted["receive"] = flip
    host.fetch(1, owners=[f"shm://{owner.snapshot(1).segment.address}" for owner in trainer.owners])
    assert host.has(tensors) and not flips
    assert (other := trainer.host()).fetch(1, [host]).from_owners == 0 and other.has(tensors)


def test_a_dead_relay_is_passed_over_and_a_dead_owner_made_up_for(stack):
    trainer = Trainer(tensors := random_tensors(1), 1, stack)
    trainer.capture(1, tensors)
    dead, first, second, alone = (trainer.host() for _ in range(4))
    dead.close()
    assert first.fetch(1, [dead]).silent == [dead.address] and first.has(tensors)
    trainer.owners[1].close()
    assert second.fetch(1, peers=[first]).from_relays == trainer.partition.owned_bytes[1] and second.has(
        tensors
    )
    with pytest.raises(TransportError, match="rank 1 of the trainer"):
        alone.fetch(1)
    assert alone.shadow.segment.stamp == segment.DIRTY


def test_a_corrupt_chunk_and_a_wrong_base_cost_only_that_chunk(stack):
    trainer = Trainer(old := {"w": torch.ones(5000)}, 0, stack)
    trainer.capture(1, old)
    host, flips = trainer.host(), [4]

    def flip(data):
        data[0] ^= flips.pop() if flips else 0

    fault_points.planted["receive"] = flip
    assert trainer.layout.nbytes < host.fetch(1).from_owners <= trainer.layout.nbytes + CHUNK and host.has(
        old
    )
    fault_points.planted.clear()
    host.shadow.segment.data[7] ^= 1
    trainer.capture(2, new := {"w": old["w"].index_fill(0, torch.tensor([4000]), 2)})
    assert host.fetch(2).from_owners < 2 * CHUNK and host.has(new)


@pytest.mark.parametrize("holdings", [[[0, 0, 5]], [[0, 0, 6], [0, 5, 5]]], ids=["a gap", "an overlap"])
def test_every_byte_needs_exactly_one_owner(holdings):
    with pytest.raises(ValueError, match="some of w has no owner, or two"):
        Partition.of(
            Layout([Spec.of("w", torch.float32, [10])]), [torch.tensor([row]) for row in holdings], CHUNK
        )


@pytest.mark.parametrize("portable", [False, True])
def test_checksums_see_flips_and_swaps(portable, device):
    data = torch.randint(256, (9000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = checksum.checksum(data, portable or device != "cpu")
    assert checksum.matches(data.to(device), expected)
    for positions in ([0], [4097], [8999], [7, 15]):
        assert not checksum.matches(
            data.index_put((torch.tensor(positions),), data[positions] ^ 128).to(device), expected
        )
    assert not checksum.matches(torch.cat([data[8:16], data[:8], data[16:]]).to(device), expected)


def test_a_segment_is_checked_for_room_and_identity(monkeypatch):
    made = segment.Segment.create(100)
    made.data.fill_(7)
    assert segment.Segment.open(made.address).data.tolist() == [7] * 100
    with pytest.raises(ResendError, match="gone"):
        segment.Segment.open(made.address + "x")
    monkeypatch.setattr(memory, "available_memory", lambda: 10**9)
    with pytest.raises(NoRoomError, match=r"needs 2\.0 GB"):
        segment.Segment.create(2 * 10**9)


def test_a_fork_that_lets_go_of_a_segment_keeps_its_own_memory():
    made = segment.Segment.create(1 << 24)
    if not (pid := os.fork()):
        own = [mmap.mmap(-1, 1 << 22) for _ in range(256)]  # Some come to lie where the segment was.
        del made
        for each in own:
            each[0] = 1
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(
    ("groups", "folder", "limit", "used"),
    [
        ("0::/slurm/job_1/step_0", "slurm/job_1", "memory.max", "anon 300\nshmem 100\nfile 500"),
        (
            "4:memory:/slurm/job_1/step_0\n3:cpu:/",
            "memory/slurm/job_1",
            "memory.limit_in_bytes",
            "total_rss 400",
        ),
        ("4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "total_rss 400"),
    ],
    ids=["Slurm under v2", "Slurm under v1", "a container under v1"],
)
def test_room_is_what_the_tightest_cgroup_leaves(tmp_path, groups, folder, limit, used):
    files = {"proc/meminfo": "MemAvailable: 9000000 kB", "proc/self/cgroup": groups}
    files |= {f"sys/fs/cgroup/{folder}/{limit}": "1000", f"sys/fs/cgroup/{folder}/memory.stat": used}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_memory(tmp_path) == 600


def test_slurms_limit_counts_without_a_cgroup(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "64")
    assert memory.available_memory() < 64 << 20


@pytest.fixture(params=BACKENDS)
def groups(request, cuda):
    rendezvous = Rendezvous("127.0.0.1", request.param, 3, 30)
    made = [BroadcastGroup(rendezvous.address, rank, torch.device("cuda", rank), 300) for rank in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda group: group.join("127.0.0.1", Future()), made))
    yield made
    for group in made:
        group.abort()
    rendezvous.close()


def test_a_broadcast_reaches_every_member(groups):
    data = [torch.full((1000,), group.rank + 5, dtype=torch.uint8, device=group.device) for group in groups]
    with ThreadPoolExecutor() as pool:
        list(pool.map(BroadcastGroup.broadcast, groups, data, [1] * 3))
    assert [tensor.unique().tolist() for tensor in data] == [[6]] * 3
    assert not torch.distributed.is_initialized()


def test_abort_releases_a_member_that_waits(groups):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(
            groups[1].broadcast, torch.zeros(10, dtype=torch.uint8, device=groups[1].device), 0
        )
        threading.Event().wait(0.2)
        groups[1].abort()
        assert isinstance(waiting.exception(60), TransportError)
