"""The ways in which chunks travel: ``tcp``, ``shm`` on one host, and a ``collective``. Each is a ``base.Transport``."""

from __future__ import annotations

from .base import Fetcher, Transport
from .shm import ShmTransport
from .tcp import TcpTransport


def open_transport(address: str, fetcher: Fetcher) -> Transport:
    """For a pull. A broadcast has a group in place of an address."""
    if address.startswith("shm://"):
        return ShmTransport(address, fetcher)
    return TcpTransport(address, fetcher)
