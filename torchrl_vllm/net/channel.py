"""Addresses, authenticated connections and the listener that accepts them."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from . import frames
from .memory import Recycler
from .threads import spawn

LOOPBACK = "127.0.0.1"
MAX_MESSAGE_BYTES = 1 << 30
_HANDSHAKE_SECONDS = 5.0
_NONCE, _PROOF = 16, 32
_MAX_IOV = 512


class OversizeError(ValueError):
    """A frame is larger than its receiver accepts."""


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise OversizeError(f"A message of {size} bytes is over the limit of {limit}. Use smaller batches.")


@dataclass(frozen=True)
class Address:
    """Where a listener is and the token that it wants, written ``tcp://token@host:port``."""

    host: str
    port: int
    token: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Address:
        parts = urlsplit(text)
        if parts.scheme != "tcp" or not (parts.hostname and parts.port and parts.username):
            raise ValueError("An address has the form tcp://TOKEN@HOST:PORT; pass it whole, with its token.")
        return cls(parts.hostname, parts.port, parts.username)

    @property
    def where(self) -> str:
        """The address without its token, for messages."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"tcp://{self.token}@{self.where}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def local_address_toward(host: str) -> str:
    """The address under which ``host`` can reach this machine. No packet is sent."""
    family, _, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    if is_loopback(str(target[0])):
        return LOOPBACK
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def bind(host: str, port: int | Sequence[int]) -> socket.socket:
    """A listening socket on one address, and on the first of the ports that is free."""
    if not isinstance(port, int):
        for candidate in port[:-1]:
            with contextlib.suppress(OSError):
                return bind(host, candidate)
        port = port[-1]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot listen on {host}:{port} ({error.strerror}). "
            "Use an address of this machine, and leave the port out to get a free one.",
        ) from None


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A free port, kept for a server that starts later or restarts.

    While it is held, the kernel gives it to nobody who asks for any port, and connections to it are refused
    until a server names it. That server must set ``SO_REUSEADDR``, as ours, torch's and vLLM's do.
    """
    both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if both else socket.AF_INET) as holder:
        if both:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))  # On every address, since torch's store wants them all. It never listens.
        yield holder.getsockname()[1]


def _proof(token: str, role: bytes, nonce: bytes | bytearray) -> bytes:
    return hmac.digest(token.encode(), role + nonce, "sha256")


class Channel:
    """A connection that carries frames. Any thread may send; one at a time may receive."""

    def __init__(self, sock: socket.socket, limit: int = MAX_MESSAGE_BYTES) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self.limit = limit
        self._recycler = Recycler()
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, address: Address, timeout: float) -> Channel:
        """Connect, and let each side prove that it knows the token without sending it."""
        channel = cls(socket.create_connection((address.host, address.port), timeout))
        try:
            nonce = secrets.token_bytes(_NONCE)
            channel.socket.sendall(_proof(address.token, b"client", channel._read(_NONCE)) + nonce)
            if not hmac.compare_digest(channel._read(_PROOF), _proof(address.token, b"server", nonce)):
                raise PermissionError(f"{address.where} refused the token. Use the address that it gave out.")
            channel.limit = int.from_bytes(channel._read(8), "little")
        except BaseException:
            channel.close()
            raise
        return channel

    def admit(self, token: str) -> bool:
        """The listener's half of the handshake."""
        self.socket.settimeout(_HANDSHAKE_SECONDS)
        nonce = secrets.token_bytes(_NONCE)
        self.socket.sendall(nonce)
        answer = self._read(_PROOF + _NONCE)
        if not hmac.compare_digest(answer[:_PROOF], _proof(token, b"client", nonce)):
            self.socket.sendall(bytes(_PROOF))
            return False
        self.socket.sendall(_proof(token, b"server", answer[_PROOF:]) + self.limit.to_bytes(8, "little"))
        return True

    def send(self, message: Any) -> None:
        parts = frames.encode(message)
        check_size(sum(map(len, parts)) - frames.PREFIX.size, self.limit)
        with self._sending:
            first = 0
            while first < len(parts):
                sent = self.socket.sendmsg(parts[first : first + _MAX_IOV])
                while first < len(parts) and sent >= len(parts[first]):
                    sent -= len(parts[first])
                    first += 1
                if sent:
                    parts[first] = memoryview(parts[first])[sent:]

    def receive(self) -> Any:
        text_size, body_size = frames.PREFIX.unpack(self._read(frames.PREFIX.size))
        check_size(text_size + body_size, self.limit)
        text = self._read(text_size)
        body = frames.NO_BYTES
        if body_size:
            body = self._recycler.take(body_size)
            self._read_into(frames.memory_of(body))
        return frames.decode(text, body)

    def interrupt(self) -> None:
        """Fail whatever another thread is doing on this channel."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        self._read_into(memoryview(data))
        return data

    def _read_into(self, view: memoryview) -> None:
        while len(view):
            count = self.socket.recv_into(view)
            if not count:
                raise ConnectionResetError("the connection was closed")
            view = view[count:]


class Listener:
    """Runs ``serve`` on a thread for each connection that proves the token. Others change nothing."""

    def __init__(
        self,
        serve: Callable[[Channel], None],
        host: str = LOOPBACK,
        port: int | Sequence[int] = 0,
        token: str | None = None,
        limit: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._serve, self._limit = serve, limit
        self._socket = bind(host, port)
        public = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        self.address = Address(public, self._socket.getsockname()[1], token or secrets.token_hex(16))
        self._connections: dict[Channel, threading.Thread] = {}
        self._closed = threading.Event()
        self._thread = spawn(self._accept, name="listener")

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                channel = Channel(self._socket.accept()[0], self._limit)
            except OSError:
                self._closed.wait(0.05)  # Out of descriptors, or closing.
                continue
            thread = threading.Thread(
                target=self._run, args=(channel,), name="torchrl-vllm-connection", daemon=True
            )
            self._connections[channel] = thread
            try:
                thread.start()
            except RuntimeError:  # Out of threads. The client will try again.
                del self._connections[channel]
                channel.close()

    def _run(self, channel: Channel) -> None:
        try:
            with contextlib.suppress(OSError, ValueError):
                if channel.admit(self.address.token):
                    self._serve(channel)
        finally:
            channel.close()
            del self._connections[channel]

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(5)
        self._socket.close()
        connections = dict(self._connections)
        for channel in connections:
            channel.interrupt()
        for thread in connections.values():
            if thread is not threading.current_thread():
                thread.join(5)
