"""Calls to one node: repeated until it answers, and held to the settings that it has now."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import ReplayError
from ..protocol import CHANGED, VERSION, Reply
from ..rows.schema import Schema
from .transports import NodeTransport

GRACE_SECONDS = 1.5  # For which the node may be silent once the caller's own timeout has passed.


class NoAnswerError(ReplayError, TimeoutError):
    """The node did not answer within the time that the caller gave."""


class SettingsChanged(Exception):
    """The call was made for settings that the node no longer has, and was not carried out."""


class _Deadline(threading.local):
    at: float | None = None


class NodeCalls:
    """Safe to use from several threads.

    Attributes:
        node: What the node last said of itself.
    """

    def __init__(self, transport: NodeTransport, timeout: float) -> None:
        self.transport, self.timeout = transport, timeout
        self.node: Reply = {}
        self.schema: Schema | None = None
        self._deadline = _Deadline()

    @property
    def where(self) -> str:
        return self.transport.where

    @contextlib.contextmanager
    def within(self, timeout: float | None) -> Iterator[None]:
        """A timeout that the caller names also bounds the wait for a node that is frozen or gone."""
        outer = self._deadline.at
        if timeout is not None:
            self._deadline.at = time.monotonic() + timeout + GRACE_SECONDS
        try:
            yield
        finally:
            self._deadline.at = outer

    def call(self, method: str, **arguments: Any) -> Any:
        """For calls whose arguments do not depend on the node's settings."""
        while True:
            with contextlib.suppress(SettingsChanged):
                return self._call(method, **arguments)

    def _call(self, method: str, **arguments: Any) -> Any:
        if method != "hello" and "settings" in self.node:
            arguments["known"] = self.node["settings"]
        reply = self._send(method, arguments)
        if reply == CHANGED:
            self.greet()
            raise SettingsChanged
        return reply

    def _send(self, method: str, arguments: dict[str, Any]) -> Any:
        """Try until the node answers: it may be restarting. Every method is safe to repeat."""
        began, pause, bound = time.monotonic(), 0.005, self._deadline.at
        deadline = began + self.timeout
        if bound is not None:
            deadline = min(deadline, max(bound, began + GRACE_SECONDS))
        while True:
            silence = self.timeout + arguments.get("wait", 0)
            try:
                if bound is not None and self.transport.can_wait:
                    silence = min(silence, max(bound - time.monotonic(), GRACE_SECONDS))
                elif bound is not None:  # Its timeout covers the transfer too, so ask for a sign of life.
                    self.transport.call("stats", max(deadline - time.monotonic(), GRACE_SECONDS))
                return self.transport.call(method, silence, **arguments)
            except PermissionError as error:
                raise ReplayError(str(error)) from None
            except ConnectionError as error:
                if time.monotonic() + pause > deadline:
                    raise (ReplayError if bound is None else NoAnswerError)(
                        f"The replay node at {self.transport.where} did not answer within "
                        f"{deadline - began:.3g} s: {error}"
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 0.2)

    def greet(self) -> Reply:
        node = self._call("hello", protocol=VERSION)
        if node["protocol"] != VERSION:
            older = "the node" if node["protocol"] < VERSION else "this client"
            raise ReplayError(f"{self.where} runs another release. Upgrade torchrl-vllm for {older}.")
        return self._learn(node)

    def declare(self, schema: Schema) -> None:
        """Propose a schema. Another client's may have been first."""
        self._learn(self.call("declare", schema=schema.to_json()))

    def _learn(self, node: Reply) -> Reply:
        if self.node and node["id"] != self.node["id"]:
            raise ReplayError(f"{self.where} now serves another buffer. Make a new client.")
        # An earlier reply may arrive later, on another thread.
        if node["schema"] and len(node["schema"]["fields"]) > len(self.schema.fields if self.schema else ()):
            self.schema = Schema.from_json(node["schema"])
        self.node = node
        return node

    def greeting(self, timeout: float | None = None) -> Reply:
        """What the node said of itself, asked for only the first time."""
        if not self.node:
            with self.within(timeout):
                self.greet()
        return self.node

    def _patiently(
        self, attempt: Callable[[float], Reply | None], timeout: float | None, doing: str
    ) -> Reply:
        """Repeat ``attempt`` while the node says that it is not yet time."""
        timeout = self.timeout if timeout is None else timeout
        deadline, pause = time.monotonic() + timeout, 0.0005
        while True:
            left = max(0.0, deadline - time.monotonic())
            try:
                reply = attempt(min(left, 1.0) * self.transport.can_wait)
            except SettingsChanged:
                reply = None
            if reply is None and time.monotonic() > deadline + self.timeout:
                raise ReplayError(f"Could not {doing}: the node keeps ending this client's leases.")
            if reply is not None and "retry" not in reply:
                return reply
            if reply is not None and not left:
                raise TimeoutError(f"Could not {doing} within {timeout:g} s: {reply['retry']}.")
            if reply is not None and not self.transport.can_wait:
                time.sleep(min(pause, left))
                pause = min(2 * pause, 0.05)
