"""Text, chat histories and other structured values as JSON and tensors: exactly, and without pickle."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensorclass,
)

NON_TENSORS = (NonTensorData, MetaData, NonTensorStack)


def class_name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def find_class(name: str) -> Any:
    """A tensorclass that this process has already, or TorchRL's own; else None. Data imports nothing else."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    if found is None and module.startswith("torchrl."):
        found = importlib.import_module(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and is_tensorclass(found) else None


def as_class(name: str | None, td: TensorDictBase, plain: dict[str, Any]) -> Any:
    """``td`` as the tensorclass of that name, or as it is where the class is unknown."""
    kind = find_class(name) if name else None
    if kind is None:
        return td.update(plain) if plain else td
    # Not through the constructor: a __post_init__ has had its say when the value was first made.
    value = kind.__new__(kind)
    absent = dict.fromkeys(kind.__expected_keys__ - set(td.keys()))
    vars(value).update(_tensordict=td, _non_tensordict=absent | plain)
    return value


def make_td(entries: dict[str, Any], batch_size: Any) -> TensorDict:
    return TensorDict._new_unsafe(entries, batch_size=torch.Size(batch_size), nested=False)


def encode(value: Any) -> Any:
    """Scalars and tensors stand for themselves; everything else is a list that starts with a tag."""
    if value is None or type(value) in (str, bool, int, float) or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, NonTensorData | MetaData):
        return ["meta" if isinstance(value, MetaData) else "data", encode(value.data), value.batch_size]
    if isinstance(value, LazyStackedTensorDict):
        tag = "data-stack" if isinstance(value, NonTensorStack) else "stack"
        return [tag, [encode(item) for item in value.tensordicts], value.stack_dim]
    if is_tensorclass(value):
        plain = {key: item for key, item in value._non_tensordict.items() if item is not None}
        return ["class", class_name(value), encode(value._tensordict), encode(plain)]
    if isinstance(value, TensorDictBase):
        return ["td", [[key, encode(value._get_str(key, None))] for key in value.keys()], value.batch_size]  # noqa: SIM118
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [encode(item) for item in value]]
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    if isinstance(value, bytes):
        return ["bytes", value.decode("latin-1")]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return [tag, value.tobytes().decode("latin-1"), value.dtype.str, value.shape]
    raise TypeError(
        f"a {type(value).__name__} cannot be stored without pickle. Use tensors, text, numbers, bytes, "
        "arrays, or lists and dicts of them."
    )


def decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    match value:
        case ["data", data, batch_size]:
            return NonTensorData(decode(data), batch_size=batch_size)
        case ["meta", data, batch_size]:
            return MetaData(decode(data), batch_size=batch_size)
        case ["stack", items, dim]:
            return LazyStackedTensorDict(*map(decode, items), stack_dim=dim)
        case ["data-stack", items, dim]:
            return NonTensorStack(*map(decode, items), stack_dim=dim)
        case ["class", name, td, plain]:
            return as_class(name, decode(td), decode(plain))
        case ["td", items, batch_size]:
            return make_td({key: decode(item) for key, item in items}, batch_size)
        case ["list", items]:
            return list(map(decode, items))
        case ["tuple", items]:
            return tuple(map(decode, items))
        case ["dict", items]:
            return {decode(key): decode(item) for key, item in items}
        case ["bytes", text]:
            return text.encode("latin-1")
        case ["array" | "scalar" as tag, text, dtype, shape]:
            array = np.frombuffer(bytearray(text, "latin-1"), dtype).reshape(shape)
            return array if tag == "array" else array[()]
    raise ValueError("A stored value is malformed.")
