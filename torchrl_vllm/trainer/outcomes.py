"""For ranks that call the updater although a sync needs only the first: it leaves each outcome in torch's store.

The first rank may also sync alone, so counting calls does not pair them up. Calls belong together if the same
collectives came before them, and, unless the ranks' weights always differ, if they are for the same weights.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import time
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.distributed as dist

from .. import errors
from ..net.messages import Json
from ..net.threads import background, spawn
from ..wire.checksum import checksum
from . import meeting, ranks

_KEPT = 256
_SAMPLED_VALUES = 16
_GRACE_SECONDS = 5.0  # For the first rank to follow a sync of other weights with one of this rank's.


class _Mark(NamedTuple):
    collectives: int
    weights: str

    @classmethod
    def of(cls, weights: ranks.Weights) -> _Mark:
        collectives = 0
        with contextlib.suppress(RuntimeError):  # Not every backend counts them.
            world = dist.distributed_c10d._get_default_group()
            collectives = world._get_sequence_number_for_group()  # type: ignore[attr-defined]
        tensors = [t.detach() for t in ranks.tensors_of(weights) if t.is_contiguous() and not t.is_meta]
        samples = [t.view(-1)[:: t.numel() // _SAMPLED_VALUES + 1].double() for t in tensors]
        together = (
            torch.cat([sample.to(samples[0].device) for sample in samples]) if samples else torch.zeros(1)
        )
        return cls(collectives, checksum(together.cpu()))


def post(outcome: Future[object], weights: ranks.Weights, timeout: float) -> None:
    """On rank 0, for a sync that needs no other rank."""
    mark = json.dumps(_Mark.of(weights))
    with meeting.store() as store:
        number = store.add("posts", 1)
        store.set(f"mark/{number}", mark)
        for kind in ("mark", "outcome"):
            store.delete_key(f"{kind}/{number - 2 * _KEPT}")

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            while not concurrent.futures.wait([outcome], min(1.0, timeout / 8)).done:
                store.add("heartbeat", 1)

    def write(done: Future[object]) -> None:
        error = done.exception()
        with contextlib.suppress(RuntimeError):
            value = {"error": errors.to_message(error)} if error else {"result": done.result()}
            store.set(f"outcome/{number}", json.dumps(value))

    outcome.add_done_callback(write)
    spawn(beat, name="rank-heartbeat")


class _OutcomeReader:
    """On another rank. Its calls take their turns, and each begins to look after the post that the last has had."""

    def __init__(self) -> None:
        self._had, self._weights_differ = 0, False
        self._last: Future[Json] | None = None

    def outcome_for(self, weights: ranks.Weights, timeout: float) -> Future[Json]:
        self._last = background(self._wait, self._last, _Mark.of(weights), timeout)
        return self._last

    def _wait(self, earlier: Future[Json] | None, own: _Mark, timeout: float) -> Json:
        if earlier is not None:
            concurrent.futures.wait([earlier])  # It has this same deadline.
        with meeting.store() as store:
            seen, found, other = max(self._had, store.add("posts", 0) - _KEPT), 0, 0
            heard, beats = time.monotonic(), None
            while not (found and store.check([f"outcome/{found}"])):
                if not found and store.check([f"mark/{seen + 1}"]):
                    seen, heard = seen + 1, time.monotonic()
                    mark = _Mark(*json.loads(store.get(f"mark/{seen}")))
                    if mark.collectives >= own.collectives:
                        other = seen if mark.collectives == own.collectives else other or seen
                        found = seen if mark.weights == own.weights or self._weights_differ else 0
                elif beats != (beats := store.add("heartbeat", 0)):
                    heard = time.monotonic()
                elif not found and other and time.monotonic() - heard > min(_GRACE_SECONDS, timeout / 2):
                    found, self._weights_differ = other, True
                elif time.monotonic() - heard > timeout:
                    raise meeting.first_rank_is_absent(timeout)
                else:
                    time.sleep(0.002)
            self._had, value = found, json.loads(store.get(f"outcome/{found}"))
        if "error" in value:
            raise errors.from_message(value["error"])
        return value["result"]


outcome_for = _OutcomeReader().outcome_for
