"""The simulated GPU fails where a real one would, or would only be lucky."""

import mmap

import pytest
import torch

from torchrl_vllm.net.threads import background


def test_devices_do_not_mix_in_any_thread_or_pass(simulated):
    weight = torch.nn.Linear(2, 2).cuda().weight
    assert weight.T[0].device == background(lambda: torch.ones(2, device="cuda").device).result(10)
    for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            weight @ other
    with pytest.raises(TypeError, match="numpy"):
        weight.detach().numpy()
    host = torch.ones(2, requires_grad=True)
    (weight[[0]] * host.cuda() * torch.tensor(2.0)).sum().backward()
    assert weight.grad.is_cuda and host.grad.is_cpu and host.grad.equal(2 * weight[0].cpu())


def test_a_copy_lands_only_when_its_stream_is_waited_for(simulated):
    host, stream, values = torch.zeros(4).pin_memory(), torch.cuda.Stream(), torch.ones(4, device="cuda")
    with torch.cuda.stream(stream), pytest.raises(RuntimeError, match="without waiting"):
        host.copy_(values, non_blocking=True)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        host.copy_(values, non_blocking=True)
    torch.cuda.current_stream().synchronize()
    assert host.isnan().all()
    stream.synchronize()
    assert host.tolist() == [1] * 4
    uploaded = host.to("cuda", non_blocking=True)
    host.fill_(2)
    assert uploaded.tolist() == [2] * 4
    with torch.cuda.stream(stream):
        host.copy_(values, non_blocking=True)
    del values
    with pytest.raises(RuntimeError, match="was freed"):
        stream.synchronize()


def test_bytes_are_counted_by_their_way(simulated):
    pinned, device = torch.zeros(10, 10).pin_memory(), torch.zeros(10, 10, device="cuda")
    simulated.clear()
    device.copy_(pinned)
    pinned[:2].copy_(device[:2])
    device[:, :3].copy_(pinned[:, :3])
    device[0].cpu()
    assert simulated == {
        "pinned to device": 400,
        "pinned to host": 80,
        "host to host": 120,
        "pageable to device": 120,
        "pageable to host": 40,
    }


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_read_only_mapping_needs_its_flag_and_a_failure_haunts_its_thread(simulated):
    data = torch.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), dtype=torch.uint8)
    runtime = torch.cuda.cudart()
    assert runtime.cudaHostRegister(data.data_ptr(), 4096, 0)
    with pytest.raises(RuntimeError, match="left behind"):
        torch.ones(1, device="cuda")
    assert not runtime.cudaHostRegister(data.data_ptr(), 4096, 8) and data.is_pinned()
    assert not runtime.cudaHostUnregister(data.data_ptr()) and not data.is_pinned()
