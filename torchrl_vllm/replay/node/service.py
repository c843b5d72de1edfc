"""The calls that clients may make, with the node's own transforms applied on the way in and out."""

from __future__ import annotations

import collections
import functools
import json
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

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
from .waiting import Change, Waiting
from .writing import Writing

Methods = dict[str, Callable[..., Any]]
_REMEMBERED_WRITES = 256


def _core_methods(core: Core) -> Methods:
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
        *(core.renew, core.end_claim, core.acknowledge, core.check_rewind, core.rewind),
        *(writing.reserve, writing.commit, writing.write, writing.patch),
        *(reading.offer, reading.sample, reading.give_back, reading.read),
    )
    return {call.__name__: call for call in calls}


class _Transformed(NamedTuple):
    """What is to be stored of a write, if anything, and what it does to the parts of groups that wait."""

    packed: list[Any] | None
    changes: list[Change]


class Service:
    """With a transform, rows must pass through this process, each batch under a schema of its own."""

    def __init__(self, core: Core, transform: Compose) -> None:
        self._core, self._transform, self.calls = core, transform, _core_methods(core)
        fixed = {key: value for key, value in core.hello().items() if key not in ("schema", "beta")}
        self._stamp = xxhash.xxh3_64_hexdigest(json.dumps(fixed).encode())
        self._waiting = Waiting(core.ledger, transform)
        self._transforming = threading.Lock()
        # By ticket. A transform may keep state, so a write that is sent again must not pass through it again.
        self._transformed = collections.OrderedDict[tuple[int, ...], _Transformed]()

    @property
    def _settings(self) -> str:
        return f"{VERSION}:{self._stamp}{'+transforms' * bool(len(self._transform))}"

    def checked(self, method: Callable[..., Any], known: str | None = None, **arguments: Any) -> Any:
        """Each call names the settings that its client knows."""
        return method(**arguments) if known is None or known == self._settings else CHANGED

    def hello(self, protocol: int) -> Reply:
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
        key, core = tuple(ticket), self._core
        with self._transforming:
            if written := core.ledger.already_written(*ticket):
                with core.locked():
                    return {"slots": core.table.slots_of(*written).tolist()}
            done = self._transformed.get(key)
            if done is None or not all(change.applies for change in done.changes):
                given = Schema.from_json(schema)
                data = layouts.assemble(
                    packing.unpack(Packed.from_message(packed).check(given), given), None, {}
                )
                done = self._transformed[key] = rpc.pulsing(self._inward, data, unfinished)
                if len(self._transformed) > _REMEMBERED_WRITES:
                    self._transformed.popitem(last=False)
            if unfinished or not done.packed or done.packed[0] != packed[0]:
                arguments["priority"] = None  # They were for other rows.
            if done.changes:
                with self._waiting.changing(done.changes, ticket):
                    reply = self._store(done.packed, ticket, {**arguments, "wait": 0})
        if not done.changes:
            reply = self._store(done.packed, ticket, arguments)
        elif "retry" in reply:  # It must not keep other writers from the transform while it waits.
            time.sleep(min(arguments["wait"], 0.05))
        if "retry" not in reply:
            self._transformed.pop(key, None)
        return reply

    def _store(self, packed: list[Any] | None, ticket: list[int], arguments: dict[str, Any]) -> Reply:
        if packed is not None:
            return self.calls["write"](packed, ticket, **arguments)
        with self._core.locked():
            ledger = self._core.ledger
            ledger.commit(indices([]), indices([]), ledger.counters(), [*ticket, ledger.next_serial, 0])
        return {"slots": []}

    def empty(self, keep_write_count: bool) -> None:
        with self._transforming:
            self._core.empty(keep_write_count)
            self._waiting.clear()

    def _inward(self, data: TensorDictBase | None, unfinished: dict[str, Any] | None) -> _Transformed:
        changes: list[Change] = []
        for options in [unfinished] * bool(unfinished) + [None] * bool(len(self._transform)):
            if data is not None:
                data, more = self._waiting.transform(options, data)
                changes += more
        return _Transformed(None if data is None else self._pack(data), changes)

    def _pack(self, data: TensorDictBase) -> list[Any]:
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

    def local_methods(self) -> Methods:
        """For the node's own process, which applies the transforms itself unless they hold rows back."""
        return {**self.calls, "write": self.write, "empty": self.empty}

    def remote_methods(self) -> Methods:
        methods: Methods = {**self.local_methods(), "hello": self.hello, "declare": self.declare}
        methods |= {name: functools.partial(self.fetch, name) for name in ("sample", "read")}
        return {name: functools.partial(self.checked, method) for name, method in methods.items()}
