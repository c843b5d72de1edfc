"""Who gets which bytes by which way: the fewest broadcasts that give nobody more than they keep."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from typing import Any

import torch

from ..errors import EngineError
from ..wire.layout import Box, Layout, enclose
from ..wire.snapshot import Snapshot
from .report import Options
from .session import Peer, Session
from .transfer import Transfer


def route(session: Session, options: Options, gpu: int | None) -> tuple[str, bool]:
    """The backend for this engine's weights, and whether they are streamed. ``gpu`` is the trainer's."""
    near = all(peer.shares_memory for peer in session.peers)
    backend = options.transport
    if backend == "auto":
        on_gpus = gpu is not None and all(peer.gpu for peer in session.peers)
        backend = "shm" if near else "nccl" if on_gpus else "gloo"
    elif backend == "shm" and not near:
        raise EngineError('it cannot map this process\'s memory, as transport="shm" needs. Use "auto"')
    elif backend == "ipc":
        own = str(torch.cuda.get_device_properties(gpu or 0).uuid)
        if not near or any(peer.gpu != own for peer in session.peers):
            raise EngineError('it is not on the trainer\'s GPU, as transport="ipc" needs. Use "auto"')
        backend = "shm"  # The snapshot is mapped in the same way; only it lies on the GPU.
    elif backend == "nccl":
        own = str(torch.cuda.get_device_properties(gpu or 0).uuid)
        if any(peer.gpu in (None, own) for peer in session.peers):
            raise EngineError(
                'NCCL needs each worker on a GPU other than the trainer\'s. Use transport="auto"'
            )
    if options.staging == "auto":
        return backend, backend == "nccl" and options.delta is not True
    # Over shared memory the snapshot is the only copy there is, so there is no shadow to skip.
    return backend, options.staging == "none" and backend != "shm"


def _select(snapshot: Snapshot, boxes: dict[str, Box]) -> Layout:
    layout = snapshot.layout
    specs = tuple(spec._replace(box=boxes[spec.name]) for spec in layout.specs if spec.name in boxes)
    return layout if specs == layout.specs else Layout(specs, layout.bucket_bytes)


def _needs(peers: Iterable[Peer]) -> dict[str, Box]:
    boxes: dict[str, Box] = {}
    for peer in peers:
        for name, use in peer.plan.uses.items():
            boxes[name] = use.box if boxes.get(name, use.box) == use.box else enclose(use.box, boxes[name])
    return boxes


class Routes:
    """The transfers of one attempt. An engine in ``isolated`` shares a broadcast with no other host."""

    def __init__(self, isolated: Collection[Session]) -> None:
        self._isolated = isolated
        self._transfers: dict[Any, Transfer] = {}

    @property
    def transfers(self) -> list[Transfer]:
        return list(self._transfers.values())

    def _join(self, transfer: Transfer, receiver: Peer, sharers: list[Peer], alone: bool) -> None:
        alone = alone or any(peer.session in self._isolated for peer in (receiver, *sharers))
        key = (transfer.part, transfer.backend, transfer.streaming, transfer.layout, transfer.base)
        where = receiver if alone else receiver.link.interface
        self._transfers.setdefault((*key, where), transfer).add(receiver, sharers)

    def stage(
        self,
        part: str,
        snapshot: Snapshot,
        base: Snapshot | None,
        backends: dict[Session, str],
        others: Iterable[Session],
    ) -> None:
        """One receiver on each host; ``others`` are engines whose shadows may serve too."""
        hosts: dict[tuple[str, str], list[Peer]] = collections.defaultdict(list)
        for session, backend in backends.items():
            for peer in session.peers:
                hosts[peer.host, backend].append(peer)
        for (host, backend), peers in hosts.items():
            everything = backend == "shm" or part == "adapter"
            layout = snapshot.layout if everything else _select(snapshot, _needs(peers))
            neighbours = [peer for session in others for peer in session.peers if peer.host == host]
            holders = [
                p for p in (*peers, *neighbours) if p.staged.get(part, ())[:2] == (snapshot.id, layout)
            ]
            receiver = (holders or peers)[0]
            current = base is not None and (
                all(peer.loaded == base.id for peer in peers)
                if backend == "shm"
                else receiver.staged.get(part, ())[:2] == (base.id, layout)
            )
            transfer = Transfer(part, backend, False, snapshot, layout, base if current else None)
            sharers = [peer for peer in peers if peer is not receiver]
            self._join(transfer, receiver, sharers, alone=backend == "shm" or bool(holders))

    def stream(
        self,
        session: Session,
        backend: str,
        snapshot: Snapshot,
        base: Snapshot | None,
        changed: list[str] | None,
    ) -> None:
        """Each worker gets its own slices of the layers that changed; workers with equal slices share."""
        if base is not None and any(peer.loaded != base.id for peer in session.peers):
            base = None
        for peer in session.peers:
            names = peer.plan.closure(changed if base else None)
            layout = _select(snapshot, {name: peer.plan.uses[name].box for name in names})
            self._join(Transfer("weights", backend, True, snapshot, layout, base), peer, [], alone=False)
