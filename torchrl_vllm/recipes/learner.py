"""The trainer: the model, however it is sharded, and its optimizer's steps."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import os
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDictBase
from torch import nn

from .. import disk
from ..errors import ConfigError, require
from ..net.collectives import Collectives
from ..objectives.actor import TokenActor
from ..objectives.batches import MAX_TOKENS, micro_batches
from ..objectives.rows import REAL, TOKENS, blank_row
from .keys import Config
from .loading import load_model, uses_bfloat16
from .losses import OWN, Objective

_MEANS = ("kl", "entropy", "clip_fraction", "ratio_limited")


@functools.cache
def _autocast_experts(device_type: str) -> None:
    """Autocast overlooks the product that transformers' MoE layers use, which would stay in float32."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key(
        "aten::_grouped_mm", f"Autocast{device_type.upper()}"
    ):
        torch.library.register_autocast("aten::_grouped_mm", device_type, torch.bfloat16)


def _keep_fused(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """A checkpoint also says how its optimizer computed, which would outrank ours."""
    for group in state["param_groups"]:
        group["fused"] = True


def learning_rate(config: Config, step: int) -> float:
    """For a step counted from 1."""
    options = config.optimizer
    if step <= options.warmup_steps:
        return options.lr * step / options.warmup_steps
    gone = (step - 1 - options.warmup_steps) / (config.steps - options.warmup_steps)
    return (
        options.lr
        * {"constant": 1, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}[options.schedule]
    )


def sharding_of(config: Config) -> str | None:
    """``auto`` follows ``accelerate launch``, and is FSDP2 under plain torchrun."""
    if not dist.is_initialized():
        if config.trainer.sharding != "auto":
            raise ConfigError("trainer.sharding needs torchrun or accelerate launch to start the ranks.")
        return None
    if config.trainer.sharding != "auto":
        return config.trainer.sharding
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        return "zero3" if os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3") == "3" else "zero2"
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ
    return "ddp" if launched and os.environ.get("ACCELERATE_USE_FSDP") != "true" else "fsdp2"


class Learner:
    """Weights and optimizer state are float32; ``bfloat16`` precision is for the arithmetic.

    Attributes:
        model: As trained, wrappers and all: what the updater gets.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config, self._device = config, device
        self._sharding = sharding_of(config)
        self._deepspeed = self._sharding in ("zero2", "zero3")
        self._ranks = Collectives(None, device)
        self.bfloat16 = uses_bfloat16(config, device)
        if self.bfloat16:
            _autocast_experts(device.type)
        model = load_model(config, self._sharding, device)
        self.model, self._optimizer = self._distribute(model)
        # With LoRA, the starting model is this one with its adapter off.
        self._as_at_start = model.disable_adapter if config.lora.rank else contextlib.nullcontext
        start = None
        if config.optimizer.kl_coeff and not config.lora.rank:
            sharding = "fsdp2" if self._sharding in ("fsdp2", "zero3") else None
            start = load_model(config, sharding, device, reference=True)
        with self._autocast():
            self._actor = TokenActor(self.model)
            self._reference = self._actor if start is None else TokenActor(start)
        self._objective = Objective(config, self._actor)

    def _autocast(self) -> torch.autocast:
        """Its cache would keep a copy of all weights through the pass, also where the layers keep none."""
        return torch.autocast(self._device.type, torch.bfloat16, self.bfloat16, cache_enabled=False)

    def _distribute(self, model: Any) -> tuple[Any, Any]:
        options = self._config.optimizer
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, options.lr, weight_decay=options.weight_decay, fused=True)
        optimizer.register_load_state_dict_pre_hook(_keep_fused)
        if self._sharding == "ddp":
            return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer
        if not self._deepspeed:
            return model, optimizer
        require("deepspeed", "deepspeed")
        import deepspeed

        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": options.max_grad_norm,
            "zero_optimization": {"stage": 3 if self._sharding == "zero3" else 2, "reduce_bucket_size": 5e7},
            "zero_allow_untested_optimizer": True,
            "torch_autocast": {"enabled": self.bfloat16, "dtype": "bfloat16"},
        }
        return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0], optimizer

    def step(self, minibatches: list[list[TensorDictBase]], step: int, version: int) -> dict[str, float]:
        """An optimizer step for each of this rank's minibatches in each epoch. Their rows have a ``weight``.

        The result's ``logprob_gap`` is the first's. Its ``fresh_gap`` is over this ``version``'s tokens alone.
        """
        options, rate = self._config.optimizer, learning_rate(self._config, step)
        for group in self._optimizer.param_groups:  # The configuration outranks a checkpoint.
            group.update(lr=rate, weight_decay=options.weight_decay)
        sums: dict[str, torch.Tensor] = collections.defaultdict(lambda: torch.zeros((), device=self._device))
        norms: list[float] = []
        for rows in minibatches * options.epochs:
            batches = self._micro_batches(rows or [blank_row().set("weight", torch.zeros(()))])
            for number, (batch, _) in enumerate(batches, 1):
                found = self._accumulate(batch, None if norms else version, is_last=number == len(batches))
                for name, value in found.items():
                    sums[name] += value
            norms.append(self._update())
        totals: dict[str, float] = collections.defaultdict(float)
        for own in self._ranks.from_each({name: float(value) for name, value in sums.items()}):
            for name in own:
                totals[name] += own[name]
        means = (*_MEANS, *(name for name in totals if name.startswith(OWN)))
        return {
            "loss": totals["loss"] / len(norms),
            **{name: totals[name] / max(totals["tokens"], 1) for name in means},
            "logprob_gap": totals["gap"] / max(totals["compared"], 1),
            "fresh_gap": totals["fresh_gap"] / max(totals["fresh"], 1),
            "grad_norm": statistics.fmean(norms),
            "lr": rate,
        }

    def _micro_batches(self, rows: list[TensorDictBase]) -> list[tuple[TensorDictBase, float]]:
        options = self._config.optimizer
        most = options.micro_batch_tokens or MAX_TOKENS
        return micro_batches(rows, self._actor, most, max_rows=options.micro_batch_size)

    @torch.no_grad()
    def score(self, rows: list[TensorDictBase]) -> list[list[float]]:
        """What a step would now compute for each token of all ranks' rows, in the order of their ``number``."""
        found = []
        for batch, share in self._micro_batches(rows):
            with self._autocast():
                scores = self._actor.get_dist(batch).log_prob(batch[TOKENS])
            if share:  # Otherwise it only keeps the other ranks company.
                own = zip(batch["number"].tolist(), scores, batch[REAL], strict=True)
                found += [[number, values[real].tolist()] for number, values, real in own]
        return [values for _, values in sorted(itertools.chain(*self._ranks.from_each(found)))]

    def _accumulate(
        self, batch: TensorDictBase, version: int | None, is_last: bool
    ) -> dict[str, torch.Tensor]:
        """Adds a micro-batch's gradient, and gives the sums of its metrics."""
        if self._deepspeed:
            self.model.set_gradient_accumulation_boundary(is_last)
        reference, is_quiet = None, self._sharding == "ddp" and not is_last
        with self.model.no_sync() if is_quiet else contextlib.nullcontext():
            with self._autocast():
                if self._config.optimizer.kl_coeff:
                    with torch.no_grad(), self._as_at_start():
                        reference = self._reference.get_dist(batch).log_prob(batch[TOKENS])
                loss, sums = self._objective(batch, reference, version)
            loss = loss * self._ranks.count  # Gradients are averaged over the ranks.
            if self._deepspeed:
                self.model.backward(loss, scale_wrt_gas=False)
                self.model.step()
            else:
                loss.backward()
        return sums

    def _update(self) -> float:
        """Gives the gradient's norm. DeepSpeed has already stepped, with the last micro-batch."""
        if self._deepspeed:
            return float(self.model.get_global_grad_norm())
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self._config.optimizer.max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=self._sharding != "ddp")  # DDP's are views of its buckets.
        return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)

    def _state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

        trained_only = StateDictOptions(ignore_frozen_params=True, strict=False)
        model, optimizer = get_state_dict(self.model, self._optimizer, options=trained_only)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder: Path) -> None:
        if self._deepspeed:
            self.model.save_checkpoint(str(folder), tag="state")
            dist.barrier()
            disk.sync_tree(folder)  # Each host has a cache of its own.
            dist.barrier()
        else:
            import torch.distributed.checkpoint as dcp

            dcp.save(self._state(), checkpoint_id=folder, no_dist=not self._sharding)

    def load(self, folder: Path) -> None:
        if self._deepspeed:
            self.model.load_checkpoint(str(folder), tag="state")
        else:
            import torch.distributed.checkpoint as dcp
            from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict

            state = self._state()
            dcp.load(state, checkpoint_id=folder, no_dist=not self._sharding)
            loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(self.model, self._optimizer, **loaded, options=StateDictOptions(strict=False))

    @property
    def layout(self) -> str:
        """Checkpoints load only under the same layout."""
        return f"{self._sharding} on {dist.get_world_size()} ranks" if self._deepspeed else "torch"
