"""Fills a shadow from relays and owners, side by side. A source that fails costs only the chunk it was sending."""

from __future__ import annotations

import collections
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ..errors import NoRoomError, SyncError, TransportError
from ..net.threads import background
from ..protocol.workers import Stage, Staged
from ..wire.compiled import loading_kernels
from ..wire.messages import ChunkRequest
from ..wire.shadow import Shadow
from ..wire.transports import open_transport
from ..wire.transports.base import Fetcher, Transport

_SILENCE_SECONDS = 1.5  # A live source says something several times a second.
_GONE_SECONDS = 4.0  # For peers to finish what they have on its way, once an owner has died.
_MOST_CORES, _FEW_CHUNKS = 8, 16
_MOST_OWNERS = 64  # That are read from at the same time.


class Fetch:
    """One :class:`Stage` request.

    Args:
        order: The request.
        shadow: What to fill.
        timeout: Seconds for which an owner may be silent.
        tick: Called at each sign of life.
    """

    def __init__(self, order: Stage, shadow: Shadow, timeout: float, tick: Callable[[], None]) -> None:

        def note_life() -> None:
            shadow.tick()
            tick()

        self._order, self._shadow, self._timeout, self._tick = order, shadow, timeout, note_life
        self._fetcher = Fetcher(shadow.partition, min(_SILENCE_SECONDS, timeout / 2), note_life)
        self._open: set[Transport] = set()
        self._aborted = threading.Event()
        self._silent: set[str] = set()
        self._received: list[tuple[str, int]] = []
        self._owner_slots = threading.Semaphore(_MOST_OWNERS)

    def run(self) -> Staged:
        order, shadow, complete = self._order, self._shadow, False
        chunks = order.chunks.tolist()
        shadow.begin(order.id, order.base, chunks)
        try:
            by_owner, lanes, connections = self._by_owner(self._missing(chunks)), [], order.connections
            if order.base and shadow.came_as_deltas:  # They need little of the link, and a core at each end.
                connections = max(
                    1, min(len(os.sched_getaffinity(0)), _MOST_CORES, len(chunks) // _FEW_CHUNKS)
                )
            for read in order.reads:
                owners = by_owner.keys() & read.owners
                if read.relays:
                    own = [chunk for chunk in chunks if shadow.partition.owner_of[chunk] in owners]
                    groups, count = [own], connections
                else:
                    groups = [by_owner[owner] for owner in owners]
                    count = -(-connections // max(1, len(owners)))
                lanes += [
                    (group[i::count], read.relays) for group in groups for i in range(min(count, len(group)))
                ]
            self._all([background(self._lane, *lane) for lane in lanes])
            if complete := not self._missing(chunks):
                return self._staged()
            raise TransportError("the plan leaves out chunks that this host needs")
        finally:
            shadow.end(complete)

    def _staged(self) -> Staged:
        owners = {address for addresses in self._order.owners for address in addresses}
        direct = sum(size for address, size in self._received if address in owners)
        relayed = sum(size for _, size in self._received) - direct
        return Staged(self._shadow.segment.address, direct, relayed, sorted(self._silent - owners))

    def abort(self) -> None:
        self._aborted.set()
        for transport in list(self._open):
            transport.abort()

    def _all(self, lanes: list[Future[None]]) -> None:
        """None of them writes to the shadow any more when this returns."""
        done, _ = concurrent.futures.wait(lanes, return_when=concurrent.futures.FIRST_EXCEPTION)
        if error := next(filter(None, (lane.exception() for lane in done)), None):
            self.abort()
            concurrent.futures.wait(lanes)
            raise error

    def _missing(self, chunks: list[int]) -> list[int]:
        return [chunk for chunk in chunks if not self._shadow.holds(chunk, self._order.id)]

    def _by_owner(self, chunks: list[int]) -> dict[int, list[int]]:
        groups = collections.defaultdict(list)
        for chunk in chunks:
            groups[self._shadow.partition.owner_of[chunk]].append(chunk)
        return groups

    def _lane(self, chunks: list[int], relays: list[str]) -> None:
        for relay in relays:
            if relay not in self._silent:
                self._pull(relay, chunks, wait=True)
        groups = self._by_owner(self._missing(chunks))
        if len(groups) == 1:
            return self._from_owner(*groups.popitem())
        self._all([background(self._from_owner, *group) for group in groups.items()])

    def _from_owner(self, owner: int, chunks: list[int]) -> None:
        with self._owner_slots:
            progressed = time.monotonic()
            while True:
                errors = [self._pull(address, chunks, wait=True) for address in self._order.owners[owner]]
                for peer in self._order.peers:  # Only what they have: they may be waiting for us.
                    if peer not in self._silent:
                        self._pull(peer, chunks, wait=False)
                if not (left := self._missing(chunks)):
                    return
                if len(left) < len(chunks):
                    chunks, progressed = left, time.monotonic()
                    continue
                error = errors[-1] if errors else None
                patience = self._timeout if isinstance(error, TimeoutError) else _GONE_SECONDS
                if time.monotonic() - progressed > min(patience, self._timeout) or self._aborted.wait(0.1):
                    where = "".join(
                        f" at {a.rpartition('@')[2]}" for a in self._order.owners[owner] if "@" in a
                    )
                    reason = "the transfer was aborted" if self._aborted.is_set() else error
                    raise TransportError(
                        f"it got too little from rank {owner} of the trainer{where} "
                        f"({reason or 'it no longer has these weights'}), and no other host has the rest"
                    )
                self._tick()

    def _pull(self, address: str, chunks: list[int], wait: bool) -> Exception | None:
        """Take what this source can give of the chunks that are missing. Returns why it stopped, if it failed."""
        order, shadow = self._order, self._shadow
        missing = self._missing(chunks)
        patched = [chunk for chunk in missing if shadow.holds(chunk, order.base)]
        whole = [chunk for chunk in missing if not shadow.holds(chunk, order.base)]
        try:
            for base, group in ((order.base, patched), (None, whole)):
                if group:
                    self._take(address, ChunkRequest(order.id, base, group, wait))
        except NoRoomError:
            raise
        except (OSError, SyncError) as error:
            if isinstance(error, OSError):
                self._silent.add(address)
            return error
        return None

    def _take(self, address: str, request: ChunkRequest) -> None:
        self._open.add(transport := open_transport(address, self._fetcher))
        try:
            if self._aborted.is_set():
                raise TransportError("the transfer was aborted")
            for header, patch in transport.fetch(request, self._shadow.place):
                self._received.append((address, header.size))
                for _ in loading_kernels() if header.changes else ():
                    self._tick()
                self._shadow.accept(header, patch)
        finally:
            self._open.discard(transport)
