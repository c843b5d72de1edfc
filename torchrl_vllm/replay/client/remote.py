"""RemoteReplayBuffer: the rows of one node or several, from any process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import transports
from .interface import BufferInterface
from .node_client import NodeClient
from .sharded import ShardedClient


class RemoteReplayBuffer(BufferInterface):
    """A picklable ``TensorDictReplayBuffer`` whose rows live in a :class:`ReplayBufferNode`, or in several.

    It can be a collector's ``replay_buffer=``. On the node's host it works on the mapped files directly.
    It connects on first use, and again whenever the node restarts.

    Args:
        address: What ``serve()`` returned, or ``rpc://<worker name>`` for a node that called ``serve_rpc()``.
            A list makes several nodes one buffer; give every client the same order.
        batch_size: The default for ``sample``.
        prefetch: The number of batches to draw ahead, on a thread.
        shard: ``(rank, number of ranks)``. Clients of different ranks get disjoint batches.
        transform: Runs in this process, after the node's own.
        direct: With False, never touch the node's files.
        timeout: Seconds to wait for the node, and by default for rows.

    Example:
        >>> buffer = RemoteReplayBuffer(node.serve(), batch_size=2)
        >>> buffer.extend(TensorDict(reward=torch.ones(3), batch_size=[3]))
        tensor([0, 1, 2])
    """

    def __init__(
        self,
        address: str | Sequence[str],
        batch_size: int | None = None,
        *,
        prefetch: int | None = None,
        shard: tuple[int, int] | None = None,
        transform: Any = None,
        direct: bool = True,
        timeout: float = 60.0,
    ) -> None:
        self.address = address
        self._options = {"prefetch": prefetch, "shard": shard, "direct": direct, "timeout": timeout}
        addresses = list(address) if isinstance(address, list | tuple) else [address]
        nodes = [NodeClient(transports.connect(each, timeout), timeout, direct) for each in addresses]
        if not nodes or len({node.where for node in nodes}) < len(nodes):
            raise ValueError("Give at least one address, and each only once.")
        connection = nodes[0] if len(nodes) == 1 else ShardedClient(nodes, timeout)
        super().__init__(connection, batch_size, prefetch or 0, shard, transform=transform)

    @property
    def priority_key(self) -> str | tuple[str, ...]:
        """The node's."""
        key = self._connection.greet().priority_key
        return key[0] if len(key) == 1 else key

    @priority_key.setter
    def priority_key(self, _: object) -> None:
        """TorchRL's constructor sets a default."""

    def __reduce__(self) -> tuple[Any, ...]:
        transform = self._transform if len(self._transform) else None
        return rebuild, (self.address, self._batch_size, {**self._options, "transform": transform})

    def dumps(self, *_: Any) -> None:
        raise NotImplementedError("The rows are the node's: call this there, or reuse its scratch_dir.")

    loads = state_dict = load_state_dict = dumps


def rebuild(
    address: str | Sequence[str], batch_size: int | None, options: dict[str, Any]
) -> RemoteReplayBuffer:
    return RemoteReplayBuffer(address, batch_size, **options)
