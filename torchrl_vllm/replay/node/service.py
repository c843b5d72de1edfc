"""The calls that clients may make, with the node's own transforms applied on the way in and out."""

from __future__ import annotations

import collections
import functools
import json
import threading
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from tensordict import TensorDictBase
from torchrl.envs import Compose

from ...net import rpc
from ..client import advantage
from ..protocol import CHANGED, VERSION, Reply, indices
from ..rows import layouts, packing
from ..rows.batch import take_apart
from ..rows.packing import Packed
from ..rows.schema import Schema
from .core import Core
from .reading import Reading
from .writing import Writing

Methods = dict[str, Callable[..., Any]]
_REMEMBERED_WRITES = 256


def core_methods(core: Core) -> Methods:
    writing, reading = Writing(core), Reading(core)
    calls = (
        *(
            core.hello,
            core.declare,
            core.stats,
            core.lease,
            core.update_priority,
            core.generations,
            core.empty,
        ),
        *(core.renew, core.settle, core.acknowledge),
        *(writing.reserve, writing.commit, writing.write, writing.patch),
        *(reading.offer, reading.sample, reading.give_back, reading.read),
    )
    return {call.__name__: call for call in calls}


class _Service:
    """With a transform, rows must pass through this process, each batch under a schema of its own."""

    def __init__(self, core: Core, transform: Compose) -> None:
        self._core, self._transform, self.calls = core, transform, core_methods(core)
        fixed = {key: value for key, value in core.hello().items() if key not in ("schema", "beta")}
        self._stamp = xxhash.xxh3_64_hexdigest(json.dumps(fixed).encode())
        self._advantages = advantage.Meeting()
        self._transforming = threading.Lock()
        # By ticket. A transform may keep state, so a write that is sent again must not pass through it again.
        self._transformed = collections.OrderedDict[tuple[int, ...], list[Any] | None]()

    @property
    def _settings(self) -> str:
        return f"{VERSION}:{self._stamp}{'+transforms' * bool(len(self._transform))}"

    def checked(self, method: Callable[..., Any], known: str | None = None, **arguments: Any) -> Any:
        """Each call names the settings that its client knows."""
        return method(**arguments) if known is None or known == self._settings else CHANGED

    def hello(self, protocol: int = 1) -> Reply:
        return self._greeting(self._core.hello(protocol))

    def declare(self, schema: dict[str, Any]) -> Reply:
        return self._greeting(self._core.declare(schema))

    def _greeting(self, hello: Reply) -> Reply:
        together = hello["group_key"] or advantage.prompt_key(self._transform)
        return {
            **hello,
            "group_key": together,
            "transforms": bool(len(self._transform)),
            "settings": self._settings,
        }

    def write(
        self,
        packed: list[Any],
        ticket: list[int],
        schema: dict[str, Any] | None = None,
        unfinished: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> Reply:
        """With ``unfinished``, the rows are parts of groups, and it describes the ``MCAdvantage`` that they await."""
        if schema is None:
            return self.calls["write"](packed, ticket, **arguments)
        key = tuple(ticket)
        with self._transforming:
            if key not in self._transformed and not self._core.ledger.already_written(*ticket):
                given = Schema.from_json(schema)
                data = layouts.assemble(
                    packing.unpack(Packed.from_message(packed).check(given), given), None, {}
                )
                self._transformed[key] = rpc.pulsing(self._inward, data, unfinished)
                if len(self._transformed) > _REMEMBERED_WRITES:
                    self._transformed.popitem(last=False)
            result = self._transformed.get(key)
        if result is None:
            with self._core.locked():
                written = self._core.ledger.already_written(*ticket)
                return {"slots": self._core.table.slots_of(*written).tolist() if written else []}
        if result[0] != packed[0] or unfinished:
            arguments["priority"] = None  # They were for other rows.
        reply = self.calls["write"](result, ticket, **arguments)
        if "retry" not in reply:
            self._transformed.pop(key, None)
        return reply

    def _inward(self, data: TensorDictBase | None, unfinished: dict[str, Any] | None) -> list[Any] | None:
        if unfinished is not None:
            data = self._advantages.complete(unfinished, data)
        if data is not None and len(self._transform):
            data = advantage.inverse(self._transform, data)
        if data is None:
            return None
        batch, table, ragged = take_apart(data), self._core.table, self._core.settings.ragged
        while (wanted := Schema.fitting(table.schema, batch, ragged)) is not table.schema:
            packing.pack(batch, wanted)  # A write that is refused must not change the schema.
            self._core.declare(wanted.to_json())
        return packing.pack(batch, wanted).to_message()

    def _outward(self, reply: Reply) -> Reply:
        stored = packing.unpack(Packed.from_message(reply["packed"]), self._core.table.files.schema)
        data = layouts.assemble(stored, None, {("index",): torch.from_numpy(indices(reply["slots"]))})
        batch = take_apart(self._transform(data))
        schema = Schema.infer(batch, None)
        return reply | {"packed": packing.pack(batch, schema).to_message(), "schema": schema.to_json()}

    def fetch(self, method: str, **arguments: Any) -> Reply:
        # A transform may shrink the rows, so with one their stored size says nothing.
        transforms = len(self._transform) > 0
        reply = self.calls[method](**arguments, limit=None if transforms else rpc.reply_limit())
        if not reply.get("slots"):
            return reply
        slots, serials = reply["slots"], reply["serials"]

        def undo() -> None:
            if method == "sample" and arguments["claim"] is None:  # A claim is its client's to end.
                self.calls["give_back"](slots, serials)

        try:
            result = rpc.pulsing(self._outward, reply) if transforms and "packed" in reply else reply
        except BaseException:
            undo()
            raise
        rpc.if_undelivered(undo)
        return result


def remote_methods(core: Core, transform: Compose) -> Methods:
    service = _Service(core, transform)
    methods: Methods = {
        **service.calls,
        "hello": service.hello,
        "declare": service.declare,
        "write": service.write,
    }
    methods |= {name: functools.partial(service.fetch, name) for name in ("sample", "read")}
    return {name: functools.partial(service.checked, method) for name, method in methods.items()}
