"""ParameterServer: the trainer publishes a version and goes on; engines get it from the server, or from its store."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

from .engines.attached import address_of, as_engine, as_engines
from .engines.backend import LastSync
from .engines.base import Engine
from .engines.hosted import HostedBackend
from .errors import StoreError, SyncError, check_choice
from .net.channel import LOOPBACK
from .net.messages import Request, T
from .net.process import Child
from .net.ray import RayChild, node_address, start_ray
from .net.rpc import Client
from .net.threads import spawn
from .protocol.engine import EngineInfo, InFlight, coarsest
from .protocol.parameter_server import (
    CloseVersion,
    DeliverLatest,
    Flush,
    OpenStore,
    OpenVersion,
    ReadTensor,
    TakeNotices,
)
from .protocol.state import PARAMETER_SERVER_ACTOR
from .store.objects import location
from .sync.options import MAX_CONTEXT_AGE, Options, resolve
from .sync.server import WeightServer
from .sync.store_servers import FollowingServer, StoringServer
from .trainer.about import announcement
from .updater import vLLMRemoteWeightUpdater

logger = logging.getLogger("torchrl_vllm")

_STARTUP_SECONDS = 300.0
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Place = str | os.PathLike[str]


def _launch(host: str | None, make: Callable[[], WeightServer]) -> Child:
    return Child("torchrl_vllm.sync.server:run_server", {"host": host or node_address(), "make": make})


def _kind_of_server(
    options: Options,
    store: Place | None,
    follow: Place | None,
    dtype: torch.dtype | str | None,
    keep: int | None,
) -> Callable[[], WeightServer]:
    if follow is not None and (store is not None or dtype is not None):
        raise ValueError(
            "A server with follow= serves that store's versions as they are: it takes no store or dtype."
        )
    if keep is not None and (store is None or type(keep) is not int or keep < 1):
        raise ValueError(f"keep_versions needs store=, and is a number of at least 1, not {keep!r}.")
    rounded = None
    if dtype is not None:
        check_choice("dtype", name := str(dtype).removeprefix("torch."), tuple(_DTYPES))
        rounded = _DTYPES[name]
    if follow is not None:
        return functools.partial(FollowingServer, options, location(follow))
    if store is not None:
        return functools.partial(StoringServer, options, location(store), rounded, keep)
    return functools.partial(WeightServer, options, rounded)


class _AsEngine(Engine):
    """To the trainer, the server is an engine with one worker, which generates nothing."""

    def __repr__(self) -> str:
        return self.name


class _ServersUpdater(vLLMRemoteWeightUpdater):
    def publish(self, weights: object, above: int) -> int:
        self._publisher.skip_past(above)
        return self.push_weights(weights).version


class ParameterServer:
    """Holds the latest weights in a process of its own, so that publishing never waits for an engine.

    Subscribed engines receive each version, and pass it on; one that is slow skips to the latest. Others pull
    when they choose. Weights never enter Ray's object store. A pickled server can pull and subscribe from
    anywhere, a collector's worker for instance.

    Args:
        engines: Engines to subscribe.
        store: A folder, or an fsspec URL such as ``s3://bucket/run``, to which each version is written too.
            A server that finds versions there goes on from the newest.
        follow: Such a store, from which this server takes its versions. It needs no connection to the trainer.
        dtype: What wider weights are rounded to. By default, the engines' dtype if there is a store.
        keep_versions: Remove from the store all that the last so many versions do not need. By default all stay.
        namespace: Run as a Ray actor in this namespace, where ``WorkerExtension`` finds it by name.
        host: The address to listen on, when not under Ray.
        transport: From the server to the engines: ``"auto"``, ``"shm"`` or ``"tcp"``.
        in_flight: As for the updater.
        cache: Likewise.
        max_context_age: Likewise.
        timeout: Seconds without progress after which an engine, the server or a request to the store is given up.

    Attributes:
        address: Where it listens, with its token.

    Example:
        >>> with ParameterServer([engine]) as server:
        ...     server.publish(model)
        1
    """

    def __init__(
        self,
        engines: Any = (),
        *,
        store: Place | None = None,
        follow: Place | None = None,
        dtype: torch.dtype | str | None = None,
        keep_versions: int | None = None,
        namespace: str | None = None,
        host: str = LOOPBACK,
        transport: str = "auto",
        in_flight: InFlight = "wait",
        cache: str = "drop",
        max_context_age: int = MAX_CONTEXT_AGE,
        timeout: float = 120.0,
    ) -> None:
        check_choice("transport", transport, ("auto", "shm", "tcp"))
        options = Options(
            routing=resolve(transport, "host"),
            in_flight=in_flight,
            cache=cache,
            max_context_age=max_context_age,
            min_engines=0,
            timeout=timeout,
        )
        make, engines = _kind_of_server(options, store, follow, dtype, keep_versions), as_engines(engines)
        with contextlib.ExitStack() as stack:
            child: Child | RayChild
            if namespace is None:
                child = _launch(host, make)
            else:
                start_ray()
                launch = functools.partial(_launch, None, make)
                child = RayChild(launch, name=PARAMETER_SERVER_ACTOR, namespace=namespace, num_cpus=0)
            stack.callback(child.close)
            has_store = store is not None or follow is not None
            self.__setstate__((child.ready(_STARTUP_SECONDS), timeout, has_store or dtype is not None))
            if has_store:
                self._ask(OpenStore())
            for engine in engines:
                self.subscribe(engine)
            _log_notices(self._client)
            if follow is not None:  # Its program may never call it again.
                ending = threading.Event()
                stack.callback(spawn(_watch, self._client, ending, name="notices").join)
                stack.callback(ending.set)
            started = stack.pop_all()
        # A program may end without close().
        self._end: Callable[[], object] = weakref.finalize(
            self, _end, self._client, timeout, started, store is not None, os.getpid()
        )

    def __getstate__(self) -> tuple[str, float, bool]:
        return self.address, self._timeout, self._announces

    def __setstate__(self, state: tuple[str, float, bool]) -> None:
        self.address, self._timeout, self._announces = state
        self._client = Client(self.address)
        self._handle = _AsEngine(HostedBackend(*state[:2]), "the parameter server", EngineInfo())
        self._updater: _ServersUpdater | None = None
        self._floor, self._precision = 0, ""
        self._end = lambda: None

    @property
    def version(self) -> int:
        """The latest version that it has; 0 before the first."""
        return self._handle.version

    def publish(self, weights: Any) -> int:
        """Hand over anything that ``push_weights`` takes, with LoRA merged. Returns its version.

        With a sharded model every rank calls this, on its own copy of the server's handle. A subscriber that
        misses a version is named in a warning, by the next ``publish`` or by ``close``. Only weights with
        new names or shapes, such as the first, wait until an engine has accepted those. For a store it waits
        only while four versions are still to be written.

        Raises:
            WeightsError: They are not finite, or none of the server's engines would take them.
            StoreError: Those four cannot be written. The server goes on trying, and has not taken these weights.
        """
        if self._updater is None:
            self._updater = _ServersUpdater(self._handle, lora="merge", timeout=self._timeout)
        try:
            if self._announces:
                # A later rank need not reach the server, and the first learns of its death below.
                with contextlib.suppress(ConnectionError):
                    self._client.ask(announcement(weights, self._precision), self._timeout)
            return self._updater.publish(weights, above=self._floor)
        finally:
            _log_notices(self._client)

    def weights(self, version: int | None = None) -> dict[str, torch.Tensor]:
        """The tensors of any version that is kept, by default the latest, under their names in a checkpoint.

        As there, a tied head is left out.

        Raises:
            StoreError: The store has no such version, or an object that it needs is damaged or missing.
        """
        opened = self._ask(OpenVersion(None if version is None else operator.index(version)))
        try:
            return {s.name: self._ask(ReadTensor(opened.reader, s.name)) for s in opened.manifest.specs}
        finally:
            self._ask(CloseVersion(opened.reader))

    def subscribe(self, engine: Any) -> int:
        """Give an engine the latest version now, and every later one as it comes. Returns that version."""
        return self._deliver_latest(as_engine(engine), subscribe=True)

    def pull(self, engine: Any) -> int:
        """Give an engine the latest version, unless it has it already. Returns that version."""
        return self._deliver_latest(as_engine(engine), subscribe=False)

    def _deliver_latest(self, engine: Engine, subscribe: bool) -> int:
        self._floor = max(self._floor, engine.version)  # An engine's versions only rise.
        version = self._ask(DeliverLatest(address_of(engine), subscribe))
        LastSync.note()
        return version

    def _ask(self, request: Request[T]) -> T:
        try:
            return self._client.ask(request, self._timeout)
        except ConnectionError as error:
            raise SyncError(f"The parameter server is gone: {error}") from None

    def close(self) -> None:
        """End the server if this handle started it, once subscribers have the latest version and the store has all.

        Raises:
            StoreError: It names the versions that could not be stored. The server has ended all the same.
        """
        if self._updater is not None:
            self._updater.close()
        self._handle.close()
        try:
            self._end()
        finally:
            self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Archive(ParameterServer):
    """Stores the versions that an updater gives these engines, under the same numbers."""

    def __init__(self, engines: list[Engine], store: str, keep_versions: int | None, timeout: float) -> None:
        dtypes = {engine.info.dtype for engine in engines}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        super().__init__(store=store, dtype=dtype, keep_versions=keep_versions, timeout=timeout)
        self._precision = coarsest(engine.info.precision for engine in engines)

    def wait_for_room(self) -> None:
        """So that the other ranks need not wait within a sync, which has a deadline."""
        self._ask(announcement(None, self._precision))

    def publish_as(self, version: int, weights: object) -> None:
        self._floor = version - 1
        if (stored := self.publish(weights)) != version:
            raise SyncError(f"The store has taken the engines' version {version} for its version {stored}.")


def _log_notices(client: Client) -> None:
    with contextlib.suppress(ConnectionError):  # Calls that need the server say that it is gone.
        for notice in client.ask(TakeNotices(), 1):
            logger.warning("%s", notice)


def _watch(client: Client, ending: threading.Event) -> None:
    while not ending.wait(0.5):
        _log_notices(client)


def _end(client: Client, timeout: float, stack: contextlib.ExitStack, has_store: bool, process: int) -> None:
    if os.getpid() != process:
        return
    with stack:
        _log_notices(client)
        try:
            client.ask(Flush(), timeout)
        except ConnectionError as error:
            if has_store:
                raise StoreError(
                    f"The parameter server is gone, and its last versions may not be stored: {error}"
                ) from None
        finally:
            _log_notices(client)
