"""Chooses each engine's route, once for each delivery."""

from __future__ import annotations

import logging

from ..errors import EngineError
from ..protocol import release_of
from .fleet import Fleet
from .options import Route, Routing
from .rank_links import Rank
from .session import Session, WorkerLink
from .versions import Snapshots

logger = logging.getLogger("torchrl_vllm")


def choose_routes(
    fleet: Fleet, sessions: list[Session], weights: Snapshots, blocking: bool
) -> dict[Session, Route]:
    """An engine that has none has failed."""
    routes = {}
    for session in sessions:
        try:
            routes[session] = route_for(session, weights, fleet.options.routing, blocking)
        except EngineError as error:
            fleet.fail(session, error)
    return routes


def route_for(session: Session, weights: Snapshots, routing: Routing, blocking: bool) -> Route:
    """Raises EngineError if the transport cannot reach the engine. A broadcast needs every rank to be waiting."""
    _check_reach(session.workers, weights.ranks, routing)
    if routing.near and all(weights.is_mapped_by(worker) for worker in session.workers):
        return routing.near
    if routing.broadcast and blocking and _has_same_torch(session, weights.ranks[0]):
        return Route.BROADCAST
    return routing.far


def _check_reach(workers: list[WorkerLink], ranks: list[Rank], routing: Routing) -> None:
    if routing.only_near:
        near = all(any(map(worker.reads_memory_of, ranks)) for worker in workers)
        same_gpu = all(worker.machine.gpu == ranks[0].machine.gpu for worker in workers)
        if routing.near is Route.DEVICE and not (near and same_gpu):
            raise EngineError('it is not on the trainer\'s GPU, as transport="ipc" needs. Use "auto"')
        if not near:
            raise EngineError('it cannot map this process\'s memory, as transport="shm" needs. Use "auto"')
    if routing.broadcast == "nccl":
        taken = {None, *(rank.machine.gpu for rank in ranks)}
        if any(worker.machine.gpu in taken for worker in workers):
            raise EngineError(
                'NCCL needs each worker on a GPU other than the trainer\'s. Use transport="auto"'
            )


def _has_same_torch(session: Session, first_rank: Rank) -> bool:
    versions = first_rank.machine.torch, session.workers[0].machine.torch
    ours, theirs = map(release_of, versions)
    if ours != theirs:
        logger.warning(
            "The trainer has torch %s and %r has %s, so its weights are pulled and not broadcast. Upgrade torch "
            "where the %s runs.",
            *(versions[0], session.engine, versions[1], "trainer" if ours < theirs else "engine"),
        )
    return ours == theirs
