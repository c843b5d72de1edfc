"""The wire on its own. It needs only torch and pytest: ``pytest --noconftest test/wire``."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torchrl_vllm.errors import ResendError, SyncError, TransportError
from torchrl_vllm.wire import checksum, delta, segment, stream
from torchrl_vllm.wire.layout import Layout, Spec
from torchrl_vllm.wire.snapshot import Snapshot
from torchrl_vllm.wire.transport import Group, Rendezvous


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA devices")


DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu(1), gpus(1)])]
BACKENDS = ["gloo", pytest.param("nccl", marks=[pytest.mark.gpu(3), gpus(3)])]
SHAPES = [(), (0,), (3,), (5, 7), (300, 33), (2, 0, 3), (4, 6, 8)]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float64, torch.uint8]


def random_tensors(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    made = {f"t{i}": (torch.rand(rng.choice(SHAPES)) * 3).to(rng.choice(DTYPES)) for i in range(12)}
    return {name: tensor.transpose(0, -1) if tensor.ndim else tensor for name, tensor in made.items()}


def snapshot_of(tensors, device="cpu"):
    snapshot = Snapshot(Layout((Spec.of(name, t.dtype, t.shape) for name, t in tensors.items()), 1024))
    with snapshot.writing():
        for name, tensor in tensors.items():
            snapshot.write(name, tensor.to(device))
    return snapshot


def boxed(layout, seed):
    rng = random.Random(seed)
    sides = lambda size: tuple(sorted(rng.sample(range(size + 1), 2))) if size else (0, 0)  # noqa: E731
    return Layout((spec._replace(box=tuple(map(sides, spec.shape))) for spec in layout.specs), 1024)


def feed(buckets):
    """A stream's two ends, joined without a transport."""
    buckets = list(buckets)
    headers, payloads = iter([h for h, _ in buckets]), iter([p for _, p in buckets if len(p)])
    return lambda: next(headers), lambda target: target.copy_(next(payloads))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(15))
def test_streamed_boxes_arrive_exactly(seed, device):
    tensors = random_tensors(seed)
    snapshot = snapshot_of(tensors, device)
    for layout in (snapshot.layout, boxed(snapshot.layout, seed)):
        buffers = torch.empty(2, 1024, dtype=torch.uint8, device=device)
        received = dict(
            stream.receive_tensors(layout, *feed(stream.encode(snapshot, layout, portable=True)), buffers)
        )
        assert received.keys() == tensors.keys()
        assert all(received[s.name][s.slices].cpu().equal(tensors[s.name][s.slices]) for s in layout.specs)


@pytest.mark.parametrize("seed", range(15))
def test_a_shadow_follows_deltas_bit_for_bit(seed):
    old = random_tensors(seed)
    shares = random.Random(seed).choices([0, 0.01, 0.1, 1], k=len(old))
    new = {
        n: torch.where(torch.rand(t.shape) < s, t == 0, t).to(t.dtype)
        for (n, t), s in zip(old.items(), shares, strict=True)
    }
    before, after = snapshot_of(old), snapshot_of(new)
    assert after.changes(before) == [name for name in old if not old[name].equal(new[name])]
    for layout in (after.layout, boxed(after.layout, seed)):
        shadow = torch.zeros(layout.nbytes, dtype=torch.uint8)
        stream.receive_into(shadow, layout, *feed(stream.encode(before, layout)))
        stream.receive_into(shadow, layout, *feed(stream.encode(after, layout, before)))
        assert all(layout.tensor(shadow, s.name)[s.slices].equal(new[s.name][s.slices]) for s in layout.specs)


def test_one_percent_of_bfloat16_costs_two_percent_and_keeps_the_sign_of_zero():
    old = torch.zeros(300_000, dtype=torch.bfloat16)
    new = old.clone()
    new[::100] = -0.0
    count, payload = delta.encode(new.view(torch.uint8), old.view(torch.uint8), 2)
    assert (count, len(payload)) == (3000, 12_020)
    delta.apply(old.view(torch.uint8), payload, 2, count)
    assert old.view(torch.int16).equal(new.view(torch.int16))


def test_a_delta_on_the_wrong_base_is_caught():
    base, new, other = (
        snapshot_of({"w": torch.ones(5000).index_fill(0, torch.tensor([i]), 2)}) for i in range(3)
    )
    with pytest.raises(ResendError):
        stream.receive_into(other.segment.data, new.layout, *feed(stream.encode(new, new.layout, base)))


@pytest.mark.parametrize("device", DEVICES)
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
    monkeypatch.setattr(segment, "available_memory", lambda: 10**9)
    with pytest.raises(SyncError, match=r"needs 2\.0 GB"):
        segment.Segment.create(2 * 10**9)


@pytest.fixture(params=BACKENDS)
def groups(request):
    rendezvous = Rendezvous("127.0.0.1", request.param, 3, 30)
    with ThreadPoolExecutor() as pool:
        made = list(
            pool.map(
                lambda r: Group(rendezvous.ticket, r, "127.0.0.1", torch.device("cuda", r), 300), range(3)
            )
        )
    yield made
    for group in made:
        group.abort()
    rendezvous.close()


def test_a_broadcast_reaches_every_member(groups):
    data = [torch.full((1000,), rank + 5, dtype=torch.uint8) for rank in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(Group.broadcast, groups, data))
    assert [tensor.unique().tolist() for tensor in data] == [[5]] * 3
    assert not torch.distributed.is_initialized()


def test_abort_releases_a_member_that_waits(groups):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(groups[1].broadcast, torch.zeros(10, dtype=torch.uint8))
        threading.Event().wait(0.2)
        groups[1].abort()
        assert isinstance(waiting.exception(60), TransportError)
