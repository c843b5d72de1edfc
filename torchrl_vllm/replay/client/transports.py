"""How calls reach a node: in its own process, over a socket, or over ``torch.distributed.rpc``."""

from __future__ import annotations

import contextlib
import importlib
import marshal
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Protocol

import torch

from ... import errors
from ...errors import ReplayError
from ...net import frames, rpc

Methods = Mapping[str, Callable[..., Any]]
Message = dict[str, Any]
Framed = Message | tuple[bytes, list[Any]]
_rpc_node: dict[str, Methods] = {}
_SMALL_BYTES = 1 << 16


class NodeTransport(Protocol):
    """A call raises ConnectionError if it gets no answer; the node may or may not have carried it out."""

    where: str
    can_wait: bool
    """Whether a call may block in the node without taking a thread from other clients."""

    def call(self, method: str, timeout: float, /, **arguments: Any) -> Any: ...

    def close(self) -> None: ...


class InProcess:
    where, can_wait = "this process", True

    def __init__(self, methods: Methods) -> None:
        self._methods = methods

    def call(self, method: str, timeout: float, /, **arguments: Any) -> Any:
        try:
            return self._methods[method](**arguments)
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
        self._info: Any = None

    def call(self, method: str, timeout: float, /, **arguments: Any) -> Any:
        torch_rpc = _torch_rpc()
        if not torch_rpc._is_current_rpc_agent_set():
            raise ReplayError(f"{self.where} needs torch.distributed.rpc.init_rpc() in this process first.")
        try:
            worker = self._info = self._info or torch_rpc.get_worker_info(self._worker)
        except RuntimeError:
            raise ReplayError(f"This RPC group has no worker named {self._worker!r}.") from None
        try:
            caller = (torch_rpc.get_worker_info().name, self._patience) if arguments.get("claim") else None
            reply = _unframe(
                torch_rpc.rpc_sync(worker, _answer, (method, _frame(arguments), caller), timeout=timeout)
            )
        except RuntimeError as error:
            raise ConnectionError(str(error).splitlines()[0]) from None
        if "error" in reply:
            raise errors.from_message(reply["error"])
        return reply["result"]

    def close(self) -> None:
        pass


def _torch_rpc() -> ModuleType:
    try:
        return importlib.import_module("torch.distributed.rpc")
    except ImportError:
        raise ReplayError("This torch has no torch.distributed.rpc. Use the address from serve().") from None


def _frame(message: Message) -> Framed:
    try:
        marshal.dumps(message)  # The quickest test that it holds only built-in values, which need no frame.
        return message
    except ValueError:
        pass
    head, *body = frames.encode(message)
    if sum(map(len, body)) < _SMALL_BYTES:
        return bytes(head), body and [b"".join(body)]
    return bytes(head), [p if isinstance(p, bytes) else torch.frombuffer(p, dtype=torch.uint8) for p in body]


def _unframe(framed: Framed) -> Message:
    if isinstance(framed, dict):
        return framed
    head, body = framed
    parts = [torch.frombuffer(bytearray(p), dtype=torch.uint8) if isinstance(p, bytes) else p for p in body]
    return frames.decode(head[frames.PREFIX.size :], torch.cat(parts) if parts else frames.NO_BYTES)


class _WorkerLives:
    """Whether a worker lives. A call to a dead one fails at once, and to a stopped one after its ``patience``."""

    def __init__(self, worker: str, patience: float) -> None:
        self._worker, self._patience = worker, patience
        self._call: torch.futures.Future[int] | None = None

    def __call__(self) -> bool:
        try:
            if self._call is None or (self._call.done() and self._call.wait() == 0):
                self._call = _torch_rpc().rpc_async(self._worker, int, timeout=self._patience)
        except RuntimeError:
            return False
        return True


def _answer(method: str, arguments: Framed, caller: tuple[str, float] | None = None) -> Framed:
    try:
        if not _rpc_node:
            raise ConnectionError("that worker has not called serve_rpc()")
        with rpc.called_by(_WorkerLives(*caller)) if caller else contextlib.nullcontext():
            return _frame({"result": _rpc_node["methods"][method](**_unframe(arguments))})
    except Exception as error:
        return _frame({"error": errors.to_message(error)})


def serve_rpc(methods: Methods) -> str:
    torch_rpc = _torch_rpc()
    if not torch_rpc._is_current_rpc_agent_set():
        raise ReplayError("Call torch.distributed.rpc.init_rpc() before serve_rpc().")
    if _rpc_node.setdefault("methods", methods) is not methods:
        raise ReplayError("Another node already serves in this RPC worker. Give each its own process.")
    return f"rpc://{torch_rpc.get_worker_info().name}"


def stop_rpc(methods: Methods) -> None:
    with contextlib.suppress(KeyError):
        if _rpc_node["methods"] is methods:
            del _rpc_node["methods"]


def connect(address: object, timeout: float) -> NodeTransport:
    if not isinstance(address, str) or not address.startswith(("rpc://", "tcp://")):
        raise ValueError(f"{address!r} is neither what serve() returned nor rpc://<worker name>.")
    return (
        TorchRPC(address.removeprefix("rpc://"), timeout) if address.startswith("rpc://") else Socket(address)
    )
