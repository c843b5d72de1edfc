"""Answers the calls that a trainer makes through a handle, for one trainer at a time."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import torch

from .. import errors
from ..errors import EngineError
from .link import Message
from .receiver import Receiver


class Attendant(abc.ABC):
    """A call ``{"op": "x"}`` from the connected trainer runs ``op_x``, and is answered over the link.

    Attributes:
        label: What this end holds; None until a sync first touches it.
    """

    def __init__(self, device: torch.device) -> None:
        self.label: str | None = None
        self._device = device
        self._session: Receiver | None = None

    @abc.abstractmethod
    def hello(self) -> Message:
        """Get ready for a new trainer, and say what it must know of this end."""

    def staging_operations(self) -> dict[str, Callable[[Message], Any]]:
        """What the trainer may ask for over the link, beside staging."""
        return {"forget": lambda _: None}

    def trainer_lost(self) -> None:  # noqa: B027 - optional
        """Runs on the staging thread, after the link has ended."""

    def call(self, message: Message) -> Message:
        """Never raises for a failed operation: vLLM would leave the other workers' replies unread."""
        session = self._session
        if message["op"] == "connect":
            try:
                self._connect(message)
            except Exception as error:
                return {"label": self.label, "error": errors.to_message(error)}
        elif session is not None and not session.ended.is_set() and session.key == message.get("key"):
            session.answer(message["tag"], lambda: getattr(self, f"op_{message['op']}")(session, message))
            session.link.send({"tag": f"{message['tag']}/label", "result": self.label})
        return {"label": self.label}

    def _connect(self, message: Message) -> None:
        old = self._session
        if old is not None:
            if old.key == message["key"]:
                return  # The trainer asks again because another worker was not ready.
            if old.trainer == message["trainer"]:
                old.link.close()
            if not old.ended.wait(1):  # Its trainer may have closed a moment ago.
                raise EngineError(f"it already belongs to {old.trainer}. Close that updater first")
        hello = self.hello()
        self._session = Receiver(message, self._device, self.staging_operations(), self.trainer_lost)
        self._session.start(hello)
