"""The trainer: the model, however it is sharded, and one GRPO step with TorchRL's loss."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDictBase, lazy_stack
from torch import nn
from torchrl.modules.distributions.discrete import LLMMaskedCategorical
from torchrl.objectives.llm import GRPOLoss

from .. import disk
from ..errors import ConfigError, loading_model, require
from .config import Config

_RESPONSE, _LOG_PROBS = ("tokens", "response"), ("log_probs", "response")


def _padded(batch: TensorDictBase, key: Any, value: float) -> torch.Tensor:
    return nn.utils.rnn.pad_sequence([row[key] for row in batch.unbind(0)], True, value, padding_side="left")


class _Actor(nn.Module):
    """What GRPOLoss asks for a distribution. It computes logits for responses only, at the rollouts' temperature."""

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self._run, self._temperature = model.__call__, temperature
        self.gap = 0.0

    def get_dist(self, batch: TensorDictBase, logits_key: str) -> LLMMaskedCategorical:
        ids, response = _padded(batch, ("tokens", "full"), -1)[:, :-1], _padded(batch, _RESPONSE, -1)
        real, mask = ids >= 0, response >= 0
        logits = self._run(
            input_ids=ids.clamp(min=0),
            attention_mask=real.long(),
            position_ids=(real.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=response.shape[1],
            use_cache=False,
        ).logits
        logits = logits[:, -response.shape[1] :].float() / self._temperature
        with torch.no_grad():
            own = logits.gather(-1, response.clamp(min=0)[..., None])[..., 0] - logits.logsumexp(-1)
            self.gap = float((own - _padded(batch, _LOG_PROBS, 0))[mask].abs().sum())
        return LLMMaskedCategorical(logits=logits, mask=mask)


def _switch_off_noise(model: nn.Module) -> None:
    """Dropout and router jitter would make the trainer disagree with the engines. Most are plain numbers."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                if isinstance(value, float) and re.search("drop|jitter", name):
                    setattr(holder, name, 0.0)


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
        self.model, self._optimizer = self._distribute(self._load())
        self._actor = _Actor(self.model, config.rollout.temperature)
        # The ratio to the engines' own log-probabilities corrects for rollouts from older versions.
        self._loss = GRPOLoss(
            self._actor, clip_epsilon=config.optimizer.clip_epsilon, entropy_bonus=False, device=device
        )
        self._loss.set_keys(action=_RESPONSE, sample_log_prob=_LOG_PROBS)

    def _load(self) -> Any:
        from transformers import AutoModelForCausalLM

        config = self._config
        torch.manual_seed(config.seed)
        with loading_model(config.model):
            model = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
        if config.trainer.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.train()  # Layers checkpoint only in this mode.
        _switch_off_noise(model)
        if not config.lora.rank:
            return model
        require("peft", "peft")
        from peft import LoraConfig, get_peft_model

        targets: Any = config.lora.target_modules
        targets = "all-linear" if targets == ["all-linear"] else targets
        return get_peft_model(
            model, LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=targets)
        )

    def _distribute(self, model: Any) -> tuple[Any, Any]:
        options = self._config.optimizer
        if self._sharding == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            mesh = dist.device_mesh.init_device_mesh(self._device.type, (dist.get_world_size(),))
            blocks = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
            for module in (*blocks, model):
                fully_shard(module, mesh=mesh)
        elif self._sharding != "zero3":
            model.to(self._device)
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
            "gradient_accumulation_steps": -(
                -self._config.rows_per_step // dist.get_world_size() // options.micro_batch_size
            ),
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

    def step(self, batch: TensorDictBase) -> dict[str, float]:
        """One optimizer step on this rank's rows."""
        rows = list(batch.select("tokens", "log_probs", "advantage").to(self._device).unbind(0))
        ranks, tokens = self.total(1, sum(len(row[_RESPONSE]) for row in rows))
        if not self._sharding:  # Rows without an advantage have no gradient. Ranks must stay in step, though.
            rows = [row for row in rows if row["advantage"].any()] or rows[:1]
        size, loss, gap, seen = self._config.optimizer.micro_batch_size, 0.0, 0.0, 0
        for first in range(0, len(rows), size):
            micro = lazy_stack(rows[first : first + size])
            count = sum(len(row[_RESPONSE]) for row in rows[first : first + size])
            with torch.autocast(self._device.type, torch.bfloat16, self._bfloat16 and not self._deepspeed):
                objective = self._loss(micro).loss_objective * (count * ranks / tokens)
            if self._deepspeed:
                self.model.backward(objective, scale_wrt_gas=False)
                self.model.step()
            else:
                objective.backward()
            loss, gap, seen = loss + objective.item() / ranks, gap + self._actor.gap, seen + count
        if not self._deepspeed:
            nn.utils.clip_grad_norm_(self.model.parameters(), self._config.optimizer.max_grad_norm)
            self._optimizer.step()
            self._optimizer.zero_grad()
        loss, gap, counted = self.total(loss, gap, seen)
        return {"loss": loss, "logprob_gap": gap / counted}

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
        for group in self._optimizer.param_groups:  # The configuration outranks the checkpoint.
            group.update(lr=self._config.optimizer.lr, weight_decay=self._config.optimizer.weight_decay)

    @property
    def layout(self) -> str:
        """Checkpoints load only under the same layout."""
        return f"{self._sharding} on {dist.get_world_size()} ranks" if self._deepspeed else "torch"
