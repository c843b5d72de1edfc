"""What a trainer syncs with: it answers the calls that come through a handle, for one trainer at a time."""

from __future__ import annotations

import abc
import concurrent.futures
import functools

import msgspec
import torch

from ..errors import EngineError, ResendError
from ..net import rpc
from ..net.messages import Message
from ..net.rpc import Caller
from ..protocol import VERSION, upgrade_advice
from ..protocol.engine import (
    CallWorkers,
    CommitTurn,
    Connect,
    EndSync,
    EngineStatus,
    Restore,
    Status,
    TakeTurn,
    WorkerCall,
    WorkerState,
)
from ..protocol.state import ServingState
from ..protocol.workers import Agree, Agreement, Commit, Committed, ModelInfo, WorkerHello
from ..wire.chunk_server import machine
from ..wire.segment import Segment, host_id
from .receiver import Receiver


class Endpoint(abc.ABC):
    """One of vLLM's workers, or the parameter server.

    Attributes:
        state: What it holds; None until a sync first touches it.
    """

    def __init__(self, device: torch.device) -> None:
        self.state: ServingState | None = None
        self._device = device
        self._receiver: Receiver | None = None

    @abc.abstractmethod
    def introduce(self) -> tuple[int, str, ModelInfo]:
        """Get ready for a new trainer. Returns its rank in its engine, vLLM's version, and its model."""

    @abc.abstractmethod
    def agree(self, request: Agree) -> Agreement: ...

    @abc.abstractmethod
    def commit(self, receiver: Receiver, order: Commit, before: ServingState) -> None: ...

    def handle(self, request: Message) -> object:  # noqa: B027 - optional
        """Any further request, on the thread that the receiver chooses for it."""

    def trainer_lost(self) -> None:  # noqa: B027 - optional
        """Runs on the staging thread, after the link has ended."""

    def report(self) -> WorkerState:
        return WorkerState(self.state)

    def call(self, message: WorkerCall) -> WorkerState:
        """Never raises for a failed operation: vLLM would leave the other workers' replies unread."""
        error, receiver = None, self._receiver
        try:
            if isinstance(message, Connect):
                self._connect(message)
            elif isinstance(message, Restore):
                self.handle(message)
            elif (
                isinstance(message, TakeTurn)
                and receiver
                and receiver.key == message.key
                and not receiver.link.lost.done()
            ):
                receiver.take_turn(functools.partial(self._on_turn, receiver, message))
        except Exception as caught:
            error = caught
        return msgspec.structs.replace(self.report(), error=error)

    def handlers(self) -> rpc.Handlers:
        """For one that is in no engine, and so has nothing to pause: it answers a trainer's handle itself."""

        def commit(request: CommitTurn, caller: Caller) -> tuple[ServingState, float]:
            return caller.run(self.call, TakeTurn(request.key)).state or ServingState(), 0.0

        return {
            Status: lambda *_: EngineStatus(self.state or ServingState()),
            CallWorkers: lambda request, caller: [caller.run(self.call, request.message)],
            CommitTurn: commit,
            EndSync: lambda *_: None,
        }

    def _on_turn(self, receiver: Receiver, turn: TakeTurn, request: Message) -> object:
        if isinstance(request, Agree):
            return self.agree(request)
        if not isinstance(request, Commit):
            return self.handle(request)
        error, receiver.pulled = None, 0
        try:
            self.commit(receiver, request, turn.before)
        except Exception as caught:
            error = caught
        return Committed(self.state, error, receiver.pulled)

    def _connect(self, invitation: Connect) -> None:
        if invitation.protocol != VERSION:
            raise EngineError(upgrade_advice(invitation.protocol, VERSION))
        if (old := self._receiver) is not None:
            if old.key == invitation.key:
                return  # The trainer asks again because another worker was not ready.
            if old.trainer == invitation.trainer:
                old.link.close(EngineError("the trainer has connected again"))
            # Its trainer may have closed a moment ago.
            if not concurrent.futures.wait([old.link.lost], 1).done:
                raise EngineError(f"it already belongs to {old.trainer}. Close that updater first")
        rank, vllm, model = self.introduce()
        try:
            shares_memory = invitation.host == host_id() and bool(Segment.open(invitation.probe))
        except ResendError:
            shares_memory = False
        receiver = Receiver(invitation, self._device, self.handle, self.trainer_lost)
        receiver.start(WorkerHello(invitation.key, rank, machine(self._device), shares_memory, vllm, model))
        self._receiver = receiver
