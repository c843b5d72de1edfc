"""What becomes of each engine after an attempt has failed for it. A pure function.

| Its error             | If                                            | Verdict |
|-----------------------|-----------------------------------------------|---------|
| a transfer broke off  | another engine failed for a reason of its own | EXCUSE  |
| a transfer broke off  | it has had no RETRY or RELOAD                 | RETRY   |
| corrupt, or no base   | it has had fewer than three of those          | RELOAD  |
| no room for a shadow  | it may be streamed to                         | STREAM  |
| any                   | none of the above                             | DROP    |
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import Enum

from ..errors import NoRoomError, ResendError, TransportError
from ..net.messages import T

_MOST_TRIES = 3


class Verdict(Enum):
    EXCUSE = "try again, and do not count it"
    RETRY = "try again"
    RELOAD = "try again, trusting nothing that it holds"
    STREAM = "try again, with the engine paused for the transfer"
    DROP = "it has failed this sync"


def after_failure(
    failures: Mapping[T, BaseException],
    history: Mapping[T, Sequence[Verdict]],
    may_stream: Collection[T] = (),
) -> dict[T, Verdict]:
    """``history`` has each engine's earlier verdicts in this delivery."""
    has_culprit = any(not isinstance(error, TransportError) for error in failures.values())
    verdicts = {}
    for engine, error in failures.items():
        tries = sum(verdict in (Verdict.RETRY, Verdict.RELOAD) for verdict in history.get(engine, ()))
        match error:
            case TransportError() if has_culprit:
                verdicts[engine] = Verdict.EXCUSE
            case TransportError() if tries == 0:
                verdicts[engine] = Verdict.RETRY
            case ResendError() if tries < _MOST_TRIES:
                verdicts[engine] = Verdict.RELOAD
            case NoRoomError() if engine in may_stream:
                verdicts[engine] = Verdict.STREAM
            case _:
                verdicts[engine] = Verdict.DROP
    return verdicts
