"""Between the trainer's first rank and each worker, on their link."""

from __future__ import annotations

import torch

from ..net.messages import Message, Request
from ..wire.layout import Manifest
from ..wire.messages import Machine
from ..wire.plan import LoadPlan
from . import Slot, TensorSums
from .state import ServingState


class ModelInfo(Message):
    """An engine's model. ``checkpoint_quantization`` is empty unless it started from a quantized checkpoint."""

    config: str = ""
    dtype: str = ""
    quantization: str | None = None
    checkpoint_quantization: str = ""
    sleeps: bool = False
    max_length: int = 0
    max_lora_rank: int = 0


class WorkerHello(Message):
    key: str
    rank: int
    machine: Machine
    shares_memory: bool
    vllm: str
    model: ModelInfo


class Agreement(Message):
    plan: LoadPlan
    adapter_problem: str | None = None


class Agree(Request[Agreement]):
    """On its turn: dry-run the loaders."""

    manifest: Manifest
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
    """Map this host's shadow, or the only owner's snapshot; and prepare a patch, if few values have ``changed``."""

    slot: Slot
    id: int
    segment: str
    changed: list[str] | None = None


class Stream(Message):
    """Load these tensors as their chunks arrive: from ``owners``, or by broadcast if that is None."""

    attempt: int
    names: list[str]
    chunks: list[int]
    owners: list[str] | None


class Committed(Message):
    """What the worker holds afterwards, also after an error; and the bytes that it pulled."""

    state: ServingState | None
    error: Exception | None
    pulled: int


class Commit(Request[Committed]):
    """On its turn: load ``weights``, or only what ``changed`` if the worker holds ``base``; or load the stash."""

    state: ServingState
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
    """How a worker reaches its own ``vllm serve``, and how the trainer found that.

    Attributes:
        resting: Whether it was asleep.
        replicas_may_differ: Whether the trainer's death could leave them with different weights, as in a stream.
    """

    url: str
    api_key: str | None
    timeout: float
    before: ServingState
    resting: bool = False
    replicas_may_differ: bool = False


class KeepStash(Request[None]):
    """On its turn: copy the model aside. With a ``server``, put it back if the trainer dies."""

    server: ServerAccess | None = None


class WatchPause(Request[None]):
    """The trainer is about to pause this server, and the worker must resume it if the trainer dies. None ends that."""

    server: ServerAccess | None
