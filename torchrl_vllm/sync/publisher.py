"""Owns the snapshots, and delivers releases one after another on a thread."""

from __future__ import annotations

import collections
import concurrent.futures
import logging
import os
import threading
import time
import weakref
from concurrent.futures import Future
from typing import NamedTuple

from ..engines.base import Engine
from ..errors import SyncError
from ..net.threads import spawn
from ..wire.device_segment import DeviceSegment
from ..wire.layout import Layout
from ..wire.segment import Segment
from ..wire.snapshot import Snapshot, SnapshotPool
from . import agreement
from .delivery import Delivery, Release
from .fleet import Fleet
from .report import Options, SyncReport

logger = logging.getLogger("torchrl_vllm")


class _Job(NamedTuple):
    release: Release
    futures: list[Future[SyncReport]]
    connected: bool


class Publisher:
    """Three snapshots last: the published one, one on its way, and one that waits its turn.

    A fourth exists while it is filled and checked, since the one that waits may give way only to a good one.

    Attributes:
        current: The last release that passed inspection; the base for deltas and late joiners.
    """

    def __init__(self, fleet: Fleet, options: Options) -> None:
        self.current: Release | None = None
        self._fleet, self._options = fleet, options
        self.last_report: SyncReport | None = None
        self._version = 0
        kind = DeviceSegment if options.transport == "ipc" else Segment
        self._pools: dict[str, SnapshotPool] = collections.defaultdict(lambda: SnapshotPool(kind))
        self._running: _Job | None = None
        self._queued: _Job | None = None
        self._last: Future[SyncReport] | None = None
        self._lock = threading.Lock()
        _publishers.add(self)

    def skip_past(self, version: int) -> None:
        """Number later releases above ``version``."""
        self._version = max(self._version, version)

    def snapshot(self, part: str, layout: Layout) -> Snapshot:
        """An empty snapshot, in memory that no release uses any more if there is some."""
        with self._lock:
            releases = [self.current, *(job.release for job in (self._running, self._queued) if job)]
        needed = [s for r in releases if r for s in (r.weights, r.adapter) if s]
        try:
            return self._pools[part].take(layout, needed)
        except SyncError:
            if not any(releases[1:]):
                raise
        self.drain()  # Memory is short, and a delivery that ends frees some.
        return self.snapshot(part, layout)

    def submit(self, release: Release, connected: bool) -> Future[SyncReport]:
        """A release that still waits its turn is dropped, and its callers get the report of this one."""
        if self._queued is not None:
            release.inspect(None, self._fleet.must_equal)
        future: Future[SyncReport] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            job = _Job(release, [*(self._queued.futures if self._queued else ()), future], connected)
            self._last = future
            if self._running is None:
                self._running = job
                spawn(self._work, name="sync")
            else:
                self._queued = job
        return future

    def drain(self) -> None:
        """Wait for every release that was submitted. Each has deadlines of its own."""
        if self._last is not None:
            concurrent.futures.wait([self._last])

    def _work(self) -> None:
        job = self._running
        while job is not None:
            outcome: SyncReport | BaseException
            try:
                outcome = self.last_report = self._publish(job)
            except BaseException as error:
                outcome = error
            with self._lock:
                futures = job.futures
                job = self._running = self._queued
                self._queued = None
            for future in futures:
                if isinstance(outcome, BaseException):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _publish(self, job: _Job) -> SyncReport:
        fleet, release = self._fleet, job.release
        if not job.connected:
            fleet.connect()
            agreement.admit(fleet, fleet.sessions, release.terms)
        fleet.require(len(fleet.sessions), "could be reached")
        release.version = 1 + max(self._version, 0, *(session.label.version for session in fleet.sessions))
        delivery = Delivery(fleet, release, self.current, self._options)
        try:
            delivery.run(fleet.sessions)
        finally:
            # An engine that went silent may have committed: its number must never mean other weights.
            if delivery.ordered:
                self._version = release.version
        self.current, self._version = release, release.version
        for error in fleet.failed.values():
            logger.warning("Version %d did not reach %s", release.version, error)
        fleet.require(len(delivery.committed), f"took version {release.version}")
        seconds = time.monotonic() - release.started
        return SyncReport(
            release.version, seconds, delivery.stall_seconds, delivery.bytes_sent, dict(fleet.failed)
        )

    def catch_up(self, engine: Engine) -> bool:
        """Give one engine the current release. False if that needs a new release instead."""
        fleet, release = self._fleet, self.current
        fleet.connect([engine])
        sessions = [session for session in fleet.sessions if session.engine == engine]
        if sessions and release is not None:
            agreement.check(fleet, sessions, release.terms.manifest, release.terms.adapter)
            if engine not in fleet.failed:
                # Versions only rise, so an engine that another trainer took further needs a new one.
                if sessions[0].label.version > release.version or not agreement.suits(
                    sessions[0], release.terms
                ):
                    return False
                Delivery(fleet, release, release, self._options).run(sessions)
        if engine in fleet.failed:
            raise fleet.failed[engine]
        return True

    def close(self) -> None:
        self._fleet.close()
        self.drain()
        self.current = self._last = None
        self._pools.clear()


_publishers: weakref.WeakSet[Publisher] = weakref.WeakSet()


def _finish_pushes() -> None:
    for publisher in list(_publishers):
        publisher.drain()


# A program may end without close(). By the time of atexit, thread pools no longer take work.
threading._register_atexit(_finish_pushes)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_publishers.clear)
