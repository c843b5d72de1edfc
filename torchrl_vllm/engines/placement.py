"""Which GPUs an engine gets when the user names none: not the trainer's, as long as there are others."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

# Of a GPU's memory. Left alone, vLLM takes nearly all of it.
SHARED_BUDGET = 0.3

_engines: collections.Counter[str] = collections.Counter()  # On each GPU, those that this process started.
_lock = threading.Lock()


class Placement(NamedTuple):
    """GPUs as CUDA_VISIBLE_DEVICES names them, and whether the trainer or another engine is on one of them."""

    gpus: list[str]
    shared: bool


def visible_gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [
        named[i].strip() if i < len(named) and named[i] else str(i) for i in range(torch.cuda.device_count())
    ]


def trainer_gpus() -> list[str]:
    """Those of a launcher's ranks on this host, and those that this process uses or by default would."""
    visible = visible_gpus()
    used = set(range(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if torch.cuda.is_initialized():
        own = {i for i in range(len(visible)) if torch.cuda.memory_reserved(i)} | {
            torch.cuda.current_device()
        }
        used = own | used if "LOCAL_WORLD_SIZE" in os.environ else own
    return [gpu for index, gpu in enumerate(visible) if index in used]


def choose(
    visible: Sequence[str], trainer: Sequence[str], engines: collections.Counter[str], ranks: int
) -> Placement:
    """Free GPUs first, then the trainer's, and last those of other engines, which may have left no room."""
    order = sorted(visible, key=lambda gpu: (engines[gpu], gpu in trainer))
    gpus = [gpu for gpu in visible if gpu in order[:ranks]]
    return Placement(gpus, any(gpu in trainer or engines[gpu] for gpu in gpus))


@contextlib.contextmanager
def placed(ranks: int, named: str | None) -> Iterator[Placement]:
    """Holds GPUs for an engine. ``named`` is the user's CUDA_VISIBLE_DEVICES for it."""
    with _lock:
        candidates = visible_gpus() if named is None else [g.strip() for g in named.split(",") if g][:ranks]
        placement = choose(candidates, trainer_gpus(), _engines, ranks)
        _engines.update(placement.gpus)
    try:
        yield placement
    finally:
        with _lock:
            _engines.subtract(placement.gpus)
