"""Numbers versions, and delivers them one after another on a thread: for an updater, and for the parameter server."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from ..engines.base import Engine
from ..errors import EngineError
from ..net.threads import spawn
from . import agreement
from .delivery import Delivery
from .fleet import Fleet
from .report import RoundingWatch, SyncReport, summary
from .versions import Version

logger = logging.getLogger("torchrl_vllm")


class _Submitted(NamedTuple):
    version: Version
    futures: list[Future[SyncReport]]
    blocking: bool


class Publisher:
    """Three versions last: the published one, one on its way, and one that waits its turn.

    A fourth exists while it is filled and checked, since the one that waits may give way only to a good one.

    Attributes:
        current: The last version that was sealed; the base for deltas and late joiners.
        fleet: Change it only while the publisher is :meth:`idle`.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.current: Version | None = None
        self.last_report: SyncReport | None = None
        self._number, self._rounding = 0, RoundingWatch()
        self._running: _Submitted | None = None
        self._queued: _Submitted | None = None
        self._last: Future[SyncReport] | None = None
        self._lock, self._using_fleet = threading.Lock(), threading.RLock()

    def skip_past(self, version: int) -> None:
        """Number later versions above ``version``."""
        self._number = max(self._number, version)

    def in_use(self) -> list[int]:
        """The snapshots that ranks must keep."""
        with self._lock:
            versions = [self.current, *(job.version for job in (self._running, self._queued) if job)]
        return [number for version in versions if version for number in version.ids]

    def deliver(self, version: Version, blocking: bool = False) -> Future[SyncReport]:
        """A version that still waits its turn is dropped, and its callers get the report of this one.

        With ``blocking``, every rank waits for it, and the engines have agreed a moment ago.
        """
        if self._queued is not None:
            version.seal(None, self.fleet.must_equal)
        future: Future[SyncReport] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            job = _Submitted(version, [*(self._queued.futures if self._queued else ()), future], blocking)
            self._last = future
            if self._running is None:
                self._running = job
                spawn(self._work, name="sync")
            else:
                self._queued = job
        return future

    def drain(self) -> None:
        """Wait for every version that was submitted. Each has deadlines of its own."""
        if self._last is not None:
            concurrent.futures.wait([self._last])

    @contextlib.contextmanager
    def idle(self) -> Iterator[Fleet]:
        """Every version that was submitted has been delivered, and none begins within the block."""
        self.drain()
        with self._using_fleet:
            yield self.fleet

    def _work(self) -> None:
        job = self._running
        while job is not None:
            outcome: SyncReport | BaseException
            try:
                with self._using_fleet:
                    outcome = self.last_report = self._publish(job.version, job.blocking)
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

    def _publish(self, version: Version, blocking: bool) -> SyncReport:
        fleet, previous = self.fleet, self.current
        if not blocking:
            fleet.connect()
            for session in agreement.admit(fleet, fleet.sessions, version):
                why = "it needs the weights in another form, which a blocking push gives"
                if 0 < version.number < session.state.version:
                    why = f"it is at version {session.state.version}, past the server's"
                fleet.fail(session, EngineError(why))
        fleet.require(len(fleet.sessions), "could be reached")
        version.number = version.number or 1 + max(
            self._number, 0, *(s.state.version for s in fleet.sessions)
        )
        delivery = Delivery(fleet, version, previous)
        try:
            delivery.run(fleet.sessions, blocking)
        finally:
            # An engine that went silent may have committed: its number must never mean other weights.
            if delivery.ordered:
                self._number = version.number
        seconds, share = time.monotonic() - version.started, delivery.changed_share
        self.current, self._number = version, version.number
        for error in fleet.failed.values():
            logger.warning("Version %d did not reach %s", version.number, error)
        fleet.require(len(delivery.committed), f"took version {version.number}")
        report = SyncReport(
            version=version.number,
            seconds=seconds,
            stall_seconds=delivery.stall_seconds,
            bytes_sent=delivery.bytes_sent,
            failed=dict(fleet.failed),
            bytes_relayed=delivery.bytes_relayed,
            phases=dict(version.phases),
            changed_share=share,
        )
        if share is not None and delivery.changed:
            self._rounding.note(version.contract.layout, delivery.changed, share)
        logger.info("%s", summary(report))
        return report

    def catch_up(self, engine: Engine, version: Version | None) -> bool:
        """While idle: give one of the fleet's engines a version that is sealed. False if it needs a new one instead."""
        fleet = self.fleet
        fleet.connect([engine])
        if version is not None:
            if agreement.admit(fleet, fleet.sessions_of(engine), version):
                return False
            Delivery(fleet, version, version).run(fleet.sessions_of(engine))
        if engine in fleet.failed:
            raise fleet.failed[engine]
        return True

    def close(self) -> None:
        self.fleet.close()
        self.drain()
        self.current = self._last = None
