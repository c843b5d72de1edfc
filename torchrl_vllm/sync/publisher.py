"""Numbers versions, and delivers them one after another on a thread."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from ..engines.base import Engine
from ..net.threads import background, spawn
from . import agreement
from .delivery import Delivery
from .fleet import Fleet
from .options import Options
from .report import SyncReport, summary
from .rounding import RoundingWatch
from .versions import Version

logger = logging.getLogger("torchrl_vllm")


class _Submitted(NamedTuple):
    version: Version
    futures: list[Future[SyncReport]]
    connected: bool
    blocking: bool


class Publisher:
    """Three versions last: the published one, one on its way, and one that waits its turn.

    A fourth exists while it is filled and checked, since the one that waits may give way only to a good one.

    Attributes:
        current: The last version that was sealed; the base for deltas and late joiners.
    """

    def __init__(self, fleet: Fleet, options: Options) -> None:
        self.current: Version | None = None
        self._fleet, self._options = fleet, options
        self.last_report: SyncReport | None = None
        self._number, self._rounding = 0, RoundingWatch()
        self._running: _Submitted | None = None
        self._queued: _Submitted | None = None
        self._last: Future[SyncReport] | None = None
        self._lock = threading.Lock()

    def skip_past(self, version: int) -> None:
        """Number later versions above ``version``."""
        self._number = max(self._number, version)

    def in_use(self) -> list[int]:
        """The snapshots that ranks must keep."""
        with self._lock:
            versions = [self.current, *(job.version for job in (self._running, self._queued) if job)]
        return [number for version in versions if version for number in version.ids]

    def submit(self, version: Version, connected: bool, blocking: bool) -> Future[SyncReport]:
        """A version that still waits its turn is dropped, and its callers get the report of this one."""
        if self._queued is not None:
            version.seal(None, self._fleet.must_equal)
        future: Future[SyncReport] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            job = _Submitted(
                version, [*(self._queued.futures if self._queued else ()), future], connected, blocking
            )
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

    def _publish(self, job: _Submitted) -> SyncReport:
        fleet, version = self._fleet, job.version
        if not job.connected:
            fleet.connect()
            agreement.admit(fleet, fleet.sessions, version.contract)
        fleet.require(len(fleet.sessions), "could be reached")
        version.number = 1 + max(self._number, 0, *(session.state.version for session in fleet.sessions))
        delivery = Delivery(fleet, version, self.current)
        counting = background(version.changed_share, self.current)
        try:
            delivery.run(fleet.sessions, job.blocking)
            share = None if counting.exception() else counting.result()  # A rank may be lost by now.
        finally:
            # An engine that went silent may have committed: its number must never mean other weights.
            if delivery.ordered:
                self._number = version.number
        self.current, self._number = version, version.number
        for error in fleet.failed.values():
            logger.warning("Version %d did not reach %s", version.number, error)
        fleet.require(len(delivery.committed), f"took version {version.number}")
        report = SyncReport(
            version=version.number,
            seconds=time.monotonic() - version.started,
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

    def catch_up(self, engine: Engine) -> bool:
        """Give one engine the current version. False if that needs a new version instead."""
        fleet, version = self._fleet, self.current
        fleet.connect([engine])
        sessions = [session for session in fleet.sessions if session.engine == engine]
        if sessions and version is not None:
            agreement.check(fleet, sessions, version.contract.manifest, version.contract.adapter)
            if engine not in fleet.failed:
                # Versions only rise, so an engine that another trainer took further needs a new one.
                if sessions[0].state.version > version.number or not agreement.suits(
                    sessions[0], version.contract
                ):
                    return False
                Delivery(fleet, version, version).run(sessions)
        if engine in fleet.failed:
            raise fleet.failed[engine]
        return True

    def close(self) -> None:
        self._fleet.close()
        self.drain()
        self.current = self._last = None
