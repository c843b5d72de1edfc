"""Columns of strings and other values that are no tensors: to bytes, to TensorDict entries, and back.

A string is stored as UTF-8. Anything else is a byte that UTF-8 never has, and then a frame.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack
from tensordict.utils import LinkedList

from ...net import frames
from . import spans, values

_FRAME = b"\xff"
_CODEC = "utf-8", "surrogatepass"


class _Strings(NonTensorStack):
    """Wrapping each string costs more than all the rest of a sample, so that waits until a wrapper is needed."""

    @functools.cached_property
    def tensordicts(self) -> list[NonTensorData]:
        members = NonTensorStack(*vars(self)["strings"]).tensordicts
        object.__delattr__(self, "strings")
        object.__setattr__(self, "__class__", NonTensorStack)
        return members

    def tolist(self, *, as_linked_list: bool = False, **options: Any) -> list[str]:
        strings = vars(self)["strings"]
        return LinkedList(strings, td=self) if as_linked_list else list(strings)


def all_strings(items: Sequence[object]) -> bool:
    return set(map(type, items)) <= {str}


def stack(items: Sequence[object]) -> NonTensorStack:
    """One entry of a batch, from a value for each row."""
    if not all_strings(items):
        wrapped = (item if isinstance(item, values.NON_TENSORS) else NonTensorData(item) for item in items)
        return NonTensorStack(*wrapped)
    result = NonTensorStack(items[0])
    del vars(result)["tensordicts"]
    vars(result).update(strings=items, _batch_size=torch.Size([len(items)]))
    object.__setattr__(result, "__class__", _Strings)
    return result


def unstack(entry: Any) -> list[Any]:
    if type(entry) is _Strings:
        return entry.tolist()
    if type(entry) is NonTensorData and type(entry.data) is str and entry.ndim == 1:
        return [entry.data] * len(entry)
    flat = isinstance(entry, NonTensorStack) and entry.stack_dim == 0
    return unwrap(entry.tensordicts if flat else list(entry.unbind(0)))


def unwrap(items: list[Any]) -> list[Any]:
    """Plain strings, if that is all that the items hold."""
    if set(map(type, items)) == {NonTensorData}:
        data = list(map(operator.itemgetter("data"), map(operator.attrgetter("_non_tensordict"), items)))
        if all_strings(data) and not any(map(operator.attrgetter("_tensordict._batch_size"), items)):
            return data
    return items


def encoded_bytes(encoded: object) -> bytes:
    """The stored form of what ``values.encode`` gave."""
    match encoded:
        case str(text) | ["data", str(text), []]:
            return text.encode(*_CODEC)
    return b"".join([_FRAME, *frames.encode(encoded)])


def to_bytes(items: Sequence[Any]) -> tuple[torch.Tensor, np.ndarray]:
    """The items end to end, and the size of each."""
    if all_strings(items):
        parts = list(map(str.encode, items, *map(repeat, _CODEC)))
    else:
        parts = [encoded_bytes(values.encode(item)) for item in items]
    return join(parts)


def join(parts: Sequence[bytes | memoryview]) -> tuple[torch.Tensor, np.ndarray]:
    data = torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))
    return data, np.fromiter(map(len, parts), np.int64, len(parts))


def from_bytes(data: torch.Tensor, sizes: np.ndarray) -> list[Any]:
    starts = spans.starts_of(sizes)
    pieces = map(frames.memory_of(data).__getitem__, spans.slices(starts, sizes))
    if not (data.numpy()[starts[sizes > 0]] == _FRAME[0]).any():
        return list(map(str, pieces, *map(repeat, _CODEC)))
    return [values.decode(frames.read(p[1:])) if p[:1] == _FRAME else str(p, *_CODEC) for p in pieces]
