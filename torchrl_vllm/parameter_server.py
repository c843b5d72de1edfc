"""ParameterServer: the trainer publishes a version and goes on; engines get it from the server."""

from __future__ import annotations

import contextlib
import functools
import logging
from typing import Any, Self

from .engines.attached import address_of, as_engine, as_engines
from .engines.base import Engine
from .engines.hosted import HostedBackend
from .errors import SyncError, check_choice
from .net.channel import LOOPBACK
from .net.process import Child
from .net.ray import RayChild, node_address, start_ray
from .net.rpc import Client
from .protocol.engine import EngineInfo, InFlight
from .protocol.parameter_server import DeliverLatest, TakeNotices
from .protocol.state import PARAMETER_SERVER_ACTOR
from .sync.options import MAX_CONTEXT_AGE, Options, resolve
from .updater import vLLMRemoteWeightUpdater

logger = logging.getLogger("torchrl_vllm")

_STARTUP_SECONDS = 300.0


def _launch(host: str | None, options: Options) -> Child:
    return Child("torchrl_vllm.sync.server:run_server", {"host": host or node_address(), "options": options})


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
        namespace: Run as a Ray actor in this namespace, where ``WorkerExtension`` finds it by name.
        host: The address to listen on, when not under Ray.
        transport: From the server to the engines: ``"auto"``, ``"shm"`` or ``"tcp"``.
        in_flight: As for the updater.
        cache: Likewise.
        max_context_age: Likewise.
        timeout: Seconds without progress after which an engine or the server is given up.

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
        with contextlib.ExitStack() as stack:
            child: Child | RayChild
            if namespace is None:
                child = _launch(host, options)
            else:
                start_ray()
                launch = functools.partial(_launch, None, options)
                child = RayChild(launch, name=PARAMETER_SERVER_ACTOR, namespace=namespace, num_cpus=0)
            stack.callback(child.close)
            address = child.ready(_STARTUP_SECONDS)
            self.__setstate__((address, timeout))
            for engine in as_engines(engines):
                self.subscribe(engine)
            stack.callback(self._log_notices, finish=True)
            self._stack = stack.pop_all()

    def __getstate__(self) -> tuple[str, float]:
        return self.address, self._timeout

    def __setstate__(self, state: tuple[str, float]) -> None:
        self.address, self._timeout = state
        self._client = Client(self.address)
        self._handle = _AsEngine(HostedBackend(*state), "the parameter server", EngineInfo())
        self._updater: _ServersUpdater | None = None
        self._floor = 0
        self._stack = contextlib.ExitStack()

    @property
    def version(self) -> int:
        """The latest version published; 0 before the first."""
        return self._handle.version

    def publish(self, weights: Any) -> int:
        """Hand over anything that ``push_weights`` takes, with LoRA merged. Returns its version.

        With a sharded model every rank calls this, on its own copy of the server's handle. A subscriber that
        misses a version is named in a warning, by the next ``publish`` or by ``close``. Only weights with
        new names or shapes, such as the first, wait until an engine has accepted those.

        Raises:
            WeightsError: They are not finite, or none of the server's engines would take them.
        """
        if self._updater is None:
            self._updater = _ServersUpdater(self._handle, lora="merge", timeout=self._timeout)
        try:
            return self._updater.publish(weights, above=self._floor)
        finally:
            self._log_notices(finish=False)

    def _log_notices(self, finish: bool) -> None:
        with contextlib.suppress(ConnectionError):  # Calls that need the server say that it is gone.
            for notice in self._client.ask(TakeNotices(finish), self._timeout if finish else 1):
                logger.warning("%s", notice)

    def subscribe(self, engine: Any) -> int:
        """Give an engine the latest version now, and every later one as it comes. Returns that version."""
        return self._deliver_latest(as_engine(engine), subscribe=True)

    def pull(self, engine: Any) -> int:
        """Give an engine the latest version, unless it has it already. Returns that version."""
        return self._deliver_latest(as_engine(engine), subscribe=False)

    def _deliver_latest(self, engine: Engine, subscribe: bool) -> int:
        self._floor = max(self._floor, engine.version)  # An engine's versions only rise.
        try:
            return self._client.ask(DeliverLatest(address_of(engine), subscribe), self._timeout)
        except ConnectionError as error:
            raise SyncError(f"The parameter server is gone: {error}") from None

    def close(self) -> None:
        """End the server if this handle started it, once subscribers have the latest version."""
        if self._updater is not None:
            self._updater.close()
        self._handle.close()
        self._stack.close()
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
