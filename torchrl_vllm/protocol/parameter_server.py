"""To the parameter server. It also answers an engine's ``Status``, ``CallWorkers`` and ``CommitTurn``."""

from __future__ import annotations

import torch

from ..net.messages import Json, Request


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
