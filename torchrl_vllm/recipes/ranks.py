"""The trainer's ranks: their process group, and what the first tells the others."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from tensordict import TensorDictBase

from ..engines.placement import other_accelerator
from ..errors import ConfigError
from ..net.collectives import Collectives
from ..objectives.forest import even_parts
from ..objectives.rows import tokens_of
from ..replay.rows import values

logger = logging.getLogger("torchrl_vllm")

T = TypeVar("T")
_PATIENCE = timedelta(hours=4)  # For the first rank to start engines, evaluate, or get a batch.
_VISIBLE_SECONDS = 10.0  # Network file systems take a moment.


class Ranks(Collectives):
    """They talk over gloo: waiting in NCCL would keep the GPUs busy."""

    def __init__(self, device: torch.device) -> None:
        several = dist.is_initialized() and dist.get_world_size() > 1
        super().__init__(
            dist.new_group(backend="gloo", timeout=_PATIENCE) if several else None, torch.device("cpu")
        )
        self.device = device

    def on_first(self, work: Callable[[], T]) -> T | None:
        """Only the first rank does it, and gets its result. If it refuses the configuration, so do all."""
        result, refusal = None, None
        try:
            result = work() if self.is_first else None
        except ConfigError as error:
            refusal = str(error)
        if refusal := self.from_first(refusal):
            raise ConfigError(refusal)
        return result

    def deal_rows(self, rows: list[TensorDictBase] | None) -> list[TensorDictBase]:
        """The first rank has them. Each gets about as many distinct tokens, and rows that share some stay together."""
        if rows is None:
            return values.decode(self.deal(None))
        if self.count == 1:
            return rows
        parts = even_parts([tokens_of(row) for row in rows], self.count)
        return values.decode(self.deal([values.encode([rows[index] for index in part]) for part in parts]))

    def check_shared(self, folder: Path) -> None:
        """Each rank writes its part of a checkpoint there, so each must see the same folder."""
        if self.count == 1:
            return
        probe = folder / self.from_first(f".torchrl-vllm-probe-{secrets.token_hex(8)}")
        if self.is_first:
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()
        try:
            deadline = time.monotonic() + self.from_first(_VISIBLE_SECONDS)
            while not (seen := probe in folder.glob(".*")) and time.monotonic() < deadline:
                time.sleep(0.2)
            blind = self.from_each(not seen and f"rank {dist.get_rank()} on {socket.gethostname()}")
        finally:
            if self.is_first:
                probe.unlink()
        if any(blind):
            raise ConfigError(
                f"output_dir ({folder}) is not shared: {next(filter(None, blind))} does not see what the first rank "
                "writes there, so no checkpoint would be whole. Name a folder on a file system that all hosts share."
            )


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    elif other := other_accelerator():
        logger.warning(
            "The trainer runs on the CPU: it can use a CUDA or ROCm device, and this host has %s.", other
        )
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield Ranks(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Ranks(device)
    dist.destroy_process_group()
