"""Trinity-RFT's weight protocol, as a front on our loader: one broadcast for each tensor."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import SyncError, WeightsError
from ..net.channel import bind
from ..net.frames import parse_dtype
from ..net.messages import Request, T
from ..net.rpc import Client
from ..protocol.parameter_server import CloseVersion, OpenVersion, ReadTensor
from ..protocol.state import PARAMETER_SERVER_ACTOR
from ..wire.layout import Manifest, Spec
from . import compat
from .loader import Loader
from .worker_sync import sync_of


@dataclass
class _Membership:
    group: dist.ProcessGroup
    rank: int
    device: torch.device
    timeout: float
    manifest: Manifest | None
    server: Client | None
    loader: Loader | None = None

    def barrier(self) -> None:
        dist.barrier(group=self.group, device_ids=[self.device.index] if self.device.type == "cuda" else None)

    def ask(self, request: Request[T]) -> T:
        assert self.server is not None
        return self.server.ask(request, self.timeout)


class WorkerExtension:
    """Pass ``worker_extension_cls="torchrl_vllm.worker.WorkerExtension"`` to vLLM; call by ``collective_rpc``.

    As in Trinity, the caller keeps requests away during an update and resets the prefix cache after it.
    """

    def init_process_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str,
        backend: str = "nccl",
        timeout: float = 1200,
        state_dict_meta: list[tuple[str, str, Sequence[int]]] | None = None,
        explorer_name: str | None = None,
        namespace: str | None = None,
    ) -> None:
        """Join the group, as rank ``rank_offset`` plus this worker's rank in its engine.

        Args:
            master_address: Where rank 0 hosts the group's store.
            master_port: Its port.
            rank_offset: With 0, the engine's first worker is rank 0 and reads from the parameter server.
            world_size: All workers of all engines, plus the trainer if it is rank 0.
            group_name: The same on every member.
            backend: ``"nccl"`` or ``"gloo"``.
            timeout: Seconds for each operation.
            state_dict_meta: Name, dtype as text and shape of each tensor, in the order sent. By default,
                the parameter server's.
            explorer_name: Accepted for Trinity's callers; the server is found by namespace alone.
            namespace: The Ray namespace of a ``ParameterServer``, or its ``address``.
        """
        worker: Any = self
        rank = compat.rank_of(worker) + rank_offset
        if not group_name or rank >= world_size:
            raise ValueError(
                f"group_name must not be empty, and rank {rank} must be below world_size={world_size}."
            )
        if backend == "nccl" and not dist.is_nccl_available():
            raise ValueError('This build of torch has no NCCL. Pass backend="gloo".')
        manifest = None
        if state_dict_meta is not None:
            manifest = Manifest(
                tuple(Spec.of(name, parse_dtype(kind), shape) for name, kind, shape in state_dict_meta)
            )
        server = _find_server(namespace, timeout) if manifest is None or rank == 0 else None
        if (old := vars(worker).pop("_torchrl_vllm_group", None)) is not None:
            dist.destroy_process_group(old.group)
        group = _join(master_address, master_port, rank, world_size, group_name, backend, timeout)
        device = worker.device if backend == "nccl" else torch.device("cpu")
        worker._torchrl_vllm_group = _Membership(group, rank, device, timeout, manifest, server)
        worker._torchrl_vllm_group.barrier()

    def update_weight(self) -> None:
        """Receive every tensor from rank 0 and load it, cast to the engine's dtype."""
        member: _Membership | None = getattr(self, "_torchrl_vllm_group", None)
        if member is None:
            raise SyncError("Call init_process_group before update_weight.")
        opened = member.ask(OpenVersion()) if member.server else None
        manifest = member.manifest or (opened.manifest if opened else None)
        assert manifest is not None
        if member.loader is None or member.loader.manifest != manifest:
            member.loader = Loader(self, manifest)
        loader = member.loader

        def arrivals() -> Iterator[tuple[str, torch.Tensor]]:
            for spec in manifest.specs:
                tensor = torch.empty(spec.shape, dtype=spec.dtype, device=member.device)
                if opened and member.rank == 0:
                    tensor.copy_(member.ask(ReadTensor(opened.reader, spec.name)))
                dist.broadcast(tensor, 0, group=member.group)
                if spec.name in loader.plan.uses:
                    yield spec.name, tensor

        tensors = arrivals()
        problems = loader.problems
        try:
            if not problems:
                sync_of(self).forget()
                with compat.borrowing_kv_cache(self, is_empty=False):
                    loader.load(loader.plan.uses, tensors)
        finally:
            collections.deque(tensors, maxlen=0)  # The others wait for us in each broadcast that is left.
            if opened:
                member.ask(CloseVersion(opened.reader))
            member.barrier()
        if problems:
            raise WeightsError(f"The engine {problems[0]}. It was not changed.")


def _find_server(namespace: str | None, timeout: float) -> Client:
    if namespace and namespace.startswith("tcp://"):
        return Client(namespace)
    import ray

    try:
        if not ray.is_initialized():
            ray.init(address=os.environ.get("RAY_ADDRESS", "auto"), log_to_driver=False)
        actor = ray.get_actor(PARAMETER_SERVER_ACTOR, namespace=namespace)
    except (ValueError, ConnectionError) as error:
        raise SyncError(
            f"There is no ParameterServer in the Ray namespace {namespace!r} ({error}). Start one, or pass "
            "state_dict_meta and a rank_offset above 0."
        ) from None
    return Client(ray.get(actor.address.remote(), timeout=timeout))


def _join(
    host: str, port: int, rank: int, size: int, name: str, backend: str, timeout: float
) -> dist.ProcessGroup:
    """A second top-level group, under the store keys that Trinity's and OpenRLHF's senders use."""
    limit = timedelta(seconds=timeout)
    listening = bind(host, port).detach() if rank == 0 else None
    store = dist.TCPStore(host, port, size, rank == 0, limit, master_listen_fd=listening)
    c10d: Any = dist.distributed_c10d
    group, _ = c10d._new_process_group_helper(
        size, rank, [], dist.Backend(backend), dist.PrefixStore(name, store), group_name=name, timeout=limit
    )
    c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group
