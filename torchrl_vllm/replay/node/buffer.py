"""ReplayBufferNode: the process that owns the rows."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensordict import NestedKey

from ...errors import ReplayError
from ...net import rpc
from ...net.channel import LOOPBACK, MAX_MESSAGE_BYTES, Address
from ...net.threads import background
from ..client import transports
from ..client.interface import BufferInterface
from ..client.node_client import NodeClient
from ..client.remote import RemoteReplayBuffer, rebuild
from ..protocol import Hello
from ..storage import directory
from ..storage.directory import InUseError
from . import dumps, on_ray, service
from .core import Core
from .settings import Settings

logger = logging.getLogger("torchrl_vllm")

_SELECTOR_OPTIONS = ("sampler", "writer", "generator", "consume_after_n_samples", "priority_key")
_FRONT_OPTIONS = ("transform", "collate_fn", "pin_memory")


class ReplayBufferNode(BufferInterface):
    """A ``TensorDictReplayBuffer`` over memory-mapped files, which other processes can share.

    The first write founds the schema. A write that was acknowledged survives ``kill -9``: a node started on the
    same ``scratch_dir`` has the rows, cursor, priorities, port and token, and its clients reconnect. An option that
    is left out is as that folder remembers it.

    Args:
        capacity: The number of rows.
        scratch_dir: Where the rows live. By default a temporary folder, which ``close()`` removes.
        ragged: The keys whose length varies from row to row. By default, all of them if the first write is a
            lazy stack or has jagged tensors, and otherwise none.
        alpha: Sample by priority, with this exponent. The same as passing a ``PrioritizedSampler``.
        beta: The exponent of the importance weights, with ``alpha``. By default 0.4.
        version_key: The key that ``sample(min_version=...)`` looks at. By default ``"weight_version"``.
        group_key: Rows with equal values under this key are handed out together, once there are ``group_size``.
        group_size: A number of rows, or the key under which each row gives that of its group.
        length_key: The key whose length ``max_tokens`` and ``balance`` count. By default, each row's longest.
        samples_per_insert: Hold back whichever side runs ahead of this many rows sampled for each inserted.
        min_size: Rows to insert before any is sampled.
        tolerance: By how many sampled rows either side may run ahead.
        drop_oldest: When a consuming node is full, overwrite its oldest unread rows. By default, writers wait.
        timeout: Seconds for which calls in this process wait by default.
        **buffer_kwargs: TorchRL's ``batch_size``, ``sampler``, ``writer``, ``transform``, ``priority_key``,
            ``consume_after_n_samples``, ``generator``, ``prefetch``, ``collate_fn`` and ``pin_memory``.

    Example:
        >>> with ReplayBufferNode(1000) as node:
        ...     len(RemoteReplayBuffer(node.serve()))
        0
    """

    _is_node = True

    def __init__(
        self,
        capacity: int,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        ragged: Iterable[Any] | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        version_key: NestedKey | None = None,
        group_key: NestedKey | None = None,
        group_size: int | NestedKey | None = None,
        length_key: NestedKey | None = None,
        samples_per_insert: float | None = None,
        min_size: int | None = None,
        tolerance: float | None = None,
        drop_oldest: bool | None = None,
        timeout: float = 60.0,
        **buffer_kwargs: Any,
    ) -> None:
        if capacity < 1 or capacity != int(capacity):
            raise ValueError(f"capacity is a positive number of rows, not {capacity!r}.")
        batch_size, prefetch = buffer_kwargs.pop("batch_size", None), buffer_kwargs.pop("prefetch", None)
        if unknown := buffer_kwargs.keys() - {*_SELECTOR_OPTIONS, *_FRONT_OPTIONS}:
            raise TypeError(f"ReplayBufferNode does not take {sorted(unknown)[0]}=.")
        options = {key: buffer_kwargs.pop(key) for key in _SELECTOR_OPTIONS if key in buffer_kwargs}
        options |= {
            "ragged": None if ragged is None else list(ragged),
            "alpha": alpha,
            "beta": beta,
            "version_key": version_key,
            "group_key": group_key,
            "group_size": group_size,
            "length_key": length_key,
            "samples_per_insert": samples_per_insert,
            "min_size": min_size,
            "tolerance": tolerance,
            "drop_oldest": drop_oldest,
            "batch_size": batch_size or 1,
        }
        if not (scratch_dir and directory.read_meta(Path(scratch_dir))):
            Settings.of(int(capacity), options, {})  # Bad ones are refused before there is a folder.
        self.scratch_dir = Path(scratch_dir or tempfile.mkdtemp(prefix="trv-replay-")).resolve()
        self._temporary = not scratch_dir
        with contextlib.ExitStack() as stack:
            if self._temporary:
                stack.callback(shutil.rmtree, self.scratch_dir, ignore_errors=True)
            core = Core(self.scratch_dir, int(capacity), options, self._temporary)
            stack.callback(core.close)
            if not self._temporary:
                stack.callback(core.flush)
            # The others need the transform, which TorchRL's constructor makes.
            local = transports.InProcess({Hello: lambda *_: core.hello()})
            connection = NodeClient(local, timeout, direct=False)
            path = core.settings.priority_key
            buffer_kwargs["priority_key"] = path[0] if len(path) == 1 else path
            super().__init__(connection, batch_size, prefetch or 0, None, **buffer_kwargs)
            calls = service.Service(core, self._transform)
            local.handlers = calls.local_handlers()
            self._core = core
            self._address: Address | None = None
            self._handlers = calls.remote_handlers()
            stack.callback(transports.stop_rpc, self._handlers)
            self._stack = stack.pop_all()
        self._finalizer = weakref.finalize(self, _close, self._stack, os.getpid(), core.keeper)

    @staticmethod
    def on_ray(
        count: int, capacity: int, *, startup_timeout: float = 600.0, **options: Any
    ) -> RemoteReplayBuffer:
        """Start ``count`` nodes on the Ray cluster, one on each host, and return a client whose ``close()`` ends them.

        Args:
            count: The number of nodes.
            capacity: The number of rows on each.
            startup_timeout: Seconds to wait for hosts, which an autoscaler may have to start, and for each node.
            **options: The nodes'. Each keeps its rows in a subfolder of ``scratch_dir``.
        """
        return on_ray.start(count, capacity, startup_timeout, options)

    @property
    def sampler(self) -> Any:
        return self._core.table.selector.sampler

    @property
    def writer(self) -> Any:
        return self._core.table.selector.writer

    def serve(
        self, host: str = LOOPBACK, port: int = 0, *, max_message_bytes: int = MAX_MESSAGE_BYTES
    ) -> str:
        """Start serving on threads, and return an address that holds all a client needs, its token included.

        Args:
            host: The address to listen on. Name a public one for clients on other machines.
            port: By default the port of the last run on this directory, or else a free one.
            max_message_bytes: A larger message is refused before any of it is read.
        """
        if self._address is None:
            ledger = self._core.ledger
            listener = rpc.serve(
                self._handlers,
                host,
                port or ledger.meta.get("port", 0),
                ledger.meta.get("token"),
                max_message_bytes,
            )
            self._stack.callback(listener.close)
            address = listener.address
            try:
                with self._core.locked():
                    ledger.save(host=address.host, port=address.port, token=address.token)
            except ReplayError as error:
                logger.warning("After a restart, this node will have another address. %s", error)
            self._address, _serving[id(self._stack)] = address, self
            self._served_as = host, max_message_bytes
        elif (
            host not in (LOOPBACK, self._served_as[0])
            or port not in (0, self._address.port)
            or max_message_bytes not in (MAX_MESSAGE_BYTES, self._served_as[1])
        ):
            logger.warning(
                "This node already serves at %s, and keeps its host, port and max_message_bytes. "
                "Pass them to the first serve(), before the node is pickled.",
                self._address.where,
            )
        return str(self._address)

    def serve_rpc(self) -> str:
        """Serve in this process's ``torch.distributed.rpc`` group, and return ``rpc://<worker name>``."""
        address = transports.serve_rpc(self._handlers)
        _serving[id(self._stack)] = self
        return address

    def flush(self) -> None:
        """Force the rows to disk. A power loss then undoes only what happens afterwards."""
        self._core.flush()

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Copy the buffer to a folder, which ``loads`` reads and which can be a ``scratch_dir``.

        An earlier dump there stays whole until this one is whole and on disk.
        """
        target = Path(path).resolve()
        if self._temporary and target.is_relative_to(self.scratch_dir):
            raise ReplayError(f"{target} would be removed with this node's temporary folder. Name another.")
        dumps.dump(self._core, target)

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the rows, all or none, by those that ``dumps`` saved: oldest first, with default priorities.

        Consumed rows stay consumed. For a moment the node needs disk space for the old rows and the new.
        """
        concurrent.futures.wait(self._ahead)
        dumps.load(self._core, Path(path))
        self._drop_prefetched()

    def state_dict(self, *_: Any) -> Any:
        raise NotImplementedError("Use dumps() and loads(), or start a node on the same scratch_dir.")

    load_state_dict = state_dict

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets a client: a node is one process's own."""
        return rebuild, (self.serve(), self._batch_size, {"timeout": self._connection.timeout})

    def close(self) -> None:
        """Stop serving. A ``scratch_dir`` that you named keeps the rows."""
        super().close()
        self._finalizer()


# A node that serves stays alive until it is closed, even if its maker kept only the address.
_serving: dict[int, ReplayBufferNode] = {}


def _close(stack: contextlib.ExitStack, owner: int, keeper: threading.Thread) -> None:
    # The garbage collector may run on the keeper, while that holds the node's lock.
    if threading.current_thread() is keeper:
        background(stack.close)
    elif os.getpid() == owner:
        _serving.pop(id(stack), None)
        stack.close()


@contextlib.contextmanager
def run_node(capacity: int, host: str, options: dict[str, Any], port: int = 0) -> Iterator[str]:
    """The body of a node's own process."""
    with ReplayBufferNode(capacity, **options) as node:
        yield node.serve(host, port)


@contextlib.contextmanager
def run_node_in_subfolder(capacity: int, host: str, options: dict[str, Any]) -> Iterator[str]:
    """Each takes the first subfolder that is free, which is right on a local disk and on a shared one."""
    root = options.pop("scratch_dir", None)
    for number in itertools.count():
        with contextlib.suppress(InUseError):
            node = ReplayBufferNode(capacity, scratch_dir=root and Path(root, f"node-{number}"), **options)
            break
    with node:
        yield node.serve(host)
