"""The controls of a stock ``vllm serve``, through its own routes. Its state is the label that it keeps."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future

from ..net.http import HTTPClient, HTTPStatusError
from ..net.messages import decode, to_text
from ..net.threads import background
from ..protocol.engine import Describe, InFlight, WorkerCall, WorkerState
from ..protocol.state import ADAPTER_PATH, UNSETTLED, WORKER_METHOD, Condition, ServingState

RELABEL_SECONDS = 2.0
"""For this long, a data-parallel server may answer with an error while only some replicas have a new label."""
_ARRIVAL_SECONDS = 0.1  # For one call to reach the engine before the next that must follow it.


@contextlib.contextmanager
def allowing(*statuses: int) -> Iterator[None]:
    try:
        yield
    except HTTPStatusError as error:
        if error.status not in statuses:
            raise


class ServerControls:
    """For one operation.

    Attributes:
        resting: Whether the server was found asleep. Its cache is then woken last, since that also resumes it.
    """

    def __init__(self, client: HTTPClient, timeout: float, resting: bool = False) -> None:
        self._client, self._timeout, self.resting = client, timeout, resting

    def _label(self) -> str:
        deadline = time.monotonic() + min(self._timeout, RELABEL_SECONDS)
        while time.monotonic() < deadline:
            with allowing(500):
                return self._client.get("/weight_info", self._timeout)["weight_version"] or ""
            time.sleep(0.02)
        return self._client.get("/weight_info", self._timeout)["weight_version"] or ""

    def _post(self, path: str, **body: object) -> None:
        self._client.post(path, self._timeout, body)

    def state(self) -> ServingState:
        return ServingState.from_label(self._label())

    def relabel(self, state: ServingState, mark: str = "") -> None:
        self._post("/update_weight_version", new_version=state.label + mark)

    def call_workers(self, message: WorkerCall, timeout: float | None) -> list[WorkerState]:
        """Only the first replica of a data-parallel server answers."""
        body = {"method": WORKER_METHOD, "args": [to_text(message)]}
        return decode(self._client.post("/collective_rpc", timeout, body)["results"], list[WorkerState])

    def _watch(self, calls: list[Future[object]], deadline: float = math.inf) -> bool:
        """Wait for slow calls for as long as the engine's core answers quick ones. False at the deadline."""
        while (left := deadline - time.monotonic()) > 0:
            done, pending = concurrent.futures.wait(calls, min(1, self._timeout / 8, left), "FIRST_EXCEPTION")
            for call in done:
                call.result()
            if not pending:
                return True
            try:
                self._label()
            except OSError:
                self._client.interrupt()
                raise
        return False

    def pause(self, in_flight: InFlight, before: ServingState, keep_cache: bool) -> None:
        clear = "false" if keep_cache else "true"

        def start(mode: str) -> Future[object]:
            return background(self._client.post, f"/pause?mode={mode}&clear_cache={clear}", None)

        calls = [start(in_flight if isinstance(in_flight, str) else "wait")]
        if not isinstance(in_flight, str):
            deadline = time.monotonic() + max(in_flight, _ARRIVAL_SECONDS)
            if not self._watch(calls, deadline):
                calls.append(start("keep"))  # That also ends the first call's wait.
        self._watch(calls)
        self.relabel(before.but(Condition.UPDATING))

    def switch(self, before: ServingState, after: ServingState, shared: bool) -> None:
        if after.serving and after.adapter and after != before:
            self._post(
                "/v1/load_lora_adapter",
                lora_name=after.adapter_name,
                lora_path=ADAPTER_PATH,
                load_inplace=True,
            )
        if after.serving and before.adapter and (before.version != after.version or not after.adapter):
            with allowing(404):
                self._post("/v1/unload_lora_adapter", lora_name=before.adapter_name)
        self.relabel(after, UNSETTLED if shared and after.serving else "")

    def resume(self) -> None:
        if self.resting:
            self._post("/wake_up?tags=kv_cache")
        self._post("/resume")

    def abort_requests(self) -> None:
        """It stays paused, since other clients do not look at its label."""
        self._post("/abort_requests")

    def end_sync(self) -> None:
        if (label := self._label()).endswith(UNSETTLED):
            self.relabel(ServingState.from_label(label))

    def sleep(self, level: int) -> None:
        self._watch([background(self._client.post, f"/sleep?level={level}&mode=wait", None)])
        self.relabel(self.state().but(Condition.ASLEEP))

    def wake_weights(self) -> ServingState:
        """If they are asleep. Returns the state that it is then in."""
        state = self.state()
        # Also true of a server that is only paused, or whose cache alone is asleep.
        self.resting = self._client.get("/is_sleeping", self._timeout)["is_sleeping"]
        if self.resting and self.call_workers(Describe(), self._timeout)[0].asleep is not False:
            self.relabel(state := state.but(Condition.STALE))
            self._post("/wake_up?tags=weights")
        return state
