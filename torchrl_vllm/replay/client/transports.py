"""How calls reach a node: in its own process, over a socket, or over ``torch.distributed.rpc``."""

from __future__ import annotations

import contextlib
import importlib
import marshal
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import torch

from ... import errors
from ...errors import ReplayError
from ...net import frames, rpc
from ...net.messages import Json, Request, T, decode_request, encode
from ...net.rpc import Caller

Framed = Json | tuple[bytes, list[Any]]
_rpc_node: dict[str, rpc.Handlers] = {}
_SMALL_BYTES = 1 << 16


class NodeTransport(Protocol):
    """A request raises ConnectionError if it gets no answer; the node may or may not have carried it out."""

    where: str
    can_wait: bool
    """Whether a call may block in the node without taking a thread from other clients."""

    def ask(self, request: Request[T], timeout: float) -> T: ...

    def close(self) -> None: ...


class InProcess:
    where, can_wait = "this process", True

    def __init__(self, handlers: rpc.Handlers) -> None:
        self.handlers = handlers

    def ask(self, request: Request[T], timeout: float) -> T:
        try:
            return rpc.handler_for(request, self.handlers)(request, Caller())
        except ConnectionError:
            raise ReplayError("This replay node was closed.") from None

    def close(self) -> None:
        pass


class Socket(rpc.Client):
    can_wait = True

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.where = self.address.where


class TorchRPC:
    """Tensors travel in frames: sent as they are, some abort the server or lose their dtypes."""

    can_wait = False  # The agent has a small pool of threads.

    def __init__(self, worker: str, patience: float) -> None:
        self._worker, self.where, self._patience = worker, f"rpc://{worker}", patience
        self._info: object = None
        self._own_name = ""

    def ask(self, request: Request[T], timeout: float) -> T:
        torch_rpc = _torch_rpc()
        if not torch_rpc._is_current_rpc_agent_set():
            raise ReplayError(f"{self.where} needs torch.distributed.rpc.init_rpc() in this process first.")
        try:
            worker = self._info = self._info or torch_rpc.get_worker_info(self._worker)
            self._own_name = self._own_name or torch_rpc.get_worker_info().name
        except RuntimeError:
            raise ReplayError(f"This RPC group has no worker named {self._worker!r}.") from None
        try:
            asker = self._own_name, self._patience
            arguments = request.op, _frame(encode(request)), asker
            answer = torch_rpc.rpc_sync(worker, _answer, arguments, timeout=timeout)
        except RuntimeError as error:
            raise ConnectionError(str(error).splitlines()[0]) from None
        return rpc.result_of(request, _unframe(answer))

    def close(self) -> None:
        pass


def _torch_rpc() -> ModuleType:
    try:
        return importlib.import_module("torch.distributed.rpc")
    except ImportError:
        raise ReplayError("This torch has no torch.distributed.rpc. Use the address from serve().") from None


def _frame(message: Json) -> Framed:
    try:
        marshal.dumps(message)  # The quickest test that it holds only built-in values, which need no frame.
        return message
    except ValueError:
        pass
    head, *body = frames.encode(message)
    if sum(map(len, body)) < _SMALL_BYTES:
        return bytes(head), body and [b"".join(body)]
    return bytes(head), [p if isinstance(p, bytes) else torch.frombuffer(p, dtype=torch.uint8) for p in body]


def _unframe(framed: Framed) -> Json:
    if isinstance(framed, dict):
        return framed
    head, body = framed
    parts = [torch.frombuffer(bytearray(p), dtype=torch.uint8) if isinstance(p, bytes) else p for p in body]
    return frames.decode(head[frames.PREFIX.size :], torch.cat(parts) if parts else frames.NO_BYTES)


class _TorchCaller(Caller):
    """A call to a dead worker fails at once, and to a stopped one after its ``patience``."""

    def __init__(self, worker: str, patience: float) -> None:
        self._worker, self._patience = worker, patience
        self._call: torch.futures.Future[int] | None = None

    def presence(self) -> Callable[[], bool]:
        return self._lives

    def _lives(self) -> bool:
        try:
            if self._call is None or (self._call.done() and self._call.wait() == 0):
                self._call = _torch_rpc().rpc_async(self._worker, int, timeout=self._patience)
        except RuntimeError:
            return False
        return True


def _answer(op: str, arguments: Framed, asker: tuple[str, float]) -> Framed:
    try:
        if not _rpc_node:
            raise ConnectionError("that worker has not called serve_rpc()")
        request = decode_request(op, _unframe(arguments))
        result = rpc.handler_for(request, _rpc_node["handlers"])(request, _TorchCaller(*asker))
        return _frame({"result": encode(result)})
    except Exception as error:
        return _frame({"error": errors.to_message(error)})


def serve_rpc(handlers: rpc.Handlers) -> str:
    torch_rpc = _torch_rpc()
    if not torch_rpc._is_current_rpc_agent_set():
        raise ReplayError("Call torch.distributed.rpc.init_rpc() before serve_rpc().")
    if _rpc_node.setdefault("handlers", handlers) is not handlers:
        raise ReplayError("Another node already serves in this RPC worker. Give each its own process.")
    return f"rpc://{torch_rpc.get_worker_info().name}"


def stop_rpc(handlers: rpc.Handlers) -> None:
    with contextlib.suppress(KeyError):
        if _rpc_node["handlers"] is handlers:
            del _rpc_node["handlers"]


def connect(address: object, timeout: float) -> NodeTransport:
    if not isinstance(address, str) or not address.startswith(("rpc://", "tcp://")):
        raise ValueError(f"{address!r} is neither what serve() returned nor rpc://<worker name>.")
    return (
        TorchRPC(address.removeprefix("rpc://"), timeout) if address.startswith("rpc://") else Socket(address)
    )
