"""Between the trainer's first rank and each other, on their link. The first rank asks the same of itself."""

from __future__ import annotations

import msgspec
import torch

from ..net.messages import Message, Request
from ..wire.messages import Machine
from . import Slot, TensorSums


class RankHello(Message):
    rank: int
    machine: Machine
    protocol: int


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
    waking_on: list[str] = msgspec.field(default_factory=list)


class Sharing(Message):
    """How the ranks divide a part.

    With ``shards`` each owns its own, with ``replicas`` they also divide what they all have, and with neither the
    first rank gathers everything. The tensors of each pair in ``ties`` get the same owners.
    """

    shards: bool = False
    replicas: bool = False
    ties: list[tuple[str, str]] = msgspec.field(default_factory=list)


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
    """Make room for a snapshot of what was listed, in place of any not in ``keep``. The answer is its address.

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
    ties: list[tuple[str, str]]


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
