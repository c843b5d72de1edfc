"""A port that must be known before its server starts cannot be lost in between."""

import socket

import psutil
import pytest
import torch.distributed as dist

from torchrl_vllm.net.channel import LOOPBACK, bind
from torchrl_vllm.net.store import serve_store


def drawn_ports():
    """Linux draws from about 7000 ports, so these are nearly all that it would give out."""
    for _ in range(40_000):
        with bind(LOOPBACK, 0) as listener:
            yield listener.getsockname()[1]


def test_a_reserved_port_goes_to_nobody_else_before_or_between_servers(port):
    for start in (lambda: bind(LOOPBACK, port), lambda: dist.TCPStore(LOOPBACK, port, 1, is_master=True)):
        assert port not in drawn_ports()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((LOOPBACK, port), 5)
        server = start()
        socket.create_connection((LOOPBACK, port), 5).close()
        if isinstance(server, socket.socket):
            server.close()


def test_a_store_listens_on_one_address_until_it_is_dropped():
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before, store = listening(), serve_store(LOOPBACK, 5)
    assert listening() - before == {(LOOPBACK, store.port)}
    del store
    assert listening() <= before
