"""The calls that clients may make, with the node's own transforms applied on the way in and out."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from ..net import rpc
from . import packing
from .core import Core, Reply
from .packing import Packed
from .schema import Leaves, Schema

_CALLS = (
    *("hello", "declare", "stats", "lease", "reserve", "commit", "write"),
    *("sample", "give_back", "read", "update_priority", "patch", "generations", "empty"),
)

CHANGED: Reply = {"changed": True}


def core_methods(core: Core) -> dict[str, Callable[..., Any]]:
    return {name: getattr(core, name) for name in _CALLS}


def remote_methods(core: Core, transform: Any) -> dict[str, Callable[..., Any]]:
    """With a transform, rows must pass through this process, each batch under a schema of its own.

    Each call names the settings that its client knows, and is answered with CHANGED if they no longer hold.
    """
    fixed = {key: value for key, value in core.hello().items() if key != "schema"}
    stamp = xxhash.xxh3_64_hexdigest(json.dumps(fixed).encode())

    def settings() -> str:
        return f"{stamp}+transforms" if len(transform) else stamp

    def checked(method: Callable[..., Any], known: str | None = None, **arguments: Any) -> Any:
        return method(**arguments) if known is None or known == settings() else CHANGED

    def greeting(method: Callable[..., Reply], **arguments: Any) -> Reply:
        return {**method(**arguments), "transforms": bool(len(transform)), "settings": settings()}

    def write(packed: list[Any], schema: Any = None, **arguments: Any) -> Reply:
        if schema is not None:
            given = Schema.from_json(schema)
            Packed(*packed).check(given)
            data = rpc.pulsing(transform.inv, packing.unpack(Packed(*packed), given, {}))
            if data is None:
                return {"slots": []}
            leaves = Leaves(data)
            if core.schema is None:
                core.declare(Schema.infer(leaves, core.hello()["ragged"]).to_json())
            assert core.schema is not None
            packed = list(packing.pack(leaves, core.schema))
        return core.write(packed, **arguments)

    def transformed(reply: Reply) -> Reply:
        assert core.schema is not None
        index = {"index": torch.from_numpy(packing.indices(reply["slots"]))}
        leaves = Leaves(transform(packing.unpack(Packed(*reply["packed"]), core.schema, index)))
        schema = Schema.infer(leaves, None)
        return reply | {"packed": list(packing.pack(leaves, schema)), "schema": schema.to_json()}

    def fetch(method: Callable[..., Reply], **arguments: Any) -> Reply:
        # A transform may shrink the rows, so with one their stored size says nothing.
        reply = method(**arguments, limit=None if len(transform) else rpc.reply_limit())
        if not reply.get("slots"):
            return reply

        slots, serials = reply["slots"], reply["serials"]

        def undo() -> None:
            if method == core.sample:
                core.give_back(slots, serials)

        try:
            result = rpc.pulsing(transformed, reply) if len(transform) and "packed" in reply else reply
        except BaseException:
            undo()
            raise
        rpc.if_undelivered(undo)
        return result

    methods = core_methods(core) | {"write": write}
    methods |= {name: functools.partial(greeting, methods[name]) for name in ("hello", "declare")}
    methods |= {name: functools.partial(fetch, methods[name]) for name in ("sample", "read")}
    return {name: functools.partial(checked, method) for name, method in methods.items()}
