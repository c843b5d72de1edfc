"""Every message to an engine, a worker, a rank or the parameter server. ``docs/protocol.md`` gives their order."""

from __future__ import annotations

import struct
from dataclasses import field
from typing import Literal, NamedTuple

import torch

from ..net.messages import Json, Message, Request
from .layout import Box

VERSION = 4
"""Both ends must have the same."""

Slot = Literal["weights", "adapter"]
"""The two things that a version can have, each with snapshots and shadows of its own."""
InFlight = str | float
"""What a commit does with running requests; a number is the seconds to wait before it keeps the rest."""
Prompt = str | list[int]
TensorSums = list[tuple[str, int, int, str]]
"""For each tensor in a snapshot: its name, the first byte and the number of bytes held, and their checksum."""


def upgrade_advice(trainer: int, engine: int) -> str:
    older = "trainer" if trainer < engine else "engine"
    return f"the trainer speaks protocol {trainer} and the engine {engine}. Upgrade torchrl-vllm where the {older} runs"


# Through an engine's handle, to the main thread of each worker. Each is answered with a WorkerState.


class Describe(Request[Json]):
    """Also asked of the engine as a whole."""


class Connect(Message):
    """Open a link to the first rank. ``probe`` is shared memory to try, and ``host`` the first rank's."""

    address: str
    key: str
    trainer: str
    timeout: float
    probe: str
    host: str
    protocol: int


class TakeTurn(Message):
    """Carry out the request that waits on the link. For a commit, ``label`` is the new one and ``before`` the old."""

    key: str
    label: str = ""
    before: str = ""
    streaming: bool = False


class Restore(Message):
    """From a worker whose trainer has died, with the server paused: load the stash."""

    label: str


class WorkerState(NamedTuple):
    """``label`` is None until a sync first touches the worker, and ``asleep`` None where it is not known.

    ``unfit`` says why the engine cannot be used: it samples wrongly, or its vLLM lacks something.
    """

    label: str | None
    error: list[str] | None = None
    protocol: int = VERSION
    sampling: list[str] | None = None
    asleep: bool | None = None
    unfit: str | None = None


# Through an engine's handle, to its service. The parameter server answers the first three too.


class Status(Request[Json]):
    """The answer has the fields of ``EngineStatus``."""


class CallWorkers(Request[list[Json]]):
    message: Message


class CommitTurn(Request[tuple[str, float]]):
    """Pause, give the workers their turn, and resume. The answer is the new label and the seconds paused.

    With ``shared``, other engines are being given the same version, until a ``EndSync``.
    """

    turn: TakeTurn
    in_flight: InFlight
    shared: bool = False


class EndSync(Request[None]):
    """The sync is over: an engine that lacks this one's version is not going to get it."""


class Sleep(Request[None]):
    level: int


class WakeUp(Request[None]):
    pass


class Generate(Request[list[Json]]):
    """``n`` samples of each prompt, numbered through. Notes and the answer are lists of their pieces.

    A piece has its sample's ``index`` and the next of each list in a ``Completion``; the last has the other
    fields too. ``every`` is the seconds between notes, or None for none. ``session`` names an episode.
    """

    prompts: list[Prompt]
    sampling: Json
    every: float | None = None
    session: str | None = None


class Subscribe(Request[None]):
    """Never answered. Its notes give the engine's status whenever that changes."""

    timeout: float


class ReadCounters(Request[Json]):
    pass


# To the parameter server


class DeliverLatest(Request[int]):
    """Give one engine the latest version now, and every later one too if it subscribes."""

    engine: Json
    subscribe: bool


class TakeNotices(Request[list[str]]):
    """What went wrong since the last call. With ``finish``, the latest version is delivered first."""

    finish: bool


class OpenVersion(Request[Json]):
    """The latest version's ``manifest``, and a ``reader`` for which it stays until ``CloseVersion``."""


class ReadTensor(Request[torch.Tensor]):
    reader: str
    name: str


class CloseVersion(Request[None]):
    reader: str


# From a pickled updater to the original


class ReportEngines(Request[None]):
    engines: list[Json]


class Push(Request[Json]):
    weights: dict[str, torch.Tensor] | None


# The first message on a connection to a node


class ModelInfo(Message):
    """An engine's model. ``checkpoint_quantization`` is empty unless it started from a quantized checkpoint."""

    config: str = ""
    dtype: str = ""
    quantization: str | None = None
    checkpoint_quantization: str = ""
    sleeps: bool = False
    max_length: int = 0
    max_lora_rank: int = 0


class Machine(Message):
    """Nodes with the same ``host`` can map each other's memory."""

    host: str
    gpu: str | None
    torch: str


class WorkerHello(Message):
    key: str
    rank: int
    machine: Machine
    shares_memory: bool
    vllm: str
    model: ModelInfo


class RankHello(Message):
    rank: int
    machine: Machine
    protocol: int


class ChunkRequest(Message):
    """Chunks of snapshot ``id``, as deltas against ``base`` where possible. With ``wait``, also those to come.

    With ``boxes``, a chunk may be trimmed to the bytes that lie inside them. It is then shorter.
    """

    id: int
    base: int | None
    chunks: list[int]
    wait: bool = True
    boxes: dict[str, Box] | None = None


class ChunkHeader(NamedTuple):
    """What precedes each chunk's bytes. A delta has ``changes`` values of ``width`` bytes; others have no width."""

    chunk: int
    size: int = 0
    width: int = 0
    changes: int = 0
    checksum: str = ""

    def pack(self) -> bytes:
        return HEADER.pack(*self[:4], self.checksum.encode())

    @classmethod
    def unpack(cls, data: bytes | bytearray) -> ChunkHeader:
        chunk, size, width, changes, checksum = HEADER.unpack(data)
        return cls(chunk, size, width, changes, checksum.rstrip(b"\0").decode("latin-1"))


HEADER = struct.Struct("<qqqq40s")
STILL_THERE, NO_MORE = ChunkHeader(-1), ChunkHeader(-2)


# To any node


class Listen(Request[str]):
    """Serve chunks, and say where. A node that reaches the first rank by loopback uses that rank's addresses."""

    token: str
    bind: str
    advertise: str
    ports: list[int] | None


class GroupAddress(Message):
    """How to join a collective's group."""

    host: str
    port: int
    key: str
    backend: str
    size: int


class Join(Request[None]):
    attempt: int
    ticket: GroupAddress
    rank: int


class Abort(Request[None]):
    """Stop fetching or broadcasting for this attempt."""

    attempt: int


# Between the first rank and the others


class Arrive(Request[object]):
    """A rank has made an updater call. The answer is that call's outcome."""

    call: int


class Begin(Request[bool]):
    """Is the rank still waiting in that call?"""

    call: int


class Dismiss(Request[None]):
    """The call needs the rank's own thread no more."""


class ReadModel(Request[None]):
    """``waking_on`` has the GPUs of engines that may be asleep, and so need their memory back."""

    config: str = ""
    quantization: str = ""
    waking_on: list[str] = field(default_factory=list)


class Sharing(Message):
    """How the ranks divide a part.

    With ``shards`` each owns its own, with ``replicas`` they also divide what they all have, and with neither the
    first rank gathers everything. The tensors of each pair in ``ties`` get the same owners.
    """

    shards: bool = False
    replicas: bool = False
    ties: list[list[str]] = field(default_factory=list)


class OwnedRanges(Message):
    """``ranges`` has rows of tensor number, first element and count; None if ``digest`` was known already."""

    manifest: str
    digest: str
    ranges: torch.Tensor | None


class ListRanges(Request[OwnedRanges]):
    part: str
    sharing: Sharing
    known: str


class Allocate(Request[str]):
    """Make room for a snapshot of what was claimed, in place of any not in ``keep``. The answer is its address.

    ``layout`` is None if it has not changed.
    """

    slot: Slot
    part: str
    id: int
    layout: str | None
    chunk_bytes: int
    first_chunk: int
    keep: list[int]


class Copy(Request[str]):
    """Fill that snapshot. The answer is a checksum of the part ``fingerprint``, if one is named."""

    part: str
    id: int
    fingerprint: str = ""


class ScoreTokens(Request[torch.Tensor]):
    """Run the model, which is collective if it is sharded."""

    token_ids: list[list[int]]


class Seal(Request[list[str] | None]):
    """Confirm that a snapshot is whole and each pair of ``ties`` equal. The answer is what differs from ``base``."""

    id: int
    base: int | None
    ties: list[list[str]]


class CountChanges(Request[float]):
    """About how many of a whole snapshot's values differ from those of ``base``, which has the same portion."""

    id: int
    base: int


class Discard(Request[None]):
    id: int


class Checksums(Request[TensorSums]):
    id: int


class Broadcast(Request[int]):
    """Take part in one broadcast for each row of owner, chunk and size. The answer is the bytes sent."""

    attempt: int
    id: int
    schedule: torch.Tensor


# Between the first rank and a worker


class Agreement(Message):
    plan: Json
    adapter_problem: str | None = None


class Agree(Request[Agreement]):
    """On its turn: dry-run the loaders."""

    manifest: Json
    adapter: list[str]


class SetLayout(Request[None]):
    """The layout of later snapshots, and for a worker that fetches chunks, who owns which bytes of it."""

    slot: Slot
    layout: str
    ranges: torch.Tensor | None
    chunk_bytes: int


class ReadOrder(Message):
    """Take these owners' chunks from the first of ``relays`` that answers, and failing that from each owner."""

    owners: list[int]
    relays: list[str]


class Staged(Message):
    """The shadow's address; the bytes that came from owners and from relays; sources that did not answer."""

    segment: str
    from_owners: int
    from_relays: int
    silent: list[str]


class Stage(Request[Staged]):
    """Fill this host's shadow. ``owners`` has each owner's addresses, best first; ``peers`` are a last resort."""

    attempt: int
    slot: Slot
    id: int
    base: int | None
    chunks: torch.Tensor
    reads: list[ReadOrder]
    owners: list[list[str]]
    peers: list[str]
    connections: int


class Share(Request[None]):
    """Map this host's shadow, or the only owner's snapshot."""

    slot: Slot
    id: int
    segment: str


class Stream(Message):
    """Load these tensors as their chunks arrive: from ``owners``, or by broadcast if that is None."""

    attempt: int
    names: list[str]
    chunks: list[int]
    owners: list[str] | None


class Committed(Message):
    """What the worker holds afterwards, also after an error; and the bytes that it pulled."""

    label: str | None
    error: list[str] | None
    pulled: int


class Commit(Request[Committed]):
    """On its turn: load ``weights``, or only what ``changed`` if the worker holds ``base``; or load the stash."""

    label: str
    weights: int | None = None
    adapter: int | None = None
    base: int | None = None
    changed: list[str] | None = None
    stream: Stream | None = None
    restore: bool = False


class Paused(Request[None]):
    """From a worker: it waits for the broadcast."""


class Adopt(Request[bool]):
    """Take a snapshot as loaded, if these are the checksums of the checkpoint that the worker still holds."""

    id: int
    checksums: TensorSums


class Compare(Request[list[str] | None]):
    """A tensor that the worker's checkpoint has otherwise, if any. None if it cannot tell, or holds other weights."""

    checksums: TensorSums


class FindForeignWeights(Request[list[str]]):
    """On its turn: what has changed in the model since the last commit."""


class ForgetWeights(Request[None]):
    """Trust nothing that was loaded or staged."""


class ServerAccess(Message):
    """How a worker reaches its own ``vllm serve``, and the state that the trainer found it in."""

    url: str
    api_key: str | None
    timeout: float
    before: str
    streaming: bool
    woken: bool
    replicas: int = 1


class KeepStash(Request[None]):
    """On its turn: copy the model aside. With a ``server``, put it back if the trainer dies."""

    server: ServerAccess | None = None


class WatchPause(Request[None]):
    """The trainer is about to pause this server, and the worker must resume it if the trainer dies. None ends that."""

    server: ServerAccess | None
