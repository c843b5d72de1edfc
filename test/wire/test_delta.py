"""Deltas are lossless for any bits, small after a real step, and safe to decode whatever arrives."""

import contextlib
import itertools
import random
import struct

import numpy as np
import pytest
import torch
import zstandard

from torchrl_vllm.errors import ResendError
from torchrl_vllm.wire import delta

WIDTHS = [1, 2, 4, 8]


def bytes_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def pair(width, seed, values, share):
    """Some changes are short steps, and some any bits at all."""
    rng = np.random.default_rng(seed)
    old = rng.integers(256, size=values * width, dtype=np.uint8)
    new = old.copy()
    short, wild = (np.flatnonzero(rng.random(values) < share / 2) for _ in range(2))
    new.view(f"u{width}")[short] += rng.integers(-130, 131, len(short)).astype(f"u{width}")
    new.reshape(-1, width)[wild] = rng.integers(256, size=(len(wild), width))
    return new, old


def scattered(old, width, rng):
    """The bytes in three spans of a larger buffer, whose other bytes are 7."""
    edges = [0, *sorted(width * rng.randrange(len(old) // width + 1) for _ in range(2)), len(old)]
    spans = [
        [start + 24 * (3 + n), stop - start] for n, (start, stop) in enumerate(itertools.pairwise(edges))
    ]
    inside = np.concatenate([np.arange(start, start + size) for start, size in spans])
    target = np.full(len(old) + 256, 7, np.uint8)
    target[inside] = old
    return target, spans, inside


@pytest.mark.parametrize("width", WIDTHS)
def test_any_bits_arrive_in_any_spans(width):
    rng = random.Random(width)
    for seed in range(60):
        new, old = pair(width, seed, rng.choice([257, 1000, 4099, 70_001]), rng.choice([0, 1e-4, 0.01, 0.15]))
        count, payload = delta.encode(new, old, width)
        assert count == np.count_nonzero(new.view(f"u{width}") != old.view(f"u{width}"))
        target, spans, inside = scattered(old, width, rng)
        delta.apply(target, spans, payload, width, count)
        assert (target[inside] == new).all() and (np.delete(target, inside) == 7).all()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn]
)
def test_each_special_value_becomes_each_other(dtype):
    limits = torch.finfo(dtype)
    special = torch.tensor(
        [0, limits.tiny / 2, limits.tiny, 1, limits.max, torch.inf, torch.nan], dtype=torch.float64
    )
    old, new = torch.zeros(2, 4000, dtype=torch.float64)
    old[:3920:20], new[:3920:20] = torch.cartesian_prod(*[torch.cat([special, -special])] * 2).T
    old, new = bytes_of(old.to(dtype)), bytes_of(new.to(dtype))
    count, payload = delta.encode(new, old, dtype.itemsize)
    delta.apply(old, [[0, len(old)]], payload, dtype.itemsize, count)
    assert (old == new).all()


def test_most_values_changed_go_whole():
    assert delta.encode(*pair(2, 0, 5000, 0.9), 2) is None


@pytest.mark.parametrize("rate", [1e-6, 2e-6])
def test_a_value_that_adamw_changes_takes_under_a_byte_and_a_half(rate):
    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, 512, bias=False)
    optimizer = torch.optim.AdamW(layer.parameters(), rate)
    for _ in range(5):
        old = bytes_of(layer.weight.detach().bfloat16())
        optimizer.zero_grad()
        (layer(torch.randn(16, 1024)) - torch.randn(16, 512)).square().mean().backward()
        optimizer.step()
    count, payload = delta.encode(bytes_of(layer.weight.detach().bfloat16()), old, 2)
    assert 0.008 < count / layer.weight.numel() < 0.04 and len(payload) < 1.5 * count


def framed(steps, rest):
    first = zstandard.compress(bytes(steps))
    return bytearray(struct.pack("<I", len(first)) + first + zstandard.compress(bytes(rest)))


def test_the_format_is_the_documented_one():
    values = np.full(600, 1000, np.uint16)
    payload = torch.frombuffer(framed([129, 0, 125], [2, 255, 255, 10, 0, 0x34, 0x12]), dtype=torch.uint8)
    delta.apply(values.view(np.uint8), [[0, 1200]], payload, 2, 3)
    assert {int(n): int(values[n]) for n in np.flatnonzero(values != 1000)} == {
        2: 1001,
        523: 0x1234,
        524: 997,
    }


@pytest.mark.parametrize("width", WIDTHS)
def test_a_damaged_delta_is_refused_or_stays_inside_its_spans(width):
    """The chunk's checksum catches what gets through."""
    rng, refused = random.Random(width), 0
    new, old = pair(width, 0, 3000, 0.03)
    count, good = delta.encode(new, old, width)
    for _ in range(1500):
        data, told_width, told_count = bytearray(good.numpy()), width, count
        match rng.randrange(5):
            case 0:
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            case 1:
                data = data[: rng.randrange(1, len(data))]
            case 2:
                told_width = rng.choice([-2, 0, 1, 2, 3, 4, 8, 1 << 62])
            case 3:
                told_count = rng.choice([-1, 1, count - 1, count + 1, 3000, 1 << 62])
            case 4:  # Sound frames, so that the symbols are read.
                gaps = rng.choices(range(rng.choice([2, 70, 256])), k=count + rng.choice([-1, 0, 0, width]))
                data = framed(rng.randbytes(count), gaps)
        target, spans, inside = scattered(old, width, rng)
        refused += 1
        with contextlib.suppress(ResendError):
            delta.apply(target, spans, torch.frombuffer(data, dtype=torch.uint8), told_width, told_count)
            refused -= 1
        assert (np.delete(target, inside) == 7).all()
    assert 750 < refused < 1500


def test_a_frame_that_would_unpack_to_much_is_not_unpacked():
    payload = torch.frombuffer(framed([129], bytes(1 << 22)), dtype=torch.uint8)
    with pytest.raises(ResendError):
        delta.apply(old := np.zeros(1000, np.uint8), [[0, 1000]], payload, 2, 1)
    assert not old.any()


def test_an_engine_can_start_in_a_process_that_has_the_kernels():
    from vllm.triton_utils.dispatcher import _rebind_kernels

    assert delta.encode(*pair(2, 0, 5000, 0.01), 2)
    _rebind_kernels([])
