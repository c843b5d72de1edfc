"""The parameter server with a store: one kind writes each version to it, and the other takes its versions from it."""

from __future__ import annotations

import abc
import contextlib
import threading
import time
from collections.abc import Mapping

import torch

from ..engines.base import Engine
from ..errors import NoRoomError, StoreError
from ..net import rpc
from ..net.frames import parse_dtype
from ..net.threads import spawn
from ..protocol.engine import coarsest
from ..protocol.parameter_server import AboutModel, Announce, OpenedVersion, OpenStore
from ..protocol.state import ServingState
from ..store.backlog import StoreBacklog
from ..store.reader import Rebuilt, StoreReader
from ..store.records import StoredModel
from ..store.writer import StoreWriter, Unstored
from ..wire.layout import Layout, Manifest, Spec
from ..wire.snapshot import Snapshot
from .options import Options
from .server import WeightServer
from .session import Session

_MOST_UNSTORED = 4
_POLL_SECONDS = 0.2  # Between two requests for the next number.
_LISTING_SECONDS = 3.0  # Numbers may leap, which only a listing shows.
_RETRY_SECONDS = 30.0  # For a version that could not be read, which may cost a model's bytes each time.


class _ServerWithStore(WeightServer):
    def __init__(self, options: Options, url: str, dtype: torch.dtype | None = None) -> None:
        super().__init__(options, dtype)
        self._store = StoreReader(url, options.timeout)

    def handlers(self) -> rpc.Handlers:
        return {**super().handlers(), OpenStore: lambda _, caller: caller.run(self.open_store)}

    @abc.abstractmethod
    def open_store(self) -> None: ...

    def _load(self, number: int, start: Rebuilt | None) -> tuple[Rebuilt, Snapshot]:
        """Into the server's own memory."""
        snapshots: list[Snapshot] = []

        def allocate(layout: Layout) -> torch.Tensor:
            snapshots[:] = [self._allocate(layout)]
            return snapshots[0].segment.data

        rebuilt = self._store.rebuild(number, start, allocate)
        with snapshots[0].writing():
            return rebuilt, snapshots[0]

    def _other_version(self, number: int | None) -> tuple[Manifest, Mapping[str, torch.Tensor]]:
        if number is None:
            number = self._store.newest()
        rebuilt = self._store.rebuild(number)
        return rebuilt.model.tensors, rebuilt.tensors()


class StoringServer(_ServerWithStore):
    def __init__(self, options: Options, url: str, dtype: torch.dtype | None, keep: int | None) -> None:
        super().__init__(options, url, dtype)
        self._keep, self._about, self._engines_config = keep, AboutModel(), ""
        self._writer: StoreWriter | None = None

    def open_store(self) -> None:
        self._writer = writer = StoreWriter(self._store, self._keep)
        self._backlog = StoreBacklog(writer, self._notices.append)
        if not writer.newest:
            return
        self.state = ServingState(writer.newest)
        try:
            rebuilt, snapshot = self._load(writer.newest, None)
            writer.go_on_from(snapshot)
        except StoreError as error:
            self._notices.append(f"The next version is stored whole, since the last cannot be read. {error}")
        else:
            self._about = rebuilt.model.about
            super()._publish(writer.newest, rebuilt.model.tensors, snapshot)

    def announce(self, request: Announce) -> None:
        self._backlog.wait(_MOST_UNSTORED - 1)
        super().announce(request)

    def _engines(self) -> list[Engine]:
        return [*self._subscribers.fleet.engines, *self._pullers]

    def _dtype_for(self, spec: Spec, taker: Session | None) -> torch.dtype:
        """The engines' own, if they all have the same."""
        if self._dtype or not taker or not taker.agreed or len({e.info.dtype for e in self._engines()}) > 1:
            return super()._dtype_for(spec, taker)
        dtype = taker.agreed.dtypes.get(spec.name, parse_dtype(taker.model.dtype))
        return dtype if spec.dtype.is_floating_point and dtype.itemsize > 1 else spec.dtype

    def _engine_that_takes(self, manifest: Manifest) -> Session | None:
        if taker := super()._engine_that_takes(manifest):
            self._engines_config = taker.model.config
        return taker

    def _needed(self) -> list[int]:
        return super()._needed() + self._backlog.in_use()

    def _allocate(self, layout: Layout) -> Snapshot:
        try:
            return super()._allocate(layout)
        except NoRoomError:
            self._backlog.wait()  # That frees some memory.
        return super()._allocate(layout)

    def _publish(self, number: int, manifest: Manifest, snapshot: Snapshot) -> None:
        """Tensors that come without a model keep what is known of theirs."""
        told = self._announced.about
        is_the_same = self._latest is not None and self._latest.contract.manifest == manifest
        about = self._about if is_the_same and not told.config else told
        precisions = [told.precision, *(engine.info.precision for engine in self._engines())]
        config = about.config or self._engines_config
        name = about.name or next((engine.info.tokenizer for engine in self._engines()), "")
        self._about = AboutModel(name, config, about.generation_config, coarsest(precisions))
        self._backlog.add(Unstored(number, StoredModel(manifest, self._about), snapshot))
        super()._publish(number, manifest, snapshot)

    def deliver_latest(self, engine: Engine, subscribe: bool) -> int:
        """An engine may have got a version that its last writer had no time to store. The next is above that."""
        if subscribe and self._latest is not None and (ahead := engine.version) > self._latest.number:
            with self._subscribers.idle() as fleet, fleet.taking_on(engine):
                self._subscribers.catch_up(engine, None)
            return ahead
        return super().deliver_latest(engine, subscribe)

    def _other_version(self, number: int | None) -> tuple[Manifest, Mapping[str, torch.Tensor]]:
        if self._writer and (number or 0) > self._writer.newest:
            self._backlog.wait()
        return super()._other_version(number)

    def flush(self) -> None:
        super().flush()
        self._backlog.wait()

    def close(self) -> None:
        """If the trainer has died, what it published gets as long as this process does."""
        if self._writer is not None:
            self._writer.claim.fall_silent()
            if not self._backlog.is_failing:
                with contextlib.suppress(StoreError):
                    self._backlog.wait()
            self._writer.claim.release()


class FollowingServer(_ServerWithStore):
    def __init__(self, options: Options, url: str) -> None:
        super().__init__(options, url)
        self._held: Rebuilt | None = None
        self._catching_up = threading.Lock()
        self._failed, self._failed_at, self._said = 0, 0.0, ""

    def open_store(self) -> None:
        """A store that cannot be reached is an error. One whose newest version is damaged still has others."""
        if not self._store.newest():
            self._notices.append(f"There is no version at {self._store.url} yet. Waiting for the first.")
        self._try_to_catch_up()
        spawn(self._follow, name="follower")

    def announce(self, request: Announce) -> None:
        raise StoreError(
            f"This server only follows {self._store.url}. Publish to the one that has it as store=."
        )

    def _catch_up(self) -> None:
        """Straight to the newest version."""
        with self._catching_up:
            newest = self._store.newest()
            if newest <= self._number:
                return
            try:
                self._held, snapshot = self._load(newest, self._held)
            except StoreError:  # Retention may have overtaken it, and then there is a newer one.
                self._failed, self._failed_at = newest, time.monotonic()
                if (newest := self._store.newest()) == self._failed:
                    raise
                self._held, snapshot = self._load(newest, self._held)
            self._publish(newest, self._held.model.tensors, snapshot)

    @property
    def _number(self) -> int:
        return self._held.name.version if self._held else 0

    def _try_to_catch_up(self, if_next_is_there: bool = False) -> None:
        try:
            if if_next_is_there and not self._store.has(self._number + 1):
                return
            is_recent = self._failed > self._number and time.monotonic() < self._failed_at + _RETRY_SECONDS
            if not is_recent or self._store.newest() != self._failed:
                self._catch_up()
                self._said = ""
        except Exception as error:
            if self._said != (said := f"The engines stay at version {self._number}. {error}"):
                self._notices.append(said)
                self._said = said

    def _follow(self) -> None:
        while True:
            listing_is_due = time.monotonic() + _LISTING_SECONDS
            while time.monotonic() < listing_is_due:
                time.sleep(_POLL_SECONDS)
                self._try_to_catch_up(if_next_is_there=True)
            self._try_to_catch_up()
            self._serve_the_lost()

    def _serve_the_lost(self) -> None:
        """An engine that has started again need not wait for the next version."""
        fleet = self._subscribers.fleet
        for engine in list(fleet.engines):
            if not any(session.error is None for session in fleet.sessions_of(engine)):
                with contextlib.suppress(Exception):  # The next version's delivery says why.
                    super().deliver_latest(engine, subscribe=True)

    def deliver_latest(self, engine: Engine, subscribe: bool) -> int:
        self._catch_up()
        return super().deliver_latest(engine, subscribe)

    def open_version(self, number: int | None) -> OpenedVersion:
        if number is None:
            self._catch_up()
        else:
            self._try_to_catch_up()
        return super().open_version(number)
