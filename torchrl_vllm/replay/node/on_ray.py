"""Replay nodes on a Ray cluster, one on each host."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from ...errors import ReplayError
from ...net import ray as cluster
from ...net.process import Child, ChildError
from ...net.threads import background
from ..client.remote import RemoteReplayBuffer


class _OwningClient(RemoteReplayBuffer):
    """Its pickles are plain clients."""

    nodes: contextlib.ExitStack

    def close(self) -> None:
        super().close()
        self.nodes.close()


def start(count: int, capacity: int, timeout: float, options: dict[str, Any]) -> RemoteReplayBuffer:
    if count < 1:
        raise ValueError(f"count is a positive number of nodes, not {count!r}.")
    cluster.start_ray()
    import ray

    if count > 1 and cluster.is_private():
        raise ReplayError(
            f"{count} nodes need as many hosts. Join a cluster first, with ray.init(address=...)."
        )
    with contextlib.ExitStack() as stack:
        what = f"{count} hosts with a free CPU each, for replay nodes"
        group = stack.enter_context(
            cluster.reserved([{"CPU": 1}] * count, "STRICT_SPREAD", what, timeout, ReplayError)
        )
        children = []
        for number in range(count):
            where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, number)
            children.append(
                cluster.RayChild(functools.partial(_launch, capacity, options), scheduling_strategy=where)
            )
            stack.callback(children[-1].close)
        try:
            starting = [background(child.ready, timeout) for child in children]
            addresses = [started.result() for started in starting]  # Each has its own deadline.
        except ChildError as error:
            raise ReplayError(f"A replay node did not start: {error}") from None
        buffer = _OwningClient(addresses, options.get("batch_size"), timeout=options.get("timeout", 60.0))
        buffer.nodes = stack.pop_all()
    return buffer


def _launch(capacity: int, options: dict[str, Any]) -> Child:
    return Child(
        "torchrl_vllm.replay.node.buffer:run_node_in_subfolder",
        {"capacity": capacity, "host": cluster.node_address(), "options": options},
    )
