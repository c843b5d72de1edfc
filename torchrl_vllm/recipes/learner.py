"""The trainer: the model, however it is sharded, and one GRPO step with TorchRL's loss."""

from __future__ import annotations

import collections
import contextlib
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.modules.distributions.discrete import LLMMaskedCategorical
from torchrl.objectives.llm import DAPO, CISPOLoss, GRPOLoss

from .. import disk
from ..errors import ConfigError, require
from .keys import Config
from .loading import load_model

_LOSSES = {"grpo": GRPOLoss, "dapo": DAPO, "cispo": CISPOLoss}


class Sequence(NamedTuple):
    """A row to train on. Where ``sampled`` is false throughout, it has no weight."""

    tokens: torch.Tensor
    sampled: torch.Tensor
    log_probs: torch.Tensor
    advantage: float


def _micro_batch(rows: list[Sequence]) -> TensorDictBase:
    """Padded on the left. All but ``ids`` are cut to the columns from the first sampled token on."""

    def padded(tensors: list[torch.Tensor], value: float) -> torch.Tensor:
        return nn.utils.rnn.pad_sequence(tensors, True, value, padding_side="left")

    ids, mask = padded([row.tokens for row in rows], -1), padded([row.sampled for row in rows], False)
    first = int(mask.any(0).int().argmax()) if mask.any() else -1
    entries = {
        "ids": ids[:, :-1],
        "mask": mask[:, first:],
        ("tokens", "full"): ids[:, first:].clamp(min=0),
        ("log_probs", "full"): padded([row.log_probs for row in rows], 0)[:, first:],
        "advantage": torch.tensor([row.advantage for row in rows]).view(-1, 1, 1),
    }
    return TensorDict(entries, [len(rows)])


class _Actor(nn.Module):
    """What the loss asks for a distribution: at the rollouts' temperature, and only where tokens were sampled."""

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self._run, self._temperature = model.__call__, temperature

    def get_dist(self, batch: TensorDictBase, logits_key: str = "") -> LLMMaskedCategorical:
        real, width = batch["ids"] >= 0, batch["mask"].shape[1]
        logits = self._run(
            input_ids=batch["ids"].clamp(min=0),
            attention_mask=real.long(),
            position_ids=(real.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=width,
            use_cache=False,
        ).logits
        self.logits = logits[:, -width:].float() / self._temperature
        return LLMMaskedCategorical(logits=self.logits, mask=batch["mask"])

    @torch.no_grad()
    def sums(self, batch: TensorDictBase) -> dict[str, float]:
        """Over the sampled tokens of the last batch. Row by row, since logits are large."""
        entropy = gap = torch.zeros((), device=self.logits.device)
        for logits, row in zip(self.logits, batch.unbind(0), strict=True):
            mask, log_probs = row["mask"], logits[row["mask"]].log_softmax(-1)
            own = log_probs.gather(-1, row["tokens", "full"][mask, None])[:, 0]
            entropy = entropy + torch.special.entr(log_probs.exp()).sum()
            gap = gap + (own - row["log_probs", "full"][mask]).abs().sum()
        del self.logits
        return {"entropy": float(entropy), "logprob_gap": float(gap)}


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
        precision = config.trainer.precision
        self._bfloat16 = precision == "bfloat16" or (precision == "auto" and device.type == "cuda")
        options = config.optimizer
        model = load_model(config, self._sharding, device)
        self.model, self._optimizer = self._distribute(model)
        self._actor = self._reference = _Actor(self.model, config.rollout.temperature)
        # With LoRA, the starting model is this one with its adapter off.
        self._as_at_start = model.disable_adapter if config.lora.rank else contextlib.nullcontext
        if options.kl_coeff and not config.lora.rank:
            sharding = "fsdp2" if self._sharding in ("fsdp2", "zero3") else None
            self._reference = _Actor(
                load_model(config, sharding, device, reference=True), config.rollout.temperature
            )
        high = options.clip_epsilon_high or (0.28 if options.loss == "dapo" else options.clip_epsilon)
        # The ratio to the engines' own log-probabilities corrects for rollouts from older versions.
        self._loss = _LOSSES[options.loss](
            self._actor,
            clip_epsilon=(options.clip_epsilon, high),
            kl_to_ref_coeff=options.kl_coeff or None,
            entropy_bonus=False,
            device=device,
        )

    def _distribute(self, model: Any) -> tuple[Any, Any]:
        options = self._config.optimizer
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        fused = self._sharding in (None, "ddp")
        optimizer = torch.optim.AdamW(trained, options.lr, weight_decay=options.weight_decay, fused=fused)
        if self._sharding == "ddp":
            return nn.parallel.DistributedDataParallel(model), optimizer
        if not self._deepspeed:
            return model, optimizer
        require("deepspeed", "deepspeed")
        import deepspeed

        settings = {
            "train_micro_batch_size_per_gpu": options.micro_batch_size,
            "gradient_clipping": options.max_grad_norm,
            "zero_optimization": {"stage": 3 if self._sharding == "zero3" else 2, "reduce_bucket_size": 5e7},
            "zero_allow_untested_optimizer": True,
            "torch_autocast": {"enabled": self._bfloat16, "dtype": "bfloat16"},
        }
        return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0], optimizer

    def total(self, *values: float) -> list[float]:
        """Sums over the ranks."""
        sums = torch.tensor(values, dtype=torch.float64, device=self._device)
        if self._sharding:
            dist.all_reduce(sums)
        return sums.tolist()

    def step(self, rows: list[Sequence], step: int) -> dict[str, float]:
        """One optimizer step on this rank's rows. Every rank must have as many."""
        options = self._config.optimizer
        ranks, tokens = self.total(1, sum(int(row.sampled.sum()) for row in rows))
        if not self._sharding and not options.kl_coeff:  # Rows without an advantage then have no gradient.
            rows = [row for row in rows if row.advantage and row.sampled.any()] or rows[:1]
        for group in self._optimizer.param_groups:  # The configuration outranks a checkpoint.
            group.update(lr=learning_rate(self._config, step), weight_decay=options.weight_decay)
        sums, size = collections.Counter[str](), options.micro_batch_size
        for first in range(0, len(rows), size):
            if self._deepspeed:
                self.model.set_gradient_accumulation_boundary(first + size >= len(rows))
            objective, found = self._objective(_micro_batch(rows[first : first + size]).to(self._device))
            objective = objective * (ranks / max(tokens, 1))
            if self._deepspeed:
                self.model.backward(objective, scale_wrt_gas=False)
                self.model.step()
            else:
                objective.backward()
            sums.update({**found, "loss": objective.item() / ranks})
        if self._deepspeed:
            norm = self.model.get_global_grad_norm()
        else:
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), options.max_grad_norm)
            self._optimizer.step()
            self._optimizer.zero_grad()
        names = ("kl", "entropy", "clip_fraction", "logprob_gap")
        loss, seen, *totals = self.total(*(sums[name] for name in ("loss", "tokens", *names)))
        means = {name: total / max(seen, 1) for name, total in zip(names, totals, strict=True)}
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        return {"loss": loss, **means, "grad_norm": float(norm), "lr": learning_rate(self._config, step)}

    def _objective(self, batch: TensorDictBase) -> tuple[torch.Tensor, dict[str, float]]:
        """The loss and the metrics, each summed over the sampled tokens."""
        count, places, kl_coeff = (
            int(batch["mask"].sum()),
            batch["mask"].numel(),
            self._config.optimizer.kl_coeff,
        )
        if not count:  # Ranks must stay in step, so it still runs.
            batch["mask"][:, -1] = True
        with torch.autocast(self._device.type, torch.bfloat16, self._bfloat16 and not self._deepspeed):
            if kl_coeff:
                with torch.no_grad(), self._as_at_start():
                    start = self._reference.get_dist(batch).log_prob(batch["tokens", "full"])
                batch["next", "ref_log_probs", "full"], self._reference.logits = start, start[:0]
            result = self._loss(batch)
        objective, sums = result.loss_objective * count, self._actor.sums(batch)
        # TorchRL takes these two means over the padding too.
        sums["clip_fraction"] = float(result.clip_fraction) * places
        if kl_coeff:
            objective = objective + result.loss_kl_to_ref * places * bool(count)
            sums["kl"] = float(result.kl_to_ref) * places
        return objective, {**sums, "tokens": count} if count else {}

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
