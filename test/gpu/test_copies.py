"""Between a GPU and its host: pinning, snapshots, a worker's slices, and IPC."""

import pytest
import torch
from helpers import run_python

from torchrl_vllm.net.frames import memory_of
from torchrl_vllm.wire import memory
from torchrl_vllm.wire.checksum import checksum
from torchrl_vllm.wire.chunks import Portion, holding_all
from torchrl_vllm.wire.device_segment import DeviceSegment
from torchrl_vllm.wire.layout import Layout, Spec
from torchrl_vllm.wire.pinning import whole_pages
from torchrl_vllm.wire.segment import Segment
from torchrl_vllm.wire.snapshot import Snapshot
from torchrl_vllm.worker.boxed import Boxed
from torchrl_vllm.worker.draft import _host_copy
from torchrl_vllm.worker.upload import Uploader

on_a_gpu = pytest.mark.gpu(1)
BOXES = {"rows": ((512, 1024), (0, 2048)), "columns": ((0, 2048), (512, 1024)), "whole": ((0, 7),)}


def weights(device):
    return {
        name: torch.randn((2048, 2048) if len(box) > 1 else 7, device=device) for name, box in BOXES.items()
    }


def snapshot_of(tensors, kind=Segment, number=1):
    """In bfloat16. Each tensor is written as soon as a kernel has made it, and is dropped at once."""
    layout = Layout(Spec.of(name, torch.bfloat16, tensor.shape) for name, tensor in tensors.items())
    snapshot = Snapshot(
        number, Portion(layout, holding_all(layout.specs), 1 << 20), kind.create(layout.nbytes)
    )
    with snapshot.writing():
        for name, tensor in tensors.items():
            snapshot.write(name, tensor + 0)
    return snapshot, layout


def holds(segment, layout, tensors):
    return all(segment.views(layout)[name].cpu().equal(t.bfloat16().cpu()) for name, t in tensors.items())


def is_locked(tensor):
    return torch.frombuffer(memory_of(tensor), dtype=torch.uint8).is_pinned()


def uploaded(uploader, segment, layout):
    """As a worker's loaders would slice them."""
    found = {}
    for name, tensor in uploader.tensors(segment.views(layout), BOXES.items()):
        for dim, (start, stop) in enumerate(BOXES[name]):
            tensor = tensor.narrow(dim, start, stop - start)
        found[name] = tensor
    return found


def check_slices(found, tensors):
    for name, box in BOXES.items():
        assert found[name].cpu().equal(tensors[name][tuple(slice(*side) for side in box)].bfloat16().cpu())


def test_ranges_become_pages_that_neither_overlap_nor_touch(monkeypatch):
    monkeypatch.setattr("mmap.PAGESIZE", 10)
    assert whole_pages([(45, 51), (3, 12), (20, 21), (35, 35), (14, 15)]) == [(0, 30), (40, 60)]


@on_a_gpu
def test_a_snapshot_is_pinned_for_as_long_as_it_lives(cuda):
    snapshot, layout = snapshot_of(tensors := weights(cuda))
    data = snapshot.segment.data
    assert holds(snapshot.segment, layout, tensors) and is_locked(data)
    del snapshot
    assert not is_locked(data)


@on_a_gpu
def test_a_failure_to_pin_costs_a_line_in_the_log(cuda, caplog):
    class Taken(Segment):
        @classmethod
        def create(cls, nbytes):
            made = Segment.create(nbytes)
            assert not int(torch.cuda.cudart().cudaHostRegister(made.data.data_ptr(), nbytes, 0))
            return made

    snapshot, layout = snapshot_of(tensors := weights(cuda), Taken)
    torch.cuda.cudart().cudaHostUnregister(snapshot.segment.data.data_ptr())
    assert holds(snapshot.segment, layout, tensors) and caplog.text.count("could not be pinned") == 1


@on_a_gpu
def test_a_worker_pins_its_own_rows_of_a_read_only_mapping_and_packs_its_columns(cuda, caplog):
    uploader = Uploader(cuda)
    for _ in range(2):
        snapshot, layout = snapshot_of(tensors := weights("cpu"))
        uploader.prepare(mapped := Segment.open(snapshot.segment.address), layout, BOXES)
        rows = mapped.views(layout)["rows"]
        assert is_locked(rows[512:1024]) and not is_locked(rows[:8]) and not caplog.text
        snapshot.segment.views(layout)["columns"].zero_()
        found = uploaded(uploader, mapped, layout)
        assert all(tensor.is_cuda for tensor in found.values())
        check_slices(found, tensors)


@on_a_gpu
def test_without_room_on_the_host_or_on_the_gpu_the_slices_still_arrive(cuda, caplog, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    snapshot, layout = snapshot_of(tensors := weights("cpu"))
    uploader = Uploader(cuda)
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    uploader.prepare(snapshot.segment, layout, BOXES)
    check_slices(uploaded(uploader, snapshot.segment, layout), tensors)
    assert "pauses for longer" in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", full)
        found = uploaded(uploader, snapshot.segment, layout)
    check_slices(found, tensors)


READER = """
import sys, torch
from simulated_gpu.plugin import gpus
from torchrl_vllm.wire.checksum import checksum
from torchrl_vllm.wire.device_segment import open_segment

with gpus():
    segment = open_segment(sys.argv[1], torch.device("cuda", 0))
    print(segment.stamp, segment.data.is_cuda, checksum(segment.data))
    del segment
"""


@on_a_gpu
def test_another_process_maps_a_snapshot_on_the_gpu(cuda):
    tensors = weights(cuda)
    tensors["whole"] = tensors["whole"].cpu()  # As under offloading.
    snapshot, layout = snapshot_of(tensors, DeviceSegment, 5)
    read = run_python("-c", READER, snapshot.segment.address).stdout.split()[-3:]
    expected = checksum(snapshot_of({n: t.cpu() for n, t in tensors.items()})[0].segment.data, portable=True)
    assert read == ["5", "True", expected] and holds(snapshot.segment, layout, tensors)
    tensors["rows"][:512] += 1
    later, _ = snapshot_of(tensors, DeviceSegment, 6)
    assert later.changes(snapshot) == ["rows"]
    assert later.count_changes(snapshot) == pytest.approx(512 * 2048, rel=0.01)


@pytest.mark.gpu(1)
def test_a_drafts_tensor_that_comes_early_waits_on_the_host(cuda):
    part = torch.arange(6.0, device=cuda).view(2, 3)
    held = _host_copy(Boxed.of(part, ((2, 4), (0, 3)), (4, 3)))
    part.zero_()
    assert held.shape == (4, 3) and held.part.is_cpu and held.part.view(-1).tolist() == [*range(6)]
