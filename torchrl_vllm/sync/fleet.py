"""The engines of one updater."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator

from ..engines.base import Engine
from ..errors import EngineError, SyncError, WeightsError
from ..net.channel import Channel, local_address_toward
from ..net.messages import T
from ..net.threads import at_once, background
from ..protocol import VERSION, release_of
from ..protocol.engine import Connect
from ..protocol.workers import WorkerHello
from ..wire.segment import Segment, host_id
from ..wire.transports.collective import Rendezvous
from .options import Options
from .peers import Listeners, Peer
from .session import Session

TESTED_VLLM = ((0, 32), (0, 36))
_PROBE_SECONDS = 3.0


class Fleet:
    """An engine either has a live session, or an entry in ``failed`` until the next attempt to connect."""

    def __init__(self, engines: Iterable[Engine], options: Options, listeners: Listeners) -> None:
        self.engines, self.listeners = list(engines), listeners
        self.group: tuple[list[Peer], Rendezvous] | None = None  # The last collective's.
        self.failed: dict[Engine, Exception] = {}
        self.options = options
        self._name = f"updater {secrets.token_hex(3)} of process {os.getpid()} on {socket.gethostname()}"
        self._sessions: dict[Engine, Session] = {}
        listeners.handlers[WorkerHello] = self._serve
        self._probe: Segment | None = None  # A worker that can map this shares our memory.

    @property
    def sessions(self) -> list[Session]:
        return [self._sessions[e] for e in self.engines if e in self._sessions and e not in self.failed]

    @property
    def must_equal(self) -> set[tuple[str, str]]:
        """Tensors that the trainer holds apart and some engine ties."""
        return {pair for session in self.sessions if (agreed := session.agreed) for pair in agreed.must_equal}

    def sessions_of(self, engine: Engine) -> list[Session]:
        """One, or none if it has failed."""
        return [session for session in self.sessions if session.engine == engine]

    def name(self, engine: Engine) -> str:
        return f"engine {self.engines.index(engine)}, {engine!r},"

    def connect(self, engines: Iterable[Engine] | None = None) -> None:
        """Open a session with each engine that has none, side by side."""
        lacking = [
            engine
            for engine in (self.engines if engines is None else engines)
            if engine not in self._sessions or self._sessions[engine].error is not None
        ]
        self._probe = probe = self._probe or Segment.create(1)
        suspects = {engine for engine in lacking if engine in self._sessions}
        for engine in lacking:
            self._sessions[engine] = Session(engine, self.options)
            self.failed.pop(engine, None)
        hosts = self.each([self._sessions[engine] for engine in lacking], self._host_toward)
        addresses = {
            session.engine: self.listeners.on(host, for_engine=True) for session, host in hosts.items()
        }

        def open_session(session: Session) -> None:
            address, timeout = addresses[session.engine], self.options.timeout
            invitation = Connect(address, session.key, self._name, timeout, probe.address, host_id(), VERSION)
            self._open(session, invitation, session.engine in suspects)

        self.each(list(hosts), open_session)

    def each(self, sessions: list[Session], function: Callable[[Session], T]) -> dict[Session, T]:
        """Run ``function`` for all sessions at once. One that raises has failed, and has no result."""
        results = {}
        for session, future in at_once(function, sessions).items():
            try:
                results[session] = future.result()
            except Exception as error:
                self.fail(session, error)
        return results

    def fail(self, session: Session, error: BaseException) -> None:
        text = session.engine.explain(session.error or error).removeprefix(f"{session.engine.name}: ")
        if isinstance(error, WeightsError):  # It names the engine itself.
            self.failed[session.engine] = error
        else:
            self.failed[session.engine] = EngineError(f"{self.name(session.engine)} failed: {text}")
        session.end(self.failed[session.engine], unreachable=isinstance(error, OSError))

    def require(self, count: int, what: str) -> None:
        """Raise unless ``count`` engines are enough."""
        if count < self.options.min_engines:
            reasons = "".join(f"\n  {error}" for error in self.failed.values())
            raise SyncError(
                f"{count} of {len(self.engines)} engines {what}, fewer than "
                f"min_engines={self.options.min_engines}.{reasons}"
            )

    def _host_toward(self, session: Session) -> str:
        if self.options.master_address:
            return self.options.master_address
        name = session.backend.host
        try:
            return session.wait([background(local_address_toward, name)], self.options.timeout)[0]
        except OSError as error:
            raise EngineError(f"its host {name} cannot be found ({error})") from None

    def _serve(self, channel: Channel, hello: WorkerHello) -> None:
        for session in list(self._sessions.values()):
            if session.key == hello.key:
                session.serve(channel, hello)

    def _open(self, session: Session, invitation: Connect, suspect: bool) -> None:
        timeout = self.options.timeout
        # An engine that has failed before must not cost every later sync the whole timeout.
        status = session.engine.status(min(timeout, _PROBE_SECONDS) if suspect else timeout)
        if suspect and status.stuck > timeout / 2:
            raise EngineError(f"it has been stuck for {status.stuck:.0f} s")
        session.open(invitation)
        session.state = session.engine.status(timeout).state
        if session.vllm_version and not TESTED_VLLM[0] <= release_of(session.vllm_version) <= TESTED_VLLM[1]:
            supported = " to ".join(f"{major}.{minor}" for major, minor in TESTED_VLLM)
            warnings.warn(
                f"{session.engine!r} runs vLLM {session.vllm_version}, outside the supported {supported}. "
                "Run `torchrl-vllm check` on your model before you rely on it.",
                stacklevel=1,
            )

    @contextlib.contextmanager
    def taking_on(self, engine: Engine) -> Iterator[None]:
        """A new engine stays only if the block succeeds."""
        is_new = engine not in self.engines
        if is_new:
            self.engines.append(engine)
        try:
            yield
        except BaseException:
            if is_new:
                self.remove(engine)
            raise

    def remove(self, engine: Engine) -> None:
        self.engines.remove(engine)
        self.failed.pop(engine, None)
        if (session := self._sessions.pop(engine, None)) is not None:
            session.end(EngineError("it was removed"))

    def close(self) -> None:
        for engine in list(self.engines):
            self.remove(engine)
        self.group = None
        self.listeners.close()
        self._probe = None
