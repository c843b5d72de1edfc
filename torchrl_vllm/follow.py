"""``torchrl-vllm follow``: keeps running servers on the newest version of a store."""

from __future__ import annotations

import contextlib
import time

from . import EngineError, HTTPEngine, ParameterServer
from .errors import ConfigError
from .protocol.engine import InFlight
from .store.objects import location


def run(
    store: str, urls: list[str], api_key: str | None, in_flight: InFlight, cache: str, timeout: float
) -> None:
    """Until it is interrupted. The servers go on with the version that they have."""
    store = location(store)
    with contextlib.ExitStack() as stack:
        try:
            engines = [stack.enter_context(HTTPEngine(url, api_key=api_key)) for url in urls]
            server = ParameterServer(engines, follow=store, in_flight=in_flight, cache=cache, timeout=timeout)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        stack.enter_context(server)
        print(f"Following {store}", flush=True)
        shown = dict.fromkeys(engines, 0)
        while True:
            newest = server.version
            for engine in (engine for engine in engines if shown[engine] != newest):
                with contextlib.suppress(EngineError):  # The server says which engine it cannot reach.
                    if shown[engine] != (version := engine.version):
                        print(f"{engine.name} serves version {version}", flush=True)
                        shown[engine] = version
            time.sleep(0.5)
