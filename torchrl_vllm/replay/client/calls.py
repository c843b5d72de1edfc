"""Calls to one node: repeated until it answers, and held to the settings that it has now."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from ...errors import ReplayError, SettingsChangedError
from ...net.messages import T
from ..protocol import VERSION, CountRows, Declare, Expired, Greeting, Hello, NodeRequest, Retry
from ..rows.schema import Schema
from .transports import NodeTransport

GRACE_SECONDS = 1.5  # For which the node may be silent once the caller's own timeout has passed.


class NoAnswerError(ReplayError, TimeoutError):
    """The node did not answer within the time that the caller gave."""


class _Deadline(threading.local):
    at: float | None = None


class NodeCalls:
    """Safe to use from several threads.

    Attributes:
        greeted: What the node last said of itself.
    """

    def __init__(self, transport: NodeTransport, timeout: float) -> None:
        self.transport, self.timeout = transport, timeout
        self.greeted: Greeting | None = None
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

    def ask(self, request: NodeRequest[T]) -> T:
        """For a request that does not depend on the node's settings."""
        while True:
            with contextlib.suppress(SettingsChangedError):
                return self._ask(request)

    def _ask(self, request: NodeRequest[T], wait: float = 0.0) -> T:
        """``wait`` is for how long the node may hold the request back."""
        known = None if self.greeted is None else self.greeted.settings
        try:
            return self._send(msgspec.structs.replace(request, settings=known), wait)
        except SettingsChangedError:
            self.greet()
            raise

    def _send(self, request: NodeRequest[T], wait: float) -> T:
        """Try until the node answers: it may be restarting."""
        began, pause, bound = time.monotonic(), 0.005, self._deadline.at
        deadline = began + self.timeout
        if bound is not None:
            deadline = min(deadline, max(bound, began + GRACE_SECONDS))
        while True:
            silence = self.timeout + wait
            try:
                if bound is not None and self.transport.can_wait:
                    silence = min(silence, max(bound - time.monotonic(), GRACE_SECONDS))
                elif bound is not None:  # Its timeout covers the transfer too, so ask for a sign of life.
                    self.transport.ask(CountRows(), max(deadline - time.monotonic(), GRACE_SECONDS))
                return self.transport.ask(request, silence)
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

    def greet(self) -> Greeting:
        try:
            return self._learn(self._send(Hello(VERSION), 0))
        except TypeError:  # It cannot read our requests, and so cannot say this itself.
            raise ReplayError(
                f"{self.where} runs an earlier release. Upgrade torchrl-vllm for the node."
            ) from None

    def declare(self, schema: Schema) -> None:
        """Propose a schema. Another client's may have been first."""
        self._learn(self.ask(Declare(schema.to_json())))

    def _learn(self, node: Greeting) -> Greeting:
        if self.greeted and node.id != self.greeted.id:
            raise ReplayError(f"{self.where} now serves another buffer. Make a new client.")
        # An earlier answer may arrive later, on another thread.
        if node.schema and len(node.schema["fields"]) > len(self.schema.fields if self.schema else ()):
            self.schema = Schema.from_json(node.schema)
        self.greeted = node
        return node

    def greeting(self, timeout: float | None = None) -> Greeting:
        """What the node said of itself, asked for only the first time."""
        if self.greeted is not None:
            return self.greeted
        with self.within(timeout):
            return self.greet()

    def _patiently(
        self, attempt: Callable[[float], T | Retry | Expired], timeout: float | None, doing: str
    ) -> T:
        """Repeat ``attempt`` while the node says that it is not yet time, or ends the lease."""
        timeout = self.timeout if timeout is None else timeout
        deadline, pause = time.monotonic() + timeout, 0.0005
        while True:
            left = max(0.0, deadline - time.monotonic())
            try:
                answer = attempt(min(left, 1.0) if self.transport.can_wait else 0.0)
            except SettingsChangedError:
                answer = Expired()
            if isinstance(answer, Expired):
                if time.monotonic() > deadline + self.timeout:
                    raise ReplayError(f"Could not {doing}: the node keeps ending this client's leases.")
            elif not isinstance(answer, Retry):
                return answer
            elif not left:
                raise TimeoutError(f"Could not {doing} within {timeout:g} s: {answer.why}.")
            elif not self.transport.can_wait:
                time.sleep(min(pause, left))
                pause = min(2 * pause, 0.05)
