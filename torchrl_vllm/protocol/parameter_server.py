"""To the parameter server. It also answers an engine's ``Status``, ``CallWorkers`` and ``CommitTurn``."""

from __future__ import annotations

import torch
from msgspec import Struct

from ..net.messages import Request
from ..wire.layout import Manifest
from .engine import EngineAddress


class DeliverLatest(Request[int]):
    """Give one engine the latest version now, and every later one too if it subscribes."""

    engine: EngineAddress
    subscribe: bool


class TakeNotices(Request[list[str]]):
    """What went wrong since the last call. With ``finish``, the latest version is delivered first."""

    finish: bool


class OpenedVersion(Struct):
    reader: str
    manifest: Manifest


class OpenVersion(Request[OpenedVersion]):
    """The latest version stays for this reader until ``CloseVersion``."""


class ReadTensor(Request[torch.Tensor]):
    reader: str
    name: str


class CloseVersion(Request[None]):
    reader: str
