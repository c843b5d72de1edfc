"""The controls of a ``vllm.LLM`` in this process. They are for the engine's own thread."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import EngineError
from ..net.messages import decode, to_text
from ..protocol.engine import CommitTurn, InFlight, TakeTurn, WorkerCall, WorkerState
from ..protocol.state import WORKER_METHOD, Condition, ServingState
from . import compat
from .commit import commit
from .generation import Generation

if TYPE_CHECKING:
    from vllm import LLMEngine


class LLMControls:
    """Any thread may read ``state``, and ``unsettled``: whether other engines are still being given its version."""

    def __init__(self, engine: LLMEngine, generation: Generation) -> None:
        self._engine, self._generation = engine, generation
        self.state, self.unsettled = ServingState.from_label(engine.get_weight_version()), False
        self._asleep: set[str] = set()  # vLLM's tags.

    def call_workers(self, message: WorkerCall) -> list[WorkerState]:
        return decode(self._engine.collective_rpc(WORKER_METHOD, args=(to_text(message),)), list[WorkerState])

    def commit(self, request: CommitTurn) -> None:
        before = self.state
        if before.condition is Condition.ASLEEP:
            before = before.but(Condition.STALE)

        def load() -> list[ServingState | None]:
            return [worker.state for worker in self.call_workers(TakeTurn(request.key, before))]

        try:
            commit(
                self, before, request.in_flight, load, request.shared, request.state.keeps_cache_of(before)
            )
        except BaseException:
            self.state = before.but(Condition.BROKEN)
            self.abort_requests()
            raise

    def pause(self, in_flight: InFlight, before: ServingState, keep_cache: bool) -> None:
        """The requests that were to be waited for have ended by now."""
        if in_flight == "abort":
            self._generation.abort_all()
        if self._generation.running:  # An engine core in a process of its own would go on stepping them.
            self._engine.sleep(level=0, mode="keep")
            self._asleep.add("scheduling")
        # The cache stays asleep, or is emptied first, so that the load has its memory to work in.
        self._wake({"weights"})
        if keep_cache:
            # Or a token that the old weights have sampled would come out under the new label.
            while self._generation.running and compat.has_steps_under_way(self._engine):
                self._generation.step()
            return
        if not self._engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise EngineError("it could not drop its prefix cache")
        self._engine.reset_encoder_cache()

    def switch(self, before: ServingState, after: ServingState, shared: bool) -> None:
        self._engine.set_weight_version(after.label)
        self.unsettled, self.state = shared, after

    def resume(self) -> None:
        self._wake(self._asleep)

    def abort_requests(self) -> None:
        """Its state keeps new ones out."""
        self._generation.abort_all()
        self._wake({"scheduling"})

    def sleep(self, level: int) -> None:
        self.state = self.state.but(Condition.ASLEEP)
        self._engine.sleep(level)
        self._asleep = {"weights", "kv_cache"} if level else {"scheduling"}

    def wake_up(self, tags: list[str] | None) -> None:
        self._wake(self._asleep if tags is None else set(tags))
        if self.state.condition is Condition.ASLEEP:
            self.state = self.state.but(Condition.STALE)

    def _wake(self, tags: set[str]) -> None:
        if tags := tags & self._asleep:
            self._engine.wake_up(sorted(tags))
            self._asleep -= tags
