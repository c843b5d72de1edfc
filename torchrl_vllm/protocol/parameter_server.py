"""To the parameter server. It also answers an engine's ``Status``, ``CallWorkers`` and ``CommitTurn``."""

from __future__ import annotations

import torch
from msgspec import Struct

from ..net.messages import Request
from ..wire.layout import Manifest
from .engine import EngineAddress


class AboutModel(Struct, frozen=True):
    """What a store keeps beside the tensors. Whatever is not known is empty.

    Attributes:
        name: The folder or the name on the Hub that the model started from.
        config: The text of its ``config.json``.
        generation_config: Likewise.
        precision: The coarsest in which an engine computes: one of ``PRECISIONS``.
    """

    name: str = ""
    config: str = ""
    generation_config: str = ""
    precision: str = ""


class Announce(Request[None]):
    """Weights are about to be published. It is answered once there is room for them.

    Attributes:
        unrounded: Parts of the names of tensors that a ``dtype`` leaves alone.
    """

    about: AboutModel
    unrounded: list[str]


class OpenStore(Request[None]):
    """And read its newest version."""


class Flush(Request[None]):
    """Wait until the subscribers have the latest version, and the store all of them."""


class DeliverLatest(Request[int]):
    """Give one engine the latest version now, and every later one too if it subscribes."""

    engine: EngineAddress
    subscribe: bool


class TakeNotices(Request[list[str]]):
    """What went wrong since the last call."""


class OpenedVersion(Struct):
    reader: str
    manifest: Manifest


class OpenVersion(Request[OpenedVersion]):
    """A version, by default the latest, stays for this reader until ``CloseVersion``."""

    version: int | None = None


class ReadTensor(Request[torch.Tensor]):
    reader: str
    name: str


class CloseVersion(Request[None]):
    reader: str
