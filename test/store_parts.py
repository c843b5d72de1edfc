"""Stores without a server's process, and weights that change as a trainer's do."""

import contextlib

import psutil
import torch

from torchrl_vllm.protocol.parameter_server import AboutModel
from torchrl_vllm.store.reader import StoreReader
from torchrl_vllm.store.records import CHUNK_BYTES, StoredModel
from torchrl_vllm.store.writer import StoreWriter, Unstored
from torchrl_vllm.wire.chunks import Portion, holding_all
from torchrl_vllm.wire.layout import Layout, Manifest, Spec
from torchrl_vllm.wire.segment import Segment
from torchrl_vllm.wire.snapshot import Snapshot, new_id


def steps(count, share=0.015, values=100_000, seed=0):
    """So many versions. In each, that share of the values moves by one step of bfloat16."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        "a.weight": torch.randn(values // 100, 100, generator=generator).bfloat16(),
        "a.bias": torch.randn(7, generator=generator).bfloat16(),
        "counter": torch.tensor(0),
        "empty": torch.empty(0, 3),
    }
    for _ in range(count):
        yield tensors
        weight = tensors["a.weight"].view(torch.int16)
        moves = torch.rand(weight.shape, generator=generator) < share
        tensors = {
            **tensors,
            "a.weight": (weight ^ moves).view(torch.bfloat16),
            "counter": tensors["counter"] + 1,
        }


def same(found, expected):
    """Bit for bit."""
    return found.keys() == expected.keys() and all(
        (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        and found[name].reshape(-1).view(torch.uint8).equal(tensor.detach().reshape(-1).view(torch.uint8))
        for name, tensor in expected.items()
    )


def snapshot_of(tensors):
    layout = Layout(Spec.of(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    portion = Portion(layout, holding_all(layout.specs), CHUNK_BYTES)
    snapshot = Snapshot(new_id(), portion, Segment.create(layout.nbytes))
    with snapshot.writing():
        for name, tensor in tensors.items():
            snapshot.write(name, tensor)
    return snapshot


@contextlib.contextmanager
def writing(url, keep=None):
    """Yields a function that stores the next version, or one by the number that it is given."""
    writer = StoreWriter(reader := StoreReader(url, 10), keep)
    if writer.newest:
        writer.go_on_from(snapshot_of(reader.rebuild(writer.newest).tensors()))

    def write(tensors, number=None):
        snapshot = snapshot_of(tensors)
        model = StoredModel(Manifest(snapshot.portion.layout.specs), AboutModel())
        writer.write(Unstored(number or writer.newest + 1, model, snapshot))
        writer.remove_old()

    write.claim = writer.claim
    try:
        yield write
    finally:
        writer.claim.release()


def fill(url, versions, keep=None):
    """Returns them by their numbers, in a store that was empty."""
    with writing(url, keep) as write:
        for tensors in (versions := list(versions)):
            write(tensors)
    return dict(enumerate(versions, 1))


def pid_of(server):
    port = int(server.address.rpartition(":")[2])
    return next(c.pid for c in psutil.net_connections() if c.laddr.port == port and c.status == "LISTEN")
