"""Which GPUs an engine gets when the user names none: not the trainer's, as long as there are others."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

logger = logging.getLogger("torchrl_vllm")

_engines: collections.Counter[str] = collections.Counter()  # On each GPU, those that this process started.
_lock = threading.Lock()


class Placement(NamedTuple):
    """GPUs as CUDA_VISIBLE_DEVICES names them, and whether the trainer or another engine is on one of them."""

    gpus: list[str]
    shared: bool


def other_accelerator() -> str | None:
    """Its type, on a host that has one but no CUDA or ROCm device."""
    found = None if torch.cuda.is_available() else torch.accelerator.current_accelerator(check_available=True)
    return None if found is None else found.type


def _visibility_variables() -> tuple[str, ...]:
    """ROCm reads the first before the second, and vLLM refuses to start if they differ."""
    return ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if torch.version.hip else ("CUDA_VISIBLE_DEVICES",)


def named_in(env: Mapping[str, str]) -> str | None:
    return next((env[name] for name in _visibility_variables() if name in env), None)


def showing(gpus: str) -> dict[str, str]:
    """The environment in which a process sees just these."""
    return dict.fromkeys(_visibility_variables(), gpus)


def visible_gpus() -> list[str]:
    named = (named_in(os.environ) or "").split(",")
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
    """Holds GPUs for an engine. ``named`` is the user's own list of them."""
    with _lock:
        candidates = visible_gpus() if named is None else [g.strip() for g in named.split(",") if g][:ranks]
        placement = choose(candidates, trainer_gpus(), _engines, ranks)
        _engines.update(placement.gpus)
    try:
        yield placement
    finally:
        with _lock:
            _engines.subtract(placement.gpus)


def memory_of(gpus: Sequence[str]) -> tuple[int, int] | None:
    """The free and the total bytes of the fullest of them. None if this process sees none."""
    visible = visible_gpus()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return min((torch.cuda.mem_get_info(visible.index(gpu)) for gpu in gpus if gpu in visible), default=None)


@contextlib.contextmanager
def starting_alone(gpus: Sequence[str], timeout: float) -> Iterator[None]:
    """vLLM measures its use over the whole device, so engines that start together are charged for each other.

    The lock is a socket's name. It holds among all processes of this host, leaves no file, and ends with its holder.
    """
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        for gpu in sorted(gpus):
            lock = stack.enter_context(socket.socket(socket.AF_UNIX))
            while not _could_bind(lock, f"\0torchrl-vllm-starting-on-{gpu}"):
                if time.monotonic() > deadline:
                    logger.warning(
                        "Another engine is still starting on GPU %s. This one starts beside it.", gpu
                    )
                    break
                time.sleep(0.1)
        yield


def _could_bind(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(name)
    except OSError:
        return False
    return True
