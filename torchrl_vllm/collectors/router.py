"""Spreads requests over engines by load, around those that are dead, out of service or stale."""

from __future__ import annotations

import concurrent.futures
import logging
import time
from concurrent.futures import Future
from typing import Any

from ..engines.base import Completion, Engine, Status
from ..errors import EngineError
from ..net.threads import background

logger = logging.getLogger("torchrl_vllm")

_STATUS_SECONDS = 5.0
_GRACE_SECONDS = 0.25
_STUCK_SECONDS = 30.0


class Router:
    """Gives up when no engine has served for ``timeout`` seconds, or at once when all are dead."""

    def __init__(self, engines: list[Engine], timeout: float) -> None:
        self.engines, self._timeout = engines, timeout
        self._asking: dict[Engine, Future[Status]] = {}
        self._turn = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, (self.engines, self._timeout)

    def generate(self, prompts: list[Any], sampling: dict[str, Any]) -> list[list[Completion]]:
        """The samples of each prompt. Equal prompts go to one engine together, and so share a version."""
        groups: dict[Any, list[int]] = {}
        for index, prompt in enumerate(prompts):
            groups.setdefault(prompt if isinstance(prompt, str) else tuple(prompt), []).append(index)
        pending, n = list(groups.values()), sampling.get("n", 1)
        results: list[list[Completion]] = [[] for _ in prompts]
        deadline = time.monotonic() + self._timeout
        failure: Exception | None = None
        while pending:
            if time.monotonic() > deadline:
                raise EngineError(f"No engine has served for {self._timeout:g} s. Last error: {failure}")
            try:
                shares = self._share(pending)
            except _NoneServing as error:
                failure = error
                time.sleep(0.05)
                continue
            calls = [
                (share, background(self._call, engine, [prompts[i] for g in share for i in g], sampling))
                for engine, share in shares.items()
            ]
            pending = []
            for share, call in calls:
                try:
                    completions = iter(call.result())
                except EngineError as error:
                    logger.warning("Retrying %d prompts elsewhere: %s", sum(map(len, share)), error)
                    failure, pending = error, pending + share
                    time.sleep(0.05)
                    continue
                for group in share:
                    for index in group:
                        results[index] = [next(completions) for _ in range(n)]
                    if any(sample.finish_reason == "abort" for index in group for sample in results[index]):
                        failure = EngineError("syncs keep aborting the requests")
                        pending.append(group)
                    else:
                        deadline = time.monotonic() + self._timeout
        return results

    @staticmethod
    def _call(engine: Engine, prompts: list[Any], sampling: dict[str, Any]) -> list[Completion]:
        return engine.generate(prompts, **sampling)

    def _share(self, groups: list[list[int]]) -> dict[Engine, list[list[int]]]:
        loads = self._loads()
        self._turn += 1
        first = self._turn % len(loads)  # Idle engines take turns at being first.
        order = [*loads][first:] + [*loads][:first]
        shares: dict[Engine, list[list[int]]] = {}
        for group in sorted(groups, key=len, reverse=True):
            engine = min(order, key=loads.__getitem__)
            shares.setdefault(engine, []).append(group)
            loads[engine] += len(group)
        return shares

    def _loads(self) -> dict[Engine, int]:
        """The load of each engine that serves the newest version."""
        asking = {}
        for engine in list(self.engines):
            earlier = self._asking.get(engine)
            late = earlier is not None and not earlier.done()
            asking[engine] = earlier if late and earlier else background(engine._status, _STATUS_SECONDS)
        self._asking = asking
        # Once one engine has answered, the others get only a moment: a frozen one must not slow each call.
        for future in concurrent.futures.as_completed(asking.values()):
            if not future.exception():
                concurrent.futures.wait(asking.values(), _GRACE_SECONDS)
                break
        known = {
            e: future.result() for e, future in asking.items() if future.done() and not future.exception()
        }
        errors = [
            str(future.exception()) for future in asking.values() if future.done() and future.exception()
        ]
        if not known and not any("silent" in error or "timed out" in error for error in errors):
            raise EngineError(f"No engine is alive. {' '.join(errors)}")
        serving = {engine: status for engine, status in known.items() if not status.label.state}
        serving = {e: status for e, status in serving.items() if status.stuck < _STUCK_SECONDS} or serving
        if not serving:
            raise _NoneServing(" ".join([*errors, *(f"{e!r} is {s.label.state}." for e, s in known.items())]))
        newest = max(status.label.version for status in serving.values())
        return {engine: status.load for engine, status in serving.items() if status.label.version == newest}


class _NoneServing(EngineError):
    """A sync may yet repair them."""
