"""The calls that clients may make, with the node's own transforms applied on the way in and out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import packing
from .core import Core, Reply
from .packing import Packed
from .schema import Leaves, Schema

_CALLS = (
    *("hello", "declare", "stats", "lease", "reserve", "commit", "write"),
    *("sample", "read", "update_priority", "patch", "generations", "empty"),
)


def core_methods(core: Core) -> dict[str, Callable[..., Any]]:
    return {name: getattr(core, name) for name in _CALLS}


def remote_methods(core: Core, transform: Any) -> dict[str, Callable[..., Any]]:
    """With a transform, rows must pass through this process, each batch under a schema of its own."""

    def greeting(method: Callable[..., Reply], **arguments: Any) -> Reply:
        return {**method(**arguments), "transforms": bool(len(transform))}

    def write(packed: list[Any], schema: Any = None, **arguments: Any) -> Reply:
        if schema is not None:
            given = Schema.from_json(schema)
            Packed(*packed).check(given)
            data = transform.inv(packing.unpack(Packed(*packed), given, {}))
            if data is None:
                return {"slots": []}
            leaves = Leaves(data)
            if core.schema is None:
                core.declare(Schema.infer(leaves, core.hello()["ragged"]).to_json())
            assert core.schema is not None
            packed = list(packing.pack(leaves, core.schema))
        return core.write(packed, **arguments)

    def fetch(method: Callable[..., Reply], **arguments: Any) -> Reply:
        reply = method(**arguments)
        if len(transform) and reply.get("packed") and reply["slots"]:
            assert core.schema is not None
            index = {"index": torch.from_numpy(packing.indices(reply["slots"]))}
            leaves = Leaves(transform(packing.unpack(Packed(*reply["packed"]), core.schema, index)))
            schema = Schema.infer(leaves, None)
            reply |= {"packed": list(packing.pack(leaves, schema)), "schema": schema.to_json()}
        return reply

    methods = core_methods(core)
    methods |= {name: functools.partial(greeting, methods[name]) for name in ("hello", "declare")}
    methods |= {name: functools.partial(fetch, methods[name]) for name in ("sample", "read")}
    return methods | {"write": write}
