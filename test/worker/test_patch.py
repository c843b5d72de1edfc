"""A patch leaves just what a load would, and is held to the same guarantees."""

import random

import faults
import pytest
import torch
from helpers import gap, perturb, perturb_few

from torchrl_vllm import EngineError, SyncError
from torchrl_vllm import vLLMRemoteWeightUpdater as Updater
from torchrl_vllm.wire.layout import Spec
from torchrl_vllm.wire.plan import LoadPlan, Use
from torchrl_vllm.worker import imprint, patch
from torchrl_vllm.worker.copies import PlainCopy
from torchrl_vllm.worker.dry_run import _storage, _Tracer

DTYPES = [torch.bfloat16, torch.float32, torch.float64, torch.int8]


@pytest.mark.parametrize("seed", range(12))
def test_a_patch_of_any_view_gives_the_copy_and_foresees_the_imprint(seed, device, monkeypatch):
    monkeypatch.setattr(patch, "PIECE_BYTES", 3000)
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    kept, sent = DTYPES[seed % 4], rng.choice(DTYPES)
    source = (torch.randn(3, 41, 67) * 20).to(sent)
    view = rng.choice([source, source[:, 5:30], source.transpose(1, 2), source[1, :, 3:60], source[2, 2, 2]])
    first = rng.randrange(9)
    live = torch.ones(first + view.numel() + rng.randrange(9), dtype=kept)
    live[first : first + view.numel()] = view.reshape(-1)
    source[torch.rand(source.shape) < 0.02] += 3
    expected = live.clone()
    expected[first : first + view.numel()] = view.reshape(-1)
    parameter = torch.nn.Parameter(live.to(device), requires_grad=False)
    copy = PlainCopy("w", "a.w", len(live), first, tuple(view.shape), view.stride(), view.storage_offset())
    comparison = patch.Comparison(
        {"a.w": parameter}, lambda c: c.view_of(source), parameter.device, 300, lambda: None
    )
    found = comparison.patch(LoadPlan({"w": Use((), kept, ("a",))}), ["w"], {"w": [copy]})
    found.apply()
    assert parameter.cpu().view(torch.uint8).equal(expected.view(torch.uint8))
    assert found.parameters["a.w"].sum == int(imprint.weighted_sum(expected.view(torch.uint8))) % 2**64


LOADERS = {
    "a slice, and padding": (True, lambda p, a, b: (p[:3].copy_(a[1:]), p[3:].fill_(0))),
    "transposed halves": (True, lambda p, a, b: (p[:4].copy_(a.T), p[4:].copy_(b))),
    "computed": (False, lambda p, a, b: p[:4].copy_(a + 1)),
    "beside a computed one": (False, lambda p, a, b: (p[:4].copy_(a), p[4:].copy_(b.exp()))),
    "changed afterwards": (False, lambda p, a, b: p[:4].copy_(a).mul_(2)),
    "partly cleared": (False, lambda p, a, b: (p[:4].copy_(a), p[2].zero_())),
    "overwritten": (False, lambda p, a, b: (p[:4].copy_(a), p[2:6].copy_(b))),
    "interleaved": (False, lambda p, a, b: (p[::2].copy_(a), p[1::2].copy_(b))),
    "broadcast": (False, lambda p, a, b: p.copy_(a[0])),
    "also kept elsewhere": (False, lambda p, a, b: (p[:4].copy_(a), a.clone())),
}


@pytest.mark.parametrize(("is_plain", "loader"), LOADERS.values(), ids=LOADERS)
def test_only_tensors_that_are_just_copied_are_patched(is_plain, loader):
    parameter = torch.nn.Parameter(torch.empty(8, 4, device="meta"), requires_grad=False)
    specs = {name: Spec.of(name, torch.float32, (4, 4)) for name in "ab"}
    tracer = _Tracer({_storage(parameter): ("layer.weight", parameter)})
    sources = [tracer.source(name, spec) for name, spec in specs.items()]
    with tracer:
        loader(parameter.data, *sources)
    assert ("a" in tracer.plain_copies(specs)) is is_plain


@pytest.mark.newest
def test_patches_at_two_tp_sizes_and_in_both_layouts(engines, model):
    with Updater(engines, model, transport="tcp") as updater:
        updater.push_weights()
        for dense in (None, model.model.layers[0].self_attn.q_proj, None):
            if dense:
                perturb(dense)
            updater.push_weights(perturb_few(model))
            assert all(gap(engine, model) < 1e-4 for engine in engines)
        updater.verify()


def test_a_patch_that_fails_half_way_takes_the_engine_out_of_service(engines, model, fault_folder):
    engine = engines[1]
    with Updater(engine, model) as updater:
        updater.push_weights()
        faults.arm(fault_folder, faults.worker_pids(fault_folder, engine.pid)[-1], "load", "raise")
        with pytest.raises(SyncError, match="an injected fault"):
            updater.push_weights(perturb_few(model))
        with pytest.raises(EngineError, match="out of service"):
            engine.generate(["a"])
        updater.push_weights(perturb_few(model))
        assert gap(engine, model) < 1e-4
