"""The frame parser gives a message or a ValueError, whatever it is fed."""

import contextlib
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrl_vllm.net import frames, rpc
from torchrl_vllm.net.channel import Channel
from torchrl_vllm.net.messages import Request

MESSAGE = {"a": [1, "é", None], "t": torch.arange(6).view(2, 3).T, "b": torch.ones(3, dtype=torch.bfloat16)}
JSON = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.sampled_from(["torch.int64", "float16", "qint8", "load", ""]),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=8,
)


def parse(frame):
    size, _ = frames.PREFIX.unpack_from(frame)
    body = frame[frames.PREFIX.size + size :]
    return frames.decode(frame[frames.PREFIX.size :][:size], torch.tensor(list(body), dtype=torch.uint8))


def test_a_message_comes_back():
    back = parse(b"".join(frames.encode(MESSAGE)))
    assert back["a"] == MESSAGE["a"]
    assert all(back[key].dtype == MESSAGE[key].dtype and back[key].equal(MESSAGE[key]) for key in "tb")


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), max_size=4), st.integers(12, 300))
def test_damaged_frames(changes, length):
    frame = bytearray(b"".join(frames.encode(MESSAGE)))
    for position, byte in changes:
        frame[position % len(frame)] = byte
    with contextlib.suppress(ValueError):
        json.dumps(
            parse(bytes(frame[:length])),
            default=lambda tensor: tensor.nbytes <= length or pytest.fail("too large"),
        )


@settings(max_examples=500)
@given(JSON | st.tuples(JSON, st.lists(st.integers(-1, 1 << 70), max_size=3), JSON))
def test_hostile_tensor_descriptions_stay_inside_the_frame(description):
    with contextlib.suppress(ValueError):
        tensor = frames.decode(
            json.dumps({"\0tensor": description}).encode(), torch.zeros(64, dtype=torch.uint8)
        )
        assert tensor.nbytes <= 64


def test_deep_nesting_is_an_error_not_a_crash():
    with pytest.raises(ValueError, match="Malformed"):
        frames.decode(b"[" * 100_000, torch.zeros(0, dtype=torch.uint8))


class Add(Request[int]):
    a: int
    b: int


class Double(Request[list[float]]):
    numbers: list[float]


def test_a_server_survives_requests_that_make_no_sense():
    with contextlib.closing(rpc.serve({Add: lambda request, _: request.a + request.b})) as listener:
        client = rpc.Client(listener.address)
        with pytest.raises(ValueError, match="does not answer Double"):
            client.ask(Double([]), 5)
        with pytest.raises(ValueError, match=r"Expected `int`, got `str` - at `\$.b`"):
            client.ask(Add(1, "2"), 5)
        with contextlib.closing(Channel.connect(listener.address, 5)) as channel:
            for method, said in (
                ("__init__", "no request '__init__'"),
                ("add", "missing required field `b`"),
            ):
                channel.send({"method": method, "args": {"a": 1}})
                assert said in channel.receive()["error"][1]
        assert client.ask(Add(1, np.int64(2)), 5) == 3
    with pytest.raises(ConnectionError):
        client.ask(Add(1, 2), 5)


def test_answers_are_checked_too_and_keep_numbers_that_are_not_finite():
    handlers = {Add: lambda *_: "three", Double: lambda request, _: [2 * n for n in request.numbers]}
    with (
        contextlib.closing(rpc.serve(handlers)) as listener,
        contextlib.closing(rpc.Client(listener.address)) as client,
    ):
        with pytest.raises(ValueError, match="same release"):
            client.ask(Add(1, 2), 5)
        assert str(client.ask(Double([math.nan, -math.inf]), 5)) == "[nan, -inf]"
