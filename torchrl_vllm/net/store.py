"""The store through which the members of a torch process group find each other."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist

from .channel import bind


def serve_store(host: str, timeout: float) -> dist.TCPStore:
    """Serve on a free port of one address, until the store is dropped. By itself, torch listens on all."""
    listener = bind(host, 0)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
