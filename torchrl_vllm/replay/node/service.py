"""What a node does for each request, with the node's own transforms applied on the way in and out."""

from __future__ import annotations

import collections
import threading
import time
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash
from tensordict import TensorDictBase
from torchrl.envs import Compose

from ...errors import ReplayError, SettingsChangedError
from ...net import rpc
from ...net.messages import Json, to_text
from ...net.rpc import Caller
from ..client import advantage
from ..protocol import (
    VERSION,
    Acknowledge,
    CheckRewind,
    CommitRows,
    CountRows,
    Declare,
    DrawRows,
    Empty,
    EndClaim,
    Expired,
    FoundRows,
    GiveBack,
    Greeting,
    Hello,
    MakeOffer,
    NodeRequest,
    OpenLease,
    PackedRows,
    PatchRows,
    ReadRows,
    ReadSerials,
    RenewClaim,
    Reserve,
    Retry,
    Rewind,
    UpdatePriority,
    WriteRows,
    WriteTicket,
    Written,
    as_text,
    indices,
)
from ..rows import layouts, packing
from ..rows.batch import take_apart
from ..rows.packing import Packed
from ..rows.schema import Schema
from .core import Core
from .reading import Reading
from .waiting import Change, Waiting
from .writing import Writing

_REMEMBERED_WRITES = 256


class _Transformed(NamedTuple):
    """What is to be stored of a write, if anything, and what it does to the parts of groups that wait."""

    packed: PackedRows | None
    changes: list[Change]


class Service:
    """With a transform, rows must pass through this process, each batch under a schema of its own."""

    def __init__(self, core: Core, transform: Compose) -> None:
        self._core, self._transform = core, transform
        self._writing, self._reading = Writing(core), Reading(core)
        fixed = msgspec.structs.replace(core.hello(), schema=None, beta=None)
        self._stamp = xxhash.xxh3_64_hexdigest(to_text(fixed).encode())
        self._waiting = Waiting(core.ledger, transform)
        self._transforming = threading.Lock()
        # A transform may keep state, so a write that is sent again must not pass through it again.
        self._transformed = collections.OrderedDict[WriteTicket, _Transformed]()

    def local_handlers(self) -> rpc.Handlers:
        """For the node's own process, which applies the transforms itself unless they hold rows back."""
        core, writing, reading = self._core, self._writing, self._reading
        return {
            Hello: lambda *_: core.hello(),
            Declare: lambda request, _: core.declare(request.schema),
            CountRows: lambda *_: core.stats(),
            OpenLease: lambda *_: core.lease(),
            Empty: lambda request, _: self._empty(request.keep_write_count),
            Reserve: lambda request, _: writing.reserve(request),
            CommitRows: lambda request, _: writing.commit(request),
            WriteRows: self._write,
            PatchRows: lambda request, _: writing.patch(request),
            UpdatePriority: lambda request, _: core.update_priority(
                request.slots, request.serials, request.priority
            ),
            DrawRows: reading.sample,
            ReadRows: reading.read,
            GiveBack: lambda request, _: reading.give_back(request.slots, request.serials),
            ReadSerials: lambda request, _: core.generations(request.slots),
            MakeOffer: lambda request, _: reading.offer(request),
            RenewClaim: lambda request, caller: core.renew(request.claim, request.expiry, caller),
            EndClaim: lambda request, _: core.end_claim(request.claim, request.used),
            Acknowledge: lambda request, _: core.acknowledge(request.trainer, request.step),
            CheckRewind: lambda request, _: core.check_rewind(request.trainer, request.step),
            Rewind: lambda request, _: core.rewind(request.trainer, request.step),
        }

    def remote_handlers(self) -> rpc.Handlers:
        handlers: rpc.Handlers = {
            **self.local_handlers(),
            Hello: self._hello,
            Declare: lambda request, _: self._greeting(self._core.declare(request.schema)),
            DrawRows: self._fetch,
            ReadRows: self._fetch,
        }

        def checked(request: NodeRequest[object], caller: Caller) -> object:
            if request.settings not in (None, self._settings):
                raise SettingsChangedError
            return handlers[type(request)](request, caller)

        return dict.fromkeys(handlers, checked)

    @property
    def _settings(self) -> str:
        """A transform may be appended at any time."""
        return f"{VERSION}:{self._stamp}:{len(self._transform) > 0}"

    def _hello(self, request: Hello, _: Caller) -> Greeting:
        if request.protocol != VERSION:
            older = "the client" if request.protocol < VERSION else "the node"
            raise ReplayError(
                f"This client and its replay node are of different releases. Upgrade torchrl-vllm for {older}."
            )
        return self._greeting(self._core.hello())

    def _greeting(self, greeting: Greeting) -> Greeting:
        greeting.group_key = greeting.group_key or advantage.prompt_key(self._transform)
        greeting.transforms, greeting.settings = len(self._transform) > 0, self._settings
        return greeting

    def _write(self, request: WriteRows, caller: Caller) -> Written | Retry:
        if request.schema is None:
            return self._writing.write(request, caller)
        ticket, core = request.ticket, self._core
        with self._transforming:
            if written := core.ledger.already_written(*ticket):
                with core.locked():
                    return Written(as_text(core.table.slots_of(*written)))
            done = self._transformed.get(ticket)
            if done is None or not all(change.applies for change in done.changes):
                given = Schema.from_json(request.schema)
                rows = packing.unpack(Packed.from_message(request.packed).check(given), given)
                data = layouts.assemble(rows, None, {})
                done = self._transformed[ticket] = caller.run(self._inward, data, request.unfinished)
                if len(self._transformed) > _REMEMBERED_WRITES:
                    self._transformed.popitem(last=False)
            if request.unfinished or not done.packed or done.packed[0] != request.packed[0]:
                request.priority = None  # They were for other rows.
            if done.changes:
                with self._waiting.changing(done.changes, ticket):
                    answer = self._store(done.packed, msgspec.structs.replace(request, wait=0), caller)
        if not done.changes:
            answer = self._store(done.packed, request, caller)
        elif isinstance(answer, Retry):  # It must not keep other writers from the transform while it waits.
            time.sleep(min(request.wait, 0.05))
        if isinstance(answer, Written):
            self._transformed.pop(ticket, None)
        return answer

    def _store(self, packed: PackedRows | None, request: WriteRows, caller: Caller) -> Written | Retry:
        if packed is not None:
            return self._writing.write(msgspec.structs.replace(request, packed=packed), caller)
        with self._core.locked():
            ledger = self._core.ledger
            ledger.commit(
                indices([]), indices([]), ledger.counters(), [*request.ticket, ledger.next_serial, 0]
            )
        return Written("")

    def _empty(self, keep_write_count: bool) -> None:
        with self._transforming:
            self._core.empty(keep_write_count)
            self._waiting.clear()

    def _inward(self, data: TensorDictBase | None, unfinished: dict[str, Any] | None) -> _Transformed:
        changes: list[Change] = []
        stages: list[Json | None] = [unfinished] if unfinished else []
        if len(self._transform):
            stages.append(None)  # The node's own.
        for options in stages:
            if data is not None:
                data, more = self._waiting.transform(options, data)
                changes += more
        return _Transformed(None if data is None else self._pack(data), changes)

    def _pack(self, data: TensorDictBase) -> PackedRows:
        batch, table, ragged = take_apart(data), self._core.table, self._core.settings.ragged
        while (wanted := Schema.fitting(table.schema, batch, ragged)) is not table.schema:
            packing.pack(batch, wanted)  # A write that is refused must not change the schema.
            self._core.declare(wanted.to_json())
        return packing.pack(batch, wanted).to_message()

    def _outward(self, found: FoundRows, packed: PackedRows) -> None:
        stored = packing.unpack(Packed.from_message(packed), self._core.table.files.schema)
        data = layouts.assemble(stored, None, {("index",): torch.from_numpy(indices(found.slots))})
        batch = take_apart(self._transform(data))
        schema = Schema.infer(batch, None)
        found.packed, found.schema = packing.pack(batch, schema).to_message(), schema.to_json()

    def _fetch(self, request: DrawRows | ReadRows, caller: Caller) -> FoundRows | Retry | Expired:
        transforms = len(self._transform) > 0
        limit = None if transforms else caller.limit  # A transform may shrink the rows.
        if isinstance(request, DrawRows):
            found = self._reading.sample(request, caller, limit)
        else:
            found = self._reading.read(request, caller, limit)
        if not isinstance(found, FoundRows):
            return found

        def undo() -> None:
            if isinstance(request, DrawRows) and request.claim is None:  # A claim is its client's to end.
                self._reading.give_back(found.slots, found.serials)

        try:
            if transforms and found.packed is not None:
                caller.run(self._outward, found, found.packed)
        except BaseException:
            undo()
            raise
        caller.if_undelivered(undo)
        return found
